"""Opens a run's training and validation data, and resumes the data loader from the checkpoint's state.

The data is either files (`data_cfg.paths`) or a plug-in (`data_cfg.source`). On a resume it is compared with what the
checkpoint recorded. Changes are logged, and one that would repeat or skip samples is refused unless it is allowed.
"""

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
from megatron_pp.utils.text import first_few
from megatron_pp.utils.urls import without_credentials

logger = logging.getLogger(__name__)

RunData = Corpus | PlugInData


class NamedSets(NamedTuple):
    """The named validation sets of `data_cfg.validation`, opened."""

    sets: dict[str, ValidationSet]
    token_bytes: Tensor | None
    """The number of bytes in each token, for bits per byte.

    It is None if the tokenizer does not tell the bytes, or if the loss is a plug-in's.
    """


def open_run_data(exp: Experiment, start: Start, mesh: Mesh) -> RunData:
    """Opens the training data, ready for the step after `start`. Every rank calls it."""
    checkpoint = start.checkpoint
    continues = start.continued is not None
    with mesh.sync_errors():
        cfg = replace(exp.data_cfg, tokenizer=tokenizer_name(exp, checkpoint, continues))
        cfg.require_retries_within(exp.trainer_cfg.step_timeout)
        if start.continued and saved_experiment(start.continued):
            _require_same_kind_of_data(cfg, start.continued)
    # The tokenizer that the data records may load on only some nodes, so rank 0's choice counts.
    cfg.tokenizer = mesh.broadcast_object(cfg.tokenizer)
    data = _open_source(exp, cfg, start, mesh) if cfg.source else _open_paths(exp, cfg, start, mesh)
    data.loader_state.batchings = start.batch_schedule.batchings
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
    """Opens the sets of `data_cfg.validation`. Every rank calls it.

    They keep the first phase's `seq_len`, so that each validation curve is of the same sequences from start to end.
    """
    cfg = exp.data_cfg
    loader_state = data.loader_state
    sets = {}
    trained_on = data.datasets if isinstance(data, Corpus) else []
    named_before = set(loader_state.named_sets)
    for name, paths in (cfg.validation or {}).items():
        key = validation_key(name)
        opened = open_validation_set(key, paths, cfg, data.tokenizer, data.vocab_size, mesh, trained_on, loader_state)
        if opened.sequences:
            sets[name] = opened
    if found := loader_state.find_source(named_before):
        _, source = found
        raise DataError(
            f"{source.name} holds what data_cfg.validation named earlier in this run, and that stays held out",
            advice="take it out of the paths, or train on it in a new run that starts with checkpoint_cfg.init_from",
            on_every_rank=True,
        )
    has_bits = sets and exp.trainer_cfg.loss is None
    return NamedSets(sets, bytes_of_tokens(data.tokenizer, data.vocab_size) if has_bits else None)


def _require_same_kind_of_data(cfg: DataConfig, checkpoint: Checkpoint) -> None:
    """Raises CheckpointError if a resume switches between files and a plug-in. Neither can use the other's state."""
    had_source = checkpoint.manifest.extra["experiment"]["data_cfg"].get("source") is not None
    if had_source != (cfg.source is not None):
        before, now = ("source", "paths") if had_source else ("paths", "source")
        raise CheckpointError(
            f"{checkpoint.folder} was trained on data_cfg.{before}, so it cannot be resumed on data_cfg.{now}",
            advice="start from it with checkpoint_cfg.init_from, in another trainer_cfg.output_dir",
        )


def _new_loader_state(start: Start) -> LoaderState:
    """Returns the data-loader state of a run that has consumed no samples.

    A run from `init_from` keeps its parent's train/validation splits, and takes the samples in another order.
    """
    loader_state = LoaderState(is_strict=True)
    if start.kind != "new" or start.checkpoint is None or "experiment" not in start.checkpoint.manifest.extra:
        return loader_state
    manifest = start.checkpoint.manifest
    parent = msgspec.convert(manifest.extra.get("data", {}), LoaderState)
    loader_state.order = parent.order
    loader_state.inherited = parent.inherited
    if manifest.updates:
        parent.fill_in_splits()
        loader_state.order = derive_seed(parent.order, manifest.updates, len(manifest.extra.get("averaged", ())))
        loader_state.inherited = dict(parent.lineage())
    return loader_state


