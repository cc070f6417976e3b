"""A name in `target_modules` or `modules_to_save` selects what it does in peft, or is refused."""

from dataclasses import replace

import peft
import pytest

from megatron_pp import ConfigError, LoRAConfig, PackedModel
from megatron_pp.experiment.model import resolve_model
from megatron_pp.lora.targets import Targets
from megatron_pp.outline import Outline
from tests.helpers import OPTIM, error_of, random_batch, run, tiny_experiment, tiny_model, tiny_moe, train
from tests.model.pretrained import first_layers
from tests.references import save_reference

A_LAYER = "model_cfg.lora={rank: 2, modules_to_save: [layers.1]}"


def trained_by_us(folder, lists):
    cfg = resolve_model(tiny_model(pretrained=str(folder), lora=LoRAConfig(rank=2, **lists)))
    outline = Outline(cfg)
    outline.targets.require_complete_modules()
    return {part.name for name in outline.trained for part in outline.stored_tensors(name)}


@pytest.mark.parametrize("family", ["qwen3", "qwen3.5"])
def test_every_ending_of_every_module_trains_what_peft_trains_or_is_refused(tmp_path, family):
    reference = save_reference(tmp_path, family, changes=first_layers(family, 3) | {"tie_word_embeddings": False})
    paths = [name.split(".") for name, _ in reference.named_modules() if name]
    paths = [path for path in paths if path[2:3] in ([], ["0"], ["1"])]
    endings = sorted({".".join(path[-count:]) for path in paths for count in (1, 2, 3) if "0" not in path[-count:]})
    accepted = set()
    for ending in endings:
        for lists in ({"target_modules": [ending]}, {"target_modules": ["2.mlp.up_proj"], "modules_to_save": [ending]}):
            try:
                ours = trained_by_us(tmp_path, lists)
            except ConfigError:
                continue
            if "modules_to_save" not in lists and ending.endswith(("attn", "mlp")):  # peft adapts no container
                linears = (name for name, module in reference.named_modules() if hasattr(module, "in_features"))
                lists["target_modules"] = [name for name in linears if f".{ending}." in name]
            theirs = peft.inject_adapter_in_model(peft.LoraConfig(r=2, **lists), type(reference)(reference.config))
            trained = (name for name, parameter in theirs.named_parameters() if parameter.requires_grad)
            assert ours == {name.replace(".modules_to_save", "").replace(".default", "") for name in trained}, lists
            accepted.add(ending)
    assert accepted >= {"q_proj", "1.self_attn", "norm", "lm_head", "1.input_layernorm", "q_norm"}


@pytest.mark.parametrize(
    ("lists", "message"),
    [
        ({"modules_to_save": ["layers.1"]}, "name layers.1.input_layernorm, .*layers.1.mlp.gate instead"),
        ({"modules_to_save": ["mlp"]}, "'mlp' holds model.layers.0.mlp.gate_proj, .* name mlp.gate instead"),
        ({"target_modules": ["mlp"]}, "not model.layers.1.mlp.experts.gate_proj; add mlp.experts"),
    ],
)
def test_a_name_that_would_select_a_part_of_its_module_is_refused(lists, message):
    cfg = tiny_moe(LoRAConfig(rank=2, **lists), num_dense_layers=1)
    with pytest.raises(ConfigError, match=message):
        PackedModel(cfg, OPTIM)
    model = PackedModel(replace(cfg, lora=LoRAConfig(rank=2, target_modules=["mlp", "mlp.experts"])), OPTIM)
    assert model.forward_backward([random_batch(0)]).loss > 0


def test_a_new_run_over_a_parent_is_refused_and_a_run_that_has_such_an_adapter_resumes(tmp_path, dataset):
    train(tiny_experiment(dataset, tmp_path / "base", "trainer_cfg.exit_at_iter=1"))
    settings = A_LAYER, f"checkpoint_cfg.init_from={tmp_path / 'base'}", "trainer_cfg.train_iters=3"
    assert "'layers.1' holds" in error_of(train, tiny_experiment(dataset, tmp_path / "new", *settings))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Targets, "require_complete_modules", lambda _: None)
        train(tiny_experiment(dataset, tmp_path / "old", *settings, "trainer_cfg.exit_at_iter=1"))
    assert [line["step"] for line in run(tiny_experiment(dataset, tmp_path / "old", *settings))] == [1, 2, 3]
