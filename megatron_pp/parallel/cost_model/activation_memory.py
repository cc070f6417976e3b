"""The activations of each part of a stage for one micro-batch, as compiled blocks hold them."""

from typing import NamedTuple

import torch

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
    kept: float = 0
    """From the forward until the backward."""
    pairs: float = 0
    """From an input gradient until the weight gradient that was put off."""
    forward: float = 0
    """On top of what is kept, while the forward runs."""
    backward: float = 0
    """On top of what is kept, while a backward runs."""


class Activations:
    def __init__(self, cfg: MegatronPPModelConfig, outline: Outline, workload: Workload, is_cpu: bool) -> None:
        self._cfg, self._is_cpu, parallel, dtype = cfg, is_cpu, cfg.parallel, to_dtype(cfg.params_dtype)
        self._element = dtype.itemsize
        self._multiplied = compute_dtype(torch.empty(0, dtype=dtype)).itemsize if is_cpu else dtype.itemsize
        self._tokens = max(1, workload.micro_batch_size * workload.seq_len // (parallel.tp * parallel.cp))
        self._reorders = parallel.tp > 1 and workload.micro_batch_size > 1  # between rows by rank and by sequence
        self.stream = self._tokens * cfg.hidden_size * (4 if cfg.fp32_residual_connection else dtype.itemsize)
        self.rotation = self._tokens * parallel.tp * rotary_width(cfg) * 4 * (1 + bool(cfg.sliding_rope_theta))
        setting = CostSetting.of(cfg, workload.seq_len, self._multiplied)
        self._fp8_scratch = self._largest_fp8_scratch(outline) if cfg.fp8 else 0
        self._layers, self._halves = (self._per_layer(each, setting) for each in (outline, outline.halved))
        self._ends = {"embedding": self._embedding(), "end": self._end()}
        self.logits_buffer, self.logits = self._logits()
        """The bytes that always exist, and those that belong to the last stage's end."""

    def of(self, part: FSDPUnit | None) -> PartBytes:
        if isinstance(part, range):
            return self._layers[part.start // 2] if len(part) == 2 else self._halves[part.start]
        return self._ends.get(part or "", PartBytes())

    def _per_layer(self, outline: Outline, setting: CostSetting) -> list[PartBytes]:
        """A layer without a backward frees its activations as its forward ends."""
        layers = zip(outline.per_layer(setting, self._layer), outline.has_backward, strict=True)
        return [own if has_backward else PartBytes(forward=own.kept + own.forward) for own, has_backward in layers]

    def _layer(self, layer: ModuleCost) -> PartBytes:
        cfg, tokens = self._cfg, self._tokens
        everything, pairs = tokens * layer.kept_bytes, tokens * layer.deferred_bytes
        selective = tokens * layer.selective_bytes
        kept = {"none": everything, "selective": everything - selective, "full": self.stream}[cfg.recompute]
        if layer.routing_backward_bytes:
            forward = tokens * layer.routing_forward_bytes + self.stream
            backward = tokens * layer.routing_backward_bytes + layer.scratch_bytes * (not self._is_cpu)
            backward = max(backward, forward * (cfg.recompute != "none"))
        else:  # a compiled backward hands all its linears' operands over at once
            forward = selective / 2 + 2 * cfg.parallel.tp * self.stream  # the MLP's activation, and tensor ranks' parts
            backward = max(pairs, selective) + 1.5 * selective * self._reorders
            if cfg.lora and pairs:  # an adapter's terms are as wide as the MLP, and a recompute makes them again
                forward, backward = forward + selective, backward + 1.5 * selective * (cfg.recompute != "none")
        return PartBytes(kept, pairs, everything - kept + forward, everything - kept + backward + self._fp8_scratch)

    def _largest_fp8_scratch(self, outline: Outline) -> float:
        """Returns what one FP8 weight gradient takes: a transposed copy of both operands, and its result in bf16.

        The experts' result is counted in their `scratch_bytes`.
        """
        cfg, tp, sizes = self._cfg, self._cfg.parallel.tp, [0.0]
        for module in (module for layer in outline.distinct_layers.values() for module in layer.modules()):
            if not isinstance(module, Linear | GroupedLinear) or module.is_adapter or not module.weight.requires_grad:
                continue
            inputs, outputs = module.in_features, module.out_features
            if isinstance(module, Linear) and module.takes_fp8:
                # A split linear multiplies the whole sequence, with its share of one side's features.
                features = {"columns": inputs * tp + outputs, "rows": inputs + outputs * tp, None: inputs + outputs}
                sizes.append(self._tokens * features[module.split] + 2 * inputs * outputs / (tp if module.split else 1))
            elif isinstance(module, GroupedLinear) and cfg.moe and cfg.kernels.fp8_grouped.lower() != "bf16":
                padding = TILE * module.experts // cfg.parallel.ep
                sizes.append((self._tokens * cfg.moe.top_k + padding) * (inputs + outputs))
        return max(sizes)

    def _embedding(self) -> PartBytes:
        """Tensor ranks look up the whole sequence, and its gradient is widened to fp32 before it is added."""
        rows = self._tokens * self._cfg.parallel.tp * self._cfg.hidden_size
        return PartBytes(0, self.stream * (self._cfg.parallel.zero > 1), 2 * rows * self._element, 6 * rows)

    def _end(self) -> PartBytes:
        """The final norm runs uncompiled, in fp32. The fused loss keeps the gradient of its gathered input."""
        cfg, elements = self._cfg, self._tokens * self._cfg.hidden_size
        ahead = [self._layers[number] for number in cfg.mtp_layers]
        of_the_norm = 4 * (1 + (self._element < 4 and not cfg.lora))  # its input, and for its weight the result
        of_the_head = self._element * (cfg.parallel.tp if cfg.fused_loss else 1)
        kept = (1 + len(ahead)) * elements * (of_the_norm + of_the_head)
        return PartBytes(
            kept + sum(layer.kept for layer in ahead),
            sum(layer.pairs for layer in ahead),
            max([2 * cfg.parallel.tp * self.stream, *(layer.forward for layer in ahead)]),
            max([16 * elements, *(layer.backward for layer in ahead)]),
        )

    def _logits(self) -> tuple[float, PartBytes]:
        cfg = self._cfg
        if cfg.value_head:
            return 0, PartBytes()
        width, tokens = -(-cfg.sizes.vocab // cfg.parallel.tp), self._tokens * cfg.parallel.tp
        chunk = min(tokens, chunk_tokens(width, torch.device("cpu" if self._is_cpu else "cuda"))) * width
        chunk *= self._multiplied * (cfg.fused_loss or bool(cfg.mtp))
        always, passing = (chunk, 0) if self._is_cpu else (0, chunk)
        if cfg.fused_loss:
            return always, PartBytes(forward=passing)
        # The head's weight gradient waits on the gradient of the logits.
        own, is_upcast = tokens * width * self._element, cfg.fp32_output and self._element < 4
        kept = tokens * width * 4 if is_upcast else own
        copy = own * (is_upcast or spare_rows(width) > 0)
        return always, PartBytes(kept, own * (cfg.lora is None), max(passing, copy), copy)
