"""Lists the tile sizes that the autotuner tries for the experts' kernels, with the likely fastest first."""

from collections.abc import Sequence
from typing import NamedTuple

_LEAST_TILE = 16  # of `tl.dot`


class Tiling(NamedTuple):
    """The sizes of a program's tile of the result, and of each step along the summed dimension."""

    height: int
    width: int
    depth: int
    warps: int
    stages: int

    def __str__(self) -> str:
        return f"{self.height}x{self.width}x{self.depth}, {self.warps} warps, {self.stages} stages"

    def within(self, height: int | None, width: int | None, depth: int | None) -> "Tiling":
        """Returns the tiling shrunk to a matmul of these sizes. None stands for the row count, which varies."""

        def shrunk(most: int, size: int | None) -> int:
            return min(most, max(_LEAST_TILE, 1 << (size - 1).bit_length())) if size else most

        tile = shrunk(self.height, height), shrunk(self.width, width), shrunk(self.depth, depth)
        keeps_warps = tile == (self.height, self.width, self.depth) or tile[0] * tile[1] >= 128 * 128
        return Tiling(*tile, self.warps if keeps_warps else 4, self.stages)

    @property
    def shared_bytes(self) -> int:
        """Returns the shared memory that its pipeline stages of bf16 operands take."""
        return self.stages * (self.height + self.width) * self.depth * 2

    @property
    def options(self) -> dict[str, int]:
        sizes = {"HEIGHT": self.height, "WIDTH": self.width, "DEPTH": self.depth}
        return sizes | {"num_warps": self.warps, "num_stages": self.stages}


MATMULS = (
    Tiling(128, 256, 64, warps=8, stages=4),
    Tiling(128, 128, 64, warps=8, stages=4),
    Tiling(128, 256, 64, warps=8, stages=3),
    Tiling(64, 256, 64, warps=8, stages=4),
    Tiling(128, 128, 128, warps=8, stages=3),
    Tiling(64, 128, 64, warps=4, stages=4),
)
DERIVATIVES = (
    Tiling(128, 128, 64, warps=8, stages=4),
    Tiling(128, 64, 64, warps=8, stages=4),
    Tiling(128, 128, 128, warps=8, stages=3),
    Tiling(64, 128, 64, warps=4, stages=4),
)
"""The tilings of the matmul with SwiGLU's derivative, whose epilogue holds two pre-activations for each sum."""
WEIGHT_GRADIENTS = (
    Tiling(128, 128, 64, warps=8, stages=3),
    Tiling(128, 256, 64, warps=8, stages=3),
    Tiling(128, 128, 32, warps=8, stages=4),
    Tiling(128, 128, 64, warps=8, stages=5),
    Tiling(64, 128, 64, warps=4, stages=3),
)


def fitting(
    tilings: Sequence[Tiling], sizes: tuple[int | None, int | None, int | None], capability: tuple[int, int]
) -> list[Tiling]:
    """Returns the distinct tilings for a matmul of these sizes that fit in this GPU's shared memory."""
    if capability[0] in (9, 10):
        kibibytes = 227
    elif capability == (8, 0):
        kibibytes = 163
    else:
        kibibytes = 99
    shrunk = dict.fromkeys(tiling.within(*sizes) for tiling in tilings)
    return [tiling for tiling in shrunk if tiling.shared_bytes <= kibibytes << 10]


class QuackTile(NamedTuple):
    """A setting of QuACK's matmuls, for the GPUs whose compute capability starts with `generation`."""

    generation: int
    height: int
    width: int
    cluster: int
    """The number of thread blocks, one above the other, that share the loads of a weight."""
    pingpong: bool = False
    """Whether one tile's epilogue overlaps the next one's matmul. Only Hopper has this."""
    tma_gather: bool = False
    """Whether the Tensor Memory Accelerator (TMA) gathers the tokens. Only Blackwell has this."""

    def __str__(self) -> str:
        extra = ""
        if self.pingpong:
            extra = ", pingpong"
        elif self.tma_gather:
            extra = ", TMA gather"
        return f"{self.height}x{self.width}, cluster of {self.cluster}{extra}"


QUACK_TILES = (
    QuackTile(9, 128, 256, cluster=2),
    QuackTile(9, 128, 192, cluster=2, pingpong=True),
    QuackTile(9, 128, 128, cluster=2, pingpong=True),
    QuackTile(9, 256, 128, cluster=2),
    QuackTile(10, 256, 256, cluster=2),
    QuackTile(10, 256, 256, cluster=2, tma_gather=True),
    QuackTile(10, 256, 128, cluster=2),
    QuackTile(10, 128, 256, cluster=1),
)
