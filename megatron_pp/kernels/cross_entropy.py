"""Cross-entropy in chunks of tokens. Each chunk of logits is overwritten with its own gradient."""

from typing import Any

import torch
from torch import Tensor

from megatron_pp.kernels.collectives import Peers
from megatron_pp.kernels.main_grad import MainGrad
from megatron_pp.kernels.matmul import PRODUCTS, compute_dtype
from megatron_pp.kernels.softmax import EAGER
from megatron_pp.kernels.z_loss import ZLoss, z_loss_of_tokens

NO_TARGET = -100

# Each chunk reads the whole head and rewrites its gradient, so chunks are as long as memory sensibly allows.
_GPU_CHUNK_TOKENS = 2048
_CPU_CHUNK_TOKENS = 256
_CPU_CHUNK_ELEMENTS = 1 << 24
_VOCAB_MULTIPLE = 64  # cuBLAS's fast kernels need aligned rows of logits, which a vocabulary of 50,257 would not give


def spare_rows(vocab_size: int) -> int:
    """The rows of zeros that follow a head in memory, and are multiplied with it."""
    return -vocab_size % _VOCAB_MULTIPLE


def with_spare_rows(matrix: Tensor, count: int) -> Tensor:
    """A view of a head's weight or main gradient that takes in the zeros after it."""
    return matrix.detach().as_strided((len(matrix) + count, matrix.shape[1]), matrix.stride()) if count else matrix


class ChunkedCrossEntropy:
    """`scale` times the cross-entropy summed over the tokens that have a target.

    A `z_loss` adds its gradient to that of the result, and nothing to its value.
    """

    def __init__(self, peers: Peers | None = None, first_id: int = 0, chunked_as_width: int | None = None) -> None:
        self.softmax, self.products = EAGER, PRODUCTS
        self.peers, self.first_id = peers or Peers(), first_id
        """The ranks that split the vocabulary, and where this one's part starts."""
        self.chunked_as_width = chunked_as_width
        """Ranks that split the vocabulary unevenly must still cut the tokens alike."""
        self._host_chunk: Tensor | None = None

    def softmax_step(self, logits: Tensor, targets: Tensor, weights: Tensor, z_loss: ZLoss | None) -> Tensor:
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
    ) -> Tensor:
        """Head and loss together. With the weight's `main_grad`, the result must be backpropagated unscaled.

        `spare` rows of zeros follow the weight and its main gradient in memory. The softmax does not see their logits.
        """
        tokens, needs_grad = hidden.flatten(0, -2), torch.is_grad_enabled()
        return _FusedHeadLoss.apply(tokens, weight, *_weigh(targets, scale), self, needs_grad, spare, main_grad, z_loss)

    def from_logits(self, logits: Tensor, targets: Tensor, scale: Tensor, z_loss: ZLoss | None = None) -> Tensor:
        """Consumes `logits`: they hold the gradient afterwards."""
        tokens = chunk_tokens(self.chunked_as_width or logits.shape[-1], logits.device)
        return _LogitsLoss.apply(logits.flatten(0, -2), *_weigh(targets, scale), self, tokens, z_loss)

    def chunk_buffer(self, tokens: int, weight: Tensor, spare: int) -> Tensor:
        shape = (min(tokens, chunk_tokens(self.chunked_as_width or len(weight), weight.device)), len(weight) + spare)
        if not weight.is_cpu:
            return weight.new_empty(shape)
        # Kept, because faulting in fresh pages costs a CPU as much as the product that fills them.
        dtype = compute_dtype(weight)
        if self._host_chunk is None or (self._host_chunk.shape, self._host_chunk.dtype) != (shape, dtype):
            self._host_chunk = torch.empty(shape, dtype=dtype)
        return self._host_chunk


def chunk_tokens(vocab_size: int, device: torch.device) -> int:
    if device.type != "cpu":
        return _GPU_CHUNK_TOKENS
    return _CPU_CHUNK_TOKENS * (2 if 2 * _CPU_CHUNK_TOKENS * vocab_size <= _CPU_CHUNK_ELEMENTS else 1)


def z_loss_on(targets: Tensor, scale: Tensor, total: Tensor | None = None) -> ZLoss:
    """`scale` times the z-loss summed over the tokens that have a target."""
    return ZLoss(_weigh(targets, scale)[1], total)


def _weigh(targets: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    targets = targets.flatten()
    return targets.clamp(min=0), (targets != NO_TARGET) * scale


class _FusedHeadLoss(torch.autograd.Function):
    """Gradients are made in the forward, while each chunk of logits exists."""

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
    ) -> Tensor:
        padded = with_spare_rows(weight, spare)
        grad_hidden = torch.empty_like(hidden) if needs_grad else None
        grad_weight = None
        if needs_grad and weight.requires_grad:
            grad_weight = with_spare_rows(main_grad.total, spare) if main_grad else torch.zeros_like(padded).float()
        buffer = owner.chunk_buffer(len(hidden), weight, spare)
        loss = weights.new_zeros(())
        for start in range(0, len(hidden), len(buffer)):
            chunk = slice(start, start + len(buffer))
            x = hidden[chunk]
            logits = owner.products.project(x, padded, out=buffer[: len(x)])  # [chunk, vocab + spare]
            # The spare logits are zeros, and stay so as gradients.
            real = logits[:, : len(weight)]
            loss += owner.softmax_step(real, targets[chunk], weights[chunk], z_loss_of_tokens(z_loss, chunk))
            if grad_hidden is not None:
                grad_hidden[chunk] = owner.products.input_gradient(logits, padded)
            if grad_weight is not None:
                owner.products.add_weight_gradient(grad_weight, logits, x)
        ctx.main_grad = main_grad
        ctx.save_for_backward(grad_hidden, None if main_grad or grad_weight is None else grad_weight[: len(weight)])
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_hidden, grad_weight = ctx.saved_tensors
        if ctx.main_grad:
            ctx.main_grad.added()
        return grad_hidden * grad, None if grad_weight is None else grad_weight * grad, *[None] * 7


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
        gradient, ctx.gradient = (ctx.gradient, None)  # the loss outlives its backward, and must not pin the logits
        return gradient.mul_(grad), *[None] * 5
