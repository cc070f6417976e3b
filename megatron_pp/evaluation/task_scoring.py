"""Joins lm-eval, on rank 0, with the model on all ranks. lm-eval is optional, so it is imported late."""

from typing import Any

from megatron_pp.checkpoint.step_folders import Checkpoint
from megatron_pp.data.tokenize.tokenizer import Tokenizer
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.errors import ConfigError
from megatron_pp.evaluation.frozen_model import splitting_evenly
from megatron_pp.evaluation.limits import Limits
from megatron_pp.evaluation.options import TaskOptions
from megatron_pp.evaluation.progress import Progress
from megatron_pp.evaluation.relay import Relay
from megatron_pp.evaluation.settings import Settings
from megatron_pp.evaluation.token_model import TokenModel
from megatron_pp.packed_model import PackedModel


class TaskScoring:
    """Scores lm-eval's tasks on a model in any layout. Every rank builds one, and calls `run`."""

    def __init__(
        self, checkpoint: Checkpoint, settings: Settings, tokenizer: Tokenizer | None, options: TaskOptions, mesh: Mesh
    ) -> None:
        if tokenizer is None:
            raise ConfigError(
                f"{checkpoint.folder} records no tokenizer, and tasks are text", advice="name it with --tokenizer"
            )
        if options.apply_chat_template and tokenizer.chat_template is None:
            raise ConfigError(
                "--apply-chat-template needs a tokenizer that has one",
                advice="name it with --tokenizer, or drop the flag",
            )
        self._tokenizer = tokenizer
        self._rows = settings.exp.trainer_cfg.micro_batch_size
        limits = Limits.of(checkpoint, settings, tokenizer, options.max_length)
        lengths = limits.row_lengths(settings.exp.data_cfg.seq_len)
        self.row_lengths = [splitting_evenly(length, mesh) for length in lengths]
        self._tasks: Any = _load_tasks(options, tokenizer, limits) if mesh.rank == 0 else None

    def run(self, model: PackedModel, progress: Progress) -> dict[str, Any] | None:
        """Returns lm-eval's results on rank 0, and None on the other ranks."""
        relay = Relay(TokenModel(model, self._tokenizer, self._rows, self.row_lengths, progress), progress)
        return relay.lead(lambda: self._tasks.score(relay))


def _load_tasks(options: TaskOptions, tokenizer: Tokenizer, limits: Limits) -> Any:
    try:
        from megatron_pp.evaluation.tasks import Tasks
    except ImportError as error:
        raise ConfigError(
            f"--tasks needs lm-eval, which cannot be imported ({error})",
            advice="run `pip install 'lm-eval>=0.4.13,<0.5'`",
        ) from error
    return Tasks(options, tokenizer, limits)
