"""Marks the cases that only `benchmarks/check_long_tests.sh` runs. Each matrix keeps a sample in the ordinary tests."""

import pytest


def long_case(*values):
    return pytest.param(*values, marks=pytest.mark.long)


def long_except(cases, *sample):
    """`cases` for `parametrize`. Each is one value, or a tuple of several."""
    cases = list(cases)
    assert not (unknown := [case for case in sample if case not in cases]), f"{unknown} are not among the cases"
    return [case if case in sample else long_case(*case if isinstance(case, tuple) else [case]) for case in cases]
