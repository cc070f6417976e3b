"""The validation split: held-out data is never trained on, and trained data is never scored.

A label in its text names each record.
"""

import collections
import contextlib
import gzip
import itertools
import json
import random
import re
import shutil

import pytest
import transformers

from megatron_pp import MegatronPPError, PackedModel, lm_trainer
from megatron_pp.checkpoint.manifest import Manifest
from megatron_pp.train.startup.step_data import data_of_step
from tests.campaign.test_validation import saved
from tests.data.test_tokenizer_folders import vocab_and_merges_folder
from tests.helpers import error_of, read_metrics, tiny_experiment, write_dataset

ALLOW = "allow_changed_data=true"
CHANGES = "add", "append", "remove", "rename", "copy", "fraction", "blend", "blend", "subset", "key", "length"
_NUMBERS = itertools.count()


def write_records(path, count, mode="w"):
    """Writes records and returns their labels. Each has a title too, and some have an empty title or an empty text."""
    numbers = list(itertools.islice(_NUMBERS, count))
    path.parent.mkdir(parents=True, exist_ok=True)
    with (gzip.open if path.suffix == ".gz" else open)(path, f"{mode}t") as file:
        for at, number in enumerate(numbers):
            text, title = f"<{number}>" + "text" * (1 + at % 3), f"<{number}>" + "title"[: at % 5]
            record = {"text": "" if at % 11 == 5 else text, "title": "" if at % 4 == 1 else title}
            file.write(json.dumps(record) + "\n")
    return set(numbers)


def labels_in(rows):
    return [int(label) for row in rows for label in re.findall(r"<(\d+)>", row)]


class Run:
    """Runs jobs in one folder, and keeps the text that the model was given."""

    def __init__(self, folder, *settings, decode=lambda ids: bytes(ids).decode("latin-1")):
        self.folder, self.settings, self.decode = folder, settings, decode
        self.step = 0
        self.rows = []
        self.trained = []
        self.scored = set()

    def job(self, paths, *overrides, steps=1):
        """Trains for some steps, and returns the labels that it trained on and those that it scored."""
        sizes = "num_layers=1", "vocab_size=None", "seq_len=64", "global_batch_size=16", "micro_batch_size=16"
        usual = "val_fraction=0.2", "eval_interval=1", "eval_iters=1000000000", "train_iters=999"
        own = f"paths={json.dumps(list(map(str, paths)))}", f"exit_at_iter={self.step + steps}"
        exp = tiny_experiment("", self.folder, *sizes, *usual, *own, *self.settings, *overrides)
        with self._watching("forward_backward") as trained, self._watching("evaluate") as scored:
            lm_trainer.train(exp)
        self.step += steps
        self.rows += trained
        self.trained += labels_in(trained)
        self.scored |= set(labels_in(scored))
        assert not self.scored & set(self.trained)
        return labels_in(trained), set(labels_in(scored))

    @contextlib.contextmanager
    def _watching(self, method):
        rows, real = [], getattr(PackedModel, method)

        def watched(model, batches):
            rows.extend(self.decode(row.tolist()) for batch in batches for row in batch["input_ids"])
            return real(model, batches)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(PackedModel, method, watched)
            yield rows

    def as_of_an_earlier_release(self, change=lambda data: None):
        """Removes from the checkpoints everything that earlier releases did not record."""
        for checkpoint in self.folder.glob("checkpoints/step_*"):
            manifest = Manifest.read(checkpoint)
            data = manifest.extra["data"]
            manifest.extra["data"] = data = {key: data[key] for key in ("sources", "phases", "batchings")}
            for source in data["sources"].values():
                for key in source.keys() - {"number", "name", "files", "path", "reading"}:
                    del source[key]
            for group in (group for phase in data["phases"] for group in phase["groups"]):
                for cursor in group["cursors"]:
                    cursor[2] = [cut[:3] for cut in cursor[2]]
            change(data)
            manifest.write(checkpoint)


@pytest.fixture
def run(tmp_path):
    return Run(tmp_path / "run")


@pytest.fixture
def folder(tmp_path):
    """Returns a folder of 120 records. The last 24 or so are held out: all of d, and the end of c."""
    for name, count in zip("abcd", (40, 30, 38, 12), strict=True):
        write_records(tmp_path / "data" / f"{name}.jsonl", count)
    return tmp_path / "data"


