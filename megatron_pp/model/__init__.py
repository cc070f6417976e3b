"""The decoder-only transformer, written as plain PyTorch for one device. `parallel/` adds the parallelism."""
