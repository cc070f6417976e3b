"""Works out which settings the user chose, for a checkpoint whose identity does not list them in `user_keys`."""

from typing import Any

_EARLIER_DEFAULTS = {"model_cfg.lora.save_dtype": "bfloat16"}
"""The releases that stored no `user_keys` had these defaults in place of today's."""


def was_set_by_user(key: str, stored_value: Any, default: Any) -> bool:
    """Returns whether a stored value differs from the default of its release. `default` is today's."""
    return stored_value != _EARLIER_DEFAULTS.get(key, default)
