"""In FP8, activations, gradients and sharded weights are cast before they are gathered."""

import contextlib
import itertools
from collections import Counter
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

from megatron_pp import CompileConfig, LoRAConfig, PackedModel, ParallelConfig
from megatron_pp.distributed import collectives
from megatron_pp.kernels import tensor_parallel as kernels
from megatron_pp.model.modules.layers import Linear
from megatron_pp.model.modules.plain_modules import PlainLinear
from megatron_pp.parallel.model_parallel import tensor_parallel
from megatron_pp.parallel.zero import bucketing, fsdp
from tests.helpers import OPTIM, gradients_of, random_batch
from tests.kernels.plain_fp8 import RECIPES
from tests.kernels.test_fp8 import in_fp8, model_of_blocks
from tests.long import long_except


@contextlib.contextmanager
def counting_bytes(*places):
    """Counts, by dtype, what this rank hands to each (module, function that starts a transfer, index of argument)."""
    sent = Counter()

    def counted(function, index):
        def start(*args):
            sent[args[index].dtype] += args[index].nbytes
            return function(*args)

        return start

    with pytest.MonkeyPatch.context() as patch:
        for module, name, index in places:
            patch.setattr(module, name, counted(getattr(module, name), index))
        yield sent


def tensor_parallel_pass(cfg, length, casts_first):
    """Without `casts_first`, each linear gathers bf16 and then multiplies as it would in one process."""
    with pytest.MonkeyPatch.context() as patch:
        if not casts_first:
            patch.setattr(tensor_parallel, "kernel_number", lambda _: None)
            gather = lambda linear, own: collectives.start_all_gather_stacked(own, linear.peers.group)  # noqa: E731
            patch.setattr(tensor_parallel.ColumnLinear, "start_gather", gather)
        model = PackedModel(cfg, OPTIM)
        starts = [(kernels, "start_ring_shift", 0), (kernels, "start_all_gather_stacked", 0)]
        with counting_bytes(*starts, (tensor_parallel, "start_all_gather_stacked", 0)) as sent:
            loss = model.forward_backward([random_batch(0, 2, length)]).loss
    return loss, gradients_of(model), sent


SPLIT = {"hidden_size": 256, "ffn_hidden_size": 256, "parallel": ParallelConfig(tp=2)}


@pytest.mark.parametrize("length", [6, 160])
@pytest.mark.parametrize("recipe", RECIPES)
def test_tensor_parallel_ranks_gather_fp8_and_get_what_casting_after_the_gather_gives(ranks, recipe, length):
    cfg = in_fp8(model_of_blocks("dense", **SPLIT), recipe)
    both = (ranks.run(2, tensor_parallel_pass, cfg, length, casts_first) for casts_first in (True, False))
    for (loss, gradients, sent), (expected_loss, expected, _) in zip(*both, strict=True):
        assert loss == expected_loss
        for name, gradient in gradients.items():
            if name.startswith("layers") and gradient.ndim == 2:  # a few tiny values are rounded twice
                assert (gradient - expected[name]).norm() < 3e-4 * expected[name].norm(), name
            else:  # these follow from the input gradients alone
                assert torch.equal(gradient, expected[name]), name
        # Two linears gather in the forward, two in the input gradient and two in the weight gradient. Four sum in bf16.
        own = length * 256
        assert sent.pop(torch.bfloat16) == 4 * 2 * own
        if length == 160:  # padding counts for much beside a few tokens
            assert 6 * own < sent.total() < 6 * own * 1.06


@pytest.mark.parametrize(
    ("recipe", "backend", "lora"),
    long_except(itertools.product(RECIPES, ["aot_eager", "inductor"], [False, True])),
)
def test_those_gathers_compile_without_a_graph_break(ranks, recipe, backend, lora):
    cfg = in_fp8(model_of_blocks("dense", **SPLIT, lora=LoRAConfig(rank=4) if lora else None), recipe)
    compiled = replace(cfg, recompute="full", compile=CompileConfig(backend=backend, fullgraph=True))
    (loss, found, sent), (expected_loss, expected, _) = (
        ranks.run(2, tensor_parallel_pass, each, 6, True)[0] for each in (compiled, cfg)
    )
    assert loss == pytest.approx(expected_loss, rel=0.01) and sent[torch.uint8]
    assert all((found[name] - gradient).norm() <= 0.2 * gradient.norm() for name, gradient in expected.items())


def sharded_steps(cfg, casts_first):
    with pytest.MonkeyPatch.context() as patch:
        if not casts_first:
            real = fsdp.ShardedBucket
            patch.setattr(bucketing, "ShardedBucket", lambda *args, gathers_in_fp8: real(*args))
        model, results = PackedModel(cfg, OPTIM), []
    for step in range(2):
        with counting_bytes((fsdp, "start_all_gather", 1)) as sent:
            results.append(model.forward_backward([random_batch(step + 2 * dist.get_rank())]).loss)
        results.append(model.optimizer_step().grad_norm)
    return results, {name: weight.detach() for name, weight in model.named_parameters()}, sent


@pytest.mark.parametrize(
    ("recipe", "kind", "world_size"),
    long_except(
        itertools.product(RECIPES, ["dense", "moe", "lora"], [2, 3]),
        *[("row", "dense", 3), ("block", "moe", 3), ("mxfp8", "lora", 2)],
    ),
)
def test_sharded_weights_are_gathered_in_fp8_with_the_same_results(ranks, recipe, kind, world_size):
    """With three ranks, shards end inside a weight's rows and blocks."""
    changes = {"lora": LoRAConfig(rank=4), "recompute": "full"} if kind == "lora" else {}
    cfg = model_of_blocks("moe" if kind == "moe" else "dense", num_layers=2, **changes)
    cfg = in_fp8(replace(cfg, parallel=ParallelConfig(zero=3)), recipe)
    found, expected = (ranks.run(world_size, sharded_steps, cfg, casts_first)[0] for casts_first in (True, False))
    assert found[0] == expected[0] and all(torch.equal(found[1][name], each) for name, each in expected[1].items())
    replaced = expected[2][torch.bfloat16] - found[2][torch.bfloat16]
    assert replaced > 0.8 * expected[2].total() and found[2][torch.uint8] == pytest.approx(
        replaced * 17 / 32, rel=0.001
    )


def test_a_weight_that_its_owner_may_read_is_not_gathered_in_fp8():
    matmuls = PackedModel(in_fp8(model_of_blocks("dense"), "row")).stages[0].module.layers["0"].mlp.down.matmuls
    ours, plain, shared = Linear(16, 16, bias=True), PlainLinear(torch.nn.Linear(16, 16)), Linear(16, 16)
    ours.matmuls = plain.matmuls = shared.matmuls = matmuls
    owner = torch.nn.ModuleList([ours, plain, shared, Linear(16, 16)])
    owner.weight = shared.weight
    assert [id(each) for each in bucketing._only_multiplied_in_fp8([owner])] == [id(ours.weight)]