def random_change(draw, root, state):
    files = sorted(root.glob("*/*.jsonl"))
    file, fresh = draw.choice(files), root / draw.choice("xyz") / f"{draw.getrandbits(32)}.jsonl"
    paths = state["paths"]
    kind = draw.choice(CHANGES)
    if kind == "add":
        write_records(fresh, draw.randint(8, 40))
    elif kind == "append":
        write_records(file, draw.randint(8, 40), "a")
    elif kind == "remove" and len(list(file.parent.iterdir())) > 1 and file not in paths:
        file.unlink()
    elif kind == "rename" and file not in paths:
        file.rename(file.with_name(fresh.name))
    elif kind == "copy":
        shutil.copy(file, fresh)
    elif kind == "fraction":
        state["val_fraction"] = draw.choice([0, 0.05, 0.2, 0.5])
    elif kind == "blend":
        state["paths"] = draw.sample([root / name for name in "xyz"], draw.randint(1, 3))
    elif kind == "subset":
        state["paths"] = draw.sample([*paths, file], len(paths) + 1)
    elif kind == "key":
        state["text_key"] = {"text": "title", "title": "text"}[state["text_key"]]
    elif kind == "length":
        state["seq_len"] = draw.choice([32, 64])


@pytest.mark.parametrize("seed", range(5))
def test_no_record_is_both_trained_on_and_scored_through_random_changes(tmp_path, seed):
    draw, run, root = random.Random(seed), Run(tmp_path / "run0"), tmp_path / "data"
    for name in "xyz":
        for number in range(draw.randint(1, 3)):
            write_records(root / name / f"{number}.jsonl", draw.randint(15, 50))
    state = {"paths": [root / "x", root / "y"], "val_fraction": 0.2, "text_key": "text", "seq_len": 64}
    outcomes = collections.Counter()
    for job in range(10):
        paths = state["paths"]
        settings = [f"{key}={value}" for key, value in state.items() if key != "paths"]
        settings += [f"weights={[draw.choice([1, 2, 5]) for _ in paths]}", "global_batch_size=32"]
        if job and draw.random() < 0.15:  # a branch or a child, in place of a resume
            key = draw.choice(["branch_from", "init_from"])
            run.settings, run.step = [f"{key}={run.folder}"], run.step if key == "branch_from" else 0
            run.folder = tmp_path / f"run{job}"
        try:
            _, scored = run.job(paths, *settings)
            outcomes["went on"] += 1
        except MegatronPPError as error:
            if "is held out" in str(error):  # a path of nothing else
                state["paths"] = [root / name for name in "xyz"]
                settings.append("weights=None")
            else:
                assert "data_cfg.allow_changed_data=true" in str(error)
            _, scored = run.job(state["paths"], *settings, ALLOW)
        outcomes["scored"] += bool(scored)
        for _ in range(draw.randint(1, 2)):
            random_change(draw, root, state)
    assert outcomes["went on"] >= 7 and outcomes["scored"] >= 3 and len(set(run.trained)) >= 80


@pytest.mark.parametrize("fraction", [0.5, 0.05])
def test_another_val_fraction_leaves_the_split_as_it_is(run, folder, fraction):
    _, held_out = run.job([folder])
    assert run.job([folder], f"val_fraction={fraction}", steps=3)[1] == held_out and len(held_out) > 15
    assert not run.job([folder], "val_fraction=0", steps=3)[1]


def test_a_file_removed_from_a_folder_needs_permission_and_the_rest_keeps_its_split(run, folder):
    _, held_out = run.job([folder])
    for name in "ad":
        (folder / f"{name}.jsonl").unlink()
    assert "has lost a file" in error_of(run.job, [folder])
    _, scored = run.job([folder], ALLOW, steps=3)
    assert scored == held_out & set(labels_in([(folder / "c.jsonl").read_text()])) and len(scored) > 5


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz"])
def test_appended_records_are_new_data_and_the_epoch_goes_on(run, tmp_path, name):
    write_records(file := tmp_path / name, 300)
    _, held_out = run.job([file])
    for renamed in (file, tmp_path / f"renamed_{name}"):
        appended = write_records(file, 150, "a")
        trained, scored = run.job([file := file.rename(renamed)])
        assert appended & set(trained) and appended & scored and scored > held_out
    assert len(run.trained) == len(set(run.trained)) > 100
    found = (row.tensors["input_ids"].tolist() for step in (1, 2, 3) for row in data_of_step(run.folder, step, []).rows)
    assert list(map(run.decode, found)) == run.rows


