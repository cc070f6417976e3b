"""Adds LoRA adapters to a pipeline stage, and freezes the rest of it."""

import itertools

from megatron_pp.families.weight_names import adapter_key
from megatron_pp.lora.modules import LoRA, MultiLoRAPERFTE, ProjectionAdapters
from megatron_pp.lora.targets import Targets
from megatron_pp.model.decoder import Decoder
from megatron_pp.model.modules.layers import GroupedLinear, Linear, Projection
from megatron_pp.model.moe.layer import MoE
from megatron_pp.model.moe.router import Router


def inject_lora(stage: Decoder, targets: Targets) -> set[str]:
    """Adds the adapters that `targets` asks for, uninitialised, and freezes all else but the `modules_to_save`.

    Returns the names of the parameters that an adapter's file holds: all that train, and those of `frozen_modules`.
    """
    lora = targets.lora
    hidden = targets.cfg.hidden_size
    saved_whole = set()
    for name, parameter in stage.named_parameters():
        modules = targets.names.modules[name.rpartition(".")[0]]
        is_saved = not targets.saved.isdisjoint(modules)
        parameter.requires_grad_(is_saved and parameter.requires_grad)  # its module may have built it frozen
        if is_saved or not targets.frozen.isdisjoint(modules):
            saved_whole.add(name)
    for name, module in list(stage.named_modules()):
        if isinstance(module, Projection):
            _adapt(module, targets.names.modules[name], targets)
        elif isinstance(module, Router):
            for hf_name in targets.adapted.intersection(targets.names.modules[name]):
                key = adapter_key(hf_name)
                experts = module.cfg.num_experts
                module.lora = ProjectionAdapters({key: LoRA(lora, hidden, experts)}, {key: experts})
        elif isinstance(module, MoE) and lora.moe_lora_mode == "perft_e":
            module.experts.bypass = MultiLoRAPERFTE(lora, hidden, module.cfg.num_experts)
        elif isinstance(module, MoE) and lora.moe_lora_mode == "perft_s":
            module.bypass = LoRA(lora, hidden, hidden)
    return saved_whole | {name for name, parameter in stage.named_parameters() if parameter.requires_grad}


def _adapt(linear: Projection, projections: dict[str, tuple[int, ...]], targets: Targets) -> None:
    """Gives a linear an adapter for each of its targeted `projections`, which are Hugging Face names with widths."""
    experts = linear.experts if isinstance(linear, GroupedLinear) else None
    split = linear.split if isinstance(linear, Linear) else None
    adapters = {
        adapter_key(name): LoRA(targets.lora, linear.in_features, widths, experts, split)
        for name, widths in projections.items()
        if name in targets.adapted
    }
    cycles = iter(linear.cycles)
    for name, widths in projections.items():
        for part, cycle in enumerate(itertools.islice(cycles, len(widths))):
            if name in targets.adapted:  # B has the rows of the matrix that it adapts
                adapters[adapter_key(name)].lora_B.interleave(*cycle, part=part)
    if adapters:
        out_features = {adapter_key(name): sum(widths) for name, widths in projections.items()}
        linear.lora = ProjectionAdapters(adapters, out_features)
    if isinstance(linear, Linear):  # an adapter is called as often as its linear is, and on the same shapes
        for matrix in linear.modules():
            if isinstance(matrix, Linear):
                matrix.defers_weight_gradient = linear.defers_weight_gradient
