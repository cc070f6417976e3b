"""Turns an exception in a plug-in's code into one of our errors, which names the plug-in and the line."""

import contextlib
import sysconfig
import traceback
from collections.abc import Iterator
from pathlib import Path

from megatron_pp.errors import ConfigError, MegatronPPError

_OURS = f"{Path(__file__).parents[2]}/"
_LIBRARIES = tuple(f"{sysconfig.get_path(name)}/" for name in ("stdlib", "purelib", "platlib"))


@contextlib.contextmanager
def explaining_user_errors(name: str, kind: type[MegatronPPError] = ConfigError) -> Iterator[None]:
    """Re-raises an exception from the user's code as `kind`, with its file and line. Our own errors pass unchanged.

    `name` says what the body calls, such as `build() of trainer_cfg.loss (dpo)`.
    """
    try:
        yield
    except MegatronPPError:
        raise
    except Exception as error:  # a user's code may raise anything
        frames = traceback.extract_tb(error.__traceback__)
        theirs = [frame for frame in frames if not frame.filename.startswith((_OURS, *_LIBRARIES))]
        place = f" at {theirs[-1].filename}, line {theirs[-1].lineno}" if theirs else ""
        raise kind(f"{name} failed{place}: {type(error).__name__}: {error}") from error
