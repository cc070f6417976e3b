"""Log-probabilities of target tokens straight from hidden states, so that the full logits never exist.

A loss over them may couple tokens, so their gradient is unknown until the backward. That therefore makes each
chunk of logits a second time.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from megatron_pp.kernels.cross_entropy import NO_TARGET, ChunkedCrossEntropy, chunk_tokens, with_spare_rows
from megatron_pp.kernels.main_grad import MainGrad
from megatron_pp.kernels.matmul import compute_dtype
from megatron_pp.kernels.products import Products
from megatron_pp.kernels.softmax import over_the_vocabulary, rows_at_a_time
from megatron_pp.kernels.z_loss import ZLoss

_SHARE_OF_FP32_LOGITS = 1 / 16  # the most that a chunk takes
_SMALL_CHUNK_ELEMENTS = 1 << 21  # below this, a shorter chunk would only be slower


def target_logprobs(
    hidden: Tensor,
    weight: Tensor,
    main_grad: MainGrad | None,
    targets: Tensor,
    loss: ChunkedCrossEntropy,
    spare: int,
    z_loss: ZLoss | None = None,
) -> Tensor:
    """fp32 in the shape of `targets`, and 0 where there is none. `loss` has the kernels and the vocabulary's split.

    The backward also adds the gradient of `z_loss`, whatever the result's own is.
    """
    logprobs = _TargetLogprobs.apply(hidden.flatten(0, -2), weight, main_grad, targets.flatten(), loss, spare, z_loss)
    return logprobs.view(targets.shape).where(targets != NO_TARGET, 0)


def _logit_chunks(hidden: Tensor, head: Tensor, products: Products) -> Iterator[tuple[slice, Tensor]]:
    """Each chunk's tokens and its logits, [chunk, vocab], which the next chunk overwrites."""
    dtype = compute_dtype(head)
    within_share = int(len(hidden) * _SHARE_OF_FP32_LOGITS * 4 / dtype.itemsize)
    rows = min(
        len(hidden), chunk_tokens(len(head), head.device), max(within_share, _SMALL_CHUNK_ELEMENTS // len(head), 1)
    )
    buffer = head.new_empty(rows, len(head), dtype=dtype)
    for start in range(0, len(hidden), rows):
        x = hidden[start : start + rows]
        yield slice(start, start + rows), products.project(x, head, out=buffer[: len(x)])


def _in_parts(logits: Tensor, *per_token: Tensor) -> Iterator[tuple[Tensor, ...]]:
    rows = rows_at_a_time(logits)
    return zip(*(tensor.split(rows) for tensor in (logits, *per_token)), strict=True)


class _TargetLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        main_grad: MainGrad | None,
        targets: Tensor,
        loss: ChunkedCrossEntropy,
        spare: int,
        z_loss: ZLoss | None,
    ) -> Tensor:
        columns = targets.clamp(min=0) - loss.first_id
        # Filled in place: small results that stayed between the large temporaries would fragment a CPU's heap.
        own = hidden.new_empty(2, len(hidden), dtype=torch.float32)
        for tokens, logits in _logit_chunks(hidden, with_spare_rows(weight, spare), loss.products):
            for *part, out in _in_parts(logits[:, : len(weight)], columns[tokens], own.T[tokens]):
                out.T.copy_(loss.softmax.statistics(*part))
        log_sum_exp, picked = over_the_vocabulary(own, loss.peers)
        if z_loss:
            z_loss.add_to_total(log_sum_exp)
        ctx.save_for_backward(hidden, weight, columns, log_sum_exp)
        ctx.main_grad, ctx.loss, ctx.spare, ctx.z_loss = main_grad, loss, spare, z_loss
        return picked - log_sum_exp

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, columns, log_sum_exp = ctx.saved_tensors
        assert ctx.main_grad or not weight.requires_grad
        head, grad_hidden = with_spare_rows(weight, ctx.spare), torch.empty_like(hidden)
        products = ctx.loss.products
        for tokens, logits in _logit_chunks(hidden, head, products):
            # A log-probability is minus a cross-entropy. The spare logits are zeros, and stay so as gradients.
            real, z_weights = logits[:, : len(weight)], ctx.z_loss.weights[tokens] if ctx.z_loss else None
            ctx.loss.softmax.write_gradient(real, columns[tokens], -grad[tokens], log_sum_exp[tokens], z_weights)
            grad_hidden[tokens] = products.input_gradient(logits, head)
            if ctx.main_grad:
                products.add_weight_gradient(with_spare_rows(ctx.main_grad.total, ctx.spare), logits, hidden[tokens])
        if ctx.main_grad:
            ctx.main_grad.added()
        return grad_hidden, *[None] * 6
