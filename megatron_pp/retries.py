"""Tells storage faults that may pass from those that last, and tries again after the first kind."""

import errno
from collections.abc import Callable
from typing import TypeVar

import tenacity

from megatron_pp.errors import MegatronPPError

Result = TypeVar("Result")

_LASTING = {
    errno.EACCES,
    errno.EEXIST,
    errno.EFBIG,
    errno.EINVAL,
    errno.EISDIR,
    errno.ELOOP,
    errno.ENAMETOOLONG,
    errno.ENOENT,
    errno.ENOTDIR,
    errno.ENOTEMPTY,
    errno.EPERM,
}


def may_pass(error: BaseException | None) -> bool:
    """True of EIO, ESTALE, a full disk and the like, and of our own errors that such a fault caused."""
    if isinstance(error, MegatronPPError):
        return error.is_passing or may_pass(error.__cause__)
    return isinstance(error, OSError) and error.errno is not None and error.errno not in _LASTING


def retried(action: Callable[[], Result], seconds: float = 2.0) -> Result:
    """`action` must be safe to repeat from any point. It gets a second try however long the first took."""
    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(may_pass),
        wait=tenacity.wait_exponential(multiplier=0.05, max=10),
        stop=tenacity.stop_before_delay(seconds) & tenacity.stop_after_attempt(2),
        reraise=True,
    )(action)
