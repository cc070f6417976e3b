"""Weight initialisation that gives the same model in every layout.

Each parameter's initial value is a pure function of the run's seed and the parameter's global name. A rank holds only
boxes (rectangular slices) of a parameter, so it draws the values that surround them and copies its boxes out.
"""

import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.model.block import Layer
from megatron_pp.model.decoder import Decoder
from megatron_pp.model.modules.described import Declaration, declarations_of
from megatron_pp.model.shard import region_at
from megatron_pp.utils.seeds import derive_seed

# A large matrix is drawn in tiles with seeds of their own, so that a rank draws little more than its shard.
_LARGEST_WHOLE = 1 << 24
_TILE = 1024

Drawing = Callable[[tuple[int, ...], int], Tensor]
"""A function from a shape and a seed to random values of that shape."""


class LocalShard(NamedTuple):
    """The parts of one parameter that this rank holds."""

    shape: tuple[int, ...]
    """The shape of the whole parameter."""
    boxes: Iterable[tuple[tuple[int, ...], Tensor]]
    """Views of the rank's memory, each with its offsets in the whole parameter."""


def _all_of(parameter: nn.Parameter) -> LocalShard:
    return LocalShard(tuple(parameter.shape), [((0,) * parameter.ndim, parameter)])


@torch.no_grad()
def initialize(
    stage: Decoder,
    cfg: MegatronPPModelConfig,
    seed: int,
    held: Callable[[nn.Parameter], LocalShard] = _all_of,
    names: Collection[str] | None = None,
) -> None:
    """Gives every parameter, or those in `names`, the initial values that its declaration's `start` asks for."""
    declarations = declarations_of(stage)
    for name, parameter in stage.named_parameters():
        declaration = declarations[name]
        if declaration.start is None or parameter.is_meta or (names is not None and name not in names):
            continue
        if isinstance(declaration.start, str):
            _draw_boxes(held(parameter), declaration, cfg, (seed, name))
        else:
            for _, box in held(parameter).boxes:
                box.fill_(declaration.start)


@torch.no_grad()
def copy_constructed_values(
    stage: Decoder,
    build_layer: Callable[[int], Layer],
    seed: int,
    held: Callable[[nn.Parameter], LocalShard],
    names: Collection[str],
) -> None:
    """Gives user modules their constructors' values: in their buffers, and in those of `names` that declare no start.

    Stages are built on the meta device, where constructors compute nothing. So each such layer is built once more,
    whole and on the host, from a seed of its own.
    """
    for number, layer in stage.blocks():
        if not layer.user_parts():
            continue
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            torch.default_generator.manual_seed(derive_seed(seed, "layer", number))
            whole = build_layer(number)
        for name, declaration in declarations_of(whole).items():
            if declaration.start is None and f"layers.{number}.{name}" in names:
                _copy_boxes(held(layer.get_parameter(name)), whole.get_parameter(name))
        for name, buffer in whole.named_buffers(remove_duplicate=False):
            if hasattr(layer, name.partition(".")[0]):  # else it is in a sublayer that another stage has
                layer.get_buffer(name).copy_(buffer)


def _copy_boxes(held: LocalShard, whole: Tensor) -> None:
    for offsets, box in held.boxes:
        box.copy_(whole[region_at(offsets, box.shape)])


def _draw_boxes(held: LocalShard, declaration: Declaration, cfg: MegatronPPModelConfig, key: tuple[int, str]) -> None:
    has_experts = declaration.role == "expert_matrix"
    fan_in = math.prod(held.shape[2:] if has_experts else held.shape[1:])

    @functools.lru_cache(maxsize=1)  # several boxes may lie in one matrix that is drawn whole
    def draw(shape: tuple[int, ...], seed: int) -> Tensor:
        # Values are drawn on the host in fp32, so that neither the device nor the dtype changes the model.
        values = torch.empty(shape, dtype=torch.float32)
        generator = torch.Generator().manual_seed(seed)
        if declaration.start == "fan_in":
            return values.uniform_(-(fan_in**-0.5), fan_in**-0.5, generator=generator)
        if declaration.start == "log_decay_rate":
            return values.uniform_(0.01, 16, generator=generator).log_()
        std = cfg.init_std / math.sqrt(2 * cfg.num_layers) if declaration.start == "residual" else cfg.init_std
        return values.normal_(0, std, generator=generator)

    if len(held.shape) != 2 and not has_experts:
        return _copy_boxes(held, draw(held.shape, derive_seed(*key)))
    for offsets, box in held.boxes:
        if has_experts:
            for expert, matrix in enumerate(box, start=offsets[0]):
                _fill(matrix, offsets[1:], held.shape[1:], draw, (*key, expert))
        else:
            _fill(box, offsets, held.shape, draw, key)


def _fill(
    box: Tensor, offsets: Sequence[int], shape: tuple[int, ...], draw: Drawing, key: tuple[int | str, ...]
) -> None:
    """Fills `box`, which lies at `offsets` in a matrix of `shape`, from the tiles that overlap it.

    `key` holds the run's seed, the parameter's name, and the expert's number if there is one.
    """
    is_tiled = math.prod(shape) > _LARGEST_WHOLE
    tile = (_TILE, _TILE) if is_tiled else shape
    starts = (range(at - at % step, at + size, step) for at, size, step in zip(offsets, box.shape, tile, strict=True))
    for top, left in itertools.product(*starts):
        seed = derive_seed(*key, top, left) if is_tiled else derive_seed(*key)
        down, right = top - offsets[0], left - offsets[1]
        values = draw(tile, seed)[max(0, -down) :, max(0, -right) :]
        target = box[max(0, down) :, max(0, right) :][: len(values), : values.shape[1]]
        target.copy_(values[: len(target), : target.shape[1]])
