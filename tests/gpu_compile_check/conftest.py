"""These tests need Triton and a CUDA build of torch. `scripts/gpu_compile_check.sh --tests` runs them."""

import importlib.util

import torch

if not (torch.__version__.startswith("2.14.1+cu") and importlib.util.find_spec("triton")):
    collect_ignore_glob = ["test_*.py"]
