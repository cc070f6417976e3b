"""How a module describes itself to the rest of the package.

Plain PyTorch cannot say how a parameter is initialised, how tensor parallelism shards it, or what a module costs. A
`DescribedModule` gives a `Declaration` for each of its parameters, and a `ModuleCost` for itself. The partitioning into
pipeline stages, the planner and the count of FLOPs read that cost, and nothing else of the module.
"""

from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass
from typing import ClassVar, Literal, NamedTuple, get_args

from torch import nn

from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.config.parallel import ParallelConfig
from megatron_pp.config.schema.dtypes import to_dtype
from megatron_pp.config.schema.keys import one_of
from megatron_pp.errors import ConfigError


class CostSetting(NamedTuple):
    """The conditions under which a module is asked for its cost."""

    seq_len: int
    tp: int
    cp: int
    ep: int
    is_trained: bool
    """Whether the module's own weights train, which they do not under LoRA."""
    element_bytes: int
    """The size of one weight or activation."""
    matmul_operand_bytes: int
    """The size of an operand that a CPU without bf16 widens to fp32, such as an expert's input."""
    hidden_state_bytes: int
    """The size of one element of the hidden states between layers."""

    @staticmethod
    def of(cfg: MegatronPPModelConfig, seq_len: int, matmul_operand_bytes: int | None = None) -> "CostSetting":
        element_bytes = to_dtype(cfg.params_dtype).itemsize
        return CostSetting(
            seq_len=seq_len,
            tp=cfg.parallel.tp,
            cp=cfg.parallel.cp,
            ep=cfg.parallel.ep,
            is_trained=cfg.lora is None,
            element_bytes=element_bytes,
            matmul_operand_bytes=matmul_operand_bytes or element_bytes,
            hidden_state_bytes=4 if cfg.fp32_residual_connection else element_bytes,
        )


@dataclass(frozen=True)
class ModuleCost:
    """The cost of one token's forward through the whole, unsharded module. Only the first three fields are public."""

    multiplications: float = 0
    """The multiply-adds in matmuls."""
    kept_bytes: float = 0
    """The bytes of the activations that are saved for the backward."""
    moves: float = 0
    """The elements of activations that are read or written outside matmuls."""

    score_multiplications: float = 0
    """The multiply-adds of core attention, for each pair of a query and a key that it attends to."""
    window: int = 0
    """The number of keys that a query attends to, or 0 for its whole document."""
    closing_multiplications: float = 0
    """The multiply-adds of the last projection. Recomputation skips it, as the backward does not need its output."""
    selective_multiplications: float = 0
    """The multiply-adds that `recompute=selective` repeats."""
    selective_bytes: float = 0
    """The part of `kept_bytes` that `recompute=selective` frees."""
    selective_gathered: float = 0
    """The part of `gathered` that `recompute=selective` repeats."""
    deferred_bytes: float = 0
    """The bytes of the linears' inputs and output gradients, which are kept while a weight gradient is deferred."""
    routing_forward_bytes: float = 0
    """The temporary memory of routed experts in the forward, on top of `kept_bytes`."""
    routing_backward_bytes: float = 0
    """The temporary memory of routed experts in the backward."""
    scratch_bytes: float = 0
    """The bytes of a weight gradient that a GPU kernel may build before it accumulates it. This is not per token."""
    gathered: float = 0
    """The features that tensor parallelism all-gathers."""
    scattered: float = 0
    """The features that tensor parallelism reduce-scatters."""
    context_communication: float = 0
    """The features that context-parallel ranks send to each other."""
    expert_communication: float = 0
    """The features that are sent to experts and back."""
    expert_weights: float = 0
    """The number of weights that every pass reads, however few tokens an expert gets. This is not per token."""

    def __add__(self, other: "ModuleCost") -> "ModuleCost":
        return ModuleCost(*(mine + theirs for mine, theirs in zip(astuple(self), astuple(other), strict=True)))


Role = Literal["matrix", "expert_matrix", "embedding", "router", "vector"]
"""What a parameter is for. Muon updates the first two roles. An expert matrix is [experts, out, in], and "vector"
stands for anything that has none of the other roles.
"""

Draw = Literal["normal", "residual", "fan_in", "log_decay_rate"]
"""The distribution of a parameter's initial values.

"normal" has the standard deviation `init_std`, and "residual" has that divided by sqrt(2 num_layers). "fan_in" is
uniform within 1 / sqrt(inputs). "log_decay_rate" is the logarithm of a rate that is uniform from 0.01 to 16.
"""

Feature = Literal["tp", "cp", "cache"]
"""What a module may support: tensor parallelism, context parallelism, and decoding from a cache."""

EVERY_FEATURE: tuple[Feature, ...] = get_args(Feature)


class ProjectionRows(NamedTuple):
    """The rows of one projection in a weight: `blocks` blocks of `length` rows, `period` apart from row `first` on."""

    first: int
    length: int
    period: int
    blocks: int

    @property
    def height(self) -> int:
        return self.length * self.blocks


