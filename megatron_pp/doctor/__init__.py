"""The checks of `megatron-pp doctor`. Each yields findings, and every rank runs each."""
