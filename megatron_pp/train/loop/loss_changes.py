"""Finds changes of data or settings since a checkpoint that could move the loss.

The spike detector must not mistake such a change for a loss spike, and no rollback may go back across it.
"""

from collections import defaultdict
from collections.abc import Hashable

import msgspec

from megatron_pp.checkpoint.step_folders import Checkpoint
from megatron_pp.data.loader.loader_state import LoaderState, Phase, content_of
from megatron_pp.experiment.experiment import Experiment
from megatron_pp.train.state.identity import counted_settings
from megatron_pp.train.state.recorded_settings import has_stored_value
from megatron_pp.train.state.resume import TrainingState, saved_loader_state
from megatron_pp.utils.seeds import derive_seed

_OPTIM = "optim_cfg."
_ONLY_AFFECT_UPDATES = (
    _OPTIM,
    *(f"trainer_cfg.{key}" for key in ("train_iters", "train_tokens", "skip_steps", "spike_steps", "max_rollbacks")),
    "monitor_cfg.loss_spike_sigmas",
)
"""The prefixes of the keys that change the loss curve, but not the loss of given weights on a given batch.

Every other key of the experiment's identity may change that loss.
"""
_ROLLBACK_KEY = "trainer_cfg.rollback_on_spike"
"""This key does not move the loss either. Changing it still counts as a change.

That is because a run keeps the checkpoints that a rollback needs only while the key is on.
"""
_NEGLIGIBLE_SHARE = 0.02
"""The largest fraction of the samples that can be replaced without moving the level of the loss."""


def note_changes(state: TrainingState, checkpoint: Checkpoint, exp: Experiment, loader_state: LoaderState) -> None:
    """Tells the spike detector how this job differs from the one that saved `checkpoint`.

    `state` is the checkpoint's training state, which holds the detector. `loader_state` is that of this job's data.
    """
    stored = checkpoint.manifest.extra.get("experiment", {})
    settings = (setting for setting in counted_settings(exp) if not setting.key.startswith(_ONLY_AFFECT_UPDATES))
    keys = {setting.key for setting in settings if not has_stored_value(setting, stored)}
    share = _share_of_other_data(saved_loader_state(checkpoint), loader_state, state.samples)
    if keys or share is not None:
        moves_the_loss = bool(keys - {_ROLLBACK_KEY}) or (share or 0) > _NEGLIGIBLE_SHARE
        state.spikes.note_change(state.step, moves_the_loss)


def optim_id(exp: Experiment) -> int:
    """Returns a hash of the optimizer's settings."""
    chosen = {
        setting.key: setting.value
        for setting in counted_settings(exp)
        if setting.key.startswith(_OPTIM) and setting.is_recorded
    }
    return derive_seed(msgspec.json.encode(chosen, order="sorted").decode())


def _share_of_other_data(saved: LoaderState | None, loader_state: LoaderState, next_sample: int) -> float | None:
    """Returns the fraction of the next samples that come from other files than the checkpoint's last samples did.

    It returns None if the data is exactly the same.
    """
    if saved is None:
        return 1.0
    if not saved.phases or not loader_state.phases:  # the data is a plug-in's, which is identified by its fingerprint
        return None if saved.sources.keys() == loader_state.sources.keys() else 1.0
    last = saved.phases[-1]
    coming = loader_state.phase_of(next_sample)
    if last.blends_like(coming):
        return None
    before = _shares(saved, last)
    return 1 - sum(min(share, before.get(key, 0)) for key, share in _shares(loader_state, coming).items())


def _shares(loader_state: LoaderState, phase: Phase) -> dict[Hashable, float]:
    """Returns each file's fraction of a phase's samples, keyed by the file's content and how it is read."""
    shares: dict[Hashable, float] = defaultdict(float)
    for (key, cut), share in phase.shares().items():
        source = loader_state.sources[key]
        reading = (cut.seq_len, cut.long_chats, source.tokenizer, frozenset(source.reading.items()))
        sizes = dict(zip(source.files, source.sizes, strict=False)) or {content_of(key): 1}
        total = sum(sizes.values())
        for file, size in sizes.items():
            shares[file, reading] += share * size / total
    return shares
