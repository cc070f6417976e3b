"""Implements the Newton-Schulz iteration, with which the Muon optimizer approximately orthogonalises its updates."""

import torch
from torch import Tensor

from megatron_pp.kernels.linear.matmul import compute_dtype

# Keller Jordan's quintic, as in torch.optim.Muon. It trades convergence for a steep slope at zero.
_LINEAR, _CUBIC, _QUINTIC = 3.4445, -4.7750, 2.0315


def orthogonalize(matrices: Tensor, steps: int, dtype: torch.dtype) -> Tensor:
    """Moves the singular values of each matrix of [count, rows, columns] near 1. Every matmul is rounded to `dtype`."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if is_tall else matrices
    x = (x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)).to(dtype)
    wide = compute_dtype(x)
    for _ in range(steps):
        x = x.to(wide)
        gram = (x @ x.mT).to(dtype).to(wide)
        polynomial = torch.baddbmm(gram, gram, gram, beta=_CUBIC, alpha=_QUINTIC).to(dtype).to(wide)
        x = torch.baddbmm(x, polynomial, x, beta=_LINEAR).to(dtype)
    return x.mT if is_tall else x
