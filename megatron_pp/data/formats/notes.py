"""Notes are warnings about what was left out of the data or looks wrong.

They are counted, and stored with the tokens.
"""

import logging
from collections import Counter
from collections.abc import Mapping

from megatron_pp.utils.urls import without_credentials

logger = logging.getLogger(__name__)

Notes = Counter[str]
"""The number of times that each warning applied."""


def warn_of(name: str, notes: Mapping[str, int]) -> None:
    """Logs each note on the dataset `name`, with its count."""
    name = without_credentials(name)
    for note, count in notes.items():
        logger.warning("%s: %s (%s)", name, note, "once" if count == 1 else f"{count:,} times")
