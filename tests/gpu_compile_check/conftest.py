"""These tests need Triton and a CUDA build of torch. `scripts/gpu_compile_check.sh --tests` runs them."""

import importlib.util
from dataclasses import replace

import pytest
import torch

if not (torch.__version__.startswith("2.14.1+cu") and importlib.util.find_spec("triton")):
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(autouse=True)
def interpreter_that_patches_once_a_launch(monkeypatch):
    """Triton's interpreter patches its language anew at each call of a device function, a quarter of all its time."""
    from triton.runtime import interpreter

    patch_language, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ not in patched:  # what is patched depends on the imports of the function's module
            patched.add(function.__module__)
            return patch_language(function)

    def launch_unpatched(*args, **kwargs):
        patched.clear()  # the end of the last launch undid its patches
        return launch(*args, **kwargs)

    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_unpatched)


@pytest.fixture(autouse=True)
def interpreter_without_unused_overflow_checks(monkeypatch):
    """Triton works out whether each integer operation overflows, and drops the answer unless `debug` is set."""
    from triton.runtime.interpreter import interpreter_builder as builder

    monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=builder.options.debug))
