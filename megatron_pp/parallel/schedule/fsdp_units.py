"""FSDP units, and which of them each part of a pipeline stage reads and writes in a forward or a backward.

A stage consists of parts: the embedding, each layer, and the "end", which is the final norm, the head and any
multi-token prediction (MTP) layers. An FSDP unit is a set of parameters that is all-gathered, resharded and
reduce-scattered together. Most parts use one unit, but the end uses several.
"""

import itertools
from typing import Literal, NamedTuple

from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.config.parallel import ParallelConfig
from megatron_pp.outline import layer_of

FSDPUnit = str | range
"""An FSDP unit is the name of a module outside the layers, or the sublayers of one layer that lie in one stage."""

HeadUse = Literal["fused", "logits", "logprobs"]
"""What a pass computes with the head. It decides when the head's weight is read and when its gradient is computed."""


class Needs(NamedTuple):
    """The FSDP units that one part of a stage needs during one action, such as a forward."""

    part: FSDPUnit | None = None
    """The part is a layer's FSDP unit, `embedding` or `end`. None marks the end of the action, or a skipped part."""
    reads: tuple[FSDPUnit, ...] = ()
    """The FSDP units whose weights the part uses."""
    writes: tuple[FSDPUnit, ...] = ()
    """The FSDP units whose gradients the part adds to."""
    is_long: bool = False
    """Whether the part computes for long enough to overlap with a collective or a copy."""


def unit_of(parameter: str, sublayers: range) -> FSDPUnit:
    """Returns the FSDP unit of a parameter, given its name and the sublayers of its stage."""
    number = layer_of(parameter)
    if number is None:
        return parameter.partition(".")[0]
    layer = range(2 * number, 2 * number + 2)
    in_stage = range(max(layer.start, sublayers.start), min(layer.stop, sublayers.stop))
    return in_stage or layer  # an MTP layer lies outside every stage's sublayers


def layer_units(sublayers: range) -> list[range]:
    """Returns the FSDP unit of each layer that has a sublayer in this range."""
    boundaries = sorted({sublayers.start, sublayers.stop, *(sublayer for sublayer in sublayers if sublayer % 2 == 0)})
    return [range(start, stop) for start, stop in itertools.pairwise(boundaries)]


def head_unit(cfg: MegatronPPModelConfig) -> str:
    """Returns the FSDP unit that holds the head's weight."""
    if cfg.value_head:
        return "value_head"
    return "embedding" if cfg.tie_embeddings else "head"


def usual_head_use(cfg: MegatronPPModelConfig) -> HeadUse:
    """Returns how a pass uses the head when the caller gives no loss function."""
    return "fused" if cfg.fused_loss and not cfg.value_head else "logits"


def lags_weight_gradients(parallel: ParallelConfig) -> bool:
    """Returns whether layers have collectives, during which the weight gradients of the layer above are computed."""
    return max(parallel.tp, parallel.cp, parallel.ep) > 1


def needs_of(
    cfg: MegatronPPModelConfig,
    sublayers: range,
    is_first: bool,
    is_last: bool,
    head_use: HeadUse,
    train: bool,
    lowest_trained_layer: int,
) -> dict[str, list[Needs]]:
    """Returns, for each kind of action, the needs of a stage's parts in the order in which that action runs them.

    Each list ends with an empty entry for the end of the action. In a backward, the parts below the lowest trained
    layer keep their entries, but those are empty.
    """
    embedding = ["embedding"] if is_first else []
    layers = layer_units(sublayers)
    of_layers = [Needs(unit, reads=(unit,), is_long=True) for unit in layers]
    forward = [Needs(part, reads=(part,)) for part in embedding] + of_layers
    input_gradient = [Needs(part) for part in embedding] + of_layers
    weight_gradient = [Needs(needs.part, writes=needs.reads, is_long=needs.is_long) for needs in forward]

    skipped = sum(unit.start < 2 * lowest_trained_layer for unit in layers)
    if is_first and lowest_trained_layer >= 0:  # the embedding is frozen
        skipped += 1
    input_gradient[:skipped] = weight_gradient[:skipped] = [Needs()] * skipped

    if is_last:
        end_forward, end_input_gradient, end_weight_gradient = _needs_of_the_end(cfg, head_use, train)
        forward.append(end_forward)
        input_gradient.append(end_input_gradient)
        weight_gradient.append(end_weight_gradient)

    backward = [
        of_inputs._replace(writes=of_inputs.writes + of_weights.writes)
        for of_inputs, of_weights in zip(input_gradient, weight_gradient, strict=True)
    ]
    if lags_weight_gradients(cfg.parallel):
        # Each part also writes the gradients of the layer above it.
        lagging = [tuple(unit for unit in above.writes if isinstance(unit, range)) for above in backward[1:]] + [()]
        backward = [needs._replace(writes=needs.writes + units) for needs, units in zip(backward, lagging, strict=True)]
    return {
        "F": [*forward, Needs()],
        "B": [*reversed(backward), Needs()],
        "I": [*reversed(input_gradient), Needs()],
        "W": [*reversed(weight_gradient), Needs()],
    }


def _needs_of_the_end(cfg: MegatronPPModelConfig, head_use: HeadUse, train: bool) -> tuple[Needs, Needs, Needs]:
    """Returns what the last stage's end needs for its forward, its input gradient and its weight gradient."""
    head = (head_unit(cfg),)
    mtp_units = layer_units(range(2 * cfg.mtp_layers.start, 2 * cfg.mtp_layers.stop)) if train else []
    has_mtp = bool(mtp_units)
    before_head: tuple[FSDPUnit, ...] = ("final_norm", *mtp_units)
    embedding = ("embedding",) if has_mtp else ()
    is_fused = head_use == "fused"

    # A fused loss computes the head's gradient in the forward, log-probabilities compute it with the input gradient,
    # and logits leave it to the weight gradient.
    forward = Needs(
        "end",
        reads=(*before_head, *embedding, *head),
        writes=head if train and (is_fused or has_mtp) else (),
        is_long=True,
    )
    input_gradient = Needs(
        "end",
        reads=before_head if is_fused else before_head + head,
        writes=head if head_use == "logprobs" else (),
        is_long=has_mtp or not is_fused,
    )
    weight_gradient = Needs(
        "end",
        writes=before_head + embedding + (head if head_use == "logits" else ()),
        is_long=has_mtp or head_use == "logits",
    )
    return forward, input_gradient, weight_gradient
