"""This package holds the C++ kernels for x86 CPUs with AVX2 or AVX-512. They are built on first use."""
