"""Callbacks that make one rank compute wrongly, and a way to train under them."""

import logging
import os
import random
from dataclasses import replace

import pytest
import torch

from megatron_pp import Callback, lm_trainer
from megatron_pp.errors import FaultyRankError
from megatron_pp.kernels import split_products
from megatron_pp.kernels.products import Products
from megatron_pp.model.block import Block
from megatron_pp.model.layers import Linear, Projection

PRODUCTS = "project", "input_gradient", "add_weight_gradient"
_AS_INTEGERS = {torch.float32: (torch.int32, 23), torch.bfloat16: (torch.int16, 7)}


def flip(tensor, place, exponent_bit):
    """In place. A negative bit is one of the mantissa's."""
    kind, mantissa_bits = _AS_INTEGERS[tensor.dtype]
    index = torch.unravel_index(torch.tensor(place % tensor.numel()), tensor.shape)
    tensor.data.view(kind)[index] ^= 1 << (mantissa_bits + exponent_bit)
    return tensor


def modules_of(run, kind):
    return [module for stage in run.model.stages.values() for module in stage.modules() if isinstance(module, kind)]


class Flipping(Callback):
    """After step `since`, one random element of a result is wrong, in `share` of the calls.

    `what` is one of PRODUCTS, in the rank's first linear, or `gradient`, for that of its first mixer's output.
    """

    def __init__(self, rank, what, exponent_bit=0, share=1.0, since=2, seed=0):
        self.rank, self.what, self.exponent_bit, self.share, self.since = rank, what, exponent_bit, share, since
        self.dice = random.Random(seed)

    def __enter__(self):
        self.patches = pytest.MonkeyPatch()
        return self

    def __exit__(self, *_):
        self.patches.undo()

    def spoil(self, tensor):
        if self.dice.random() < self.share:
            flip(tensor, self.dice.getrandbits(32), self.exponent_bit)
        return tensor

    def on_step(self, run):
        if (run.step, run.rank) != (self.since + 1, self.rank):
            return
        if self.what == "gradient":
            mixer = next(block.attention for block in modules_of(run, Block) if block.has_mixer)
            mixer.register_forward_hook(self.hook_the_gradient)
            return
        if run.model.mesh.tp > 1 and self.what != "add_weight_gradient":
            return self.spoil_split_products()
        linear = modules_of(run, Projection)[0]
        right = getattr(linear.products, self.what)

        def wrong(first, *rest):
            result = right(first, *rest)
            self.spoil(first if result is None else result)  # a weight gradient is added to `first`
            return result

        linear.products = replace(linear.products, **{self.what: wrong})

    def spoil_split_products(self):
        """Tensor ranks multiply inside their transfers, and one with other `products` would fall out of step."""
        right = split_products._multiply

        def wrong(x, weight, converted, rows, kernel, is_forward, out=None):
            result = right(x, weight, converted, rows, kernel, is_forward, out)
            return self.spoil(result) if is_forward == (self.what == "project") else result

        self.patches.setattr(split_products, "_multiply", wrong)

    def hook_the_gradient(self, _module, _inputs, output):
        if output.requires_grad:
            output.register_hook(lambda grad: self.spoil(grad.clone()))


class SumsInAnyOrder(Callback):
    """A sound card with atomics: each product is added up from four random parts, each rounded to its dtype."""

    def on_start(self, run):
        dice = torch.Generator().manual_seed(run.rank)

        def product(left, right):
            parts = torch.randperm(len(right), generator=dice).chunk(4)
            return sum(left[:, part] @ right[part] for part in parts)

        def add_weight_gradient(total, grad, x):
            total += product(grad.T.float(), x.float())

        products = Products(lambda x, weight: product(x, weight.T), product, add_weight_gradient)
        for linear in modules_of(run, Linear):
            linear.products = products


class FlipsAWeight(Callback):
    """Once, after that step, in the lowest bit of an fp32 weight."""

    def __init__(self, rank, step, name="", place=0):
        self.rank, self.step, self.name, self.place = rank, step, name, place

    def on_step(self, run):
        named = list(run.model.named_parameters())
        if (run.step, run.rank) == (self.step, self.rank):
            weight = next(weight for name, weight in named if self.name in name)
            flip(weight, self.place, -_AS_INTEGERS[weight.dtype][1])


class Overflows(Callback):
    """A layer's output is infinite, in the first `times` forwards of each of those steps."""

    def __init__(self, rank, steps, times=1):
        self.rank, self.steps, self.times, self.left = rank, steps, times, 0

    def on_start(self, run):
        if run.rank == self.rank:
            modules_of(run, Block)[0].register_forward_hook(self.spoil)

    def on_step(self, run):
        self.left = self.times * (run.step + 1 in self.steps)

    def spoil(self, _module, _inputs, output):
        self.left -= 1
        return output * float("inf") if self.left >= 0 else output


def fault_found(exp, *callbacks):
    """For ranks, each of which is a node. The message and the nodes of the fault, or None if the run ends."""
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
