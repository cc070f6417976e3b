"""Which optimizer wrote a checkpoint, as its groups of tensors tell."""

from collections.abc import Iterator

import torch

from megatron_pp.checkpoint.step_folders import Checkpoint
from megatron_pp.config.optim import OptimConfig
from megatron_pp.errors import CheckpointError
from megatron_pp.optim.distributed_optimizer import MUON_MOMENTUM
from megatron_pp.parallel.zero.state_chunks import WEIGHTS, Chunk

_PLUG_IN = "optimizer_plug_in."


def plug_in_marker(cfg: OptimConfig) -> Iterator[Chunk]:
    """A group that names a plug-in, which may have no state to be known by. One rank writes it."""
    if cfg.optimizer:
        yield Chunk(_PLUG_IN + cfg.optimizer.tag, "marker", (1,), (0,), torch.zeros(1, dtype=torch.float32))


def require_same_optimizer(checkpoint: Checkpoint, cfg: OptimConfig) -> None:
    folder, groups = checkpoint.folder, checkpoint.manifest.groups
    if groups == [WEIGHTS]:
        raise CheckpointError(
            f"{folder} is of a frozen model, with no optimizer state", advice="pass weights_only=True"
        )
    tags = [group.removeprefix(_PLUG_IN) for group in groups if group.startswith(_PLUG_IN)]
    built_in = "muon" if f"optimizer.{MUON_MOMENTUM}" in groups else "adamw"
    saved_key, saved = ("optimizer", tags[0]) if tags else ("name", built_in)
    key, current = ("optimizer", cfg.optimizer.tag) if cfg.optimizer else ("name", cfg.name)
    advice = "or take only the weights, with checkpoint_cfg.init_from or weights_only=True"
    if (saved_key, saved) != (key, current):
        ours = current if key == saved_key else f"optim_cfg.{key}={current}"
        raise CheckpointError(
            f"{folder} holds the state of optim_cfg.{saved_key}={saved}, not {ours}",
            advice=f"keep that optimizer, {advice}",
        )
    if cfg.optimizer:
        prefix = f"optimizer.{saved}."
        names = tuple(group.removeprefix(prefix) for group in groups if group.startswith(prefix))
        if set(names) != set(cfg.optimizer.state):
            raise CheckpointError(
                f"{folder} is of another optim_cfg.optimizer={saved}: its state is {names} there and "
                f"{tuple(cfg.optimizer.state)} here",
                advice=f"keep those names, {advice}",
            )
