"""The parts of the trainer. lm_trainer.py puts them together.

A run is the training that one `output_dir` holds, and a job is one launch of it. Each folder here uses only those that
are listed after it:

- loop/ has the training loop: steps, validation, checkpointing, and rollbacks after loss spikes.
- callbacks/ has the callback interface, logging and monitoring.
- startup/ has what a job does before its first step.
- mirror/ keeps a copy of the run's checkpoints in an object store.
- state/ has what a run keeps from one job to the next.
"""
