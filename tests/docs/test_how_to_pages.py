"""Runs the Python examples of the how-to pages, each of which asserts what its page claims."""

import pytest
import torch
import transformers

from megatron_pp import Family, PackedModel
from megatron_pp.config.schema.plugins import PlugIn
from tests.docs.doc_commands import HAVE_THEIR_OWN_TESTS, code_blocks
from tests.helpers import ROOT, VOCAB, random_batch, tiny_model

HOW_TO = [page for page in sorted(ROOT.glob("docs/how-to/*.md")) if page.name not in HAVE_THEIR_OWN_TESTS]
PAGES = [*HOW_TO, ROOT / "docs" / "reference" / "plugins.md"]


@pytest.fixture(autouse=True)
def forget_what_the_examples_register(monkeypatch):
    for kind in (Family, *PlugIn.__subclasses__()):
        monkeypatch.setattr(kind, "registered", dict(kind.registered))


def examples_of(page):
    return code_blocks(page.read_text(), "python")


def run_examples(page):
    for example in examples_of(page):
        exec(example, {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run_and_their_assertions_hold(page):
    assert examples_of(page) and all("assert " in example for example in examples_of(page))
    run_examples(page)


def test_the_example_family_computes_what_transformers_does(tmp_path):
    run_examples(ROOT / "docs" / "how-to" / "family.md")
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    torch.manual_seed(0)
    theirs = transformers.ArceeForCausalLM(transformers.ArceeConfig(vocab_size=VOCAB, initializer_range=0.2, **sizes))
    theirs.save_pretrained(tmp_path)
    ours, ids = PackedModel(tiny_model(pretrained=str(tmp_path))), random_batch(0)["input_ids"]
    torch.testing.assert_close(ours.forward([ids])[0], theirs(ids).logits, atol=1e-4, rtol=1e-4)
