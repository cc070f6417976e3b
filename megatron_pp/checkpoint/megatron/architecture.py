"""Translates Megatron-LM's arguments into values of `model_cfg`. Each argument is honoured or refused."""

import math
from typing import Any

from megatron_pp.checkpoint.megatron.arguments import Arguments, unsupported
from megatron_pp.config.mixers import LayerType, shortest_pattern
from megatron_pp.config.rope import RopeScalingConfig
from megatron_pp.families.gpt_oss import GptOss
from megatron_pp.families.qwen3_5 import Qwen35, Qwen35Moe
from megatron_pp.model.modules.rope import yarn_sharpening

LATENT_NORM_EPS = 1e-6
"""The epsilon of our latent attention's norms, whatever `norm_eps` is. Megatron gives them its `norm_epsilon`."""


def settings_of_arguments(args: Arguments) -> dict[str, Any]:
    """Returns the values of `model_cfg`, except `vocab_size`, which the embedding's shape gives. Raises ConfigError."""
    _require_our_activation(args)
    return {
        "family": _family(args),
        "num_layers": args.num_layers,
        "hidden_size": args.hidden_size,
        "ffn_hidden_size": args.ffn_hidden_size,
        "num_attention_heads": args.num_attention_heads,
        "tie_embeddings": not args.untie_embeddings_and_output_weights,
        "norm_eps": args.norm_epsilon,
        "rope_theta": args.rotary_base,
        "fp32_residual_connection": args.fp32_residual_connection,
        "moe": _experts(args) if args.num_experts and any(_has_experts(args)) else None,
        "mtp": {"num_layers": args.mtp_num_layers} if args.mtp_num_layers else None,
        **(_latent_attention(args) if args.multi_latent_attention else _attention(args)),
        **_layer_types(args),
    }


def _family(args: Arguments) -> str | None:
    """Returns the family that the arguments need, or None if the other keys of `model_cfg` describe the model."""
    if args.softmax_type == "learnable":
        return GptOss.name
    if args.add_bias_linear:
        raise unsupported("add_bias_linear", True, "only gpt-oss, which has softmax_type=learnable, has those biases")
    if args.attention_output_gate:
        return Qwen35Moe.name if args.num_experts else Qwen35.name
    return None


def _require_our_activation(args: Arguments) -> None:
    if args.quick_geglu:
        only_routed = args.num_experts and all(_has_experts(args)) and not args.moe_shared_expert_intermediate_size
        if not (only_routed and args.activation_func_clamp_value and args.glu_linear_offset == 1):
            reason = "only routed experts have it, as in gpt-oss: with a clamp, and glu_linear_offset=1"
            raise unsupported("quick_geglu", True, reason)
    elif not args.swiglu:
        raise unsupported("swiglu", False, "our MLPs are gated")
    elif args.softmax_type == "learnable":
        raise unsupported("softmax_type", "learnable", "only gpt-oss, which has quick_geglu, has sinks")
    else:
        for name in ("activation_func_clamp_value", "glu_linear_offset"):
            if value := getattr(args, name):
                raise unsupported(name, value, "our SwiGLU is plain")


def _attention(args: Arguments) -> dict[str, Any]:
    scalar = args.softmax_scale and args.softmax_scale**-2
    if scalar and not math.isclose(scalar, round(scalar), rel_tol=1e-6):
        raise unsupported("softmax_scale", args.softmax_scale, "ours is one over the root of a whole number")
    return {
        "num_query_groups": args.num_query_groups if args.group_query_attention else None,
        "head_dim": args.kv_channels,
        "qk_norm": args.qk_layernorm,
        "qkv_bias": args.add_qkv_bias or args.add_bias_linear,
        "attention_scalar": scalar and round(scalar),
        "rotary_fraction": args.rotary_percent,
        "rope_scaling": _rope_scaling(args),
    }


def _rope_scaling(args: Arguments) -> dict[str, Any] | None:
    if args.position_embedding_type == "yarn":
        return _yarn(
            args,
            original_length=args.yarn_original_max_position_embeddings,
            beta_fast=args.yarn_beta_fast,
            beta_slow=args.yarn_beta_slow,
            truncate=args.yarn_correction_range_round_to_int,
        )
    stretch = args.rotary_seq_len_interpolation_factor
    if stretch and args.use_rope_scaling:
        raise unsupported("rotary_seq_len_interpolation_factor", stretch, "it cannot be combined with use_rope_scaling")
    if args.use_rope_scaling:
        return {"kind": "llama3", "factor": args.rope_scaling_factor}
    return {"kind": "linear", "factor": stretch} if stretch else None


def _yarn(args: Arguments, **ramp: Any) -> dict[str, Any] | None:
    """Returns the `rope_scaling` of YaRN. `ramp` has the keys that say which frequencies are interpolated."""
    if args.rotary_scaling_factor == 1:
        return None
    scaling = {"kind": "yarn", "factor": args.rotary_scaling_factor, **ramp}
    if args.mscale and args.mscale_all_dim:
        return scaling | {"mscale": args.mscale, "mscale_all_dim": args.mscale_all_dim}
    if (args.mscale, args.mscale_all_dim) == (1, 0):
        return scaling
    # Megatron takes the ratio even if one of the two is 0, where we would take neither.
    stretch = RopeScalingConfig(factor=args.rotary_scaling_factor)
    ratio = yarn_sharpening(stretch, args.mscale) / yarn_sharpening(stretch, args.mscale_all_dim)
    return scaling | {"attention_factor": ratio, "mscale_all_dim": args.mscale_all_dim or None}


