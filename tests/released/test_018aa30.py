"""What commit 018aa30 stored opens in full, and its runs resume under the commands that began them.

018aa30/write.py shows how that commit wrote the files and the expected values. Never write them again.
"""

import json
import logging
import re
import shutil
import tarfile
from dataclasses import asdict
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file

from megatron_pp import DataConfig, Experiment, LoRAConfig, MegatronPPModelConfig, PackedModel, cli
from megatron_pp.checkpoint.manifest import Manifest
from megatron_pp.config.schema.keys import flatten
from megatron_pp.data.loader.blended_dataset import Corpus, PlannedPhase
from megatron_pp.data.loader.loader_state import LoaderState
from megatron_pp.data.tokenize import token_cache
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.launch.recipes import load_plug_ins
from tests.data.test_corpus import open_corpus
from tests.data.test_text import documents_in
from tests.helpers import assert_same_curve, error_of, read_metrics
from tests.migrations.test_config import edit_manifest
from tests.sft.test_chat import tokens_and_masks

STORED = Path(__file__).parent / "018aa30"
WRITTEN_IN = "/tmp/fixture"

with tarfile.open(STORED / "files.tar.xz") as archive:
    EXPECTED = json.load(archive.extractfile("expected/values.json"))
RUNS = EXPECTED["runs"]
FOLDERS = {name: Path(run["folder"]) for name, run in RUNS.items()}
UNFINISHED = [name for name in RUNS if name not in ("finished", "rollback")]


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("018aa30")
    shutil.unpack_archive(STORED / "files.tar.xz", folder, filter="data")
    for recipe in ("small.py", "yarn.py"):
        shutil.copy(STORED / recipe, folder)
    return folder


