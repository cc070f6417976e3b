"""The units in which a stage's state comes and goes, and those that each part of a stage needs in each kind of action.

A stage's parts are its embedding, each layer, and its end: the final norm, the head and any prediction layers.
"""

import itertools
from typing import Literal, NamedTuple

from megatron_pp.config.model import MegatronPPModelConfig

FSDPUnit = str | range
"""The name of a module outside the layers, or those halves of one layer that lie in one stage."""

HeadUse = Literal["fused", "logits", "logprobs"]
"""What a pass asks of the head, which decides when it is read and when its gradient is made."""


class Needs(NamedTuple):
    """Of one part in one action."""

    part: FSDPUnit | None = None
    """A layer's unit, `embedding` or `end`. None stands for the moment when the action is over."""
    reads: tuple[FSDPUnit, ...] = ()
    """The units whose weights it uses."""
    writes: tuple[FSDPUnit, ...] = ()
    """The units whose gradients it adds to."""
    is_long: bool = False
    """Whether it computes enough to hide a transfer."""


def unit_of(parameter: str, sublayers: range) -> FSDPUnit:
    """For a parameter of the stage that has these halves."""
    module, *inside = parameter.split(".")
    if module != "layers":
        return module
    whole = range(2 * int(inside[0]), 2 * int(inside[0]) + 2)
    return range(max(whole.start, sublayers.start), min(whole.stop, sublayers.stop)) or whole  # else it predicts ahead


def layer_units(sublayers: range) -> list[range]:
    cuts = sorted({sublayers.start, sublayers.stop, *(half for half in sublayers if half % 2 == 0)})
    return [range(start, stop) for start, stop in itertools.pairwise(cuts)]


def head_unit(cfg: MegatronPPModelConfig) -> str:
    return "value_head" if cfg.value_head else "embedding" if cfg.tie_embeddings else "head"


def usual_head_use(cfg: MegatronPPModelConfig) -> HeadUse:
    """That of a pass without a loss of the caller's."""
    return "fused" if cfg.fused_loss and not cfg.value_head else "logits"


def needs_of(
    cfg: MegatronPPModelConfig,
    sublayers: range,
    is_first: bool,
    is_last: bool,
    head_use: HeadUse,
    train: bool,
    lowest_trained_layer: int,
) -> dict[str, list[Needs]]:
    """For each kind of action: the stage's parts in the order in which that action meets them, and then its close.

    A backward keeps the places of the parts below the lowest trained layer, and needs nothing there.
    """
    layers, embedding = layer_units(sublayers), ["embedding"] * is_first
    forward = [Needs(part, reads=(part,)) for part in embedding] + [Needs(unit, (unit,), (), True) for unit in layers]
    inputs = [Needs(part) for part in embedding] + forward[is_first:]
    weights = [Needs(each.part, writes=each.reads, is_long=each.is_long) for each in forward]
    skipped = (is_first and lowest_trained_layer >= 0) + sum(unit.start < 2 * lowest_trained_layer for unit in layers)
    inputs[:skipped] = weights[:skipped] = [Needs()] * skipped
    if is_last:
        head = (head_unit(cfg),)
        ahead = tuple(layer_units(range(2 * cfg.mtp_layers.start, 2 * cfg.mtp_layers.stop))) * train
        inner: tuple[FSDPUnit, ...] = ("final_norm", *ahead)
        embeds = ("embedding",) * bool(ahead)
        is_fused, is_logits = head_use == "fused", head_use == "logits"
        # A fused loss makes the head's gradient in the forward, and log-probabilities make it with the input's.
        forward.append(Needs("end", (*inner, *embeds, *head), head * (train and (is_fused or bool(ahead))), True))
        is_long = not is_fused or bool(ahead)
        inputs.append(Needs("end", inner + head * (not is_fused), head * (head_use == "logprobs"), is_long))
        weights.append(Needs("end", (), inner + embeds + head * is_logits, is_logits or bool(ahead)))
    whole = [each._replace(writes=each.writes + later.writes) for each, later in zip(inputs, weights, strict=True)]
    if max(cfg.parallel.tp, cfg.parallel.cp, cfg.parallel.ep) > 1:  # a layer's weight gradients fill the next's waits
        lagging = [tuple(unit for unit in each.writes if isinstance(unit, range)) for each in whole[1:]] + [()]
        whole = [each._replace(writes=each.writes + units) for each, units in zip(whole, lagging, strict=True)]
    backwards = {"B": whole, "I": inputs, "W": weights}
    return {"F": [*forward, Needs()]} | {kind: [*parts[::-1], Needs()] for kind, parts in backwards.items()}
