"""Defines the result that a health check reports."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    """One line of the doctor's report.

    A warning is about something that costs speed, and a failure about something that stops training. The text of either
    ends in what to do.
    """

    status: Literal["ok", "note", "warning", "FAILED"]
    text: str
