"""Opens a run's data with the tokenizer of its weights, from the position in its checkpoint, and says what changed."""

import copy
import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import msgspec
from torch import Tensor

from megatron_pp.checkpoint.averaging import as_its_latest_input
from megatron_pp.checkpoint.step_folders import Checkpoint
from megatron_pp.config.data import ALLOW_CHANGES, DataConfig, phase_key, validation_key
from megatron_pp.config.schema.keys import first_few
from megatron_pp.data.loader.blended_dataset import Corpus, PlannedPhase
from megatron_pp.data.loader.loader_state import LoaderState, Source
from megatron_pp.data.loader.plug_in_data import PlugInData
from megatron_pp.data.loader.validation import ValidationSet, open_validation_set
from megatron_pp.data.tokenize.token_bytes import bytes_of_tokens
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.errors import CheckpointError, DataError
from megatron_pp.experiment.experiment import Experiment
from megatron_pp.train.startup.past_edits import require_same_blends
from megatron_pp.train.startup.run_tokenizer import check_fallback_to_bytes, tokenizer_name
from megatron_pp.train.startup.start import Start
from megatron_pp.train.state.resume import TrainingState, saved_experiment, saved_loader_state, saved_training_state
from megatron_pp.utils.seeds import derive_seed
from megatron_pp.utils.urls import without_credentials

logger = logging.getLogger(__name__)

RunData = Corpus | PlugInData


class NamedSets(NamedTuple):
    """`data_cfg.validation`, opened."""

    sets: dict[str, ValidationSet]
    token_bytes: Tensor | None
    """None if there are no bits per byte: the tokenizer does not tell the bytes, or the loss is a plug-in's."""


def open_run_data(exp: Experiment, start: Start, mesh: Mesh) -> RunData:
    checkpoint, continues = start.checkpoint, start.continued is not None
    with mesh.sync_errors():
        cfg = replace(exp.data_cfg, tokenizer=tokenizer_name(exp, checkpoint, continues))
        cfg.require_retries_within(exp.trainer_cfg.step_timeout)
        if start.continued and saved_experiment(start.continued):
            _require_same_kind_of_data(cfg, start.continued)
    cfg.tokenizer = mesh.broadcast_object(cfg.tokenizer)  # the one that the data records may load on only some nodes
    data = _open_source(exp, cfg, start, mesh) if cfg.source else _open_paths(exp, cfg, start, mesh)
    data.history.batchings = start.batch_schedule.batchings
    with mesh.sync_errors():
        if cfg.tokenizer is None and data.tokenizer is not None:
            check_fallback_to_bytes(exp, checkpoint, continues, data.vocab_size)
    if mesh.rank == 0 and start.continued and "imported" in start.continued.manifest.extra:
        logger.warning(
            "%s was trained in another program's order of samples, so the data starts anew, and samples may repeat",
            start.continued.folder,
        )
    return data


def open_named_sets(exp: Experiment, data: RunData, mesh: Mesh) -> NamedSets:
    """They keep the first phase's `seq_len`, so that each curve is of the same sequences from start to end."""
    cfg, history, sets = exp.data_cfg, data.history, {}
    trained_on = data.datasets if isinstance(data, Corpus) else []
    named_before = set(history.named_sets)
    for name, paths in (cfg.validation or {}).items():
        key = validation_key(name)
        opened = open_validation_set(key, paths, cfg, data.tokenizer, data.vocab_size, mesh, trained_on, history)
        if opened.sequences:
            sets[name] = opened
    if found := history.find_source(named_before):
        raise DataError(
            f"{found[1].name} holds what data_cfg.validation named earlier in this run, and that stays held out",
            advice="take it out of the paths, or train on it in a new run that starts with checkpoint_cfg.init_from",
            on_every_rank=True,
        )
    has_bits = sets and exp.trainer_cfg.loss is None
    return NamedSets(sets, bytes_of_tokens(data.tokenizer, data.vocab_size) if has_bits else None)


