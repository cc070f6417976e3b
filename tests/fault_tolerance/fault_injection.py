"""Callbacks that inject hardware faults into one rank, and ways to train under them."""

import dataclasses
import logging
import os
import random

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from megatron_pp import Callback, lm_trainer
from megatron_pp.errors import FaultyRankError
from megatron_pp.kernels.attention import registry
from megatron_pp.kernels.delta_rule import gated_delta_rule
from megatron_pp.kernels.linear.matmul import Matmuls
from megatron_pp.kernels.selection import Winners
from megatron_pp.model.block import Block
from megatron_pp.model.kernel_assignment import use_kernels

_AS_INTEGERS = {torch.float32: (torch.int32, 23), torch.bfloat16: (torch.int16, 7)}
TILE_ELEMENTS = 128

# For each place where a fault can be injected: the operation, and the function of its kernel, if it has several.
TARGETS = {
    "linear forward": ("linear", "project"),
    "linear input gradient": ("linear", "input_gradient"),
    "weight gradient": ("weight_gradient", None),
    "FP8 linear forward": ("fp8_linear", "project"),
    "attention forward": ("attention", "forward"),
    "attention backward": ("attention", "backward"),
    "delta rule forward": ("delta_rule", "forward"),
    "delta rule backward": ("delta_rule", "backward"),
    "experts forward": ("grouped", "project"),
    "experts weight gradient": ("grouped_weight_gradient", None),
    "fused experts forward": ("fused_experts", "activate"),
    "FP8 experts forward": ("fp8_grouped", "project"),
    "norm": ("norm", None),
    "loss": ("loss", "unsplit"),
    "update": ("update", "step"),
}
_EXPERTS = "model_cfg.moe={num_experts: 4, ffn_hidden_size: 32}"
_FP8 = "params_dtype=bfloat16", "fp8=true", "fp8_recipe=row"
# The overrides that give a model each operation that a dense one lacks.
OVERRIDES_FOR = {
    "fp8_linear": _FP8,
    "delta_rule": (
        "model_cfg.family=qwen3_5",
        "model_cfg.layer_types=[linear_attention,full_attention]",
        "model_cfg.linear_attention={num_key_heads: 2, num_value_heads: 4, key_head_dim: 16, value_head_dim: 16}",
    ),
    "grouped": (_EXPERTS,),
    "grouped_weight_gradient": (_EXPERTS,),
    "fused_experts": (_EXPERTS, "kernels.fused_experts=plain"),
    "fp8_grouped": (_EXPERTS, *_FP8),
}


def flip(tensor, place, exponent_bit):
    """Flips one bit in place. A negative `exponent_bit` is one of the mantissa's."""
    kind, mantissa_bits = _AS_INTEGERS[tensor.dtype]
    index = torch.unravel_index(torch.tensor(place % tensor.numel()), tensor.shape)
    tensor.data.view(kind)[index] ^= 1 << (mantissa_bits + exponent_bit)


def negate_tile(tensor, place):
    """Negates a run of neighbouring elements in place."""
    count = min(TILE_ELEMENTS, tensor.numel())
    start = place % (tensor.numel() - count + 1)
    tensor.data[torch.unravel_index(torch.arange(start, start + count), tensor.shape)] *= -1


def modules_of(run, kind):
    return [module for stage in run.model.stages.values() for module in stage.modules() if isinstance(module, kind)]


def replace_kernels(model, operation, change):
    """Puts `change(kernel)` in the place of each kernel that the model chose for an operation."""
    rank_model = model._model
    winners = Winners(each._replace(kernel=change(each.kernel)) for each in rank_model.kernels[operation])
    rank_model.kernels = {**rank_model.kernels, operation: winners}
    for decoder in rank_model.decoders.values():
        use_kernels(decoder, rank_model.kernels, model.mesh.tp, model.mesh.cp)
    model._optimizer._kernel = rank_model.kernels["update"].first


