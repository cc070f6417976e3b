"""The model: architecture, precision, compilation and layout."""

import warnings
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, NamedTuple

from megatron_pp.config.compile import CompileConfig, CompileLevel
from megatron_pp.config.dtypes import DTypeName
from megatron_pp.config.kernels import KernelsConfig
from megatron_pp.config.layers import BlockPlugIn, MixerPlugIn, MLPPlugIn
from megatron_pp.config.lora import LORA_STRUCTURE_KEYS, LoRAConfig
from megatron_pp.config.moe import MOE_TRAINING_KEYS, MoEConfig
from megatron_pp.config.parallel import ParallelConfig
from megatron_pp.config.schema import Count, Fraction, Positive, checked, divisors, flatten, one_of
from megatron_pp.errors import ConfigError

PRETRAINED_KEY = "model_cfg.pretrained"
LAYER_PLUG_INS = ("block", "mixer", "mlp")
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
    "value_head",
    *LAYER_PLUG_INS,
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


@dataclass
class MegatronPPModelConfig:
    """A decoder, and how to run it."""

    pretrained: str | None = None
    """A Hugging Face folder or name, of a known family. It sets the architecture and the weights."""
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
    """RMSNorm on each query and key head."""
    qkv_bias: bool = False
    """Bias on the query, key and value projections."""
    norm_eps: Positive = 1e-5
    """Epsilon of every RMSNorm."""
    rope_theta: Positive = 10000.0
    """Base of the rotary frequencies."""
    rope_scaling: RopeScalingConfig | None = None
    """Long-context scaling of the rotary frequencies."""
    sliding_window: Count | None = None
    """Tokens that a query sees, itself included. Unset is its whole document."""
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
    """A recipe's own module in place of the MLP."""
    family: str | None = None
    """The family whose layers and Hugging Face files this model has. Unset follows pretrained and the keys above."""
    value_head: bool = False
    """End in one number for each token instead of logits, for a critic or a reward model. It needs a loss of yours."""

    @property
    def sizes(self) -> Sizes:
        if self.vocab_size is None:
            raise ConfigError("model_cfg.vocab_size is unset, and there is no data to take it from; set it")
        return self._sizes(self.vocab_size)

    def has_experts(self, layer: int) -> bool:
        return self.moe is not None and layer >= self.moe.num_dense_layers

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

    def resolved(self) -> "MegatronPPModelConfig":
        """A checked copy with its derived defaults filled in. Raises ConfigError.

        It reads no file and builds no module: `resolve_model` does both, and calls this.
        """
        cfg = checked(MegatronPPModelConfig, self, "model_cfg")
        cfg.resolve_heads()
        cfg._resolve_compile()
        cfg._validate_rope_scaling()
        cfg._resolve_moe()
        cfg.validate_layout()
        if cfg.fp8 and cfg.params_dtype != "bfloat16":
            raise ConfigError(f"model_cfg.fp8=true needs params_dtype=bfloat16, not {cfg.params_dtype}; change one")
        if cfg.value_head and cfg.tie_embeddings:
            raise ConfigError("model_cfg.value_head=true leaves no head for tie_embeddings=true to tie; unset that")
        if cfg.value_head and not cfg.fused_loss:
            raise ConfigError("model_cfg.value_head=true has no use for fused_loss=false; unset that")
        return cfg

    def resolve_heads(self) -> None:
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
        tp = self.parallel.tp
        if self.vocab_size is not None and self.vocab_size < tp:
            raise ConfigError(f"model_cfg.vocab_size={self.vocab_size} is below parallel.tp={tp}; raise it to {tp}")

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
            stacklevel=5,  # whoever built the PackedModel
        )
        self.default_compile_level, self.use_default_compile_configs = level, None

    def _validate_rope_scaling(self) -> None:
        scaling = self.rope_scaling
        if scaling and scaling.high_freq_factor <= scaling.low_freq_factor:
            raise ConfigError("model_cfg.rope_scaling.high_freq_factor must be above low_freq_factor")
        if scaling and scaling.kind == "linear" and scaling != RopeScalingConfig("linear", scaling.factor):
            raise ConfigError("model_cfg.rope_scaling.kind=linear uses only factor; remove its other keys")
