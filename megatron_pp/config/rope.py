"""Configures the scaling of rotary position embeddings (RoPE) for long contexts."""

from dataclasses import dataclass, fields
from typing import Literal

from megatron_pp.config.schema.keys import Count, Positive, one_of
from megatron_pp.config.schema.origins import Section
from megatron_pp.errors import ConfigError

KEYS_OF_KINDS = {
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_length"),
    "yarn": (
        "factor",
        "original_length",
        "beta_fast",
        "beta_slow",
        "truncate",
        "attention_factor",
        "mscale",
        "mscale_all_dim",
    ),
}


@dataclass(kw_only=True)
class RopeScalingConfig(Section):
    """Stretches rotary positions beyond the length that a model was first trained on."""

    # Method
    kind: Literal["llama3", "linear", "yarn"] = "llama3"
    """The scaling method. linear slows every frequency. llama3 and yarn slow only the long wavelengths, and yarn also
    sharpens the attention scores."""
    factor: Positive = 8.0
    """The scaling factor, by which the frequencies are divided."""
    original_length: Count = 8192
    """For llama3 and yarn, the sequence length before scaling. Unset is that of the starting weights, if there are
    any."""

    # Llama 3
    low_freq_factor: Positive = 1.0
    """For llama3, wavelengths above original_length / low_freq_factor are slowed in full."""
    high_freq_factor: Positive = 4.0
    """For llama3, wavelengths below original_length / high_freq_factor are left alone."""

    # YaRN
    beta_fast: Positive = 32.0
    """For yarn, frequencies that rotate more often than this within original_length are left alone."""
    beta_slow: Positive = 1.0
    """For yarn, frequencies that rotate less often than this within original_length are slowed in full."""
    truncate: bool = True
    """For yarn, rounds the range between beta_fast and beta_slow outwards, to whole frequencies."""
    attention_factor: Positive | None = None
    """For yarn, a factor on the rotated features. Unset is m(1), where m(x) = 1 + 0.1 x ln(factor)."""
    mscale: Positive | None = None
    """For yarn, this and mscale_all_dim make an unset attention_factor m(mscale) / m(mscale_all_dim)."""
    mscale_all_dim: Positive | None = None
    """For yarn, latent attention also multiplies its scores by the square of m(mscale_all_dim)."""

    def validate(self, theta: float) -> None:
        key, used = "model_cfg.rope_scaling", KEYS_OF_KINDS[self.kind]
        if self.high_freq_factor <= self.low_freq_factor:
            raise ConfigError(f"{key}.high_freq_factor must be above low_freq_factor")
        if self.kind == "yarn" and theta <= 1:
            raise ConfigError(
                f"{key}.kind=yarn needs frequencies that fall", advice="raise model_cfg.rope_theta above 1"
            )
        if self.beta_fast < self.beta_slow:
            raise ConfigError(f"{key}.beta_fast must not be below beta_slow")
        if any(getattr(self, each.name) != each.default for each in fields(self) if each.name not in ("kind", *used)):
            raise ConfigError(f"{key}.kind={self.kind} uses only {one_of(used, 'and')}", advice="remove its other keys")
