"""Runs the tests that are marked `mostly_waits` side by side, since they spend their time waiting for timeouts.

The first of them runs them all in threads, and each then reports its own outcome. Such a test may take only `tmp_path`,
`dataset` and its parameters, and must change nothing in this process.
"""

from concurrent.futures import ThreadPoolExecutor

import pytest

_AT_ONCE = 4
_OUTCOME = pytest.StashKey()


def pytest_configure(config):
    config.addinivalue_line("markers", "mostly_waits: runs side by side with the other such tests of its file")


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if not pyfuncitem.get_closest_marker("mostly_waits"):
        return None
    if _OUTCOME not in pyfuncitem.stash:
        _run_all_of_the_file(pyfuncitem)
    pyfuncitem.stash[_OUTCOME].result()
    return True


def _run_all_of_the_file(first):
    tests = [
        test for test in first.session.items if test.path == first.path and test.get_closest_marker("mostly_waits")
    ]
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        for number, test in enumerate(tests):
            folder = first.funcargs["tmp_path"] / str(number)
            folder.mkdir()
            parameters = test.callspec.params if hasattr(test, "callspec") else {}
            test.stash[_OUTCOME] = pool.submit(test.function, folder, first.funcargs["dataset"], **parameters)
