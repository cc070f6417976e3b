"""Ends a command after an error that the user can act on, and tells the job whether a restart could help."""

import contextlib
import signal
import socket
import sys
import time
from collections.abc import Iterator

from megatron_pp.distributed.job_folder import tell_script
from megatron_pp.distributed.process import abandon_job, current_place, has_launcher, loaded_torch_distributed
from megatron_pp.errors import (
    ConfigError,
    DataError,
    FolderInUseError,
    HubError,
    MegatronPPError,
    OutOfMemoryError,
    StoreError,
    TrainingError,
)
from megatron_pp.storage.faults import is_transient
from megatron_pp.utils.terminal import print_safely

EXIT_FAILED = 1
EXIT_INTERRUPTED = 130
_WAIT_FOR_REPORT_SECONDS = 30
_MAY_BE_TRANSIENT = FolderInUseError, StoreError, HubError, OutOfMemoryError, TimeoutError, socket.gaierror


@contextlib.contextmanager
def reporting_errors() -> Iterator[None]:
    """Ends the process with one message and no traceback when the user can fix the cause."""
    try:
        yield
    except KeyboardInterrupt:
        abandon_job()
        sys.exit(EXIT_INTERRUPTED)
    except MegatronPPError as error:
        abandon_job()
        if would_happen_again(error):
            tell_script("no-restart")
        if not error.on_every_rank or current_place().local_rank == 0:
            print_safely(f"error: {error}", sys.stderr)
        elif has_launcher():
            # A launcher ends the rest when one rank exits, so this rank waits for the one that prints.
            signal.signal(signal.SIGTERM, lambda *_: sys.exit(EXIT_FAILED))
            time.sleep(_WAIT_FOR_REPORT_SECONDS)
        sys.exit(EXIT_FAILED)


def would_happen_again(error: MegatronPPError) -> bool:
    """Returns whether a restart would fail too, as it would after a bad setting, bad data or divergence.

    An object store may refuse because of expired credentials, and an OOM may come from fragmentation or another
    process. So those count as transient, as does any error that one of them or the network has caused.
    """
    if not isinstance(error, ConfigError | DataError | TrainingError) or is_transient(error):
        return False
    dist = loaded_torch_distributed()
    may_be_transient = (*_MAY_BE_TRANSIENT, dist.DistError) if dist else _MAY_BE_TRANSIENT
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, may_be_transient):
        cause = cause.__cause__
    return cause is None
