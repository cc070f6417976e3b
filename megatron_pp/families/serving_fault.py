"""The record with which a family declares a setting that an inference server gets wrong."""

from typing import NamedTuple

VLLM = "vLLM"
SGLANG = "SGLang"


class ServingFault(NamedTuple):
    """A setting that a server ignores or cannot load, whatever config.json says."""

    server: str
    key: str
    """The setting's dotted key under `model_cfg`."""
    cause: str
    """What the server does instead, as words that follow "it"."""
