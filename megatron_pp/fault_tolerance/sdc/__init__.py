"""Detects silent data corruption (SDC): a GPU that returns wrong numbers and raises no error.

`trainer_cfg.replay_interval` turns it on. Every so many steps, `SDCDetector.check` (detector.py) does two things:

1. It compares checksums of the weights that several ranks hold (replica_checksums.py). This finds a bit that flipped
   in memory or on the network. Each step adds to the checksums, since the next update would overwrite the evidence.
2. It runs known-answer tests of the kernels that the run chose (kernel_tests.py). Most are the kernel table's own
   correctness checks, against an fp32 reference. That reference runs on the same GPU, and is compared a block at a
   time. So the matmuls also get inputs whose answer the host computes, for each element (exact_matmuls.py).

A wrong result names a rank only once it has happened twice there (kernel_checker.py). All ranks then raise
`FaultyRankError` (faults.py), and the trainer quarantines the checkpoints since the last good check.

A step whose loss or gradient is not finite triggers a check at once, and is then run again (step_retry.py). Whether
the values go wrong in the same place (non_finite_tracker.py) tells bad data from a transient hardware fault.

The tests never call the model's layers, so they cannot change a weight, a random state or a compiled graph.
See docs/reference/silent_data_corruption.md.
"""
