from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from megatron_pp import LoRAConfig, PackedModel, ParallelConfig, cli
from tests.helpers import OPTIM, error_of, random_batch, tiny_model, tiny_moe

BF16 = {"params_dtype": "bfloat16"}


def train_stream_and_save(cfg, dtype, folder):
    model = PackedModel(cfg, OPTIM)
    for step in range(2):
        model.forward_backward([random_batch(step), random_batch(9)])
        model.optimizer_step()
    model.save_checkpoint(folder)
    model.offload_state()
    return list(model.huggingface_weights(dtype))


@pytest.mark.parametrize(
    ("cfg", "layout", "dtype"),
    [
        (tiny_model(tie_embeddings=True, vocab_size=67, **BF16), {"pp": 2, "tp": 2}, None),
        (
            tiny_model(qk_norm=True, qkv_bias=True, **BF16),
            {"pp": 2, "layer_split": [0.5, 1, 2, 0.5], "schedule": "zbv"},
            "float32",
        ),
        (tiny_moe(LoRAConfig(rank=4, modules_to_save=["norm"])), {"ep": 2, "tp": 2}, None),
    ],
    ids=["tied", "master-weights", "mixtral-lora"],
)
def test_every_rank_gets_the_tensors_of_an_export(tmp_path, ranks, cfg, layout, dtype):
    cfg = replace(cfg, parallel=ParallelConfig(**layout))
    results = ranks.run(4, train_stream_and_save, cfg, dtype, tmp_path / "saved")
    cli.main(["export", str(tmp_path / "saved"), str(tmp_path / "exported"), *(["--dtype", dtype] if dtype else [])])
    exported = load_file(tmp_path / "exported" / "model.safetensors")
    for streamed in results:
        assert len(streamed) == len(exported)
        torch.testing.assert_close(dict(streamed), exported, atol=0, rtol=0)


def test_what_an_export_refuses_is_refused_before_the_first_tensor():
    assert "bypasses the experts" in error_of(
        PackedModel(tiny_moe(LoRAConfig(moe_lora_mode="perft_s"))).huggingface_weights
    )
    balanced = PackedModel(tiny_moe(bias_update_rate=0.1), OPTIM)
    balanced.forward_backward([random_batch(0)])
    balanced.optimizer_step()
    assert "selection biases" in error_of(balanced.huggingface_weights)
