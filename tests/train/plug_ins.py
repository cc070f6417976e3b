"""Plug-ins as a user would write them, for the tests of the trainer."""

import random
from dataclasses import dataclass

import torch
import torch.distributed as dist

from megatron_pp import Callback, CallbackPlugIn, DataConfig, DataPlugIn, DataSource, Loss, LossPlugIn
from tests.helpers import VOCAB, tiny_experiment


def is_rank(rank):
    return dist.is_initialized() and dist.get_rank() == rank


def counting(number, stride=1):
    """Returns a sample of 3 to 9 tokens."""
    return {"input_ids": [(number + stride * at) % VOCAB for at in range(3 + number % 7)], "number": number}


@dataclass
class Counting(DataPlugIn, tag="test_counting"):
    count: int | None = 20
    """The number of training samples, or None for an endless source."""
    stride: int = 1
    fails_on_rank_1_from: int | None = None

    def build(self, seq_len, seed, tokenizer):
        train = self.sample if self.count is None else [self.sample(number) for number in range(self.count)]
        return DataSource(train, [counting(number) for number in range(100, 105)], VOCAB)

    def sample(self, number):
        if is_rank(1) and number >= (self.fails_on_rank_1_from or float("inf")):
            raise KeyError("no such record")
        return counting(number, self.stride)


@dataclass
class Unseeded(DataPlugIn, tag="test_unseeded"):
    def build(self, seq_len, seed, tokenizer):
        return DataSource([counting(random.SystemRandom().randrange(10**9))], vocab_size=VOCAB)


@dataclass
class CrossEntropy(LossPlugIn, tag="test_cross_entropy"):
    over: str = "logits"
    fails_on_rank_1_in: str | None = None
    has_reference: bool = False

    def build(self, frozen_reference):
        self.fail_in("build")
        self.reference = frozen_reference() if self.has_reference else None
        if self.over == "logits":
            return Loss(loss_fn=self.of_logits, prepare=self.prepare)
        return Loss(logprob_loss_fn=lambda logprobs, batch: -logprobs.sum())

    def prepare(self, batches):
        self.fail_in("prepare, before the reference")
        if self.reference:
            self.reference.evaluate(batches)
        self.fail_in("prepare, after the reference")
        return batches

    def of_logits(self, logits, batch):
        self.fail_in("the loss")
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch["targets"].flatten(), reduction="sum")

    def fail_in(self, place):
        if place == self.fails_on_rank_1_in and is_rank(1):
            raise ZeroDivisionError(place)


class AddMetric(Callback):
    def __init__(self, name):
        self.name = name

    def on_log(self, run, metrics):
        metrics[self.name] = len(metrics)


@dataclass
class Metric(CallbackPlugIn, tag="test_metric"):
    name: str = "mine"

    def build(self):
        return AddMetric(self.name)


def plugged_experiment(output_dir, *overrides, source=None, loss=None):
    quick = "model_cfg.num_layers=1", "trainer_cfg.global_batch_size=4", "trainer_cfg.train_iters=3"
    exp = tiny_experiment("unused", output_dir, *quick, *overrides)
    exp.data_cfg, exp.trainer_cfg.loss = DataConfig(source=source or Counting(), seq_len=12), loss
    return exp
