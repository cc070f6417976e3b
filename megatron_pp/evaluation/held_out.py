"""Scores a checkpoint's loss and perplexity on held-out data: the run's own, or any that the user names."""

import contextlib
import copy
import itertools
import logging
import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from megatron_pp.checkpoint.step_folders import Checkpoint
from megatron_pp.config.data import validation_key
from megatron_pp.data.loader.blended_dataset import Corpus, PlannedPhase
from megatron_pp.data.loader.datasets import find_path
from megatron_pp.data.loader.loader_state import LoaderState
from megatron_pp.data.loader.plug_in_data import PlugInData
from megatron_pp.data.loader.text_groups import parts_of
from megatron_pp.data.loader.validation import open_validation_set
from megatron_pp.data.tokenize.token_bytes import bytes_of_tokens
from megatron_pp.data.tokenize.tokenizer import Tokenizer
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.errors import ConfigError, DataError
from megatron_pp.evaluation.frozen_model import MICRO_BATCHES_A_STAGE
from megatron_pp.evaluation.options import Options
from megatron_pp.evaluation.progress import Progress
from megatron_pp.evaluation.settings import Settings
from megatron_pp.experiment.experiment import Experiment
from megatron_pp.model.modules.pack import PADDING
from megatron_pp.packed_model import PackedModel
from megatron_pp.train.loop.loss import RunLoss
from megatron_pp.train.loop.validation import Batch, score
from megatron_pp.utils.urls import is_url

logger = logging.getLogger(__name__)


class HeldOut(NamedTuple):
    """This is one set of held-out data, ready to be scored."""

    name: str
    seq_len: int
    batches: Iterable[Batch]
    """This data-parallel rank's micro-batches of each pass."""
    passes: int
    was_trained_on: bool = False


def sets_of_the_run(
    settings: Settings, checkpoint: Checkpoint, tokenizer: Tokenizer | None, mesh: Mesh
) -> list[HeldOut]:
    """Returns the sets that the run itself evaluated at this step, under their names in metrics.jsonl."""
    exp = settings.exp
    cfg = exp.data_cfg
    trainer = exp.trainer_cfg
    sets = []
    if cfg.source or cfg.val_fraction:
        data = _training_data(settings, tokenizer, mesh)
        with mesh.sync_errors():
            sizes = trainer.eval_iters, trainer.global_batch_size, trainer.micro_batch_size
            batches = data.validation_batches(*sizes, settings.first_sample)
        sets.append(HeldOut("val_loss", cfg.seq_len, batches, len(batches)))
    at_first = replace(exp, data_cfg=replace(cfg, seq_len=settings.named_sets_length))
    limit = trainer.eval_iters * trainer.global_batch_size
    loader_state = copy.deepcopy(settings.loader_state) or LoaderState()
    recorded = checkpoint.manifest.extra["experiment"]["data_cfg"].get("validation") or {}
    was_recorded = bool(loader_state.named_sets)
    for name, paths in (cfg.validation or {}).items():
        known = set(loader_state.named_sets)
        key = validation_key(name)
        sets.append(_named_set(f"val_loss/{name}", key, paths, limit, at_first, tokenizer, mesh, loader_state))
        is_the_runs = was_recorded and settings.has_the_runs_data and recorded.get(name) == paths
        if is_the_runs and not known.issuperset(loader_state.named_sets):
            raise _changed_since(key)
    sets = [held_out for held_out in sets if held_out.passes]
    with mesh.sync_errors():
        if not sets:
            raise ConfigError(
                f"{checkpoint.folder} holds no data out from its training", advice="pass --data or --tasks"
            )
    return sets


def _training_data(settings: Settings, tokenizer: Tokenizer | None, mesh: Mesh) -> Corpus | PlugInData:
    """Opens the run's training data, whose validation split is what the run held out.

    A source's index in the data-loader state seeds the order of its held-out sequences. Without that state, the
    earlier phases give the sources their indices, as long as their files are there.
    """
    exp = settings.exp
    loader_state = copy.deepcopy(settings.loader_state)
    vocab_size = exp.model_cfg.vocab_size
    seed = exp.trainer_cfg.seed
    phases = [*settings.earlier_phases, PlannedPhase(settings.first_sample, exp.data_cfg)]
    # Changed data is refused below, with advice that suits an evaluation.
    changes: dict[str, Any] = {"tokenizer": tokenizer.source if tokenizer else None, "allow_changed_data": True}
    phases = [phase._replace(cfg=replace(phase.cfg, **changes)) for phase in phases]
    if exp.data_cfg.source:
        return PlugInData(phases[-1].cfg, vocab_size, seed, mesh, loader_state or LoaderState())
    if loader_state is None and settings.earlier_phases:
        with contextlib.suppress(DataError):  # every rank raises it
            return Corpus(phases, vocab_size, seed, mesh, LoaderState(), is_quiet=True)
    corpus = Corpus(phases[-1:], vocab_size, seed, mesh, loader_state or LoaderState(), is_quiet=True)
    if settings.loader_state and settings.has_the_runs_data:
        _require_same_sources(corpus, settings.loader_state)
    return corpus


