"""What a module costs. The stage cutter, the planner and the count of FLOPs read this, and nothing else of it."""

from dataclasses import astuple, dataclass
from typing import NamedTuple

from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.config.schema.dtypes import to_dtype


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
    product_bytes: int
    """The size of an operand that a CPU without bf16 widens to fp32, such as an expert's input."""
    stream_bytes: int
    """The size of one element of the residual stream."""

    @staticmethod
    def of(cfg: MegatronPPModelConfig, seq_len: int, product_bytes: int | None = None) -> "CostSetting":
        parallel, element = cfg.parallel, to_dtype(cfg.params_dtype).itemsize
        sizes = element, product_bytes or element, 4 if cfg.fp32_residual_connection else element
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
    context_traffic: float = 0
    """The features that context ranks trade."""
    expert_traffic: float = 0
    """The features that travel to experts and back."""
    expert_weights: float = 0
    """The weights that every pass reads, however few tokens an expert gets. Not for a token either."""

    def __add__(self, other: "ModuleCost") -> "ModuleCost":
        return ModuleCost(*(mine + theirs for mine, theirs in zip(astuple(self), astuple(other), strict=True)))
