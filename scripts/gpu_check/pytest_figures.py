"""A pytest plug-in that records each test's outcome as a figure."""

import os

import pytest

from gpu_check import figures


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if "PYTEST_XDIST_WORKER" in os.environ:  # the main process is told too
        return
    if report.when == "call" or not report.passed:
        if report.skipped and isinstance(report.longrepr, tuple):
            reason = report.longrepr[2].removeprefix("Skipped: ")
        else:
            crash = getattr(report.longrepr, "reprcrash", None)
            reason = crash and crash.message[:300]
        figures.record("test", test=report.nodeid, outcome=report.outcome, seconds=report.duration, reason=reason)
