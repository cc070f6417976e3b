"""`trainer_cfg.replay_interval`: finds a card that computes wrongly. See docs/reference/silent_data_corruption.md."""
