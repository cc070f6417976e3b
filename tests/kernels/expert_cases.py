"""The experts' matmuls and their gradients, against every token times every expert in fp64."""

import torch

from megatron_pp.kernels.linear.gradient_accumulation import MainGrad, WeightQueue
from megatron_pp.kernels.moe.fused_experts import FusedMLP, fused_experts
from megatron_pp.kernels.moe.grouped_linear import ExpertLinear, GroupedAdapters, Matrices, grouped_linear
from megatron_pp.kernels.moe.routes import Routes

SIDES = [(True, False), (False, True), (False, False)]
"""Whether the input is by token, and whether the result is."""


def random_choices(tokens, top_k, experts):
    """Expert 1 gets no row, and a choice of `experts` is another rank's."""
    chosen = torch.randint(experts + 1, (tokens, top_k))
    return chosen.masked_fill(chosen == 1, 0)


def found_and_exact(matmuls, chosen, experts, widths, sides, dtype, device="cpu"):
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
    grad_input, grad_weight = torch.autograd.grad(exact, leaves, grad.double())

    x, weight, added = x.to(device).requires_grad_(), weight.to(device).requires_grad_(), total.to(device, copy=True)
    routes = matmuls.fitted(Routes.of(chosen.to(device), experts).first(int(is_here.sum())), x)
    groups = routes.from_tokens._replace(takes_tokens=takes_tokens, gives_tokens=gives_tokens)
    real = routes.per_row(torch.ones(chosen.shape, dtype=dtype, device=device))[:, None]
    rows = x if takes_tokens else x[routes.choices] * real
    matrices = Matrices(weight, matmuls, main_grad=MainGrad(added, lambda: None, WeightQueue()))
    y = grouped_linear(rows, ExpertLinear(matrices), groups)
    if not gives_tokens:
        y = y.new_zeros(chosen.numel(), outputs).index_add(0, routes.choices, y * real)
    y.backward(grad.to(device, y.dtype))
    found = (tensor.detach().cpu().double() for tensor in (y, x.grad, added))
    return zip(found, (exact.detach(), grad_input, total + grad_weight), strict=True)


def fused_and_exact(kernel, matmuls, dtype, hidden, ffn, rank=0, limit=None, recomputes=False, device="cpu"):
    """Pairs by name, for the output of three experts as one operation and for every gradient.

    With a `rank` the base is frozen, and each projection has an adapter. With a `limit` the experts are gpt-oss's.
    """
    experts, chosen, scale = 3, random_choices(70, 2, 3), 0.5
    spans = ((0, 2 * ffn),) if limit else ((0, ffn), (ffn, 2 * ffn))
    sizes = {"x": (len(chosen), hidden), "gates": chosen.shape, "gate_up": (experts, 2 * ffn, hidden)}
    sizes |= {"down": (experts, hidden, ffn)} | ({"bias": (experts, 2 * ffn)} if limit else {})
    columns = {"gate_up": spans, "down": ((0, hidden),)}
    for name in columns if rank else ():
        for index, (start, stop) in enumerate(columns[name]):
            sizes[f"{name} A{index}"] = experts, rank, sizes[name][2]
            sizes[f"{name} B{index}"] = experts, stop - start, rank
    values = {
        name: (torch.randn(size) / (size[2] ** 0.5 if len(size) == 3 else 1)).to(dtype) for name, size in sizes.items()
    }
    trained = [name for name in values if not (rank and name in ("gate_up", "down", "bias"))]
    grad = torch.randn(len(chosen), hidden).to(dtype)

    def plain(leaves):
        def merged(name):
            pairs = [(leaves[f"{name} B{n}"], leaves[f"{name} A{n}"]) for n in range(len(columns[name]) if rank else 0)]
            return leaves[name] + (scale * torch.cat([b @ a for b, a in pairs], dim=1) if pairs else 0)

        pre = torch.einsum("th,eoh->teo", leaves["x"], merged("gate_up")) + leaves.get("bias", 0)
        if limit:
            gate, up = pre[..., 0::2].clamp(max=limit), pre[..., 1::2].clamp(-limit, limit)
            activated = gate * torch.sigmoid(1.702 * gate) * (up + 1)
        else:
            activated = torch.nn.functional.silu(pre[..., :ffn]) * pre[..., ffn:]
        shares = (leaves["gates"][..., None] * (chosen[..., None] == torch.arange(experts))).sum(1)
        return torch.einsum("tef,ehf,te->th", activated, merged("down"), shares)

    def fused(leaves):
        def linear(name):
            a, b = (
                tuple(Matrices(leaves[key], matmuls) for key in leaves if key.startswith(f"{name} {side}"))
                for side in "AB"
            )
            adapters = GroupedAdapters(a, b, columns[name], scale) if rank else None
            return ExpertLinear(Matrices(leaves[name], matmuls), adapters)

        routes = Routes.of(chosen.to(device), experts).first(int((chosen < experts).sum()))
        mlp = FusedMLP(kernel, linear("gate_up"), linear("down"), limit, recomputes)
        return fused_experts(leaves["x"], matmuls.fitted(routes, leaves["x"]), leaves["gates"], leaves.get("bias"), mlp)

    def results(run, *target):
        leaves = {name: value.to(*target, copy=True).requires_grad_(name in trained) for name, value in values.items()}
        y = run(leaves)
        found = y.detach(), *torch.autograd.grad(y, [leaves[name] for name in trained], grad.to(y))
        return [tensor.cpu().double() for tensor in found]

    pairs = zip(results(fused, device), results(plain, torch.float64), strict=True)
    return dict(zip(["output", *trained], pairs, strict=True))


FUSED_FORMS = {
    "plain": {},
    "recomputed": {"recomputes": True},
    "clamped": {"limit": 1.5},
    "lora": {"rank": 8},
    "clamped-lora": {"limit": 1.5, "rank": 3, "recomputes": True},
}
