"""URLs of object stores in a config, and keeping their credentials out of what is stored or shown."""

import re
from typing import Any

_URL = re.compile(r"[a-z][a-z0-9+.-]*://", re.IGNORECASE)
_USER_AND_PASSWORD = re.compile(r"(?<=://)[^/\s]*@")


def is_url(path: str) -> bool:
    return _URL.match(path) is not None


def without_credentials(value: Any) -> Any:
    """A copy of a text, or of nested lists and dicts, whose URLs have no user or password."""
    if isinstance(value, dict):
        return {key: without_credentials(item) for key, item in value.items()}
    if isinstance(value, list):
        return [without_credentials(item) for item in value]
    return _USER_AND_PASSWORD.sub("", value) if isinstance(value, str) else value
