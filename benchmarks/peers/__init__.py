"""The other training stacks that the benchmarks time, each behind the interface of `harness.trainers`."""
