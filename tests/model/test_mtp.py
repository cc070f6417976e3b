"""Multi-token prediction, against transformers' own prediction layers."""

import logging
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpModel

from megatron_pp import MTPConfig, PackedModel, cli
from tests.checkpoint.test_huggingface import edit_config, tensors_in
from tests.families.models import model_of
from tests.helpers import (
    OPTIM,
    PP2,
    assert_same_curve,
    error_of,
    gradients_of,
    random_batch,
    run,
    tiny_experiment,
    tiny_model,
    under_their_names,
    weights_of,
)
from tests.model.pretrained import without_balancing
from tests.references import moved_off_its_start, one_tensor_an_expert, save_reference

BATCH = random_batch(0)


def as_published(tensors):
    """transformers' names of prediction layers, as DeepSeek-V3's folder has them after four layers."""
    renamed = {}
    for name, tensor in tensors.items():
        if name.startswith("layers."):
            _, depth, rest = name.replace("mtp_block.", "").replace("post_norm", "shared_head.norm").split(".", 2)
            renamed[f"model.layers.{4 + int(depth)}.{rest}"] = tensor
    return one_tensor_an_expert(renamed)


def save_with_mtp(folder, depth):
    main = save_reference(folder, "deepseek-v3", changes={"num_nextn_predict_layers": depth})
    further = MtpModel(main, depth)
    moved_off_its_start(further.layers)
    tensors = load_file(folder / "model.safetensors") | as_published(further.state_dict())
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    return main, further


@pytest.mark.parametrize("own_loss", [False, True])
def test_losses_and_gradients_of_packed_documents_match_transformers_on_each_alone(tmp_path, own_loss):
    (main, further), lengths = save_with_mtp(tmp_path, 2), [9, 2, 13]
    ids, losses = random_batch(0, length=sum(lengths))["input_ids"], [[], [], []]
    for document in ids.split(lengths, dim=1):
        hidden = main.model(document, use_cache=False).last_hidden_state
        for ahead in range(min(3, document.shape[1] - 1)):
            if ahead:
                positions = torch.arange(ahead, document.shape[1])[None]
                hidden = further.forward_layer(ahead - 1, hidden[:, :-1], positions, None, document[:, ahead:])
            logits, targets = main.lm_head(hidden[:, :-1]), document[:, ahead + 1 :]
            losses[ahead].append(torch.nn.functional.cross_entropy(logits.mT, targets, reduction="none"))
    loss, *of_depths = (torch.cat(each, dim=1).mean() for each in losses)
    (loss + 0.3 * sum(of_depths) / 2).backward()

    cfg = without_balancing(tmp_path, mtp=MTPConfig(num_layers=2, loss_coeff=0.3))
    batch = {"input_ids": ids, "document_ids": torch.repeat_interleave(torch.tensor(lengths)).expand_as(ids)}
    model, options = (
        PackedModel(cfg, OPTIM),
        {"logprob_loss_fn": lambda logprobs, _: -logprobs.sum()} if own_loss else {},
    )
    assert model.forward_backward([batch], **options).loss == pytest.approx(loss.item(), rel=1e-5)
    assert model.mtp_loss == pytest.approx(sum(of_depths).item() / 2, rel=1e-5)
    assert model.evaluate([batch]).loss == pytest.approx(loss.item(), rel=1e-5)
    expected = one_tensor_an_expert({name: each.grad for name, each in main.named_parameters()})
    expected |= as_published({name: each.grad for name, each in further.named_parameters()})
    torch.testing.assert_close(under_their_names(gradients_of(model), model.model_cfg), expected, atol=1e-5, rtol=1e-4)


def test_a_masked_token_is_no_target_but_is_still_an_input():
    def mtp_loss(ids):
        model = PackedModel(tiny_model(mtp=MTPConfig()), OPTIM)
        model.forward_backward([{"input_ids": torch.tensor([ids]), "targets": torch.tensor([[-100, -100, 7, -100]])}])
        return model.mtp_loss

    assert mtp_loss([1, 2, 3, 7]) == mtp_loss([1, 2, 3, 9]) != mtp_loss([1, 2, 4, 7])


