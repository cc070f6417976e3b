"""Attention on context-parallel ranks that do not divide the heads, and so share them."""

from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.distributed as dist

from megatron_pp import CompileConfig, ParallelConfig
from megatron_pp.device.accelerator import HOST
from megatron_pp.distributed.collectives import Peers
from megatron_pp.kernels.attention.packed_attention import fused_attention
from megatron_pp.kernels.attention.registry import FORMS
from megatron_pp.kernels.native.library import why_unavailable
from megatron_pp.model.mixers.attention_core import AttentionCore, Heads
from megatron_pp.model.modules.described import CostSetting
from megatron_pp.model.modules.pack import PADDING, Pack
from megatron_pp.parallel.model_parallel.context_parallel import SplitAttentionCore
from tests.gpu.compare import FP32_ERROR, assert_near, with_gradients
from tests.helpers import assert_same_curve, read_metrics, run, tiny_experiment, tiny_model
from tests.kernels.attention_cases import attention_case, packed, visible_pairs
from tests.parallel.test_nccl_order import assert_runs_under_nccl_rules
from tests.parallel.test_tensor_and_context import compiled_steps

MIXED = packed([1, 1, 2, 29, 3, 1, 23], [60])  # shards of 15 or 20, which 2, 3 and 4 stripes do not all divide
CASES = [
    (MIXED, Heads(4, 2, 12, 8), 7, True),
    (MIXED, Heads(6, 3, 8, 12), None, True),
    (MIXED, Heads(2, 1, 8, 8), 2, False),
    (MIXED, Heads(1, 1, 12, 8), 11, True),
    (packed([12]), Heads(1, 1, 8, 8), None, False),
]


def own_shard(tensor):
    return tensor.chunk(dist.get_world_size(), dim=1)[dist.get_rank()]


def split_core(heads, window, kernel):
    core = SplitAttentionCore(
        AttentionCore(heads, window), Peers(dist.get_world_size(), dist.get_rank(), dist.group.WORLD)
    )
    core.kernel = partial(fused_attention, kernel)
    return core


def attend_to_own_shard(core, ids, inputs, grad):
    pack = Pack.of(ids, HOST)
    own = [*map(own_shard, inputs[:3]), *inputs[3:]]
    return with_gradients(lambda q, k, v, *sinks: core(q, k, v, pack, *sinks), own, own_shard(grad), HOST)


def compare_with_a_plain_softmax(kernels):
    shortest = packed([dist.get_world_size()]), Heads(1, 1, 8, 8), None, True  # a token a rank
    for ids, heads, window, has_sinks in [*CASES, shortest]:
        inputs, grad, expected = attention_case(ids, heads, window, has_sinks)
        for kernel in kernels:
            found = attend_to_own_shard(split_core(heads, window, kernel), ids, inputs, grad)
            for own, exact in zip(found[:4], expected[:4], strict=True):
                torch.testing.assert_close(own, own_shard(exact).float(), atol=2e-5, rtol=1e-4)
            if has_sinks:
                dist.all_reduce(found[4])
                assert_near(found[4], expected[4], FP32_ERROR)


@pytest.mark.parametrize("cp", [3, 4])
def test_any_count_of_context_parallel_ranks_equals_a_plain_softmax(ranks, cp):
    ranks.run(cp, compare_with_a_plain_softmax, ["tiled", "masked", *([] if why_unavailable() else ["native"])])


def work_and_memory(ids, heads, window):
    """Returns the pairs of a query and a key that this rank's kernel is asked for, the bytes kept, and those sent."""
    form, pairs, kept, sent = FORMS["tiled"], [], {}, []
    all_to_all = dist.all_to_all_single

    def counting(q, k, v, starts, longest, window):
        pairs.append(q.shape[1] * int(visible_pairs(packed(starts.diff().tolist()), window).sum()))
        return form.forward(q, k, v, starts, longest, window)

    def sending(arriving, rows, received, counts, **options):
        sent.append(rows[0].nbytes * (sum(counts) - counts[dist.get_rank()]))
        return all_to_all(arriving, rows, received, counts, **options)

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes() * tensor.is_floating_point()
        return tensor

    inputs, grad, _ = attention_case(ids, heads, window, has_sinks=False)
    with pytest.MonkeyPatch.context() as patch, torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        patch.setitem(FORMS, "tiled", form._replace(forward=counting))
        patch.setattr(dist, "all_to_all_single", sending)
        attend_to_own_shard(split_core(heads, window, "tiled"), ids, inputs, grad)
    return sum(pairs), sum(kept.values()), sum(sent)


def for_each(function, cases):
    return [function(*case) for case in cases]


def test_ranks_that_share_heads_have_even_work_and_the_planned_cost_for_any_packing(ranks):
    padded = packed([90, 166]).where(torch.arange(256) < 90, PADDING)
    packings = [packed([256]), packed([4] * 64), packed([3, 150, 1, 1, 70, 31]), padded]
    all_heads = Heads(1, 1, 8, 8), Heads(6, 3, 8, 8)
    cases = [(ids, heads, window) for ids in packings for heads in all_heads for window in (None, 10)]
    by_case = zip(*ranks.run(4, for_each, work_and_memory, cases), strict=True)
    for (ids, heads, window), of_ranks in zip(cases, by_case, strict=True):
        pairs, kept, sent = zip(*of_ranks, strict=True)
        needed = heads.queries * int(visible_pairs(ids, window).sum())
        assert max(pairs) < 1.03 * min(pairs)
        assert max(pairs) <= (needed + 3 * heads.queries * 256) / 4  # less than a discarded key a query and stripe
        cost = AttentionCore(heads, window).cost(CostSetting(256, 1, 4, 1, True, 4, 4, 4))
        assert set(kept) == {64 * (cost.kept_bytes - 4 * heads.queries * 8)}  # less what the next projection keeps
        assert sum(sent) == pytest.approx(2 * 256 * 4 * cost.context_communication * 3 / 4)


def test_shared_heads_train_overlapped_with_recompute_and_pass_the_replay(ranks, dataset, tmp_path):
    model = "num_attention_heads=1", "num_query_groups=1", "train_iters=2"
    layout = "cp=2", "pp=2", "schedule=dualpipe_v", "recompute=full"
    exp = tiny_experiment(dataset, tmp_path / "split", *model, *layout)
    assert_runs_under_nccl_rules(ranks, exp)
    assert_same_curve(read_metrics(tmp_path / "split"), run(tiny_experiment(dataset, tmp_path / "alone", *model)))


def test_shared_heads_compile_into_one_graph_for_any_packing(ranks):
    cfg = tiny_model(num_layers=1, sliding_window=5)
    split = replace(cfg, parallel=ParallelConfig(cp=3), compile=CompileConfig(backend="aot_eager", fullgraph=True))
    expected, _ = compiled_steps(cfg)
    assert ranks.run(3, compiled_steps, split) == [(pytest.approx(expected, rel=1e-4), 1)] * 3