@pytest.mark.parametrize("is_old", [False, True])
def test_a_rewritten_file_needs_permission_and_is_never_scored(run, tmp_path, is_old):
    write_records(file := tmp_path / "a.jsonl", 100)
    run.job([file], "eval_interval=0", steps=2)
    if is_old:
        run.as_of_an_earlier_release()
    file.write_text("".join(reversed(file.read_text().splitlines(keepends=True))))
    assert "a.jsonl is not what it was" in (error := error_of(run.job, [file])) and f"data_cfg.{ALLOW}" in error
    assert not run.job([file], ALLOW)[1] and not run.job([file])[1]


def test_an_edit_that_the_files_id_misses_does_not_restart_the_epoch_unasked(run, tmp_path):
    (file := tmp_path / "a.txt").write_text("a" * 200_000)
    run.job([file], "eval_interval=0")
    file.write_text("a" * 10_000 + "b" * 10_000 + "a" * 180_000)
    assert "has been edited since the checkpoint" in error_of(run.job, [file])


@pytest.mark.parametrize("is_old", [False, True])
def test_another_text_key_goes_on_and_holds_out_the_same_records(run, folder, is_old):
    _, held_out = run.job([folder], "seq_len=1024")
    if is_old:
        run.as_of_an_earlier_release()
    trained, scored = run.job([folder], "text_key=title", "seq_len=1024")
    titles = set(labels_in(json.loads(line)["title"] for file in folder.iterdir() for line in file.open()))
    assert scored == {it for it in titles if it >= min(held_out)} and set(trained) == titles - scored


@pytest.mark.parametrize("is_old", [False, True])
def test_another_end_token_goes_on_and_holds_out_the_same_records(tmp_path, folder, is_old):
    first, second = saved(vocab_and_merges_folder, tmp_path / "first"), tmp_path / "second"
    tokenizer = transformers.AutoTokenizer.from_pretrained(first)
    tokenizer.eos_token = "!"
    tokenizer.save_pretrained(second)
    run = Run(tmp_path / "run", decode=tokenizer.decode)
    _, held_out = run.job([folder], f"tokenizer={first}")
    if is_old:
        run.as_of_an_earlier_release()
    assert run.job([folder], f"tokenizer={second}", steps=3)[1] == held_out and "!" in run.rows[-1] and held_out


def test_content_that_is_named_twice_has_one_split(tmp_path, folder):
    for number, paths in enumerate([[folder, folder / "c.jsonl"], [folder / "a.jsonl", folder], [folder, folder]]):
        assert Run(tmp_path / f"run{number}").job(paths, steps=4)[1]
    assert "d.jsonl is held out" in error_of(Run(tmp_path / "run").job, [folder, folder / "d.jsonl"])
    shutil.copy(folder / "d.jsonl", folder / "0.jsonl")
    shutil.copy(folder / "a.jsonl", folder / "z.jsonl")
    assert Run(tmp_path / "copies").job([folder], steps=4)[1]


def test_a_phase_on_one_file_of_a_folder_keeps_the_split_with_or_without_a_resume(tmp_path, folder):
    phases = f"phases=[{{start_step: 2, paths: [{folder}/c.jsonl]}}, {{start_step: 4, paths: [{folder}]}}]"
    unbroken, resumed = Run(tmp_path / "unbroken", phases), Run(tmp_path / "resumed", phases)
    unbroken.job([folder], "global_batch_size=4", "micro_batch_size=4", steps=4)
    for _ in range(4):
        assert resumed.job([folder], "global_batch_size=4", "micro_batch_size=4")[1]
    assert resumed.rows == unbroken.rows and not set(resumed.rows[:4]) & set(resumed.rows[12:])


def test_a_child_keeps_its_parents_split_and_has_an_order_of_its_own(run, folder, tmp_path):
    _, held_out = run.job([folder])
    child, again = (Run(tmp_path / name, f"init_from={run.folder}", "val_fraction=0.5") for name in ("child", "again"))
    assert child.job([folder], steps=2)[1] == held_out and child.rows[:16] != run.rows
    for _ in range(2):
        again.job([folder])
    assert again.rows == child.rows
    assert [
        run.decode(it.tensors["input_ids"].tolist()) for it in data_of_step(child.folder, 1, []).rows
    ] == child.rows[:16]

    grandchild = Run(tmp_path / "grandchild", f"init_from={child.folder}")
    grandchild.job([folder])
    assert grandchild.rows not in (run.rows, child.rows[:16])
    trained, scored = Run(tmp_path / "part", f"init_from={grandchild.folder}").job([folder / "c.jsonl"], steps=2)
    assert not set(trained) & held_out and held_out >= scored != set()


