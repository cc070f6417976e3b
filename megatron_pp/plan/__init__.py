"""The planner estimates the memory and throughput of parallel layouts without allocating anything, and picks one."""
