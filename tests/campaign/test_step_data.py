"""`megatron-pp data`."""

import contextlib
import io
import json
import shutil

import pytest

from megatron_pp import cli
from tests.docs.doc_commands import output_in
from tests.helpers import ROOT, recording_batches, run, tiny_experiment
from tests.train import plug_ins

DOCUMENTS = {
    name: [f"{name} number {n} \x1b[2J" + "." * (n % 9) for n in range(60)] for name in ("web", "code", "math")
}


@pytest.fixture
def received():
    """Gives the rows of each step, as `forward_backward` got them."""

    def rows_of(step):
        return [
            {key: rows[index].tolist() for key, rows in batch.items()}
            for batch in step
            for index in range(len(batch["input_ids"]))
        ]

    with recording_batches(lambda step: [rows_of(step)]) as steps:
        yield steps


def shown(folder, step, *arguments, run_dir="run"):
    output = output_in(folder, ["data", str(run_dir), "--step", str(step), "--json", *arguments])
    return [json.loads(line) for line in output.splitlines()]


def refusal(capsys, folder, step, run_dir="run"):
    with contextlib.chdir(folder), pytest.raises(SystemExit):
        cli.main(["data", run_dir, "--step", str(step), "--json"])
    return capsys.readouterr().err


@pytest.fixture
def changed_run(tmp_path, received, monkeypatch):
    """Trains three jobs with other blends, lengths, batches and keys. The last is as if killed before it saved."""
    for name, texts in DOCUMENTS.items():
        key = "text" if name == "web" else "body"
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps({key: text}) + "\n" for text in texts))
    monkeypatch.chdir(tmp_path)
    jobs = [
        ("paths=web.jsonl", "exit_at_iter=2"),
        ("paths=[code.jsonl,math.jsonl]", "text_key=body", "global_batch_size=4", "exit_at_iter=4"),
        ("paths=[math.jsonl,code.jsonl]", "text_key=body", "weights=[3,1]", "seq_len=24", "exit_at_iter=6"),
    ]
    for overrides in jobs:
        run(tiny_experiment("", "run", "vocab_size=None", "num_layers=1", "eval_interval=0", *overrides))
    shutil.rmtree(tmp_path / "run/checkpoints/step_6")
    return tmp_path


def test_every_step_is_shown_as_it_was_received_with_its_own_documents(changed_run, received):
    for step, expected in enumerate(received, 1):
        rows = shown(changed_run, step)
        assert [row["batch"] for row in rows] == expected
        for row in rows:
            texts = DOCUMENTS[row["source"].removesuffix(".jsonl")]
            stream = b"".join(text.encode() + b"\xff" for text in texts)
            pieces = [stream[it["first_token"] :][: it["tokens"]] for it in row["documents"]]
            assert bytes(row["batch"]["input_ids"]).startswith(b"".join(pieces))
            for piece in row["documents"]:
                assert piece["text"].removesuffix("<|endoftext|>") in texts[piece["document"]]
    assert len(received) == 6
    text = output_in(changed_run, ["data", "run/checkpoints/step_4", "--step", "3"])
    assert text.startswith("step 3: 4 sequences of 16 tokens\n  2 from") and "\\x1b" in text and "\x1b" not in text


def test_text_that_the_terminal_cannot_show_is_escaped(tmp_path, monkeypatch):
    (tmp_path / "a.txt").write_text("caf\u00e9 " * 50, encoding="utf-8")
    run(tiny_experiment(tmp_path / "a.txt", tmp_path / "run", "vocab_size=None", "num_layers=1", "train_iters=1"))
    monkeypatch.setattr("sys.stdout", io.TextIOWrapper(written := io.BytesIO(), "ascii", "surrogateescape"))
    cli.main(["data", str(tmp_path / "run"), "--step=1"])
    assert b"caf\\xe9 caf" in written.getvalue()


def test_sources_are_found_from_any_folder_and_where_they_have_moved(changed_run, received, capsys):
    assert [row["batch"] for row in shown(changed_run.parent, 1, run_dir=changed_run / "run")] == received[0]
    (changed_run / "web.jsonl").rename(changed_run / "moved.jsonl")
    assert "web.jsonl, which is gone or has other content now" in refusal(capsys, changed_run, 1)
    assert [row["batch"] for row in shown(changed_run, 1, "--data", "moved.jsonl")] == received[0]
    assert "beyond the last step" in refusal(capsys, changed_run, 11)
    assert "--step=0 is out of range" in refusal(capsys, changed_run, 0)
    assert "absent does not exist" in refusal(capsys, changed_run, 1, run_dir="absent")


def test_a_plug_ins_samples_are_shown_with_their_own_keys(tmp_path, received):
    run(plug_ins.plugged_experiment(tmp_path / "run", "train_iters=4", "skip_steps=2"))
    assert [[row["batch"] for row in shown(tmp_path, step)] for step in (1, 3, 4)] == received
    assert all(row["skipped"] and f"sample {row['batch']['number']} of" in row["source"] for row in shown(tmp_path, 2))


def test_a_run_of_format_version_1_is_shown_as_it_was_trained(tmp_path):
    released = shutil.copytree(ROOT / "tests/released/160550d/blend", tmp_path / "blend")
    steps = [json.loads(line) for line in (released / "batches.jsonl").read_text().splitlines()]
    for step in (1, 5):
        assert [row["batch"]["input_ids"] for row in shown(released, step)] == steps[step - 1]["input_ids"]


def test_a_run_without_a_checkpoint_is_shown_from_its_config_while_its_parent_exists(
    dataset, tmp_path, received, capsys
):
    run(tiny_experiment(dataset, tmp_path / "parent", "train_iters=0"))
    run(tiny_experiment(dataset, tmp_path / "run", "train_iters=1", f"init_from={tmp_path}/parent"))
    shutil.rmtree(tmp_path / "run/checkpoints")
    assert [row["batch"] for row in shown(tmp_path, 1)] == received[0]
    shutil.rmtree(tmp_path / "parent")
    assert "has no checkpoint yet" in refusal(capsys, tmp_path, 1)
