"""Data parallelism and ZeRO: flat buckets, gradient reduction, FSDP's sharding, and activation offloading."""