def _open_source(exp: Experiment, cfg: DataConfig, start: Start, mesh: Mesh) -> PlugInData:
    """Opens a data plug-in. Its loader state has no phases, and one source: the plug-in, under its fingerprint."""
    checkpoint = start.checkpoint
    checkpoint = as_its_latest_input(checkpoint) if checkpoint and "data" in checkpoint.manifest.extra else None
    before = saved_loader_state(checkpoint) if checkpoint else None
    loader_state = before if before and start.continued else _new_loader_state(start)
    data = PlugInData(cfg, exp.model_cfg.vocab_size, exp.trainer_cfg.seed, mesh, loader_state)
    if checkpoint and before and before.sources and (state := saved_training_state(checkpoint)):
        with mesh.sync_errors():
            seq_len = checkpoint.manifest.extra["experiment"]["data_cfg"]["seq_len"]
            is_same = data.has_fingerprint(before.sources, seq_len)
            if is_same and not start.continued:
                loader_state.first_index = before.first_index + state.samples
            if not is_same and start.continued and state.samples and not cfg.allow_changed_data:
                raise DataError(
                    f"the samples of {data.name} are not what they were, so some would repeat and others be skipped",
                    advice=f"restore them, choose another folder than output_dir={exp.trainer_cfg.output_dir} to start "
                    f"from step 0, or set {ALLOW_CHANGES}=true to go on from sample {state.samples:,} anyway",
                )
    loader_state.sources = {data.fingerprint: Source(0, data.name)}
    return data


def _open_paths(exp: Experiment, cfg: DataConfig, start: Start, mesh: Mesh) -> Corpus:
    """Opens the files of the current and later phases. Phases that have ended are not opened, so theirs may be gone."""
    batch_schedule = start.batch_schedule
    next_step = start.step + 1
    if start.continued and (saved := saved_experiment(start.continued)):
        loader_state = loader_state_of_paths(exp, cfg, start.continued, start.training_state, mesh)
        require_same_blends(exp, cfg, _with_credentials(saved.data_cfg, cfg), batch_schedule, loader_state, mesh)
        if start.training_state.samples == loader_state.phases[0].first_sample:
            loader_state = loader_state.before_any_sample()
        elif mesh.rank == 0 and cfg.val_fraction not in (0, saved.data_cfg.val_fraction):
            logger.warning(
                "data_cfg.val_fraction=%g counts for data that is new to the run; the rest keeps what it holds out",
                cfg.val_fraction,
            )
    else:
        loader_state = _new_loader_state(start)
    earlier = copy.deepcopy(loader_state.sources) if loader_state.phases else {}
    in_use = [source for source, _ in loader_state.phases[-1].shares()] if loader_state.phases else []
    phases = []
    for number, (first_step, phase_cfg) in enumerate(
        zip(batch_schedule.first_steps_of_phases, cfg.by_phase(), strict=True)
    ):
        first_sample = batch_schedule.samples_of(max(first_step, next_step)).start
        phases.append(PlannedPhase(first_sample, phase_cfg, phase_key(number)))
    phases_left = phases[batch_schedule.phase_of(next_step) :]
    corpus = Corpus(phases_left, exp.model_cfg.vocab_size, exp.trainer_cfg.seed, mesh, loader_state)
    _forget_credentials(corpus)
    if in_use and next_step not in batch_schedule.first_steps_of_phases:
        now = {dataset.content_id: loader_state.sources[dataset.content_id] for dataset in corpus.phases[0].datasets}
        gone = [earlier[key] for key in in_use if key not in now]
        new = [now[key] for key in now if key not in earlier]
        if not cfg.allow_changed_data:
            _refuse_restarted_epochs(gone, new)
        if mesh.rank == 0:
            _report_changes([source.name for source in gone], [source.name for source in new])
    return corpus


