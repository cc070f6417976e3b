"""A call that fails on one rank fails on all, and leaves no partial gradient."""

import contextlib
import itertools
import socket

import pytest
import torch
import torch.distributed as dist

from megatron_pp import ConfigError, PackedModel, ParallelConfig, TrainingError
from tests.helpers import OPTIM, command, error_of, gradients_of, random_batch, tiny_model, tiny_moe, weights_of
from tests.long import long_case
from tests.packed_model.test_packed_model import cross_entropy

BATCHES = [random_batch(seed) for seed in range(4)]


class CallersOwnError(Exception):
    def __reduce__(self):
        raise TypeError("it must not need pickling")


def failing_at(call, function=lambda *_: None):
    calls = itertools.count()

    def counted(*args):
        if next(calls) == call:
            raise CallersOwnError("on purpose")
        return function(*args)

    return counted


@contextlib.contextmanager
def failing_in(model, stage, micro_batch, direction):
    """Makes the first block of that stage fail, on the ranks that have it."""
    fail = failing_at(micro_batch)

    def hook(_module, _args, output):
        if direction == "forward":
            fail()
        else:
            output.register_hook(fail)

    blocks = list(model.stages[stage].module.layers.values())[:1] if stage in model.stages else []
    with contextlib.ExitStack() as stack:
        for block in blocks:
            stack.enter_context(block.register_forward_hook(hook))
        yield bool(blocks)


def assert_raises_here_or_names_the_rank(is_here, call):
    with pytest.raises(CallersOwnError if is_here else TrainingError) as caught:
        call()
    assert "on purpose" in str(caught.value) and (is_here or "on rank" in str(caught.value))


def retry_after_every_failure(cfg):
    """Returns the gradient norm of a clean call, and how many failures were tried."""
    model, tried = PackedModel(cfg, OPTIM), 0
    mesh, stages = model.mesh, cfg.parallel.pp * (cfg.parallel.virtual_stages or 1)
    loss = model.forward_backward(BATCHES, loss_fn=cross_entropy).loss
    clean = gradients_of(model)
    for place, micro_batch in itertools.product(
        [*itertools.product(range(stages), ("forward", "backward")), "loss_fn", "data_proc_fn"], range(len(BATCHES))
    ):
        model.zero_grad()
        options = {"loss_fn": cross_entropy}
        with contextlib.ExitStack() as stack:
            if place in ("loss_fn", "data_proc_fn"):
                is_here = stages - 1 in model.stages and mesh.sequence.rank == mesh.dp_rank == 0
                works = cross_entropy if place == "loss_fn" else dict
                options[place] = failing_at(micro_batch, works) if is_here else works
            else:
                is_here = (mesh.dp_rank == 0 or mesh.ep > 1) and stack.enter_context(
                    failing_in(model, place[0], micro_batch, place[1])
                )
            assert_raises_here_or_names_the_rank(is_here, lambda: model.forward_backward(BATCHES, **options))  # noqa: B023
        assert "no gradients" in error_of(model.optimizer_step)
        assert model.forward_backward(BATCHES, loss_fn=cross_entropy).loss == loss
        torch.testing.assert_close(gradients_of(model), clean, atol=0, rtol=0, msg=f"{place}, {micro_batch}")
        tried += 1
    return model.optimizer_step().grad_norm, tried


@pytest.mark.parametrize(
    ("world_size", "layout"),
    [
        (1, {}),
        (2, {}),
        (2, {"pp": 2, "schedule": "1f1b"}),
        long_case(2, {"pp": 2, "schedule": "interleaved", "virtual_stages": 2}),
        (2, {"pp": 2, "schedule": "zero_bubble"}),
        (2, {"cp": 2}),
        long_case(4, {"pp": 2, "tp": 2, "schedule": "1f1b"}),
        (4, {"pp": 2, "schedule": "1f1b", "grad_bucket_size": 999}),
    ],
    ids=str,
)
def test_a_retry_after_a_failure_anywhere_gives_the_clean_gradient(ranks, world_size, layout):
    stages = layout.get("pp", 1) * layout.get("virtual_stages", 1)
    model = {"num_layers": max(2, stages), "tie_embeddings": True}
    alone = PackedModel(tiny_model(**model), OPTIM)
    alone.forward_backward(BATCHES)
    cfg = tiny_model(parallel=ParallelConfig(**layout), **model)
    places = 2 * stages + 2
    expected = pytest.approx(alone.optimizer_step().grad_norm, rel=1e-4), 4 * places
    assert ranks.run(world_size, retry_after_every_failure, cfg) == [expected] * world_size


