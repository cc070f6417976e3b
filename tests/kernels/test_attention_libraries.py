"""Our calls of the GPU libraries' attention, through stand-ins: their values, their workspace and their plans."""

import os
import random
import sys
from types import SimpleNamespace

import pytest
import torch

from gpu_compile_check.attention_builds import FAMILIES, layers, report_formulas
from megatron_pp import load_recipe
from megatron_pp.autotune.measure import try_candidate
from megatron_pp.autotune.shapes import shapes_of
from megatron_pp.autotune.table import TABLE, libraries
from megatron_pp.device.accelerator import HOST
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.errors import MegatronPPError
from megatron_pp.experiment.model import resolve_model
from megatron_pp.families.family import Family
from megatron_pp.kernels.attention import bounded_workspace, cudnn_attention, flash_attention
from megatron_pp.kernels.attention.packed_attention import AttentionKernel, Documents
from megatron_pp.kernels.attention.registry import GPU_BACKENDS
from megatron_pp.kernels.problem import BACKWARD, FORWARD, AttentionShape, Problem
from megatron_pp.kernels.selection import Candidate
from megatron_pp.model.mixers.attention_core import AttentionCore, Heads
from megatron_pp.model.modules.pack import Pack
from megatron_pp.outline import Outline
from megatron_pp.parallel.model_parallel.context_parallel import SplitAttentionCore
from tests.gpu.compare import FP32_ERROR, assert_near, with_gradients
from tests.helpers import tiny_model
from tests.kernels.attention_cases import ThreadsAsRanks, attention_case, packed
from tests.kernels.attention_stand_ins import Libraries

FLASH4, FRONTEND, OPERATOR = "flash4 pack_gqa=on", "cudnn frontend", "cudnn operator"
NAMES = "flash2", "flash3", FLASH4, FRONTEND, OPERATOR
META, CUDA = torch.device("meta"), torch.device("cuda", 0)
SHAPES = shapes_of(tiny_model(params_dtype="bfloat16").resolved(), None, Mesh.alone())


@pytest.fixture
def stand_ins(monkeypatch):
    monkeypatch.setattr(cudnn_attention, "LONG_DOCUMENT", 40)
    return Libraries(monkeypatch)


def assert_equals_a_plain_softmax(kernel, ids, heads, window, has_sinks):
    inputs, grad, expected = attention_case(ids, heads, window, has_sinks)

    def attend(q, k, v, *sinks):
        v = torch.cat([v, v], dim=2)[:, :, : heads.groups]  # as a fused projection's view
        return kernel(q, k, v, Documents.find(ids, HOST), window, *sinks)

    for found, exact in zip(with_gradients(attend, inputs, grad, HOST), expected, strict=True):
        assert_near(found, exact, FP32_ERROR)


RAGGED = packed([1, 67, 2, 3, 45, 9], [127])
CASES = {
    "sinks": (RAGGED, Heads(4, 2, 64, 64), None, True),
    "a window and odd widths": (RAGGED, Heads(4, 1, 24, 40), 7, True),
    "deepseek's widths": (RAGGED, Heads(2, 2, 192, 128), None, False),
    "widths that blackwell lacks": (packed([50, 3]), Heads(2, 1, 160, 160), None, False),
    "equal documents": (packed([260], [260]), Heads(2, 1, 64, 64), None, True),
    "many documents": (packed([41, *[1, 2] * 130]), Heads(2, 1, 64, 64), None, True),
}


@pytest.mark.parametrize(
    ("name", "case"), [(name, case) for name in NAMES for case in CASES if not (name == OPERATOR and CASES[case][2])]
)
def test_each_library_is_asked_for_a_plain_softmax(stand_ins, name, case):
    assert_equals_a_plain_softmax(AttentionKernel(name, name), *CASES[case])


@pytest.mark.parametrize(("forward", "backward"), [(FLASH4, FRONTEND), (FRONTEND, FLASH4), (OPERATOR, "flash3")])
def test_a_forward_and_a_backward_may_come_from_different_libraries(stand_ins, forward, backward):
    assert_equals_a_plain_softmax(AttentionKernel(forward, backward), *CASES["sinks"])


