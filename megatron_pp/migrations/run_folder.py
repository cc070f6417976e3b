"""Reads a run's folder that lacks its hidden files. Earlier releases wrote none, and `cp run/*` leaves them behind."""

import contextlib
import json
from collections.abc import Iterable, Iterator
from pathlib import Path

import yaml


def output_dirs_in_checkpoints(run: Path) -> Iterator[str]:
    """Yields the `output_dir` that each of the run's checkpoints was saved under."""
    for manifest in run.glob("checkpoints/step_*/manifest.json"):
        with contextlib.suppress(OSError, ValueError, LookupError):
            yield json.loads(manifest.read_bytes())["extra"]["experiment"]["trainer_cfg"]["output_dir"]


def looks_written_by_a_run(config_file: Path, output_dirs: Iterable[str]) -> bool:
    """Returns whether a config.yaml has the form that we write, and names one of the run's `output_dirs`."""
    try:
        text = config_file.read_text(encoding="utf-8")
        stated = yaml.safe_load(text)["trainer_cfg"]["output_dir"]
    except (ValueError, LookupError, TypeError, yaml.YAMLError):
        return False
    has_comment = any(word.startswith("#") for word in text.split())
    return text.startswith("format_version:") and not has_comment and stated in output_dirs
