"""`plan --search` and `parallel.auto`, against every layout that the config accepts.

The layouts are enumerated here, from the ranges that docs/reference/planner.md promises, and none is pruned. Each is
scored by the planner's estimate, which test_speed.py and test_memory.py test.
"""

import functools
import itertools
import shlex
from dataclasses import replace
from typing import NamedTuple

import pytest

from megatron_pp import ConfigError, ParallelConfig, load_recipe
from megatron_pp.config.overrides.apply import apply_overrides
from megatron_pp.plan.auto import Cluster, estimate_of, plan_job
from megatron_pp.plan.estimate import Estimate
from megatron_pp.plan.search import search
from megatron_pp.plan.weights import inventory_of
from tests.plan.helpers import H100, printed

SMALL_LLAMA = "num_layers=4", "vocab_size=32000", "parallel.tp=1"
OFFLOADS = None, ["optimizer"], ["activations"], ["optimizer", "activations"]


class Job(NamedTuple):
    gpus: int
    memory_gb: float
    overrides: tuple[str, ...]
    zeros: tuple[int, ...] = (1,)
    offloads: tuple = (None,)

    @property
    def recipe(self):
        return apply_overrides(load_recipe("llama3_8b"), [*SMALL_LLAMA, *self.overrides])

    @property
    def hardware(self):
        return H100._replace(memory=self.memory_gb * 1e9)


JOBS = {
    # Everything fits, so the layouts differ in speed alone, and short sequences gain from large micro-batches.
    "ample memory": Job(4, 80, ("global_batch_size=8", "seq_len=4096")),
    "experts": Job(2, 80, ("global_batch_size=16", "seq_len=256", "moe={num_experts: 4, ffn_hidden_size: 2048}")),
    "little memory": Job(2, 16, ("global_batch_size=2", "seq_len=16384"), (1, 2, 3), OFFLOADS),
}


def degrees_of(estimate):
    parallel = estimate.exp.model_cfg.parallel
    return parallel.pp, parallel.tp, parallel.cp, parallel.ep


def accepted_experiments(job):
    recipe, degrees = job.recipe, range(1, job.gpus + 1)
    cfg, seq_len = recipe.model_cfg, recipe.data_cfg.seq_len
    for pp, tp, cp, ep in itertools.product(degrees, degrees, degrees, degrees if cfg.moe else [1]):
        if pp * tp * cp > job.gpus or (cp > 1 and seq_len / cp < 1024):
            continue
        zero_bubble = "zbv" if cfg.num_layers >= 2 * pp else "zero_bubble"
        for schedule, size in itertools.product(["1f1b", zero_bubble] if pp > 1 else ["auto"], [1, 2, 4, 8]):
            parallel = ParallelConfig(pp=pp, tp=tp, cp=cp, ep=ep, schedule=schedule)
            trainer = replace(recipe.trainer_cfg, micro_batch_size=size)
            try:
                exp = replace(recipe, model_cfg=replace(cfg, parallel=parallel), trainer_cfg=trainer).resolved(job.gpus)
            except ConfigError:
                continue
            for recompute, zero, offload in itertools.product(["none", "selective", "full"], job.zeros, job.offloads):
                sharded = replace(exp.model_cfg.parallel, zero=zero)
                yield replace(
                    exp, model_cfg=replace(exp.model_cfg, parallel=sharded, recompute=recompute, offload=offload)
                )


@functools.cache
def every_estimate(job_name):
    job = JOBS[job_name]
    inventory = inventory_of(job.recipe.resolved(1))
    return [Estimate(exp, job.gpus, job.hardware, inventory, is_rough=True) for exp in accepted_experiments(job)]


@functools.cache
def fastest_steps(job_name):
    """Returns the seconds of the fastest layout that fits, for each choice of the degrees of parallelism.

    The layouts are ranked over whole layers. The fastest then gets the stage boundaries that training would give it.
    """
    fastest = {}
    for estimate in sorted(every_estimate(job_name), key=lambda each: each.speed.step):
        if degrees_of(estimate) not in fastest and estimate.fits:
            as_trained = Estimate(estimate.exp, estimate.ranks, estimate.hardware, estimate.inventory)
            fastest[degrees_of(estimate)] = as_trained.speed.step
    return fastest


@pytest.mark.parametrize("name", JOBS)
def test_the_search_finds_the_fastest_layout_for_each_choice_of_degrees(name):
    job, expected = JOBS[name], fastest_steps(name)
    found = search(job.recipe.resolved(1), job.gpus, job.hardware, count=100)
    assert len(expected) >= 4 and sorted(map(degrees_of, found)) == sorted(expected)
    assert [each.speed.step for each in found] == sorted(each.speed.step for each in found)
    for each in found:
        assert each.fits and each.speed.step <= expected[degrees_of(each)] * (1 + 1e-9), degrees_of(each)


@pytest.mark.parametrize("name", JOBS)
def test_a_search_for_the_best_two_prunes_neither(name):
    job = JOBS[name]
    found = search(job.recipe.resolved(1), job.gpus, job.hardware, count=2)
    assert set(map(degrees_of, found)) == set(list(fastest_steps(name))[:2])


@pytest.mark.parametrize("name", JOBS)
def test_auto_chooses_a_layout_that_none_beats(name):
    job = JOBS[name]
    exp = job.recipe
    exp.model_cfg.parallel = ParallelConfig(auto=True, pinned=[])
    exp = exp.resolved(job.gpus)
    chosen = estimate_of(exp, plan_job(exp, exp.batch_schedule(), Cluster(job.gpus, job.hardware), run=None))
    assert chosen.fits and chosen.speed.step <= min(fastest_steps(name).values()) * (1 + 1e-9)


def test_the_overrides_that_a_search_prints_reproduce_its_best_layout(capsys):
    job, best = JOBS["little memory"], min(fastest_steps("little memory").values())
    assert min(each.speed.step for each in every_estimate("little memory")) < best  # so memory decides
    options = f"--gpus={job.gpus}", f"--memory-gb={job.memory_gb}", "--search"
    text = printed(capsys, "llama3_8b", *SMALL_LLAMA, *job.overrides, *options)
    pasted = shlex.split(text.split("overrides to paste:\n1. ")[1].splitlines()[0])
    again = Estimate(apply_overrides(job.recipe, pasted).resolved(job.gpus), job.gpus, job.hardware)
    assert again.fits and again.speed.step <= best
    assert f" {again.speed.idle_share:.1%} " in text.splitlines()[1]
