"""The head multiplies only the tokens that have a target, and no result shows it."""

import functools
from dataclasses import replace

import pytest
import torch

from megatron_pp import CompileConfig, KernelsConfig, MTPConfig, PackedModel, ParallelConfig
from megatron_pp.device.accelerator import HOST
from megatron_pp.kernels.loss import cross_entropy, logprobs
from megatron_pp.kernels.loss.cross_entropy import NO_TARGET, rows_with_targets
from megatron_pp.kernels.loss.softmax import Softmax, statistics, to_gradient
from megatron_pp.parallel.runtime import forward_backward
from megatron_pp.parallel.zero.state_chunks import shard_chunks
from tests.helpers import OPTIM, VOCAB, gradients_of, random_batch, tiny_model, under_their_names
from tests.long import long_case
from tests.model.pretrained import save_layers_for
from tests.packed_model.test_logprobs import coupling_loss

ROWS, LENGTH, Z_COEFF = 2, 48, 0.01


def with_prompts(seed, *prompts):
    """A micro-batch whose rows have no target at their first `prompts` positions."""
    ids = random_batch(seed, ROWS, LENGTH + 1)["input_ids"]
    has_target = torch.arange(LENGTH) >= torch.tensor(prompts)[:, None]
    return {"input_ids": ids[:, :-1], "targets": ids[:, 1:].where(has_target, NO_TARGET)}


# Data-parallel rank 1 has no target at all, and context-parallel rank 0 has none in the first micro-batch.
BATCHES = [with_prompts(0, 30, 41), with_prompts(1, 48, 48), with_prompts(2, 3, 40), with_prompts(3, 48, 48)]


def in_short_chunks(patch):
    patch.setattr(cross_entropy, "_CPU_CHUNK_TOKENS", 10)
    patch.setattr(logprobs, "_SMALL_CHUNK_ELEMENTS", 20 * VOCAB)


def counting_rows(model):
    """Returns a list that gets the row count of each of the head's three matmuls."""
    rows = []

    def counted(matmul, operand, *args, **kwargs):
        rows.append(len(args[operand]))
        return matmul(*args, **kwargs)

    loss = model.stages[0].module.cross_entropy
    operands = {"project": 0, "input_gradient": 0, "add_weight_gradient": 1}
    counters = {name: functools.partial(counted, getattr(loss.matmuls, name), at) for name, at in operands.items()}
    loss.matmuls = replace(loss.matmuls, **counters)
    return rows


def own_gradients(model):
    """This rank's shards of the gradients, for `whole_gradients`."""
    chunks = (chunk for bucket in model._model.trained_buckets for chunk in shard_chunks("", bucket, bucket.own_grads))
    return [chunk._replace(values=chunk.values.clone()) for chunk in chunks]


def whole_gradients(of_ranks):
    gradients = {}
    for chunk in (chunk for chunks in of_ranks for chunk in chunks):  # both ends have a part of a tied embedding's
        gradients.setdefault(chunk.name, torch.zeros(chunk.shape))[chunk.region] += chunk.values
    return gradients


def results_of(cfg):
    model, found = PackedModel(cfg, OPTIM), {}
    own = slice(model.mesh.dp_rank, None, model.mesh.dp)
    with pytest.MonkeyPatch.context() as patch:
        in_short_chunks(patch)
        for name, loss_fn in (("fused", None), ("logprobs", coupling_loss)):
            evaluated = model.evaluate(BATCHES[own], logprob_loss_fn=loss_fn).loss
            trained = model.forward_backward(BATCHES[own], logprob_loss_fn=loss_fn).loss
            found[name] = [evaluated, trained, model.output_z_loss], own_gradients(model)
            model.zero_grad()
        return model.model_cfg, own, model.logprobs(BATCHES[own]), found


