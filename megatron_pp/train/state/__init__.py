"""What a run keeps from one job to the next: its folder, identity, training state, and retained checkpoints."""
