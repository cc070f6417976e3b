"""What can be seen of the optional back ends without a GPU. tests/gpu/test_back_ends.py has the rest."""

import importlib
import sys
from importlib.machinery import PathFinder

import pytest
import torch

from megatron_pp.device.accelerator import HOST
from megatron_pp.kernels import apex
from megatron_pp.kernels.fp8 import transformer_engine
from megatron_pp.kernels.linear.peak_flops import listed_flops
from tests.helpers import error_of

CUDA = torch.device("cuda", 0)
LIBRARIES = ("apex", "amp_C", "fused_layer_norm_cuda", "transformer_engine")
REQUIRES = [transformer_engine.require, apex.require_norm, apex.require_adam]


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Hides the real libraries, and writes files in their place."""

    def is_library(module):
        return module.split(".")[0] in LIBRARIES

    others = [folder for folder in sys.path if not any(PathFinder.find_spec(name, [folder]) for name in LIBRARIES)]
    monkeypatch.setattr(sys, "path", [str(tmp_path), *others])
    for module in list(filter(is_library, sys.modules)):
        monkeypatch.delitem(sys.modules, module)

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        importlib.invalidate_caches()

    yield write
    for module in list(filter(is_library, sys.modules)):
        del sys.modules[module]


def transformer_engine_files(version="2.18.0", body=""):
    return {
        "transformer_engine/__init__.py": "",
        "transformer_engine/pytorch.py": body,
        f"transformer_engine-{version}.dist-info/METADATA": f"Name: transformer_engine\nVersion: {version}\n",
    }


APEX_WITHOUT_EXTENSIONS = {"apex/__init__.py": "", "apex/multi_tensor_apply/__init__.py": ""}


@pytest.mark.parametrize("require", REQUIRES)
def test_an_absent_library_is_named_with_its_install(install, require):
    message = error_of(require, CUDA)
    assert "is not installed" in message
    assert "pip install --no-build-isolation" in message


@pytest.mark.parametrize("require", REQUIRES)
def test_an_installed_library_still_needs_a_gpu(install, require):
    install(transformer_engine_files() | APEX_WITHOUT_EXTENSIONS)
    assert "this run is on the CPU" in error_of(require, HOST)


@pytest.mark.parametrize("file", ["apex/__init__.py", "apex.py"])
def test_another_package_named_apex_is_refused_without_running_it(install, file):
    install({file: "raise SystemExit"})
    assert f"{file} is not NVIDIA's" in error_of(apex.require_adam, CUDA)


@pytest.mark.parametrize(("require", "extension"), [(apex.require_norm, "fused_layer"), (apex.require_adam, "amp_C")])
def test_apex_built_without_its_extensions_is_refused(install, require, extension):
    install(APEX_WITHOUT_EXTENSIONS)
    assert f"extensions do not load (No module named '{extension}" in error_of(require, CUDA)


@pytest.mark.parametrize(
    ("version", "body", "cause"),
    [
        ("2.18.0", "raise RuntimeError('cudnn shared object not found')", "does not load (cudnn shared"),
        ("2.9.0+70f5366", "", "release 2.9.0+70f5366 is older than 2.10"),
        ("2.20.0.dev0", "is_fp8_available = lambda return_reason: (False, 'Too old.')", "GPU has none (Too old)"),
    ],
)
def test_transformer_engine_that_cannot_run_fp8_says_why(install, version, body, cause):
    install(transformer_engine_files(version, body))
    assert cause in error_of(transformer_engine.require, CUDA)


def test_fp8_matmuls_compile_without_a_graph_break():
    def both(x, weight):
        return transformer_engine.input_gradient(transformer_engine.project(x, weight), weight)

    x, weight = (torch.empty(rows, 48, dtype=torch.bfloat16, device="meta") for rows in (37, 80))
    assert torch.compile(both, backend="aot_eager", fullgraph=True)(x, weight).shape == x.shape


@pytest.mark.parametrize(
    ("name", "tflops"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA GB200", 2500),
        ("NVIDIA B200", 2250),
        ("NVIDIA RTX A1000", None),
        ("NVIDIA L40", None),
    ],
)
def test_a_gpu_gets_its_own_peak_and_not_that_of_a_similar_name(name, tflops):
    assert listed_flops(name) == (tflops and tflops * 1e12)
