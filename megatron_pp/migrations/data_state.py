"""Fills in what the data-loader state of an earlier release's checkpoint lacks."""

from collections.abc import Iterable
from typing import Any


def splits_from_stops(stops: Iterable[tuple[str, int]]) -> dict[str, tuple[int, int]]:
    """Returns for each source the token at which training stops, and the one from which it is scored.

    Earlier releases stored no split, and let the held-out range move between phases. `stops` has a source and where
    its training tokens ended, for each phase in order. Training keeps the last end, and only what lies beyond all of
    them is scored.
    """
    splits: dict[str, tuple[int, int]] = {}
    for source, stop in stops:
        _, scored_from = splits.get(source, (0, 0))
        splits[source] = stop, max(stop, scored_from)
    return splits


def batchings_of(extra: dict[str, Any]) -> list[dict[str, int]]:
    """Returns the shapes of a run's global batches so far, from the `extra` of a checkpoint that the trainer saved.

    Version 1 stored none, and early checkpoints of version 2 no sequence lengths. Both are taken from the stored config
    if the counts of samples and tokens show that they were constant. Otherwise they stay unknown.
    """
    position = extra["position"]
    batch_size = extra["experiment"]["trainer_cfg"]["global_batch_size"]
    seq_len = extra["experiment"]["data_cfg"]["seq_len"]
    batchings = extra.get("data", {}).get("batchings", [])
    if "data" not in extra and position["samples"] == position["step"] * batch_size:
        batchings = [{"first_step": 1, "first_sample": 0, "size": batch_size}]
    if position["tokens"] != position["samples"] * seq_len:
        return batchings
    completed = []
    for batching in batchings:
        if not batching.get("seq_len"):
            batching = batching | {"seq_len": seq_len, "first_token": batching["first_sample"] * seq_len}
        completed.append(batching)
    return completed
