import os

import pytest


@pytest.fixture(autouse=True)
def no_fsync(monkeypatch):
    """These tests write thousands of small files, and none of them is about surviving a power cut."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
