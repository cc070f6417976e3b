"""A real pretrained model, from the hub, on real text."""

import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download

from megatron_pp import DataConfig, cli
from tests.checkpoint.test_huggingface import assert_export_gives_our_logits
from tests.data.test_corpus import open_corpus
from tests.helpers import PP2, run, shared_data, tiny_experiment
from tests.references import load_reference

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.long
def test_smollm2_imports_under_pp2_trains_and_exports(tmp_path, ranks):
    text = shared_data("tinyshakespeare.txt")
    try:
        hf_hub_download(NAME, "model.safetensors")
    except Exception as error:
        pytest.skip(f"the hub does not serve {NAME}: {error}")
    overrides = "trainer_cfg.train_iters=2", "trainer_cfg.global_batch_size=2", "trainer_cfg.eval_interval=0"
    exp = tiny_experiment(text, tmp_path / "run", PP2, f"model_cfg.pretrained={NAME}", "optim_cfg.lr=1e-4", *overrides)
    exp.data_cfg = DataConfig(paths=[str(text)], seq_len=128, val_fraction=0)
    metrics = run(exp, ranks, 2)

    (batch,) = open_corpus(text, tokenizer=NAME, seq_len=128, seed=exp.trainer_cfg.seed).train_batch(0, 2, 2)
    ids, tokenizer = batch["input_ids"], transformers.AutoTokenizer.from_pretrained(NAME)
    assert tokenizer.decode(ids[0]) in text.read_text()
    with torch.no_grad():
        original = load_reference(NAME)(ids).logits
        expected = torch.nn.functional.cross_entropy(original.flatten(0, 1), batch["targets"].flatten())
        assert metrics[0]["loss"] == pytest.approx(expected.item(), abs=1e-3)

        cli.main(["export", str(tmp_path / "run"), str(tmp_path / "exported")])
        assert_export_gives_our_logits(tmp_path / "run", tmp_path / "exported", ids)
        assert not torch.allclose(load_reference(tmp_path / "exported")(ids).logits, original, atol=1e-2)
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path / "exported")
    assert exported("To be").input_ids == tokenizer("To be").input_ids
    assert exported.chat_template == tokenizer.chat_template
