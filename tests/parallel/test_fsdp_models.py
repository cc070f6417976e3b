"""`PackedModel` with sharded or offloaded state: what it holds, and that every call still does what it did."""

import contextlib
import itertools
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

from megatron_pp import LoRAConfig, PackedModel, ParallelConfig, apply_lora_to_model
from megatron_pp.device import host_memory
from megatron_pp.device.tensor_memory import tensor_memory
from megatron_pp.optim import optimizer_offloading
from tests.helpers import OPTIM, error_of, random_batch, tiny_model, tiny_moe, weights_of
from tests.kernels.test_fp8 import in_fp8
from tests.model.test_plug_ins import Plain
from tests.packed_model.test_failed_calls import BATCHES, assert_raises_here_or_names_the_rank, failing_in
from tests.packed_model.test_logprobs import coupling_loss
from tests.packed_model.test_packed_model import cross_entropy
from tests.parallel.test_layouts import assert_same_history, train_on_shares
from tests.parallel.test_tensor_and_context import tiled_weights
from tests.references import save_reference

BOTH = ["optimizer", "activations"]
DEEP = tiny_model(num_layers=16, hidden_size=128, ffn_hidden_size=256, params_dtype="bfloat16")
DEEP_PARAMETERS = 16 * (128 * (128 + 64 + 64) + 128 * 128 + 3 * 128 * 256 + 256) + 2 * 64 * 128 + 128


def sharded(cfg, offload=None, zero=3, **layout):
    return replace(cfg, offload=offload, parallel=ParallelConfig(zero=zero, **layout))


def bytes_a_parameter(cfg, length=4):
    """Returns the bytes per parameter at the peak of start-up, and those that a step adds."""
    with tensor_memory(torch.device("cpu")) as start_up:
        model = PackedModel(cfg, OPTIM)
    with tensor_memory(torch.device("cpu")) as step:
        model.forward_backward([random_batch(0, 1, length)])
        model.optimizer_step()
    return start_up.peak / DEEP_PARAMETERS, step.peak / DEEP_PARAMETERS


@pytest.mark.parametrize(
    ("settings", "at_rest"),
    [
        ({"zero": 2}, 2 + 16 / 4),
        ({"zero": 3}, 18 / 4),
        ({"zero": 3, "zero_ranks": 2}, 18 / 2),
        ({"zero": 3, "offload": ["optimizer"]}, 6 / 4),
    ],
    ids=str,
)
def test_a_rank_holds_its_shards_and_a_few_layers(ranks, settings, at_rest):
    for start_up, step in ranks.run(4, bytes_a_parameter, sharded(DEEP, **settings)):
        assert at_rest <= start_up < at_rest + 0.3
        assert step < 4 * (2 + 4) / 16  # four layers' weights and gradients


def test_a_frozen_base_is_sharded_and_has_no_gradients(ranks):
    for start_up, step in ranks.run(4, bytes_a_parameter, sharded(replace(DEEP, lora=LoRAConfig(rank=1)))):
        assert 2 / 4 <= start_up < 0.85 and step < 1  # the whole base would take 2, and its gradient 4


def test_offloaded_activations_leave_the_device():
    def activations(offload):
        return bytes_a_parameter(replace(DEEP, offload=offload), length=128)[1]

    assert activations(["activations"]) < 0.35 * activations(None)


def import_and_stream(cfg):
    with tensor_memory(torch.device("cpu")) as memory:
        model = PackedModel(cfg)
        total = sum(tensor.nbytes for _, tensor in model.huggingface_weights())
    return memory.peak / total, model.forward([BATCHES[0]])[0]


def test_import_and_export_hold_no_whole_model(ranks, tmp_path):
    reference = save_reference(tmp_path, changes={"num_hidden_layers": 16}, max_shard_size="20KB")
    cfg = sharded(type(DEEP)(pretrained=str(tmp_path), params_dtype="float32", compile=None))
    expected = PackedModel(sharded(cfg, zero=1)).forward([BATCHES[0]])[0]
    assert len(reference.model.layers) == 16
    for share, logits in ranks.run(4, import_and_stream, cfg):
        assert 1 / 4 <= share < 0.45
        torch.testing.assert_close(logits, expected, atol=0, rtol=0)


