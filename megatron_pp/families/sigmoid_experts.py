"""What DeepSeek-V3 and GLM-4 MoE share: sigmoid routers with groups and a selection bias, and MTP layers."""

from collections.abc import Mapping
from typing import Any, ClassVar

from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.families.config_json import read_named, write_named
from megatron_pp.families.family import Family
from megatron_pp.families.mixtral import Mixtral
from megatron_pp.model.decoder import TIED_WEIGHT

_MOE_NAMES = {
    "num_experts": "n_routed_experts",
    "top_k": "num_experts_per_tok",
    "ffn_hidden_size": "moe_intermediate_size",
    "num_shared_experts": "n_shared_experts",
    "num_dense_layers": "first_k_dense_replace",
    "normalize_top_k": "norm_topk_prob",
    "num_groups": "n_group",
    "top_groups": "topk_group",
    "routing_scale": "routed_scaling_factor",
}


class SigmoidExperts(Family):
    has_experts = True
    expert_settings: ClassVar = {"score_function": "sigmoid"}
    config_defaults: ClassVar[Mapping[str, Any]] = {
        **Family.config_defaults,
        "num_experts_per_tok": 8,
        "n_shared_experts": 1,
        "norm_topk_prob": True,
        "num_nextn_predict_layers": 1,
    }
    config_limits: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        **Family.config_limits,
        "scoring_func": ("sigmoid",),
        "topk_method": ("noaux_tc",),
        "moe_layer_freq": (1,),
    }
    selection_bias_name = "e_score_correction_bias"
    mtp_field = "num_nextn_predict_layers"
    # A model with sigmoid routers and no `model_cfg.family` may have saved or targeted adapters under Mixtral's names.
    expert_aliases = Mixtral.expert_aliases

    def loaded_name(self, name: str) -> str:
        return Mixtral().loaded_name(name)

    def read_config(self, config: Mapping[str, Any]) -> dict[str, Any]:
        settings = super().read_config(config)
        moe = read_named(config, _MOE_NAMES) | dict(self.expert_settings)
        moe["num_experts"] = config.get("num_local_experts", moe["num_experts"])
        return settings | {"moe": moe}

    def write_config(self, cfg: MegatronPPModelConfig) -> dict[str, Any]:
        experts = write_named(cfg.moe, _MOE_NAMES) if cfg.moe else {"first_k_dense_replace": cfg.num_layers}
        return super().write_config(cfg) | experts

    def zero_tensors(self, cfg: MegatronPPModelConfig) -> dict[str, tuple[int, ...]]:
        """Returns the three empty matrices that transformers expects of a model without shared experts."""
        if cfg.moe is None or cfg.moe.num_shared_experts:
            return {}
        shapes = {"gate_proj": (0, cfg.hidden_size), "up_proj": (0, cfg.hidden_size), "down_proj": (cfg.hidden_size, 0)}
        return {
            f"{self.layer_prefix.format(layer)}mlp.shared_experts.{name}.weight": shape
            for layer in range(cfg.moe.num_dense_layers, cfg.mtp_layers.stop)
            for name, shape in shapes.items()
        }

    def copied_tensors(self, cfg: MegatronPPModelConfig) -> dict[str, str]:
        """Returns each MTP layer's copies of the embedding and head. Servers load it as a model of its own."""
        sources = {
            "embed_tokens": TIED_WEIGHT,
            "shared_head.head": TIED_WEIGHT if cfg.tie_embeddings else "head.weight",
        }
        prefixes = map(self.layer_prefix.format, self.stored_mtp_layers(cfg))
        return {f"{prefix}{name}.weight": source for prefix in prefixes for name, source in sources.items()}
