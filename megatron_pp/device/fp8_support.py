"""Says which FP8 scaling recipes and matmul kernels each GPU supports. A CPU emulates all recipes."""

from typing import NamedTuple

import torch

from megatron_pp.config.model import FP8Recipe
from megatron_pp.device.accelerator import capability


class Tiling(NamedTuple):
    """The tile height, warps and pipeline stages of the Triton FP8 grouped GEMM.

    A tile is always one scaling block (128 elements) wide, and each step sums over one block.
    """

    height: int
    warps: int
    stages: int

    def __str__(self) -> str:
        return f"{self.height}x128x128, {self.warps} warps, {self.stages} stages"

    @property
    def options(self) -> dict[str, int]:
        return {"HEIGHT": self.height, "num_warps": self.warps, "num_stages": self.stages}


TILINGS = (Tiling(128, 8, 3), Tiling(64, 4, 3), Tiling(128, 8, 4), Tiling(64, 4, 4))
"""The candidates for autotuning. Each fits the shared memory of Ada, Hopper and B200."""


def preferred_recipes(device: torch.device) -> list[FP8Recipe]:
    """Returns the recipes that an unset `fp8_recipe` may take on this device, best first."""
    major = 0 if device.type == "cpu" else capability(device)[0]
    if major >= 10:
        return ["mxfp8", "row"]
    if major == 9:
        return ["block", "row"]
    return ["row"]


def why_no_matmul(recipe: str, device: torch.device) -> str | None:
    """Returns the reason why PyTorch's `scaled_mm` does not support the recipe on this device, or None."""
    if device.type == "cpu":
        return None
    major, minor = found = capability(device)
    runs, needed = {
        "row": (found >= (8, 9), "Ada or newer"),
        "block": (major == 9, "Hopper"),
        "mxfp8": (major >= 10, "Blackwell"),
    }[recipe]
    if not runs:
        return f"the {recipe} recipe needs {needed}, and this GPU has compute capability {major}.{minor}"
    cuda = torch.version.cuda
    if recipe == "block" and cuda and tuple(map(int, cuda.split(".")[:2])) < (12, 9):
        return f"the block recipe needs a torch that was built with CUDA 12.9 or newer, and this one has {cuda}"
    return None


def why_no_grouped_matmul(recipe: str, device: torch.device) -> str | None:
    """Returns the reason why PyTorch's `scaled_grouped_mm` does not support the recipe on this device, or None."""
    if device.type == "cpu" or (recipe, capability(device)[0]) in (("row", 9), ("mxfp8", 10)):
        return None
    return "PyTorch's grouped matmul takes only the row recipe on Hopper, and only mxfp8 on compute capability 10"


def why_no_triton_matmul(recipe: str) -> str | None:
    """Returns the reason why the Triton grouped GEMM does not support the recipe, or None."""
    return "the Triton grouped matmul has no mxfp8" if recipe == "mxfp8" else None
