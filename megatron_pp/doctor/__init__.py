"""Holds the health checks of `megatron-pp doctor`. Every rank runs each check, and each check yields findings."""
