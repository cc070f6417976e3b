import pickle

from megatron_pp.errors import ConfigError, StoreDownError, TrainingError


def test_a_remark_ends_the_message_and_leaves_the_advice_in_its_field():
    with_advice, without = ConfigError("a; b", advice="fix it"), ConfigError("a; b")
    for error in with_advice, without:
        error.add_remark("with 2 nodes")
    assert (str(with_advice), with_advice.problem) == ("a; b; fix it (with 2 nodes)", "a; b")
    assert (str(without), without.advice) == ("a; b (with 2 nodes)", None)


def test_flags_replace_those_of_the_class_and_reach_other_ranks():
    def flags_on_arrival(error):
        arrived = pickle.loads(pickle.dumps(error))
        return arrived.on_every_rank, arrived.is_transient

    assert flags_on_arrival(TrainingError("a")) == (True, False)
    assert flags_on_arrival(TrainingError("a", on_every_rank=False, is_transient=True)) == (False, True)
    assert flags_on_arrival(StoreDownError("a", on_every_rank=True, is_transient=False)) == (True, False)