def _require_same_kind_of_data(cfg: DataConfig, checkpoint: Checkpoint) -> None:
    """A position in paths means nothing to a plug-in, nor the other way round."""
    had_source = checkpoint.manifest.extra["experiment"]["data_cfg"].get("source") is not None
    if had_source != (cfg.source is not None):
        before, now = ("source", "paths") if had_source else ("paths", "source")
        raise CheckpointError(
            f"{checkpoint.folder} was trained on data_cfg.{before}, so it cannot be resumed on data_cfg.{now}",
            advice="start from it with checkpoint_cfg.init_from, in another trainer_cfg.output_dir",
        )


def _new_history(start: Start) -> LoaderState:
    """A run from `init_from` keeps the splits of its parent's data, and takes the samples in another order."""
    history = LoaderState(is_strict=True)
    if start.kind != "new" or start.checkpoint is None or "experiment" not in start.checkpoint.manifest.extra:
        return history
    manifest = start.checkpoint.manifest
    parent = msgspec.convert(manifest.extra.get("data", {}), LoaderState)
    history.order, history.inherited = parent.order, parent.inherited
    if manifest.updates:
        parent.fill_in_splits()
        history.order = derive_seed(parent.order, manifest.updates, len(manifest.extra.get("averaged", ())))
        history.inherited = dict(parent.lineage())
    return history


def _open_source(exp: Experiment, cfg: DataConfig, start: Start, mesh: Mesh) -> PlugInData:
    """The history of such a run has no phases, and one source: the plug-in, under its fingerprint."""
    checkpoint = start.checkpoint
    checkpoint = as_its_latest_input(checkpoint) if checkpoint and "data" in checkpoint.manifest.extra else None
    before = saved_loader_state(checkpoint) if checkpoint else None
    history = before if before and start.continued else _new_history(start)
    data = PlugInData(cfg, exp.model_cfg.vocab_size, exp.trainer_cfg.seed, mesh, history)
    if checkpoint and before and before.sources and (position := saved_training_state(checkpoint)):
        with mesh.sync_errors():
            seq_len = checkpoint.manifest.extra["experiment"]["data_cfg"]["seq_len"]
            is_same = data.has_fingerprint(before.sources, seq_len)
            if is_same and not start.continued:
                history.first_index = before.first_index + position.samples
            if not is_same and start.continued and position.samples and not cfg.allow_changed_data:
                raise DataError(
                    f"the samples of {data.name} are not what they were, so some would repeat and others be skipped",
                    advice=f"restore them, choose another folder than output_dir={exp.trainer_cfg.output_dir} to start "
                    f"from step 0, or set {ALLOW_CHANGES}=true to go on from sample {position.samples:,} anyway",
                )
    history.sources = {data.fingerprint: Source(0, data.name)}
    return data


def _open_paths(exp: Experiment, cfg: DataConfig, start: Start, mesh: Mesh) -> Corpus:
    """Phases that have ended are not opened, so their files may be gone."""
    table, next_step = start.batch_schedule, start.position.step + 1
    if start.continued and (saved := saved_experiment(start.continued)):
        history = loader_state_of_paths(exp, cfg, start.continued, start.position, mesh)
        require_same_blends(exp, cfg, _with_credentials(saved.data_cfg, cfg), table, history, mesh)
        if start.position.samples == history.phases[0].first_sample:
            history = history.before_any_sample()
        elif mesh.rank == 0 and cfg.val_fraction not in (0, saved.data_cfg.val_fraction):
            logger.warning(
                "data_cfg.val_fraction=%g counts for data that is new to the run; the rest keeps what it holds out",
                cfg.val_fraction,
            )
    else:
        history = _new_history(start)
    earlier = copy.deepcopy(history.sources) if history.phases else {}
    in_use = [source for source, _ in history.phases[-1].shares()] if history.phases else []
    phases = [
        PlannedPhase(table.samples_of(max(first_step, next_step)).start, of_phase, phase_key(number))
        for number, (first_step, of_phase) in enumerate(zip(table.first_steps_of_phases, cfg.by_phase(), strict=True))
    ][table.phase_of(next_step) :]
    corpus = Corpus(phases, exp.model_cfg.vocab_size, exp.trainer_cfg.seed, mesh, history)
    _forget_credentials(corpus)
    if in_use and next_step not in table.first_steps_of_phases:
        now = {it.content_id: history.sources[it.content_id] for it in corpus.phases[0].datasets}
        gone = [earlier[key] for key in in_use if key not in now]
        new = [now[key] for key in now if key not in earlier]
        if not cfg.allow_changed_data:
            _refuse_restarted_epochs(gone, new)
        if mesh.rank == 0:
            _report_changes([it.name for it in gone], [it.name for it in new])
    return corpus


