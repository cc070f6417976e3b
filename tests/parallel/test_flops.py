"""The FLOP count, against PyTorch's counter on a plain model that computes no masked score."""

import itertools
from dataclasses import replace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from megatron_pp import LoRAConfig, PackedModel
from megatron_pp.device.accelerator import HOST
from megatron_pp.lora.modules import ProjectionAdapters
from megatron_pp.model.initialize import initialize
from megatron_pp.model.modules.layers import GroupedLinear
from megatron_pp.model.modules.pack import Pack
from megatron_pp.outline import Outline
from megatron_pp.packed_model import internals_of
from megatron_pp.parallel.cost_model.flops import FlopCount
from megatron_pp.train.loop import metrics
from tests.families.models import model_of
from tests.helpers import random_batch, run, tiny_experiment, tiny_model, tiny_moe, write_dataset


def query_by_query(q, k, v, documents, window, *_):
    shape, (q, k, v) = (
        (*q.shape[:-1], -1),
        (t.flatten(0, 1).repeat_interleave(q.shape[2] // t.shape[2], 1) for t in (q, k, v)),
    )
    outputs = []
    for start, end in itertools.pairwise(documents.starts.tolist()):
        for query in range(start, end):
            keys = slice(max(start, query + 1 - (window or end)), query + 1)
            chances = (q[query, :, None] @ k[keys].permute(1, 2, 0)).softmax(-1)
            outputs.append(chances @ v[keys].transpose(0, 1))
    return torch.stack(outputs).view(shape)


def expert_by_expert(linear, x, groups, *_):
    parts = groups.rows_of(x).tensor_split(groups.ends[:-1].tolist())
    rows = torch.cat([part @ each.T for part, each in zip(parts, linear.weight, strict=True)])
    y = rows[groups.places].sum(1) if groups.gives_tokens else rows
    return adapter_by_adapter(linear.lora, x, y, None, groups) if linear.lora else y


def adapter_by_adapter(adapters, x, y, *arguments):
    """Stacked adapters also multiply the zeros between their blocks, which the model does not need."""
    for adapter, (start, stop) in zip(adapters.values(), adapters._columns, strict=True):
        y = y + torch.nn.functional.pad(adapter(x, *arguments), (start, y.shape[-1] - stop))
    return y


def counted_by_pytorch(cfg, batch):
    model = Outline(cfg).stage()
    initialize(model, cfg, seed=0)
    for _, block in model.blocks():
        block.attention.core.kernel = query_by_query
    with pytest.MonkeyPatch.context() as patch, FlopCounterMode(display=False) as counter:
        patch.setattr(GroupedLinear, "forward", expert_by_expert)
        patch.setattr(ProjectionAdapters, "forward", adapter_by_adapter)
        model(batch["input_ids"], Pack.of(batch["document_ids"], HOST)).sum().backward()
    return counter.get_total_flops()


MODELS = {
    "dense": tiny_model(num_layers=2),
    "window": tiny_model(num_layers=2, sliding_window=3, tie_embeddings=True),
    "moe": tiny_moe(num_shared_experts=1, num_dense_layers=1),
    "mixed-windows": model_of("gemma3", "model_cfg.num_layers=3"),
    "latent": model_of("deepseek_v3", "model_cfg.num_layers=2"),
    "gated": model_of("qwen3_5_moe", "num_layers=1", "layer_types=[full_attention]", "linear_attention=None"),
    "lora": tiny_model(num_layers=2, lora=LoRAConfig(rank=4, modules_to_save=["lm_head", "embed_tokens"])),
    "upper-lora": tiny_model(lora=LoRAConfig(rank=4, target_modules=["layers.2.mlp.up_proj"]), tie_embeddings=True),
    "expert-lora": tiny_moe(LoRAConfig(rank=4, target_modules=["experts"])),
    "bypass": tiny_moe(LoRAConfig(rank=4, moe_lora_mode="perft_e")),
}


@pytest.mark.parametrize("documents", [1, 5])
@pytest.mark.parametrize("name", MODELS)
def test_the_count_equals_pytorchs(name, documents):
    cfg, batch = MODELS[name].resolved(), random_batch(0, documents=documents)
    model = PackedModel(cfg)
    model.evaluate([batch | {"targets": batch["input_ids"]}])
    expected = counted_by_pytorch(cfg, batch)
    assert FlopCount(cfg).of(*internals_of(model).passes.last_size) == expected
    assert (FlopCount(cfg).per_token(16) * 32 == expected) == (documents == 1)


def test_padding_is_not_counted():
    model, ids = PackedModel(tiny_model()), torch.zeros(2, 6, dtype=torch.int64)
    model.evaluate([{"input_ids": ids, "attention_mask": torch.tensor([[1] * 6, [0, 0, 1, 1, 0, 0]])}])
    assert internals_of(model).passes.last_size == (6 + 2, 21 + 3, 21 + 3, 5 + 1)


@pytest.mark.parametrize(("fused_loss", "rows"), [(True, 16), (False, 32)])
def test_the_head_counts_only_for_the_tokens_that_it_multiplies(fused_loss, rows):
    cfg, batch = tiny_model(fused_loss=fused_loss).resolved(), random_batch(0)
    model = PackedModel(cfg)
    model.evaluate([batch | {"targets": batch["input_ids"].where(torch.arange(16) >= 8, -100)}])
    assert (
        FlopCount(cfg).of(*internals_of(model).passes.last_size)
        == counted_by_pytorch(cfg, batch) - 6 * (32 - rows) * 32 * 64
    )


@pytest.mark.parametrize(("length", "window", "keys"), [(2, None, 1.5), (4000, 2, 31 / 16), (4000, None, 8.5)])
def test_mfu_counts_the_attention_that_is_done(length, window, keys, tmp_path, monkeypatch):
    monkeypatch.setattr(metrics, "peak_flops", lambda *_: 1.0)
    data = write_dataset(tmp_path / "data", [[1] * length] * (4000 // length))
    exp = tiny_experiment(data, tmp_path / "run", "train_iters=1", "val_fraction=0")
    exp.model_cfg = replace(exp.model_cfg, num_layers=1, sliding_window=window)
    (line,) = run(exp)
    # Attention, the MLP, and the head, which a document's last token skips for want of a target.
    weights = 32 * (64 + 32) + 3 * 32 * 48 + 32 * 64 * (1 - 1 / length)
    assert line["mfu"] / line["tokens_per_s"] == pytest.approx(6 * weights + 12 * 32 * keys, rel=2e-3)
