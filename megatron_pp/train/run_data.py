"""Opens a run's data with the tokenizer of its weights, from the position in its checkpoint, and says what changed."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from megatron_pp.checkpoint.history import Checkpoint
from megatron_pp.config.data import DataConfig, phase_key, validation_key
from megatron_pp.data.corpus import Corpus, PlannedPhase
from megatron_pp.data.history import History, Source
from megatron_pp.data.plug_in_data import PlugInData
from megatron_pp.data.token_bytes import bytes_of_tokens
from megatron_pp.data.validation import ValidationSet, open_validation_set
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.errors import CheckpointError, DataError
from megatron_pp.experiment.experiment import Experiment
from megatron_pp.train.past_edits import require_same_blends
from megatron_pp.train.resume import Position, saved_experiment, saved_history
from megatron_pp.train.run_tokenizer import check_fallback_to_bytes, tokenizer_name
from megatron_pp.train.start import Start
from megatron_pp.urls import without_credentials

logger = logging.getLogger(__name__)

RunData = Corpus | PlugInData

_NAMES_SHOWN = 3


class NamedSets(NamedTuple):
    """`data_cfg.validation`, opened."""

    sets: dict[str, ValidationSet]
    token_bytes: Tensor | None
    """None if there are no bits per byte: the tokenizer does not tell the bytes, or the loss is a plug-in's."""


def open_run_data(exp: Experiment, start: Start, mesh: Mesh) -> RunData:
    checkpoint, continues = start.checkpoint, start.continued is not None
    with mesh.failing_together():
        cfg = replace(exp.data_cfg, tokenizer=tokenizer_name(exp, checkpoint, continues))
        cfg.require_retries_within(exp.trainer_cfg.step_timeout)
        if start.continued and saved_experiment(start.continued):
            _require_same_kind_of_data(cfg, start.continued)
    data = _open_source(exp, cfg, start, mesh) if cfg.source else _open_paths(exp, cfg, start, mesh)
    data.history.batchings = start.timetable.batchings
    with mesh.failing_together():
        if cfg.tokenizer is None and data.tokenizer is not None:
            check_fallback_to_bytes(exp, checkpoint, continues, data.vocab_size, mesh)
    if mesh.rank == 0 and checkpoint and not continues and _repeats_parents_samples(checkpoint, exp, data):
        logger.warning(
            "%s was trained on this data with this seed, so this run replays its samples in the same order; "
            "change trainer_cfg.seed for another order, or use checkpoint_cfg.branch_from to go on with unseen samples",
            checkpoint.folder,
        )
    if mesh.rank == 0 and start.continued and "imported" in start.continued.manifest.extra:
        logger.warning(
            "%s was trained in another program's order of samples, so the data starts anew, and samples may repeat",
            start.continued.folder,
        )
    return data


def open_named_sets(exp: Experiment, data: RunData, mesh: Mesh) -> NamedSets:
    """They keep the first phase's `seq_len`, so that each curve is of the same sequences from start to end."""
    cfg, trained_on = exp.data_cfg, data.datasets if isinstance(data, Corpus) else []
    sets = {
        name: open_validation_set(validation_key(name), paths, cfg, data.tokenizer, data.vocab_size, mesh, trained_on)
        for name, paths in (cfg.validation or {}).items()
    }
    has_bits = sets and exp.trainer_cfg.loss is None
    return NamedSets(sets, bytes_of_tokens(data.tokenizer, data.vocab_size) if has_bits else None)


def _require_same_kind_of_data(cfg: DataConfig, checkpoint: Checkpoint) -> None:
    """A position in paths means nothing to a plug-in, nor the other way round."""
    had_source = checkpoint.manifest.extra["experiment"]["data_cfg"].get("source") is not None
    if had_source != (cfg.source is not None):
        before, now = ("source", "paths") if had_source else ("paths", "source")
        raise CheckpointError(
            f"{checkpoint.folder} was trained on data_cfg.{before}, so it cannot be resumed on data_cfg.{now}; "
            "start from it with checkpoint_cfg.init_from, in another trainer_cfg.output_dir"
        )


def _open_source(exp: Experiment, cfg: DataConfig, start: Start, mesh: Mesh) -> PlugInData:
    """The history of such a run has no phases, and one source: the plug-in, under its fingerprint."""
    history = (saved_history(start.continued) if start.continued else None) or History()
    data = PlugInData(cfg, exp.model_cfg.vocab_size, exp.trainer_cfg.seed, mesh, history)
    if mesh.rank == 0 and start.position.samples and history.sources and data.fingerprint not in history.sources:
        logger.warning(
            "%s: the samples are not what they were; the run goes on from sample %d of the new ones, "
            "so some may repeat or be skipped",
            data.name,
            start.position.samples,
        )
    history.sources = {data.fingerprint: Source(0, data.name)}
    return data


