"""`model_cfg.z_loss_coeff`, against autograd through `logsumexp` on the whole logits of one process."""

from dataclasses import replace

import pytest
import torch
from torch.nn.functional import cross_entropy

from megatron_pp import CompileConfig, MTPConfig, PackedModel, ParallelConfig
from megatron_pp.autotune.measure import try_kernel
from megatron_pp.autotune.shapes import shapes_of
from megatron_pp.autotune.table import TABLE
from megatron_pp.autotune.table.rows import Kernel
from megatron_pp.device.accelerator import HOST
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.kernels.loss import cross_entropy as chunked
from megatron_pp.kernels.loss import softmax
from megatron_pp.kernels.problem import Problem
from megatron_pp.model.torch_compile import Compiler
from megatron_pp.parallel.partition.pipeline_stages import Workload
from megatron_pp.parallel.zero.state_chunks import shard_chunks
from tests.helpers import OPTIM, error_of, gradients_of, random_batch, tiny_model

COEFF = 0.05
MODEL = tiny_model(num_layers=2, vocab_size=67)  # no tp divides 67, so the head is padded
BATCHES = [random_batch(0), random_batch(1, rows=1, length=9)]


def summed_cross_entropy(logits, batch):
    return cross_entropy(logits.mT, batch["targets"], reduction="sum")


def summed_z_loss(logits, targets):
    return logits[targets != -100].logsumexp(-1).square().sum()


def plain(cfg):
    """The cross-entropy, the z-loss, and the gradients of both together."""
    model, z_losses = PackedModel(cfg, OPTIM), []

    def both(logits, batch):
        z_losses.append(summed_z_loss(logits, batch["targets"]))
        return summed_cross_entropy(logits, batch) + COEFF * z_losses[-1]

    total, targets = model.forward_backward(BATCHES, loss_fn=both)
    z_loss = sum(z_losses).item() / targets
    return total - COEFF * z_loss, z_loss, gradients_of(model)


LOSSES = {
    "built-in": {},
    "loss_fn": {"loss_fn": lambda logits, batch: summed_cross_entropy(logits.mul_(2) / 2, batch)},  # it may overwrite
    "logprob_loss_fn": {"logprob_loss_fn": lambda logprobs, _: -logprobs.sum()},
}


def assert_each_loss_is_plain(cfg, expected):
    loss, z_loss, gradients = expected
    for fused_loss, name in [(False, "built-in"), *((True, name) for name in LOSSES)]:
        model = PackedModel(replace(cfg, z_loss_coeff=COEFF, fused_loss=fused_loss), OPTIM)
        batches = BATCHES[model.mesh.dp_rank :: model.mesh.dp]
        with pytest.MonkeyPatch.context() as patch:  # several chunks, each of several runs of rows
            patch.setattr(chunked, "_CPU_CHUNK_TOKENS", 6)
            patch.setattr(softmax, "_CPU_ELEMENTS", 5 * 67)
            assert model.forward_backward(batches, **LOSSES[name]).loss == pytest.approx(loss, rel=1e-5)
        assert model.evaluate(batches).loss == pytest.approx(loss, rel=1e-5)
        model.evaluate([random_batch(2)])  # which leaves the training pass's figure
        assert model.output_z_loss == pytest.approx(z_loss, rel=1e-5)
        model._data_parallel.sum_tied_gradients()
        for bucket in model._data_parallel.buckets:
            for chunk in shard_chunks("", bucket, bucket.own_grads):
                torch.testing.assert_close(chunk.values, gradients[chunk.name][chunk.region], atol=1e-5, rtol=1e-4)


def test_the_value_and_the_gradients_match_autograd_with_every_kind_of_loss():
    assert_each_loss_is_plain(MODEL, plain(MODEL))


@pytest.mark.parametrize(
    ("world_size", "layout"), [(2, {"tp": 2}), (4, {"tp": 2, "cp": 2}), (4, {"pp": 2, "zero": 3})], ids=str
)
def test_the_value_and_the_gradients_match_autograd_in_each_layout(ranks, world_size, layout):
    cfg = replace(MODEL, tie_embeddings="pp" in layout)
    ranks.run(world_size, assert_each_loss_is_plain, replace(cfg, parallel=ParallelConfig(**layout)), plain(cfg))


def test_an_mtp_layers_z_loss_has_the_weight_of_its_cross_entropy():
    cfg, batch = replace(MODEL, mtp=MTPConfig(num_layers=1, loss_coeff=0.3)), random_batch(0, documents=1)
    reference, states, of_the_main_head = PackedModel(cfg, OPTIM), [], []
    decoder = reference.stages[0].module
    decoder.layers["2"].register_forward_hook(lambda _module, _inputs, state: states.append(state))

    def all_of_them(logits, batch):
        ahead = (states[0][:, :-2] @ decoder.head.weight.T).logsumexp(-1).square().mean()
        of_the_main_head.append(logits[:, :-1].logsumexp(-1).square().mean())
        targets = logits[:, :-1, 0].numel()
        return summed_cross_entropy(logits, batch) + COEFF * targets * (of_the_main_head[0] + 0.3 * ahead)

    reference.forward_backward([batch], loss_fn=all_of_them)
    model = PackedModel(replace(cfg, z_loss_coeff=COEFF), OPTIM)
    model.forward_backward([batch])
    torch.testing.assert_close(gradients_of(model), gradients_of(reference), atol=1e-5, rtol=1e-4)
    assert (model.mtp_loss, model.output_z_loss) == pytest.approx((reference.mtp_loss, of_the_main_head[0].item()))
    assert reference.output_z_loss is None


def test_a_value_head_is_refused():
    error = error_of(PackedModel, replace(MODEL, value_head=True, z_loss_coeff=1e-4))
    assert "no logits for model_cfg.z_loss_coeff=0.0001" in error


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_the_correctness_check_fails_a_softmax_without_a_z_loss_only_if_the_run_has_one(dtype, monkeypatch):
    def fault(name, coeff):
        cfg = replace(MODEL, z_loss_coeff=coeff, params_dtype=dtype).resolved()
        compile = Compiler(CompileConfig(backend="eager", fullgraph=True), HOST).compile
        problem = Problem(shapes_of(cfg, Workload(seq_len=24, micro_batches=1), Mesh.alone()), HOST, compile)
        return try_kernel("loss", name, problem).fault

    forgetful = softmax.Softmax(softmax.statistics, lambda *args: softmax.to_gradient(*args[:4], None))
    monkeypatch.setitem(TABLE["loss"].kernels, "planted", Kernel(lambda _: forgetful))
    assert fault("eager", 1e-4) is fault("compiled", 1e-4) is fault("planted", 0) is None
    assert "gradient of the logits is off" in fault("planted", 1e-4)