def test_an_old_run_that_raised_its_val_fraction_scores_only_what_it_never_trained_on(run, tmp_path):
    write_records(file := tmp_path / "a.jsonl", 100)
    _, held_out = run.job([file], steps=2)

    def raise_it(data):
        later = json.loads(json.dumps(data["phases"][0])) | {"first_sample": 31}
        (cursor,) = later["groups"][0]["cursors"]
        cursor[1:] = 2, [[64, 641, 0]], 10, 10
        data["phases"].append(later)

    run.as_of_an_earlier_release(raise_it)
    assert run.job([file], "val_fraction=0.5")[1] == held_out


@pytest.mark.parametrize(
    "paths",
    [
        "paths=[{data}]",
        "paths=[{data}/*.jsonl]",
        "phases=[{{start_step: 9, paths: [{data}]}}]",
    ],
)
def test_a_named_set_that_is_trained_on_is_refused(run, folder, tmp_path, paths):
    shutil.copy(folder / "b.jsonl", tmp_path / "named.jsonl")
    settings = paths.format(data=folder), f"validation.dev={tmp_path}/named.jsonl"
    error = error_of(run.job, [folder / "a.jsonl"], *settings)
    assert f"data_cfg.validation.dev: {tmp_path}/named.jsonl is also trained on" in error


def test_data_never_moves_between_training_and_a_named_set(run, folder, tmp_path):
    a, b, c = (folder / f"{name}.jsonl" for name in "abc")
    run.job([a], f"validation.dev={b}")
    assert "a.jsonl is also trained on" in error_of(run.job, [c], f"validation.dev={a}")
    write_records(a, 5, "a")
    assert "a.jsonl is also trained on" in error_of(run.job, [c], f"validation.dev={a}")
    assert "b.jsonl holds what data_cfg.validation named earlier" in error_of(run.job, [a, b])
    child = Run(tmp_path / "child", f"init_from={run.folder}")
    assert "a.jsonl is what checkpoint_cfg.init_from trained on" in error_of(child.job, [c], f"validation.dev={a}")
    assert child.job([b])[0]


def test_an_old_run_on_a_folder_of_splits_goes_on_without_the_score_of_its_trained_set(run, folder, tmp_path):
    unbroken = Run(tmp_path / "unbroken")
    unbroken.job([folder], steps=3)
    run.job([folder])
    run.as_of_an_earlier_release()
    named = (folder / "b.jsonl").rename(folder / "validation.jsonl")
    (folder / "notes.csv").write_text("text\nstray\n")
    for _ in range(2):
        run.job([folder], f"validation.dev={named}")
    assert run.rows == unbroken.rows
    assert [key for key in read_metrics(run.folder)[-1] if key.startswith("val")] == ["val_loss"]


def test_an_old_run_on_a_file_and_its_copy_scores_neither(run, tmp_path, monkeypatch):
    write_records(tmp_path / "data" / "a.jsonl", 100)
    shutil.copy(tmp_path / "data" / "a.jsonl", tmp_path / "data" / "b.jsonl")
    with monkeypatch.context() as patch:
        patch.setattr("megatron_pp.data.loader.datasets.grouped", lambda parts, known: [parts])
        run.job([tmp_path / "data"], "eval_interval=0")
    run.as_of_an_earlier_release()
    assert not run.job([tmp_path / "data"], steps=3)[1]


def refusals_on_a_rank(folder, data):
    run = Run(folder, "micro_batch_size=8")
    return [error_of(run.job, [data / "a.jsonl"]), error_of(run.job, [data], f"validation.dev={data}/b.jsonl")]


def test_all_ranks_refuse_together(run, folder, ranks):
    run.job([folder])
    for lost, trained in ranks.run(2, refusals_on_a_rank, run.folder, folder):
        assert "has lost a file" in lost and "is also trained on" in trained


def test_a_run_that_has_trained_on_nothing_may_change_all_its_data(run, tmp_path):
    write_records(file := tmp_path / "a.jsonl", 100)
    run.job([file], "val_fraction=0", steps=0)
    write_records(file, 100)
    assert len(run.job([file, file])[1]) > 10


def test_eval_iters_beyond_the_data_scores_all_of_it_whatever_the_weights(run, tmp_path):
    paths = [
        write_dataset(tmp_path / name, [list(f"<{n}>".encode()) for n in range(first, first + 100)])
        for name, first in (("a", 100), ("b", 200))
    ]
    _, scored = run.job(paths, "weights=1000,1", "seq_len=5", "vocab_size=256")
    assert scored == {*range(180, 200), *range(280, 300)}
