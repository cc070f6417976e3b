"""The only place where the SDC check touches private attributes of a `PackedModel` or its buckets."""

from torch import Tensor

from megatron_pp.packed_model import PackedModel
from megatron_pp.parallel.runtime.rank_model import RankModel
from megatron_pp.parallel.zero.buckets import Bucket


def rank_model_of(model: PackedModel) -> RankModel:
    return model._model


def own_shard_without_waiting(bucket: Bucket) -> Tensor:
    """Returns `bucket.own_weights`, but lets the all-gather of the other shards go on to overlap the next forward."""
    return bucket._weights[bucket.shard]


def own_gradient_was_finite(model: PackedModel) -> bool:
    """Returns whether this rank's gradient shards were finite at the last `optimizer_step`."""
    assert model._optimizer is not None
    return bool(model._optimizer.own_squares.isfinite())


def rewind_dropout(model: PackedModel) -> None:
    """Makes the next pass draw the same dropout masks as the last one, whose `optimizer_step` was skipped."""
    model._training_passes -= 1
