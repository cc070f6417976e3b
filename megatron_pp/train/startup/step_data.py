"""Reconstructs the batch of any step of a run, for `megatron-pp data`. It needs one process, and no model."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from megatron_pp.checkpoint.search import peek_checkpoint
from megatron_pp.config.data import DataConfig
from megatron_pp.config.schema.keys import checked
from megatron_pp.config.schema.plugins import require_plug_ins
from megatron_pp.data.formats.token_stream import TokenStream
from megatron_pp.data.loader.blended_dataset import Corpus
from megatron_pp.data.loader.datasets import open_datasets
from megatron_pp.data.loader.epochs import Epochs
from megatron_pp.data.loader.loader_state import LoaderState, Source, content_of
from megatron_pp.data.loader.plug_in_data import PlugInData
from megatron_pp.data.loader.sequence_packing import Sample, micro_batch
from megatron_pp.data.tokenize.tokenizer import Tokenizer, load_tokenizer
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.errors import CheckpointError, ConfigError, DataError
from megatron_pp.experiment.experiment import Experiment
from megatron_pp.experiment.moved_run import config_file_of
from megatron_pp.model.modules.pack import PADDING
from megatron_pp.train.startup.run_data import loader_state_of_paths, open_run_data
from megatron_pp.train.startup.run_tokenizer import tokenizer_name
from megatron_pp.train.startup.start import Start, peek_start, start_at
from megatron_pp.train.state.resume import saved_experiment


class Piece(NamedTuple):
    """The part of a sequence that comes from one document."""

    document: int | None
    """The document's number in the source, from 0. It is None if the source has no index of documents."""
    first_token: int | None
    """The offset of the piece's first token in the source."""
    ids: list[int]
    targets: list[int]
    """The token to be predicted after each of `ids`, or `NO_TARGET`."""


class Row(NamedTuple):
    """One sequence of a batch."""

    sample: int
    """The sample's number in the run."""
    source: str
    epoch: int | None
    tensors: dict[str, Tensor]
    """The tensors as `forward_backward` received them, without the batch dimension."""
    pieces: list[Piece]


class StepData(NamedTuple):
    """The batch of one step, with the tokenizer that can decode it."""

    rows: list[Row]
    tokenizer: Tokenizer | None
    is_skipped: bool


def data_of_step(run: Path, step: int, more_paths: Sequence[str]) -> StepData:
    """Returns the batch of `step` in the run whose folder is `run`.

    Steps up to the newest checkpoint come from its data-loader state. Later ones come from config.yaml, as a job would
    take them. `more_paths` are also searched, for sources that have moved.
    """
    exp = _experiment_of(run.expanduser())
    mesh = Mesh.alone()
    own = peek_checkpoint(run)  # a mirror may be ahead, but only local files have a tokenizer to read
    start = start_at("resume", own, exp) if own else peek_start(exp, run)
    batch_schedule = start.batch_schedule
    parent = exp.checkpoint_cfg.branch_from or exp.checkpoint_cfg.init_from
    if parent and start.checkpoint is None:
        raise CheckpointError(
            f"{run} has no checkpoint yet, so its tokenizer and place in the data are those of {parent}, which is gone",
            advice="restore that, or wait for the first checkpoint",
        )
    if step > (last := max(batch_schedule.end, start.step)):
        raise ConfigError(f"--step {step} is beyond the last step of {run}, which is {last}", advice="lower it")
    if not (samples := batch_schedule.samples_of(step)):
        raise ConfigError(f"{run} does not record the data of step {step}, which ran in another program or release")
    if exp.data_cfg.source:
        require_plug_ins(exp.data_cfg, "data_cfg")
        exp.data_cfg.seq_len = batch_schedule.seq_len_of(step)
    if start.continued and step <= start.step and not exp.data_cfg.source:
        rows, tokenizer = _recorded_rows(exp, start, samples, more_paths, mesh)
    else:
        data = open_run_data(exp, start, mesh)
        tokenizer = data.tokenizer
        if isinstance(data, Corpus):
            rows = _rows(data.loader_state, samples, data.samples(samples.start, samples.stop), data.vocab_size)
        else:
            rows = list(_plug_in_rows(data, samples))
    return StepData(rows, tokenizer, step in batch_schedule.skipped)


def _experiment_of(run: Path) -> Experiment:
    if (config := config_file_of(run)).is_file():
        return Experiment.from_yaml(config)
    if (checkpoint := peek_checkpoint(run)) and saved_experiment(checkpoint):
        return checked(Experiment, checkpoint.manifest.extra["experiment"])
    fault = "has neither a config.yaml nor a checkpoint of the trainer" if run.exists() else "does not exist"
    raise CheckpointError(f"{run} {fault}", advice="name a run's output_dir, or a checkpoints/step_N folder in it")


