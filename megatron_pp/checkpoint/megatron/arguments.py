"""The arguments that Megatron-LM saves with a checkpoint, under the names that its parser gives them."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec

from megatron_pp.config.schema.keys import Count, Natural, NonNegative, Positive
from megatron_pp.config.schema.limits import MAX_LAYERS
from megatron_pp.config.schema.suggestions import did_you_mean
from megatron_pp.errors import ConfigError

_RENAMED = {"layernorm_epsilon": "norm_epsilon", "layernorm_zero_centered_gamma": "apply_layernorm_1p"}
"""The arguments that later releases have renamed, with their earlier names, which are those of the flags."""
_CORE = (
    "num_layers",
    "hidden_size",
    "ffn_hidden_size",
    "num_attention_heads",
    "norm_epsilon",
    "normalization",
    "position_embedding_type",
    "untie_embeddings_and_output_weights",
)
"""The arguments that a checkpoint must hold to describe its own model."""
_LIMITS: dict[str, tuple[Any, ...]] = {
    "normalization": ("RMSNorm",),
    "position_embedding_type": ("rope", "yarn"),
    "softmax_type": ("vanilla", "learnable"),
    "experimental_attention_variant": ("gated_delta_net",),
    "moe_router_score_function": ("softmax", "sigmoid"),
    "rope_type": ("rope", "yarn"),
    **dict.fromkeys(("apply_residual_connection_post_layernorm", "qk_l2_norm", "squared_relu", "use_mup"), (False,)),
    **dict.fromkeys(("moe_apply_probs_on_input", "moe_router_force_load_balancing", "enable_gpt_oss"), (False,)),
    **dict.fromkeys(("mtp_use_repeated_layer", "enable_mhc_connections", "is_hybrid_model"), (False,)),
    **dict.fromkeys(("spec", "no_rope_freq", "heterogeneous_layers_config_path", "hybrid_layer_pattern"), ()),
    **dict.fromkeys(("moe_expert_capacity_factor", "moe_latent_size", "moe_router_force_biased"), ()),
    **dict.fromkeys(("moe_mlp_glu_interleave_size", "moe_shared_expert_glu_interleave_size"), ()),
}
"""Arguments that change what the weights compute, with the only values that our layers have. None is always fine."""
_OF_TRAINING = (
    *("lr", "min_lr", "lr_decay_style", "weight_decay", "clip_grad", "adam_beta1", "adam_beta2", "adam_eps"),
    *("global_batch_size", "seq_length", "hidden_dropout", "attention_dropout"),
)
_OF_TRAINING_EXPERTS = ("moe_aux_loss_coeff", "moe_z_loss_coeff", "moe_router_bias_update_rate")


class Arguments(msgspec.Struct):
    """The arguments that an import uses. One that a release of Megatron-LM lacks defaults to having no effect."""

    iteration: Natural = 0
    consumed_train_samples: Natural = 0
    seq_length: Natural = 0
    seed: Natural = 1234
    max_position_embeddings: Count | None = None

    num_layers: Annotated[int, msgspec.Meta(ge=0, le=MAX_LAYERS)] = 0
    hidden_size: Natural = 0
    ffn_hidden_size: Natural = 0
    untie_embeddings_and_output_weights: bool = False
    norm_epsilon: Positive = 1e-5
    apply_layernorm_1p: bool = False
    """Whether norms multiply by one plus their weight."""
    fp32_residual_connection: bool = False
    add_bias_linear: bool = False
    mtp_num_layers: Natural = 0

    swiglu: bool = False
    quick_geglu: bool = False
    glu_linear_offset: float = 0.0
    activation_func_clamp_value: Positive | None = None

    num_attention_heads: Natural = 0
    group_query_attention: bool = False
    num_query_groups: Count | None = None
    kv_channels: Count | None = None
    add_qkv_bias: bool = False
    qk_layernorm: bool = False
    attention_output_gate: bool = False
    softmax_type: str = "vanilla"
    softmax_scale: Positive | None = None
    window_size: tuple[int, int] | None = None
    window_attn_skip_freq: Count | list[int] | None = None

    position_embedding_type: str = "rope"
    rotary_base: Positive = 10000.0
    rotary_percent: Positive = 1.0
    rotary_interleaved: bool = False
    rotary_seq_len_interpolation_factor: Positive | None = None
    use_rope_scaling: bool = False
    rope_scaling_factor: Positive = 8.0
    rotary_scaling_factor: Positive = 1.0
    mscale: NonNegative = 1.0
    mscale_all_dim: NonNegative = 0.0
    yarn_original_max_position_embeddings: Count = 4096
    yarn_beta_fast: Positive = 32.0
    yarn_beta_slow: Positive = 1.0
    yarn_correction_range_round_to_int: bool = True

    multi_latent_attention: bool = False
    q_lora_rank: Count | None = None
    kv_lora_rank: Count = 32
    qk_head_dim: Count = 128
    qk_pos_emb_head_dim: Count = 64
    v_head_dim: Count = 128
    rope_type: str = "yarn"
    original_max_position_embeddings: Count = 4096
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0

    experimental_attention_variant: str | None = None
    linear_attention_freq: Count | list[int] | None = None
    linear_num_key_heads: Count = 16
    linear_num_value_heads: Count = 32
    linear_key_head_dim: Count = 128
    linear_value_head_dim: Count = 128
    linear_conv_kernel_dim: Count = 4

    num_experts: Natural = 0
    moe_layer_freq: Count | list[int] = 1
    moe_ffn_hidden_size: Count | None = None
    moe_shared_expert_intermediate_size: Natural = 0
    moe_shared_expert_gate: bool = False
    moe_router_topk: Count = 2
    moe_router_score_function: str = "softmax"
    moe_router_pre_softmax: bool = False
    moe_router_num_groups: Natural = 0
    moe_router_group_topk: Natural = 0
    moe_router_topk_scaling_factor: NonNegative = 0.0
    moe_router_load_balancing_type: str | list[str] = "aux_loss"


class SavedArguments:
    """A checkpoint's arguments, with the user's `--arg` values in place of the saved ones. Raises ConfigError."""

    def __init__(self, common: Mapping[str, Any], given: Mapping[str, Any]) -> None:
        saved = getattr(common.get("args"), "state", common.get("args"))
        saved = _under_one_name(saved if isinstance(saved, dict) else {})
        saved["iteration"] = common.get("iteration")  # the argument of that name is where the job began
        known = [*Arguments.__struct_fields__, *_LIMITS]
        for name in _under_one_name(given).keys() - set(known):
            advice = did_you_mean(name, known) or "drop it"
            raise ConfigError(f"--arg {name} is not an argument that an import reads", advice=advice)
        self._all = {name: value for name, value in (saved | _under_one_name(given)).items() if value is not None}
        for name, allowed in _LIMITS.items():
            if name in self._all and self._all[name] not in allowed:
                raise unsupported(name, self._all[name], f"our layers have {allowed[0] if allowed else 'none'}")
        try:
            used = {name: self._all[name] for name in Arguments.__struct_fields__ if name in self._all}
            self.values = msgspec.convert(used, Arguments, strict=False)
        except msgspec.ValidationError as error:
            raise ConfigError(
                f"cannot use Megatron's arguments: {error}", advice="correct that with --arg NAME=VALUE"
            ) from None
        self.describes_a_model = all(saved.get(name) is not None for name in _CORE)
        """Whether Megatron-LM saved its arguments. Only then does an absent argument mean that a feature was off."""
        self.given = set(_under_one_name(given))

    def has(self, name: str) -> bool:
        return name in self._all

    def of_training(self) -> list[str]:
        """Returns, as `name=value`, the hyperparameters that a recipe must repeat to train on as Megatron would."""
        names = _OF_TRAINING + _OF_TRAINING_EXPERTS if self.values.num_experts else _OF_TRAINING
        return [f"{name}={self._all[name]}" for name in names if name in self._all]


def unsupported(name: str, value: Any, reason: str) -> ConfigError:
    return ConfigError(
        f"Megatron's {name}={value} is not supported: {reason}",
        advice=f"if the model is to run otherwise than it was trained, say so with --arg {name}=VALUE",
    )


def _under_one_name(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the arguments under their earlier names.

    A run that was resumed by a later release may have both names, and then used the value of the later one.
    """
    renamed = {_RENAMED[name]: value for name, value in arguments.items() if name in _RENAMED}
    return {name: value for name, value in arguments.items() if name not in _RENAMED} | renamed
