"""Adds adapters to a stage and freezes the rest of it."""

import torch

from megatron_pp.config.lora import LoRAConfig, adapted_modules, frozen_modules, saved_modules
from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.lora.modules import LoRA, MultiLoRAPERFTE, ProjectionAdapters
from megatron_pp.model.decoder import Decoder
from megatron_pp.model.huggingface import huggingface_modules
from megatron_pp.model.layers import GroupedLinear, Linear
from megatron_pp.model.moe import MoE


def inject_lora(stage: Decoder, cfg: MegatronPPModelConfig) -> None:
    """The new parameters are not initialised."""
    assert cfg.lora is not None
    adapted, saved = adapted_modules(cfg), saved_modules(cfg)
    for name, parameter in stage.named_parameters():
        modules = huggingface_modules(name.rpartition(".")[0], len(parameter), cfg)
        parameter.requires_grad_(not saved.isdisjoint(modules))
    for name, module in list(stage.named_modules()):
        if isinstance(module, Linear | GroupedLinear):
            _adapt(module, huggingface_modules(name, module.weight.shape[-2], cfg), adapted, cfg.lora)
        elif isinstance(module, MoE) and cfg.lora.moe_lora_mode == "perft_e":
            module.experts.bypass = MultiLoRAPERFTE(cfg.lora, cfg.hidden_size, module.cfg.num_experts)
        elif isinstance(module, MoE) and cfg.lora.moe_lora_mode == "perft_s":
            module.bypass = LoRA(cfg.lora, cfg.hidden_size, cfg.hidden_size)


def _adapt(linear: Linear | GroupedLinear, projections: dict[str, int], adapted: set[str], cfg: LoRAConfig) -> None:
    experts = len(linear.weight) if isinstance(linear, GroupedLinear) else None
    widths = {module.rpartition(".")[2]: width for module, width in projections.items()}
    adapters = {
        module.rpartition(".")[2]: LoRA(cfg, linear.weight.shape[-1], width, experts)
        for module, width in projections.items()
        if module in adapted
    }
    if adapters:
        linear.lora = ProjectionAdapters(adapters, widths)


def is_adapter(parameter_name: str) -> bool:
    return parameter_name.endswith((".lora_A.weight", ".lora_B.weight"))


def adapter_names(stage: Decoder, cfg: MegatronPPModelConfig) -> set[str]:
    """The parameters of a stage that belong to the adapter and not to the base: all that train, and frozen modules."""
    frozen = frozen_modules(cfg)
    return {
        name
        for name, parameter in stage.named_parameters()
        if parameter.requires_grad
        or (not is_adapter(name) and frozen & huggingface_modules(name.rpartition(".")[0], len(parameter), cfg).keys())
    }


def adapter_shapes(cfg: MegatronPPModelConfig, only_trained: bool = False) -> list[tuple[str, tuple[int, ...]]]:
    """Of `adapter_names` in the whole model."""
    with torch.device("meta"):
        inject_lora(model := Decoder(cfg), cfg)
    names = adapter_names(model, cfg)
    return [
        (name, tuple(parameter.shape))
        for name, parameter in model.named_parameters()
        if name in names and (parameter.requires_grad or not only_trained)
    ]
