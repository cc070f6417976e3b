"""Text generation: samples from a whole decoder on one device, token by token, with the `forward` of training."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from megatron_pp.model.decoder import Decoder
from megatron_pp.model.modules.described import supports
from megatron_pp.model.modules.pack import Pack


class Sampling(NamedTuple):
    """The settings with which each token is drawn."""

    temperature: float
    """The divisor of the logits. 0 always takes the likeliest token."""
    top_k: int
    """The number of likeliest tokens that may be drawn. 0 allows all."""
    vocab_size: int
    """The tokenizer's size. A padded embedding has more rows, which stand for no text."""
    seed: int
    top_p: float = 1.0
    """Nucleus sampling draws only from the smallest set of likeliest tokens whose probabilities reach this."""


def generate(model: Decoder, prompt: Sequence[int], sampling: Sampling) -> Iterator[int]:
    """Yields sampled tokens that continue `prompt`, until the caller stops."""
    generator = torch.Generator().manual_seed(sampling.seed)
    return continuation(model, prompt, lambda logits: sample(logits, sampling, generator))


@torch.no_grad()
def continuation(model: Decoder, prompt: Sequence[int], choose: Callable[[Tensor], int]) -> Iterator[int]:
    """Yields the tokens that `choose` picks, each from the logits after the text so far, until the caller stops."""
    uses_cache = has_cache(model)
    device = model.head.weight.device
    cache: dict[nn.Module, Any] = {}
    ids, cached = list(prompt), 0
    while True:
        positions = torch.arange(cached, len(ids))[None]
        pack = Pack.of(torch.zeros_like(positions), device, positions)._replace(cache=cache)
        logits = model(torch.tensor([ids[cached:]], device=device), pack)[0, -1]
        if uses_cache:
            cached = len(ids)
        else:  # the whole text is run again for each token
            cache = {}
        ids.append(choose(logits))
        yield ids[-1]


def has_cache(model: Decoder) -> bool:
    """Returns whether every module can decode from a cache of the earlier tokens, such as a KV cache."""
    return all(supports(part, "cache") for _, layer in model.blocks() for part in layer.parts())


def sample(logits: Tensor, sampling: Sampling, generator: torch.Generator) -> int:
    """Draws one token from the logits of one position."""
    logits = logits[: sampling.vocab_size].float()
    if sampling.temperature == 0:
        return int(logits.argmax())
    likeliest, ids = logits.cpu().topk(min(sampling.top_k or len(logits), len(logits)))
    probabilities = ((likeliest.double() - likeliest[0]) / sampling.temperature).softmax(0)
    if sampling.top_p < 1:
        probabilities = probabilities.where(probabilities.cumsum(0) - probabilities < sampling.top_p, 0)
    return int(ids[torch.multinomial(probabilities, 1, generator=generator)])
