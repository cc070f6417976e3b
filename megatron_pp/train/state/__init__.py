"""What a run keeps between jobs: its folder, identity, training state, and the checkpoints to retain."""
