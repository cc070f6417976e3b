"""Finds what has changed since a checkpoint that could move the loss, so that no rollback goes back across it."""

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
_ONLY_STEER_UPDATES = (
    _OPTIM,
    *(f"trainer_cfg.{key}" for key in ("train_iters", "train_tokens", "skip_steps", "spike_steps", "max_rollbacks")),
    "monitor_cfg.loss_spike_sigmas",
)
"""These change the curve, but not the loss of given weights on a given batch. Every other key of the identity may."""
_ROLLBACK_KEY = "trainer_cfg.rollback_on_spike"
"""It moves no loss either, but a run keeps the checkpoints for a rollback only while it is on."""
_LITTLE_DATA = 0.02
"""A change of up to this share of the samples leaves the loss at its level."""


def note_changes(position: TrainingState, checkpoint: Checkpoint, exp: Experiment, history: LoaderState) -> None:
    """Tells the watch of `position`, which is that of `checkpoint`, how this job differs from the one that saved it."""
    stored = checkpoint.manifest.extra.get("experiment", {})
    settings = (it for it in counted_settings(exp) if not it.key.startswith(_ONLY_STEER_UPDATES))
    keys = {it.key for it in settings if not has_stored_value(it, stored)}
    share = _share_of_other_data(saved_loader_state(checkpoint), history, position.samples)
    if keys or share is not None:
        moves_the_loss = bool(keys - {_ROLLBACK_KEY}) or (share or 0) > _LITTLE_DATA
        position.spikes.note_change(position.step, moves_the_loss)


def optim_id(exp: Experiment) -> int:
    """Returns a hash of the optimizer's settings."""
    chosen = {it.key: it.value for it in counted_settings(exp) if it.key.startswith(_OPTIM) and it.is_recorded}
    return derive_seed(msgspec.json.encode(chosen, order="sorted").decode())


def _share_of_other_data(saved: LoaderState | None, history: LoaderState, next_sample: int) -> float | None:
    """Returns the share of the next samples that come from other files than the checkpoint's last ones did.

    None means that the data is just the same.
    """
    if saved is None:
        return 1.0
    if not saved.phases or not history.phases:  # a plug-in's source, which is known by its fingerprint
        return None if saved.sources.keys() == history.sources.keys() else 1.0
    last, coming = saved.phases[-1], history.phase_of(next_sample)
    if last.blends_like(coming):
        return None
    before = _shares(saved, last)
    return 1 - sum(min(share, before.get(key, 0)) for key, share in _shares(history, coming).items())


def _shares(history: LoaderState, phase: Phase) -> dict[Hashable, float]:
    """Returns each file's share of the samples, by its content and the way in which it is read."""
    shares: dict[Hashable, float] = defaultdict(float)
    for (key, cut), share in phase.shares().items():
        source = history.sources[key]
        reading = (cut.seq_len, cut.long_chats, source.tokenizer, frozenset(source.reading.items()))
        sizes = dict(zip(source.files, source.sizes, strict=False)) or {content_of(key): 1}
        total = sum(sizes.values())
        for file, size in sizes.items():
            shares[file, reading] += share * size / total
    return shares
