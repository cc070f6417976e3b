"""Maps the name of every attention kernel to its `Backend`."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from megatron_pp.kernels.attention import cudnn_attention, flash_attention, masked, native, tiled
from megatron_pp.kernels.attention.backend import Backend, equal_widths, padded, plain_backend


class Form(NamedTuple):
    """An attention kernel that does not support sinks and needs no bound on its workspace.

    Its tensors are [tokens, heads, width], split into documents at `starts`. `longest` is at least the longest
    document's length, and a `window` of 0 is the whole document.
    """

    forward: Callable[..., tuple[Tensor, Tensor]]
    """Maps (q, k, v, starts, longest, window) to the output and the natural log-sum-exp, as fp32 [heads, tokens]."""
    backward: Callable[..., tuple[Tensor, Tensor, Tensor]]
    """Maps (grad, q, k, v, out, lse, starts, longest, window) to the gradients of q, k and v.

    `out` and `lse` may be those of a softmax over more than these keys, such as a sink or another rank's keys.
    """
    takes_unequal_widths: bool = False
    """Whether keys and values may differ in width. If not, the narrower ones are padded."""


FORMS = {
    "native": Form(native.forward, native.backward, takes_unequal_widths=True),
    "tiled": Form(tiled.forward, tiled.backward),
    "masked": Form(masked.forward, masked.backward, takes_unequal_widths=True),
}

GPU_BACKENDS = {
    "flash2": flash_attention.FLASH2,
    "flash3": flash_attention.FLASH3,
    **{f"flash4 {setting}": flash_attention.flash4(pack_gqa) for setting, pack_gqa in flash_attention.PACK_GQA.items()},
    "cudnn frontend": cudnn_attention.FRONTEND,
    "cudnn operator": cudnn_attention.OPERATOR,
}
"""The GPU libraries' kernels. Each name is that of a row in the kernel table, followed by its setting if it has one."""


def backend_named(name: str) -> Backend:
    if name in GPU_BACKENDS:
        return GPU_BACKENDS[name]
    form = FORMS[name]
    backend = plain_backend(form.forward, form.backward)
    return backend if form.takes_unequal_widths else padded(backend, equal_widths)
