"""LoRA: which modules get adapters, named as in Hugging Face models."""

from dataclasses import dataclass
from typing import Literal

from megatron_pp.config.schema.dtypes import DTypeName
from megatron_pp.config.schema.identity import same_curve
from megatron_pp.config.schema.keys import Count, Fraction, Natural, Positive
from megatron_pp.config.schema.limits import LoRARank
from megatron_pp.config.schema.origins import Section

AdapterFormat = Literal["peft", "vllm", "sglang"]

LORA_STRUCTURE_KEYS = ("rank", "alpha", "target_modules", "modules_to_save", "frozen_modules", "moe_lora_mode")
"""The keys that decide what an adapter's weights mean."""


@dataclass(kw_only=True)
class LoRAConfig(Section):
    """Freezes the model, and trains low-rank adapters on it."""

    # Adapters
    rank: LoRARank = 16
    """Inner width of each adapter."""
    alpha: Positive = 32.0
    """An adapter's output is scaled by alpha / rank."""
    dropout: Fraction = 0.0
    """Dropout on each adapter's input."""
    adapter: str | None = None
    """A saved adapter, ours or peft's, to start from. It sets rank, alpha, the modules and the mode."""

    # Modules
    target_modules: list[str] | None = None
    """Endings of module names, as in the Hugging Face model, or experts. Unset is every projection in the blocks."""
    modules_to_save: list[str] | None = None
    """Modules trained in full and saved with the adapter: the embedding, the head, routers or norms, named likewise."""
    frozen_modules: list[str] | None = None
    """Modules saved with the adapter but not trained, as under peft's save_embedding_layers. adapter sets it."""
    moe_lora_mode: Literal["per_projection", "perft_e", "perft_s"] = "per_projection"
    """Adapters inside each expert; one bypass around each expert; or one bypass around all of them."""

    # Saving and serving
    save_dtype: DTypeName | None = same_curve(None)
    """Dtype of saved and broadcast adapters: bfloat16 or float32. Unset is model_cfg.params_dtype."""
    save_format: AdapterFormat = same_curve("peft")
    """The program that saved and broadcast adapters are laid out for. What a server would not apply is refused."""
    broadcast_interval: Natural | None = same_curve(None)
    """Steps between adapters put in broadcasts/ for an inference server. Unset follows the checkpoints; 0 is off."""
    keep_broadcasts: Count | None = same_curve(2)
    """Newest broadcasts to keep. None keeps all."""

    @property
    def scale(self) -> float:
        return self.alpha / self.rank
