"""Measures the share of a training step that each of our C++ kernels saves, on one thread of a CPU.

One compiled bf16 model takes optimizer steps in rounds. A round has a step with the default kernels, and one for
each alternative, in which a single C++ kernel is replaced by PyTorch's. The gain is the CPU time that the replacement
adds, over the time of the default step. A C++ kernel must gain 5% to be worth its upkeep.

Whole steps vary by a percent or two, so the operation is also timed inside the step. That cannot be done
where the compiler fuses part of the alternative with its neighbours, as for the delta rule.

The models have random weights and published widths:

    smollm2   All of SmolLM2-135M, on 2,048 tokens.
    qwen3     One layer of Qwen3-30B-A3B, on 1,024 tokens. It has 32 of the 128 experts, so that an expert gets as many
              rows as from the recipe's 4,096 tokens.
    qwen3_5   One delta-rule layer of Qwen3.5-35B-A3B with 32 of its 256 experts, on 1,024 tokens. Three quarters of
              that model's layers are of this kind, so the whole model gains about three quarters as much.

A single layer gets its share of the vocabulary, so that the head takes the same part of a step as in the whole model.
"""

import argparse
import functools
import os
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from harness.common import hardware, median_and_range
from harness.short import parse_with_short_form
from harness.trainers import OPTIM, SEED
from torch import Tensor

from megatron_pp import MegatronPPModelConfig, PackedModel, ParallelConfig, load_recipe
from megatron_pp.autotune.table import TABLE
from megatron_pp.device.accelerator import HOST
from megatron_pp.distributed.process_group import tune_process
from megatron_pp.kernels.attention.registry import FORMS
from megatron_pp.kernels.selection import Winners
from megatron_pp.model.kernel_assignment import use_kernels

NATIVE, STEP = "native", "step"
EXPERTS_OF_A_LAYER = 32

Seconds = dict[str, float]
"""The CPU time of one step under `STEP`, and that of each timed operation under its name."""


class Workload(NamedTuple):
    model: Callable[[], MegatronPPModelConfig]
    tokens: int
    alternatives: list[tuple[str, str]]
    """Each is an operation, and the kernel that replaces ours there."""


def smollm2() -> MegatronPPModelConfig:
    return MegatronPPModelConfig(
        num_layers=30,
        hidden_size=576,
        ffn_hidden_size=1536,
        num_attention_heads=9,
        num_query_groups=3,
        vocab_size=49_152,
        tie_embeddings=True,
    )


def one_layer_of(recipe: str, **settings: Any) -> MegatronPPModelConfig:
    cfg = load_recipe(recipe).model_cfg
    cfg.moe.num_experts = EXPERTS_OF_A_LAYER
    vocab_size = cfg.vocab_size // cfg.num_layers
    return replace(cfg, num_layers=1, vocab_size=vocab_size, parallel=ParallelConfig(), **settings)


WORKLOADS = {
    "smollm2": Workload(smollm2, 2048, [("attention", "tiled")]),
    "qwen3": Workload(
        functools.partial(one_layer_of, "qwen3_30b_a3b"), 1024, [("grouped", "grouped_mm"), ("grouped", "loop")]
    ),
    "qwen3_5": Workload(
        functools.partial(one_layer_of, "qwen3_5_35b_a3b", layer_types=["linear_attention"]),
        1024,
        [("delta_rule", "chunked")],
    ),
}


