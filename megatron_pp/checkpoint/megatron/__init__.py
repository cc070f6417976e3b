"""Imports the `torch_dist` checkpoints of megatron-core, which need not be installed."""
