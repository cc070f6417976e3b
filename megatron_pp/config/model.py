"""Configures the model: its architecture, precision, compilation and parallel layout."""

import warnings
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, NamedTuple, get_args

from megatron_pp.config.compile import CompileConfig, CompileLevel
from megatron_pp.config.kernels import KernelsConfig
from megatron_pp.config.layers import BlockPlugIn, MixerPlugIn, MLPPlugIn
from megatron_pp.config.lora import LORA_STRUCTURE_KEYS, LoRAConfig
from megatron_pp.config.mixers import LatentAttentionConfig, LayerType, LinearAttentionConfig, shortest_pattern
from megatron_pp.config.moe import MOE_TRAINING_KEYS, MoEConfig
from megatron_pp.config.mtp import MTPConfig
from megatron_pp.config.parallel import ParallelConfig
from megatron_pp.config.rope import RopeScalingConfig
from megatron_pp.config.schema.dtypes import DTypeName
from megatron_pp.config.schema.identity import same_curve
from megatron_pp.config.schema.keys import (
    Count,
    Fraction,
    NonNegative,
    Positive,
    Share,
    checked,
    divisors,
    flatten,
    one_of,
)
from megatron_pp.config.schema.limits import Heads, HeadWidth, HiddenWidth, Layers, Vocabulary, Width
from megatron_pp.config.schema.origins import Section, fill, is_open, origin_of
from megatron_pp.errors import ConfigError

Offloadable = Literal["optimizer", "activations"]
FP8Recipe = Literal["row", "block", "mxfp8"]

PRETRAINED_KEY = "model_cfg.pretrained"
LAYER_PLUG_INS = ("block", "mixer", "mlp")
MIXER_KEYS = (
    "layer_types",
    "linear_attention",
    "latent_attention",
    "rotary_fraction",
    "sliding_rope_theta",
    "attention_scalar",
)
"""A model with plain attention in every layer leaves these keys unset."""
SIZE_KEYS = ("num_layers", "hidden_size", "num_attention_heads")
"""A recipe that sets these describes a model of its own."""
WEIGHTLESS_KEYS = ("rope_theta", "rope_scaling", "sliding_window", "sliding_rope_theta", "norm_eps")
"""These parts of the architecture have no weights, so a new run may change them in a trained model."""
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
    *MIXER_KEYS,
    "mtp",
    *LAYER_PLUG_INS,
)


class Sizes(NamedTuple):
    """These are the sizes of a model, with every default worked out."""

    hidden: int
    ffn: int
    heads: int
    groups: int
    head_dim: int
    vocab: int