@pytest.fixture(autouse=True)
def in_the_users_folder(unpacked, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(unpacked, tmp_path / "project"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # a folder that is gone looks like a hub name


def read_json(path):
    return json.loads(Path(path).read_text())


def assert_follows_its_curve(name):
    """A skipped step has no loss."""
    curves = read_metrics(FOLDERS[name]), RUNS[name]["curve"]
    assert_same_curve(*([{key: value or 0 for key, value in line.items()} for line in lines] for lines in curves))


def resume(name, *changes, steps_left=3, among_other_runs=False):
    """Runs the run's own command. It must go on in the same folder, as it did under that commit.

    Comparing the command with every stored run takes longer than its steps, so the others are removed unless asked for.
    """
    folders = set(FOLDERS.values()) - {FOLDERS["rollback"]}
    if not among_other_runs:
        for other in folders - {FOLDERS[name]}:
            shutil.rmtree(other, ignore_errors=True)
        folders &= {FOLDERS[name]}
    with mock.patch.object(
        PackedModel, "optimizer_step", autospec=True, side_effect=PackedModel.optimizer_step
    ) as step:
        cli.main(["train", *RUNS[name]["command"], *changes])
    assert set(Path("runs").glob("*/")) == folders
    assert step.call_count == steps_left
    assert_follows_its_curve(name)


def assert_has_all_of(found, expected):
    """`found` may have more fields."""
    if isinstance(expected, dict):
        assert expected.keys() <= found.keys()
        for key, value in expected.items():
            assert_has_all_of(found[key], value)
    elif isinstance(expected, list):
        for ours, theirs in zip(found, expected, strict=True):
            assert_has_all_of(ours, theirs)
    else:
        assert found == (pytest.approx(expected, rel=1e-4) if isinstance(expected, float) else expected)


@pytest.mark.parametrize("name", UNFINISHED)
def test_the_same_command_resumes_a_run_in_its_default_folder_and_then_finds_it_finished(name):
    resume(name, among_other_runs=True)
    resume(name, steps_left=0)


def test_a_run_that_stored_the_apex_backends_resumes_in_its_default_folder(capsys):
    edit_manifest(FOLDERS["changed_lr"] / "checkpoints" / "step_3", {"norm_backend": "apex"}, {"backend": "apex"})
    resume("changed_lr")
    printed = capsys.readouterr().out
    assert "kernels.norm apex -> auto" in printed and "kernels.update apex -> auto" in printed


def test_a_finished_run_stays_finished():
    resume("finished", steps_left=0, among_other_runs=True)
    assert [path.name for path in (FOLDERS["finished"] / "checkpoints").glob("step_*")] == ["step_6"]


@pytest.mark.parametrize(
    ("name", "gone"), [("lora", "mixture"), ("yarn", "llama"), ("init_from", "parent"), ("reference", "parent")]
)
def test_a_run_resumes_once_its_starting_weights_are_gone(name, gone):
    shutil.rmtree(gone)
    resume(name, among_other_runs=True)


@pytest.mark.parametrize(
    ("name", "recorded"),
    [
        ("init_from", {"rope_theta": 10000.0}),  # its parent has 3
        ("yarn", {"rope_scaling": None}),
        ("lora", {"moe.aux_loss_coeff": 0.01, "lora.save_dtype": "bfloat16"}),
    ],
)
def test_a_resumed_run_keeps_the_values_that_a_new_one_would_not_get(name, recorded):
    resume(name, "exit_at_iter=6")
    model_cfg = flatten(Manifest.read(FOLDERS[name] / "checkpoints" / "step_6").model_cfg)
    assert {key: model_cfg[key] for key in recorded} == recorded
    if name == "lora":
        adapter = load_file(FOLDERS[name] / "adapters" / "step_6" / "adapter_model.safetensors")
        assert {tensor.dtype for tensor in adapter.values()} == {torch.bfloat16}


def test_config_files():
    load_plug_ins(["small.py"])
    for name, folder in FOLDERS.items():
        expected, found = flatten(RUNS[name]["config"]), flatten(asdict(Experiment.from_yaml(folder / "config.yaml")))
        assert expected.pop("model_cfg.norm_backend") == expected.pop("optim_cfg.backend") == "torch"
        assert len(expected) > 100 and {key: found[key] for key in expected} == expected


@pytest.mark.parametrize("name", ["init_from", "lora", "yarn"])
def test_a_run_resumes_from_its_config_file(name):
    cli.main(["train", str(FOLDERS[name] / "config.yaml"), "exit_at_iter=None"])
    assert_follows_its_curve(name)


def assert_same_logits(found, folder):
    torch.testing.assert_close(found, load_file("expected/logits.safetensors")[str(folder)], rtol=1e-4, atol=1e-4)


IDS = torch.arange(16)[None]
CHECKPOINTS = {
    "full": "parent/checkpoints/step_6",
    "average": "average",
    "reference": f"{FOLDERS['reference']}/checkpoints/reference",
    "lora": f"{FOLDERS['lora']}/checkpoints/step_3",
}


@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_a_checkpoint_gives_its_logits_and_its_tokenizer(kind):
    model = PackedModel(Manifest.read(Path(folder := CHECKPOINTS[kind])).saved_model_cfg(), init_weights=False)
    model.load_checkpoint(folder, weights_only=True)
    assert_same_logits(model.forward([IDS])[0], folder)

    for source in ("words", "mixture"):
        shutil.rmtree(source)
    cli.main(["export", folder, "exported", "--dtype=float32"])
    assert_same_logits(transformers.AutoModelForCausalLM.from_pretrained("exported")(IDS).logits, folder)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained("exported")
    assert tokenizer.encode("av ez </s>") == [2, 26, 0] and "<assistant>" in tokenizer.chat_template


def test_a_run_on_token_files_can_be_given_the_tokenizer_that_they_record(capsys):
    """Its embedding ends at the data's highest id, so it has 27 rows for the tokenizer's 29 tokens."""
    with pytest.raises(SystemExit):
        cli.main(["export", str(FOLDERS["token_files"]), "exported", "--tokenizer=reversed_words"])
    assert "name the tokenizer that made the training data" in capsys.readouterr().err
    cli.main(["export", str(FOLDERS["token_files"]), "exported", "--tokenizer=words"])
    assert transformers.AutoTokenizer.from_pretrained("exported").encode("av ez") == [2, 26]
    capsys.readouterr()
    cli.main(["generate", str(FOLDERS["token_files"]), "--tokenizer=words", "--prompt=av ez", "--max-new-tokens=2"])
    assert capsys.readouterr().out.startswith("av ez")


def test_an_adapter():
    lora = LoRAConfig(adapter=str(FOLDERS["lora"] / "adapters" / "step_3"))
    model = PackedModel(MegatronPPModelConfig(pretrained="mixture", lora=lora, params_dtype="float32", compile=None))
    assert_same_logits(model.forward([IDS])[0], lora.adapter)


def with_masks(stored):
    return list(zip(stored["documents"], stored["masks"], strict=True))


def test_a_loss_mask():
    assert tokens_and_masks("masked") == with_masks(EXPECTED["masked"])


def test_a_tokenizer_record():
    corpus = open_corpus("masked", tokenizer="words", seq_len=64)
    assert_has_all_of(json.loads(corpus.datasets[0].record.to_json()), read_json("masked.tokenizer"))
    assert "tokenized with words" in error_of(lambda: open_corpus("masked", tokenizer="reversed_words", seq_len=64))


@pytest.mark.parametrize("name", EXPECTED["cache"])
def test_a_token_cache(name, caplog):
    caplog.set_level(logging.INFO)
    stored, file = EXPECTED["cache"][name], Path(name).resolve()
    # An entry's name comes from its file's path and time, so the stored one gets the name that it would have here.
    version, _, *rest = stored["key"]
    key = json.dumps([version, [[str(file), file.stat().st_size, file.stat().st_mtime_ns]], *rest])
    entry = Path("cache", stored["entry"])
    entry.rename(entry.with_name(token_cache._digest(key) + entry.name[32:]))
    of_its_own_run = LoaderState(is_strict=False)
    Corpus([PlannedPhase(0, DataConfig(paths=[name], cache_dir="cache"))], None, 0, Mesh.alone(), of_its_own_run)
    assert "tokenizing" not in caplog.text
    if stored["masks"]:
        assert tokens_and_masks(name, cache_dir="cache") == with_masks(stored)
    else:
        assert documents_in(name, cache_dir="cache") == stored["documents"]
    assert ("tokenizing" in caplog.text) == bool(stored["masks"])  # a new run applies today's rules to chats


def test_the_cache_of_ranges_from_urls():
    """The store's file keeps its size and version, so only the cache still has the tokens."""
    tokens = Path("store/text.bin")
    tokens.write_bytes(bytes(tokens.stat().st_size))
    resume("url")


def printed_now_and_then(name, capsys):
    cli.main(EXPECTED["outputs"][name]["command"])
    return capsys.readouterr().out, EXPECTED["outputs"][name]["printed"]


def test_a_steps_data_as_json(capsys):
    found, expected = ([json.loads(line) for line in it.splitlines()] for it in printed_now_and_then("data", capsys))
    assert len(expected) == 4
    assert_has_all_of(found, expected)


@pytest.mark.parametrize("name", EXPECTED["evaluations"])
def test_the_output_of_eval(name):
    cli.main([*EXPECTED["evaluations"][name], "--output=scores.json"])
    expected = read_json(f"expected/{name}.json")
    expected["checkpoint"] = expected["checkpoint"].replace(WRITTEN_IN, str(Path.cwd()))
    assert_has_all_of(read_json("scores.json"), expected)


@pytest.mark.parametrize("name", ["report", "report_of_rollback"])
def test_the_report_of_starts_and_rollbacks(name, capsys):
    local_time = r"\d{4}-\d\d-\d\d \d\d:\d\d"
    found, expected = (re.sub(local_time, "", text) for text in printed_now_and_then(name, capsys))
    assert found == expected


def test_a_resume_adds_to_the_stored_starts():
    path = FOLDERS["changed_lr"] / "starts.json"
    (stored,) = read_json(path)["starts"]
    resume("changed_lr")
    first, second = read_json(path)["starts"]
    assert_has_all_of(first, stored)
    assert second["ending"] == "finished"


def test_a_rollback_that_no_checkpoint_knows_of_still_skips_its_steps():
    resume("rollback", "rollback_on_spike=false", steps_left=5)


def test_the_record_of_layouts():
    path = FOLDERS["auto_layout"] / "layout.json"
    stored = read_json(path)
    resume("auto_layout")
    found = read_json(path)
    assert_has_all_of(found["choices"][0], stored["choices"][0])
    assert_has_all_of(found["out_of_memory"], stored["out_of_memory"])


def test_a_kernel_record_is_replaced_by_a_new_check():
    folder = FOLDERS["pinned_kernel"] / "kernels"
    (stored,) = folder.iterdir()
    assert read_json(stored)["format_version"] == 1
    resume("pinned_kernel", "exit_at_iter=6")
    (new,) = set(folder.iterdir()) - {stored}
    # A record's name covers the kernels' code. Even under today's name, the stored one must do no harm.
    stored.replace(new)
    resume("pinned_kernel", steps_left=0)
    assert read_json(new)["trials"]


@pytest.mark.parametrize("folder_is_lost", [False, True])
def test_a_mirror_stays_its_runs(folder_is_lost):
    run_id = read_json("mirror/mirror.json")["run_id"]
    if folder_is_lost:
        shutil.rmtree(FOLDERS["mirror"])
    resume("mirror")
    assert read_json("mirror/mirror.json")["run_id"] == read_json(FOLDERS["mirror"] / "mirror.json")["run_id"] == run_id
    assert Manifest.read(Path("mirror/checkpoints/step_6")).updates == 6