def test_shards_start_as_one_process_does_where_matrices_are_drawn_in_tiles(ranks):
    cfg = tiny_moe(ffn_hidden_size=36)
    largest_whole, tile = 1000, 12
    for found in ranks.run(3, tiled_weights, sharded(cfg), largest_whole, tile):
        torch.testing.assert_close(found, tiled_weights(cfg, largest_whole, tile), atol=0, rtol=0)


@pytest.mark.parametrize("layout", [{"pp": 2, "schedule": "zbv"}, {"zero_ranks": 2}, {"zero": 2}], ids=str)
def test_unequal_lists_and_several_calls_give_the_gradient_of_all_batches(ranks, layout):
    batches = [random_batch(seed, rows=1 + seed % 2, length=12 + seed) for seed in range(4)]
    cfg = tiny_model(num_layers=4 if "pp" in layout else 3)
    expected = train_on_shares(cfg, [batches], 2)
    shares = [batches[:1], batches[1:], [], []]
    for found in ranks.run(4, train_on_shares, sharded(cfg, BOTH, **layout), shares, 2):
        assert_same_history(found, expected)


def step_with_a_callers_loss(cfg, option):
    model = PackedModel(cfg, OPTIM)
    own = [BATCHES[:2], BATCHES[2:3]][model.mesh.dp_rank] if model.mesh.dp > 1 else BATCHES[:3]
    function = {"loss_fn": cross_entropy, "logprob_loss_fn": coupling_loss}[option]
    if cfg.value_head:
        function = squared_error
    figures = [model.evaluate(own, **{option: function}).loss, model.forward_backward(own, **{option: function}).loss]
    return [*figures, model.optimizer_step().grad_norm, model.evaluate(own, **{option: function}).loss]


def squared_error(values, batch):
    return (values - batch["input_ids"] / 64).square().sum()


@pytest.mark.parametrize(
    ("model", "option"),
    [({"tie_embeddings": True}, "loss_fn"), ({}, "logprob_loss_fn"), ({"value_head": True}, "loss_fn")],
    ids=["logits", "logprobs", "values"],
)
def test_a_callers_loss_gets_its_gradient(ranks, model, option):
    expected = pytest.approx(step_with_a_callers_loss(tiny_model(**model), option), rel=1e-4)
    for layout in ({"pp": 2, "schedule": "zbv"}, {"tp": 2}):
        cfg = sharded(tiny_model(**model), BOTH, **layout)
        assert ranks.run(4, step_with_a_callers_loss, cfg, option) == [expected] * 4


def step_with_a_stray_gradient(zero):
    model = PackedModel(sharded(tiny_model(block=Plain()), zero=zero), OPTIM)
    weight = dict(model.named_parameters())["layers.0.block.unused.weight"]
    return error_of(model.forward_backward, BATCHES, None, lambda logits, _: logits.sum() + weight.sum())


@pytest.mark.parametrize("zero", [2, 3])
def test_a_loss_that_reads_a_weight_itself_is_refused(ranks, zero):
    assert all("only through the logits" in message for message in ranks.run(2, step_with_a_stray_gradient, zero))


def retry_after_failures_on_one_replica(cfg, batches):
    model = PackedModel(cfg, OPTIM)
    clean = model.forward_backward(batches)
    for stage, micro_batch, direction in itertools.product(range(cfg.parallel.pp), (0, 1), ("forward", "backward")):
        model.zero_grad()
        failing = failing_in(model, stage, micro_batch, direction)
        with failing if model.mesh.dp_rank == 0 else contextlib.nullcontext(False) as is_here:
            assert_raises_here_or_names_the_rank(is_here, lambda: model.forward_backward(batches))
        assert model.forward_backward(batches) == clean
    return model.optimizer_step().grad_norm


@pytest.mark.parametrize(
    ("world_size", "layers", "layout"),
    [(1, 3, {}), (4, 3, {"cp": 2}), (4, 4, {"pp": 2, "schedule": "zero_bubble"})],
)
def test_a_failure_on_one_replica_raises_on_all_and_a_retry_is_clean(ranks, world_size, layers, layout):
    cfg = tiny_model(num_layers=layers)
    batches = BATCHES[:3]  # the first fails, or the one in the middle
    alone = PackedModel(cfg, OPTIM)
    alone.forward_backward(batches)
    found = ranks.run(world_size, retry_after_failures_on_one_replica, sharded(cfg, BOTH, **layout), batches)
    assert found == [pytest.approx(alone.optimizer_step().grad_norm, rel=1e-4)] * world_size


