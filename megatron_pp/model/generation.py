"""Samples from a whole decoder on one device, a token at a time, through the `forward` that training uses."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from megatron_pp.model.decoder import Decoder
from megatron_pp.model.modules.described import supports
from megatron_pp.model.modules.pack import Pack


class Sampling(NamedTuple):
    temperature: float
    """0 takes the likeliest token."""
    top_k: int
    """0 leaves every token a chance."""
    vocab_size: int
    """The tokenizer's: an embedding may have spare rows that stand for no text."""
    seed: int
    top_p: float = 1.0
    """Only the fewest likeliest tokens whose chances together reach this keep one."""


def generate(model: Decoder, prompt: Sequence[int], sampling: Sampling) -> Iterator[int]:
    """Never ends; the caller stops it."""
    generator = torch.Generator().manual_seed(sampling.seed)
    return continuation(model, prompt, lambda logits: sample(logits, sampling, generator))


@torch.no_grad()
def continuation(model: Decoder, prompt: Sequence[int], choose: Callable[[Tensor], int]) -> Iterator[int]:
    """The tokens that `choose` picks, each from the logits that follow the text so far. Never ends."""
    remembers, device = has_cache(model), model.head.weight.device
    cache: dict[nn.Module, Any] = {}
    ids, cached = list(prompt), 0
    while True:
        positions = torch.arange(cached, len(ids))[None]
        pack = Pack.of(torch.zeros_like(positions), device, positions)._replace(cache=cache)
        logits = model(torch.tensor([ids[cached:]], device=device), pack)[0, -1]
        # If any module cannot remember, the whole text goes through again for each token.
        cache, cached = (cache, len(ids)) if remembers else ({}, 0)
        ids.append(choose(logits))
        yield ids[-1]


def has_cache(model: Decoder) -> bool:
    """Whether every module can remember the earlier tokens."""
    return all(supports(part, "cache") for _, layer in model.blocks() for part in layer.parts())


def sample(logits: Tensor, sampling: Sampling, generator: torch.Generator) -> int:
    logits = logits[: sampling.vocab_size].float()
    if sampling.temperature == 0:
        return int(logits.argmax())
    likeliest, ids = logits.cpu().topk(min(sampling.top_k or len(logits), len(logits)))
    chances = ((likeliest.double() - likeliest[0]) / sampling.temperature).softmax(0)
    if sampling.top_p < 1:
        chances = chances.where(chances.cumsum(0) - chances < sampling.top_p, 0)
    return int(ids[torch.multinomial(chances, 1, generator=generator)])
