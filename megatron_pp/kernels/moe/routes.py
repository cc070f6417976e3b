"""Which token each expert's rows come from. Only these indices are sorted; products gather the tokens themselves."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_pp.device.triton_support import runs_triton


class Groups(NamedTuple):
    """How one grouped product finds its rows."""

    ends: Tensor
    """int32: group g has the rows from `ends[g - 1]` to `ends[g]`. Every row belongs to a group."""
    tokens: Tensor | None = None
    """[rows]: each row's token."""
    places: Tensor | None = None
    """[tokens, top_k]: each token's rows. A place beyond the last row stands for none."""
    takes_tokens: bool = False
    """Whether the input has a line for each token, rather than for each row."""
    gives_tokens: bool = False
    """Whether the result has one for each token, which is the sum of its rows."""
    interleaves: bool = False
    """Whether the forward's result takes its features from the two halves of the weight's rows in turn.

    That puts each gate feature beside its up feature, so that a matmul's epilogue has both. The result's gradient
    is in the same order.
    """

    def backwards(self) -> "Groups":
        """For the product that gives the input's gradient."""
        return self._replace(takes_tokens=self.gives_tokens, gives_tokens=self.takes_tokens)

    def row_count(self, x: Tensor) -> int:
        return len(x if self.tokens is None else self.tokens)

    def result_count(self, x: Tensor) -> int:
        return len(self.places) if self.places is not None and self.gives_tokens else self.row_count(x)

    def rows_of(self, x: Tensor) -> Tensor:
        """A product's input, with a line for each row."""
        tokens = self.tokens_to_gather()
        return x if tokens is None else x.index_select(0, tokens)

    def result_of(self, rows: Tensor) -> Tensor:
        return sum_rows(rows, self.places) if self.places is not None and self.gives_tokens else rows

    def tokens_to_gather(self) -> Tensor | None:
        """Returns the line of the input that each row comes from, or None if the input has a line for each row."""
        return self.tokens if self.takes_tokens else None

    def in_weight_order(self, rows: Tensor) -> Tensor:
        """Reorders features from the forward result's order to that of the weight's rows."""
        return rows.unflatten(-1, (-1, 2)).mT.flatten(-2) if self.interleaves else rows

    def in_result_order(self, rows: Tensor) -> Tensor:
        """Does the opposite of `in_weight_order`."""
        return rows.unflatten(-1, (2, -1)).mT.flatten(-2) if self.interleaves else rows


class Routes(NamedTuple):
    """The tokens' choices, sorted by group. Each becomes a row."""

    choices: Tensor
    """[rows]: each row's index into a flattened [tokens, top_k]."""
    tokens: Tensor
    places: Tensor
    ends: Tensor
    is_real: Tensor | None = None
    """[rows]: False for those that only fill a group up."""

    @staticmethod
    def of(chosen: Tensor, groups: int) -> "Routes":
        """`chosen` is [tokens, top_k]. A choice of `groups` itself is no group's; `first` cuts those off."""
        # A radix sort makes a pass for each byte of its keys.
        keys, choices = chosen.flatten().to(torch.int16 if groups < 2**15 else torch.int32).sort(stable=True)
        places = torch.empty_like(choices).scatter(0, choices, torch.arange(len(keys), device=keys.device))
        numbers = torch.arange(groups, dtype=keys.dtype, device=keys.device)
        ends = torch.searchsorted(keys, numbers, right=True, out_int32=True)
        return Routes(choices, choices // chosen.shape[1], places.view(chosen.shape), ends)

    def first(self, rows: int) -> "Routes":
        return self._replace(choices=self.choices[:rows], tokens=self.tokens[:rows])

    def padded(self, multiple: int) -> "Routes":
        """Fills each group up to a multiple, with rows that repeat the first choice and that no token has."""
        counts, rows = self.ends.diff(prepend=self.ends.new_zeros(1)), len(self.choices)
        added = -counts % multiple
        added[-1] += -(rows + added.sum()) % (8 * multiple)  # products over all groups get few shapes too
        total = rows + int(added.sum())
        moved = torch.arange(rows) + (added.cumsum(0) - added).repeat_interleave(counts)
        choices = self.choices.new_zeros(total).index_put_((moved,), self.choices)
        places = torch.cat([moved, moved.new_full((1,), total)])[self.places.clamp(max=rows)]
        ends, is_real = (counts + added).cumsum(0, dtype=torch.int32), torch.zeros(total).index_fill_(0, moved, 1) > 0
        return Routes(choices, choices // self.places.shape[1], places, ends, is_real)

    def per_row(self, values: Tensor) -> Tensor:
        """[tokens, top_k] -> [rows], with zeros for filling."""
        found = values.flatten().index_select(0, self.choices)
        return found if self.is_real is None else found * self.is_real

    def by_group(self, values: Tensor) -> Tensor:
        """[tokens, top_k] -> [tokens, groups], with zeros for the groups that a token did not choose."""
        groups = torch.searchsorted(self.ends, self.places.to(self.ends.dtype), right=True)
        return values.new_zeros(len(values), len(self.ends) + 1).scatter(1, groups, values)[:, :-1]

    def memberships(self) -> Tensor:
        """[rows, groups]: whether a row is that group's."""
        rows = torch.arange(len(self.choices), device=self.ends.device, dtype=self.ends.dtype)[:, None]
        return (rows < self.ends) & (rows >= torch.nn.functional.pad(self.ends[:-1], (1, 0)))

    @property
    def from_tokens(self) -> Groups:
        return Groups(self.ends, self.tokens, self.places, takes_tokens=True)

    @property
    def to_tokens(self) -> Groups:
        return Groups(self.ends, self.tokens, self.places, gives_tokens=True)


def sum_rows(rows: Tensor, places: Tensor, gates: Tensor | None = None) -> Tensor:
    """Sums each token's rows in fp32, each times its gate if `gates` gives one for each place.

    It gathers them, since a scatter's order would not be fixed.
    """
    if not len(rows):
        return rows.new_zeros(len(places), rows.shape[1])
    if runs_triton(rows):
        from megatron_pp.kernels.moe import triton_unpermute

        return triton_unpermute.sum_rows(rows, places, gates)
    return plain_sum_rows(rows, places, gates)


def plain_sum_rows(rows: Tensor, places: Tensor, gates: Tensor | None = None) -> Tensor:
    held, exists = places.clamp(max=len(rows) - 1), (places < len(rows)).to(rows.dtype)
    weights = exists if gates is None else exists * gates.to(rows.dtype)
    return torch.nn.functional.embedding_bag(held, rows, mode="sum", per_sample_weights=weights)


class _Regroup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, groups: Groups) -> Tensor:
        ctx.way_back = groups.backwards()
        return groups.result_of(groups.rows_of(x))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.way_back.result_of(ctx.way_back.rows_of(grad)), None


def regroup(x: Tensor, groups: Groups) -> Tensor:
    """The gather or the sum of a grouped product, without the product."""
    return _Regroup.apply(x, groups)
