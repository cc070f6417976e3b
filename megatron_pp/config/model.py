"""The model: architecture, precision, compilation and layout."""

import logging
import math
import warnings
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, NamedTuple

from megatron_pp.config.compile import CompileConfig, CompileLevel
from megatron_pp.config.dtypes import DTypeName
from megatron_pp.config.huggingface import architecture_of, read_config
from megatron_pp.config.kernels import KernelsConfig
from megatron_pp.config.layers import BlockPlugIn, MixerPlugIn, MLPPlugIn
from megatron_pp.config.lora import LORA_STRUCTURE_KEYS, LoRAConfig, validate_lora
from megatron_pp.config.moe import MOE_TRAINING_KEYS, MoEConfig
from megatron_pp.config.parallel import ParallelConfig
from megatron_pp.config.peft import AdapterFiles
from megatron_pp.config.schema import Count, Fraction, Positive, checked, divisors, flatten, one_of
from megatron_pp.errors import ConfigError

logger = logging.getLogger(__name__)

ARCHITECTURE_KEYS = (
    "num_layers",
    "hidden_size",
    "ffn_hidden_size",
    "num_attention_heads",
    "num_query_groups",
    "head_dim",
    "vocab_size",
    "tie_embeddings",
    "qk_norm",
    "qkv_bias",
    "norm_eps",
    "rope_theta",
    "rope_scaling",
    "sliding_window",
    "moe",
    "lora",
)


@dataclass
class RopeScalingConfig:
    """Stretches rotary positions beyond the length that a model was first trained on."""

    kind: Literal["llama3", "linear"] = "llama3"
    """linear slows every frequency; llama3 slows only the long wavelengths."""
    factor: Positive = 8.0
    """How much slower."""
    low_freq_factor: Positive = 1.0
    """llama3: wavelengths above original_length / low_freq_factor are slowed in full."""
    high_freq_factor: Positive = 4.0
    """llama3: wavelengths below original_length / high_freq_factor are left alone."""
    original_length: Count = 8192
    """llama3: the sequence length before scaling."""


class Sizes(NamedTuple):
    """The widths of a model, with every default worked out."""

    hidden: int
    ffn: int
    heads: int
    groups: int
    head_dim: int
    vocab: int

    @property
    def qkv(self) -> tuple[int, int, int]:
        """Rows of the fused projection that make queries, keys and values."""
        return self.heads * self.head_dim, self.groups * self.head_dim, self.groups * self.head_dim

    @property
    def attention_weights(self) -> int:
        return self.hidden * (sum(self.qkv) + self.qkv[0])


