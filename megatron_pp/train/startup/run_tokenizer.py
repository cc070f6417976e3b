"""Chooses the tokenizer of a run, and checks it against the vocabulary that the run's weights have learnt.

That vocabulary is known from the tokenizer that came with the weights, or else from the tokenizer records of the token
files that they were trained on. The run's own token files are checked against its tokenizer when they are opened.
"""

import logging
from pathlib import Path

from megatron_pp.checkpoint.assets import records_of_training_data, saved_tokenizer
from megatron_pp.checkpoint.step_folders import Checkpoint
from megatron_pp.config.model import PRETRAINED_KEY
from megatron_pp.data.tokenize.recorded_tokenizer import recorded_tokenizer, records_of
from megatron_pp.data.tokenize.tokenizer import ByteTokenizer, load_tokenizer
from megatron_pp.data.tokenize.tokenizer_loading import has_tokenizer, has_vocabulary_file
from megatron_pp.data.tokenize.tokenizer_record import TokenizerRecord, first_mismatch
from megatron_pp.data.tokenize.vocabulary import changed_meaning, list_the_same_tokens
from megatron_pp.distributed.process import current_place
from megatron_pp.errors import DataError
from megatron_pp.experiment.experiment import Experiment
from megatron_pp.lora.peft_files import KEY as ADAPTER_KEY
from megatron_pp.migrations.checkpoint import is_version_1
from megatron_pp.train.state.resume import saved_experiment

logger = logging.getLogger(__name__)

_TO_PERMIT = "set model_cfg.allow_new_vocabulary=true to teach the weights the new ids"


def tokenizer_name(exp: Experiment, start: Checkpoint | None, is_resumed: bool) -> str | None:
    """Returns `data_cfg.tokenizer`, else the tokenizer of the weights, else the one that the token files record.

    It raises DataError if the run's token ids would mean other tokens than they did when the weights were trained.
    """
    named = exp.data_cfg.tokenizer
    own = _tokenizer_of_weights(exp, start, is_resumed)
    is_checked = not exp.model_cfg.allow_new_vocabulary
    if own is not None:
        if not named or _checkpoint_stands_in(named, own, start):
            return own
        if is_checked:
            _require_same_tokens(own, named)
        return named
    if named:
        if start and is_checked:
            _require_tokenizer_of_training_data(start, named)
        return named
    if exp.data_cfg.source or (is_resumed and start and _has_the_same_paths(exp, start)):
        return None
    records = records_of(_training_paths(exp), exp.data_cfg)
    if start and records and is_checked:
        _require_vocabulary_of_training_data(start, records[0])
    # A tokenizer would split token files that have no index into documents, so a run that began without one stays so.
    return _tokenizer_of_data(records) if records and not is_resumed else None


def _tokenizer_of_weights(exp: Experiment, start: Checkpoint | None, is_resumed: bool) -> str | None:
    """Returns the tokenizer that came with the most recently trained weights, if any.

    An adapter's folder counts only if it has a vocabulary, since it may hold just a tokenizer's settings.
    """
    pretrained = exp.model_cfg.pretrained
    adapter = exp.model_cfg.lora and exp.model_cfg.lora.adapter
    if adapter and not is_resumed and has_vocabulary_file(adapter, ADAPTER_KEY):
        return adapter
    own = saved_tokenizer(start) if start else None
    if own or not pretrained or (is_resumed and not Path(pretrained).expanduser().is_dir()):
        return own
    return pretrained if has_tokenizer(pretrained, PRETRAINED_KEY) else None


def _checkpoint_stands_in(named: str, own: str, start: Checkpoint | None) -> bool:
    """Returns whether the checkpoint's copy of the tokenizer is used in place of the `named` one.

    The copy stands in for a folder that is gone, and for a name on the hub, whose files may change.
    """
    saved = saved_experiment(start) if start and own == saved_tokenizer(start) else None
    return saved is not None and saved.data_cfg.tokenizer == named and not Path(named).expanduser().exists()


