"""All that the checks need of a `PackedModel` beyond its methods."""

from torch import Tensor

from megatron_pp.packed_model import PackedModel
from megatron_pp.parallel.buckets import Bucket
from megatron_pp.parallel.rank_model import RankModel


def rank_model_of(model: PackedModel) -> RankModel:
    return model._model


def own_weights_at_once(bucket: Bucket) -> Tensor:
    """`own_weights`, without waiting for the gather of the other shards, which should overlap the next forward."""
    return bucket._weights[bucket.shard]


def own_gradient_was_finite(model: PackedModel) -> bool:
    """Of this rank's shards, at the last `optimizer_step`."""
    assert model._optimizer is not None
    return bool(model._optimizer.own_squares.isfinite())


def take_back_skipped_step(model: PackedModel) -> None:
    """After one pass whose `optimizer_step` changed nothing: the next pass draws the same dropout again."""
    model._training_passes -= 1
