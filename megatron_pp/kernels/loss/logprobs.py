"""Computes the log-probabilities of target tokens from hidden states in chunks, without holding the full logits.

A loss over them, such as DPO's, may couple tokens, so their gradient is unknown until the backward. The backward
therefore computes each chunk of logits a second time.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from megatron_pp.kernels.linear.gradient_accumulation import MainGrad
from megatron_pp.kernels.linear.matmul import compute_dtype
from megatron_pp.kernels.loss.cross_entropy import (
    NO_TARGET,
    ChunkedCrossEntropy,
    chunk_tokens,
    new_input_gradient,
    with_spare_rows,
)
from megatron_pp.kernels.loss.logit_chunks import LogitChunk, logit_chunks
from megatron_pp.kernels.loss.softmax import Softmax, over_the_vocabulary, rows_at_a_time
from megatron_pp.kernels.loss.z_loss import ZLoss

_SHARE_OF_FP32_LOGITS = 1 / 16  # the most that a chunk takes
_SMALL_CHUNK_ELEMENTS = 1 << 23  # a shorter chunk would save little, and each one reads the whole head


def target_logprobs(
    hidden: Tensor,
    weight: Tensor,
    main_grad: MainGrad | None,
    targets: Tensor,
    loss: ChunkedCrossEntropy,
    spare: int,
    z_loss: ZLoss | None = None,
    rows: Tensor | None = None,
) -> Tensor:
    """Returns each target's log-probability, as fp32 in the shape of `targets`, with 0 where there is no target.

    `loss` supplies the kernels and the sharding of the vocabulary. The backward also adds the gradient of `z_loss`,
    whatever the gradient of the result is. `rows` comes from `rows_with_targets`.
    """
    settings = loss, spare, z_loss, rows
    logprobs = _TargetLogprobs.apply(hidden.flatten(0, -2), weight, main_grad, targets.flatten(), *settings)
    return logprobs.view(targets.shape).where(targets != NO_TARGET, 0)


def _chunks(
    hidden: Tensor, rows: Tensor | None, weight: Tensor, spare: int, loss: ChunkedCrossEntropy
) -> Iterator[LogitChunk]:
    head = with_spare_rows(weight, spare)
    dtype = compute_dtype(weight)
    within_share = int(len(hidden) * _SHARE_OF_FP32_LOGITS * 4 / dtype.itemsize)
    small = max(1, _SMALL_CHUNK_ELEMENTS // len(head))
    size = min(len(hidden), chunk_tokens(len(head), head.device), max(within_share, small))
    buffer = head.new_empty(size, len(head), dtype=dtype)
    return logit_chunks(hidden, rows, head, len(weight), buffer, loss.matmuls, loss.softmax)


def _statistics(chunk: LogitChunk, columns: Tensor, softmax: Softmax) -> Tensor:
    """Returns [chunk, 2]: each token's log-sum-exp and target logit, within this rank's part of the vocabulary."""
    logits = chunk.softmax_input
    size = rows_at_a_time(logits)
    # The result is filled in place: small tensors left between the large temporaries would fragment a CPU's heap.
    found = logits.new_empty(len(logits), 2, dtype=torch.float32)
    for *part, out in zip(logits.split(size), chunk.take(columns).split(size), found.split(size), strict=True):
        out.T.copy_(softmax.statistics(*part))
    return found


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
        rows: Tensor | None,
    ) -> Tensor:
        columns = targets.clamp(min=0) - loss.first_id
        own = hidden.new_zeros(2, len(hidden), dtype=torch.float32)
        for chunk in _chunks(hidden, rows, weight, spare, loss):
            chunk.put(own.T, _statistics(chunk, columns, loss.softmax))
        log_sum_exp, picked = over_the_vocabulary(own, loss.peers)
        if z_loss:
            z_loss.add_to_total(log_sum_exp)
        ctx.save_for_backward(hidden, weight, columns, log_sum_exp)
        ctx.main_grad = main_grad
        ctx.loss = loss
        ctx.spare = spare
        ctx.z_loss = z_loss
        ctx.rows = rows
        return picked - log_sum_exp

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, columns, log_sum_exp = ctx.saved_tensors
        assert ctx.main_grad or not weight.requires_grad
        head = with_spare_rows(weight, ctx.spare)
        grad_hidden = new_input_gradient(hidden, ctx.rows)
        matmuls = ctx.loss.matmuls
        for chunk in _chunks(hidden, ctx.rows, weight, ctx.spare, ctx.loss):
            # A log-probability is minus a cross-entropy.
            per_token = chunk.take(columns), -chunk.take(grad), chunk.take(log_sum_exp)
            z_weights = chunk.take(ctx.z_loss.weights) if ctx.z_loss else None
            ctx.loss.softmax.write_gradient(chunk.softmax_input, *per_token, z_weights)
            chunk.put(grad_hidden, matmuls.input_gradient(chunk.logits, head))
            if ctx.main_grad:
                total = with_spare_rows(ctx.main_grad.total, ctx.spare)
                matmuls.add_weight_gradient(total, chunk.logits, chunk.hidden)
        if ctx.main_grad:
            ctx.main_grad.added()
        return grad_hidden, *[None] * 7
