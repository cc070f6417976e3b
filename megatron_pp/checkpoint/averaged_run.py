"""What an average records of the runs behind it, so that it is scored on the right data, and on none it has seen."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from megatron_pp.checkpoint.manifest import Manifest
from megatron_pp.checkpoint.search import peek_checkpoint
from megatron_pp.checkpoint.step_folders import Checkpoint
from megatron_pp.data.loader.loader_state import History, Place, Source, Split, content_of

_LATEST_POSITION = "latest_position"
"""An average keeps its position under this name and not the trainer's, since no run may go on from it."""


def record_of_runs(records: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Returns the settings, step and data-loader state of the last input, from the `extra` of each."""
    *others, latest = records
    if "experiment" not in latest:
        return {}
    record: dict[str, Any] = {key: latest[key] for key in ("experiment", "identity") if key in latest}
    if "position" in latest:
        record[_LATEST_POSITION] = latest["position"]
    if "data" in latest:
        history = _history_in(latest)
        for other in others:
            if "experiment" in other and "data" in other:
                _add_trained_data(history, _history_in(other))
        record["data"] = msgspec.to_builtins(history)
    return record


def as_its_latest_input(checkpoint: Checkpoint) -> Checkpoint:
    """Returns an average with the position of its latest input, and any other checkpoint as it is.

    An average that records no position gets it, and the data-loader state, from that input if it is still there.
    """
    manifest, extra = checkpoint.manifest, checkpoint.manifest.extra
    if _LATEST_POSITION in extra:
        extra = extra | {"position": extra[_LATEST_POSITION]}
    elif "averaged" in extra:
        source = peek_checkpoint(Path(extra["averaged"][-1]["source"]))
        if source and _are_of_one_update(source.manifest, manifest):
            extra = source.manifest.extra | extra
    return checkpoint._replace(manifest=replace(manifest, extra=extra))


def _are_of_one_update(one: Manifest, other: Manifest) -> bool:
    return (one.updates, one.extra.get("experiment")) == (other.updates, other.extra.get("experiment"))


def _history_in(extra: dict[str, Any]) -> History:
    history = msgspec.convert(extra["data"], History)
    history.fill_in_splits()
    return history


def _add_trained_data(history: History, other: History) -> None:
    """Takes whatever the `other` run has trained on out of the data that `history` scores."""
    lineage = history.lineage()
    by_content: dict[str, list[Source]] = {}
    for key, source in lineage:
        by_content.setdefault(content_of(key), []).append(source)
    foreign_files: set[str] = set()
    for key, theirs in other.lineage():
        assert theirs.split is not None
        for ours in by_content.get(content_of(key), ()):
            place = theirs.places[1] if theirs.places and theirs.files == ours.files else None
            _score_only_from(ours, theirs.split.scored_from, place)
        if content_of(key) not in by_content:
            history.inherited[key] = theirs
            foreign_files.update(theirs.files)
    for _, ours in lineage:
        if not foreign_files.isdisjoint(ours.files):  # it read the same files into other tokens
            _score_only_from(ours, sys.maxsize, None)


def _score_only_from(source: Source, token: int, place: Place | None) -> None:
    """Moves the start of the scored data up to `token`. It lies at `place` in the text files, or else at their end."""
    assert source.split is not None
    if token > source.split.scored_from:
        source.split = Split(source.split.stop, token)
        source.places = source.places and (source.places[0], place or Place(len(source.files)))
