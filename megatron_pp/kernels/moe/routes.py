"""Computes the indices that permute tokens to their experts, and unpermutes the experts' outputs.

A token that chose top_k experts becomes top_k rows. The rows are sorted by expert, and the rows of one expert are a
group. Only the indices are sorted: the grouped GEMMs gather the tokens themselves, so no permuted copy is needed.

`Routes` holds the indices of one layer. `Groups` is the view of them that one grouped GEMM takes.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_pp.device.triton_support import runs_triton


class Groups(NamedTuple):
    """The indices that tell one grouped GEMM which rows belong to each expert, and where they are read and written."""

    ends: Tensor
    """The end of each group, as int32.

    Group g has the rows from `ends[g - 1]` to `ends[g]`, and every row has a group.
    """
    tokens: Tensor | None = None
    """The token of each row, as [rows]."""
    places: Tensor | None = None
    """The rows of each token, as [tokens, top_k]. An index beyond the last row means that there is no such row."""
    takes_tokens: bool = False
    """Whether the input is indexed by token, so that the GEMM must gather its rows."""
    gives_tokens: bool = False
    """Whether the result is indexed by token, so that the GEMM must sum each token's rows."""
    interleaves: bool = False
    """Whether the forward's result takes its features from the two halves of the weight's rows in turn.

    That puts each gate feature beside its up feature, so that a matmul's epilogue has both. The result's gradient
    is in the same order.
    """

    def backwards(self) -> "Groups":
        """Returns the groups of the GEMM that computes the input's gradient."""
        return self._replace(takes_tokens=self.gives_tokens, gives_tokens=self.takes_tokens)

    def row_count(self, x: Tensor) -> int:
        return len(x if self.tokens is None else self.tokens)

    def result_count(self, x: Tensor) -> int:
        return len(self.places) if self.places is not None and self.gives_tokens else self.row_count(x)

    def rows_of(self, x: Tensor) -> Tensor:
        """Returns a GEMM's input indexed by row, gathering it from the tokens if necessary."""
        tokens = self.tokens_to_gather()
        return x if tokens is None else x.index_select(0, tokens)

    def rows_by_group(self, x: Tensor) -> Sequence[Tensor]:
        """Returns a GEMM's input as one tensor for each group. On a GPU, the host waits for the row counts."""
        return self.rows_of(x).tensor_split(self.ends[:-1].tolist())

    def result_of(self, rows: Tensor) -> Tensor:
        """Returns a GEMM's result from its rows, summing those of each token if `gives_tokens`."""
        return sum_rows(rows, self.places) if self.places is not None and self.gives_tokens else rows

    def tokens_to_gather(self) -> Tensor | None:
        """Returns the token that each row comes from, or None if the input is already indexed by row."""
        return self.tokens if self.takes_tokens else None

    def in_weight_order(self, rows: Tensor) -> Tensor:
        """Reorders features from the forward result's order to that of the weight's rows."""
        return rows.unflatten(-1, (-1, 2)).mT.flatten(-2) if self.interleaves else rows

    def in_result_order(self, rows: Tensor) -> Tensor:
        """Does the opposite of `in_weight_order`."""
        return rows.unflatten(-1, (2, -1)).mT.flatten(-2) if self.interleaves else rows


