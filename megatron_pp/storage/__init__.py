"""Local and remote storage: one wrapper around fsspec, one retry policy, and one classifier of errors."""
