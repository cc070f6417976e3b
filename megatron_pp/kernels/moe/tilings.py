"""The tile sizes that the autotuner tries for the experts' kernels, with the likely fastest first."""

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
        """Shrinks it for a matmul of these sizes. None stands for the one that counts rows, which varies."""
        sizes = zip(self[:3], (height, width, depth), strict=True)
        tile = [min(most, max(_LEAST_TILE, 1 << (size - 1).bit_length())) if size else most for most, size in sizes]
        warps = self.warps if tile == list(self[:3]) or tile[0] * tile[1] >= 128 * 128 else 4
        return Tiling(tile[0], tile[1], tile[2], warps, self.stages)

    @property
    def shared_bytes(self) -> int:
        """The shared memory that holds its stages of bf16 operands."""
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
"""For the matmul with SwiGLU's derivative, whose epilogue holds twice as many pre-activations as its tile has sums."""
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
    kibibytes = 227 if capability[0] in (9, 10) else 163 if capability == (8, 0) else 99
    shrunk = dict.fromkeys(tiling.within(*sizes) for tiling in tilings)
    return [tiling for tiling in shrunk if tiling.shared_bytes <= kibibytes << 10]


class QuackTile(NamedTuple):
    """A setting of QuACK's matmuls, for the GPUs whose compute capability starts with `generation`."""

    generation: int
    height: int
    width: int
    cluster: int
    """How many blocks, one above the other, share the loads of a weight."""
    pingpong: bool = False
    """On Hopper, whether one tile's epilogue overlaps the next one's matmul."""
    tma_gather: bool = False
    """On Blackwell, whether the copy engine gathers the tokens."""

    def __str__(self) -> str:
        extra = ", pingpong" if self.pingpong else ", TMA gather" if self.tma_gather else ""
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
