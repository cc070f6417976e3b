"""The memory that a card is sold with."""

import math

import torch


def card_gigabytes(device: torch.device) -> int | None:
    """As in "an 80 GB card", which is what the planner's table holds. None for a CPU."""
    return math.ceil(torch.cuda.get_device_properties(device).total_memory / 2**30) if device.type == "cuda" else None
