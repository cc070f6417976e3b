"""Configures LoRA fine-tuning. Modules are named as in Hugging Face models."""

from dataclasses import dataclass
from typing import Literal

from megatron_pp.config.schema.dtypes import DTypeName
from megatron_pp.config.schema.identity import same_curve
from megatron_pp.config.schema.keys import Count, Fraction, Natural, Positive
from megatron_pp.config.schema.limits import LoRARank
from megatron_pp.config.schema.origins import Section

AdapterFormat = Literal["peft", "vllm", "sglang"]

LORA_STRUCTURE_KEYS = ("rank", "alpha", "target_modules", "modules_to_save", "frozen_modules", "moe_lora_mode")
"""These keys decide what an adapter's weights mean."""


@dataclass(kw_only=True)
class LoRAConfig(Section):
    """Freezes the model, and trains low-rank adapters on it."""

    # Adapters
    rank: LoRARank = 16
    """The LoRA rank, which is the inner width of each adapter."""
    alpha: Positive = 32.0
    """The LoRA alpha. An adapter's output is scaled by alpha / rank."""
    dropout: Fraction = 0.0
    """The dropout probability on each adapter's input."""
    adapter: str | None = None
    """A saved adapter, ours or peft's, to start from. It sets rank, alpha, the three lists of modules and
    moe_lora_mode."""

    # Modules
    target_modules: list[str] | None = None
    """The modules that get adapters: endings of module names as in the Hugging Face model, or experts. Unset is every
    projection in the blocks."""
    modules_to_save: list[str] | None = None
    """The modules that are trained in full and saved with the adapter: the embedding, the head, routers or norms, named
    as in target_modules."""
    frozen_modules: list[str] | None = None
    """The modules that are saved with the adapter but not trained, as under peft's save_embedding_layers. Starting from
    an adapter sets this."""
    moe_lora_mode: Literal["per_projection", "perft_e", "perft_s"] = "per_projection"
    """Where the adapters of MoE experts go: on each projection inside each expert (per_projection), around each expert
    (perft_e), or around all of them (perft_s)."""

    # Saving and serving
    save_dtype: DTypeName | None = same_curve(None)
    """The dtype of saved and broadcast adapters: bfloat16 or float32. Unset is model_cfg.params_dtype."""
    save_format: AdapterFormat = same_curve("peft")
    """The format of saved and broadcast adapters: peft, vllm or sglang. An adapter that the server would not apply is
    refused."""
    broadcast_interval: Natural | None = same_curve(None)
    """The number of steps between adapters that are put in broadcasts/ for an inference server. Unset follows the
    checkpoints, and 0 is off."""
    keep_broadcasts: Count | None = same_curve(2)
    """The number of newest broadcast adapters to keep. None keeps all."""

    @property
    def scale(self) -> float:
        return self.alpha / self.rank
