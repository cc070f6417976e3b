"""Packs requests of any length into micro-batches of one shape, each request as a document of its own."""

import bisect
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_pp.kernels.loss.cross_entropy import NO_TARGET
from megatron_pp.model.modules.pack import PADDING

Rows = list[list[int]]
"""Each row lists the indices of its documents, in order."""


class Document(NamedTuple):
    """A document is the tokens of one request, which attend only to each other."""

    ids: Sequence[int]
    wanted: int
    """The number of its last positions whose output is read."""
    targets: Sequence[int] | None = None
    """The tokens that those positions should predict."""


def fill_rows(lengths: Sequence[int], row_length: int) -> Rows:
    """Packs documents into rows by best fit: each, the longest first, goes to the fullest row that has room for it."""
    rows: Rows = []
    rooms: list[tuple[int, int]] = []  # free places and the row's number, sorted
    for number in sorted(range(len(lengths)), key=lambda number: -lengths[number]):
        if (fitting := bisect.bisect_left(rooms, (lengths[number], 0))) < len(rooms):
            room, row = rooms.pop(fitting)
        else:
            room, row = row_length, len(rows)
            rows.append([])
        rows[row].append(number)
        bisect.insort(rooms, (room - lengths[number], row))
    return rows


def packed(rows: Rows, documents: Sequence[Document], shape: tuple[int, int]) -> dict[str, Tensor]:
    """Returns a micro-batch for `PackedModel`, with the mask `wanted` of the positions that are read."""
    ids, targets, numbers = (torch.full(shape, fill) for fill in (0, NO_TARGET, PADDING))
    wanted = torch.zeros(shape, dtype=torch.bool)
    for row, members in enumerate(rows):
        end = 0
        for number in members:
            document = documents[number]
            start = end
            end += len(document.ids)
            ids[row, start:end] = torch.tensor(document.ids)
            numbers[row, start:end] = number
            wanted[row, end - document.wanted : end] = True
            if document.targets is not None:
                targets[row, end - document.wanted : end] = torch.tensor(document.targets)
    return {"input_ids": ids, "targets": targets, "document_ids": numbers, "wanted": wanted}


def by_document(values: Tensor, rows: Rows, documents: Sequence[Document]) -> dict[int, Tensor]:
    """Splits the values of a micro-batch's wanted positions, [wanted, ...], into those of each document."""
    numbers = list(itertools.chain(*rows))
    return dict(zip(numbers, values.split([documents[number].wanted for number in numbers]), strict=True))
