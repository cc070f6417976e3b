"""Defines the errors that the user can act on. Commands print their message without a traceback."""

import msgspec


class MegatronPPError(Exception):
    """This is the base class of our errors. Its message is the `problem`, followed by any `advice`."""

    on_every_rank = False
    """Whether all ranks are known to raise it, so that one of them can report it for all."""
    is_transient = False
    """Whether its cause may go away by itself, as an outage may. Unlike `__cause__`, this reaches other ranks."""

    def __init__(
        self,
        *args: object,
        advice: str | None = None,
        on_every_rank: bool | None = None,
        is_transient: bool | None = None,
    ) -> None:
        """Creates the error. A flag that is None keeps the value of the error's class."""
        super().__init__(*args)
        self.advice = advice
        """The advice on what the user can do about the problem."""
        if on_every_rank is not None:
            self.on_every_rank = on_every_rank
        if is_transient is not None:
            self.is_transient = is_transient

    @property
    def problem(self) -> str:
        """The part of the message that says what went wrong, without the advice."""
        return super().__str__()

    def add_remark(self, remark: str) -> None:
        """Ends the message with `remark`, in parentheses. The problem and the advice stay apart."""
        if self.advice:
            self.advice += f" ({remark})"
        else:
            self.args = (f"{self.problem} ({remark})",)

    def __str__(self) -> str:
        return f"{self.problem}; {self.advice}" if self.advice else self.problem


class ConfigError(MegatronPPError, ValueError):
    """A setting or argument cannot be honoured."""


class FolderInUseError(ConfigError):
    """Another job holds the lock of the run's folder. That may be a dead node's, which a restart waits for."""


class DataError(MegatronPPError, ValueError):
    """A data file, tokenizer or batch is missing or malformed."""


class HubError(DataError):
    """The Hugging Face hub did not give a file."""


class TrainingError(MegatronPPError, RuntimeError):
    """Training cannot go on."""

    on_every_rank = True


class NotFiniteError(TrainingError):
    """`model_cfg.check_nan` has found an output that is not finite."""


class OutOfMemoryError(TrainingError):
    """Some rank ran out of memory (OOM)."""

    on_every_rank = False


class FaultyRankError(TrainingError):
    """Some rank computes wrong results (silent data corruption, SDC). A restart without its node gets past it."""

    is_transient = True
    nodes: tuple[str, ...] = ()
    """The nodes to exclude. There are none if the fault could not be traced to any."""


class StoreError(MegatronPPError):
    """A request to an object store failed."""


class StoreDownError(StoreError):
    """An object store does not answer, or fails in another way that is transient."""

    is_transient = True


class StoreRefusedError(StoreError, ConfigError):
    """An object store refused a request, and would refuse it again."""


class NotInStoreError(StoreRefusedError):
    """An object store answered that it has no such file or bucket."""


class DataInStoreError(StoreError, DataError):
    """A store refuses to give token data, or its file is no longer the one that the run was reading."""


class TrainingStopped(MegatronPPError):
    """The run was saved and stopped before its end, by a signal or its wall-clock budget. Running it again resumes."""

    on_every_rank = True


class CheckpointError(MegatronPPError, RuntimeError):
    """A checkpoint cannot be written, read or used."""


class DamagedCheckpointError(CheckpointError):
    """A checkpoint's files are not the ones that were written."""


class ErrorRecord(msgspec.Struct):
    """A record holds one of the errors above as plain data, which can be sent to another rank as JSON."""

    kind: str
    problem: str
    advice: str | None
    is_transient: bool

    @staticmethod
    def of(error: MegatronPPError) -> "ErrorRecord":
        return ErrorRecord(type(error).__name__, error.problem, error.advice, error.is_transient)

    def to_error(self) -> MegatronPPError:
        kind = globals().get(self.kind)
        if not (isinstance(kind, type) and issubclass(kind, MegatronPPError)):
            kind = MegatronPPError
        return kind(self.problem, advice=self.advice, is_transient=self.is_transient)
