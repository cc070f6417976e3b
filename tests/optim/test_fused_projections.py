"""An optimizer that takes whole matrices gets each projection alone, however a family's weights fuse them."""

from dataclasses import dataclass, replace

import pytest
import torch

from megatron_pp import LoRAConfig, OptimConfig, OptimizerPlugIn, PackedModel, ParallelConfig
from megatron_pp.parallel.zero.state_chunks import shard_chunks
from tests.helpers import random_batch, under_their_names
from tests.model.pretrained import save_two_layers, without_balancing
from tests.references import BEYOND_LLAMA

LR = 0.5


def orthogonalised(matrix):
    """Five Newton-Schulz steps, applied to the singular values."""
    left, values, right = torch.linalg.svd(matrix.double(), full_matrices=False)
    values = values / values.norm()
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return (0.2 * max(matrix.shape) ** 0.5 * left * values @ right).float()


@dataclass
class Orthogonal(OptimizerPlugIn, tag="test_orthogonal"):
    whole_matrices = True

    def build(self, cfg):
        return lambda weight, grad, state, lr, *_: weight.sub_(lr * (orthogonalised(grad) if grad.ndim == 2 else grad))


def rows_of_projections(name, height, config):
    """Cuts the row numbers of a stored matrix as transformers' forward cuts its output."""
    rows, leaf = torch.arange(height), name.removesuffix(".weight").removesuffix(".lora_B").rpartition(".")[2]
    if leaf == "gate_up_proj":
        return rows[::2], rows[1::2]
    if leaf == "kv_a_proj_with_mqa":
        return rows.split([config.kv_lora_rank, config.qk_rope_head_dim])
    if leaf == "kv_b_proj":
        return rows.view(config.num_attention_heads, -1).split([config.qk_nope_head_dim, config.v_head_dim], -1)
    if leaf == "q_proj" and "linear_attention" in (getattr(config, "layer_types", None) or ()):
        return rows.view(-1, 2 * config.head_dim).chunk(2, -1)
    if leaf in ("in_proj_qkv", "in_proj_qkvz", "in_proj_ba"):
        heads, keys = config.linear_num_key_heads, config.linear_key_head_dim
        values = config.linear_value_head_dim * config.linear_num_value_heads // heads
        if leaf == "in_proj_qkv":
            return rows.split([heads * keys, heads * keys, heads * values])
        by_head = rows.view(heads, -1)
        return by_head.chunk(2, -1) if leaf == "in_proj_ba" else by_head.split([keys, keys, values, values], -1)
    return [rows]


@torch.no_grad()
def gradients_and_updates(cfg, optim_cfg):
    """This rank's chunks of both. The gradient is noise, so that every matrix has full rank."""
    model = PackedModel(cfg, optim_cfg)
    with torch.enable_grad():
        model.forward_backward([random_batch(0)])
    buckets, noise = model._model.trained_buckets, torch.Generator().manual_seed(model.mesh.rank)
    for bucket in buckets:
        bucket.own_grads.normal_(generator=noise)
        bucket.own_weights.zero_()
    gradients = [chunk for bucket in buckets for chunk in shard_chunks("", bucket, bucket.own_grads.clone())]
    model.optimizer_step()
    updates = [chunk for bucket in buckets for chunk in shard_chunks("", bucket, bucket.own_weights / -LR)]
    return model.model_cfg, gradients, updates


def joined(chunks, cfg):
    tensors = {}
    for chunk in chunks:
        tensors.setdefault(chunk.name, torch.full(chunk.shape, torch.nan))[chunk.region] = chunk.values
    return under_their_names(tensors, cfg)


MUON = OptimConfig(name="muon", lr=LR, clip_grad=None)
PLUG_IN = OptimConfig(optimizer=Orthogonal(), lr=LR, clip_grad=None)
LORA = LoRAConfig(rank=3)
FAMILIES = ["llama", "mixtral", "qwen3-moe", *BEYOND_LLAMA]


@pytest.mark.parametrize(
    ("family", "lora", "optim_cfg", "layout"),
    [
        *((family, lora, MUON, {}) for family in FAMILIES for lora in (None, LORA)),
        ("gpt-oss", None, MUON, {"ep": 2, "tp": 2}),
        ("gpt-oss", LORA, PLUG_IN, {"zero": 3}),
        ("qwen3-next", None, PLUG_IN, {"tp": 2, "cp": 2}),
        ("qwen3-next", LORA, MUON, {"tp": 2, "pp": 2}),
        ("deepseek-v3", None, MUON, {"tp": 2, "zero": 2}),
    ],
)
def test_each_projection_is_orthogonalised_alone(tmp_path, ranks, family, lora, optim_cfg, layout):
    config = save_two_layers(tmp_path, family, tie_word_embeddings=False).config
    cfg = without_balancing(tmp_path, lora=lora)
    cfg = replace(cfg, parallel=ParallelConfig(grad_bucket_size=3000, **layout))
    results = ranks.run(4 if layout else 1, gradients_and_updates, cfg, optim_cfg)
    gradients, updates = (joined([chunk for own in results for chunk in own[i]], results[0][0]) for i in (1, 2))
    matrices = [name for name, each in gradients.items() if each.ndim == 2 and ("proj" in name or "experts." in name)]
    assert len(matrices) >= 2 * 7
    for name in matrices:
        for rows in rows_of_projections(name, len(gradients[name]), config):
            found, expected = updates[name][rows.flatten()], orthogonalised(gradients[name][rows.flatten()])
            assert (found - expected).norm() < 1e-3 * expected.norm(), name