@pytest.mark.parametrize(
    ("name", "version", "calls_with_sinks"), [(FLASH4, "1.35.1", 2), (FRONTEND, "1.35.1", 1), (FRONTEND, "1.18.0", 0)]
)
def test_sinks_go_to_the_kernels_that_take_them(monkeypatch, name, version, calls_with_sinks):
    stand_ins = Libraries(monkeypatch, version)
    assert_equals_a_plain_softmax(AttentionKernel(name, name), *CASES["sinks"])
    assert stand_ins.sinks_given == calls_with_sinks


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("groups", "heads_per_call"), [(4, 2), (1, 2), (2, 1)])
def test_splitting_by_heads_and_documents_changes_no_value(stand_ins, monkeypatch, name, groups, heads_per_call):
    monkeypatch.setattr(bounded_workspace, "_BUDGET", 0)
    monkeypatch.setattr(bounded_workspace, "_heads_per_call", lambda *_: heads_per_call)
    assert_equals_a_plain_softmax(AttentionKernel(name, name), packed([45, *[2] * 18]), Heads(4, groups, 8, 8), 0, True)
    assert len(stand_ins.workspaces) >= 2 * 4 // heads_per_call


@pytest.mark.parametrize(
    ("name", "window"), [("flash2", 5), (FLASH4, None), (FLASH4, 2), (FRONTEND, 11), (OPERATOR, None)]
)
def test_ranks_that_share_heads_ask_each_library_for_a_plain_softmax(stand_ins, monkeypatch, name, window):
    ids, heads = packed([1, 1, 130, 2, 1, 15]), Heads(2, 1, 64, 64)
    inputs, grad, expected = attention_case(ids, heads, window, has_sinks=True)

    def on_rank(peers):
        core, pack = SplitAttentionCore(AttentionCore(heads, window), peers), Pack.of(ids, HOST)
        core.kernel = AttentionKernel(name, name)
        *shards, own_grad = (each.chunk(peers.size, dim=1)[peers.rank] for each in (*inputs[:3], grad))
        return with_gradients(lambda q, k, v, sinks: core(q, k, v, pack, sinks), shards + inputs[3:], own_grad, HOST)

    by_rank = ThreadsAsRanks(3, monkeypatch).run(on_rank)
    for parts, exact in zip(zip(*by_rank, strict=True), expected, strict=True):
        assert_near(torch.cat(parts, dim=1) if exact.ndim > 1 else sum(parts), exact, FP32_ERROR)


def run_without_values(name, shape, lengths):
    """Runs both directions on the meta device, where reading any value on the host would raise."""
    tokens, backend = sum(lengths), GPU_BACKENDS[name]
    spans = Documents.find(packed(lengths), META).spans(shape.window or 0)
    sizes = (shape.heads, shape.key_dim), (shape.query_groups, shape.key_dim), (shape.query_groups, shape.value_dim)
    q, k, v = (torch.empty(tokens, *each, dtype=torch.bfloat16, device=META) for each in sizes)
    out, lse = backend.forward(q, k, v, None, spans)
    grads = backend.backward(out.contiguous(), q, k, v, None, out.contiguous(), lse.contiguous(), spans)
    assert [each.shape for each in grads] == [q.shape, k.shape, v.shape]


