"""Follows docs/how-to/multi_phase_pretraining.md, and then stops, resumes and branches its run under other layouts."""

import contextlib
import json
import math
import re
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

import megatron_pp
from megatron_pp import lm_trainer, load_recipe
from megatron_pp.config.overrides.apply import apply_overrides
from tests.docs.doc_commands import (
    NO_MONITORING,
    as_invocation,
    code_blocks,
    output_in,
    output_of_script,
    save_python_files,
    shell_commands_in,
    words_of,
)
from tests.helpers import ROOT, assert_same_curve, read_metrics, recording_batches

PAGE = (ROOT / "docs" / "how-to" / "multi_phase_pretraining.md").read_text()
TRACED = "compile.backend=eager"  # the same graphs, without the minutes that generating their code takes


@pytest.fixture(scope="module")
def campaign(tmp_path_factory, ranks):
    """Follows the page, and returns its folder and the output of each command."""
    folder, outputs = tmp_path_factory.mktemp("campaign"), []
    save_python_files(PAGE, folder)
    make_data, *commands = map(words_of, shell_commands_in(PAGE))
    output_of_script(make_data[1], folder)
    for processes, arguments in map(as_invocation, commands):
        if arguments[0] == "train":
            # Only the first run's graphs are counted.
            arguments += [TRACED if not outputs else "compile=None", *NO_MONITORING]
        outputs.append(ranks.run(processes, output_in, folder, arguments)[0])
    return folder, outputs


def train_in(folder, *overrides):
    """Returns the batches that this rank trained on, if it is the first rank of its data-parallel replica."""
    with contextlib.chdir(folder), recording_batches() as steps:
        mesh = lm_trainer.train(apply_overrides(load_recipe("campaign.py"), [*overrides, *NO_MONITORING])).mesh
    batches = [[{key: row.tolist() for key, row in batch.items()} for batch in step] for step in steps]
    return batches if mesh.pp_rank == mesh.sequence.rank == 0 else None


def assert_same_scores(found, expected):
    assert_same_curve(found, expected)
    for ours, theirs in zip(found, expected, strict=True):
        scores = {key: value for key, value in theirs.items() if key.startswith(("val_", "output_z"))}
        assert {key: ours[key] for key in scores} == pytest.approx(scores, rel=1e-4)


def test_the_page_uses_only_public_names():
    imported = re.findall(r"from (megatron_pp\S*) import \((.*?)\)", "".join(code_blocks(PAGE, "python")), re.DOTALL)
    assert [module for module, _ in imported] == ["megatron_pp"] and not re.search(r"\._\w", PAGE)
    assert set(re.findall(r"\w+", imported[0][1])) <= set(megatron_pp.__all__)


def test_the_run_follows_the_plan_that_the_page_shows(campaign):
    folder, (trained, *_) = campaign
    assert "".join(code_blocks(PAGE, "text")[0].splitlines(keepends=True)[:5]) in trained
    metrics = read_metrics(folder / "runs/main")
    sizes = [4 * 64] * 8 + [8 * 64] * 8 + [16 * 64] * 24 + [16 * 128] * 20
    assert [line["tokens"] for line in metrics] == [sum(sizes[:step]) for step in range(1, 61)]
    assert [line["lr"] for line in metrics] == pytest.approx([3e-3 * min(1, it["tokens"] / 4096) for it in metrics])
    prose, code = (int(count.replace(",", "")) for count in re.findall(r"by step 60, ([\d,]+) tokens", trained))
    assert prose == pytest.approx(0.8 * 30720 + 0.3 * 40960, abs=128) and prose + code == 71680
    for name in ("prose", "code"):
        losses = [line[f"val_loss/{name}"] for line in metrics[9::10]]
        assert losses[-1] < losses[0] - 0.5
        assert metrics[-1][f"val_bpb/{name}"] == pytest.approx(losses[-1] / math.log(2), rel=0.01)
    assert {path.name for path in folder.glob("runs/main/checkpoints/*")} == {f"step_{n}" for n in (25, 50, 55, 60)}