def _refuse_restarted_epochs(gone: list[Source], new: list[Source]) -> None:
    """Text files that go on in a new dataset, and give the same tokens there, would be trained on twice in an epoch."""
    source_of_file = {file_id: source for source in gone for file_id in source.files}
    for source in new:
        files = {file_id for file_id, size in zip(source.files, source.sizes, strict=True) if size}
        for old in {id(it): it for it in map(source_of_file.get, files) if it}.values():
            old_keys, keys = (DataConfig(**it.reading).record_keys().named for it in (old, source))  # type: ignore[arg-type]
            has_lost_files = not set(source.files) >= set(old.files)
            if old_keys == keys and (old.tokenizer == source.tokenizer or (not old.tokenizer and has_lost_files)):
                raise DataError(
                    f"{old.name} has {'lost a file' if has_lost_files else 'been edited'} since the checkpoint, so its "
                    "epoch would start again, and samples would repeat",
                    advice=f"restore it, or set {ALLOW_CHANGES}=true",
                    on_every_rank=True,
                )


def _forget_credentials(corpus: Corpus) -> None:
    """Its files are open, so from here on its paths are only shown and stored."""
    for number, phase in enumerate(corpus.phases):
        cfg = replace(phase.planned.cfg, paths=without_credentials(phase.planned.cfg.paths))
        corpus.phases[number] = phase._replace(planned=phase.planned._replace(cfg=cfg))


def _with_credentials(saved: DataConfig, now: DataConfig) -> DataConfig:
    """A stored config has none, so its URLs get those that `now` gives them, and then compare as equal."""
    typed = {without_credentials(path): path for _, path in now.named_paths()}

    def restored(paths: list[str]) -> list[str]:
        return [typed.get(path, path) for path in paths]

    phases = saved.phases and [replace(it, paths=it.paths and restored(it.paths)) for it in saved.phases]
    return replace(saved, paths=restored(saved.paths), phases=phases)


def loader_state_of_paths(
    exp: Experiment, cfg: DataConfig, start: Checkpoint, at: TrainingState, mesh: Mesh
) -> LoaderState:
    """Format version 1 kept only a count of samples, so there each source's position comes from the saved config."""
    if recorded := saved_loader_state(start):
        return recorded
    saved = saved_experiment(start)
    assert saved is not None
    history, found = None, None
    for candidate in _candidates_for_saved_data(saved.data_cfg, cfg):
        try:
            phases = [PlannedPhase(0, candidate)]
            corpus = Corpus(phases, exp.model_cfg.vocab_size, exp.trainer_cfg.seed, mesh, LoaderState(), is_quiet=True)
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
        logger.warning("%s: the tokens are not what they were, so it starts an epoch as new data", first_few(changed))
    if gone := sorted(set(gone) - set(changed)):
        logger.warning("%s: no longer in the data; its position is kept", first_few(gone))
    if new := sorted(set(new) - set(changed)):
        logger.info("%s: new to this run", first_few(new))