def even(tokens, documents):
    return [tokens // documents + (number < tokens % documents) for number in range(documents)]


def recipe_sizes(recipe, is_split):
    exp = load_recipe(recipe)
    cfg = resolve_model(exp.model_cfg)
    outline, (tp, cp) = Outline(cfg), (cfg.parallel.tp, cfg.parallel.cp) if is_split else (1, 1)
    with META:
        blocks = outline.stage(outline.distinct_layers, is_first=False, is_last=False)
    core = next(module for module in blocks.modules() if isinstance(module, AttentionCore))
    return core.shape_on(tp, cp)._replace(window=None), exp.data_cfg.seq_len


@pytest.mark.parametrize(
    ("recipe", "is_split", "batch"),
    [
        ("llama3_8b", False, 1),
        ("llama3_8b", False, 4),
        ("llama3_70b", False, 1),
        ("long_context", True, 1),
        ("qwen3_30b_a3b", True, 1),
        ("qwen3_5_35b_a3b", False, 1),
        ("gpt_oss_120b", False, 1),
        ("deepseek_v3", True, 1),
        ("deepseek_v3", False, 1),
    ],
)
def test_no_pack_asks_any_library_for_over_a_gigabyte_of_workspace(monkeypatch, recipe, is_split, batch):
    stand_ins, (shape, seq_len) = Libraries(monkeypatch), recipe_sizes(recipe, is_split)
    tokens = batch * seq_len
    packs = [seq_len] * batch, even(tokens, 200), [tokens // 2, *even(tokens // 2, 199)], [tokens - 2000, *[1] * 2000]
    for name in NAMES:
        for lengths in packs:
            stand_ins.workspaces.clear()
            run_without_values(name, shape, lengths)
            assert 0 < max(stand_ins.workspaces) <= 1e9, (name, len(lengths))


LLAMA = AttentionShape(32, 8, 128, 128)


@pytest.mark.parametrize("name", NAMES[:4])
def test_an_ordinary_pack_is_one_call(monkeypatch, name):
    stand_ins = Libraries(monkeypatch)
    run_without_values(name, LLAMA, even(8192, 100))
    assert len(stand_ins.workspaces) == 1


def random_packs(count):
    generator = random.Random(0)
    for _ in range(count):
        cuts = sorted(generator.sample(range(1, 8192), generator.choice([0, 1, 1, 2, 3, 20, 70, 300])))
        yield [end - start for start, end in zip([0, *cuts], [*cuts, 8192], strict=True)]


@pytest.mark.parametrize(("name", "plans"), [(FLASH4, 2), (FRONTEND, 6)])
def test_no_pack_after_the_first_needs_another_kernel(monkeypatch, name, plans):
    stand_ins = Libraries(monkeypatch)
    for lengths in random_packs(20):
        run_without_values(name, LLAMA, lengths)
        assert len(stand_ins.plans) == plans


def test_cudnns_operator_has_few_plans_and_pads_a_document_by_at_most_a_quarter(monkeypatch):
    stand_ins = Libraries(monkeypatch)
    for length in range(2048, 8192, 199):
        earlier, stand_ins.plans = stand_ins.plans, set()
        run_without_values(OPERATOR, LLAMA, [length, *even(8192 - length, 4)])
        assert all(length <= shape[2] <= 1.25 * length for _, shape, *_ in stand_ins.plans)
        stand_ins.plans |= earlier
    assert len(stand_ins.plans) == 2 * 9


def test_a_cudnn_plan_that_wants_more_than_was_estimated_is_refused(monkeypatch):
    Libraries(monkeypatch)
    monkeypatch.setattr(bounded_workspace, "_heads_per_call", lambda _, heads, *__: heads)
    with pytest.raises(MegatronPPError, match=r"asks for 1\.6 GB of workspace .* choose another kernel"):
        run_without_values(FRONTEND, LLAMA, [8192] * 4)


def candidates(monkeypatch, capability, shape, direction, missing=(), cudnn=91900):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: cudnn)
    absent = libraries.FLASH3, *missing
    monkeypatch.setattr(libraries.Library, "why_missing", lambda library: "missing" if library in absent else None)
    problem, entry = Problem(SHAPES, CUDA, None, shape, direction), TABLE["attention"]
    names = (name for name, kernel in entry.kernels.items() if not kernel.why_not(problem))
    return [str(candidate) for name in names for candidate in entry.candidates(name, problem)]


def test_the_compile_only_check_has_the_layers_of_every_family():
    own = {name for name, family in Family.registered.items() if family.__module__.startswith("megatron_pp.")}
    assert own <= set(FAMILIES)


def test_the_compile_only_check_fails_when_calls_are_not_cut_to_a_gigabyte(monkeypatch, capsys):
    assert report_formulas()
    monkeypatch.setattr(bounded_workspace, "_heads_per_call", lambda _, heads, *__: heads)
    assert not report_formulas() and "error: one call takes" in capsys.readouterr().out


@pytest.mark.parametrize("direction", [FORWARD, BACKWARD])
@pytest.mark.parametrize("capability", [(9, 0), (10, 0)])
def test_every_family_is_offered_flash_attention_4_first_and_cudnn_where_it_has_the_width(
    monkeypatch, capability, direction
):
    for label, shape in layers():
        offered = candidates(monkeypatch, capability, shape, direction)
        assert offered[0].startswith("flash4 ") and set(offered) <= {*GPU_BACKENDS, "masked"}, label
        assert (FRONTEND not in offered) == ((shape.key_dim, capability[0], direction) == (256, 10, BACKWARD)), label


def test_cudnn_without_its_frontend_still_serves_layers_without_a_window(monkeypatch):
    missing = libraries.FLASH4, libraries.CUDNN_FRONTEND
    assert candidates(monkeypatch, (9, 0), LLAMA, BACKWARD, missing) == [OPERATOR, "flash2", "masked"]
    assert TABLE["attention"].kernels["cudnn"].lacks_only_its_library(Problem(SHAPES, CUDA, None, LLAMA, BACKWARD))
    assert candidates(monkeypatch, (9, 0), FAMILIES["gpt_oss"][0], BACKWARD, missing) == ["flash2", "masked"]
    assert candidates(monkeypatch, (9, 0), LLAMA, BACKWARD, missing, cudnn=91701) == ["flash2", "masked"]


def fault_of_check(name, direction, window=9):
    problem = Problem(SHAPES._replace(seq_len=600), HOST, None, AttentionShape(2, 1, 64, 64, window, True), direction)
    return try_candidate("attention", Candidate(*name.split()), problem).fault


@pytest.mark.parametrize("direction", [FORWARD, BACKWARD])
@pytest.mark.parametrize("name", [FLASH4, FRONTEND])
def test_the_check_passes_a_correct_library(stand_ins, name, direction):
    assert fault_of_check(name, direction) is None


def test_the_check_fails_a_kernel_that_is_wrong_only_in_its_sinks_or_only_on_the_worst_pack(stand_ins, monkeypatch):
    right = GPU_BACKENDS[FLASH4]

    def without_sinks(q, k, v, _sinks, spans):
        return right.forward(q, k, v, None, spans)

    def off_in_sinks(*arguments):
        *grads, grad_sinks = right.backward(*arguments)
        return *grads, 1.1 * grad_sinks

    def lost_among_many(q, k, v, sinks, spans):
        return right.forward(q, k, v * (spans.documents < 200), sinks, spans)

    for direction, wrong, words in [
        (FORWARD, without_sinks, "its output is off"),
        (BACKWARD, off_in_sinks, "its gradient of sinks is off"),
        (FORWARD, lost_among_many, "its output is off"),
    ]:
        monkeypatch.setitem(GPU_BACKENDS, FLASH4, right._replace(**{direction: wrong}))
        assert words in fault_of_check(FLASH4, direction)


@pytest.mark.parametrize(("chosen", "expected"), [(None, "1"), ("0", "0")])
def test_flash_attention_4_gets_its_disk_cache_unless_the_user_has_decided(monkeypatch, chosen, expected):
    variable = "FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED"

    class Package(SimpleNamespace):
        interface = property(lambda _: os.environ.get(variable))  # the library reads it as it is imported

    monkeypatch.setattr(os, "environ", {} if chosen is None else {variable: chosen})
    monkeypatch.setattr(flash_attention, "load_cute_dsl", lambda: None)
    monkeypatch.setitem(sys.modules, "flash_attn", SimpleNamespace())
    monkeypatch.setitem(sys.modules, "flash_attn.cute", Package())
    assert flash_attention.load_flash4.__wrapped__() == expected
