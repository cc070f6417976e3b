"""Counts the bytes of text in each token, for bits per byte, which compares models with different tokenizers."""

import re

import torch
from torch import Tensor

from megatron_pp.data.tokenize.tokenizer import Tokenizer

_PROBE = "The  quick fox,\n\tna\u00efve caf\u00e9: \u4f60\u597d \U0001f98a 12.5%"
_ONE_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_SENTENCEPIECE_SPACE = "\u2581"


def bytes_of_tokens(tokenizer: Tokenizer | None, vocab_size: int) -> Tensor | None:
    """Returns each token's bytes as a tensor of shape [vocab]. A special token has 0.

    It returns None if there is no tokenizer, or if the tokenizer loses or rewrites text.
    """
    if tokenizer is None:
        return None
    (probe,) = tokenizer.encode([_PROBE])
    # Byte-level vocabularies spell each byte as one character. SentencePiece's spell text. Either may add a space.
    for size_of in (len, _bytes_of_a_piece):
        sizes = [0] * max(vocab_size, tokenizer.vocab_size)
        for token, number in tokenizer.base_vocab.items():
            sizes[number] = size_of(token)
        for number, token in tokenizer.added_tokens.items():
            sizes[number] = 0 if number in tokenizer.special_ids else _bytes_of_a_piece(token)
        if sum(sizes[number] for number in probe.tolist()) - len(_PROBE.encode()) in (0, 1):
            return torch.tensor(sizes)
    return None


def _bytes_of_a_piece(piece: str) -> int:
    return 1 if _ONE_BYTE.fullmatch(piece) else len(piece.replace(_SENTENCEPIECE_SPACE, " ").encode())
