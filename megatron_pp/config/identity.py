"""Says which settings make an experiment what it is."""

from dataclasses import MISSING, field
from typing import Any

_CHANGES_CURVE = "changes_curve"


def same_curve(default: Any = MISSING, *, default_factory: Any = MISSING) -> Any:
    """Declares a field that cannot change the loss curve, beyond rounding. Every other field counts."""
    return field(default=default, default_factory=default_factory, metadata={_CHANGES_CURVE: False})
