"""Reads the flags by which other trainers mask messages from the loss, and detects flags that are not supported."""

import functools
import re

from megatron_pp.config.data import Dropping
from megatron_pp.data.formats.notes import Notes
from megatron_pp.data.readers.fields import Fields, folded, words_of

SLIME_KEY = "step_loss_mask"
"""The flag of slime, which reads it on responses only. So its data may have it set on any message."""
_TRAINS_KEYS = ("weight", "loss", "train", "training", "trainable", "loss_mask", "loss_weight", "loss_scale", SLIME_KEY)
"""The names of a message's flag in OpenAI's format, ms-swift, Axolotl, verl and slime."""
_SKIPS_KEY = "masked"
"""The flag of torchtune, which has the opposite sense."""
KNOWN_KEYS = (*_TRAINS_KEYS, _SKIPS_KEY)
KTO_LABEL_KEYS = ("label", "kto_tag")
"""The names, in TRL and LLaMA-Factory, of the KTO label that tells a good example from a bad one."""
_ON_A_RECORD = r"loss|mask(s|ed|ing)?|weights?|trainable|(train|learn)_on"
_ON_A_MESSAGE = rf"{_ON_A_RECORD}|train\w*|learn\w*|supervised?|ignored?|skip|excluded?|labels?|target|grad"


def flags_of(message: Fields) -> dict[str, bool]:
    """Returns, for each known flag that the message has, whether it says to train on the message."""
    if message.get("train_detail"):
        raise message.error("'train_detail' trains on a part of a message, which is not supported; remove it")
    flags = {}
    for key in filter(None, map(message.find, KNOWN_KEYS)):
        if (flag := message.flag(key)) is None:
            raise message.error(f"{key!r} is {message.values[key]!r:.40}; use 1 or true, or 0 or false")
        flags[folded(key)] = flag != (folded(key) == _SKIPS_KEY)
    return flags


def marks_bad_example(record: Fields, dropping: Dropping, notes: Notes) -> bool:
    """Returns whether a record's KTO label marks it as a bad example.

    A 0 under `label` is ambiguous, since it may also be a class that says nothing of the response.
    """
    if (key := record.find("kto_tag")) and record.flag(key) is False:
        return True
    if (key := record.find("label")) is None or record.flag(key) is not False:
        return False
    if folded(str(record.values[key])) == "false":
        return True
    loss = f"{key!r} is 0, which may mark a bad response, and is not followed"
    notes.update(dropping.notes(record.where, {"label": loss}, "write false to leave such a record out"))
    return False


@functools.lru_cache(1024)
def looks_like_flag(key: str, is_on_message: bool) -> bool:
    """Returns whether a field's name suggests a loss flag. It goes by words: `computeLoss` does, `glossary` not."""
    return bool(re.search(rf"(^|_)({_ON_A_MESSAGE if is_on_message else _ON_A_RECORD})(_|$)", words_of(key)))