def _latent_attention(args: Arguments) -> dict[str, Any]:
    is_yarn = args.rope_type == "yarn"
    if args.norm_epsilon != LATENT_NORM_EPS:
        raise unsupported("norm_epsilon", args.norm_epsilon, f"the norms of our latents have {LATENT_NORM_EPS}")
    if args.rotary_interleaved:
        raise unsupported("rotary_interleaved", True, "latent attention pairs its features itself")
    if not is_yarn and args.rotary_percent < 1:
        raise unsupported("rotary_percent", args.rotary_percent, "latent attention rotates all of qk_pos_emb_head_dim")
    if not is_yarn and args.mscale_all_dim and args.rotary_scaling_factor > 1:
        raise unsupported("mscale_all_dim", args.mscale_all_dim, "it sharpens our scores only with rope_type=yarn")
    ramp = {"beta_fast": args.beta_fast, "beta_slow": args.beta_slow}
    return {
        "head_dim": args.qk_head_dim + args.qk_pos_emb_head_dim,
        "latent_attention": {
            "query_rank": args.q_lora_rank,
            "key_value_rank": args.kv_lora_rank,
            "rotary_head_dim": args.qk_pos_emb_head_dim,
            "value_head_dim": args.v_head_dim,
        },
        "rope_scaling": _yarn(args, original_length=args.original_max_position_embeddings, **ramp) if is_yarn else None,
    }


def _layer_types(args: Arguments) -> dict[str, Any]:
    """Returns the keys that say which layers have full, sliding-window or linear attention."""
    earlier_tokens = args.window_size[0] if args.window_size else -1
    slides = _all_but_every(args, "window_attn_skip_freq") if earlier_tokens >= 0 else [False] * args.num_layers
    is_linear = [False] * args.num_layers
    if args.experimental_attention_variant:
        is_linear = _all_but_every(args, "linear_attention_freq")
    types: list[LayerType] = []
    for linear, sliding in zip(is_linear, slides, strict=True):
        if linear:
            types.append("linear_attention")
        else:
            types.append("sliding_attention" if sliding else "full_attention")
    is_mixed = len(set(types)) > 1
    if is_mixed and any(slides[: args.mtp_num_layers]):  # Megatron numbers the MTP layers from 1 again
        raise unsupported("window_size", args.window_size, "among mixed layers, our MTP layers use full attention")
    linear_sizes = {
        "num_key_heads": args.linear_num_key_heads,
        "num_value_heads": args.linear_num_value_heads,
        "key_head_dim": args.linear_key_head_dim,
        "value_head_dim": args.linear_value_head_dim,
        "conv_width": args.linear_conv_kernel_dim,
    }
    return {
        # Left unset, a family would fill in its own pattern.
        "layer_types": shortest_pattern(types) if is_mixed or any(is_linear) or _family(args) else None,
        "sliding_window": earlier_tokens + 1 if "sliding_attention" in types else None,
        "linear_attention": linear_sizes if any(is_linear) else None,
    }


def _all_but_every(args: Arguments, name: str) -> list[bool]:
    """Returns a flag for each layer, from an argument that is a list of 0 and 1, or N to leave out every Nth layer."""
    pattern = getattr(args, name)
    if isinstance(pattern, list):
        return _flag_per_layer(args, name)
    return [pattern is None or (layer + 1) % pattern != 0 for layer in range(args.num_layers)]


def _flag_per_layer(args: Arguments, name: str) -> list[bool]:
    if len(pattern := getattr(args, name)) != args.num_layers:
        raise unsupported(name, pattern, f"it needs an entry for each of the {args.num_layers} layers")
    return list(map(bool, pattern))


def _has_experts(args: Arguments) -> list[bool]:
    if isinstance(args.moe_layer_freq, list):
        return _flag_per_layer(args, "moe_layer_freq")
    return [layer % args.moe_layer_freq == 0 for layer in range(args.num_layers)]


def _experts(args: Arguments) -> dict[str, Any]:
    """Returns the values of `model_cfg.moe`."""
    has_experts = _has_experts(args)
    top_k = args.moe_router_topk
    if has_experts != sorted(has_experts):
        raise unsupported("moe_layer_freq", args.moe_layer_freq, "our dense layers are the first")
    balancing = args.moe_router_load_balancing_type
    if any(kind in balancing for kind in ("sinkhorn", "quantile_balancing")):
        raise unsupported("moe_router_load_balancing_type", balancing, "our routers choose the highest scores")
    is_sigmoid = args.moe_router_score_function == "sigmoid"
    width = args.moe_ffn_hidden_size or args.ffn_hidden_size
    shared_width = args.moe_shared_expert_intermediate_size
    is_one_shared = args.moe_shared_expert_gate or shared_width % width != 0
    settings = {
        "num_experts": args.num_experts,
        "top_k": top_k,
        "ffn_hidden_size": width,
        "num_shared_experts": int(shared_width > 0) if is_one_shared else shared_width // width,
        "shared_ffn_hidden_size": shared_width if is_one_shared and shared_width else None,
        "num_dense_layers": has_experts.count(False),
        "score_function": args.moe_router_score_function,
        # A softmax over the chosen logits is the softmax over all, scaled to sum to 1.
        "normalize_top_k": top_k > 1 if is_sigmoid else not args.moe_router_pre_softmax,
        "routing_scale": args.moe_router_topk_scaling_factor or 1.0,
        "swiglu_limit": args.activation_func_clamp_value,
    }
    if not (top_groups := args.moe_router_group_topk):
        return settings
    sums_two_scores = top_k // top_groups == 2 and (is_sigmoid or args.moe_router_pre_softmax)
    if top_groups < args.moe_router_num_groups and not sums_two_scores:
        reason = f"Megatron ranks a group by its {top_k // top_groups} best, and we by the two best after scoring"
        raise unsupported("moe_router_group_topk", top_groups, reason)
    return settings | {"num_groups": args.moe_router_num_groups, "top_groups": top_groups}
