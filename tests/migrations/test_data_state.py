import pytest

from megatron_pp.migrations.data_state import batchings_of, splits_from_stops

EXPERIMENT = {"trainer_cfg": {"global_batch_size": 4}, "data_cfg": {"seq_len": 8}}
FIRST = {"first_step": 1, "first_sample": 0, "size": 4}
SECOND = {"first_step": 3, "first_sample": 8, "size": 2}


def test_a_split_that_moved_trains_up_to_its_last_end_and_is_scored_beyond_all_of_them():
    assert splits_from_stops([("a", 90), ("b", 50), ("a", 95), ("a", 80)]) == {"a": (80, 95), "b": (50, 50)}


@pytest.mark.parametrize(
    ("samples", "tokens", "stored", "expected"),
    [
        (12, 96, {}, [FIRST | {"seq_len": 8, "first_token": 0}]),
        (12, 100, {}, [FIRST]),
        (10, 80, {}, []),
        (10, 80, {"data": {"batchings": [SECOND]}}, [SECOND | {"seq_len": 8, "first_token": 64}]),
    ],
)
def test_only_what_was_constant_is_filled_into_the_batches_of_a_run(samples, tokens, stored, expected):
    position = {"step": 3, "samples": samples, "tokens": tokens}
    assert batchings_of({"position": position, "experiment": EXPERIMENT, **stored}) == expected
