import math
from dataclasses import dataclass, replace

import pytest
import torch

from megatron_pp import CompileConfig, LoRAConfig, OptimConfig, OptimizerPlugIn, PackedModel
from megatron_pp.config.overrides.apply import apply_overrides
from megatron_pp.plan.estimate import Estimate
from megatron_pp.plan.hardware import GPUS
from tests.helpers import (
    BF16,
    PP2,
    assert_same_curve,
    curve,
    error_of,
    gradients_of,
    random_batch,
    read_metrics,
    run,
    tiny_experiment,
    tiny_model,
    tiny_moe,
    under_their_names,
    weights_of,
)


@dataclass
class Adamax(OptimizerPlugIn, tag="adamax"):
    """As torch.optim.Adamax, whose weight decay is added to the gradient."""

    eps: float = 1e-4
    state = ("mean", "peak")
    reads = ("adam_beta1", "adam_beta2")

    def build(self, cfg):
        def rule(weight, grad, state, lr, weight_decay, step):
            grad = grad + weight_decay * weight
            state["mean"].lerp_(grad, 1 - cfg.adam_beta1)
            state["peak"].copy_(torch.maximum(cfg.adam_beta2 * state["peak"], grad.abs() + self.eps))
            weight.sub_(lr / (1 - cfg.adam_beta1**step) * state["mean"] / state["peak"])

        return rule


@dataclass
class RowScaled(OptimizerPlugIn, tag="row_scaled"):
    """Momentum, with each row of a matrix's step as long as the matrix's longest column."""

    state = ("momentum",)
    whole_matrices = True

    def build(self, cfg):
        def rule(weight, grad, state, lr, weight_decay, step):
            change = state["momentum"].mul_(0.8).add_(grad)
            if weight.ndim == 2:
                change = change * weight.norm(dim=0).max() / (change.norm(dim=1, keepdim=True) + 1e-3)
            weight.sub_(lr * change)

        return rule


def stateless(rule, tag="stateless", **attributes):
    return type("Given", (OptimizerPlugIn,), {"build": lambda self, cfg: rule, **attributes}, tag=tag)()


def descend(weight, grad, state, lr, weight_decay, step):
    weight.sub_(lr * grad)


def test_a_rule_gets_clipped_gradients_decay_and_the_schedule_as_torchs_optimizer_does():
    cfg = OptimConfig(lr=0.01, warmup_iters=4, clip_grad=0.5, adam_beta1=0.8, optimizer=Adamax())
    model = PackedModel(tiny_moe(num_dense_layers=1), cfg)
    reference = weights_of(model)
    groups = [
        {"params": [w for w in reference.values() if (w.ndim > 1) == decays], "weight_decay": 0.1 * decays}
        for decays in (True, False)
    ]
    optimizer = torch.optim.Adamax(groups, 0.01, (0.8, 0.95), 1e-4)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: (done + 1) / 4)
    for seed in range(3):
        model.forward_backward([random_batch(seed)], loss_fn=lambda logits, _: logits.sum() * math.inf)
        assert not model.optimizer_step().success
        model.forward_backward([random_batch(seed)])
        for name, gradient in gradients_of(model).items():
            reference[name].grad = gradient
        model.offload_state()
        model.backload_state()
        assert model.optimizer_step().grad_norm > 0.5
        torch.nn.utils.clip_grad_norm_(reference.values(), 0.5)
        optimizer.step()
        schedule.step()
    torch.testing.assert_close(weights_of(model), reference)


