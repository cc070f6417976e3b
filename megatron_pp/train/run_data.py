"""Opens a run's data with the tokenizer of its weights, from the position in its checkpoint, and says what changed."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from megatron_pp.checkpoint.assets import saved_tokenizer
from megatron_pp.checkpoint.history import Checkpoint
from megatron_pp.config.data import DataConfig
from megatron_pp.config.huggingface import KEY as PRETRAINED_KEY
from megatron_pp.data.corpus import Corpus
from megatron_pp.data.history import Batching, History
from megatron_pp.data.tokenizer import ByteTokenizer
from megatron_pp.data.tokenizer_loading import has_tokenizer
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.errors import DataError
from megatron_pp.experiment.experiment import Experiment
from megatron_pp.train.resume import Position, saved_experiment, saved_history

logger = logging.getLogger(__name__)

_NAMES_SHOWN = 3


def open_run_data(exp: Experiment, start: Checkpoint | None, resumed: Position | None, mesh: Mesh) -> Corpus:
    """`start` has the weights: the run's own checkpoint if it is `resumed`, else that of `init_from`."""
    with mesh.failing_together():
        cfg = replace(exp.data_cfg, tokenizer=_tokenizer_name(exp, start, resumed is not None))
    history, consumed = None, resumed.samples if resumed else 0
    if start and resumed:
        history = saved_history(start) or _history_of_version_1(exp, cfg, start, resumed, mesh)
    earlier = dict(history.sources) if history else {}
    in_use = list(history.phases[-1].shares()) if history else []
    corpus = Corpus(cfg, exp.model_cfg.vocab_size, exp.trainer_cfg.seed, mesh, history, consumed)
    corpus.history.set_batch_size(resumed.step + 1 if resumed else 1, consumed, exp.trainer_cfg.global_batch_size)
    with mesh.failing_together():
        if cfg.tokenizer is None and corpus.tokenizer is not None:
            _doubt_bytes(exp, start, resumed is not None, corpus.vocab_size, mesh)
    if mesh.rank == 0 and consumed:
        new = [it.stream.name for it in corpus.datasets if it.content_id not in earlier]
        ids = {it.content_id for it in corpus.datasets}
        _report_changes([earlier[source].name for source, *_ in in_use if source not in ids], new)
    if mesh.rank == 0 and start and not resumed and _replays(start, exp, corpus.history):
        logger.warning(
            "%s was trained on this data with this seed, so this run replays its samples in the same order; "
            "change trainer_cfg.seed for another order, or resume that run to go on with unseen samples",
            start.folder,
        )
    return corpus


def _tokenizer_name(exp: Experiment, start: Checkpoint | None, is_resumed: bool) -> str | None:
    named, pretrained = exp.data_cfg.tokenizer, exp.model_cfg.pretrained
    own = saved_tokenizer(start) if start else None
    if named:
        # The checkpoint's copy stands in for a folder that is gone, and for a hub name, whose files may change.
        saved = saved_experiment(start) if start else None
        is_the_same = saved is not None and saved.data_cfg.tokenizer == named and not Path(named).expanduser().exists()
        return own if own and is_the_same else named
    if own or not pretrained or (is_resumed and not Path(pretrained).expanduser().is_dir()):
        return own
    return pretrained if has_tokenizer(pretrained, PRETRAINED_KEY) else None


def _doubt_bytes(exp: Experiment, start: Checkpoint | None, is_resumed: bool, vocab_size: int, mesh: Mesh) -> None:
    """Nothing names a tokenizer, so text has been read as bytes. That is right only for weights that learnt them."""
    saved = saved_experiment(start) if start else None
    # A checkpoint of version 1, without its run's folder, does not say that it was trained on bytes.
    always_did = is_resumed and saved and saved.data_cfg.paths == exp.data_cfg.paths and not saved.data_cfg.tokenizer
    if start and vocab_size != ByteTokenizer().vocab_size and not (always_did and not _began_with_weights(exp)):
        raise DataError(
            f"{start.folder} has a vocabulary of {vocab_size:,} and records no tokenizer, so text would be read as "
            "bytes; set data_cfg.tokenizer to the one that it was trained with, or to bytes"
        )
    if exp.model_cfg.pretrained and mesh.rank == 0:
        logger.warning(
            "%s has no tokenizer, so text is read as bytes; see data_cfg.tokenizer", exp.model_cfg.pretrained
        )


def _began_with_weights(exp: Experiment) -> bool:
    return bool(exp.model_cfg.pretrained or exp.checkpoint_cfg.init_from)


def _history_of_version_1(exp: Experiment, cfg: DataConfig, start: Checkpoint, at: Position, mesh: Mesh) -> History:
    """Version 1 kept only a count of samples. The data as the checkpoint describes it tells where each source stood."""
    saved = saved_experiment(start)
    assert saved is not None
    history, found = None, None
    for candidate in _data_as_it_was(saved.data_cfg, cfg):
        try:
            corpus = Corpus(candidate, exp.model_cfg.vocab_size, exp.trainer_cfg.seed, mesh, is_quiet=True)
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
    if at.samples == at.step * saved.trainer_cfg.global_batch_size:
        history.batchings = [Batching(1, 0, saved.trainer_cfg.global_batch_size)]
    return history


def _data_as_it_was(saved: DataConfig, now: DataConfig) -> Iterator[DataConfig]:
    saved = replace(saved, tokenizer=now.tokenizer, cache_dir=now.cache_dir, token_dtype=now.token_dtype)
    if saved != now:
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


def _replays(parent: Checkpoint, exp: Experiment, ours: History) -> bool:
    saved, theirs = saved_experiment(parent), saved_history(parent)
    if saved is None or saved.trainer_cfg.seed != exp.trainer_cfg.seed or not parent.manifest.extra["position"]["step"]:
        return False
    if theirs is None:
        return saved.data_cfg.paths[0] == exp.data_cfg.paths[0] and saved.data_cfg.seq_len == exp.data_cfg.seq_len
    cuts = {cut for phase in theirs.phases for cut in phase.shares()}
    shared = (source for source, *_ in cuts & ours.phases[0].shares().keys())
    return any(theirs.sources[source].number == ours.sources[source].number for source in shared)