@pytest.mark.parametrize("layout", [[], ["model_cfg.tie_embeddings=true", "model_cfg.fused_loss=false"]])
def test_the_embedding_at_both_ends_of_a_pipeline_matches_one_process(tmp_path, dataset, ranks, layout):
    model = "model_cfg.mtp.num_layers=2", "trainer_cfg.train_iters=3", "model_cfg.parallel.grad_bucket_size=1", *layout
    model = *model, "model_cfg.num_layers=2"
    expected = run(tiny_experiment(dataset, tmp_path / "alone", *model))
    split = tiny_experiment(dataset, tmp_path / "split", *model, PP2, "model_cfg.parallel.schedule=1f1b")
    assert_same_curve(run(split, ranks, 4), expected)


def test_a_folder_imports_with_or_without_its_prediction_layers_and_says_which(tmp_path, caplog):
    def imported(**more):
        caplog.clear()
        with caplog.at_level(logging.INFO, "megatron_pp"):
            return PackedModel(tiny_model(pretrained=str(tmp_path), **more))

    save_reference(tmp_path, "deepseek-v3")
    expected = imported().forward([BATCH])[0]
    assert "declares multi-token prediction (MTP) without its weights" in caplog.text
    drawn = weights_of(imported(mtp=MTPConfig()))["layers.4.projection.weight"]
    assert "0 of the 1 layers of model_cfg.mtp; the others start from the seed" in caplog.text and drawn.std() > 0.05

    save_with_mtp(tmp_path, 1)
    without = imported()
    assert "tensors of multi-token prediction (MTP) are left out; set model_cfg.mtp" in caplog.text
    assert without.model_cfg.mtp is None and torch.equal(without.forward([BATCH])[0], expected)
    edit_config(tmp_path, num_nextn_predict_layers=0)
    assert "unexpected tensor model.layers.4." in error_of(imported)


@pytest.mark.parametrize(("name", "projection"), [("qwen3_next", "mtp.fc"), ("glm4_moe", "model.layers.4.eh_proj")])
def test_prediction_layers_survive_an_export_and_an_import(tmp_path, name, projection):
    model = PackedModel(model_of(name, "model_cfg.mtp=true"), OPTIM, seed=5)
    model.forward_backward([BATCH])
    model.optimizer_step()
    model.save_checkpoint(tmp_path / "saved")
    cli.main(["export", str(tmp_path / "saved"), str(tmp_path / "out")])
    assert f"{projection}.weight" in tensors_in(tmp_path / "out")
    again = PackedModel(tiny_model(pretrained=str(tmp_path / "out"), mtp=MTPConfig()))
    torch.testing.assert_close(weights_of(again), weights_of(model), atol=0, rtol=0)
    torch.testing.assert_close(dict(again.huggingface_weights()), tensors_in(tmp_path / "out"), atol=0, rtol=0)


def test_weights_move_between_models_with_and_without_it_and_a_resume_does_not(tmp_path):
    plain = PackedModel(tiny_model(), seed=1)
    plain.save_checkpoint(tmp_path / "plain")
    longer = PackedModel(replace(plain.model_cfg, mtp=MTPConfig()), init_weights=False)
    assert "mtp.num_layers is 0 there and 1 here" in error_of(longer.load_checkpoint, tmp_path / "plain")
    longer.load_checkpoint(tmp_path / "plain", weights_only=True)
    assert (
        longer.evaluate([BATCH]) == plain.evaluate([BATCH]) and weights_of(longer)["layers.4.projection.weight"].any()
    )
    longer.save_checkpoint(tmp_path / "longer")
    (back := PackedModel(tiny_model())).load_checkpoint(tmp_path / "longer", weights_only=True)
    assert back.evaluate([BATCH]) == plain.evaluate([BATCH])