def train_two_adapters(cfg, folder):
    base = PackedModel(cfg)
    configs = LoRAConfig(rank=2), LoRAConfig(rank=3, modules_to_save=["norm"])
    models = [apply_lora_to_model(base, config, OPTIM, name=str(config.rank)) for config in configs]
    own = BATCHES[base.mesh.dp_rank :: base.mesh.dp]
    for model in models * 2:
        with model.on_gpu():
            model.forward_backward(own)
            model.optimizer_step()
        model.offload_model()
        model.offload_state()
    with models[1].on_gpu():
        models[1].save_adapter(folder)
        losses = [model.evaluate(own).loss for model in (base, models[1])]
        return losses, weights_of(models[1])


def test_adapters_share_a_sharded_base_and_move_off_the_gpu(ranks, tmp_path):
    losses, weights = train_two_adapters(tiny_model(), tmp_path / "alone")
    for found in ranks.run(2, train_two_adapters, sharded(tiny_model(), BOTH), tmp_path / "split"):
        assert found[0] == pytest.approx(losses, rel=1e-4) and losses[1] < losses[0]
        torch.testing.assert_close(found[1], weights, atol=1e-4, rtol=1e-3)


def read_a_resharded_layer(cfg):
    weight = PackedModel(cfg).stages[0].module.layers["0"].mlp.down.weight
    return tuple(weight.shape), bool(weight.isnan().all())


def test_weights_that_are_not_gathered_read_as_nan(ranks):
    assert ranks.run(2, read_a_resharded_layer, sharded(tiny_model())) == [((32, 48), True)] * 2


def fp8_step(cfg, measures):
    model = PackedModel(cfg, OPTIM)
    with tensor_memory(model.mesh.device) if measures else contextlib.nullcontext() as memory:
        loss = model.forward_backward([random_batch(dist.get_rank(), 1, 4)]).loss
    return (loss, model.optimizer_step().grad_norm), memory and memory.peak / DEEP_PARAMETERS


def test_fp8_copies_come_and_go_with_their_weights(ranks):
    (whole, _), _ = ranks.run(2, fp8_step, sharded(in_fp8(DEEP), zero=2), False)
    (found, peak), _ = ranks.run(2, fp8_step, sharded(in_fp8(DEEP), ["activations"]), True)
    assert found == pytest.approx(whole, rel=1e-12) and peak < 1.7  # all layers' copies alone would be 2


@pytest.mark.parametrize(
    ("cfg", "message"),
    [
        (sharded(DEEP, zero=1, zero_ranks=2), "zero_ranks=2 needs zero=2 or 3"),
        (sharded(DEEP, zero_ranks=2), "zero_ranks=2 does not divide the 1 rank of a stage; use zero_ranks=1"),
        (sharded(DEEP, zero=0), "zero=0 is not supported; use 1, 2 or 3"),
        (sharded(DEEP, ["weights"]), "offload[0]=weights is not supported; use optimizer or activations"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused(cfg, message):
    assert message in error_of(PackedModel, cfg)


def test_one_word_is_a_list_of_one():
    assert PackedModel(tiny_model(offload="optimizer")).model_cfg.offload == ["optimizer"]


def test_a_full_host_is_told_from_a_full_gpu():
    message = error_of(host_memory.host_buffer, 2**58, torch.float32, torch.device("cpu"))
    assert "the host has no 1.15e+09 GB more for model_cfg.offload" in message


def test_state_that_the_host_cannot_hold_is_refused_at_start_up(monkeypatch):
    monkeypatch.setattr(optimizer_offloading, "host_bytes", lambda: 11 * DEEP_PARAMETERS)
    message = error_of(PackedModel, replace(DEEP, offload=["optimizer"]), OPTIM)
    assert f"needs {12 * DEEP_PARAMETERS / 1e9:.3g} GB of host memory for the 1 rank" in message
