"""What the benchmarks and the long checks share. The commands themselves are in the folder above."""
