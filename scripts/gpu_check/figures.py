"""Passes a part's measurements (figures) to the GPU check, as lines of JSON in a file that outlives a crash."""

import json
import math
import os
import sys
from pathlib import Path
from typing import Any, NoReturn

FILE_VARIABLE = "GPU_CHECK_FIGURES"
CANNOT_RUN_HERE = 3
"""The exit status of a part that this GPU, or the libraries that are installed, cannot run."""

Figure = dict[str, Any]


def record(kind: str, **fields: Any) -> None:
    """Appends one figure. Outside the GPU check there is no file, and it does nothing."""
    if path := os.environ.get(FILE_VARIABLE):
        with open(path, "a") as file:
            file.write(json.dumps({"kind": kind} | fields) + "\n")


def read(path: Path) -> list[Figure]:
    """Returns the figures in a file. A line that a kill cut short is left out, and a NaN or infinity becomes None."""
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [json.loads(line, parse_constant=lambda _: None) for line in lines if line.endswith("\n")]


def cannot_run_here(reason: str) -> NoReturn:
    print(f"cannot run here: {reason}")
    record("cannot_run", reason=reason)
    sys.exit(CANNOT_RUN_HERE)


def as_text(value: Any) -> str:
    """Formats a field for a person, with about four significant digits."""
    if isinstance(value, float) and math.isfinite(value):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    if isinstance(value, dict):
        return ", ".join(f"{key}={as_text(each)}" for key, each in value.items())
    return "" if value is None else str(value)


def show_and_record(kind: str, **fields: Any) -> None:
    print(as_text({key: value for key, value in fields.items() if value is not None}), flush=True)
    record(kind, **fields)
