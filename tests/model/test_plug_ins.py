"""A recipe's own blocks, mixers and MLPs."""

import copy
import itertools
from dataclasses import dataclass, replace

import pytest
import torch
from torch import nn

import megatron_pp as mpp
from megatron_pp import LoRAConfig, MoEConfig, PackedModel, ParallelConfig, cli, load_recipe
from megatron_pp.config.overrides.apply import apply_overrides
from megatron_pp.model.generation import Sampling, generate
from megatron_pp.model.modules.described import CostSetting
from megatron_pp.outline import Outline
from tests.helpers import (
    OPTIM,
    PP2,
    ROOT,
    VOCAB,
    assert_same_curve,
    error_of,
    gradients_of,
    random_batch,
    read_metrics,
    tiny_experiment,
    tiny_model,
    wake_adapters,
    weights_of,
)
from tests.long import long_case

ZBV = (PP2, "model_cfg.parallel.schedule=zbv")
TP2 = "model_cfg.parallel.tp=2"
FOUR_STEPS = ("trainer_cfg.train_iters=4", "trainer_cfg.eval_interval=2")
MUON, LORA = "optim_cfg.name=muon", "model_cfg.lora.rank=4"


class PlainBlock(nn.Module):
    """Declares nothing, and does what plain modules do: it has a scalar, a buffer, and linears used in every way."""

    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.twice, self.per_head, self.unused = nn.Linear(width, width), nn.Linear(8, 8), nn.Linear(3, 3)
        self.mlp = nn.Sequential(nn.Linear(width, 20), nn.GELU(), nn.Linear(20, width, bias=False))
        self.gain = nn.Parameter(torch.tensor(0.5))
        self.slopes = nn.Buffer(torch.linspace(0.5, 1.5, width))

    def forward(self, x):
        y = self.twice(self.twice(self.norm(x)).tanh())
        y = self.per_head(y.unflatten(-1, (-1, 8))).flatten(-2).cumsum(1) * self.slopes
        return x + self.gain * self.mlp(y) + nn.functional.linear(x, self.twice.weight) / 10


@dataclass
class Plain(mpp.BlockPlugIn, tag="plain_block"):
    def build(self, cfg, layer):
        return PlainBlock(cfg.hidden_size)


@dataclass
class Mine(mpp.MLPPlugIn, tag="any_mlp"):
    """Builds what a test puts in `make`."""

    def build(self, cfg, layer):
        return type(self).make(cfg.hidden_size)


def train_with(block, dataset, folder, overrides):
    """A recipe's classes do not pickle, so each rank loads it."""
    exp = tiny_experiment(dataset, folder)
    exp.model_cfg.block = Plain() if block == "plain" else load_recipe("custom_block").model_cfg.block
    return mpp.lm_trainer.train(apply_overrides(exp, overrides)).compiled_graphs


@pytest.mark.parametrize(
    ("block", "settings", "first", "second"),
    [
        long_case("recipe", [], ZBV, [TP2]),
        ("recipe", [MUON, "model_cfg.block.every=1", "model_cfg.recompute=full"], [TP2, *ZBV], []),
        ("recipe", [LORA, "model_cfg.lora.dropout=0.2", "model_cfg.block.kernel_size=2", "num_layers=2"], [TP2], [PP2]),
        ("plain", [], ZBV, []),
        long_case("plain", [MUON], [], [PP2]),
        long_case("plain", [LORA, "model_cfg.lora.modules_to_save=[block.norm]"], ZBV, []),
    ],
    ids=["recipe", "recipe-muon", "recipe-lora", "plain", "plain-muon", "plain-lora"],
)
def test_a_block_matches_one_process_and_resumes_in_another_layout(
    ranks, dataset, tmp_path, block, settings, first, second
):
    """Four ranks, so that data parallelism takes what each layout leaves."""
    settings = [*settings, *FOUR_STEPS]
    train_with(block, dataset, tmp_path / "alone", settings)
    ranks.run(4, train_with, block, dataset, tmp_path / "split", [*settings, *first, "trainer_cfg.exit_at_iter=2"])
    ranks.run(4, train_with, block, dataset, tmp_path / "split", [*settings, *second])
    expected = read_metrics(tmp_path / "alone")
    assert len(expected) == 4 and expected[-1]["val_loss"] != pytest.approx(expected[1]["val_loss"], rel=3e-4)
    assert_same_curve(read_metrics(tmp_path / "split"), expected)