def test_a_rule_that_asks_gets_each_projection_of_each_expert_whole():
    model = PackedModel(tiny_moe(num_dense_layers=1), OptimConfig(lr=0.01, clip_grad=None, optimizer=RowScaled()))

    def theirs(tensors):
        return {name: tensor.clone() for name, tensor in under_their_names(tensors, model.model_cfg).items()}

    reference = theirs(weights_of(model))
    momenta = dict.fromkeys(reference, 0.0)
    for seed in range(2):
        model.forward_backward([random_batch(seed)])
        for name, gradient in theirs(gradients_of(model)).items():
            change = momenta[name] = 0.8 * momenta[name] + gradient
            if name.endswith(("_proj.weight", "w1.weight", "w2.weight", "w3.weight")):
                longest = reference[name].square().sum(0).max().sqrt()
                change = change * longest / (change.square().sum(1, keepdim=True).sqrt() + 1e-3)
            reference[name] -= 0.01 * change
        model.optimizer_step()
    torch.testing.assert_close(theirs(weights_of(model)), reference)


@pytest.mark.parametrize("plug_in", [Adamax(), RowScaled()], ids=lambda plug_in: plug_in.tag)
def test_every_layout_makes_the_same_updates_and_resumes_the_last(tmp_path, dataset, ranks, plug_in):
    def experiment(name, *overrides):
        moe = "model_cfg.moe={num_experts: 4, ffn_hidden_size: 20, num_dense_layers: 1}"
        sizes = "train_iters=4", "micro_batch_size=2", "num_layers=2", "grad_bucket_size=3000", "eval_interval=0"
        exp = tiny_experiment(dataset, tmp_path / name, moe, *sizes, "tie_embeddings=true", *overrides)
        return replace(exp, optim_cfg=replace(exp.optim_cfg, optimizer=plug_in))

    for last, layout in [(1, []), (2, [PP2, "tp=2"]), (4, ["ep=2"])]:
        run(experiment("split", *layout, f"exit_at_iter={last}"), ranks, 4)
    assert_same_curve(read_metrics(tmp_path / "split"), run(experiment("one")))


def test_a_rule_trains_an_adapter_in_place_of_the_update_kernel():
    optim_cfg = OptimConfig(lr=0.5, clip_grad=None, optimizer=stateless(descend))
    model = PackedModel(tiny_model(num_layers=1, lora=LoRAConfig(rank=4)), optim_cfg)
    model.forward_backward([random_batch(0)])
    start, gradients = weights_of(model), gradients_of(model)
    model.optimizer_step()
    assert "update" not in model.kernels and 0 < len(gradients) < len(start)
    torch.testing.assert_close(weights_of(model), start | {name: start[name] - g / 2 for name, g in gradients.items()})


def test_a_resume_in_bf16_is_exact(tmp_path, dataset):
    settings = BF16, "optimizer=adamax", "num_layers=1", "train_iters=4", "global_batch_size=2", "eval_interval=0"
    run(tiny_experiment(dataset, tmp_path / "broken", *settings, "exit_at_iter=2"))
    resumed, unbroken = (run(tiny_experiment(dataset, tmp_path / name, *settings)) for name in ("broken", "whole"))
    assert curve(resumed) == curve(unbroken)


@pytest.mark.parametrize("whole", [False, True])
def test_steps_too_small_for_bf16_add_up_in_the_master_weights(whole):
    shrink = stateless(lambda weight, grad, state, lr, *_: weight.mul_(1 - lr), whole_matrices=whole)
    model = PackedModel(tiny_model(num_layers=1, params_dtype="bfloat16"), OptimConfig(lr=1e-3, optimizer=shrink))
    expected = {name: (weight.double() * 0.999**12).bfloat16() for name, weight in weights_of(model).items()}
    for _ in range(12):
        model.forward_backward([random_batch(0)])
        model.optimizer_step()
    torch.testing.assert_close(weights_of(model), expected, rtol=0, atol=0)


