"""Implements fused linear cross-entropy: the output head and the loss together, in chunks of tokens.

The logits of a micro-batch are often its largest tensor, so only one chunk of them exists at a time. For each chunk,
the forward computes the logits, overwrites them with their own gradient, and multiplies that into the gradients of the
hidden states and of the head's weight. The backward only scales those results.

The head is multiplied only with the tokens that have a target. The host has the targets and lists those tokens, so it
knows every chunk's size without waiting for the device. Under tensor parallelism each rank holds a shard of the
vocabulary, which softmax.py handles.
"""

from typing import Any

import torch
from torch import Tensor

from megatron_pp.device.accelerator import to_device
from megatron_pp.distributed.collectives import Peers
from megatron_pp.kernels.linear.gradient_accumulation import MainGrad
from megatron_pp.kernels.linear.matmul import MATMULS, compute_dtype
from megatron_pp.kernels.loss.logit_chunks import logit_chunks
from megatron_pp.kernels.loss.softmax import EAGER
from megatron_pp.kernels.loss.z_loss import ZLoss, z_loss_of_tokens

NO_TARGET = -100

# Each chunk reads the whole head and rewrites its gradient, so chunks are as long as memory sensibly allows.
_GPU_CHUNK_TOKENS = 2048
_CPU_CHUNK_TOKENS = 256
_CPU_CHUNK_ELEMENTS = 1 << 24
_VOCAB_MULTIPLE = 64  # cuBLAS's fast kernels need aligned rows of logits, which a vocabulary of 50,257 would not give
_ROW_MULTIPLE = 16  # matmul libraries choose or build a kernel for each new shape, so there should be few
_LEAST_SKIPPED = 1 / 32  # of the tokens; skipping fewer would not pay for gathering the others


def rows_with_targets(targets: Tensor, device: torch.device) -> Tensor | None:
    """Lists the tokens that the head must multiply, from `targets` on the host. Returns None for all of them.

    The list holds indices into the flattened targets. A few tokens without a target round its length up.
    """
    is_masked = targets.flatten() == NO_TARGET
    count = len(is_masked) - int(is_masked.sum())
    count += -count % _ROW_MULTIPLE
    if count > len(is_masked) * (1 - _LEAST_SKIPPED):
        return None
    return to_device(is_masked.argsort(stable=True)[:count], device)


def spare_rows(vocab_size: int) -> int:
    """Returns the number of rows of zeros that pad the head's vocabulary in memory, and are multiplied with it."""
    return -vocab_size % _VOCAB_MULTIPLE


def with_spare_rows(matrix: Tensor, count: int) -> Tensor:
    """Returns a view of a head's weight or main gradient that includes the `count` rows of padding after it."""
    return matrix.detach().as_strided((len(matrix) + count, matrix.shape[1]), matrix.stride()) if count else matrix


class ChunkedCrossEntropy:
    """A loss that computes `scale` times the cross-entropy, summed over the tokens that have a target.

    A `z_loss` adds its gradient to that of the result, and nothing to its value.
    """

    def __init__(self, peers: Peers | None = None, first_id: int = 0, chunked_as_width: int | None = None) -> None:
        self.softmax = EAGER
        self.matmuls = MATMULS
        self.peers = peers or Peers()
        """The tensor-parallel ranks that shard the vocabulary."""
        self.first_id = first_id
        """The first token id of this rank's shard."""
        self.chunked_as_width = chunked_as_width
        """The vocabulary size that sets the chunk length, so that ranks with uneven shards chunk the tokens alike."""
        self._host_chunk: Tensor | None = None

    def softmax_step(self, logits: Tensor, targets: Tensor, weights: Tensor, z_loss: ZLoss | None) -> Tensor:
        """Returns the loss of one chunk, and overwrites its logits with their gradient."""
        return self.softmax.step(logits, targets, weights, self.peers, self.first_id, z_loss)

    def from_hidden(
        self,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        scale: Tensor,
        spare: int = 0,
        main_grad: MainGrad | None = None,
        z_loss: ZLoss | None = None,
        rows: Tensor | None = None,
    ) -> Tensor:
        """Applies the head to the hidden states and returns the loss.

        With the weight's `main_grad`, the result must be backpropagated unscaled. `spare` rows of zeros follow the
        weight and its main gradient in memory, and the softmax does not see their logits. `rows` comes from
        `rows_with_targets`.
        """
        tokens = hidden.flatten(0, -2)
        needs_grad = torch.is_grad_enabled()
        settings = self, needs_grad, spare, main_grad, z_loss, rows
        return _FusedHeadLoss.apply(tokens, weight, *_weigh(targets, scale), *settings)

    def from_logits(self, logits: Tensor, targets: Tensor, scale: Tensor, z_loss: ZLoss | None = None) -> Tensor:
        """Returns the loss of logits that already exist, and overwrites them with their gradient."""
        tokens = chunk_tokens(self.chunked_as_width or logits.shape[-1], logits.device)
        return _LogitsLoss.apply(logits.flatten(0, -2), *_weigh(targets, scale), self, tokens, z_loss)

    def chunk_buffer(self, tokens: int, weight: Tensor, spare: int) -> Tensor:
        """Returns the buffer that holds one chunk of logits."""
        shape = (min(tokens, chunk_tokens(self.chunked_as_width or len(weight), weight.device)), len(weight) + spare)
        if not weight.is_cpu:
            return weight.new_empty(shape)
        # A CPU keeps the buffer, because faulting in fresh pages costs as much as the matmul that fills them.
        dtype = compute_dtype(weight)
        if self._host_chunk is None or (self._host_chunk.shape, self._host_chunk.dtype) != (shape, dtype):
            self._host_chunk = torch.empty(shape, dtype=dtype)
        return self._host_chunk


