"""What a check says."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    """A warning costs speed, and a failure stops training. The text of either ends in what to do."""

    status: Literal["ok", "note", "warning", "FAILED"]
    text: str
