"""The training loop, with its steps, validation, checkpointing and rollbacks."""
