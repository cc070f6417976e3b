"""Finds the chats that an earlier release tokenized, so that a run which it began goes on with the same tokens."""

import hashlib
from pathlib import Path


def earlier_chat_entry(entry: Path, template_id: str) -> Path:
    """Returns the name that such a release gave to the cache's `entry` if it held chats. It covers no chat rules."""
    return entry.with_name(f"{entry.name}-{hashlib.sha256(template_id.encode()).hexdigest()[:32]}")