def test_blocks_compile_once_for_each_length(campaign):
    graphs = [line["compiled_graphs"] for line in read_metrics(campaign[0] / "runs/main")]
    # Training and evaluation at the first length, from steps 1 and 10, and at the second, from steps 41 and 50.
    assert graphs[0] and graphs == [graphs[0] * count for count in [1] * 9 + [2] * 31 + [3] * 9 + [4] * 11]


def test_the_branch_anneals_and_its_average_is_scored_and_exported(campaign):
    folder, _ = campaign
    main, annealed = (read_metrics(folder / "runs" / name) for name in ("main", "annealed"))
    assert [line["lr"] for line in annealed] == pytest.approx([3e-3 * (60 - step) / 10 for step in range(51, 61)])
    assert annealed[0]["loss"] == pytest.approx(main[50]["loss"], rel=1e-4)

    for step in (55, 60):
        output_in(folder, ["export", f"runs/annealed/checkpoints/step_{step}", f"export_{step}"])
    first, second, mean = (
        load_file(folder / it / "model.safetensors") for it in ("export_55", "export_60", "exported")
    )
    torch.testing.assert_close(mean, {name: (first[name] + second[name]) / 2 for name in first})

    model, total, count = transformers.AutoModelForCausalLM.from_pretrained(folder / "exported"), 0.0, 0
    assert model.config.max_position_embeddings == 128
    for line in (folder / "prose_val.jsonl").read_text().splitlines():
        ids = torch.tensor([*json.loads(line)["text"].encode(), 255])
        for window in (ids[None, at : at + 129] for at in range(0, len(ids) - 1, 128)):
            total += model(window, labels=window).loss.item() * (window.shape[1] - 1)
            count += window.shape[1] - 1
    scores = json.loads((folder / "scores.json").read_text())
    assert scores["losses"]["prose"]["loss"] == pytest.approx(total / count, rel=0.01)  # its windows start elsewhere


LAYOUTS = [(2, "pp=2"), (2, "tp=2"), (2, "zero=3"), (1, "micro_batch_size=4"), (2, "cp=2"), (4, "pp=2")]


def test_stops_at_and_around_each_boundary_leave_the_curve_and_data_shows_each_step(campaign, ranks):
    folder, steps = campaign[0], []
    for job, stop in enumerate([7, 8, 9, 15, 16, 17, 39, 40, 41, 50, 60]):
        world_size, layout = LAYOUTS[job % len(LAYOUTS)]
        overrides = "output_dir=runs/broken", "compile=None", f"exit_at_iter={stop}"
        if stop > 17:  # the batch has reached its full size, and fewer micro-batches take less time
            overrides += ("micro_batch_size=8",)
        overrides += (layout,)
        by_rank = filter(None, ranks.run(world_size, train_in, folder, *overrides))
        steps += [[batch for share in shares for batch in share] for shares in zip(*by_rank, strict=True)]
    assert_same_scores(read_metrics(folder / "runs/broken"), read_metrics(folder / "runs/main"))
    for step in (1, 8, 9, 17, 40, 41, 60):
        shown = output_in(folder, ["data", "runs/broken", "--step", str(step), "--json"]).splitlines()
        for key in ("input_ids", "targets", "document_ids"):
            assert [json.loads(line)["batch"][key] for line in shown] == [r for it in steps[step - 1] for r in it[key]]


def files_of(folder):
    return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in [folder, *folder.rglob("*")]}


def test_an_unchanged_branch_continues_its_parent_without_touching_or_needing_it(campaign, ranks):
    folder = campaign[0]
    expected, parent = read_metrics(folder / "runs/main")[25:], folder / "runs/parent"
    before = files_of(shutil.copytree(folder / "runs/main", parent))
    branch = "branch_from=runs/parent/checkpoints/step_25", "compile=None", "micro_batch_size=8"
    train_in(folder, *branch, "output_dir=runs/same", "exit_at_iter=26")
    ranks.run(2, train_in, folder, *branch, "output_dir=runs/split", "pp=2", "exit_at_iter=42")
    assert files_of(parent) == before
    shutil.rmtree(parent)
    shutil.rmtree(folder / "runs/same/checkpoints/step_26")  # as if killed before its first periodic save
    train_in(folder, *branch, "output_dir=runs/same")
    assert_same_scores(read_metrics(folder / "runs/same"), expected)
    assert_same_scores(read_metrics(folder / "runs/split"), expected[:17])
