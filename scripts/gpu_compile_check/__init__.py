"""The compile-only GPU check, which scripts/gpu_compile_check.sh starts. It needs no GPU.

`steps` runs one training step of each case on meta tensors. `fake_gpu` makes those pass for CUDA tensors, so that
Inductor generates an H100's code. `counters` records each kernel launch and each read from the device to the host (a
read-back). `binaries` builds the Triton kernels, and `report` adds everything up and finds the faults.

`candidate_builds` and `attention_builds` build the other candidates that autotuning may try.
docs/reference/gpu_compile_check.md describes all of it.
"""
