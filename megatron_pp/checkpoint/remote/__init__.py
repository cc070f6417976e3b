"""Uploads checkpoints to an object store, and downloads them from one."""
