from dataclasses import replace

import pytest
import torch

from megatron_pp import CheckpointError, ConfigError, OptimConfig, PackedModel
from megatron_pp.optim import whole_matrices
from tests.helpers import (
    PP2,
    assert_same_curve,
    curve,
    gradients_of,
    random_batch,
    read_metrics,
    run,
    tiny_experiment,
    tiny_model,
    tiny_moe,
    train,
    under_their_names,
    weights_of,
)

MUON = OptimConfig(name="muon", lr=0.01, clip_grad=None)
MODEL = [
    "optim_cfg.name=muon",
    "trainer_cfg.train_iters=4",
    "trainer_cfg.eval_interval=4",
    "trainer_cfg.global_batch_size=4",
    "model_cfg.num_layers=2",
    "model_cfg.moe={num_experts: 4, ffn_hidden_size: 20, num_dense_layers: 1}",
    "model_cfg.parallel.grad_bucket_size=3000",
]


@pytest.mark.parametrize(
    "settings",
    [{}, {"muon_dtype": "bfloat16"}, {"muon_scale": "original", "muon_momentum": 0.5, "muon_steps": 3}],
    ids=["fp32", "bf16", "other-settings"],
)
def test_updates_are_within_5_percent_of_torchs_muon_and_equal_its_adamw(settings):
    cfg = replace(MUON, **settings)
    model = PackedModel(replace(tiny_moe(num_dense_layers=1), qk_norm=True), cfg)

    def theirs(tensors):
        return {name: tensor.clone() for name, tensor in under_their_names(tensors, model.model_cfg).items()}

    start, reference = theirs(weights_of(model)), theirs(weights_of(model))
    hidden = [weight for name, weight in reference.items() if "_proj" in name]
    rest = [weight for weight in reference.values() if not any(weight is matrix for matrix in hidden)]
    groups = [{"params": [w for w in rest if w.ndim == ndim], "weight_decay": 0.1 * (ndim - 1)} for ndim in (1, 2)]
    optimizers = [
        torch.optim.Muon(hidden, cfg.lr, 0.1, cfg.muon_momentum, ns_steps=cfg.muon_steps, adjust_lr_fn=cfg.muon_scale),
        torch.optim.AdamW(groups, cfg.lr, (0.9, 0.95)),
    ]
    for seed in range(4):
        model.forward_backward([random_batch(seed, rows=8, length=32)])
        for name, gradient in theirs(gradients_of(model)).items():
            reference[name].grad = gradient
        model.optimizer_step()
        for optimizer in optimizers:
            optimizer.step()
    for name, weight in theirs(weights_of(model)).items():
        tolerance = 0.05 if any(reference[name] is matrix for matrix in hidden) else 1e-4
        assert (weight - reference[name]).norm() < tolerance * (reference[name] - start[name]).norm(), name


def test_muon_dtype_decides_the_rounding():
    def updated(**settings):
        model = PackedModel(tiny_model(num_layers=1), replace(MUON, **settings))
        model.forward_backward([random_batch(0)])
        model.optimizer_step()
        return weights_of(model)["layers.0.mlp.down.weight"]

    assert torch.equal(updated(), updated(muon_dtype="float32"))
    assert not torch.equal(updated(), updated(muon_dtype="bfloat16"))


@pytest.fixture(scope="module")
def one_process(tmp_path_factory, dataset):
    return run(tiny_experiment(dataset, tmp_path_factory.mktemp("one"), *MODEL))


def train_in_small_waves(exp):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(whole_matrices, "WAVE_ELEMENTS", 2000)
        train(exp)


def test_every_layout_makes_the_same_updates_and_resumes_the_last(tmp_path, dataset, ranks, one_process):
    tp, cp, ep = (f"model_cfg.parallel.{key}=2" for key in ("tp", "cp", "ep"))
    for last, layout in [(1, [tp, ep]), (2, [PP2]), (4, [cp, tp])]:
        exp = tiny_experiment(dataset, tmp_path, *MODEL, *layout, f"trainer_cfg.exit_at_iter={last}")
        ranks.run(4, train_in_small_waves, exp)
    assert_same_curve(read_metrics(tmp_path), one_process)


def test_a_resume_is_exact_and_refuses_another_optimizer(tmp_path, dataset, one_process):
    run(tiny_experiment(dataset, tmp_path, *MODEL, "trainer_cfg.exit_at_iter=2"))
    with pytest.raises(CheckpointError, match=r"state of optim_cfg\.name=muon, not adamw"):
        run(tiny_experiment(dataset, tmp_path, *MODEL, "optim_cfg.name=adamw"))
    assert curve(run(tiny_experiment(dataset, tmp_path, *MODEL))) == curve(one_process)


def test_muons_keys_are_refused_with_adamw():
    with pytest.raises(ConfigError, match=r"muon_steps needs optim_cfg\.name=muon"):
        OptimConfig(muon_steps=3).resolved()
