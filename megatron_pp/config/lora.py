"""LoRA: which modules get adapters, named as in Hugging Face models."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from megatron_pp.config.dtypes import DTypeName
from megatron_pp.config.schema import Count, Fraction, Natural, Positive, one_of
from megatron_pp.errors import ConfigError

if TYPE_CHECKING:
    from megatron_pp.config.model import MegatronPPModelConfig

LORA_STRUCTURE_KEYS = ("rank", "alpha", "target_modules", "modules_to_save", "frozen_modules", "moe_lora_mode")
"""The keys that decide what an adapter's weights mean."""

EMBEDDING_MODULES = {"model.embed_tokens", "lm_head"}
MLP_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
MIXTRAL_PROJECTIONS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


@dataclass
class LoRAConfig:
    """Freezes the model, and trains low-rank adapters on it."""

    rank: Count = 16
    """Inner width of each adapter."""
    alpha: Positive = 32.0
    """An adapter's output is scaled by alpha / rank."""
    dropout: Fraction = 0.0
    """Dropout on each adapter's input."""
    target_modules: list[str] | None = None
    """Endings of module names, such as q_proj, mlp.down_proj or experts. Unset is every projection in the blocks."""
    modules_to_save: list[str] | None = None
    """Modules trained in full and saved with the adapter: embed_tokens, lm_head, gate (the router), or any norm."""
    moe_lora_mode: Literal["per_projection", "perft_e", "perft_s"] = "per_projection"
    """Adapters inside each expert; one bypass around each expert; or one bypass around all of them."""
    adapter: str | None = None
    """A saved adapter, ours or peft's, to start from. It sets rank, alpha, the modules and the mode."""
    save_dtype: DTypeName = "bfloat16"
    """Dtype of saved and broadcast adapters: bfloat16 or float32. Checkpoints always keep full precision."""
    broadcast_interval: Natural | None = None
    """Steps between adapters put in broadcasts/ for an inference server. Unset follows the checkpoints; 0 is off."""
    keep_broadcasts: Count | None = 2
    """Newest broadcasts to keep. None keeps all."""
    frozen_modules: list[str] | None = None
    """Modules saved with the adapter but not trained, as under peft's save_embedding_layers. adapter sets it."""

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


def adaptable_modules(cfg: "MegatronPPModelConfig") -> list[str]:
    """`...mlp.experts.up_proj` stands for that projection in all of a layer's experts."""
    modules = []
    for layer in range(cfg.num_layers):
        mlps = ["mlp"]
        if cfg.moe and cfg.has_experts(layer):
            mlps = ["mlp.experts"] + ["mlp.shared_experts"] * bool(cfg.moe.num_shared_experts)
        names = [f"self_attn.{part}_proj" for part in "qkvo"] + [f"{mlp}.{p}" for mlp in mlps for p in MLP_PROJECTIONS]
        modules += [f"model.layers.{layer}.{name}" for name in names]
    return modules


def savable_modules(cfg: "MegatronPPModelConfig") -> list[str]:
    modules = ["model.embed_tokens", "model.norm", "lm_head"]
    for layer in range(cfg.num_layers):
        names = ["input_layernorm", "post_attention_layernorm"]
        names += ["self_attn.q_norm", "self_attn.k_norm"] * cfg.qk_norm + ["mlp.gate"] * cfg.has_experts(layer)
        modules += [f"model.layers.{layer}.{name}" for name in names]
    return modules


def adapted_modules(cfg: "MegatronPPModelConfig") -> set[str]:
    """The projections that get an adapter of their own. A bypass takes the place of those inside experts."""
    assert cfg.lora is not None
    modules, targets = adaptable_modules(cfg), cfg.lora.target_modules
    chosen = set(modules) if targets is None else _matching(modules, targets, "target_modules")
    return {module for module in chosen if cfg.lora.moe_lora_mode == "per_projection" or ".experts." not in module}


def saved_modules(cfg: "MegatronPPModelConfig") -> set[str]:
    """Those that are trained in full."""
    assert cfg.lora is not None
    return _with_tied(_matching(savable_modules(cfg), cfg.lora.modules_to_save or [], "modules_to_save"), cfg)


def frozen_modules(cfg: "MegatronPPModelConfig") -> set[str]:
    """Those that the adapter brings along in place of the base's, and that nothing trains."""
    assert cfg.lora is not None
    named = _matching(savable_modules(cfg), cfg.lora.frozen_modules or [], "frozen_modules")
    return _with_tied(named, cfg) - saved_modules(cfg)


def _with_tied(modules: set[str], cfg: "MegatronPPModelConfig") -> set[str]:
    return modules | EMBEDDING_MODULES if cfg.tie_embeddings and modules & EMBEDDING_MODULES else modules


def _matching(modules: list[str], endings: list[str], key: str) -> set[str]:
    matched = set()
    for ending in endings:
        prefix, dot, leaf = ending.rpartition(".")
        wanted = f".{prefix}{dot}{MIXTRAL_PROJECTIONS[leaf]}" if leaf in MIXTRAL_PROJECTIONS else f".{ending}"
        among = [module for module in modules if leaf not in MIXTRAL_PROJECTIONS or ".experts." in module]
        found = {m for m in among if f".{m}".endswith(wanted) or f".{m.rpartition('.')[0]}".endswith(wanted)}
        if not found:
            leaves = dict.fromkeys(module.rpartition(".")[2] for module in modules)
            choices = [*leaves, *["experts"] * any(".experts." in module for module in modules)]
            raise ConfigError(
                f"model_cfg.lora.{key}: {ending!r} matches no module of this model; use {one_of(choices)}"
            )
        matched |= found
    return matched


def validate_lora(cfg: "MegatronPPModelConfig") -> None:
    assert cfg.lora is not None
    mode = cfg.lora.moe_lora_mode
    if mode != "per_projection" and cfg.moe is None:
        raise ConfigError(
            f"model_cfg.lora.moe_lora_mode={mode} bypasses experts, and this model has none; use per_projection"
        )
    if cfg.moe and cfg.moe.bias_update_rate:
        raise ConfigError("model_cfg.moe.bias_update_rate would change the base that LoRA freezes; set it to 0")
    frozen_modules(cfg)
    if not adapted_modules(cfg) and mode == "per_projection":
        raise ConfigError(
            "model_cfg.lora.target_modules is empty, so there is nothing to adapt; name a module or unset it"
        )
