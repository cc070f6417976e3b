"""Runs this rank's part of a step: the pipeline, FSDP's collectives, and their overlap with compute."""