def test_a_retry_gives_the_clean_gradient_with_dropout_and_expert_parallelism(ranks):
    cfg = tiny_moe()
    cfg.hidden_dropout, cfg.parallel = 0.1, ParallelConfig(ep=2)
    first, second = ranks.run(2, retry_after_every_failure, cfg)
    assert first == second and first[1] == 16


def fail_after_an_earlier_call(pp):
    model = PackedModel(tiny_model(num_layers=2, parallel=ParallelConfig(pp=pp)), OPTIM)
    model.forward_backward(BATCHES[:2])
    assert_raises_here_or_names_the_rank(True, lambda: model.forward_backward(BATCHES, failing_at(1, dict)))
    model.forward_backward(BATCHES[2:])  # that call failed before it began, and took nothing
    clean, is_last = gradients_of(model), pp - 1 in model.stages
    assert_raises_here_or_names_the_rank(is_last, lambda: model.forward_backward(BATCHES, None, failing_at(0)))
    for call in (model.optimizer_step, lambda: model.forward_backward(BATCHES)):
        assert "call zero_grad()" in error_of(call)
    model.zero_grad()
    model.forward_backward(BATCHES[:2])
    model.forward_backward(BATCHES[2:])
    torch.testing.assert_close(gradients_of(model), clean, atol=0, rtol=0)

    for call in (model.evaluate, model.forward):
        assert_raises_here_or_names_the_rank(is_last, lambda: call(BATCHES, None, failing_at(1, cross_entropy)))  # noqa: B023
    torch.testing.assert_close(gradients_of(model), clean, atol=0, rtol=0)
    return model.optimizer_step().success


@pytest.mark.parametrize("pp", [1, 2])
def test_calls_are_refused_until_zero_grad_once_earlier_gradients_are_lost(ranks, pp):
    assert ranks.run(pp, fail_after_an_earlier_call, pp) == [True] * pp


def fail_on_one_of_two_tensor_ranks():
    model = PackedModel(tiny_model(num_layers=1, parallel=ParallelConfig(tp=2)), OPTIM)
    batches = [{"input_ids": BATCHES[0]["input_ids"] + 999 * dist.get_rank()}]
    return error_of(model.forward_backward, batches), model.forward_backward(BATCHES).loss


def test_a_bad_batch_on_one_rank_is_raised_on_all(ranks):
    (first, loss), (second, same) = ranks.run(2, fail_on_one_of_two_tensor_ranks)
    assert first == f"on rank 1: {second}" and "outside model_cfg.vocab_size" in second and loss == same


@pytest.mark.parametrize("cfg", [tiny_model(), tiny_moe(aux_loss_coeff=0.1), tiny_moe(bias_update_rate=0.1)])
def test_a_step_after_no_targets_changes_nothing_and_says_so(cfg):
    model, other = PackedModel(cfg, OPTIM), PackedModel(cfg, OPTIM)
    for each in (model, other):
        each.forward_backward(BATCHES[:1])
        each.optimizer_step()
    assert model.forward_backward([BATCHES[0] | {"targets": torch.full((2, 16), -100)}]).num_targets == 0
    assert not model.optimizer_step().success
    for each in (model, other):
        each.forward_backward(BATCHES[1:])
        each.optimizer_step()
    torch.testing.assert_close(weights_of(model), weights_of(other), atol=0, rtol=0)


@pytest.mark.parametrize(("loss", "message"), [(torch.zeros(()), "does not depend on the logits"), (0.0, "a tensor")])
def test_a_constant_loss_is_explained(loss, message):
    with pytest.raises(ConfigError, match=message):
        PackedModel(tiny_model(), OPTIM).forward_backward(BATCHES, loss_fn=lambda *_: loss)


# The script forks into two ranks after its imports, so that they are paid for once. Both end as any script does.
SIMPLY_ENDS = """
import atexit
import os
import torch.distributed as dist

@atexit.register  # the first to be registered runs last
def report():
    print("left open" if dist.is_initialized() else "closed", flush=True)
    if child:
        print("rank 1 exited with", os.wait()[1])

from megatron_pp import PackedModel, ParallelConfig
from tests.helpers import OPTIM, random_batch, tiny_model
child = os.fork()
os.environ["RANK"] = os.environ["LOCAL_RANK"] = "0" if child else "1"
model = PackedModel(tiny_model(num_layers=1, parallel=ParallelConfig(cp=2)), OPTIM)
model.forward_backward([random_batch(0)])
model.optimizer_step()
"""


def test_a_script_that_simply_ends_closes_what_we_started(tmp_path):
    (tmp_path / "script.py").write_text(SIMPLY_ENDS)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    job = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    done = command(tmp_path / "script.py", OMP_NUM_THREADS="1", **job)
    assert (done.returncode, done.stdout.count("closed")) == (0, 2), done.stderr
    assert "rank 1 exited with 0" in done.stdout, done.stderr