def _refuse_restarted_epochs(gone: list[Source], new: list[Source]) -> None:
    """Raises DataError if a dataset that is `gone` lives on, edited, as a `new` one.

    Its text files would give the same tokens there, and so would be trained on twice in one epoch.
    """
    source_of_file = {file_id: source for source in gone for file_id in source.files}
    for source in new:
        files = {file_id for file_id, size in zip(source.files, source.sizes, strict=True) if size}
        earlier_sources = {id(old): old for old in map(source_of_file.get, files) if old}  # a Source is not hashable
        for old in earlier_sources.values():
            has_lost_files = not set(source.files) >= set(old.files)
            has_same_tokenizer = old.tokenizer == source.tokenizer or (not old.tokenizer and has_lost_files)
            if _record_keys(old) == _record_keys(source) and has_same_tokenizer:
                raise DataError(
                    f"{old.name} has {'lost a file' if has_lost_files else 'been edited'} since the checkpoint, so its "
                    "epoch would start again, and samples would repeat",
                    advice=f"restore it, or set {ALLOW_CHANGES}=true",
                    on_every_rank=True,
                )


def _record_keys(source: Source) -> object:
    """Returns the fields of its records that a source was read from."""
    return DataConfig(**source.reading).record_keys().named  # type: ignore[arg-type]


def _forget_credentials(corpus: Corpus) -> None:
    """Removes the credentials from the corpus's URLs. Its files are open, so they are now only shown and stored."""
    for number, phase in enumerate(corpus.phases):
        cfg = replace(phase.planned.cfg, paths=without_credentials(phase.planned.cfg.paths))
        corpus.phases[number] = phase._replace(planned=phase.planned._replace(cfg=cfg))


def _with_credentials(saved: DataConfig, now: DataConfig) -> DataConfig:
    """Returns the `saved` config with the credentials that `now` gives to the same URLs.

    A stored config has no credentials, so its URLs would otherwise compare as different.
    """
    typed = {without_credentials(path): path for _, path in now.named_paths()}

    def restored(paths: list[str]) -> list[str]:
        return [typed.get(path, path) for path in paths]

    phases = saved.phases and [replace(phase, paths=phase.paths and restored(phase.paths)) for phase in saved.phases]
    return replace(saved, paths=restored(saved.paths), phases=phases)


def loader_state_of_paths(
    exp: Experiment, cfg: DataConfig, start: Checkpoint, at: TrainingState, mesh: Mesh
) -> LoaderState:
    """Returns the data-loader state of a checkpoint that was trained on files, and whose training state is `at`.

    Format version 1 kept only a count of samples, so there the state is rebuilt from the saved config.
    """
    if recorded := saved_loader_state(start):
        return recorded
    saved = saved_experiment(start)
    assert saved is not None
    loader_state = None
    train_tokens = None
    for candidate in _candidates_for_saved_data(saved.data_cfg, cfg):
        try:
            phases = [PlannedPhase(0, candidate)]
            corpus = Corpus(phases, exp.model_cfg.vocab_size, exp.trainer_cfg.seed, mesh, LoaderState(), is_quiet=True)
        except DataError:
            if candidate is cfg:
                raise
            continue
        loader_state = corpus.loader_state
        train_tokens = corpus.train_tokens
        if at.corpus_tokens in (None, train_tokens):
            break
    assert loader_state is not None
    if at.corpus_tokens not in (None, train_tokens) and mesh.rank == 0:
        logger.warning(
            "the data had %d training tokens and now has %d, and a checkpoint of format version 1 does not say "
            "where each source stood, so samples may repeat or be skipped",
            at.corpus_tokens,
            train_tokens,
        )
    return loader_state


def _candidates_for_saved_data(saved: DataConfig, now: DataConfig) -> Iterator[DataConfig]:
    """Yields the configs that may describe the data which the checkpoint was trained on, the likeliest first."""
    saved = replace(saved, tokenizer=now.tokenizer, cache_dir=now.cache_dir, token_dtype=now.token_dtype)
    if saved != replace(now, phases=None, validation=None):
        yield saved
        if saved.paths != now.paths and len(saved.paths) == len(now.paths):  # the files may have moved
            yield replace(saved, paths=now.paths)
    yield now


def _report_changes(gone: list[str], new: list[str]) -> None:
    """Logs which datasets have changed, which have been dropped and which are new since the checkpoint."""
    if changed := sorted(set(gone) & set(new)):
        logger.warning("%s: the tokens are not what they were, so it starts an epoch as new data", first_few(changed))
    if gone := sorted(set(gone) - set(changed)):
        logger.warning("%s: no longer in the data; the data loader remembers how far it was read", first_few(gone))
    if new := sorted(set(new) - set(changed)):
        logger.info("%s: new to this run", first_few(new))