@dataclass(frozen=True)
class Declaration:
    """The description of one parameter."""

    role: Role
    start: Draw | float | None
    """Its initial values: a distribution, a constant, or None for what its module's constructor gives it."""
    split_dim: int | None
    """The dimension that tensor parallelism shards. With None, every rank has the whole parameter."""
    fused: tuple[int, ...]
    """The row counts of the matrices that are stacked in it. Each is sharded, and orthogonalised, on its own."""
    decays: bool
    is_adapter: bool = False
    interleaved: tuple[tuple[int, ...], ...] = ()
    """For each of `fused`, the rows that each of its interleaved projections has in one cycle. It is empty if none of
    them interleaves projections; see `Projection.interleave`.
    """

    def projections(self, rows: int) -> Iterator[ProjectionRows]:
        """Yields the matrices that an optimizer takes one by one, in a weight (or one expert's) of `rows` rows."""
        heights = self.fused or (rows,)
        cycles = self.interleaved or [(height,) for height in heights]
        first = 0
        for height, cycle in zip(heights, cycles, strict=True):
            for index, length in enumerate(cycle):
                yield ProjectionRows(first + sum(cycle[:index]), length, sum(cycle), height // sum(cycle))
            first += height


class DescribedModule(nn.Module):
    """A module that may declare its parameters, its cost, and the parallelism that it supports. All are optional."""

    SUPPORTS: ClassVar[Sequence[Feature]] = ()
    """The features under which this module, with all its submodules, computes correctly. Others are refused."""

    def __init__(self) -> None:
        super().__init__()
        self.declarations: dict[str, Declaration] = {}
        self.split_widths: dict[str, int] = {}
        """The counts that `tp` must divide, such as of heads, under the names that an error should give them."""

    def declare(
        self,
        name: str,
        *,
        role: Role = "vector",
        start: Draw | float | None = None,
        split_dim: int | None = None,
        fused: Sequence[int] = (),
        decays: bool | None = None,
    ) -> None:
        """Describes this module's own parameter `name`. By default it decays if it has two dimensions or more."""
        parameter = getattr(self, name, None)
        where = f"{type(self).__name__}.declare({name!r})"
        if not isinstance(parameter, nn.Parameter):
            raise ConfigError(f"{where} names no parameter of that module", advice="assign an nn.Parameter to it first")
        if role not in get_args(Role):
            raise ConfigError(f"{where} has role={role!r}", advice=f"use {one_of(get_args(Role))}")
        if isinstance(start, str) and start not in get_args(Draw):
            raise ConfigError(f"{where} has start={start!r}", advice=f"use {one_of([*get_args(Draw), 'a number'])}")
        shape = list(parameter.shape)
        if len(shape) != {"matrix": 2, "expert_matrix": 3}.get(role, len(shape)):
            raise ConfigError(
                f"{where} has role={role}, which its shape {shape} does not fit", advice="use role=vector"
            )
        if split_dim is not None and split_dim not in range(len(shape)):
            raise ConfigError(f"{where} has split_dim={split_dim}, and its shape is {shape}", advice="count from 0")
        if fused and sum(fused) != (rows := shape[1 if role == "expert_matrix" else 0]):
            raise ConfigError(f"{where} has fused={list(fused)}", advice=f"they must add up to its {rows} rows")
        decays = len(shape) > 1 if decays is None else decays
        self.declarations[name] = Declaration(role, start, split_dim, tuple(fused), decays)

    def check_split(self, parallel: ParallelConfig) -> None:
        """Raises ConfigError if a kind of parallelism that this module supports does not fit its sizes."""

    def cost(self, setting: CostSetting) -> ModuleCost | None:
        """Returns the cost of one token's forward, or None to have it measured by tracing."""
        return None


def supports(module: nn.Module, feature: Feature) -> bool:
    return isinstance(module, DescribedModule) and feature in module.SUPPORTS


def own_declarations(module: nn.Module) -> Iterator[tuple[str, nn.Parameter, Declaration]]:
    """Yields the name, the parameter and the declaration of each of a module's own parameters.

    One that is not declared keeps its constructor's values, and is not sharded.
    """
    declared = module.declarations if isinstance(module, DescribedModule) else {}
    for name, parameter in module.named_parameters(recurse=False):
        yield name, parameter, declared.get(name) or Declaration("vector", None, None, (), parameter.ndim > 1)


def declarations_of(model: nn.Module) -> dict[str, Declaration]:
    """Returns the declaration of each of `model.named_parameters()`, by name."""
    found: dict[nn.Parameter, Declaration] = {}
    for module in model.modules():
        for _, parameter, declaration in own_declarations(module):
            found.setdefault(parameter, declaration)
    return {name: found[parameter] for name, parameter in model.named_parameters()}