@pytest.mark.parametrize(("block", "layout", "graphs"), [("recipe", [TP2], 4), long_case("plain", ZBV, 2)])
def test_a_block_is_compiled_once_for_training_and_once_for_evaluation(ranks, dataset, tmp_path, block, layout, graphs):
    layers = 4 if layout == ZBV else 2  # one for each stage, and one of each kind
    short = [*FOUR_STEPS, "trainer_cfg.global_batch_size=4", f"model_cfg.num_layers={layers}"]
    train_with(block, dataset, tmp_path / "eager", short)
    compiled = [*short, *layout, "model_cfg.compile.backend=aot_eager"]
    assert ranks.run(2, train_with, block, dataset, tmp_path / "compiled", compiled) == [graphs] * 2
    assert_same_curve(read_metrics(tmp_path / "compiled"), read_metrics(tmp_path / "eager"))


def first_muon_step(weight):
    """In fp64: torch's Muon iterates in bf16, which moves such a small matrix's update by a tenth."""
    x = weight.grad.double() / weight.grad.norm()
    for _ in range(5):
        x = 3.4445 * x - 4.775 * x @ x.T @ x + 2.0315 * x @ x.T @ x @ x.T @ x
    return weight * (1 - OPTIM.lr * OPTIM.weight_decay) - OPTIM.lr * 0.2 * max(weight.shape) ** 0.5 * x


def test_a_plain_block_gets_the_updates_that_pytorch_gives_it():
    optim_cfg = replace(OPTIM, name="muon", clip_grad=None)
    model, ids = PackedModel(tiny_model(num_layers=1, block=Plain()), optim_cfg), random_batch(0)["input_ids"]
    start, block = weights_of(model), PlainBlock(32)
    block.load_state_dict({name.removeprefix("layers.0.block."): w for name, w in start.items()}, strict=False)
    assert block.gain == 0.5 and 0 < block.twice.weight.abs().max() <= 32**-0.5  # as their constructors start them
    hidden = nn.functional.rms_norm(block(start["embedding.weight"][ids]), [32], eps=1e-5)
    loss = nn.functional.cross_entropy((hidden @ start["head.weight"].T)[:, :-1].flatten(0, 1), ids[:, 1:].flatten())
    loss.backward()
    assert model.forward_backward([ids]).loss == pytest.approx(loss.item(), rel=1e-5)
    used = {f"layers.0.block.{name}": p for name, p in block.named_parameters() if p.grad is not None}
    gradients = gradients_of(model)
    torch.testing.assert_close({name: gradients[name] for name in used}, {name: p.grad for name, p in used.items()})

    torch.optim.AdamW([p for p in used.values() if p.ndim < 2], lr=OPTIM.lr, weight_decay=0).step()
    model.optimizer_step()
    for name, p in used.items():
        expected = first_muon_step(p) if p.ndim == 2 else p
        assert (weights_of(model)[name] - expected).norm() < 0.01 * (expected - start[name]).norm(), name


def test_the_recipes_block_keeps_to_its_documents_and_to_80_lines():
    assert len((ROOT / "recipes" / "custom_block.py").read_text().splitlines()) < 80
    model = PackedModel(tiny_model(block=load_recipe("custom_block").model_cfg.block))
    ids = random_batch(0, rows=1)["input_ids"]
    (packed,) = model.forward([{"input_ids": ids, "document_ids": torch.tensor([[0] * 7 + [1] * 2 + [0] * 7])}])
    torch.testing.assert_close(packed, torch.cat(model.forward(ids.split([7, 2, 7], dim=1)), dim=1))


@pytest.mark.parametrize("has_cache", [True, False])
def test_generation_gives_the_likeliest_tokens_of_the_training_forward(has_cache):
    cfg = tiny_model(sliding_window=3, block=None if has_cache else load_recipe("custom_block").model_cfg.block)
    model, lengths = PackedModel(cfg), []
    decoder = model.stages[0].module
    decoder.embedding.register_forward_pre_hook(lambda _, args: lengths.append(args[0].shape[1]))
    text = [5, 9, *itertools.islice(generate(decoder, [5, 9], Sampling(0, 0, VOCAB, 0)), 8)]
    assert lengths == ([2, *[1] * 7] if has_cache else list(range(2, 10)))
    assert model.forward([torch.tensor([text])])[0][0, 1:-1].argmax(-1).tolist() == text[2:]


