"""Checks that the user has described the model of a Megatron checkpoint that does not describe itself.

megatron-core alone saves no arguments. Shapes expose a wrong width or depth, but many settings leave no trace in the
tensors, and a wrong guess at one gives a model that loads and computes something else. So each of those is asked for.
"""

from collections.abc import Iterator
from pathlib import Path

from megatron_pp.checkpoint.megatron.architecture import LATENT_NORM_EPS
from megatron_pp.checkpoint.megatron.arguments import SavedArguments, unsupported
from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.config.schema.keys import one_of
from megatron_pp.errors import ConfigError

_OF_THE_RUN = ("iteration", "consumed_train_samples", "seq_length", "seed", "max_position_embeddings")
_MEANINGS = {
    "apply_layernorm_1p": "whether norms multiply by one plus their weight: layernorm_zero_centered_gamma",
    "rotary_interleaved": "whether RoPE rotates neighbouring features as pairs",
    "swiglu": "whether the MLP's gate is SiLU, and not megatron-core's default, GELU",
}


def require_arguments(path: Path, saved: SavedArguments, cfg: MegatronPPModelConfig, is_fully_described: bool) -> None:
    """Raises ConfigError if an argument is missing that has no equivalent in `model_cfg`.

    `is_fully_described` says that a config or a recipe gave all of `cfg`.
    """
    needed = ["apply_layernorm_1p"]
    if not saved.describes_a_model and not cfg.latent_attention:
        needed.append("rotary_interleaved")
    if not saved.describes_a_model and not is_fully_described and not (cfg.moe and cfg.moe.swiglu_limit):
        needed.append("swiglu")
    if missing := [f"--arg {name}=true or false ({_MEANINGS[name]})" for name in needed if not saved.has(name)]:
        raise ConfigError(
            f"{path} does not say how its tensors are to be read", advice=f"pass {one_of(missing, 'and')}"
        )


def require_keys(path: Path, cfg: MegatronPPModelConfig, overridden: set[str]) -> None:
    """Raises ConfigError if overrides alone describe the model, and leave out a key that no shape reveals.

    `overridden` has the keys that they set.
    """

    def is_given(key: str) -> bool:
        return any(f"{other}.".startswith(f"{key}.") for other in overridden)

    if missing := [key for name in _keys_without_a_shape(cfg) if not is_given(key := f"model_cfg.{name}")]:
        raise ConfigError(
            f"{path} does not hold its architecture",
            advice=f"give it with --config or --recipe, or as overrides that also set {one_of(missing, 'and')}, which "
            "no shape tells (None where the model has no such thing)",
        )


def _keys_without_a_shape(cfg: MegatronPPModelConfig) -> Iterator[str]:
    """Yields the keys of `model_cfg` that change what this model computes, and no tensor's shape."""
    yield from ("num_attention_heads", "norm_eps", "rope_theta", "rope_scaling")
    if not cfg.latent_attention:
        yield from ("rotary_fraction", "attention_scalar", "sliding_window")
    if cfg.sliding_window:
        yield "layer_types"
    if cfg.rope_scaling:
        yield from ("rope_scaling.kind", "rope_scaling.factor")
    if cfg.rope_scaling and cfg.rope_scaling.kind == "yarn":  # Megatron fixes the other constants of llama3
        yield from (f"rope_scaling.{key}" for key in ("original_length", "beta_fast", "beta_slow"))
        yield from (f"rope_scaling.{key}" for key in ("truncate", "mscale", "mscale_all_dim"))
    if cfg.linear_attention:
        yield "linear_attention.num_key_heads"
    if cfg.moe:
        yield from (f"moe.{key}" for key in ("top_k", "score_function", "normalize_top_k", "routing_scale"))
        yield from ("moe.num_groups", "moe.swiglu_limit")
    if cfg.moe and cfg.moe.num_groups > 1:
        yield "moe.top_groups"


def require_megatrons_function(saved: SavedArguments, cfg: MegatronPPModelConfig) -> None:
    """Raises ConfigError if the model that the user describes would not compute what it did in Megatron.

    `settings_of_arguments` makes the same checks for a checkpoint that describes itself.
    """
    if unused := sorted(saved.given - {*_OF_THE_RUN, *_MEANINGS}):
        raise ConfigError(
            f"--arg {unused[0]} has no effect, since the checkpoint's arguments do not describe its model",
            advice="drop it, and set the model_cfg key that docs/coming_from_megatron_lm.md gives for that flag",
        )
    if saved.has("swiglu") and not saved.values.swiglu and not (cfg.moe and cfg.moe.swiglu_limit):
        raise unsupported("swiglu", False, "our MLPs are gated with SiLU")
    if cfg.latent_attention and saved.values.rotary_interleaved:
        raise unsupported("rotary_interleaved", True, "latent attention pairs its features itself")
    if cfg.latent_attention and cfg.norm_eps != LATENT_NORM_EPS:
        raise ConfigError(
            f"Megatron gives the norms of latents the epsilon {cfg.norm_eps}, and ours have {LATENT_NORM_EPS}",
            advice="if the model is to run otherwise than it was trained, say so with "
            f"model_cfg.norm_eps={LATENT_NORM_EPS}",
        )
    if (moe := cfg.moe) and moe.top_groups < moe.num_groups and (best := moe.top_k // moe.top_groups) != 2:
        raise ConfigError(
            f"Megatron ranks a group of experts by its {best} best, and we by its two best",
            advice="if the model is to run otherwise than it was trained, say so with "
            f"model_cfg.moe.top_groups={moe.num_groups}",
        )
