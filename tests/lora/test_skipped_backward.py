"""The layers below the lowest trained weight run no backward, and the gradients above them stay what they are."""

import collections
from dataclasses import replace

import peft
import pytest
import torch
import torch.distributed as dist

from megatron_pp import CompileConfig, LoRAConfig, PackedModel, ParallelConfig, apply_lora_to_model
from megatron_pp.device.tensor_memory import tensor_memory
from megatron_pp.packed_model import internals_of
from megatron_pp.parallel.partition.pipeline_stages import Workload, choose_layout
from megatron_pp.parallel.zero.fsdp import ShardedBucket
from tests.helpers import OPTIM, gradients_of, random_batch, tiny_model, tiny_moe, wake_adapters, weights_of
from tests.long import long_except
from tests.packed_model.test_masked_tokens import own_gradients, whole_gradients
from tests.references import load_reference, save_reference

BATCHES = [random_batch(seed) for seed in range(8)]  # dualpipe_v needs four on each of two data-parallel ranks


def on_layers(*layers, **settings):
    modules = [f"layers.{layer}.self_attn.{name}" for layer in layers for name in ("q_proj", "o_proj")]
    return LoRAConfig(rank=4, target_modules=modules, save_dtype="float32", **settings)


def counting_backwards(model):
    """Returns a count, by layer, of the gradients that reach the layers' outputs."""
    counts = collections.Counter()

    def watch(number, output):
        if output.grad_fn:
            output.register_hook(lambda _: counts.update([number]))

    for stage in internals_of(model).rank_model.stages.values():
        for number, layer in stage.module.blocks():
            layer.register_forward_hook(lambda _layer, _args, output, number=number: watch(number, output))
    return counts


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("saved", "with_backward"),
    [([], [2, 3]), (["lm_head", "layers.1.input_layernorm"], [1, 2, 3]), (["embed_tokens"], [0, 1, 2, 3])],
    ids=str,
)
def test_the_backward_ends_at_the_lowest_trained_weight_and_gradients_match_peft(tmp_path, saved, with_backward):
    save_reference(tmp_path / "base")
    cfg = tiny_model(pretrained=str(tmp_path / "base"), lora=on_layers(2, modules_to_save=saved or None))
    ours, ids = wake_adapters(PackedModel(cfg, OPTIM)), BATCHES[0]["input_ids"]
    ours.save_adapter(tmp_path / "adapter")
    theirs = peft.PeftModel.from_pretrained(load_reference(tmp_path / "base"), tmp_path / "adapter", is_trainable=True)
    theirs(input_ids=ids, labels=ids).loss.backward()
    backwards = counting_backwards(ours)
    ours.forward_backward([ids])
    assert backwards == dict.fromkeys(with_backward, 1)
    expected = [weight.grad for weight in theirs.parameters() if weight.requires_grad]
    by_size = [sorted(each, key=torch.linalg.vector_norm) for each in (gradients_of(ours).values(), expected)]
    torch.testing.assert_close(*by_size, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("recompute", ["none", "full"])
def test_routers_of_skipped_layers_still_report_and_dropout_still_acts(recompute):
    def trained(*layers):
        cfg = replace(tiny_moe(on_layers(*layers), z_loss_coeff=0.01), hidden_dropout=0.1, recompute=recompute)
        model = PackedModel(cfg, OPTIM)
        loss = model.forward_backward(BATCHES[:2]).loss
        gradients = {name: each for name, each in gradients_of(model).items() if name.startswith("layers.1.")}
        model.optimizer_step()
        return loss, gradients, tuple(model.router_stats)

    # A new adapter adds nothing to its layer's output, so one on layer 0 only makes the backward go on.
    torch.testing.assert_close(trained(1), trained(0, 1))


def test_a_critic_trains_its_value_head_and_its_upper_layers():
    model = PackedModel(tiny_model(value_head=True, lora=on_layers(3)), OPTIM)
    backwards, before = counting_backwards(model), weights_of(model)
    for _ in range(2):  # the value head starts at zero, so the first step moves nothing below it
        model.forward_backward(BATCHES[:1], loss_fn=lambda values, _: (values - 1).square().sum())
        model.optimizer_step()
    moved = {name for name, weight in weights_of(model).items() if not torch.equal(weight, before[name])}
    assert backwards == {3: 2} and moved >= {"value_head.weight", *(name for name in before if "lora_B" in name)}


def test_skipped_layers_keep_no_activations():
    def peak(*layers):
        model = PackedModel(tiny_model(num_layers=12, lora=on_layers(*layers)), OPTIM)
        with tensor_memory(torch.device("cpu")) as memory:
            model.forward_backward([random_batch(0, length=128)])
        return memory.peak

    assert peak(11) < 0.25 * peak(0, 11)


def train_and_count(cfg, over_a_base):
    model = apply_lora_to_model(PackedModel(replace(cfg, lora=None)), cfg.lora, OPTIM) if over_a_base else None
    model = model or PackedModel(cfg, OPTIM)
    share, backwards, sends = len(BATCHES) // model.mesh.dp, counting_backwards(model), []
    own = BATCHES[model.mesh.dp_rank * share :][:share]  # dropout follows a row's place in the global batch
    with pytest.MonkeyPatch.context() as patch:
        send = dist.isend
        patch.setattr(dist, "isend", lambda *args, **kwargs: sends.append(1) or send(*args, **kwargs))
        loss = model.forward_backward(own).loss
    gradients, counted = own_gradients(model), ({layer: count / len(own) for layer, count in backwards.items()})
    grad_norm, stats, graphs = model.optimizer_step().grad_norm, tuple(model.router_stats), model.compiled_graphs
    numbers = loss, grad_norm, stats, model.forward_backward(own).loss
    return numbers, gradients, counted, len(sends) / len(own), model.compiled_graphs - graphs


# Each has its ranks, its layout, other settings, and the sends between stages for a micro-batch in one pipeline.
LAYOUTS = {
    "1f1b": (2, {"pp": 2, "schedule": "1f1b", "layer_split": [2, 2]}, {}, 1),
    "gpipe": (2, {"pp": 2, "schedule": "gpipe", "layer_split": [1, 3]}, {}, 1),
    "cut-above": (2, {"pp": 2, "schedule": "1f1b", "layer_split": [2.5, 1.5]}, {}, 2),
    "cut-below": (2, {"pp": 2, "schedule": "zero_bubble", "layer_split": [1.5, 2.5]}, {}, 1),
    "interleaved": (2, {"pp": 2, "schedule": "interleaved", "layer_split": [1, 1, 1, 1]}, {"recompute": "full"}, 4),
    "zbv-zero3": (4, {"pp": 2, "schedule": "zbv", "layer_split": [0, 2, 1, 1], "zero": 3}, {}, 3),
    "dualpipe-ep": (4, {"pp": 2, "ep": 2, "schedule": "dualpipe_v", "layer_split": [1, 1, 1, 1], "zero": 3}, {}, 3),
    "searched": (2, {"pp": 2, "schedule": "searched", "layer_split": [2, 2]}, {"offload": ["activations"]}, 1),
    "four-stages": (4, {"pp": 4, "schedule": "zero_bubble", "layer_split": [1, 1, 1, 1]}, {}, 4),
    "tp-cp-zero2": (4, {"tp": 2, "cp": 2, "zero": 2}, {"offload": ["activations", "optimizer"]}, 0),
    "ep-zero3": (2, {"ep": 2, "zero": 3}, {"offload": ["activations"], "check_nan": True}, 0),
    "tp-pp-zero3": (4, {"tp": 2, "pp": 2, "zero": 3, "schedule": "zero_bubble", "layer_split": [1, 3]}, {}, 1),
    "compiled": (2, {"pp": 2, "layer_split": [1, 3]}, {"compile": CompileConfig(backend="aot_eager")}, 1),
}
CASES = [(name, over_a_base) for name in LAYOUTS for over_a_base in (False, True)]


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """A model with experts and an adapter on its last two layers, and what one process makes of it."""
    cfg = replace(tiny_moe(on_layers(2, 3), z_loss_coeff=0.01), num_layers=4, tie_embeddings=True, hidden_dropout=0.1)
    wake_adapters(PackedModel(cfg, OPTIM)).save_adapter(folder := tmp_path_factory.mktemp("alone") / "adapter")
    cfg = replace(cfg, lora=LoRAConfig(adapter=str(folder)))
    return cfg, train_and_count(cfg, over_a_base=False)


@pytest.mark.parametrize(
    ("name", "over_a_base"),
    long_except(CASES, ("cut-below", False), ("zbv-zero3", True), ("dualpipe-ep", False), ("tp-cp-zero2", False)),
)
def test_every_layout_skips_their_backward_and_matches_one_process(ranks, alone, name, over_a_base):
    (cfg, (numbers, gradients, *_)), (world_size, layout, settings, sends) = alone, LAYOUTS[name]
    cfg = replace(cfg, parallel=ParallelConfig(**layout), **settings)
    results = ranks.run(world_size, train_and_count, cfg, over_a_base)
    for own_numbers, _, backwards, _, late_graphs in results:
        torch.testing.assert_close(own_numbers, numbers, atol=1e-6, rtol=1e-4)
        assert backwards.items() <= {(2, 1), (3, 1)} and not late_graphs
    assert sum(result[3] for result in results) == sends * world_size / cfg.parallel.pp
    found = whole_gradients(result[1] for result in results)
    torch.testing.assert_close(found, whole_gradients([gradients]), atol=1e-5, rtol=1e-3)


@pytest.mark.long
def test_frozen_adapted_and_upper_layers_of_two_types_each_get_their_graphs():
    types = {"layer_types": ["sliding_attention", "full_attention"] * 4, "sliding_window": 4, "hidden_dropout": 0.1}
    cfg = tiny_model(num_layers=8, lora=on_layers(2, 3, 4, 5), compile=CompileConfig(backend="eager"), **types)
    model = PackedModel(cfg, OPTIM)
    model.forward_backward(BATCHES[:1])
    assert model.compiled_graphs == 2 * 3  # the lowest trained layer has none of its own
    model.evaluate(BATCHES[:1])
    assert model.compiled_graphs == 2 * 3 + 2 * 2  # past Dynamo's usual limit of 8


def gathers_of_each_layer(cfg):
    model, gathers = PackedModel(cfg, OPTIM), collections.Counter()
    start = ShardedBucket.start_gather
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ShardedBucket, "start_gather", lambda self, *args: gathers.update([self]) or start(self, *args))
        model.forward_backward(BATCHES[:1])
    layers = {bucket.unit: count for bucket, count in gathers.items() if isinstance(bucket.unit, range)}
    return [layers[unit] for unit in sorted(layers, key=min)]


def test_zero3_all_gathers_skipped_layers_only_for_their_forward(ranks):
    cfg = tiny_model(num_layers=6, lora=on_layers(2), parallel=ParallelConfig(zero=3))
    assert [gathers[:4] for gathers in ranks.run(2, gathers_of_each_layer, cfg)] == [[1, 1, 2, 2]] * 2


def test_stages_are_partitioned_and_memory_is_planned_for_the_work_that_is_left():
    def layout(*layers, **settings):
        cfg = tiny_model(num_layers=16, hidden_size=512, ffn_hidden_size=2048, lora=on_layers(*layers))
        parallel = ParallelConfig(pp=2, schedule="1f1b", **settings)
        return choose_layout(replace(cfg, parallel=parallel).resolved(), Workload(512, 16, 1))

    assert layout(12).layer_counts[0] > 9 > layout(0).layer_counts[0]
    skipping, whole = (layout(layer, layer_split=[8, 8]) for layer in (12, 0))
    first, whole_first = (each.memory.replay(each.timeline(16, True))[0].activations for each in (skipping, whole))
    assert first < 0.25 * whole_first
