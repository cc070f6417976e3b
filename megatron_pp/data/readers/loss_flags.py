"""Reads the fields by which other trainers say which messages to learn, and finds those that we cannot follow."""

import functools
import re

from megatron_pp.config.data import Dropping
from megatron_pp.data.formats.notes import Notes
from megatron_pp.data.readers.fields import Fields, folded, words_of

SLIME_KEY = "step_loss_mask"
"""slime reads this on responses only, so its data may have it set on any message."""
_TRAINS_KEYS = ("weight", "loss", "train", "training", "trainable", "loss_mask", "loss_weight", "loss_scale", SLIME_KEY)
"""What OpenAI, ms-swift, Axolotl, verl and slime call a message's flag."""
_SKIPS_KEY = "masked"
"""torchtune's flag has the opposite sense."""
KNOWN_KEYS = (*_TRAINS_KEYS, _SKIPS_KEY)
VERDICT_KEYS = ("label", "kto_tag")
"""What TRL and LLaMA-Factory call the field that tells a good example from a bad one."""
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
    """Reads KTO's verdict. A 0 under `label` may be that too, or a class that says nothing of the response."""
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
    """Goes by the words of the name, so that `computeLoss` is one and `glossary` is not."""
    return bool(re.search(rf"(^|_)({_ON_A_MESSAGE if is_on_message else _ON_A_RECORD})(_|$)", words_of(key)))
