"""Defines the largest sizes that a config may ask for.

They lie far above any real use. A size beyond them is a typo, which would otherwise fill the memory or seem to hang.
"""

from typing import Annotated

from msgspec import Meta


def _up_to(most: int, least: int = 1) -> Meta:
    return Meta(ge=least, le=most, description=f"at least {least} and at most {most:,}")


MAX_LAYERS = 1024

Layers = Annotated[int, _up_to(MAX_LAYERS)]
Stages = Annotated[int, _up_to(MAX_LAYERS)]
Heads = Annotated[int, _up_to(4096)]
HeadWidth = Annotated[int, _up_to(16_384)]
HiddenWidth = Annotated[int, _up_to(1 << 17)]
Width = Annotated[int, _up_to(1 << 20)]
Experts = Annotated[int, _up_to(16_384)]
SharedExperts = Annotated[int, _up_to(1024, least=0)]
Vocabulary = Annotated[int, _up_to(1 << 24)]
Length = Annotated[int, _up_to(1 << 24)]
Sequences = Annotated[int, _up_to(1 << 20)]
Ranks = Annotated[int, _up_to(1 << 20)]
LoRARank = Annotated[int, _up_to(16_384)]
ConvolutionWidth = Annotated[int, _up_to(1024)]
Iterations = Annotated[int, _up_to(1024)]
Threads = Annotated[int, _up_to(1024)]

MAX_TOKENS_IN_A_STEP = 1 << 32
MAX_SCORED_TOKENS = 1 << 24
"""In `eval` and `generate`, this limits --max-length, --max-new-tokens and the tokens of a micro-batch."""
MAX_CHANGES = 10_000
"""This limits the phases of a run, and the stages of its batch ramp."""
MAX_YAML_NODES = 1_000_000
"""This limits the values in a config file or an override, once its aliases are expanded."""