@pytest.mark.parametrize(
    ("world_size", "layout"),
    [
        (1, {}),
        (4, {"tp": 2, "cp": 2}),
        (4, {"pp": 2, "zero": 3}),
        long_case(4, {"pp": 2, "tp": 2, "schedule": "zbv"}),
        long_case(4, {"cp": 2, "zero": 2}),
    ],
    ids=str,
)
def test_losses_logprobs_and_gradients_match_transformers(tmp_path, ranks, world_size, layout):
    reference = save_layers_for(layout, tmp_path, "llama-tied-llama3-rope")
    targets = torch.stack([batch["targets"] for batch in BATCHES])
    logits, has_target = torch.stack([reference(batch["input_ids"]).logits for batch in BATCHES]), targets != NO_TARGET
    picked = logits.log_softmax(-1).gather(-1, targets.clamp(min=0)[..., None])[..., 0] * has_target
    z_loss = logits.logsumexp(-1)[has_target].square().mean()
    losses = {"fused": -picked.sum(), "logprobs": coupling_loss(picked.flatten(0, 1), None)}

    cfg = tiny_model(pretrained=str(tmp_path), z_loss_coeff=Z_COEFF, parallel=ParallelConfig(**layout))
    results = ranks.run(world_size, results_of, cfg)
    for _, own, found_logprobs, _ in results:
        torch.testing.assert_close(torch.stack(found_logprobs), picked[own].detach(), atol=1e-4, rtol=0)
    for name, total in losses.items():
        loss, weights = total / has_target.sum(), dict(reference.named_parameters())
        expected = torch.autograd.grad(loss + Z_COEFF * z_loss, weights.values(), retain_graph=True)
        for *_, found in results:
            assert found[name][0] == pytest.approx([loss.item(), loss.item(), z_loss.item()], rel=1e-5)
        gradients = under_their_names(whole_gradients(found[name][1] for *_, found in results), results[0][0])
        torch.testing.assert_close(gradients, dict(zip(weights, expected, strict=True)), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(("prompts", "rows"), [((36, 36), 32), ((48, 47), 16), ((48, 48), 0), ((1, 0), 96)])
def test_the_head_multiplies_the_targets_rounded_up_to_sixteen(prompts, rows):
    model, batches = PackedModel(tiny_model(num_layers=1), OPTIM), [with_prompts(0, *prompts)]
    multiplied = counting_rows(model)
    calls = [
        (model.logprobs, 1),
        (model.evaluate, 1),
        (model.forward_backward, 3),
        (functools.partial(model.forward_backward, logprob_loss_fn=coupling_loss), 4),
    ]
    for call, matmuls in calls:
        multiplied.clear()
        call(batches)
        assert sum(multiplied) == matmuls * rows


def test_nothing_is_gathered_when_nearly_every_token_has_a_target():
    targets = torch.zeros(4096, dtype=torch.int64)
    targets[::50] = NO_TARGET
    assert rows_with_targets(targets, HOST) is None
    targets[::5] = NO_TARGET
    rows = rows_with_targets(targets, HOST).tolist()
    assert len(set(rows)) == len(rows) == 3280 and set(rows) >= {row for row in range(4096) if row % 5}


def test_no_value_is_read_back_from_the_device():
    meta, targets = torch.device("meta"), BATCHES[0]["targets"]  # its tensors have no values, so any read would raise
    hidden, head = torch.empty(ROWS, LENGTH, 8, device=meta, requires_grad=True), torch.empty(VOCAB, 8, device=meta)
    rows, loss = rows_with_targets(targets, meta), cross_entropy.ChunkedCrossEntropy()
    fused = loss.from_hidden(hidden, head, targets.to(meta), torch.ones((), device=meta), rows=rows)
    (fused + logprobs.target_logprobs(hidden, head, None, targets.to(meta), loss, 0, rows=rows).sum()).backward()
    assert len(rows) == 32 and hidden.grad.shape == hidden.shape


def test_prediction_layers_skip_their_own_masked_tokens_and_learn_the_same(monkeypatch):
    def trained():
        model = PackedModel(tiny_model(num_layers=1, mtp=MTPConfig(num_layers=2), z_loss_coeff=Z_COEFF), OPTIM)
        multiplied = counting_rows(model)
        loss = model.forward_backward([with_prompts(0, 1, 48), with_prompts(1, 48, 48)]).loss
        return sum(multiplied), (loss, model.mtp_loss, gradients_of(model))

    rows, found = trained()
    monkeypatch.setattr(forward_backward, "rows_with_targets", lambda *_: None)
    all_rows, expected = trained()
    assert (rows, all_rows) == (3 * 3 * 48, 3 * 3 * 2 * 96)
    torch.testing.assert_close(found, expected, atol=1e-6, rtol=1e-5)


@pytest.mark.parametrize(
    "settings", [CompileConfig(backend="eager"), long_case(CompileConfig()), long_case(CompileConfig(dynamic=False))]
)
def test_a_compiled_loss_compiles_nothing_after_a_first_pass_without_targets(monkeypatch, settings):
    in_short_chunks(monkeypatch)
    plain = PackedModel(cfg := tiny_model(num_layers=1), OPTIM)
    kernels = KernelsConfig(loss="compiled") if settings.backend == "inductor" else KernelsConfig()
    model = PackedModel(replace(cfg, compile=settings, kernels=kernels), OPTIM)
    decoder = model.stages[0].module
    decoder.layers["0"].compile_with(lambda function: function)  # only the loss matters here
    if settings.backend != "inductor":  # the same guards, without the time that generating code takes
        decoder.cross_entropy.softmax = Softmax(*map(model._compiler.compile, (statistics, to_gradient)))

    def results(model, *prompts):
        batches = [with_prompts(0, *prompts)]
        losses = [model.forward_backward(batches, logprob_loss_fn=fn).loss for fn in (None, coupling_loss)]
        return losses, model.evaluate(batches).loss, model.logprobs(batches), gradients_of(model)

    results(model, 48, 48)
    graphs = model.compiled_graphs
    assert graphs > 0
    for prompts in [(47, 48), (0, 0), (20, 30), (5, 40)]:
        torch.testing.assert_close(results(model, *prompts), results(plain, *prompts), atol=1e-4, rtol=1e-4)
    assert model.compiled_graphs == graphs


def test_no_graph_is_added_when_one_chunk_holds_all_tokens_and_then_only_some():
    model = PackedModel(tiny_model(num_layers=1, compile=CompileConfig(backend="aot_eager")), OPTIM)
    decoder = model.stages[0].module
    decoder.layers["0"].compile_with(lambda function: function)
    decoder.cross_entropy.softmax = Softmax(*map(model._compiler.compile, (statistics, to_gradient)))
    tokens, counts = torch.arange(96).view(2, 48) % VOCAB, []
    # A second count of tokens makes the graphs dynamic, and those also guard the tensor behind each view.
    for targets in (tokens[:1], tokens, tokens.where(tokens < 20, -100)):
        batch = {"input_ids": tokens[: len(targets)], "targets": targets}
        model.forward_backward([batch], logprob_loss_fn=lambda logprobs, _: -logprobs.sum())
        counts.append(model.compiled_graphs)
    assert counts[1] == counts[2] > 0
