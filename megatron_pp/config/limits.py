"""The largest sizes that a config may ask for.

They lie far above any real use. A size beyond them is a slip, which would otherwise fill the memory or seem to hang.
"""

from typing import Annotated

from msgspec import Meta


def _up_to(most: int, least: int = 1) -> Meta:
    return Meta(ge=least, le=most, description=f"at least {least} and at most {most:,}")


Layers = Annotated[int, _up_to(1024)]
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
Few = Annotated[int, _up_to(1024)]
"""A count of iterations, threads or taps."""

MAX_TOKENS_IN_A_STEP = 1 << 32
MAX_CHANGES = 10_000
"""Of phases, and of stages in a batch ramp."""
MAX_YAML_NODES = 1_000_000
"""Of values in a config file or an override, once its aliases are expanded."""
