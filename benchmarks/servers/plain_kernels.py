"""Replaces the compiled kernels of vLLM and SGLang with plain PyTorch, for one sequence without a cache.

Every size, scale, window and weight comes from the server's own module, so that the server decides what is computed.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

# The servers import torchvision, whose wheel looks for these operators. They load only beside a CUDA build of torch.
# So the workers import this module before their server.
for operator in ("nms", "qnms"):
    torch.library.define(f"torchvision::{operator}", "(Tensor boxes, Tensor scores, float threshold) -> Tensor")


def attention(
    query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None, sinks: Tensor | None
) -> Tensor:
    """Attends causally over [tokens, heads, features]. The window counts the query's own token."""
    tokens, heads, _ = query.shape
    key, value = (each.repeat_interleave(heads // each.shape[1], 1) for each in (key, value))
    distance = torch.arange(tokens)[:, None] - torch.arange(tokens)
    hidden = (distance < 0) | (distance >= (window or tokens))
    scores = (scale * torch.einsum("qhd,khd->hqk", query, key)).masked_fill(hidden, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.view(heads, 1, 1).expand(heads, tokens, 1)], -1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., :tokens], value).flatten(1)


def experts(layer: torch.nn.Module, x: Tensor, gates: Tensor, chosen: Tensor, activation: Callable) -> Tensor:
    """Sums each token's chosen experts. Both servers call the stacks `w13_weight` and `w2_weight`."""
    biases = {name[:3]: value for name, value in layer.named_parameters() if name.startswith("w") and "bias" in name}
    chosen = chosen.long()
    inner = torch.einsum("th,tkoh->tko", x, layer.w13_weight[chosen]) + (biases["w13"][chosen] if biases else 0)
    outer = torch.einsum("tki,tkhi->tkh", activation(inner), layer.w2_weight[chosen])
    return torch.einsum("tk,tkh->th", gates, outer + (biases["w2_"][chosen] if biases else 0))


def swiglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return functional.silu(gate) * up


def delta_rule(
    mixed: Tensor, a: Tensor, b: Tensor, conv: Tensor, a_log: Tensor, dt_bias: Tensor, key_dim: int, value_dim: int
) -> Tensor:
    """Runs the convolution over joined queries, keys and values, and then the gated delta rule, token by token."""
    tokens, heads = b.shape
    conv = conv.view(len(conv), 1, -1)
    mixed = functional.conv1d(functional.pad(mixed.T, (conv.shape[-1] - 1, 0)), conv, groups=len(conv))
    keys_width = (len(conv) - heads * value_dim) // 2
    query, key, value = functional.silu(mixed.T).split([keys_width, keys_width, heads * value_dim], -1)

    def unit_heads(x: Tensor) -> Tensor:
        x = x.reshape(tokens, -1, key_dim)
        return (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()).repeat_interleave(heads // x.shape[1], 1)

    query, key, value = unit_heads(query) * key_dim**-0.5, unit_heads(key), value.reshape(tokens, heads, value_dim)
    decay = (-a_log.exp() * functional.softplus(a + dt_bias)).exp()
    state, outputs = torch.zeros(heads, key_dim, value_dim), []
    for token in range(tokens):
        state = state * decay[token, :, None, None]
        error = value[token] - torch.einsum("hk,hkv->hv", key[token], state)
        state = state + torch.einsum("h,hk,hv->hkv", b[token].sigmoid(), key[token], error)
        outputs.append(torch.einsum("hk,hkv->hv", query[token], state))
    return torch.stack(outputs)
