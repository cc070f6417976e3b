"""Reports the scores of a checkpoint, as tables for the terminal and as a JSON file."""

import contextlib
import io
import json
import math
import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from megatron_pp.errors import ConfigError
from megatron_pp.storage.files import write_atomically
from megatron_pp.utils.urls import without_credentials

SCORES_FORMAT_VERSION = 1

_TEXT_COLUMNS = ("data", "task", "metric")
_NEVER_WRAPS = 1000


def require_writable(file: Path) -> None:
    """Raises ConfigError unless scores can be written to `file`. It is checked first, as scoring may take hours."""
    with _explaining_write_errors(file):
        if file.is_dir():
            raise ConfigError(f"--output {file} is a folder", advice="name a file, such as scores.json")
        if file.exists() and not _is_empty_or_scores(file):
            raise ConfigError(f"--output {file} exists, and holds no scores", advice="name a new file")
        file.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=file.parent).close()


def _is_empty_or_scores(file: Path) -> bool:
    """Returns whether `file` is empty or begins as scores do. Only its start is read, since a typo may name a
    corpus."""
    if not file.is_file():
        return False
    with file.open("rb") as content:
        return re.match(rb'\Z|\{\s*"format_version": \d+,\s*"checkpoint":', content.read(100)) is not None


def write_scores(file: Path, scores: dict[str, Any]) -> None:
    with _explaining_write_errors(file):
        content = _as_json({"format_version": SCORES_FORMAT_VERSION, **scores})
        samples = content.get("tasks", {}).get("samples")
        content = without_credentials(content)
        if samples:  # a URL in a document is part of what was scored
            content["tasks"]["samples"] = samples
        write_atomically(file, json.dumps(content, indent=1, allow_nan=False) + "\n")


@contextlib.contextmanager
def _explaining_write_errors(file: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(f"cannot write --output {file}: {error.strerror}", advice="choose another place") from error


def _as_json(value: Any) -> Any:
    """Returns `value` in JSON's types. NaN and infinity become null, and a function in a task's config becomes text."""
    if isinstance(value, dict):
        return {str(key): _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set):
        return [_as_json(item) for item in value]
    if isinstance(value, np.generic | np.ndarray):
        return _as_json(value.tolist())
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, int | str) else str(value)


def loss_table(losses: dict[str, dict[str, Any]]) -> str:
    keys = list(dict.fromkeys(key for scores in losses.values() for key in scores))
    return _table(["data", *keys], ([name, *map(scores.get, keys)] for name, scores in losses.items()))


def task_table(results: dict[str, Any]) -> str:
    """Returns a table of lm-eval's results, whose metrics are named `METRIC,FILTER`."""
    rows = []
    for name, scores in results["results"].items():
        documents = results["n-samples"].get(name, {}).get("effective")
        for key, value in scores.items():
            metric, _, by_filter = key.partition(",")
            if by_filter and not metric.endswith("_stderr"):
                label = metric if by_filter == "none" else f"{metric} ({by_filter})"
                error = scores.get(f"{metric}_stderr,{by_filter}")
                rows.append((name, results["n-shot"].get(name), documents, label, value, error))
    return _table(("task", "shots", "documents", "metric", "value", "stderr"), rows)


def _cell(value: Any) -> str:
    if value is None or value == "N/A":
        return "-"
    if value is True:
        return "yes"
    if isinstance(value, float):
        return f"{value:.4f}" if abs(value) < 1e6 else f"{value:.4g}"
    return f"{value:,}" if isinstance(value, int) else str(value)


def _table(headings: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    columns = (Column(heading, justify="left" if heading in _TEXT_COLUMNS else "right") for heading in headings)
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(_cell(value)) for value in row))
    text = io.StringIO()
    Console(file=text, width=_NEVER_WRAPS, color_system=None).print(table)
    return text.getvalue()
