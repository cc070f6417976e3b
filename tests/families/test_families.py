import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from megatron_pp import Family, LoRAConfig, MoEConfig, PackedModel, cli
from megatron_pp.families.registry import config_for
from tests.families import made_up
from tests.helpers import (
    PP2,
    ROOT,
    assert_same_curve,
    error_of,
    random_batch,
    read_metrics,
    run,
    tiny_experiment,
    tiny_model,
    train,
)
from tests.references import save_reference


class River(nn.Module):
    """The made-up family's MLP, as its authors would have written it for transformers."""

    def __init__(self):
        super().__init__()
        self.source, self.mouth = nn.Linear(32, 40), nn.Linear(40, 32, bias=False)
        self.slopes = nn.Parameter(torch.rand(40))

    def forward(self, x):
        return self.mouth(nn.functional.prelu(self.source(x).transpose(1, 2), self.slopes).transpose(1, 2))


def save_otter(folder):
    model = save_reference(folder)
    for layer in model.model.layers:
        layer.mlp = River()
    save_file(
        {name.replace(".mlp.", ".river."): w for name, w in model.state_dict().items()}, folder / "model.safetensors"
    )
    config = json.loads((folder / "config.json").read_text())
    config |= {"model_type": "otter", "architectures": ["OtterForCausalLM"], "river_width": 40}
    (folder / "config.json").write_text(json.dumps(config))
    return model


def train_otter(exp):
    """Unpickling this function makes a rank import this file, and with it the family."""
    train(exp)


def test_a_family_from_outside_is_imported_trained_planned_and_exported(tmp_path, ranks, dataset, capsys, monkeypatch):
    reference, ids = save_otter(tmp_path / "theirs"), random_batch(0)["input_ids"]
    imported = PackedModel(tiny_model(pretrained=str(tmp_path / "theirs")))
    assert imported.model_cfg.family == "otter"
    torch.testing.assert_close(imported.forward([ids])[0], reference(ids).logits, atol=1e-4, rtol=0)

    settings = f"model_cfg.pretrained={tmp_path / 'theirs'}", "train_iters=5", "micro_batch_size=4"
    expected = run(tiny_experiment(dataset, tmp_path / "alone", *settings))
    parallel = tiny_experiment(dataset, tmp_path / "parallel", *settings, PP2, "model_cfg.parallel.tp=2")
    ranks.run(4, train_otter, parallel)
    assert expected[-1]["loss"] < expected[0]["loss"]
    assert_same_curve(read_metrics(tmp_path / "parallel"), expected)

    cli.main(["plan", str(tmp_path / "parallel" / "config.yaml"), "--gpus", "4", "--gpu", "H100"])
    assert f"{reference.num_parameters():,}" in capsys.readouterr().out

    export = ["export", str(tmp_path / "parallel"), str(tmp_path / "exported"), "--allow-wrong-serving"]
    monkeypatch.delitem(Family.registered, "otter")  # as in a process that has not imported it
    with pytest.raises(SystemExit):
        cli.main(export)
    assert "family=otter is not known" in capsys.readouterr().err
    cli.main([*export, "--plugins", made_up.__file__])
    config = json.loads((tmp_path / "exported" / "config.json").read_text())
    assert (config["architectures"], config["river_width"]) == (["OtterForCausalLM"], 40)
    weights = load_file(tmp_path / "exported" / "model.safetensors")
    reference.load_state_dict({name.replace(".river.", ".mlp."): weight for name, weight in weights.items()})
    imported.load_checkpoint(tmp_path / "parallel")
    torch.testing.assert_close(imported.forward([ids])[0], reference(ids).logits, atol=1e-4, rtol=0)


def test_lora_names_an_outside_familys_modules_as_its_files_do():
    model = PackedModel(tiny_model(family="otter", num_layers=1, lora=LoRAConfig(target_modules=["river.mouth"])))
    adapters = [name for name, _ in model.named_parameters() if ".lora." in name]
    assert adapters == [f"layers.0.mlp.down.lora.mouth.lora_{side}.weight" for side in "AB"]


