"""The training loop: steps, validation, saving, and rollbacks."""