@dataclass(kw_only=True)
class MegatronPPModelConfig(Section):
    """This describes a decoder-only transformer, and how to run it."""

    # Starting point
    pretrained: str | None = None
    """The folder or name of a Hugging Face model of a known family. It sets the architecture and the starting
    weights."""
    family: str | None = None
    """The model family, which decides the layers and the Hugging Face format. Unset follows pretrained and the
    architecture's keys."""
    allow_new_vocabulary: bool = same_curve(False)
    """Permits a tokenizer whose ids meant other tokens to the trained weights. Their embeddings are not reset."""

    # Sizes
    num_layers: Layers = 4
    """The number of transformer blocks."""
    hidden_size: HiddenWidth = 128
    """The width of the hidden states."""
    ffn_hidden_size: Width | None = None
    """The intermediate width of the SwiGLU MLP. Unset is 8/3 of hidden_size, rounded up to a multiple of 64."""
    vocab_size: Vocabulary | None = None
    """The vocabulary size, which is the rows of the embedding. If it is unset, the trainer takes it from the tokenizer
    or the data."""

    # Attention
    num_attention_heads: Heads = 4
    """The number of query heads."""
    num_query_groups: Heads | None = None
    """The number of key and value heads, for grouped-query attention (GQA). Unset is one for each query head."""
    head_dim: HeadWidth | None = None
    """The width of an attention head. Unset is hidden_size / num_attention_heads."""
    qk_norm: bool = False
    """Applies RMSNorm to each query and key head (QK-norm)."""
    qkv_bias: bool = False
    """Adds a bias to the query, key and value projections."""
    attention_scalar: Count | None = None
    """Attention scores are divided by the square root of this. Unset is head_dim."""
    layer_types: list[LayerType] | None = None
    """A repeating pattern of full_attention, sliding_attention and linear_attention layers, for hybrid models. Unset
    makes all layers alike."""
    sliding_window: Count | None = None
    """The window of sliding-window attention: the tokens that a query sees, itself included, in sliding_attention
    layers. Unset is its whole document."""
    linear_attention: LinearAttentionConfig | None = None
    """The sizes of the linear_attention layers (Gated DeltaNet)."""
    latent_attention: LatentAttentionConfig | None = None
    """Uses multi-head latent attention (MLA) in place of grouped-query attention."""

    # Rotary position embeddings
    rope_theta: Positive = 10000.0
    """The base of the rotary position embedding's (RoPE's) frequencies."""
    rope_scaling: RopeScalingConfig | None = None
    """Scales the RoPE frequencies for long-context extension."""
    rotary_fraction: Share | None = None
    """The share of a head's features, from its first, that get RoPE. Unset is all of them, or the family's share."""
    sliding_rope_theta: Positive | None = None
    """Gives sliding_attention layers rotary frequencies of their own, with this base and without rope_scaling."""

    # Experts and norms
    moe: MoEConfig | None = None
    """Makes the model a mixture of experts (MoE)."""
    norm_eps: Positive = 1e-5
    """The epsilon of every RMSNorm."""

    # Output head
    tie_embeddings: bool = False
    """Ties the output head to the embedding, so that they share one weight."""
    value_head: bool = False
    """Outputs one number for each token instead of logits, for a critic or a reward model. It needs a custom loss."""
    mtp: MTPConfig | None = None
    """Adds layers for multi-token prediction (MTP)."""

    # Initialization and regularization
    init_std: Positive = 0.02
    """The standard deviation of the initial weights. Projections into the residual get init_std / sqrt(2
    num_layers)."""
    hidden_dropout: Fraction = 0.0
    """The dropout probability on the outputs of attention and of the MLP."""
    z_loss_coeff: NonNegative = 0.0
    """The weight of the output z-loss, the mean of logsumexp(logits)², which keeps the logits from drifting. 1e-4 is
    usual."""

    # Fine-tuning
    lora: LoRAConfig | None = None
    """Freezes the model, and fine-tunes it with LoRA adapters."""

    # Precision
    params_dtype: DTypeName = "bfloat16"
    """The dtype of weights and activations: bfloat16 (mixed precision) or float32. Master weights and gradients are
    always fp32."""
    fp32_output: bool = True
    """Upcasts logits to fp32 whenever they leave the model."""
    fp32_residual_connection: bool = False
    """Keeps the hidden states in fp32 between layers, and also between pipeline stages."""
    fp8: bool = False
    """Turns on FP8 training for the GEMMs of the blocks' linear layers and routed experts. It needs a GPU with FP8, and
    the weights stay bfloat16."""
    fp8_recipe: FP8Recipe | None = None
    """The FP8 scaling recipe: row, block (Hopper) or mxfp8 (Blackwell). Unset keeps the one that the run began with, or
    picks the best."""

    # Parallelism and memory
    parallel: ParallelConfig = same_curve(default_factory=ParallelConfig)
    """The parallel layout: data, pipeline, tensor, context and expert parallelism, and ZeRO or FSDP."""
    recompute: Literal["none", "selective", "full"] = same_curve("none")
    """Activation checkpointing, which saves memory by recomputing in the backward pass: selective recomputes the
    intermediate activations of MLPs and experts, and full recomputes whole blocks."""
    offload: list[Offloadable] | None = same_curve(None)
    """What is offloaded to the CPU: optimizer (the master weights and moments, which the CPU then updates),
    activations, or both."""
    fused_loss: bool = same_curve(True)
    """Fuses the output head with the cross-entropy and computes them in chunks, so that the full logits are never in
    memory."""

    # Compilation and kernels
    compile: CompileConfig | None = same_curve(default_factory=CompileConfig)
    """Compiles each block with torch.compile. None turns compilation off."""
    default_compile_level: CompileLevel = same_curve(1)
    """The defaults for what compile leaves unset: 0 is off, 1 has the shortest warm-up, 2 autotunes, and 3 autotunes
    for static shapes."""
    use_default_compile_configs: bool | None = same_curve(None)
    """This is deprecated. True means default_compile_level=3, and false means 0."""
    kernels: KernelsConfig = field(default_factory=KernelsConfig)
    """Pins the kernels of single operations. The others are checked and autotuned at start-up."""

    # Debugging
    check_nan: bool = same_curve(False)
    """Stops at the first NaN or infinite activation and names its layer, instead of skipping the step."""

    # Plug-ins
    block: BlockPlugIn | None = None
    """A plug-in that supplies custom blocks, in place of the family's."""
    mixer: MixerPlugIn | None = None
    """A plug-in that supplies a custom module in place of attention."""
    mlp: MLPPlugIn | None = None
    """A plug-in that supplies a custom module in place of the MLP."""

    def offloads(self, part: Offloadable) -> bool:
        return part in (self.offload or ())

    @property
    def has_fsdp_ops(self) -> bool:
        """Whether a pass has FSDP ops: all-gathers of weights, reduce-scatters of gradients, or activation offloads."""
        return self.parallel.zero > 1 or self.offloads("activations")

    def sharding_and_offloading(self) -> list[str]:
        """Returns a phrase for the log about ZeRO and one about CPU offloading, each only if it is on."""
        phrases = []
        if self.parallel.zero > 1:
            over = f" over {self.parallel.zero_ranks} ranks" if self.parallel.zero_ranks else ""
            phrases.append(f"zero {self.parallel.zero}{over}")
        if self.offload:
            phrases.append(f"offload {' and '.join(self.offload)}")
        return phrases

    @property
    def sizes(self) -> Sizes:
        if self.vocab_size is None:
            raise ConfigError("model_cfg.vocab_size is unset, and there is no data to take it from", advice="set it")
        return self._sizes(self.vocab_size)

    def has_experts(self, layer: int) -> bool:
        return self.moe is not None and layer >= self.moe.num_dense_layers

    def layer_type(self, layer: int) -> LayerType:
        """Returns the type of a layer's mixer. With `layer_types`, MTP layers always have full attention."""
        if not self.layer_types:
            return "sliding_attention" if self.sliding_window else "full_attention"
        return self.layer_types[layer % len(self.layer_types)] if layer < self.num_layers else "full_attention"

    @property
    def all_layer_types(self) -> list[LayerType]:
        return [self.layer_type(layer) for layer in range(self.num_layers)]

    @property
    def mtp_layers(self) -> range:
        """The indices of the multi-token prediction layers, which follow the model's own."""
        return range(self.num_layers, self.num_layers + (self.mtp.num_layers if self.mtp else 0))

    @property
    def embeds_at_both_ends(self) -> bool:
        """Whether the last pipeline stage needs the embedding too."""
        return self.tie_embeddings or self.mtp is not None

    def architecture(self) -> dict[str, Any]:
        """Returns the settings that decide what a set of weights computes, by dotted key."""
        values = {name: value for name, value in asdict(self).items() if name in ARCHITECTURE_KEYS}
        moe, lora = values.pop("moe") or {}, values.pop("lora") or {}
        values["moe"] = {key: value for key, value in moe.items() if key not in MOE_TRAINING_KEYS}
        values["lora"] = {key: value for key, value in lora.items() if key in LORA_STRUCTURE_KEYS}
        values["mtp"] = {"num_layers": len(self.mtp_layers)}
        # Two spellings of one model must compare equal.
        pattern = shortest_pattern(self.all_layer_types)
        values["layer_types"] = pattern if len(pattern) > 1 or pattern == ["linear_attention"] else None
        values["rotary_fraction"] = self.rotary_fraction or 1.0
        values["attention_scalar"] = None if self.attention_scalar == self.head_dim else self.attention_scalar
        if self.moe and self.moe.shared_ffn_hidden_size == self.moe.ffn_hidden_size:
            values["moe"]["shared_ffn_hidden_size"] = None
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
        """Returns a validated copy with its derived defaults filled in, or raises ConfigError.

        It reads no file and builds no module: `resolve_model` does both, and calls this.
        """
        cfg = checked(MegatronPPModelConfig, self, "model_cfg")
        cfg.resolve_heads()
        cfg._resolve_compile()
        cfg._resolve_layer_types()
        if cfg.rope_scaling:
            cfg.rope_scaling.validate(cfg.rope_theta)
        cfg._resolve_moe()
        if cfg.lora and (cfg.lora.save_dtype is None or is_open(cfg.lora, "save_dtype")):
            fill(cfg.lora, "default", save_dtype=cfg.params_dtype)
        offloaded = [part for part in get_args(Offloadable) if cfg.offloads(part)]
        fill(cfg, origin_of(cfg, "offload"), offload=offloaded or None)
        if not cfg.parallel.awaits_a_plan:  # a pin, such as layer_split, may need values that the planner will give
            cfg.validate_layout()
        if cfg.fp8 and cfg.params_dtype != "bfloat16":
            raise ConfigError(
                f"model_cfg.fp8=true needs params_dtype=bfloat16, not {cfg.params_dtype}", advice="change one"
            )
        if cfg.fp8_recipe and not cfg.fp8:
            raise ConfigError(
                f"model_cfg.fp8_recipe={cfg.fp8_recipe} has no effect without model_cfg.fp8=true",
                advice="set that, or fp8_recipe=None",
            )
        if cfg.value_head and cfg.tie_embeddings:
            raise ConfigError(
                "model_cfg.value_head=true leaves no head for tie_embeddings=true to tie", advice="unset that"
            )
        if cfg.value_head and not cfg.fused_loss:
            raise ConfigError("model_cfg.value_head=true has no use for fused_loss=false", advice="unset that")
        if cfg.value_head and cfg.z_loss_coeff:
            raise ConfigError(
                f"model_cfg.value_head=true leaves no logits for model_cfg.z_loss_coeff={cfg.z_loss_coeff} to act on",
                advice="set that to 0",
            )
        if cfg.mtp and cfg.value_head:
            raise ConfigError(
                "model_cfg.value_head=true leaves no head for model_cfg.mtp to predict with", advice="unset that"
            )
        if cfg.mtp and cfg.lora:
            raise ConfigError(
                "model_cfg.mtp trains layers that an adapter cannot hold", advice="unset it, or model_cfg.lora"
            )
        return cfg

    def resolve_heads(self) -> None:
        """Validates the attention heads, and fills in the sizes of the heads and the MLP that were left unset."""
        sizes = self._sizes(vocab=0)
        if self.head_dim is None and sizes.hidden % sizes.heads:
            raise ConfigError(
                f"model_cfg.num_attention_heads={sizes.heads} does not divide hidden_size={sizes.hidden}",
                advice=f"use {one_of(divisors(sizes.hidden))} heads, or set head_dim",
            )
        if sizes.heads % sizes.groups:
            raise ConfigError(
                f"model_cfg.num_query_groups={sizes.groups} does not divide num_attention_heads={sizes.heads}",
                advice=f"use {one_of(divisors(sizes.heads))}",
            )
        if self.latent_attention:
            self._validate_latent_attention(self.latent_attention, sizes)
        elif (self.rotary_fraction or 1) < 1:
            if sizes.head_dim * (self.rotary_fraction or 1) < 1:
                raise ConfigError(
                    f"model_cfg.rotary_fraction={self.rotary_fraction} leaves none of head_dim={sizes.head_dim} to "
                    "rotate",
                    advice="raise one of the two",
                )
        elif sizes.head_dim % 2:
            raise ConfigError(
                f"model_cfg.head_dim is {sizes.head_dim}, but rotary positions need an even width",
                advice="change head_dim, hidden_size or num_attention_heads",
            )
        fill(self, "default", ffn_hidden_size=sizes.ffn, num_query_groups=sizes.groups, head_dim=sizes.head_dim)

    def _validate_latent_attention(self, latent: LatentAttentionConfig, sizes: Sizes) -> None:
        if latent.rotary_head_dim % 2 or latent.rotary_head_dim >= sizes.head_dim:
            raise ConfigError(
                f"model_cfg.latent_attention.rotary_head_dim={latent.rotary_head_dim} must be even and below "
                f"head_dim={sizes.head_dim}",
                advice="change one of the two",
            )
        unused = [key for key in ("qk_norm", "qkv_bias", "rotary_fraction") if getattr(self, key)]
        if sizes.groups != sizes.heads:
            unused.append("num_query_groups")
        if unused:
            key = unused[0]
            raise ConfigError(
                f"model_cfg.latent_attention has no use for {key}={getattr(self, key)}", advice="unset that"
            )

    def _resolve_layer_types(self) -> None:
        if self.layer_types == []:
            raise ConfigError("model_cfg.layer_types is empty", advice="name a type, or set it to None")
        types = self.all_layer_types
        if "sliding_attention" in types and not self.sliding_window:
            raise ConfigError(
                "model_cfg.layer_types has sliding_attention, which needs sliding_window", advice="set that"
            )
        if "linear_attention" in types:
            linear = self.linear_attention or LinearAttentionConfig()
            linear.validate()
            fill(self, "default", linear_attention=linear)
        needs = {
            "sliding_window": "sliding_attention",
            "sliding_rope_theta": "sliding_attention",
            "linear_attention": "linear_attention",
        }
        for key, needed in needs.items():
            if getattr(self, key) and needed not in types:
                raise ConfigError(
                    f"model_cfg.{key} acts on {needed} layers, and there is none", advice="unset it, or see layer_types"
                )

    def _resolve_moe(self) -> None:
        if self.moe:
            fill(self.moe, "default", ffn_hidden_size=self.moe.ffn_hidden_size or self.ffn_hidden_size)
            self.moe.validate(self.num_layers, self.parallel.ep)
        elif self.parallel.ep > 1:
            raise ConfigError(
                f"model_cfg.parallel.ep={self.parallel.ep} needs experts", advice="set model_cfg.moe.num_experts"
            )

    def validate_layout(self) -> None:
        self.parallel.validate(self.num_layers)
        tp = self.parallel.tp
        if self.vocab_size is not None and self.vocab_size < tp:
            raise ConfigError(
                f"model_cfg.vocab_size={self.vocab_size} is below parallel.tp={tp}", advice=f"raise it to {tp}"
            )

    def _resolve_compile(self) -> None:
        if self.compile and self.compile.backend != "inductor" and self.compile.mode not in (None, "default"):
            raise ConfigError(
                f"model_cfg.compile.mode needs backend=inductor, not {self.compile.backend}", advice="unset one"
            )
        if self.use_default_compile_configs is None:
            return
        level: CompileLevel = 3 if self.use_default_compile_configs else 0
        if self.default_compile_level not in (1, level):
            raise ConfigError(
                f"model_cfg.use_default_compile_configs={self.use_default_compile_configs} means level {level}, but "
                f"default_compile_level={self.default_compile_level}",
                advice="remove use_default_compile_configs",
            )
        warnings.warn(
            f"model_cfg.use_default_compile_configs is deprecated; use default_compile_level={level}",
            DeprecationWarning,
            stacklevel=5,  # whoever built the PackedModel
        )
        self.default_compile_level, self.use_default_compile_configs = level, None
