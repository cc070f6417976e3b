"""Samples from a whole decoder on one device, a token at a time, through the `forward` that training uses."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from megatron_pp.model.decoder import Decoder
from megatron_pp.model.described import supports
from megatron_pp.model.pack import Pack


class Sampling(NamedTuple):
    temperature: float
    """0 takes the likeliest token."""
    top_k: int
    """0 leaves every token a chance."""
    vocab_size: int
    """The tokenizer's: an embedding may have spare rows that stand for no text."""
    seed: int


@torch.no_grad()
def generate(model: Decoder, prompt: Sequence[int], sampling: Sampling) -> Iterator[int]:
    """Never ends; the caller stops it."""
    generator, device = torch.Generator().manual_seed(sampling.seed), model.head.weight.device
    has_cache = all(supports(part, "cache") for _, layer in model.blocks() for part in layer.parts())
    cache: dict[nn.Module, Any] = {}
    ids, cached = list(prompt), 0
    while True:
        positions = torch.arange(cached, len(ids))[None]
        pack = Pack.of(torch.zeros_like(positions), device, positions)._replace(cache=cache)
        logits = model(torch.tensor([ids[cached:]], device=device), pack)[0, -1, : sampling.vocab_size]
        # If any module cannot remember, the whole text goes through again for each token.
        cache, cached = (cache, len(ids)) if has_cache else ({}, 0)
        ids.append(_sample(logits.float().cpu(), sampling, generator))
        yield ids[-1]


def _sample(logits: Tensor, sampling: Sampling, generator: torch.Generator) -> int:
    if sampling.temperature == 0:
        return int(logits.argmax())
    likeliest, ids = logits.topk(min(sampling.top_k or len(logits), len(logits)))
    chances = ((likeliest.double() - likeliest[0]) / sampling.temperature).softmax(0)
    return int(ids[torch.multinomial(chances, 1, generator=generator)])