def chunk_tokens(vocab_size: int, device: torch.device) -> int:
    """Returns the number of tokens in a chunk of logits."""
    if device.type != "cpu":
        return _GPU_CHUNK_TOKENS
    return _CPU_CHUNK_TOKENS * (2 if 2 * _CPU_CHUNK_TOKENS * vocab_size <= _CPU_CHUNK_ELEMENTS else 1)


def z_loss_on(targets: Tensor, scale: Tensor, total: Tensor | None = None) -> ZLoss:
    """Returns the `ZLoss` that adds `scale` times the z-loss, summed over the tokens that have a target."""
    return ZLoss(_weigh(targets, scale)[1], total)


def new_input_gradient(hidden: Tensor, rows: Tensor | None) -> Tensor:
    """Allocates the gradient of the head's input, which is zero for the tokens that `rows` leaves out."""
    return torch.empty_like(hidden) if rows is None else torch.zeros_like(hidden)


def _weigh(targets: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """Returns flat targets that are all valid ids, and each token's weight, which is 0 if it has no target."""
    targets = targets.flatten()
    return targets.clamp(min=0), (targets != NO_TARGET) * scale


class _FusedHeadLoss(torch.autograd.Function):
    """The head and the loss. Their gradients are computed in the forward, while each chunk of logits exists."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        weights: Tensor,
        owner: ChunkedCrossEntropy,
        needs_grad: bool,
        spare: int,
        main_grad: MainGrad | None,
        z_loss: ZLoss | None,
        rows: Tensor | None,
    ) -> Tensor:
        padded = with_spare_rows(weight, spare)
        grad_hidden = new_input_gradient(hidden, rows) if needs_grad else None
        grad_weight = None
        if needs_grad and weight.requires_grad:
            grad_weight = with_spare_rows(main_grad.total, spare) if main_grad else torch.zeros_like(padded).float()
        buffer = owner.chunk_buffer(len(hidden), weight, spare)
        loss = weights.new_zeros(())
        for chunk in logit_chunks(hidden, rows, padded, len(weight), buffer, owner.matmuls, owner.softmax):
            own_z_loss = z_loss and z_loss._replace(weights=chunk.take(z_loss.weights))
            loss += owner.softmax_step(chunk.softmax_input, chunk.take(targets), chunk.take(weights), own_z_loss)
            if grad_hidden is not None:
                chunk.put(grad_hidden, owner.matmuls.input_gradient(chunk.logits, padded))
            if grad_weight is not None:
                owner.matmuls.add_weight_gradient(grad_weight, chunk.logits, chunk.hidden)
        ctx.main_grad = main_grad
        ctx.save_for_backward(grad_hidden, None if main_grad or grad_weight is None else grad_weight[: len(weight)])
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_hidden, grad_weight = ctx.saved_tensors
        if ctx.main_grad:
            ctx.main_grad.added()
        return grad_hidden * grad, None if grad_weight is None else grad_weight * grad, *[None] * 8


class _LogitsLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        targets: Tensor,
        weights: Tensor,
        owner: ChunkedCrossEntropy,
        tokens: int,
        z_loss: ZLoss | None,
    ) -> Tensor:
        ctx.gradient = logits.detach()
        losses = [
            owner.softmax_step(ctx.gradient[chunk], targets[chunk], weights[chunk], z_loss_of_tokens(z_loss, chunk))
            for chunk in (slice(start, start + tokens) for start in range(0, len(logits), tokens))
        ]
        return torch.stack(losses).sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gradient = ctx.gradient
        ctx.gradient = None  # the loss outlives its backward, and must not keep the logits alive
        return gradient.mul_(grad), *[None] * 5