def test_a_checkpoint_resumes_only_under_the_optimizer_that_wrote_it(tmp_path):
    configs = {
        "name=adamw": OptimConfig(),
        "name=muon": OptimConfig(name="muon"),
        "optimizer=row_scaled": OptimConfig(optimizer=RowScaled()),
        "optimizer=stateless": OptimConfig(optimizer=stateless(descend)),
        "optimizer=master": OptimConfig(optimizer=stateless(descend, "master")),
    }
    models = {name: PackedModel(tiny_model(num_layers=1), cfg) for name, cfg in configs.items()}
    for saved, writer in models.items():
        writer.save_checkpoint(tmp_path / saved)
        writer.load_checkpoint(tmp_path / saved)
        for reader in (model for model in models.values() if model is not writer):
            assert f"holds the state of optim_cfg.{saved}, not " in error_of(reader.load_checkpoint, tmp_path / saved)
            reader.load_checkpoint(tmp_path / saved, weights_only=True)
    grown = PackedModel(tiny_model(num_layers=1), OptimConfig(optimizer=stateless(descend, state=("trace",))))
    assert "state is () there and ('trace',) here" in error_of(grown.load_checkpoint, tmp_path / "optimizer=stateless")


def test_a_rule_is_compiled_before_the_first_step_and_never_again(caplog):
    optim_cfg = OptimConfig(lr=0.01, warmup_iters=3, optimizer=Adamax())
    cfg = tiny_model(num_layers=1)
    compiled = PackedModel(replace(cfg, compile=CompileConfig(fullgraph=True, backend="aot_eager")), optim_cfg)
    eager, graphs = PackedModel(cfg, optim_cfg), []
    assert compiled.compiled_graphs > 0
    for seed in range(3):
        for model in (eager, compiled):
            model.forward_backward([random_batch(seed)])
            if model is compiled:
                graphs.append(compiled.compiled_graphs)
            model.optimizer_step()
    assert graphs == [compiled.compiled_graphs] * 3 and "after warm-up" not in caplog.text
    torch.testing.assert_close(weights_of(compiled), weights_of(eager))


@pytest.mark.parametrize("count", [0, 3])
def test_the_planner_counts_the_state(count):
    exp = tiny_experiment("unread", "unwritten", BF16, "hidden_size=128")
    exp.optim_cfg.optimizer = stateless(descend, state=tuple("abc"[:count]))
    exp = exp.resolved()
    size = sum(weight.numel() for weight in weights_of(PackedModel(exp.model_cfg)).values())
    (memory,) = Estimate(exp, 1, GPUS["h100"]).memory
    assert memory[:3] == pytest.approx((2 * size, 4 * size, 4 * (1 + count) * size), rel=0.03)


def assigns(weight, grad, state, lr, weight_decay, step):
    state["trace"] = grad


@pytest.mark.parametrize(
    ("rule", "attributes", "message"),
    [
        (lambda w, g, *_: w.sub_(g / g.norm()), {}, "make it element-wise"),
        (lambda w, g, *_: w.sub_(g / g.norm()), {"whole_matrices": True}, "make it element-wise"),
        (lambda w, g, *_: w.sub_(torch.rand_like(g)), {}, "make it element-wise"),
        (lambda w, g, *_: w - g, {}, "never changes the weight"),
        (assigns, {"state": ("trace",)}, "assigns to state['trace'], which would be lost"),
        (lambda w, g, state, *_: state["mean"], {}, "KeyError: 'mean'"),
        (lambda w, g: None, {}, "called as rule(weight, grad, state, lr, weight_decay, step)"),
        (None, {}, "built None; return a function"),
        (descend, {"state": "momentum"}, "make it a tuple of different names"),
    ],
)
def test_a_faulty_rule_is_refused_before_the_first_step(rule, attributes, message):
    found = error_of(PackedModel, tiny_model(num_layers=1), OptimConfig(optimizer=stateless(rule, **attributes)))
    assert found.startswith("optim_cfg.optimizer") and message in found


@pytest.mark.parametrize(
    "override",
    ["optim_cfg.name=muon", "optim_cfg.adam_eps=0.1", "optim_cfg.muon_steps=2", "model_cfg.kernels.update=plain"],
)
def test_a_key_of_the_built_in_optimizers_is_refused(override):
    exp = apply_overrides(tiny_experiment("unread", "unwritten", "optimizer=adamax"), [override])
    message = error_of(PackedModel, exp.model_cfg, exp.optim_cfg)
    assert f"{override} has no effect with optim_cfg.optimizer=adamax" in message
