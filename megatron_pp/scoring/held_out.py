"""The loss of a checkpoint on held-out data: the run's own, or any that the user names."""

import contextlib
import copy
import itertools
import logging
import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from megatron_pp.checkpoint.history import Checkpoint
from megatron_pp.config.data import validation_key
from megatron_pp.data.corpus import Corpus, PlannedPhase
from megatron_pp.data.history import History
from megatron_pp.data.plug_in_data import PlugInData
from megatron_pp.data.token_bytes import bytes_of_tokens
from megatron_pp.data.tokenizer import Tokenizer
from megatron_pp.data.validation import open_validation_set
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.errors import ConfigError, DataError
from megatron_pp.experiment.experiment import Experiment
from megatron_pp.model.pack import PADDING
from megatron_pp.packed_model import PackedModel
from megatron_pp.scoring.frozen_model import MICRO_BATCHES_A_STAGE
from megatron_pp.scoring.progress import Progress
from megatron_pp.scoring.settings import Settings
from megatron_pp.train.evaluation import Batch, score
from megatron_pp.train.loss import RunLoss

logger = logging.getLogger(__name__)


class HeldOut(NamedTuple):
    name: str
    seq_len: int
    batches: Iterable[Batch]
    """This data rank's micro-batches of each pass."""
    passes: int


def sets_of_the_run(
    settings: Settings, checkpoint: Checkpoint, tokenizer: Tokenizer | None, mesh: Mesh
) -> list[HeldOut]:
    """The sequences of the run's own evaluation at this step, under their names in metrics.jsonl."""
    exp, sets = settings.exp, []
    cfg, trainer = exp.data_cfg, exp.trainer_cfg
    if cfg.source or cfg.val_fraction:
        data = _training_data(settings, tokenizer, mesh)
        with mesh.failing_together():
            sizes = trainer.eval_iters, trainer.global_batch_size, trainer.micro_batch_size
            batches = data.validation_batches(*sizes, settings.first_sample)
        sets += [HeldOut("val_loss", cfg.seq_len, batches, len(batches))] * bool(batches)
    at_first = replace(exp, data_cfg=replace(cfg, seq_len=settings.named_sets_length))
    for name, paths in (cfg.validation or {}).items():
        limit = trainer.eval_iters * trainer.global_batch_size
        sets.append(named_set(f"val_loss/{name}", validation_key(name), paths, limit, at_first, tokenizer, mesh))
    with mesh.failing_together():
        if not sets:
            raise ConfigError(f"the run of {checkpoint.folder} holds no data out; pass --data or --tasks")
    return sets


def _training_data(settings: Settings, tokenizer: Tokenizer | None, mesh: Mesh) -> Corpus | PlugInData:
    """A source's place in the run's history seeds the order of its held-out sequences.

    Without a history, the earlier phases give the sources their places, as long as their files are there.
    """
    exp, history = settings.exp, copy.deepcopy(settings.history)
    vocab_size, seed = exp.model_cfg.vocab_size, exp.trainer_cfg.seed
    phases = [*settings.earlier_phases, PlannedPhase(settings.first_sample, exp.data_cfg)]
    phases = [it._replace(cfg=replace(it.cfg, tokenizer=tokenizer.source if tokenizer else None)) for it in phases]
    if exp.data_cfg.source:
        return PlugInData(phases[-1].cfg, vocab_size, seed, mesh, history or History())
    if history is None and settings.earlier_phases:
        with contextlib.suppress(DataError):  # every rank raises it
            return Corpus(phases, vocab_size, seed, mesh, is_quiet=True)
    return Corpus(phases[-1:], vocab_size, seed, mesh, history, is_quiet=True)


def named_set(
    name: str, key: str, paths: list[str], limit: int | None, exp: Experiment, tokenizer: Tokenizer | None, mesh: Mesh
) -> HeldOut:
    """Up to `limit` sequences of `paths`, or all. `key` is what messages call it."""
    opened = open_validation_set(key, paths, exp.data_cfg, tokenizer, exp.model_cfg.sizes.vocab, mesh)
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
    """Perplexity and bits per byte are None under a plug-in's loss, and the latter where the bytes are not known."""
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
    with model.mesh.failing_together():
        if not scores:
            raise DataError("the held-out data has no token to predict; give documents of two tokens or more")
    return scores


def _watched(held_out: HeldOut, progress: Progress, mesh: Mesh) -> Iterable[Batch]:
    """Its batches. If a rank cannot read one, all hear of it."""
    batches = iter(held_out.batches)
    for done in itertools.count():
        with mesh.failing_together():
            batch = next(batches, None)
        if batch is None:
            return
        progress.begin(f"scoring {held_out.name}", done / held_out.passes, held_out.seq_len)
        yield batch