def _require_same_tokens(own: str, named: str) -> None:
    """Raises DataError if the `named` tokenizer gives any id another meaning than the weights' `own` does."""
    if own == named or list_the_same_tokens(own, named):
        return
    tokenizer = load_tokenizer(named)
    try:
        learnt = load_tokenizer(own, "the tokenizer of the weights")
    except DataError as error:  # if their tokenizer cannot be loaded, naming another is the only way to train them
        _warn(f"{error}. So data_cfg.tokenizer={named} cannot be compared with it")
        return
    if change := changed_meaning(learnt, tokenizer):
        raise DataError(
            f"data_cfg.tokenizer={named} has another vocabulary than the weights were trained with ({own}): {change}",
            advice=f"set data_cfg.tokenizer=None to use theirs, or {_TO_PERMIT}",
        )


def _require_tokenizer_of_training_data(start: Checkpoint, named: str) -> None:
    """Raises DataError if the `named` tokenizer does not match the token files that `start` was trained on."""
    records = records_of_training_data(start)
    if records and (mismatch := first_mismatch(records, load_tokenizer(named))):
        record, fault = mismatch
        raise DataError(
            f"{start.folder} was trained on the tokens of {record.tokenizer}, and data_cfg.tokenizer={named} {fault}",
            advice=f"name the first, or {_TO_PERMIT}",
        )


def _require_vocabulary_of_training_data(start: Checkpoint, of_the_data: TokenizerRecord) -> None:
    """Raises DataError if the run's token files have another vocabulary than those that `start` was trained on."""
    for record in records_of_training_data(start):
        if record.vocabulary != of_the_data.vocabulary:
            raise DataError(
                f"{start.folder} was trained on the tokens of {record.tokenizer}, and the data has those of "
                f"{of_the_data.tokenizer}, which has another vocabulary",
                advice=f"preprocess it again, or {_TO_PERMIT}",
            )


def _tokenizer_of_data(records: list[TokenizerRecord]) -> str | None:
    """Returns the tokenizer that the token files were preprocessed with, if it can still be loaded."""
    if name := recorded_tokenizer(records):
        logger.info("tokenizer: %s, which the data was preprocessed with", name)
    elif len({record.vocabulary for record in records}) == 1:  # else the run is about to refuse the data
        _warn(
            f"the data was preprocessed with {records[0].tokenizer}, which cannot be loaded or has changed, so "
            "checkpoints carry no tokenizer; name it in data_cfg.tokenizer, or later with --tokenizer"
        )
    return name


def _warn(text: str) -> None:
    if current_place().rank == 0:
        logger.warning("%s", text)


def _training_paths(exp: Experiment) -> list[str]:
    return [path for phase in exp.data_cfg.by_phase() for path in phase.paths]


def _has_the_same_paths(exp: Experiment, start: Checkpoint) -> bool:
    saved = saved_experiment(start)
    return saved is not None and _training_paths(saved) == _training_paths(exp)


def check_fallback_to_bytes(exp: Experiment, start: Checkpoint | None, is_resumed: bool, vocab_size: int) -> None:
    """Raises DataError if text has been read as bytes, for lack of a tokenizer, and the weights never learnt bytes."""
    weights = start.folder if start else exp.model_cfg.pretrained or (exp.model_cfg.lora and exp.model_cfg.lora.adapter)
    if not weights or (start and is_resumed and _has_always_read_bytes(exp, start, vocab_size)):
        return
    raise DataError(
        f"{weights} has a vocabulary of {vocab_size:,} and records no tokenizer, so text would be read as bytes",
        advice="set data_cfg.tokenizer to the one that it was trained with, or to bytes",
    )


def _has_always_read_bytes(exp: Experiment, start: Checkpoint, vocab_size: int) -> bool:
    """Returns whether the run that saved `start` was trained on bytes.

    A checkpoint of format version 1 does not record that, so it is inferred from the size of the vocabulary.
    """
    if is_version_1(start.manifest.stop_ids) and vocab_size == ByteTokenizer().vocab_size:
        return True
    saved = saved_experiment(start)
    began_with_weights = exp.model_cfg.pretrained or exp.checkpoint_cfg.init_from
    if saved is None or saved.data_cfg.tokenizer or began_with_weights:
        return False
    return saved.data_cfg.paths == exp.data_cfg.paths
