"""Adds adapters to a stage and freezes the rest of it."""

import itertools

from megatron_pp.families.weight_names import adapter_key
from megatron_pp.lora.modules import LoRA, MultiLoRAPERFTE, ProjectionAdapters
from megatron_pp.lora.targets import Targets
from megatron_pp.model.decoder import Decoder
from megatron_pp.model.modules.layers import GroupedLinear, Linear, Projection
from megatron_pp.model.moe.layer import MoE
from megatron_pp.model.moe.router import Router


def inject_lora(stage: Decoder, targets: Targets) -> set[str]:
    """Returns the names of the adapter's parameters: all that train, and those of its frozen modules.

    The new parameters are not initialised.
    """
    lora, hidden, whole = targets.lora, targets.cfg.hidden_size, set()
    for name, parameter in stage.named_parameters():
        modules = targets.names.modules[name.rpartition(".")[0]]
        is_saved = not targets.saved.isdisjoint(modules)
        parameter.requires_grad_(is_saved and parameter.requires_grad)  # its module may have built it frozen
        if is_saved or not targets.frozen.isdisjoint(modules):
            whole.add(name)
    for name, module in list(stage.named_modules()):
        if isinstance(module, Projection):
            _adapt(module, targets.names.modules[name], targets)
        elif isinstance(module, Router):
            for theirs in targets.adapted.intersection(targets.names.modules[name]):
                key, experts = adapter_key(theirs), module.cfg.num_experts
                module.lora = ProjectionAdapters({key: LoRA(lora, hidden, experts)}, {key: experts})
        elif isinstance(module, MoE) and lora.moe_lora_mode == "perft_e":
            module.experts.bypass = MultiLoRAPERFTE(lora, hidden, module.cfg.num_experts)
        elif isinstance(module, MoE) and lora.moe_lora_mode == "perft_s":
            module.bypass = LoRA(lora, hidden, hidden)
    return whole | {name for name, parameter in stage.named_parameters() if parameter.requires_grad}


def _adapt(linear: Projection, projections: dict[str, tuple[int, ...]], targets: Targets) -> None:
    experts = linear.experts if isinstance(linear, GroupedLinear) else None
    split = linear.split if isinstance(linear, Linear) else None
    adapters = {
        adapter_key(name): LoRA(targets.lora, linear.in_features, widths, experts, split)
        for name, widths in projections.items()
        if name in targets.adapted
    }
    turns = iter(linear.turns)
    for name, widths in projections.items():
        for part, turn in enumerate(itertools.islice(turns, len(widths))):
            if name in targets.adapted:  # B has the rows of the matrix that it adapts
                adapters[adapter_key(name)].lora_B.interleave(*turn, part=part)
    if adapters:
        linear.lora = ProjectionAdapters(adapters, {adapter_key(name): sum(each) for name, each in projections.items()})
    if isinstance(linear, Linear):  # an adapter is called as often as its linear is, and on the same shapes
        for side in linear.modules():
            if isinstance(side, Linear):
                side.defers_weight_gradient = linear.defers_weight_gradient