class Routes(NamedTuple):
    """The tokens' choices of experts, sorted by expert. Each choice becomes a row. `Groups` explains the fields."""

    choices: Tensor
    """The index of each row in a flattened [tokens, top_k], as [rows]."""
    tokens: Tensor
    places: Tensor
    ends: Tensor
    is_real: Tensor | None = None
    """A mask over the rows that is False for padding, or None if there is no padding."""

    @staticmethod
    def of(chosen: Tensor, groups: int) -> "Routes":
        """Sorts the choices [tokens, top_k] by group.

        A choice equal to `groups` belongs to no group. Those rows come last, and `first` drops them.
        """
        # A radix sort makes a pass for each byte of its keys.
        keys, choices = chosen.flatten().to(torch.int16 if groups < 2**15 else torch.int32).sort(stable=True)
        places = torch.empty_like(choices).scatter(0, choices, torch.arange(len(keys), device=keys.device))
        numbers = torch.arange(groups, dtype=keys.dtype, device=keys.device)
        ends = torch.searchsorted(keys, numbers, right=True, out_int32=True)
        return Routes(choices, choices // chosen.shape[1], places.view(chosen.shape), ends)

    def first(self, rows: int) -> "Routes":
        """Returns the routes with only their first `rows` rows."""
        return self._replace(choices=self.choices[:rows], tokens=self.tokens[:rows])

    def padded(self, multiple: int) -> "Routes":
        """Pads each group to a multiple, with rows that repeat the first choice and that belong to no token."""
        counts = self.ends.diff(prepend=self.ends.new_zeros(1))
        rows = len(self.choices)
        added = -counts % multiple
        added[-1] += -(rows + added.sum()) % (8 * multiple)  # matmuls over all groups get few shapes too
        total = rows + int(added.sum())
        moved = torch.arange(rows) + (added.cumsum(0) - added).repeat_interleave(counts)
        choices = self.choices.new_zeros(total).index_put_((moved,), self.choices)
        places = torch.cat([moved, moved.new_full((1,), total)])[self.places.clamp(max=rows)]
        ends = (counts + added).cumsum(0, dtype=torch.int32)
        is_real = torch.zeros(total).index_fill_(0, moved, 1) > 0
        return Routes(choices, choices // self.places.shape[1], places, ends, is_real)

    def per_row(self, values: Tensor) -> Tensor:
        """Permutes [tokens, top_k] to [rows], with zeros for padding."""
        found = values.flatten().index_select(0, self.choices)
        return found if self.is_real is None else found * self.is_real

    def by_group(self, values: Tensor) -> Tensor:
        """Scatters [tokens, top_k] to [tokens, groups], with zeros for the groups that a token did not choose."""
        groups = torch.searchsorted(self.ends, self.places.to(self.ends.dtype), right=True)
        return values.new_zeros(len(values), len(self.ends) + 1).scatter(1, groups, values)[:, :-1]

    def memberships(self) -> Tensor:
        """Returns a [rows, groups] mask that is true where a row belongs to a group."""
        rows = torch.arange(len(self.choices), device=self.ends.device, dtype=self.ends.dtype)[:, None]
        return (rows < self.ends) & (rows >= torch.nn.functional.pad(self.ends[:-1], (1, 0)))

    @property
    def from_tokens(self) -> Groups:
        """Returns the groups of a GEMM that gathers its input from tokens."""
        return Groups(self.ends, self.tokens, self.places, takes_tokens=True)

    @property
    def to_tokens(self) -> Groups:
        """Returns the groups of a GEMM that sums its result into tokens."""
        return Groups(self.ends, self.tokens, self.places, gives_tokens=True)


def sum_rows(rows: Tensor, places: Tensor, gates: Tensor | None = None) -> Tensor:
    """Unpermutes the rows: sums those of each token in fp32, weighted by `gates` [tokens, top_k] if it is given.

    It gathers the rows, since a scatter would not be deterministic.
    """
    if not len(rows):
        return rows.new_zeros(len(places), rows.shape[1])
    if runs_triton(rows):
        from megatron_pp.kernels.moe import triton_unpermute

        return triton_unpermute.sum_rows(rows, places, gates)
    return plain_sum_rows(rows, places, gates)


def plain_sum_rows(rows: Tensor, places: Tensor, gates: Tensor | None = None) -> Tensor:
    """Does what `sum_rows` does, in PyTorch."""
    clamped = places.clamp(max=len(rows) - 1)
    exists = (places < len(rows)).to(rows.dtype)
    weights = exists if gates is None else exists * gates.to(rows.dtype)
    return torch.nn.functional.embedding_bag(clamped, rows, mode="sum", per_sample_weights=weights)


class _Regroup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, groups: Groups) -> Tensor:
        ctx.backward_groups = groups.backwards()
        return groups.result_of(groups.rows_of(x))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.backward_groups.result_of(ctx.backward_groups.rows_of(grad)), None


def regroup(x: Tensor, groups: Groups) -> Tensor:
    """Permutes tokens to rows, or unpermutes rows to tokens, as a grouped GEMM would but without multiplying."""
    return _Regroup.apply(x, groups)
