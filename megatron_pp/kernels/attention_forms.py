"""The forward and the backward of each attention kernel, behind one pair of signatures."""

import math
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor
from torch.nn.functional import pad

from megatron_pp import torch_internals
from megatron_pp.kernels import attention_masked, attention_tiled, flash
from megatron_pp.kernels.native import attention as native


class Form(NamedTuple):
    """Tensors are [tokens, heads, width], cut into documents at `starts`. A document may be empty.

    `longest` is at least the longest document's length, and a `window` of 0 is the whole document.
    """

    forward: Callable[..., tuple[Tensor, Tensor]]
    """(q, k, v, starts, longest, window) -> the output, and the natural log-sum-exp as fp32 [heads, tokens]."""
    backward: Callable[..., tuple[Tensor, Tensor, Tensor]]
    """(grad, q, k, v, out, lse, starts, longest, window) -> the gradients of q, k and v.

    `out` and `lse` may be those of a softmax over more than these keys, such as a sink or another rank's keys.
    """
    takes_unequal: Callable[[int, int], bool] = lambda _key_dim, _value_dim: False
    """Whether it takes keys and values of these two widths without padding."""


FORMS = {
    "native": Form(native.forward, native.backward, lambda *_: True),
    "tiled": Form(attention_tiled.forward, attention_tiled.backward),
    "masked": Form(attention_masked.forward, attention_masked.backward, lambda *_: True),
    "flash2": Form(torch_internals.cuda_flash_forward, torch_internals.cuda_flash_backward),
    "flash3": Form(flash.flash3_forward, flash.flash3_backward, flash.takes_unequal),
    "flash4": Form(flash.flash4_forward, flash.flash4_backward, flash.takes_unequal),
    "cudnn": Form(flash.cudnn_forward, flash.cudnn_backward),
}


def form_for(kernel: str, key_dim: int, value_dim: int) -> Form:
    form = FORMS[kernel]
    return form if key_dim == value_dim or form.takes_unequal(key_dim, value_dim) else _padded(form, key_dim, value_dim)


def _padded(form: Form, key_dim: int, value_dim: int) -> Form:
    """Fills the narrower tensors up with zeros for the length of a call, so that no padding is kept."""
    width = max(key_dim, value_dim)
    rescale = math.sqrt(width / key_dim)  # the kernel divides scores by the root of the padded width

    def widened(*tensors: Tensor) -> list[Tensor]:
        return [pad(each, (0, width - each.shape[-1])) if each.shape[-1] < width else each for each in tensors]

    def rescaled(tensor: Tensor) -> Tensor:
        return tensor * rescale if width > key_dim else tensor

    def forward(q: Tensor, k: Tensor, v: Tensor, *masking: Tensor | int) -> tuple[Tensor, Tensor]:
        out, lse = form.forward(*widened(rescaled(q), k, v), *masking)
        return out[..., :value_dim], lse

    def backward(
        grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, *masking: Tensor | int
    ) -> tuple[Tensor, Tensor, Tensor]:
        dq, dk, dv = form.backward(*widened(grad, rescaled(q), k, v, out), lse, *masking)
        return rescaled(dq[..., :key_dim]), dk[..., :key_dim], dv[..., :value_dim]

    return Form(forward, backward)