def _require_same_sources(corpus: Corpus, recorded: LoaderState) -> None:
    """Refuses data that has changed, since it would give another loss under the name of the run's own."""
    then = {source: recorded.sources[source].name for source, _ in recorded.phases[-1].shares()}
    now = {dataset.content_id: dataset.stream.name for dataset in corpus.datasets}
    if changed := sorted(name for source, name in (then | now).items() if source not in then or source not in now):
        raise _changed_since(changed[0])


def _changed_since(name: str) -> DataError:
    return DataError(
        f"{name} is not what it was at this step of the run, or is read with another tokenizer, so the run's own "
        "evaluation cannot be repeated",
        advice="restore the files and use the run's tokenizer, or pass --data",
        on_every_rank=True,
    )


def sets_of_the_user(options: Options, settings: Settings, tokenizer: Tokenizer | None, mesh: Mesh) -> list[HeldOut]:
    """Returns the sets of `--data`. One that the weights were trained on is still scored, with a warning."""
    sets = []
    trained = copy.deepcopy(settings.loader_state) or LoaderState()
    trained.fill_in_splits()
    for name, paths in options.data.items():
        opened = LoaderState(is_strict=True)  # it gains the ids of the set's content
        held_out = _named_set(name, "--data", paths, options.max_sequences, settings.exp, tokenizer, mesh, opened)
        files = [file for path in paths if not is_url(path) for file in find_path(path, "--data").files]
        parts = parts_of(files, trained.known_texts())  # records may have been appended to a file since
        ids = {*opened.named_sets, *(part.file_id for part in parts if part.size)}
        if (found := trained.find_source(ids)) and mesh.rank == 0:
            logger.warning(
                "--data %s is scored as you asked, but the weights were trained on it (%s), which lowers its loss",
                name,
                found[1].name,
            )
        sets.append(held_out._replace(was_trained_on=found is not None))
    return sets


def _named_set(
    name: str,
    key: str,
    paths: list[str],
    limit: int | None,
    exp: Experiment,
    tokenizer: Tokenizer | None,
    mesh: Mesh,
    loader_state: LoaderState,
) -> HeldOut:
    """Opens up to `limit` sequences of `paths`, or all of them, as a set. `key` is what messages call it."""
    vocab_size = exp.model_cfg.sizes.vocab
    opened = open_validation_set(key, paths, exp.data_cfg, tokenizer, vocab_size, mesh, loader_state=loader_state)
    rows = exp.trainer_cfg.micro_batch_size
    in_a_pass = rows * MICRO_BATCHES_A_STAGE * mesh.pp * mesh.dp
    limit = limit if limit and limit < opened.sequences else None
    passes = math.ceil((limit or opened.sequences) / in_a_pass)
    return HeldOut(name, opened.seq_len, opened.batches(limit, in_a_pass, rows), passes)


def score_sets(
    sets: list[HeldOut],
    exp: Experiment,
    model: PackedModel,
    loss: RunLoss,
    tokenizer: Tokenizer | None,
    progress: Progress,
) -> dict[str, dict[str, Any]]:
    """Returns the loss, the perplexity and the bits per byte of each set, by its name.

    The last two are None under a plug-in's loss, and bits per byte also where the tokens' bytes are not known.
    """
    is_cross_entropy = exp.trainer_cfg.loss is None
    token_bytes = bytes_of_tokens(tokenizer, exp.model_cfg.sizes.vocab) if is_cross_entropy else None
    if exp.model_cfg.compile and not exp.model_cfg.value_head:
        # Passes pad to the most rows that they have seen. After this one, a short first batch costs no second graph.
        padding = torch.full((exp.trainer_cfg.micro_batch_size, sets[0].seq_len), PADDING)
        model.evaluate([{"input_ids": torch.zeros_like(padding), "document_ids": padding}])
    scores = {}
    for held_out in sets:
        found = score(_watched(held_out, progress, model.mesh), loss.evaluate, token_bytes, model.mesh)
        if found is None:  # as in a run's own evaluation, the other sets are still scored
            logger.info("%s has no token to predict, so it has no score", held_out.name)
            continue
        scores[held_out.name] = {
            "seq_len": held_out.seq_len,
            "targets": found.targets,
            "loss": found.loss,
            "perplexity": float(torch.tensor(found.loss, dtype=torch.float64).exp()) if is_cross_entropy else None,
            "bits_per_byte": found.bits_per_byte,
        }
        if held_out.was_trained_on:
            scores[held_out.name]["trained_on"] = True
    with model.mesh.sync_errors():
        if not scores:
            raise DataError("the held-out data has no token to predict", advice="give documents of two tokens or more")
    return scores


def _watched(held_out: HeldOut, progress: Progress, mesh: Mesh) -> Iterable[Batch]:
    """Yields the set's batches and reports progress. If one rank cannot read a batch, all ranks raise."""
    batches = iter(held_out.batches)
    for done in itertools.count():
        with mesh.sync_errors():
            batch = next(batches, None)
        if batch is None:
            return
        progress.begin(f"scoring {held_out.name}", done / held_out.passes, held_out.seq_len)
        yield batch
