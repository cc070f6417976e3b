"""Opens stored configs that pin a kernel which has been removed since."""

from typing import Any

REMOVED_KERNELS: set[tuple[str, str]] = {
    ("linear", "native"),
    ("weight_gradient", "native"),
    ("grouped_weight_gradient", "native"),
    ("loss", "native"),
    ("update", "native"),
}
"""These are the kernels that a release had in its kernel table and that are gone, by operation and name."""


def without_removed_pins(kernels: dict[str, Any]) -> dict[str, Any]:
    """Returns a stored `model_cfg.kernels` with `auto` in place of each pin of a removed kernel."""
    return {
        operation: "auto" if (operation, str(name).lower()) in REMOVED_KERNELS else name
        for operation, name in kernels.items()
    }
