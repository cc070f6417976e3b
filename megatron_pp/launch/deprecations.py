"""Shows the DeprecationWarning of a config key as a line of the log, for those who use the command line."""

import contextlib
import logging
import warnings
from collections.abc import Iterator
from typing import Any

logger = logging.getLogger(__name__)

_START_OF_OUR_MESSAGES = "model_cfg"


@contextlib.contextmanager
def logging_deprecated_keys(rank: int) -> Iterator[None]:
    """Logs each deprecated key once, on rank 0, while the body runs. Other warnings are shown as before."""
    show_as_before = warnings.showwarning
    logged: set[str] = set()

    def show(message: Warning | str, category: type[Warning], *args: Any, **kwargs: Any) -> None:
        text = str(message)
        if category is not DeprecationWarning or not text.startswith(_START_OF_OUR_MESSAGES):
            show_as_before(message, category, *args, **kwargs)
        elif rank == 0 and text not in logged:
            logged.add(text)
            logger.warning("%s", text)

    warnings.filterwarnings("default", _START_OF_OUR_MESSAGES, DeprecationWarning)  # Python would hide them
    warnings.showwarning = show
    try:
        yield
    finally:
        warnings.showwarning = show_as_before