@dataclass
class MegatronPPModelConfig:
    """A Llama/Qwen-class decoder and how to run it."""

    pretrained: str | None = None
    """A Hugging Face folder or name (Llama, Mistral, Mixtral, Qwen2, Qwen3, Qwen3-MoE): architecture and weights."""
    num_layers: Count = 4
    """Transformer blocks."""
    hidden_size: Count = 128
    """Width of the residual stream."""
    ffn_hidden_size: Count | None = None
    """Width of the SwiGLU MLP. Unset is 8/3 of hidden_size, rounded up to a multiple of 64."""
    num_attention_heads: Count = 4
    """Query heads."""
    num_query_groups: Count | None = None
    """Key and value heads. Unset is one for each query head."""
    head_dim: Count | None = None
    """Width of a head. Unset is hidden_size / num_attention_heads."""
    vocab_size: Count | None = None
    """Rows of the embedding. Unset, the trainer takes it from the tokenizer or the data."""
    tie_embeddings: bool = False
    """Use the embedding as the output head."""
    qk_norm: bool = False
    """RMSNorm on each query and key head, as in Qwen3."""
    qkv_bias: bool = False
    """Bias on the query, key and value projections, as in Qwen2."""
    norm_eps: Positive = 1e-5
    """Epsilon of every RMSNorm."""
    rope_theta: Positive = 10000.0
    """Base of the rotary frequencies."""
    rope_scaling: RopeScalingConfig | None = None
    """Long-context scaling of the rotary frequencies."""
    sliding_window: Count | None = None
    """Tokens that a query sees, itself included, as in Mistral. Unset is its whole document."""
    hidden_dropout: Fraction = 0.0
    """Dropout on the output of attention and of the MLP."""
    init_std: Positive = 0.02
    """Standard deviation of initial weights. Projections into the residual get init_std / sqrt(2 num_layers)."""

    params_dtype: DTypeName = "bfloat16"
    """Dtype of weights and activations: bfloat16 or float32. Master weights and gradients are always fp32."""
    fp32_output: bool = True
    """Upcast logits to fp32 whenever they leave the model."""
    fp32_residual_connection: bool = False
    """Keep the residual stream in fp32, between stages too."""
    fused_loss: bool = True
    """Compute head and cross-entropy together in chunks, so that the full logits never exist."""
    check_nan: bool = False
    """Stop at the first non-finite activation and name its layer, instead of skipping the step."""

    compile: CompileConfig | None = field(default_factory=CompileConfig)
    """Compile each block. None opts out."""
    default_compile_level: CompileLevel = 1
    """Fills in what compile leaves unset. 0: off; 1: shortest warm-up; 2: autotuned; 3: autotuned, static."""
    use_default_compile_configs: bool | None = None
    """Deprecated: true means default_compile_level=3, and false means 0."""

    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    """The layout."""
    moe: MoEConfig | None = None
    """Mixture of experts."""
    lora: LoRAConfig | None = None
    """Train adapters on the frozen model."""

    recompute: Literal["none", "selective", "full"] = "none"
    """What the backward computes again instead of keeping: the insides of MLPs and experts, or whole blocks."""
    fp8: bool = False
    """Multiply the blocks' linears and routed experts in FP8. Needs a GPU that has it; weights stay bfloat16."""
    norm_backend: Literal["torch", "apex"] = "torch"
    """Whose RMSNorm runs. apex is kernels.norm=apex, and needs NVIDIA's Apex and a GPU."""
    kernels: KernelsConfig = field(default_factory=KernelsConfig)
    """Pins kernels. The rest are checked and timed at start-up."""

    block: BlockPlugIn | None = None
    """A recipe's own blocks, in place of the family's."""
    mixer: MixerPlugIn | None = None
    """A recipe's own module in place of attention."""
    mlp: MLPPlugIn | None = None
    """A recipe's own module in place of the MLP or the experts."""

    @property
    def sizes(self) -> Sizes:
        if self.vocab_size is None:
            raise ConfigError("model_cfg.vocab_size is unset, and there is no data to take it from; set it")
        return self._sizes(self.vocab_size)

    @property
    def is_mixtral(self) -> bool:
        """Whether Hugging Face files of this model use Mixtral's names."""
        return self.moe is not None and not self.qk_norm

    def has_experts(self, layer: int) -> bool:
        return self.moe is not None and layer >= self.moe.num_dense_layers

    def mlp_weights(self, layer: int, only_active: bool) -> int:
        """Of one layer's MLP or experts, or of those that one token goes through."""
        sizes, moe = self.sizes, self.moe
        if moe is None or not self.has_experts(layer):
            return 3 * sizes.hidden * sizes.ffn
        experts = moe.num_shared_experts + (moe.top_k if only_active else moe.num_experts)
        return sizes.hidden * (experts * 3 * (moe.ffn_hidden_size or sizes.ffn) + moe.num_experts)

    def block_weights(self, only_active: bool) -> int:
        """Matrix weights of all blocks."""
        mlps = sum(self.mlp_weights(layer, only_active) for layer in range(self.num_layers))
        return self.num_layers * self.sizes.attention_weights + mlps

    @property
    def num_parameters(self) -> int:
        """Without adapters."""
        sizes = self.sizes
        vectors = 2 * sizes.hidden + 2 * sizes.head_dim * self.qk_norm + sum(sizes.qkv) * self.qkv_bias
        tables = (1 if self.tie_embeddings else 2) * sizes.vocab * sizes.hidden
        return self.block_weights(only_active=False) + self.num_layers * vectors + tables + sizes.hidden

    def architecture(self) -> dict[str, Any]:
        """The settings that decide what a set of weights computes, by dotted key."""
        values = {name: value for name, value in asdict(self).items() if name in ARCHITECTURE_KEYS}
        moe, lora = values.pop("moe") or {}, values.pop("lora") or {}
        values["moe"] = {key: value for key, value in moe.items() if key not in MOE_TRAINING_KEYS}
        values["lora"] = {key: value for key, value in lora.items() if key in LORA_STRUCTURE_KEYS}
        return flatten(values, "model_cfg.")

    def _sizes(self, vocab: int) -> Sizes:
        return Sizes(
            hidden=self.hidden_size,
            ffn=self.ffn_hidden_size or 64 * -(-self.hidden_size // 24),
            heads=self.num_attention_heads,
            groups=self.num_query_groups or self.num_attention_heads,
            head_dim=self.head_dim or self.hidden_size // self.num_attention_heads,
            vocab=vocab,
        )

    def resolved(self, saved: "MegatronPPModelConfig | None" = None) -> "MegatronPPModelConfig":
        """A checked copy with its derived defaults filled in. Raises ConfigError.

        What `pretrained` and `lora.adapter` set is taken from `saved` if that names the same, so they may be gone.
        """
        cfg = checked(MegatronPPModelConfig, self, "model_cfg")
        if cfg.pretrained is not None:
            cfg = cfg._with_architecture_of(cfg.pretrained, saved)
        cfg._resolve_heads()
        cfg._resolve_compile()
        cfg._validate_rope_scaling()
        cfg._resolve_moe()
        cfg._resolve_lora(saved)
        cfg.validate_layout()
        if cfg.fp8 and cfg.params_dtype != "bfloat16":
            raise ConfigError(f"model_cfg.fp8=true needs params_dtype=bfloat16, not {cfg.params_dtype}; change one")
        return cfg

    def _with_architecture_of(self, pretrained: str, saved: "MegatronPPModelConfig | None") -> "MegatronPPModelConfig":
        known = asdict(saved) if saved and saved.pretrained == pretrained else None
        config = {} if known else read_config(pretrained)
        try:
            settings = (
                {key: known[key] for key in ARCHITECTURE_KEYS if key != "lora"} if known else architecture_of(config)
            )
            if settings["moe"]:
                settings["moe"] = {key: value for key, value in settings["moe"].items() if key not in MOE_TRAINING_KEYS}
            if settings["moe"] and self.moe:
                settings["moe"] |= {key: getattr(self.moe, key) for key in MOE_TRAINING_KEYS}
            cfg = checked(type(self), vars(self) | settings, "model_cfg")
            cfg._resolve_heads()
        except ConfigError as error:
            raise ConfigError(f"config.json of model_cfg.pretrained={pretrained}: {error}") from None
        unset, theirs = MegatronPPModelConfig().architecture(), cfg.architecture()
        replaced = [key for key, value in self.architecture().items() if value not in (unset.get(key), theirs.get(key))]
        if replaced:
            logger.info("%s sets the architecture, in place of the recipe's %s", pretrained, ", ".join(replaced))
        return cfg

    def _resolve_heads(self) -> None:
        sizes = self._sizes(vocab=0)
        if self.head_dim is None and sizes.hidden % sizes.heads:
            raise ConfigError(
                f"model_cfg.num_attention_heads={sizes.heads} does not divide hidden_size={sizes.hidden}; "
                f"use {one_of(divisors(sizes.hidden))} heads, or set head_dim"
            )
        if sizes.heads % sizes.groups:
            raise ConfigError(
                f"model_cfg.num_query_groups={sizes.groups} does not divide num_attention_heads={sizes.heads}; "
                f"use {one_of(divisors(sizes.heads))}"
            )
        if sizes.head_dim % 2:
            raise ConfigError(
                f"model_cfg.head_dim is {sizes.head_dim}, but rotary positions need an even width; "
                "change head_dim, hidden_size or num_attention_heads"
            )
        self.ffn_hidden_size, self.num_query_groups, self.head_dim = sizes.ffn, sizes.groups, sizes.head_dim

    def _resolve_moe(self) -> None:
        if self.moe:
            self.moe.ffn_hidden_size = self.moe.ffn_hidden_size or self.ffn_hidden_size
            self.moe.validate(self.num_layers, self.parallel.ep)
        elif self.parallel.ep > 1:
            raise ConfigError(f"model_cfg.parallel.ep={self.parallel.ep} needs experts; set model_cfg.moe.num_experts")

    def validate_layout(self) -> None:
        self.parallel.validate(self.num_layers)
        sizes, moe, tp, cp = self._sizes(vocab=0), self.moe, self.parallel.tp, self.parallel.cp
        widths = {"num_query_groups": sizes.groups}
        if moe is None or moe.num_dense_layers:
            widths["ffn_hidden_size"] = sizes.ffn
        if moe and moe.num_shared_experts:
            widths["moe.ffn_hidden_size times num_shared_experts"] = moe.num_shared_experts * (moe.ffn_hidden_size or 0)
        for key, width in widths.items():
            if width % tp:
                raise ConfigError(
                    f"model_cfg.parallel.tp={tp} does not divide {key}={width}; "
                    f"use tp={one_of(divisors(math.gcd(*widths.values())))}"
                )
        if sizes.heads // tp % cp:
            heads = f"num_attention_heads={sizes.heads}"
            among = heads if tp == 1 else f"the {sizes.heads // tp} heads that tp={tp} leaves of {heads}"
            raise ConfigError(
                f"model_cfg.parallel.cp={cp} does not divide {among}; use cp={one_of(divisors(sizes.heads // tp))}"
            )
        if self.vocab_size is not None and self.vocab_size < tp:
            raise ConfigError(f"model_cfg.vocab_size={self.vocab_size} is below parallel.tp={tp}; raise it to {tp}")

    def _resolve_lora(self, saved: "MegatronPPModelConfig | None") -> None:
        if self.lora and self.lora.adapter:
            if saved and saved.lora and saved.lora.adapter == self.lora.adapter:
                settings = {key: getattr(saved.lora, key) for key in LORA_STRUCTURE_KEYS}
                self.tie_embeddings &= saved.tie_embeddings
            else:
                files = AdapterFiles(self.lora.adapter, self)
                settings = files.settings()
                self.tie_embeddings &= not files.unties_embeddings
                if self.pretrained:
                    self.vocab_size = files.vocab_size or self.vocab_size
            self.lora = checked(LoRAConfig, vars(self.lora) | settings, "model_cfg.lora")
        if self.lora:
            validate_lora(self)

    def _resolve_compile(self) -> None:
        if self.compile and self.compile.backend != "inductor" and self.compile.mode not in (None, "default"):
            raise ConfigError(f"model_cfg.compile.mode needs backend=inductor, not {self.compile.backend}; unset one")
        if self.use_default_compile_configs is None:
            return
        level: CompileLevel = 3 if self.use_default_compile_configs else 0
        if self.default_compile_level not in (1, level):
            raise ConfigError(
                f"model_cfg.use_default_compile_configs={self.use_default_compile_configs} means level {level}, "
                f"but default_compile_level={self.default_compile_level}; remove use_default_compile_configs"
            )
        warnings.warn(
            f"model_cfg.use_default_compile_configs is deprecated; use default_compile_level={level}",
            DeprecationWarning,
            stacklevel=4,  # whoever built the PackedModel
        )
        self.default_compile_level, self.use_default_compile_configs = level, None

    def _validate_rope_scaling(self) -> None:
        scaling = self.rope_scaling
        if scaling and scaling.high_freq_factor <= scaling.low_freq_factor:
            raise ConfigError("model_cfg.rope_scaling.high_freq_factor must be above low_freq_factor")
        if scaling and scaling.kind == "linear" and scaling != RopeScalingConfig("linear", scaling.factor):
            raise ConfigError("model_cfg.rope_scaling.kind=linear uses only factor; remove its other keys")