def _recorded_rows(
    exp: Experiment, start: Start, samples: range, more_paths: Sequence[str], mesh: Mesh
) -> tuple[list[Row], Tokenizer | None]:
    """Returns the rows of samples that the checkpoint's data-loader state covers. Only their sources are opened."""
    checkpoint = start.continued
    assert checkpoint is not None
    cfg = replace(exp.data_cfg, tokenizer=tokenizer_name(exp, checkpoint, is_resumed=True))
    loader_state = loader_state_of_paths(exp, cfg, checkpoint, start.training_state, mesh)
    tokenizer = load_tokenizer(cfg.tokenizer, template_date=loader_state.template_date) if cfg.tokenizer else None
    cursors = loader_state.cursors_of(samples.start, samples.stop)
    streams: dict[str, TokenStream] = {}
    epochs = {}
    for content_id in dict.fromkeys(cursor.source for cursor in cursors):
        source = loader_state.sources[content_id]
        content = content_of(content_id)
        candidates = [*more_paths, source.name, source.path, *(path for _, path in cfg.named_paths())]
        for path in filter(None, dict.fromkeys(candidates)):
            if content not in streams:
                streams |= _streams_in(path, source, loader_state, cfg, tokenizer, mesh)
        if content not in streams:
            raise DataError(
                f"this step has samples of {source.path or source.name}, which is gone or has other content now",
                advice="pass the place of the files that were trained on with --data",
            )
        epochs[content_id] = Epochs(streams[content], loader_state.seed_of_order(exp.trainer_cfg.seed), source.number)
    found = [epochs[cursor.source].sample_at(cursor) for cursor in cursors]
    return _rows(loader_state, samples, found, checkpoint.manifest.model_cfg["vocab_size"]), tokenizer


def _streams_in(
    path: str, wanted: Source, loader_state: LoaderState, cfg: DataConfig, tokenizer: Tokenizer | None, mesh: Mesh
) -> dict[str, TokenStream]:
    """Returns the token streams under `path` by content id, read the way `wanted` was, or none if that fails."""
    recorded_cfg = DataConfig(paths=[path], **(wanted.reading if wanted.path else cfg.reading()))  # type: ignore[arg-type]
    recorded_cfg = replace(recorded_cfg, url_cache_gb=cfg.url_cache_gb, url_retry_minutes=cfg.url_retry_minutes)
    recorded_cfg.allow_dropping = cfg.allow_dropping
    known_texts = [wanted, *loader_state.known_texts()] if wanted.files else loader_state.known_texts()
    # A strict reading is tried first, if the run used one. It may fail now, since a folder may have gained other files.
    strictness_to_try = (True, False) if loader_state.is_strict else (False,)
    for is_strict in strictness_to_try:
        with contextlib.suppress(DataError):
            datasets = open_datasets(recorded_cfg, "--data", tokenizer, known_texts, True, mesh, is_strict)
            return {dataset.content_id: dataset.stream for dataset in datasets}
    return {}


def _rows(loader_state: LoaderState, numbers: range, samples: list[Sample], vocab_size: int) -> list[Row]:
    batch = micro_batch(samples, loader_state.phase_of(numbers.start).seq_len, vocab_size)
    cursors = loader_state.cursors_of(numbers.start, numbers.stop)
    rows = []
    for index, (cursor, sample) in enumerate(zip(cursors, samples, strict=True)):
        tensors = {key: values[index] for key, values in batch.items()}
        pieces = list(_pieces(sample, tensors))
        rows.append(Row(numbers[index], sample.stream.name, cursor.epoch + 1, tensors, pieces))
    return rows


def _pieces(sample: Sample, tensors: dict[str, Tensor]) -> Iterator[Piece]:
    stream, spans = sample
    # This is each column's offset in the source.
    offsets = [token for start, stop in spans for token in range(start, stop)] + [spans[-1][1]]
    for column, ids, targets in _by_document(tensors):
        has_index = stream.num_documents > 1 or stream.split_at is None
        yield Piece(stream.document_at(offsets[column]) if has_index else None, offsets[column], ids, targets)


def _by_document(tensors: dict[str, Tensor]) -> Iterator[tuple[int, list[int], list[int]]]:
    """Yields the first column, the tokens and the targets of each document in a sequence, without the padding."""
    documents, lengths = tensors["document_ids"].unique_consecutive(return_counts=True)
    ids = tensors["input_ids"].tolist()
    targets = tensors["targets"].tolist()
    start = 0
    for document, stop in zip(documents.tolist(), lengths.cumsum(0).tolist(), strict=True):
        if document != PADDING:
            yield start, ids[start:stop], targets[start:stop]
        start = stop


def _plug_in_rows(data: PlugInData, samples: range) -> Iterator[Row]:
    for sample, batch in zip(samples, data.train_batch(samples.start, len(samples), 1), strict=True):
        tensors = {key: values[0] for key, values in batch.items()}
        epoch = sample // data.train_samples + 1 if data.train_samples else None
        pieces = [Piece(None, None, ids, targets) for _, ids, targets in _by_document(tensors)]
        yield Row(sample, f"train sample {data.index_of(sample)} of {data.name}", epoch, tensors, pieces)
