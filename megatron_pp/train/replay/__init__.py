"""`trainer_cfg.replay_interval`: finds a card that computes wrongly. See docs/reference/faulty_cards.md."""
