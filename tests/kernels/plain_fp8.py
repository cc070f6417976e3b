"""The FP8 recipes as their papers state them, in fp64 arithmetic. It shares no code with the package."""

import itertools

import torch

RECIPES = ["row", "block", "mxfp8"]
WHOLE = 10**9
ACTIVATION_TILES = {"row": (1, WHOLE), "block": (1, 128), "mxfp8": (1, 32)}
WEIGHT_TILES = {"row": (1, WHOLE), "block": (128, 128), "mxfp8": (1, 32)}


def to_e4m3(x):
    """Three bits of mantissa, ties to even, and steps of 2^-9 below 2^-6."""
    step = 2.0 ** (x.abs().log2().floor().clamp(min=-6) - 3)
    return (x / step).round() * step


def rounded(matrix, tile):
    """Each tile is scaled by the least power of two that brings it within 448."""
    result, (height, width) = matrix.double().clone(), tile
    for columns in result.split(width, dim=1):
        for part in columns.split(height) if height > 1 else [columns]:
            peaks = part.abs().amax(1, keepdim=True) if height == 1 else part.abs().max()
            scales = 2.0 ** (peaks / 448).log2().ceil().clamp(min=-60)
            part.copy_(to_e4m3(part / scales) * scales)
    return result


def matmuls(recipe, x, weight, grad):
    """The output, the input gradient and the weight gradient of one linear."""
    of_tokens, of_weights = ACTIVATION_TILES[recipe], WEIGHT_TILES[recipe]
    return (
        rounded(x, of_tokens) @ rounded(weight, of_weights).T,
        rounded(grad, of_tokens) @ rounded(weight.T, of_weights).T,
        rounded(grad.T, of_tokens) @ rounded(x.T, of_tokens).T if len(x) else torch.zeros(weight.shape).double(),
    )


def expert_matmuls(recipe, x, weight, grad, groups):
    """The same for routed experts, with a token's rows gathered and summed where `groups` says so."""
    tokens, spans = groups.tokens, list(itertools.pairwise([0, *groups.ends.tolist()]))
    rows, grads = x[tokens] if groups.takes_tokens else x, grad[tokens] if groups.gives_tokens else grad
    each = [matmuls(recipe, rows[a:b], matrix, grads[a:b]) for (a, b), matrix in zip(spans, weight, strict=True)]
    outputs, of_inputs, of_weights = zip(*each, strict=True)

    def joined(parts, like, by_token):
        whole = torch.cat(parts)
        return torch.zeros(like.shape).double().index_add_(0, tokens, whole) if by_token else whole

    return (
        joined(outputs, grad, groups.gives_tokens),
        joined(of_inputs, x, groups.takes_tokens),
        torch.stack(of_weights),
    )


def uneven(*shape, spread=6):
    """bf16 values whose sizes differ by up to 2^spread between rows, and again between columns."""
    sizes = [2.0 ** (spread * torch.rand(each)) for each in ((*shape[:-1], 1), (shape[-1],))]
    return (torch.randn(shape) * sizes[0] * sizes[1]).bfloat16()


def extreme(*shape):
    """So uneven that each scaling flushes other values to zero, which is what tells the recipes apart."""
    runs = (2.0 ** (14 * torch.randint(3, ((shape[-2] + 31) // 32, (shape[-1] + 31) // 32)))).float()
    sizes = runs.repeat_interleave(32, 0).repeat_interleave(32, 1)[: shape[-2], : shape[-1]]
    return (torch.randn(shape) * sizes).bfloat16()


def found_matmuls(matmuls, x, weight, grad, *groups):
    converted, before = matmuls.convert(weight), torch.randn(weight.shape)
    matmuls.add_weight_gradient(total := before.clone(), grad, x, *groups)
    return (
        matmuls.project(x, weight, *groups, *converted),
        matmuls.input_gradient(grad, weight, *(each.backwards() for each in groups), *converted),
        total.double() - before.double(),
    )


def assert_within_bf16(found, expected):
    """FP8's own rounding is 0.036 of the norm, and that of a bf16 result 0.0017."""
    for name, one, other in zip(("output", "input gradient", "weight gradient"), found, expected, strict=True):
        assert one.shape == other.shape, name
        assert (one.double() - other).norm() <= 0.003 * other.norm(), name