class RunningMean(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.out = nn.Linear(width, width)

    def forward(self, x, pack):
        return self.out(x.cumsum(1) / (pack.positions[..., None] + 1))


@dataclass
class MeanFirst(mpp.MixerPlugIn, tag="mean_first"):
    def build(self, cfg, layer):
        return RunningMean(cfg.hidden_size) if layer == 0 else None


def test_a_mixer_trains_in_bf16_beside_experts_and_its_adapter_loads_again(tmp_path):
    cfg = tiny_model(
        num_layers=2, mixer=MeanFirst(), moe=MoEConfig(num_experts=4), lora=LoRAConfig(rank=4, save_dtype="float32")
    )
    model, batches = wake_adapters(PackedModel(cfg, OPTIM)), [random_batch(0)]
    assert model.stages[0].module.get_submodule("layers.0.attention.out.lora.o_proj")
    model.save_adapter(tmp_path / "adapter")
    again = PackedModel(replace(cfg, lora=LoRAConfig(adapter=str(tmp_path / "adapter"))))
    assert again.evaluate(batches) == model.evaluate(batches) != PackedModel(cfg).evaluate(batches)
    in_bf16 = PackedModel(replace(cfg, lora=None, params_dtype="bfloat16", hidden_dropout=0.1), OPTIM)
    before = in_bf16.evaluate(batches).loss
    in_bf16.forward_backward(batches)
    assert in_bf16.optimizer_step().success and in_bf16.evaluate(batches).loss < before


class Tables(nn.Module):
    """Buffers of several dtypes, one of them under three names, and a linear that its owner has added to."""

    def __init__(self, width):
        super().__init__()
        self.order, self.keeps = nn.Buffer(torch.randperm(width)), nn.Buffer(torch.arange(width) % 3 > 0)
        self.scale = nn.Buffer(torch.rand(width, dtype=torch.float64), persistent=False)
        self.out = nn.Linear(width, width)
        self.register_buffer("same_scale", self.scale)
        self.out.register_buffer("scale", self.scale)
        self.out.limit = 0.1
        self.out.register_forward_hook(lambda linear, _, y: y.clamp(max=linear.limit) * linear.scale.float())

    def forward(self, x):
        return self.out(x[..., self.order] * self.keeps * (self.scale + self.same_scale).float())


def test_buffers_and_hooks_work_as_in_pytorch_and_come_back_from_a_checkpoint(monkeypatch, tmp_path):
    monkeypatch.setattr(Mine, "make", Tables, raising=False)
    cfg, x = tiny_model(num_layers=1, mlp=Mine()), torch.randn(1, 5, 32)
    model = PackedModel(cfg)
    ours, plain = model.stages[0].module.get_submodule("layers.0.mlp"), Tables(32)
    plain.load_state_dict(ours.state_dict())
    assert ours.scale.all() and ours.scale.equal(ours.same_scale) and ours.scale.equal(ours.out.scale)
    torch.testing.assert_close(ours(x), plain(x))
    model.save_checkpoint(tmp_path / "saved")
    again = PackedModel(cfg, seed=5)
    again.load_checkpoint(tmp_path / "saved")
    assert again.evaluate([random_batch(0)]) == model.evaluate([random_batch(0)])


class Declared(mpp.DescribedModule):
    SUPPORTS = ("tp",)

    def __init__(self, width, inner=6, calls=1):
        super().__init__()
        self.calls, self.up = calls, mpp.Linear(width, inner, split="columns")
        self.down = mpp.Linear(inner, width, split="rows")

    def forward(self, x):
        return self.down(sum(self.up(x) for _ in range(self.calls)).relu())


class Priced(Declared):
    def cost(self, setting):
        return mpp.ModuleCost(multiplications=1_000_000, kept_bytes=77)


def mlp_cost(monkeypatch, make):
    monkeypatch.setattr(Mine, "make", make, raising=False)
    cfg = tiny_model(mlp=Mine()).resolved()
    return Outline(cfg).per_layer(CostSetting.of(cfg, 16), lambda cost: cost)[0]


def test_a_cost_is_declared_or_else_traced(monkeypatch):
    attention = 32 * (32 + 16 + 16 + 32)
    traced = mlp_cost(monkeypatch, lambda width: nn.Sequential(nn.Linear(width, 6), nn.ReLU(), nn.Linear(6, width)))
    assert (traced.multiplications, traced.selective_bytes) == (attention + 2 * 32 * 6, 6 * 4)
    declared = mlp_cost(monkeypatch, Priced)
    assert (declared.multiplications, declared.selective_bytes) == (attention + 1_000_000, 77)
    assert declared.gathered == declared.scattered == 2 * 32


def test_the_planner_offers_only_splits_that_a_block_supports(capsys):
    cli.main(["plan", "custom_block", "--gpus", "2", "--gpu", "H100", "--search", "vocab_size=256", "seq_len=4096"])
    offered = capsys.readouterr().out
    assert "tp=2" in offered and "cp=2" not in offered


class Bare(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.scale = torch.ones(width)

    def forward(self, x):
        return x * self.scale


class Branching(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


SHARED = nn.LayerNorm(32, device="meta")


@pytest.mark.parametrize(
    ("make", "settings", "message"),
    [
        (nn.LayerNorm, {"parallel": ParallelConfig(tp=2)}, "tp=2 cannot split layer 0: LayerNorm does not support it"),
        (Declared, {"parallel": ParallelConfig(cp=2)}, "cp=2 cannot split layer 0: Declared does not support it"),
        (lambda w: Declared(w, 7), {"parallel": ParallelConfig(tp=2)}, "width of layers.0.mlp.up.weight=7; use tp=1"),
        (lambda w: Declared(w, calls=2), {}, "Declared.up is a megatron_pp.Linear, which each forward must call once"),
        (Declared, {"lora": LoRAConfig(dropout=0.1)}, "lora.dropout cannot reach the adapter of Declared.down"),
        (lambda _: nn.Dropout(0.1), {}, "Dropout draws random numbers"),
        (lambda _: nn.BatchNorm1d(24), {}, "BatchNorm1d updates its buffer"),
        (lambda w: nn.Linear(w, 5), {}, "returns [1, 24, 5] for an input of [1, 24, 32]"),
        (Bare, {}, "Bare.scale is a bare tensor"),
        (lambda w: nn.LayerNorm(w, dtype=torch.cfloat), {}, "LayerNorm.weight is a parameter that model_cfg.params"),
        (lambda w: nn.GRU(w, w), {}, "GRU keeps its weights in memory of its own"),
        (lambda _: Branching(), {}, "Branching fails on a meta tensor"),
        (lambda _: SHARED, {}, "layers 0 and 1 share mlp.weight"),
        (lambda _: 1 / 0, {}, f"Mine.build for layer 0 failed at {__file__}, line"),
        (lambda _: torch.relu, {}, "Mine.build returned a builtin_function_or_method"),
        (nn.LayerNorm, {"moe": MoEConfig()}, "moe puts experts in layer 0, where LayerNorm takes their place"),
        (nn.LayerNorm, {"block": Plain()}, "layer 0 is a whole PlainBlock, so it has no place for model_cfg.mlp"),
        (lambda _: None, {"block": Plain(), "hidden_dropout": 0.1}, "hidden_dropout=0.1 acts on a block's mixer"),
        (lambda _: None, {"block": Plain(), "recompute": "selective"}, "recompute=selective acts on a block's"),
    ],
)
def test_what_cannot_be_honoured_is_refused_before_the_first_step(monkeypatch, make, settings, message):
    monkeypatch.setattr(Mine, "make", make, raising=False)
    assert message in error_of(PackedModel, tiny_model(mlp=Mine(), **copy.deepcopy(settings)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": "up"}, "names no parameter"),
        ({"name": "scale", "role": "matrix"}, "its shape [6] does not fit"),
        ({"name": "scale", "role": "table"}, "role='table'"),
        ({"name": "scale", "start": "ones"}, "use normal, residual, fan_in, log_decay_rate or a number"),
        ({"name": "scale", "split_dim": -1}, "count from 0"),
        ({"name": "scale", "fused": (2, 3)}, "add up to its 6 rows"),
    ],
)
def test_a_wrong_declaration_is_refused(arguments, message):
    module = Declared(4)
    module.scale = nn.Parameter(torch.ones(6))
    assert message in error_of(lambda: module.declare(**arguments))


def test_a_model_with_a_plug_in_is_not_exported_as_a_family_that_lacks_it():
    model = PackedModel(tiny_model(mixer=MeanFirst()))
    assert "the family llama cannot hold model_cfg.mixer=mean_first" in error_of(model.huggingface_weights)


def test_lora_is_refused_where_no_layer_has_a_linear(monkeypatch):
    monkeypatch.setattr(Plain, "build", lambda self, cfg, layer: nn.LayerNorm(32))
    assert "finds no linear to adapt" in error_of(PackedModel, tiny_model(block=Plain(), lora=LoRAConfig()))
