"""The data-loader state: whatever changes at a resume, each source continues from where it stopped."""

import collections
import itertools
import json
import logging
import random
import shutil

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_pp import Callback, DataConfig, lm_trainer
from megatron_pp.checkpoint.search import find_checkpoint
from megatron_pp.data.loader import windows
from megatron_pp.data.loader.blended_dataset import Corpus, PlannedPhase
from megatron_pp.data.loader.loader_state import LoaderState
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.experiment.batch_schedule import Past
from megatron_pp.train.state.resume import saved_loader_state
from tests.helpers import PP2, error_of, recording_batches, tiny_experiment, write_dataset
from tests.sft.test_chat import save_jsonl

SPAN = 200
"""The ids that each source has: source n uses those from n * SPAN up, each once. So a token tells its source."""
SIZES = [[30, 1, 12], [9], [5, 5, 21, 2], [64], [17, 3]]
VOCAB = SPAN * (len(SIZES) + 1)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """Returns each source's files, and the tokens whose successor an epoch trains on.

    The last source has prompts, and is packed as chats are.
    """
    folder, files, epochs = tmp_path_factory.mktemp("sources"), [], []
    for number, sizes in enumerate([*SIZES, [4, 5, 2, 5, 3, 3]]):
        documents = np.split(number * SPAN + np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
        if number < len(SIZES):
            write_dataset(folder / str(number), documents)
            epochs.append([token for document in documents for token in document[:-1].tolist()])
        else:
            masks = [[0] * (len(ids) // 2 + (len(ids) > 2)) + [1] * len(ids) for ids in documents]
            records = [
                {"input_ids": ids.tolist(), "loss_mask": mask[: len(ids)]}
                for ids, mask in zip(documents, masks, strict=True)
            ]
            save_jsonl(folder / f"{number}.jsonl", records)
            epochs.append([it - 1 for record in records for it in itertools.compress(*record.values())])
        files.append(list(folder.glob(f"{number}.*")))
    return files, epochs


def random_blend(draw, files, folder):
    """Returns paths and weights for some of the sources, copied under new names, alone or as a folder's shards."""
    paths, chosen = [], draw.sample(files, draw.randint(1, len(files)))
    for copied in chosen:
        is_shard = copied[0].suffix != ".jsonl"
        if not (is_shard and paths and paths[-1].name.startswith("shards") and draw.random() < 0.5):
            paths.append(folder / f"{'shards' if is_shard else 'records'}{len(paths)}")
            paths[-1].mkdir(parents=True)
        name = draw.getrandbits(32)
        for file in copied:
            shutil.copy(file, paths[-1] / f"{name}{file.suffix}")
    return list(map(str, paths)), draw.choice([None, [draw.choice([0.1, 1, 2, 7]) for _ in paths]])


def assert_whole_epochs(samples, epochs):
    """Checks that no token repeats within an epoch, and returns how many epochs ended."""
    left, ended = [set(epoch) for epoch in epochs], 0
    for tokens in filter(None, samples):
        source = tokens[0] // SPAN
        assert len(set(tokens)) == len(tokens) and left[source] >= set(tokens), f"{tokens} repeat within an epoch"
        left[source] -= set(tokens)
        if not left[source]:
            left[source], ended = set(epochs[source]), ended + 1
    return ended


def tokens_of(micro_batches):
    """Returns, for each sample, the input tokens that have a target."""
    return [
        [token for token, target in zip(ids, targets, strict=True) if target >= 0]
        for batch in micro_batches
        for ids, targets in zip(batch["input_ids"].tolist(), batch["targets"].tolist(), strict=True)
    ]


@settings(max_examples=120)
@given(st.integers(0, 2**32))
def test_no_sample_repeats_or_is_skipped_through_any_changes_and_all_are_found_again(tmp_path_factory, sources, seed):
    (files, epochs), draw, folder = sources, random.Random(seed), tmp_path_factory.mktemp("blends")
    stored, samples = b"{}", []  # as a run of an earlier release, which cuts long chats

    def resume(paths, weights, seq_len):
        cfg = DataConfig(paths=paths, weights=weights, seq_len=seq_len, val_fraction=0)
        loader_state = msgspec.json.decode(stored, type=LoaderState)
        return Corpus([PlannedPhase(len(samples), cfg)], VOCAB, seed, Mesh.alone(), loader_state)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(windows, "_BLOCK_WINDOWS", 3)
        for job in range(draw.randint(2, 6)):
            corpus = resume(*random_blend(draw, files, folder / str(job)), draw.choice([1, 3, 4, 4, 4, 11]))
            samples += tokens_of(corpus.train_batch(len(samples), draw.randint(1, 25), 25))
            stored = msgspec.json.encode(corpus.loader_state)
        assert_whole_epochs(samples, epochs)
        corpus = resume([str(of_source[0]) for of_source in files], None, 5)
        assert tokens_of(corpus.train_batch(at, 1, 1)[0] for at in range(len(samples))) == samples
        later = tokens_of(corpus.train_batch(len(samples), 120, 120))
        assert assert_whole_epochs(samples + later, epochs) >= len(epochs)


def train_and_record(exp):
    """Trains, and returns each step's samples. Only one rank of each data-parallel replica returns them."""
    with recording_batches(lambda step: [tokens_of(step)]) as steps:
        mesh = lm_trainer.train(exp).mesh
    return steps if mesh.pp_rank == mesh.sequence.rank == 0 else None


def experiment(paths, folder, *overrides):
    sizes = f"vocab_size={VOCAB}", "num_layers=1", "val_fraction=0", "eval_interval=0", "seq_len=4", "train_iters=99"
    return tiny_experiment("", folder, f"paths={json.dumps(list(map(str, paths)))}", *sizes, *overrides)


@pytest.mark.parametrize("seed", range(3))
def test_a_run_resumes_through_random_blends_and_layouts(tmp_path, sources, ranks, seed):
    (files, epochs), draw, steps = sources, random.Random(seed), []
    layouts = [(1, []), (2, []), (2, [PP2]), (2, ["tp=2"]), (2, ["cp=2"]), (4, [PP2])]
    for job, (world_size, layout) in enumerate(draw.sample(layouts, len(layouts))):
        paths, weights = random_blend(draw, files, tmp_path / str(job))
        changes = f"weights={weights}", f"seq_len={draw.choice([4, 4, 8])}", f"global_batch_size={draw.choice([4, 8])}"
        stop = f"exit_at_iter={len(steps) + draw.randint(1, 3)}"
        exp = experiment(paths, tmp_path / "run", "num_layers=2", *layout, *changes, stop)
        by_rank = filter(None, ranks.run(world_size, train_and_record, exp))
        steps += [list(itertools.chain(*shares)) for shares in zip(*by_rank, strict=True)]
    assert assert_whole_epochs(itertools.chain(*steps), epochs)

    loader_state = saved_loader_state(find_checkpoint(tmp_path / "run", Mesh.alone()))
    cfg = DataConfig(paths=[str(of_source[0]) for of_source in files], seq_len=4, val_fraction=0)
    corpus = Corpus([PlannedPhase(sum(map(len, steps)), cfg)], VOCAB, exp.trainer_cfg.seed, Mesh.alone(), loader_state)
    for step, expected in enumerate(steps, 1):
        samples = exp.batch_schedule(Past(len(steps), batchings=loader_state.batchings)).samples_of(step)
        assert tokens_of(corpus.train_batch(samples.start, len(samples), 1)) == expected


def counting(prefix, source, size=SPAN):
    return write_dataset(prefix, [source * SPAN + np.arange(size)])


def job(paths, folder, last_step, *overrides):
    steps = train_and_record(experiment(paths, folder, "micro_batch_size=8", f"exit_at_iter={last_step}", *overrides))
    return list(itertools.chain(*steps))


def test_new_weights_are_followed_with_samples_not_yet_seen(tmp_path):
    paths = counting(tmp_path / "a", 0), counting(tmp_path / "b", 1)
    before, after = job(paths, tmp_path, 5, "weights=0.8,0.2"), job(paths, tmp_path, 8, "weights=0.5,0.5")
    assert collections.Counter(sample[0] // SPAN for sample in before) == {0: 32, 1: 8}
    assert collections.Counter(sample[0] // SPAN for sample in after) == {0: 12, 1: 12}
    assert len(set(map(tuple, before + after))) == 64


def test_renamed_shards_go_on_exactly_and_a_replaced_one_needs_permission(tmp_path, caplog):
    (shards := tmp_path / "shards").mkdir()
    for source, name in enumerate(["part0", "part1", "part10", "part2"]):
        counting(shards / name, source)
    unbroken, seen = job([shards], tmp_path / "unbroken", 6), job([shards], tmp_path / "run", 3)
    for file in list(shards.iterdir()):
        file.rename(shards / f"part{int(file.stem[4:]):02}{file.suffix}")
    assert seen + job([shards], tmp_path / "run", 6) == unbroken and not caplog.text

    counting(shards / "part01", 4)
    assert "part01.bin is not what it was earlier in the run" in error_of(job, [shards], tmp_path / "run", 12)
    later = job([shards], tmp_path / "run", 12, "allow_changed_data=true")
    assert "part01.bin: the tokens are not what they were" in caplog.text and not set(map(tuple, later)) & {
        *map(tuple, unbroken)
    }
    assert {sample[0] // SPAN for sample in later} == {0, 2, 3, 4}


def test_a_folder_of_text_goes_on_when_files_are_renamed_and_added(tmp_path, caplog):
    (texts := tmp_path / "texts").mkdir()
    (texts / "a.txt").write_text(bytes(range(33, 60)).decode())
    (texts / "b.txt").write_text(bytes(range(60, 97)).decode())
    samples = job([texts], tmp_path / "run", 1, "vocab_size=256")
    (texts / "a.txt").rename(texts / "z.txt")
    (texts / "c.txt").write_text(bytes(range(97, 127)).decode())
    samples += job([texts], tmp_path / "run", 4, "vocab_size=256")
    assert assert_whole_epochs(samples, [range(33, 127)]) == 1 and not caplog.text
    (texts / "b.txt").unlink()
    assert "has lost a file since the checkpoint" in error_of(job, [texts], tmp_path / "run", 5, "vocab_size=256")


def test_a_changed_share_of_validation_neither_repeats_nor_skips(tmp_path):
    paths = [counting(tmp_path / "a", 0)]
    samples = job(paths, tmp_path, 2, "val_fraction=0.3") + job(paths, tmp_path, 8)
    assert assert_whole_epochs(samples, [range(140 - 1)]) == 1


def test_start_up_shows_the_epochs_of_each_source(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    paths = counting(tmp_path / "small", 0, 17), counting(tmp_path / "large", 1, 161)
    job(paths, tmp_path, 0, "weights=1,1", "train_iters=10")
    assert "small: 10.00 epochs by step 10" in caplog.text and "large: 1.00 epochs by step 10" in caplog.text


@pytest.mark.parametrize("key", ["trainer_cfg.global_batch_size", "data_cfg.seq_len", "trainer_cfg.seed"])
def test_a_callback_that_changes_the_batch_is_refused_before_anything_is_saved_with_it(tmp_path, key):
    class Ramp(Callback):
        def on_step(self, run):
            if run.step == 2:
                setattr(getattr(run.experiment, key.split(".")[0]), key.split(".")[1], 16)

    paths = [counting(tmp_path / "a", 0)]
    exp = experiment(paths, tmp_path / "run", "checkpoint_cfg.interval=1")
    assert f"a callback changed {key}" in error_of(lambda: lm_trainer.train(exp, callbacks=[Ramp()]))
    assert job(paths, tmp_path / "run", 3) == job(paths, tmp_path / "unbroken", 3)[8:]


def test_a_file_that_changes_under_a_run_stops_it(tmp_path):
    class Overwrite(Callback):
        def on_step(self, run):
            write_dataset(tmp_path / "a", [[1, 2]])

    exp = experiment([counting(tmp_path / "a", 0)], tmp_path / "run")
    assert "was changed while the run read it" in error_of(lambda: lm_trainer.train(exp, callbacks=[Overwrite()]))
