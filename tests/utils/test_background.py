import threading
import time

import pytest

from megatron_pp.utils.background import concurrently


def test_results_keep_their_order_and_no_more_run_at_once_than_asked():
    running, counts, together = set(), [], threading.Barrier(3, timeout=60)

    def double(number):
        running.add(number)
        together.wait()
        counts.append(len(running))
        together.wait()
        running.remove(number)
        return 2 * number

    assert concurrently(double, range(9), at_once=3) == list(range(0, 18, 2))
    assert max(counts) == 3


@pytest.mark.parametrize("lets_others_end", [False, True])
def test_after_an_error_nothing_new_begins_and_calls_under_way_are_awaited_if_asked(lets_others_end):
    begun, ended = [], []
    together, was_raised = threading.Barrier(2, timeout=60), threading.Event()

    def work(number):
        begun.append(number)
        together.wait()
        if number == 0:
            raise KeyError(number)
        if lets_others_end:
            time.sleep(0.3)
        else:
            was_raised.wait(60)
        ended.append(number)

    with pytest.raises(KeyError):
        concurrently(work, range(5), at_once=2, lets_others_end=lets_others_end)
    assert (sorted(begun), ended) == ([0, 1], [1] if lets_others_end else [])
    was_raised.set()