@pytest.mark.parametrize(
    ("family", "flat"),
    [
        ("llama", {}),
        ("mistral", {"sliding_window": 5}),
        ("qwen2", {"qkv_bias": True}),
        ("qwen3", {"qk_norm": True}),
        ("mixtral", {"moe": MoEConfig(num_experts=4)}),
        ("qwen3_moe", {"qk_norm": True, "moe": MoEConfig(num_experts=4)}),
    ],
)
def test_naming_a_family_gives_the_model_of_its_flat_keys(tmp_path, family, flat):
    by_keys = PackedModel(tiny_model(num_layers=1, **flat))
    unimplied = {key: value for key, value in flat.items() if key not in ("qk_norm", "qkv_bias")}
    named = PackedModel(tiny_model(num_layers=1, family=family, **unimplied), init_weights=False)
    by_keys.save_checkpoint(tmp_path / "saved")
    named.load_checkpoint(tmp_path / "saved")
    assert named.evaluate([random_batch(0)]) == by_keys.evaluate([random_batch(0)])
    assert config_for(named.model_cfg) == config_for(by_keys.model_cfg)
    assert config_for(named.model_cfg)["model_type"] == family


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"family": "lama"}, "family=lama is not known; use llama, mistral, "),
        ({"family": "llama", "qk_norm": True}, "family=llama has qk_norm=False, not True"),
        ({"family": "mixtral"}, "family=mixtral needs experts"),
        ({"family": "qwen3", "moe": MoEConfig()}, "family=qwen3 has no experts"),
    ],
)
def test_a_family_that_the_keys_contradict_is_refused(settings, message):
    assert message in error_of(PackedModel, tiny_model(**settings))


def test_a_family_is_part_of_what_files_must_agree_with(tmp_path):
    save_reference(tmp_path / "llama")
    assert "a llama model" in error_of(PackedModel, tiny_model(pretrained=str(tmp_path / "llama"), family="qwen2"))
    PackedModel(tiny_model()).save_checkpoint(tmp_path / "saved")
    otter = PackedModel(tiny_model(family="otter"))
    assert "model_cfg.family is None there and otter here" in error_of(otter.load_checkpoint, tmp_path / "saved")


@pytest.mark.parametrize(("class_name", "name"), [("Mine", "glm4_moe"), ("Llama", "llama"), ("Mine", "gemma3")])
def test_a_recipes_family_cannot_have_the_name_of_a_builtin_one(class_name, name):
    before = dict(Family.registered)
    message = error_of(lambda: type(class_name, (Family,), {"__module__": "recipe"}, name=name))
    assert f"the family {class_name} has the name {name!r}, which a built-in family has" in message
    assert Family.registered == before


def test_two_families_of_recipes_cannot_share_a_name():
    assert "both have the name 'otter'" in error_of(lambda: type("Other", (Family,), {}, name="otter"))


def test_no_file_outside_families_names_a_familys_weights():
    theirs = re.compile(
        r"\b([qkvo]|gate|up|down|gate_up)_proj\b|self_attn|embed_tokens|lm_head|block_sparse_moe"
        r"|(?<!\bqk)_layernorm"  # qk_layernorm is a flag of Megatron-LM, and no weight
        r"|\.shared_experts|(?<![./])model\.(layers\.|norm\b)|mlp\.gate\b|inv_freq"
    )
    package = ROOT / "megatron_pp"

    def text_of(path):
        """Megatron's own names, which are the same for every family, share two words with theirs."""
        is_of_megatron = path.parent == package / "checkpoint" / "megatron"
        return re.sub(r"_layernorm|\.shared_experts", "", path.read_text()) if is_of_megatron else path.read_text()

    naming = {path.relative_to(package).parts[0] for path in package.rglob("*.py") if theirs.search(text_of(path))}
    assert naming == {"families"}
