"""Refuses SFT chats that are longer than seq_len, or reports how many `data_cfg.long_chats` drops or truncates."""

import logging
from collections.abc import Iterable

from megatron_pp.data.formats.token_stream import TokenStream
from megatron_pp.data.loader.windows import CUT_CHATS, AnyWindows, WholeDocumentWindows
from megatron_pp.errors import DataError
from megatron_pp.utils.text import counted

logger = logging.getLogger(__name__)

_OUTCOMES = {
    "drop": "they are left out",
    "truncate": "they lose their ends",
    CUT_CHATS: "their later tokens do not see the prompt, as when this run began; see data_cfg.long_chats",
}


def handling_of_long_chats(setting: str, is_strict: bool) -> str:
    """Returns how long chats are handled. A run that an earlier release began cuts them, unless its user sets this."""
    return CUT_CHATS if setting == "refuse" and not is_strict else setting


def check_long_chats(
    windows: Iterable[tuple[TokenStream, AnyWindows]], key: str, seq_len: int, handling: str, is_quiet: bool
) -> None:
    """Raises DataError if a chat does not fit `seq_len` and `handling` is "refuse". Otherwise it warns of such chats.

    `key` is the name, in messages, of the setting that `seq_len` comes from.
    """
    too_long = [
        (stream, of_stream.long_chats)
        for stream, of_stream in windows
        if isinstance(of_stream, WholeDocumentWindows) and len(of_stream.long_chats)
    ]
    if not too_long:
        return
    stream, longest = max(too_long, key=lambda pair: pair[1].max())
    count = sum(len(lengths) for _, lengths in too_long)
    fitting = longest.max() - 1
    found = f"{counted(count, 'chat does', 'chats do')} not fit {key}={seq_len}"
    if handling == "refuse":
        raise DataError(
            f"{found} (the longest is in {stream.name}), and a cut would part responses from their prompts",
            advice=f"set {key}={fitting}, which fits all, or set data_cfg.long_chats to drop or truncate",
        )
    if not is_quiet:
        logger.warning("%s: %s, so %s; all would fit %d", stream.name, found, _OUTCOMES[handling], fitting)