class TimedModel:
    """A model whose kernels are swapped between steps. A model for each alternative would not fit in memory."""

    def __init__(self, cfg: MegatronPPModelConfig) -> None:
        self.model = PackedModel(cfg, OPTIM, seed=SEED)
        self._seconds: Seconds = defaultdict(float)
        for name, form in list(FORMS.items()):
            forward, backward = (self._timed("attention", each) for each in (form.forward, form.backward))
            FORMS[name] = form._replace(forward=forward, backward=backward)

    def step(self, ids: Tensor, replacements: dict[str, str]) -> Seconds:
        """Times a step with these kernels in place of the defaults. A step that compiled is taken again."""
        self._use(self.model.kernels | replacements)
        while True:
            graphs = self.model.compiled_graphs
            self._seconds.clear()
            started = time.process_time()
            self.model.forward_backward([ids])
            self.model.optimizer_step()
            if self.model.compiled_graphs == graphs:
                return {STEP: time.process_time() - started, **self._seconds}

    def _use(self, names: dict[str, str]) -> None:
        winners = {
            operation: Winners(each._replace(kernel=self._kernel(operation, names[operation])) for each in chosen)
            for operation, chosen in self.model._model.kernels.items()
        }
        for decoder in self.model._model.decoders.values():
            use_kernels(decoder, winners, tp=1, cp=1)

    def _kernel(self, operation: str, name: str) -> Any:
        """Returns a kernel of the table, with timers if it runs outside the compiled graphs."""
        kernel, timed = TABLE[operation].kernels[name].make(None), functools.partial(self._timed, operation)
        if operation == "grouped":
            return replace(kernel, project=timed(kernel.project), input_gradient=timed(kernel.input_gradient))
        return kernel

    def _timed(self, operation: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any, **kwargs: Any) -> Any:
            started = time.process_time()
            result = function(*args, **kwargs)
            self._seconds[operation] += time.process_time() - started
            return result

        return timed


def gain_of_the_operation(operation: str, default: Seconds, other: Seconds) -> float:
    """Returns the gain from the operation's own time. The rest of the step shows how the machine's speed changed."""
    speed = (default[STEP] - default[operation]) / (other[STEP] - other[operation])
    return (other[operation] * speed - default[operation]) / default[STEP]


def print_gains(defaults: list[Seconds], others: dict[tuple[str, str], list[Seconds]]) -> None:
    print(f"a default step takes {median_and_range([each[STEP] for each in defaults], 2)} s")
    print(f"{'gain in % of a step, median (range)':48}{'whole steps':>24}{'inside the step':>24}")
    for (operation, kernel), steps in others.items():
        rounds = list(zip(defaults, steps, strict=True))
        whole = median_and_range([100 * (other[STEP] / default[STEP] - 1) for default, other in rounds], 1)
        inside = ""
        if operation in defaults[0]:
            inside = median_and_range([100 * gain_of_the_operation(operation, *each) for each in rounds], 1)
        print(f"{f'{operation}: native over {kernel}':48}{whole:>24}{inside:>24}", flush=True)


def measure(workload: Workload, args: argparse.Namespace) -> None:
    timed = TimedModel(workload.model())
    kernels = timed.model.kernels
    print(f"default kernels: {kernels}", flush=True)
    others = {(operation, kernel): [] for operation, kernel in workload.alternatives if kernels[operation] == NATIVE}
    if not others:
        raise SystemExit("this workload takes no C++ kernel on this machine, so there is nothing to compare")
    defaults, generator = [], torch.Generator().manual_seed(SEED)
    sides = [({operation: kernel}, steps) for (operation, kernel), steps in others.items()]
    sides.insert(1, ({}, defaults))  # next to as many alternatives as it can be
    for number in range(args.rounds):
        ids = torch.randint(timed.model.model_cfg.vocab_size, (1, workload.tokens), generator=generator)
        for replacements, steps in sides[:: -1 if number % 2 else 1]:  # so that a drift favours no side
            steps.append(timed.step(ids, replacements))
            times = ", ".join(f"{name} {seconds:.3f}" for name, seconds in steps[-1].items())
            print(f"  {replacements or 'default'}: {times}", flush=True)
    print_gains(defaults, others)


def main() -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--rounds", type=int, default=3)
    args = parse_with_short_form(parser, rounds=1)
    tune_process(HOST, 1)
    print(f"{hardware()}\n{vars(args)}", flush=True)
    measure(WORKLOADS[args.workload], args)


if __name__ == "__main__":
    main()
