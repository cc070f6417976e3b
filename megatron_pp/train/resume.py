"""Where a run stands, and how it gets back there from a checkpoint."""

import logging
from dataclasses import asdict, dataclass, field
from typing import Any

import msgspec

from megatron_pp.checkpoint.history import Checkpoint
from megatron_pp.config.schema import checked, flatten
from megatron_pp.data.history import History
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.errors import CheckpointError
from megatron_pp.experiment.experiment import Experiment

logger = logging.getLogger(__name__)

KEEP_CHECKPOINTS, KEEP_BROADCASTS = "checkpoint_cfg.keep", "model_cfg.lora.keep_broadcasts"


@dataclass
class Position:
    step: int = 0
    samples: int = 0
    """Sequences consumed. With the seed and the data's history, it decides the next batch."""
    tokens: int = 0
    skipped_in_a_row: int = 0
    corpus_tokens: int | None = None
    """The count of training tokens, which is all that a checkpoint of format version 1 says of its data."""
    spared_up_to: dict[str, int] = field(default_factory=dict)
    """For KEEP_CHECKPOINTS and KEEP_BROADCASTS, the step at which it was lowered. Nothing up to there is pruned."""

    def advance(self, samples: int, seq_len: int, is_finite: bool) -> None:
        self.step += 1
        self.samples += samples
        self.tokens += samples * seq_len
        self.skipped_in_a_row = 0 if is_finite else self.skipped_in_a_row + 1


def trainer_state(exp: Experiment, position: Position, history: History) -> dict[str, Any]:
    return {"position": asdict(position), "experiment": asdict(exp), "data": msgspec.to_builtins(history)}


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


def saved_history(checkpoint: Checkpoint) -> History | None:
    """None in format version 1."""
    extra = checkpoint.manifest.extra
    return msgspec.convert(extra["data"], History) if {"position", "experiment", "data"} <= extra.keys() else None


def resumed_position(checkpoint: Checkpoint, exp: Experiment, mesh: Mesh) -> Position:
    """Checks that `exp` continues the saved run, and logs the settings that changed."""
    with mesh.failing_together():
        if (saved := saved_experiment(checkpoint)) is None:
            raise CheckpointError(
                f"{checkpoint.folder} was not saved by the trainer, so it has no data position; "
                "start from it with checkpoint_cfg.init_from, in another trainer_cfg.output_dir"
            )
        checkpoint.manifest.require_architecture(exp.model_cfg, checkpoint.folder, may_differ=())
        if saved.trainer_cfg.seed != exp.trainer_cfg.seed:
            raise CheckpointError(
                f"{checkpoint.folder} was trained with trainer_cfg.seed={saved.trainer_cfg.seed}, not "
                f"{exp.trainer_cfg.seed}, and another seed would repeat and skip samples; keep the seed, "
                "or start a new run with checkpoint_cfg.init_from"
            )
    position = Position(**checkpoint.manifest.extra["position"])
    logger.info("resuming from %s, after step %d", checkpoint.folder, position.step)
    # `saved` has the defaults of keys that are newer than the checkpoint, and the stored values have the plug-ins.
    before, now = flatten(asdict(saved)) | flatten(checkpoint.manifest.extra["experiment"]), flatten(asdict(exp))
    for key in before | now:
        if (old := before.get(key)) != (new := now.get(key)):
            logger.info("changed: %s %s -> %s", key, old, new)
            if key in (KEEP_CHECKPOINTS, KEEP_BROADCASTS) and new is not None and (old is None or new < old):
                position.spared_up_to[key] = position.step
                logger.info(
                    "%s counts from here: what was saved up to step %d stays until you delete it", key, position.step
                )
    return position
