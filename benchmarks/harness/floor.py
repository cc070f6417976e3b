"""Times the floor of a training step, which is a lower bound on its time with PyTorch's own kernels.

The floor runs only the step's matmuls, attention, softmax and optimizer update. It leaves out everything between them:
norms, RoPE, activations, routing, casts, gradient accumulation and autograd. Experts get equal shares of the rows. Only
a kernel that beats PyTorch's can take a step below the floor.
"""

import argparse
import functools
import statistics
import time
from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm, scaled_dot_product_attention

from harness.common import Remote
from harness.trainers import TimedTrainer, fused_adamw
from megatron_pp import MegatronPPModelConfig
from megatron_pp.device.accelerator import synchronize
from megatron_pp.kernels.linear.matmul import compute_dtype
from megatron_pp.outline import Outline

Job = Callable[[], object]


class Floor(TimedTrainer):
    def __init__(self, args: argparse.Namespace, cfg: MegatronPPModelConfig) -> None:
        super().__init__(args)
        self.cfg, self.tokens = cfg, args.micro_batch_size * args.seq_len
        self.dtype = compute_dtype(torch.empty(0, dtype=torch.bfloat16, device=self.device))
        self._activations: dict[tuple[object, ...], Tensor] = {}
        self._seconds: list[dict[str, float]] = []
        self._jobs: list[tuple[str, Job]] = []
        weights = dict(Outline(cfg).stage().named_parameters())
        if cfg.tie_embeddings:
            weights["head.weight"] = weights["embedding.weight"]
        # Nothing before the first trained weight has a backward.
        is_reached = weights["embedding.weight"].requires_grad
        for layer in range(cfg.num_layers):
            for sublayer in ("attention", "mlp"):
                own = [
                    each for name, each in weights.items() if _sublayer_of(name) == (layer, sublayer) and each.dim() > 1
                ]
                is_reached = is_reached or any(weight.requires_grad for weight in own)
                self._jobs += [("matmuls", job) for weight in own for job in self._matmuls(weight, is_reached)]
                if sublayer == "attention":
                    self._jobs.append(("attention", self._attention(is_reached)))
        self._jobs += [("matmuls", job) for job in self._matmuls(weights["head.weight"], True)]
        logits = self._activation("logits", self.tokens, cfg.sizes.vocab)
        self._jobs.append(("softmax", functools.partial(torch.softmax, logits, 1, out=logits)))

        self.parameters = [
            torch.nn.Parameter(torch.randn(weight.shape, device=self.device))
            for weight in dict.fromkeys(weights.values())
            if weight.requires_grad
        ]
        for parameter in self.parameters:
            parameter.grad = torch.randn_like(parameter)
        self._update = fused_adamw(self.parameters).step

    def train(self, batches: list[Tensor]) -> None:
        seconds: dict[str, float] = defaultdict(float)
        for part, job in [*self._jobs * len(batches), ("update", self._update)]:
            started = time.perf_counter()
            job()
            seconds[part] += time.perf_counter() - started
        self._seconds.append(seconds)

    def shares(self) -> dict[str, float]:
        """Returns each part's share of a step. A GPU runs behind the host's clock, so there the result is empty."""
        medians = {part: statistics.median(step[part] for step in self._seconds) for part in self._seconds[0]}
        return {part: taken / sum(medians.values()) for part, taken in medians.items() if self.device.type == "cpu"}

    def _activation(self, role: str, *shape: int) -> Tensor:
        """Returns a tensor that all layers share, so that it is as likely to be in the cache as one just made."""
        if (role, *shape) not in self._activations:
            self._activations[role, *shape] = torch.randn(shape, dtype=self.dtype, device=self.device)
        return self._activations[role, *shape]

    def _matmuls(self, outlined: Tensor, has_backward: bool) -> list[Job]:
        """Returns the matmuls of the forward, the input's gradient, and the weight's gradient if it is trained."""
        *experts, outputs, inputs = outlined.shape
        rows, multiply = self.tokens, torch.mm
        if experts:
            rows *= self.cfg.moe.top_k
            ends = torch.arange(1, experts[0] + 1, device=self.device) * rows // experts[0]
            multiply = functools.partial(grouped_mm, offs=ends.int())
        weight = torch.randn(outlined.shape, dtype=self.dtype, device=self.device)
        x, grad = self._activation("input", rows, inputs), self._activation("gradient", rows, outputs)
        operands = [(x, weight.mT)]
        if has_backward:
            operands.append((grad, weight))
        if outlined.requires_grad:
            operands.append((grad.T, x))
        if experts:
            return [functools.partial(multiply, *pair) for pair in operands]
        outs = (self._activation("output", len(left), right.shape[1]) for left, right in operands)
        return [functools.partial(multiply, *pair, out=out) for pair, out in zip(operands, outs, strict=True)]

    def _attention(self, has_backward: bool) -> Job:
        """Returns a layer's attention, in the faster of fp32 and bf16."""
        sizes, batch, seq_len = self.cfg.sizes, self.args.micro_batch_size, self.args.seq_len

        def in_dtype(dtype: torch.dtype) -> Job:
            q, k, v, grad = (
                torch.randn(batch, heads, seq_len, sizes.head_dim, dtype=dtype, device=self.device)
                for heads in (sizes.heads, sizes.groups, sizes.groups, sizes.heads)
            )
            leaves = [tensor.requires_grad_(has_backward) for tensor in (q, k, v)]

            def attend() -> object:
                out = scaled_dot_product_attention(*leaves, is_causal=True, enable_gqa=sizes.groups < sizes.heads)
                return torch.autograd.grad(out, leaves, grad) if has_backward else out

            return attend

        return min(map(in_dtype, {self.dtype, torch.float32}), key=self._best_seconds)

    def _best_seconds(self, job: Job) -> float:
        times = []
        for _ in range(3):
            started = time.perf_counter()
            job()
            synchronize(self.device)
            times.append(time.perf_counter() - started)
        return min(times)


def _sublayer_of(name: str) -> tuple[int, str] | None:
    """Returns the layer that a parameter is in, and whether it is in its attention or its MLP."""
    if not name.startswith("layers."):
        return None
    return int(name.split(".")[1]), "attention" if ".attention." in name else "mlp"


def floor(args: argparse.Namespace, cfg: MegatronPPModelConfig) -> Remote:
    """Returns the floor as a trainer for `time_in_turns`."""
    return Remote(Floor, args, cfg)
