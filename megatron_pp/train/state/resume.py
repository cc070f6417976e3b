"""Where a run stands, and how it gets back there from a checkpoint."""

import copy
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

import msgspec

from megatron_pp.checkpoint.step_folders import Checkpoint
from megatron_pp.config.schema.keys import checked, flatten
from megatron_pp.data.loader.loader_state import LoaderState
from megatron_pp.errors import CheckpointError
from megatron_pp.experiment.batch_schedule import Batching, BatchSchedule, Past
from megatron_pp.experiment.experiment import Experiment
from megatron_pp.migrations.data_state import batchings_of
from megatron_pp.train.state.loss_spikes import SpikeWatch

_FP8_RECIPE = "model_cfg.fp8_recipe"

KEEP_CHECKPOINTS, KEEP_BROADCASTS = "checkpoint_cfg.keep", "model_cfg.lora.keep_broadcasts"


@dataclass
class TrainingState:
    step: int = 0
    samples: int = 0
    """Sequences consumed. With the seed and the data's history, it decides the next batch."""
    tokens: int = 0
    skipped_in_a_row: int = 0
    corpus_tokens: int | None = None
    """The count of training tokens, which is all that a checkpoint of format version 1 says of its data."""
    spared_up_to: dict[str, int] = field(default_factory=dict)
    """For KEEP_CHECKPOINTS and KEEP_BROADCASTS, the step at which it was lowered. Nothing up to there is pruned."""
    milestones: list[int] = field(default_factory=list)
    """They stay, whatever `keep_every` becomes."""
    skipped_steps: list[int] = field(default_factory=list)
    """Those that `skip_steps` or a rollback has passed over."""
    checked_step: int = 0
    """The last step after which the checks of `replay_interval` passed."""
    spikes: SpikeWatch = field(default_factory=SpikeWatch)

    def __post_init__(self) -> None:
        if self.spikes.healthy_step is None:
            first_in_doubt = self.spikes.high_steps[0] - 1 if self.spikes.high_steps else self.step
            self.spikes.healthy_step = max(first_in_doubt - 1, 0)

    def advance(self, batch_schedule: BatchSchedule) -> None:
        self.step += 1
        self.samples, self.tokens = batch_schedule.samples_of(self.step).stop, batch_schedule.tokens_after(self.step)
        if self.step in batch_schedule.skipped:
            self.skipped_steps.append(self.step)

    def spares(self, keep_key: str, step: int) -> bool:
        """Whether what was saved at `step` stays, however low that key is."""
        is_milestone = keep_key == KEEP_CHECKPOINTS and step in self.milestones
        return is_milestone or step <= self.spared_up_to.get(keep_key, -1)


def trainer_state(exp: Experiment, position: TrainingState, history: LoaderState) -> dict[str, Any]:
    data = msgspec.to_builtins(history.up_to(position.step, position.samples))
    return {"position": asdict(position), "experiment": exp.as_stored(), "data": data}


def saved_experiment(checkpoint: Checkpoint) -> Experiment | None:
    """Without its plug-ins, whose fields may have changed since. None if the trainer did not save it."""
    extra = checkpoint.manifest.extra
    if {"position", "experiment"} <= extra.keys():
        return checked(Experiment, _without_plug_ins(extra["experiment"]))
    return None


def _without_plug_ins(section: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_plug_ins(value) if isinstance(value, dict) else value
        for key, value in section.items()
        if not any(isinstance(item, dict) and "tag" in item for item in (value if isinstance(value, list) else [value]))
    }


def saved_loader_state(checkpoint: Checkpoint) -> LoaderState | None:
    """None in format version 1."""
    extra = checkpoint.manifest.extra
    return msgspec.convert(extra["data"], LoaderState) if {"position", "experiment", "data"} <= extra.keys() else None


def saved_training_state(checkpoint: Checkpoint) -> TrainingState | None:
    """None if neither the trainer nor an import made the checkpoint."""
    extra = checkpoint.manifest.extra
    if {"position", "experiment"} <= extra.keys():
        return msgspec.convert(copy.deepcopy(extra["position"]), TrainingState)
    return TrainingState(*map(extra["imported"].get, ("step", "samples", "tokens"))) if "imported" in extra else None


def is_finished(checkpoint: Checkpoint) -> bool:
    """Returns whether a checkpoint of the trainer is at the end of the run that its own config describes."""
    cfg, position = checkpoint.manifest.extra["experiment"]["trainer_cfg"], checkpoint.manifest.extra["position"]
    if cfg.get("train_tokens"):
        return position["tokens"] >= cfg["train_tokens"]
    return position["step"] >= cfg["train_iters"]


def past_of(checkpoint: Checkpoint, position: TrainingState) -> Past:
    """Returns what the run had done by `position`, which is that of the checkpoint."""
    extra = checkpoint.manifest.extra
    stored = batchings_of(extra) if {"position", "experiment"} <= extra.keys() else []
    batchings = msgspec.convert(stored, list[Batching])
    skipped = {*position.skipped_steps, *(step for it in position.spikes.rollbacks for step in it.skipped)}
    return Past(position.step, position.samples, position.tokens, batchings, tuple(sorted(skipped)))


def require_continues(checkpoint: Checkpoint, exp: Experiment) -> None:
    """A resume or a branch needs the checkpoint's model, and its order of samples."""
    checkpoint.manifest.require_architecture(exp.model_cfg, checkpoint.folder, may_differ=())
    if (saved := saved_experiment(checkpoint)) and saved.trainer_cfg.seed != exp.trainer_cfg.seed:
        raise CheckpointError(
            f"{checkpoint.folder} was trained with trainer_cfg.seed={saved.trainer_cfg.seed}, not "
            f"{exp.trainer_cfg.seed}, and another seed would repeat and skip samples",
            advice="keep the seed, or start a new run with checkpoint_cfg.init_from",
        )


def changed_settings(checkpoint: Checkpoint, exp: Experiment) -> Iterator[tuple[str, Any, Any]]:
    """Each key that differs from the checkpoint's, with its old and its new value."""
    if saved := saved_experiment(checkpoint):
        # `saved` has the defaults of keys that are newer than the checkpoint, and the stored values have the plug-ins.
        before = flatten(saved.as_stored()) | flatten(checkpoint.manifest.extra["experiment"])
        now = flatten(exp.as_stored())
        before[_FP8_RECIPE] = checkpoint.manifest.fp8_recipe()  # left unset, it is chosen once and then kept
        if exp.model_cfg.fp8:
            now[_FP8_RECIPE] = exp.model_cfg.fp8_recipe or before[_FP8_RECIPE]
        yield from ((key, before.get(key), now.get(key)) for key in before | now if before.get(key) != now.get(key))
