"""Runs a linear layer's three matmuls in FP8 through Transformer Engine. It is written against release 2.18.

Each operand is scaled by its own largest value ("current scaling"), so there is no state to name or save. Formats
and accumulators are those of the library's `Float8CurrentScaling` recipe: E4M3, and E5M2 for gradients.
"""

import importlib
import importlib.metadata
import importlib.util
from typing import Any

import torch
from torch import Tensor

from megatron_pp.errors import ConfigError
from megatron_pp.kernels.fp8.linear import WIDTH_MULTIPLE
from megatron_pp.kernels.linear.matmul import Matmuls

_OLDEST = (2, 10)  # before it, `general_gemm` wanted a workspace
_INSTALL = "install it with `pip install --no-build-isolation -U 'transformer_engine[pytorch]'`"


def require(device: torch.device) -> None:
    """Raises ConfigError unless Transformer Engine is installed and `device` can multiply in FP8."""
    needs = "it needs Transformer Engine and a GPU with FP8"
    if importlib.util.find_spec("transformer_engine") is None:
        raise ConfigError(f"{needs}, and transformer_engine is not installed", advice=_INSTALL)
    if device.type != "cuda":
        raise ConfigError(f"{needs}, and this run is on the CPU")
    try:
        library = importlib.import_module("transformer_engine.pytorch")
        version = importlib.metadata.version("transformer_engine")
    except (ImportError, OSError, RuntimeError, AssertionError) as error:  # it raises each for a missing part
        raise ConfigError(f"{needs}, and transformer_engine does not load ({error})", advice=_INSTALL) from error
    if tuple(int(part) for part in version.split(".")[:2]) < _OLDEST:
        raise ConfigError(f"{needs}, and release {version} is older than {_OLDEST[0]}.{_OLDEST[1]}", advice=_INSTALL)
    is_available, reason = library.is_fp8_available(return_reason=True)
    if not is_available:
        raise ConfigError(f"{needs}, and this GPU has none ({reason.rstrip('.')})")


def _quantize(matrix: Tensor, *, is_gradient: bool = False, by_columns: bool = False) -> Any:
    """Casts a matrix to FP8. `by_columns` adds the transposed copy that Ada and Hopper need to sum over its rows."""
    from transformer_engine.pytorch import Float8CurrentScalingQuantizer
    from transformer_engine_torch import DType

    rows, columns = (-size % WIDTH_MULTIPLE for size in matrix.shape)
    if rows or columns:  # tokens are padded; zeros change neither the scale nor the sums
        matrix = torch.nn.functional.pad(matrix, (0, columns, 0, rows))
    dtype = DType.kFloat8E5M2 if is_gradient else DType.kFloat8E4M3
    quantizer = Float8CurrentScalingQuantizer(dtype, matrix.device, rowwise=True, columnwise=by_columns)
    return quantizer(matrix.detach())


def _gemm(right: Any, left: Any, layout: str, out_dtype: torch.dtype, **options: Any) -> Tensor:
    """Calls the library's GEMM. cuBLAS is column-major, so the right operand comes first, in `layout` too."""
    from transformer_engine.pytorch.cpp_extensions import general_gemm

    is_backward = layout != "TN"
    return general_gemm(
        right, left, out_dtype=out_dtype, layout=layout, grad=is_backward, use_split_accumulator=is_backward, **options
    )[0]


@torch.library.custom_op("megatron_pp::fp8_project", mutates_args=())
def project(x: Tensor, weight: Tensor) -> Tensor:
    """Returns `x @ weight.T` for x of [tokens, in], in the weight's dtype."""
    if not x.numel():
        return _allocate_projection(x, weight)
    result = _gemm(_quantize(weight), _quantize(x), "TN", weight.dtype)
    return result[: len(x), : len(weight)].contiguous()


@torch.library.custom_op("megatron_pp::fp8_input_gradient", mutates_args=())
def input_gradient(grad: Tensor, weight: Tensor) -> Tensor:
    """Returns `grad @ weight` for grad of [tokens, out], in the weight's dtype."""
    if not grad.numel():
        return _allocate_input_gradient(grad, weight).zero_()
    result = _gemm(_quantize(weight, by_columns=True), _quantize(grad, is_gradient=True), "NN", weight.dtype)
    return result[: len(grad), : weight.shape[1]].contiguous()


def add_weight_gradient(total: Tensor, grad: Tensor, x: Tensor) -> None:
    """Adds `grad.T @ x` to `total`, which is fp32 and contiguous."""
    if len(x):
        factors = _quantize(x, by_columns=True), _quantize(grad, is_gradient=True, by_columns=True)
        _gemm(*factors, "NT", total.dtype, out=total, accumulate=True)


def _allocate_projection(x: Tensor, weight: Tensor) -> Tensor:
    return weight.new_empty(x.shape[0], weight.shape[0])


def _allocate_input_gradient(grad: Tensor, weight: Tensor) -> Tensor:
    return weight.new_empty(grad.shape[0], weight.shape[1])


project.register_fake(_allocate_projection)
input_gradient.register_fake(_allocate_input_gradient)

MATMULS = Matmuls(project, input_gradient, add_weight_gradient)
