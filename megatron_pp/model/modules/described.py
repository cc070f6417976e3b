"""How a module tells the rest of the package how its parameters start and split, and what it costs."""

from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass
from typing import ClassVar, Literal, NamedTuple, get_args

from torch import nn

from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.config.parallel import ParallelConfig
from megatron_pp.config.schema.dtypes import to_dtype
from megatron_pp.config.schema.keys import one_of
from megatron_pp.errors import ConfigError

# What a module costs. The stage cutter, the planner and the count of FLOPs read this, and nothing else of it.


class CostSetting(NamedTuple):
    """The conditions under which a module is asked for its cost."""

    seq_len: int
    tp: int
    cp: int
    ep: int
    is_trained: bool
    """False under LoRA."""
    element_bytes: int
    """The size of one weight or activation."""
    matmul_operand_bytes: int
    """The size of an operand that a CPU without bf16 widens to fp32, such as an expert's input."""
    hidden_state_bytes: int
    """The size of one element of the residual stream."""

    @staticmethod
    def of(cfg: MegatronPPModelConfig, seq_len: int, matmul_operand_bytes: int | None = None) -> "CostSetting":
        parallel, element = cfg.parallel, to_dtype(cfg.params_dtype).itemsize
        sizes = element, matmul_operand_bytes or element, 4 if cfg.fp32_residual_connection else element
        return CostSetting(seq_len, parallel.tp, parallel.cp, parallel.ep, cfg.lora is None, *sizes)


@dataclass(frozen=True)
class ModuleCost:
    """The cost of one token's forward through the whole, unsplit module. Only the first three fields are public."""

    multiplications: float = 0
    """Those in matrix products."""
    kept_bytes: float = 0
    """The activations that stay in memory until the backward."""
    moves: float = 0
    """The activations that are read or written outside matrix products."""

    score_multiplications: float = 0
    """Attention's own, for each pair of a query and a key that it sees."""
    window: int = 0
    """The keys that a query sees, or 0 for its whole document."""
    closing_multiplications: float = 0
    """Those of the last projection, which a recompute skips: the backward does not need its output."""
    selective_multiplications: float = 0
    """Those that `recompute=selective` repeats."""
    selective_bytes: float = 0
    """The part of `kept_bytes` that `recompute=selective` frees."""
    selective_gathered: float = 0
    """The part of `gathered` that `recompute=selective` repeats."""
    deferred_bytes: float = 0
    """The linears' inputs and output gradients, which are kept while a weight gradient is put off."""
    routing_forward_bytes: float = 0
    """What routed experts hold for a moment in the forward, on top of `kept_bytes`."""
    routing_backward_bytes: float = 0
    """The same in the backward."""
    scratch_bytes: float = 0
    """A weight gradient that a GPU's kernel may make before adding it. It is for the module, not for a token."""
    gathered: float = 0
    """The features that tensor ranks gather."""
    scattered: float = 0
    """The features that tensor ranks sum and scatter."""
    context_communication: float = 0
    """The features that context ranks trade."""
    expert_communication: float = 0
    """The features that travel to experts and back."""
    expert_weights: float = 0
    """The weights that every pass reads, however few tokens an expert gets. Not for a token either."""

    def __add__(self, other: "ModuleCost") -> "ModuleCost":
        return ModuleCost(*(mine + theirs for mine, theirs in zip(astuple(self), astuple(other), strict=True)))


Role = Literal["matrix", "expert_matrix", "embedding", "router", "vector"]
"""Muon takes the first two. An expert matrix is [experts, out, in]. A vector is whatever is none of the others."""

Draw = Literal["normal", "residual", "fan_in", "log_decay_rate"]
"""Normal with `init_std`; normal with that over sqrt(2 num_layers); uniform within 1 / sqrt(inputs); or the logarithm
of a rate that is uniform from 0.01 to 16."""

Feature = Literal["tp", "cp", "cache"]
"""Tensor parallelism, context parallelism, and decoding from a cache."""

EVERY_FEATURE: tuple[Feature, ...] = get_args(Feature)


class ProjectionRows(NamedTuple):
    """The rows that one projection has in a weight: `runs` runs of `length` rows, which start `period` apart."""

    first: int
    length: int
    period: int
    runs: int

    @property
    def height(self) -> int:
        return self.length * self.runs


@dataclass(frozen=True)
class Declaration:
    """What is known of one parameter."""

    role: Role
    start: Draw | float | None
    """A draw, a constant, or None for the values that its module's constructor gives it."""
    split_dim: int | None
    """The dimension that tensor ranks divide among them. None leaves it whole on each."""
    fused: tuple[int, ...]
    """The row counts of the matrices that are stacked in it. Each is split, and orthogonalised, on its own."""
    decays: bool
    is_adapter: bool = False
    interleaved: tuple[tuple[int, ...], ...] = ()
    """For each of `fused`, if any holds projections whose rows take turns: the rows that each has in one turn."""

    def projections(self, rows: int) -> Iterator[ProjectionRows]:
        """Yields the matrices that an optimizer takes one by one, in a weight (or one expert's) of `rows` rows."""
        heights, first = self.fused or (rows,), 0
        for height, turn in zip(heights, self.interleaved or [(each,) for each in heights], strict=True):
            for index, length in enumerate(turn):
                yield ProjectionRows(first + sum(turn[:index]), length, sum(turn), height // sum(turn))
            first += height


class DescribedModule(nn.Module):
    """A module that says what plain PyTorch cannot. All of it is optional."""

    SUPPORTS: ClassVar[Sequence[Feature]] = ()
    """What this module, with all that is inside it, computes rightly. Anything else is refused."""

    def __init__(self) -> None:
        super().__init__()
        self.declarations: dict[str, Declaration] = {}
        self.split_widths: dict[str, int] = {}
        """Counts that `tp` must divide, such as of heads, under the names that an error should give them."""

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
        parameter, where = getattr(self, name, None), f"{type(self).__name__}.declare({name!r})"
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
        if fused and sum(fused) != (rows := shape[role == "expert_matrix"]):
            raise ConfigError(f"{where} has fused={list(fused)}", advice=f"they must add up to its {rows} rows")
        decays = len(shape) > 1 if decays is None else decays
        self.declarations[name] = Declaration(role, start, split_dim, tuple(fused), decays)

    def check_split(self, parallel: ParallelConfig) -> None:
        """Raises ConfigError if a split that this module supports does not fit its sizes."""

    def cost(self, setting: CostSetting) -> ModuleCost | None:
        """None has it counted by tracing."""
        return None


def supports(module: nn.Module, feature: Feature) -> bool:
    return isinstance(module, DescribedModule) and feature in module.SUPPORTS


def own_declarations(module: nn.Module) -> Iterator[tuple[str, nn.Parameter, Declaration]]:
    """Those of a module's own parameters. One that is not declared keeps its first values, and is not split."""
    declared = module.declarations if isinstance(module, DescribedModule) else {}
    for name, parameter in module.named_parameters(recurse=False):
        yield name, parameter, declared.get(name) or Declaration("vector", None, None, (), parameter.ndim > 1)


def declarations_of(model: nn.Module) -> dict[str, Declaration]:
    """For each of `model.named_parameters()`."""
    found: dict[nn.Parameter, Declaration] = {}
    for module in model.modules():
        for _, parameter, declaration in own_declarations(module):
            found.setdefault(parameter, declaration)
    return {name: found[parameter] for name, parameter in model.named_parameters()}
