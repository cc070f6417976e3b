"""Errors that the user can act on. Commands print their message without a traceback."""


class MegatronPPError(Exception):
    """The message names the cause and the fix."""

    on_every_rank = False
    """Whether all ranks are known to raise it, so that one of them can report it for all."""
    is_passing = False
    """Whether its cause may pass, as a storage fault may. Unlike `__cause__`, this travels to other ranks."""

    def __init__(self, *args: object, on_every_rank: bool = False) -> None:
        super().__init__(*args)
        self.on_every_rank |= on_every_rank


class ConfigError(MegatronPPError, ValueError):
    """A setting or argument cannot be honoured."""


class DataError(MegatronPPError, ValueError):
    """A data file, tokenizer or batch is missing or malformed."""


class HubError(DataError):
    """The Hugging Face hub did not give a file."""


class TrainingError(MegatronPPError, RuntimeError):
    """Training cannot go on."""

    on_every_rank = True


class OutOfMemoryError(TrainingError):
    """An allocation failed on some rank."""

    on_every_rank = False


class FaultyRankError(TrainingError):
    """Some rank computes wrongly. A restart without its node gets past it."""

    is_passing = True
    nodes: tuple[str, ...] = ()
    """The nodes to keep out. Empty if the fault could not be pinned on any."""


class StoreDownError(MegatronPPError):
    """An object store does not answer."""

    is_passing = True


class TrainingStopped(MegatronPPError):
    """The run was saved and stopped before its end, by a signal or its wall-clock budget. Running it again resumes."""

    on_every_rank = True


class CheckpointError(MegatronPPError, RuntimeError):
    """A checkpoint cannot be written, read or used."""


class DamagedCheckpointError(CheckpointError):
    """A checkpoint's files are not the ones that were written."""
