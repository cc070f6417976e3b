"""Estimates the activation memory of each part of a stage for one micro-batch, as compiled blocks hold it."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import nn

from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.config.schema.dtypes import to_dtype
from megatron_pp.kernels.fp8.layout import TILE
from megatron_pp.kernels.linear.matmul import compute_dtype
from megatron_pp.kernels.loss.cross_entropy import chunk_tokens, spare_rows
from megatron_pp.model.modules.described import CostSetting, ModuleCost
from megatron_pp.model.modules.layers import GroupedLinear, Linear
from megatron_pp.model.modules.rope import rotary_width
from megatron_pp.outline import Outline
from megatron_pp.parallel.cost_model.workload import Workload
from megatron_pp.parallel.schedule.fsdp_units import FSDPUnit


class PartBytes(NamedTuple):
    """The activation bytes of one part of a stage, for one micro-batch."""

    kept: float = 0
    """The activations that are kept from the forward until the backward."""
    deferred: float = 0
    """The operands that are kept from an input gradient until its deferred weight gradient."""
    forward: float = 0
    """The temporary bytes of the forward, on top of `kept`."""
    backward: float = 0
    """The temporary bytes of a backward, on top of `kept`."""


def _modules_of_layers(outline: Outline) -> Iterator[nn.Module]:
    return (module for layer in outline.distinct_layers.values() for module in layer.modules())


class Activations:
    """The activation bytes of every part of a model, on one rank."""

    def __init__(self, cfg: MegatronPPModelConfig, outline: Outline, workload: Workload, is_cpu: bool) -> None:
        parallel = cfg.parallel
        dtype = to_dtype(cfg.params_dtype)
        self._cfg = cfg
        self._is_cpu = is_cpu
        self._element_bytes = dtype.itemsize
        self._matmul_element_bytes = compute_dtype(torch.empty(0, dtype=dtype)).itemsize if is_cpu else dtype.itemsize
        self._tokens = max(1, workload.micro_batch_size * workload.seq_len // (parallel.tp * parallel.cp))
        # With several rows, gathered tokens are copied from an order by rank into one by sequence.
        self._reorders = parallel.tp > 1 and workload.micro_batch_size > 1
        self.hidden_states = self._tokens * cfg.hidden_size * (4 if cfg.fp32_residual_connection else dtype.itemsize)
        """The bytes of this rank's hidden states."""
        rope_tables = 2 if cfg.sliding_rope_theta else 1
        self.rotation = self._tokens * parallel.tp * rotary_width(cfg) * 4 * rope_tables
        """The bytes of the RoPE tables, which all layers of a stage share."""
        setting = CostSetting.of(cfg, workload.seq_len, self._matmul_element_bytes)
        self._fp8_scratch = self._largest_fp8_scratch(outline) if cfg.fp8 else 0
        # A CPU without bf16 instructions copies a matmul's operands to fp32, and rounds its result afterwards.
        converts = self._matmul_element_bytes > self._element_bytes
        operands, weight = self._largest_matmul(outline) if converts else (0, 0)
        if cfg.lora:  # only a weight gradient takes all tensor-parallel ranks' tokens at once
            operands /= parallel.tp
        self._fp32_scratch, self._bf16_operands = 4 * (operands + weight), 2 * operands
        self._layers = self._per_layer(outline, setting)
        self._sublayers = self._per_layer(outline.by_sublayer, setting)
        self._ends = {"embedding": self._embedding(), "end": self._end()}
        self.logits_buffer, self.logits = self._logits()

    def of(self, part: FSDPUnit | None) -> PartBytes:
        """Returns the bytes of a layer, a sublayer, `embedding` or `end`. Anything else has none."""
        if isinstance(part, range):
            return self._layers[part.start // 2] if len(part) == 2 else self._sublayers[part.start]
        return self._ends.get(part or "", PartBytes())

    def _per_layer(self, outline: Outline, setting: CostSetting) -> list[PartBytes]:
        """Returns the bytes of each layer. One without a backward frees its activations as its forward ends."""
        layers = zip(outline.per_layer(setting, self._layer), outline.has_backward, strict=True)
        return [own if has_backward else PartBytes(forward=own.kept + own.forward) for own, has_backward in layers]

    def _layer(self, layer: ModuleCost) -> PartBytes:
        cfg = self._cfg
        tokens = self._tokens
        everything = tokens * layer.kept_bytes
        deferred = tokens * layer.deferred_bytes
        selective = tokens * layer.selective_bytes
        kept = {"none": everything, "selective": everything - selective, "full": self.hidden_states}[cfg.recompute]
        recomputed = everything - kept
        if layer.routing_backward_bytes:
            forward = tokens * layer.routing_forward_bytes + self.hidden_states
            backward = tokens * layer.routing_backward_bytes + layer.scratch_bytes
            if self._is_cpu and layer.scratch_bytes and cfg.moe:  # the weight gradient gathers each expert's inputs
                backward += tokens * cfg.moe.top_k * cfg.hidden_size * self._matmul_element_bytes
            if cfg.recompute != "none":
                backward = max(backward, forward)
        else:
            # The forward holds the MLP's activation, and the tensor-parallel ranks' partial results.
            forward = selective / 2 + 2 * cfg.parallel.tp * self.hidden_states
            backward = max(deferred, selective)  # a compiled backward hands over all its linears' operands at once
            if not cfg.lora:  # those operands are still held during the weight gradients' matmuls
                backward += self._fp32_scratch
            if self._fp32_scratch and cfg.recompute == "full" and cfg.parallel.tp == 1:
                backward += recomputed  # the compiler leaves the recomputed matmuls' results in fp32, at twice the size
            if self._reorders:
                backward += 1.5 * selective
            if cfg.lora and deferred:  # an adapter's terms are as wide as the MLP, and recomputation makes them again
                forward += selective
                if cfg.recompute != "none":
                    backward += 1.5 * selective
        at_the_widest_matmul = self._fp32_scratch + self._bf16_operands
        forward, backward = max(forward, self._fp32_scratch), max(backward, at_the_widest_matmul)
        return PartBytes(kept, deferred, recomputed + forward, recomputed + backward + self._fp8_scratch)

    def _largest_matmul(self, outline: Outline) -> tuple[float, float]:
        """Returns `_elements_of` for the linear that has the most."""
        linears = [module for module in _modules_of_layers(outline) if isinstance(module, Linear)]
        return max(map(self._elements_of, linears), key=sum, default=(0, 0))

    def _elements_of(self, linear: Linear) -> tuple[float, float]:
        """Returns this rank's elements of a linear's input and output together, and those of its weight."""
        tp = self._cfg.parallel.tp
        inputs, outputs = linear.in_features, linear.out_features
        # A tensor-parallel linear multiplies the whole sequence, with its shard of one side's features.
        features = {"columns": inputs * tp + outputs, "rows": inputs + outputs * tp, None: inputs + outputs}
        return self._tokens * features[linear.split], inputs * outputs / (tp if linear.split else 1)

    def _largest_fp8_scratch(self, outline: Outline) -> float:
        """Returns what one FP8 weight gradient takes: a transposed copy of both operands, and its result in bf16.

        The experts' result is counted in their `scratch_bytes`.
        """
        cfg = self._cfg
        sizes = [0.0]
        for module in _modules_of_layers(outline):
            if not isinstance(module, Linear | GroupedLinear) or module.is_adapter or not module.weight.requires_grad:
                continue
            if isinstance(module, Linear) and module.takes_fp8:
                operands, weight = self._elements_of(module)
                sizes.append(operands + 2 * weight)
            elif isinstance(module, GroupedLinear) and cfg.moe and cfg.kernels.fp8_grouped.lower() != "bf16":
                padding = TILE * module.experts // cfg.parallel.ep
                sizes.append((self._tokens * cfg.moe.top_k + padding) * (module.in_features + module.out_features))
        return max(sizes)

    def _embedding(self) -> PartBytes:
        """Returns the embedding's bytes.

        Tensor-parallel ranks look up the whole sequence, and its gradient is widened to fp32 before it is added.
        """
        elements = self._tokens * self._cfg.parallel.tp * self._cfg.hidden_size
        deferred = self.hidden_states if self._cfg.parallel.zero > 1 else 0
        return PartBytes(deferred=deferred, forward=2 * elements * self._element_bytes, backward=6 * elements)

    def _end(self) -> PartBytes:
        """Returns the bytes of the final norm, the head's input and any MTP layers, without the logits.

        The final norm runs uncompiled, in fp32. The fused loss keeps the gradient of its all-gathered input.
        """
        cfg = self._cfg
        elements = self._tokens * self._cfg.hidden_size
        mtp_bytes = [self._layers[number] for number in cfg.mtp_layers]
        # The norm keeps its input in fp32, and in mixed precision also its result if its weight is trained.
        of_the_norm = 8 if self._element_bytes < 4 and not cfg.lora else 4
        of_the_head = self._element_bytes * (cfg.parallel.tp if cfg.fused_loss else 1)
        kept = (1 + len(mtp_bytes)) * elements * (of_the_norm + of_the_head)
        return PartBytes(
            kept + sum(layer.kept for layer in mtp_bytes),
            sum(layer.deferred for layer in mtp_bytes),
            max([2 * cfg.parallel.tp * self.hidden_states, *(layer.forward for layer in mtp_bytes)]),
            max([16 * elements, *(layer.backward for layer in mtp_bytes)]),
        )

    def _logits(self) -> tuple[float, PartBytes]:
        """Returns the bytes of a permanent buffer for logits, and those that the last stage's end adds for them."""
        cfg = self._cfg
        if cfg.value_head:
            return 0, PartBytes()
        width = -(-cfg.sizes.vocab // cfg.parallel.tp)
        tokens = self._tokens * cfg.parallel.tp
        chunk = 0
        if cfg.fused_loss or cfg.mtp:
            device = torch.device("cpu" if self._is_cpu else "cuda")
            chunk = min(tokens, chunk_tokens(width, device)) * width * self._matmul_element_bytes
        permanent, temporary = (chunk, 0) if self._is_cpu else (0, chunk)
        if cfg.fused_loss:
            return permanent, PartBytes(forward=temporary)
        logits = tokens * width * self._element_bytes
        is_upcast = cfg.fp32_output and self._element_bytes < 4
        kept = tokens * width * 4 if is_upcast else logits
        deferred = logits if cfg.lora is None else 0  # the head's weight gradient needs the gradient of the logits
        copy = logits if is_upcast or spare_rows(width) > 0 else 0
        return permanent, PartBytes(kept, deferred, max(temporary, copy), copy)
