"""Partitions a model into pipeline stages, and chooses the schedule and reshard policy that fit memory."""
