"""This package holds the CPU and GPU kernels of each hot operation. `autotune` chooses among them."""
