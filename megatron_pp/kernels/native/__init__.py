"""Our own CPU kernels, in C++ for x86 with AVX2 or AVX-512. They are built on first use."""
