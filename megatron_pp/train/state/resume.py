"""The training state that a checkpoint holds, and the checks on resuming from it.

The trainer adds these keys to the `extra` of a checkpoint's manifest: "position" has the `TrainingState`, "data" has
the data-loader state, "experiment" has the config, and "identity" has what identity.py describes.
"""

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
from megatron_pp.train.state.loss_spikes import SpikeDetector

_FP8_RECIPE = "model_cfg.fp8_recipe"

KEEP_CHECKPOINTS = "checkpoint_cfg.keep"
KEEP_BROADCASTS = "model_cfg.lora.keep_broadcasts"


@dataclass
class TrainingState:
    """The progress of a run.

    It is all that a resume needs besides the model, the optimizer and the data-loader state.
    """

    step: int = 0
    samples: int = 0
    """The number of sequences consumed. With the seed and the data-loader state, it decides the next batch."""
    tokens: int = 0
    skipped_in_a_row: int = 0
    """The number of consecutive steps, up to this one, whose gradient was not finite."""
    corpus_tokens: int | None = None
    """The number of training tokens in the data, which is all that format version 1 recorded of it."""
    spared_up_to: dict[str, int] = field(default_factory=dict)
    """The step at which KEEP_CHECKPOINTS or KEEP_BROADCASTS was lowered, by key. Nothing up to that step is pruned."""
    milestones: list[int] = field(default_factory=list)
    """The steps whose checkpoints `keep_every` has kept. They are never pruned, even if that key changes."""
    skipped_steps: list[int] = field(default_factory=list)
    """The steps that were skipped because of `skip_steps` or a rollback."""
    checked_step: int = 0
    """The last step after which the check for silent data corruption (`replay_interval`) passed."""
    spikes: SpikeDetector = field(default_factory=SpikeDetector)

    def __post_init__(self) -> None:
        if self.spikes.healthy_step is None:  # the run is new, or its checkpoint did not record this
            first_in_doubt = self.spikes.high_steps[0] - 1 if self.spikes.high_steps else self.step
            self.spikes.healthy_step = max(first_in_doubt - 1, 0)

    def advance(self, batch_schedule: BatchSchedule) -> None:
        """Moves on by one step."""
        self.step += 1
        self.samples = batch_schedule.samples_of(self.step).stop
        self.tokens = batch_schedule.tokens_after(self.step)
        if self.step in batch_schedule.skipped:
            self.skipped_steps.append(self.step)

    def spares(self, keep_key: str, step: int) -> bool:
        """Returns whether what was saved at `step` is exempt from pruning, however low the setting `keep_key` is."""
        is_milestone = keep_key == KEEP_CHECKPOINTS and step in self.milestones
        return is_milestone or step <= self.spared_up_to.get(keep_key, -1)


def trainer_state(exp: Experiment, state: TrainingState, loader_state: LoaderState) -> dict[str, Any]:
    """Returns what the trainer stores in a checkpoint's manifest, apart from the identity."""
    data = msgspec.to_builtins(loader_state.up_to(state.step, state.samples))
    return {"position": asdict(state), "experiment": exp.as_stored(), "data": data}


def is_from_the_trainer(checkpoint: Checkpoint) -> bool:
    """Returns whether the trainer saved a checkpoint, which then holds a training state and an experiment."""
    return {"position", "experiment"} <= checkpoint.manifest.extra.keys()


def saved_experiment(checkpoint: Checkpoint) -> Experiment | None:
    """Returns the experiment that saved a checkpoint, or None if the trainer did not save it.

    Plug-ins are left out, since their fields may have changed since then.
    """
    if is_from_the_trainer(checkpoint):
        return checked(Experiment, _without_plug_ins(checkpoint.manifest.extra["experiment"]))
    return None


def _without_plug_ins(section: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_plug_ins(value) if isinstance(value, dict) else value
        for key, value in section.items()
        if not _holds_a_plug_in(value)
    }


def _holds_a_plug_in(value: Any) -> bool:
    items = value if isinstance(value, list) else [value]
    return any(isinstance(item, dict) and "tag" in item for item in items)


def saved_loader_state(checkpoint: Checkpoint) -> LoaderState | None:
    """Returns a checkpoint's data-loader state, or None if it has none, as in format version 1."""
    extra = checkpoint.manifest.extra
    return msgspec.convert(extra["data"], LoaderState) if is_from_the_trainer(checkpoint) and "data" in extra else None


def saved_training_state(checkpoint: Checkpoint) -> TrainingState | None:
    """Returns a checkpoint's training state, or None if neither the trainer nor an import made the checkpoint."""
    extra = checkpoint.manifest.extra
    if is_from_the_trainer(checkpoint):
        return msgspec.convert(copy.deepcopy(extra["position"]), TrainingState)
    if "imported" in extra:
        imported = extra["imported"]
        return TrainingState(step=imported.get("step"), samples=imported.get("samples"), tokens=imported.get("tokens"))
    return None


def is_finished(checkpoint: Checkpoint) -> bool:
    """Returns whether a checkpoint of the trainer is at the end of the run that its own config describes."""
    cfg = checkpoint.manifest.extra["experiment"]["trainer_cfg"]
    state = checkpoint.manifest.extra["position"]
    if cfg.get("train_tokens"):
        return state["tokens"] >= cfg["train_tokens"]
    return state["step"] >= cfg["train_iters"]


def past_of(checkpoint: Checkpoint, state: TrainingState) -> Past:
    """Returns the batches that the run had consumed at `checkpoint`, whose training state is `state`."""
    stored = batchings_of(checkpoint.manifest.extra) if is_from_the_trainer(checkpoint) else []
    batchings = msgspec.convert(stored, list[Batching])
    skipped = set(state.skipped_steps)
    for rollback in state.spikes.rollbacks:
        skipped.update(rollback.skipped)
    return Past(state.step, state.samples, state.tokens, batchings, tuple(sorted(skipped)))


def require_continues(checkpoint: Checkpoint, exp: Experiment) -> None:
    """Raises unless the experiment can resume or branch from the checkpoint.

    It must have the same architecture, and the same seed, which decides the order of the samples.
    """
    checkpoint.manifest.require_architecture(exp.model_cfg, checkpoint.folder, may_differ=())
    if (saved := saved_experiment(checkpoint)) and saved.trainer_cfg.seed != exp.trainer_cfg.seed:
        raise CheckpointError(
            f"{checkpoint.folder} was trained with trainer_cfg.seed={saved.trainer_cfg.seed}, not "
            f"{exp.trainer_cfg.seed}, and another seed would repeat and skip samples",
            advice="keep the seed, or start a new run with checkpoint_cfg.init_from",
        )


def changed_settings(checkpoint: Checkpoint, exp: Experiment) -> Iterator[tuple[str, Any, Any]]:
    """Yields each key whose value differs from the checkpoint's, with its old and its new value."""
    if saved := saved_experiment(checkpoint):
        # `saved` has the defaults of keys that are newer than the checkpoint, and the stored values have the plug-ins.
        before = flatten(saved.as_stored()) | flatten(checkpoint.manifest.extra["experiment"])
        now = flatten(exp.as_stored())
        before[_FP8_RECIPE] = checkpoint.manifest.fp8_recipe()  # if unset, it is chosen once and then kept
        if exp.model_cfg.fp8:
            now[_FP8_RECIPE] = exp.model_cfg.fp8_recipe or before[_FP8_RECIPE]
        for key in before | now:
            if before.get(key) != now.get(key):
                yield key, before.get(key), now.get(key)