def _open_paths(exp: Experiment, cfg: DataConfig, start: Start, mesh: Mesh) -> Corpus:
    """Phases that have ended are not opened, so their files may be gone."""
    history, table, next_step = None, start.timetable, start.position.step + 1
    if start.continued and (saved := saved_experiment(start.continued)):
        history = history_of_paths(exp, cfg, start.continued, start.position, mesh)
        require_same_blends(exp, cfg, _with_credentials(saved.data_cfg, cfg), table, history, mesh)
    earlier = dict(history.sources) if history else {}
    in_use = list(history.phases[-1].shares()) if history else []
    phases = [
        PlannedPhase(table.samples_of(max(first_step, next_step)).start, of_phase, phase_key(number))
        for number, (first_step, of_phase) in enumerate(zip(table.first_steps_of_phases, cfg.by_phase(), strict=True))
    ][table.phase_of(next_step) :]
    corpus = Corpus(phases, exp.model_cfg.vocab_size, exp.trainer_cfg.seed, mesh, history)
    _forget_credentials(corpus)
    if mesh.rank == 0 and history and start.position.samples and next_step not in table.first_steps_of_phases:
        datasets = corpus.phases[0].datasets
        new, ids = (
            [it.stream.name for it in datasets if it.content_id not in earlier],
            {it.content_id for it in datasets},
        )
        _report_changes([earlier[source].name for source, *_ in in_use if source not in ids], new)
    return corpus


def _forget_credentials(corpus: Corpus) -> None:
    """Its files are open, so from here on its paths are only shown and stored."""
    for number, phase in enumerate(corpus.phases):
        cfg = replace(phase.planned.cfg, paths=without_credentials(phase.planned.cfg.paths))
        corpus.phases[number] = phase._replace(planned=phase.planned._replace(cfg=cfg))
        for dataset in phase.datasets:
            if dataset.stream.is_remote:
                corpus.history.sources[dataset.content_id].path = cfg.paths[dataset.path]


def _with_credentials(saved: DataConfig, now: DataConfig) -> DataConfig:
    """A stored config has none, so its URLs get those that `now` gives them, and then compare as equal."""
    typed = {without_credentials(path): path for _, path in now.named_paths()}

    def restored(paths: list[str]) -> list[str]:
        return [typed.get(path, path) for path in paths]

    phases = saved.phases and [replace(it, paths=it.paths and restored(it.paths)) for it in saved.phases]
    return replace(saved, paths=restored(saved.paths), phases=phases)


def history_of_paths(exp: Experiment, cfg: DataConfig, start: Checkpoint, at: Position, mesh: Mesh) -> History:
    """Format version 1 kept only a count of samples, so there each source's position comes from the saved config."""
    if recorded := saved_history(start):
        return recorded
    saved = saved_experiment(start)
    assert saved is not None
    history, found = None, None
    for candidate in _candidates_for_saved_data(saved.data_cfg, cfg):
        try:
            corpus = Corpus(
                [PlannedPhase(0, candidate)], exp.model_cfg.vocab_size, exp.trainer_cfg.seed, mesh, is_quiet=True
            )
        except DataError:
            if candidate is cfg:
                raise
            continue
        history, found = corpus.history, corpus.train_tokens
        if at.corpus_tokens in (None, found):
            break
    assert history is not None
    if at.corpus_tokens not in (None, found) and mesh.rank == 0:
        logger.warning(
            "the data had %d training tokens and now has %d, and a checkpoint of format version 1 does not say "
            "where each source stood, so samples may repeat or be skipped",
            at.corpus_tokens,
            found,
        )
    return history


def _candidates_for_saved_data(saved: DataConfig, now: DataConfig) -> Iterator[DataConfig]:
    """Configs that may describe the data which the checkpoint was trained on, the likeliest first."""
    saved = replace(saved, tokenizer=now.tokenizer, cache_dir=now.cache_dir, token_dtype=now.token_dtype)
    if saved != replace(now, phases=None, validation=None):
        yield saved
        if saved.paths != now.paths and len(saved.paths) == len(now.paths):  # the files may have moved
            yield replace(saved, paths=now.paths)
    yield now


def _report_changes(gone: list[str], new: list[str]) -> None:
    if changed := sorted(set(gone) & set(new)):
        logger.warning(
            "%s: the content is not what it was, so it starts a new epoch, and whatever it shares with the old "
            "content may repeat",
            _listed(changed),
        )
    if gone := sorted(set(gone) - set(changed)):
        logger.warning("%s: no longer in the data, or not with the same content; its position is kept", _listed(gone))
    if new := sorted(set(new) - set(changed)):
        logger.info("%s: new to this run", _listed(new))


def _listed(names: list[str]) -> str:
    return ", ".join(names[:_NAMES_SHOWN]) + f" and {len(names) - _NAMES_SHOWN:,} more" * (len(names) > _NAMES_SHOWN)


def _repeats_parents_samples(parent: Checkpoint, exp: Experiment, data: RunData) -> bool:
    saved, theirs, ours = saved_experiment(parent), saved_history(parent), data.history
    if saved is None or saved.trainer_cfg.seed != exp.trainer_cfg.seed or not parent.manifest.extra["position"]["step"]:
        return False
    if isinstance(data, PlugInData):
        return theirs is not None and data.fingerprint in theirs.sources
    if theirs is None:
        return saved.data_cfg.paths[0] == exp.data_cfg.paths[0] and saved.data_cfg.seq_len == exp.data_cfg.seq_len
    cuts = {cut for phase in theirs.phases for cut in phase.shares()}
    shared = (source for source, *_ in cuts & ours.phases[0].shares().keys())
    return any(theirs.sources[source].number == ours.sources[source].number for source in shared)
