"""A grouped product and its gradients, against one token and one choice at a time."""

import torch

from megatron_pp.kernels.grouped_linear import ExpertLinear, Matrices, grouped_linear
from megatron_pp.kernels.main_grad import MainGrad, WeightQueue
from megatron_pp.kernels.routes import Routes

SIDES = [(True, False), (False, True), (False, False)]
"""Whether the input is by token, and whether the result is."""


def random_choices(tokens, top_k, experts):
    """Expert 1 gets no row, and a choice of `experts` is another rank's."""
    chosen = torch.randint(experts + 1, (tokens, top_k))
    return chosen.masked_fill(chosen == 1, 0)


def found_and_exact(products, chosen, experts, widths, sides, dtype, device="cpu"):
    """Pairs for the result, the input's gradient and the weight's total."""
    (takes_tokens, gives_tokens), (outputs, inputs) = sides, widths
    is_here = chosen < experts
    x = torch.randn(len(chosen) if takes_tokens else chosen.numel(), inputs).to(dtype)
    weight, total = torch.randn(experts, outputs, inputs).to(dtype), torch.randn(experts, outputs, inputs)
    grad = torch.randn(len(chosen) if gives_tokens else chosen.numel(), outputs).to(dtype)

    leaves = [tensor.double().requires_grad_() for tensor in (x, weight)]
    by_choice = leaves[0].view(len(chosen), -1, inputs).expand(*chosen.shape, inputs)
    exact = torch.einsum(
        "tki,eoi,tke->tko", by_choice, leaves[1], (chosen[..., None] == torch.arange(experts)).double()
    )
    exact = exact.sum(1) if gives_tokens else exact.flatten(0, 1)
    of_input, of_weight = torch.autograd.grad(exact, leaves, grad.double())

    x, weight, added = x.to(device).requires_grad_(), weight.to(device).requires_grad_(), total.to(device, copy=True)
    routes = products.fitted(Routes.of(chosen.to(device), experts).first(int(is_here.sum())), x)
    groups = routes.from_tokens._replace(takes_tokens=takes_tokens, gives_tokens=gives_tokens)
    real = routes.per_row(torch.ones(chosen.shape, dtype=dtype, device=device))[:, None]
    rows = x if takes_tokens else x[routes.choices] * real
    matrices = Matrices(weight, products, main_grad=MainGrad(added, lambda: None, WeightQueue()))
    y = grouped_linear(rows, ExpertLinear(matrices), groups)
    if not gives_tokens:
        y = y.new_zeros(chosen.numel(), outputs).index_add(0, routes.choices, y * real)
    y.backward(grad.to(device, y.dtype))
    found = (tensor.detach().cpu().double() for tensor in (y, x.grad, added))
    return zip(found, (exact.detach(), of_input, total + of_weight), strict=True)
