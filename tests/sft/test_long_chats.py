"""No response is trained on or scored without the start of its conversation."""

import pytest

from megatron_pp import DataConfig, cli
from megatron_pp.data.loader.blended_dataset import Corpus, PlannedPhase
from megatron_pp.distributed.mesh import Mesh
from tests.data.test_corpus import pairs_in
from tests.data.test_held_out import Run, write_records
from tests.helpers import error_of
from tests.sft.test_chat import save_jsonl


def record(first, prompt, response):
    return {"input_ids": list(range(first, first + prompt + response)), "loss_mask": [0] * prompt + [1] * response}


@pytest.fixture
def chats(tmp_path):
    """Under seq_len=8: two that fit, one whose response does not, one whose prompt does not, and a long plain text."""
    records = [record(0, 2, 2), record(10, 6, 6), record(30, 4, 5), record(40, 12, 2), record(60, 0, 20)]
    save_jsonl(tmp_path / "chats.jsonl", records)
    return tmp_path / "chats.jsonl"


def corpus_of(path, consumed=0, loader_state=None, **settings):
    cfg = DataConfig(paths=[str(path)], val_fraction=0, **{"seq_len": 8} | settings)
    return Corpus([PlannedPhase(consumed, cfg)], 256, 0, Mesh.alone(), loader_state)


def targets_in(corpus, start, count):
    return [target for _, target in pairs_in(corpus.train_batch(start, count, 1))]


@pytest.mark.parametrize(("setting", "of_long_chats"), [("drop", []), ("truncate", [16, 17, 18])])
def test_a_setting_drops_or_truncates_them_and_plain_text_is_still_cut(chats, setting, of_long_chats):
    corpus = corpus_of(chats, long_chats=setting)
    (cursor,) = corpus.loader_state.cursors_at(0).values()
    assert sorted(targets_in(corpus, 0, cursor.per_epoch)) == [2, 3, *of_long_chats, *range(34, 39), *range(61, 80)]


@pytest.mark.parametrize("consumed", range(1, 6))
def test_a_longer_seq_len_in_mid_epoch_trains_no_end_of_a_truncated_chat_alone(chats, consumed):
    before = corpus_of(chats, long_chats="truncate")
    seen, after = targets_in(before, 0, consumed), corpus_of(chats, consumed, before.loader_state, seq_len=13)
    (cursor,) = after.loader_state.cursors_at(consumed).values()
    of_long_chats = [16, 17, 18] if 16 in seen else range(16, 22)
    expected = [2, 3, *of_long_chats, *range(34, 39), 52, 53, *range(61, 80)]
    assert sorted(seen + targets_in(after, consumed, cursor.left)) == expected


@pytest.mark.parametrize(
    ("setting", "key"),
    [
        ("paths=[{}]", "data_cfg"),
        ("phases=[{{start_step: 5, paths: [{}]}}]", "data_cfg.phases.0"),
        ("validation.dev={}", "data_cfg"),
    ],
)
def test_they_are_refused_with_the_length_that_fits(chats, tmp_path, setting, key):
    write_records(texts := tmp_path / "texts.jsonl", 50)
    run = Run(tmp_path / "run", setting.format(chats), "vocab_size=256")
    error = error_of(run.job, [texts], "seq_len=12")
    assert f"1 chat does not fit {key}.seq_len=12" in error and f"set {key}.seq_len=13" in error
    assert "data_cfg.long_chats" in error
    run.job([texts], "seq_len=13")


def test_eval_refuses_them(chats, tmp_path, capsys):
    write_records(texts := tmp_path / "texts.jsonl", 50)
    Run(tmp_path / "run").job([texts], "seq_len=8")
    with pytest.raises(SystemExit):
        cli.main(["eval", str(tmp_path / "run"), f"--data={chats}"])
    assert "set data_cfg.seq_len=13" in capsys.readouterr().err


def test_an_old_run_keeps_its_windows(tmp_path):
    save_jsonl(chats := tmp_path / "chats.jsonl", [record(0, 2, 30)])
    run = Run(tmp_path / "run", "vocab_size=256", "val_fraction=0", "global_batch_size=2", "micro_batch_size=2")
    run.decode = lambda ids: str(ids[0])
    run.job([chats], "seq_len=8", "long_chats=truncate", steps=0)

    def cut(data):
        data["phases"][0]["groups"][0]["cursors"][0][3:] = 4, 4

    run.as_of_an_earlier_release(cut)
    for _ in range(2):
        run.job([chats], "seq_len=8")
    assert sorted(map(int, run.rows)) == [0, 8, 16, 24]