class FaultyKernel(Callback):
    """After step `since`, a kernel on `rank` (or on all, for None) is wrong in `share` of its calls.

    It flips one of `exponent_bits` in one random element of the result. Without any, it negates a tile.
    """

    def __init__(self, rank, target, exponent_bits=(), share=1.0, since=2, seed=0):
        self.rank, self.target, self.exponent_bits, self.share, self.since = rank, target, exponent_bits, share, since
        self.random, self.is_active = random.Random(seed), False

    def __enter__(self):
        self.patches = pytest.MonkeyPatch()
        return self

    def __exit__(self, *_):
        self.patches.undo()

    def on_start(self, run):
        """All ranks get the wrapper, since tensor-parallel ranks with different kernels would fall out of step."""
        self.install(run.model)

    def on_step(self, run):
        self.is_active = run.step > self.since and self.rank in (None, run.rank)

    def install(self, model):
        operation, function = TARGETS[self.target]
        name = getattr(model._model.kernels[operation].first, function or "", None)
        if operation == "attention":  # these two operations look their kernels up by name
            self.patches.setitem(registry.FORMS, name, self.with_fault(registry.FORMS[name]))
        elif operation == "delta_rule":
            forward, backward = gated_delta_rule._FORWARD_AND_BACKWARD[name]
            both = (self.wrap(forward), backward) if function == "forward" else (forward, self.wrap(backward))
            self.patches.setitem(gated_delta_rule._FORWARD_AND_BACKWARD, name, both)
        else:
            replace_kernels(model, operation, self.with_fault)

    def with_fault(self, kernel):
        _, function = TARGETS[self.target]
        if function is None:
            return self.wrap(kernel)
        change = {function: self.wrap(getattr(kernel, function))}
        return dataclasses.replace(kernel, **change) if dataclasses.is_dataclass(kernel) else kernel._replace(**change)

    def wrap(self, function):
        def faulty(first, *rest, **named):
            result = function(first, *rest, **named)
            written = first if result is None or self.target == "loss" else result  # some kernels work in place
            if self.is_active and self.random.random() < self.share:
                self.corrupt(written if isinstance(written, torch.Tensor) else written[0])
            return result

        return faulty

    def corrupt(self, tensor):
        place = self.random.getrandbits(32)
        if self.exponent_bits:
            flip(tensor, place, self.random.choice(self.exponent_bits))
        else:
            negate_tile(tensor, place)


class FaultyMatmulUnit(TorchDispatchMode):
    """Multiplies the first element of every matmul by `factor`, in kernels and their fp32 references alike."""

    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def __torch_dispatch__(self, function, _types, args=(), kwargs=None):
        if function is torch.ops.aten.mm.default:
            return self.multiply(*args)
        if function is torch.ops.aten.addmm_.default:
            return args[0].add_(self.multiply(*args[1:]))
        return function(*args, **kwargs or {})

    def multiply(self, left, right):
        result = left @ right
        result[0, 0] *= self.factor
        return result


class SumsInAnyOrder(Callback):
    """Acts as a healthy GPU with atomics: each matmul is the sum of four random parts, each rounded to its dtype."""

    def on_start(self, run):
        generator = torch.Generator().manual_seed(run.rank)

        def matmul(left, right):
            parts = torch.randperm(len(right), generator=generator).chunk(4)
            return sum(left[:, part].to(right.dtype) @ right[part] for part in parts)

        def project(x, weight, out=None):
            return matmul(x, weight.T) if out is None else out.copy_(matmul(x, weight.T))

        def add_weight_gradient(total, grad, x):
            total += matmul(grad.T.float(), x.float())

        matmuls = Matmuls(project, matmul, add_weight_gradient)
        replace_kernels(run.model, "linear", lambda _: matmuls)
        replace_kernels(run.model, "weight_gradient", lambda _: add_weight_gradient)


class FlipsAWeight(Callback):
    """Flips the lowest bit of one weight, once, after that step."""

    def __init__(self, rank, step, name="", place=0):
        self.rank, self.step, self.name, self.place = rank, step, name, place

    def on_step(self, run):
        named = list(run.model.named_parameters())
        if (run.step, run.rank) == (self.step, self.rank):
            weight = next(weight for name, weight in named if self.name in name)
            flip(weight, self.place, -_AS_INTEGERS[weight.dtype][1])


class Overflows(Callback):
    """Makes a layer's output infinite in the first `times` forwards of each of those steps."""

    def __init__(self, rank, steps, times=1):
        self.rank, self.steps, self.times, self.left = rank, steps, times, 0

    def on_start(self, run):
        if run.rank == self.rank:
            modules_of(run, Block)[0].register_forward_hook(self.overflow)

    def on_step(self, run):
        self.left = self.times * (run.step + 1 in self.steps)

    def overflow(self, _module, _inputs, output):
        self.left -= 1
        return output * float("inf") if self.left >= 0 else output


def fault_found(exp, *callbacks):
    """Trains with each rank as a node. Returns the fault's message and nodes, or None if the run finishes."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SLURMD_NODENAME", f"node{os.environ.get('LOCAL_RANK', 0)}")
        try:
            lm_trainer.train(exp, callbacks=callbacks)
        except FaultyRankError as error:
            return str(error), error.nodes
    return None


def warnings_and_fault(exp, *callbacks):
    lines, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("megatron_pp").addHandler(handler)
    try:
        return lines, fault_found(exp, *callbacks)
    finally:
        logging.getLogger("megatron_pp").removeHandler(handler)
