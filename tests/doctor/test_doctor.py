import contextlib
import functools
import io
import re
import time

import pytest
import torch
import torch.distributed as dist

from megatron_pp import cli
from megatron_pp.autotune.table import TABLE
from megatron_pp.cli import doctor
from megatron_pp.doctor import cluster, training
from megatron_pp.fault_tolerance.watchdog.abort_reasons import Member
from megatron_pp.kernels.native import library
from tests.jobs import run_python
from tests.long import long_case


def report(*arguments):
    """Runs the doctor, and returns its exit status and what it printed."""
    output, status = io.StringIO(), 0
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        try:
            cli.main(["doctor", *arguments])
        except SystemExit as stop:
            status = stop.code
    return status, output.getvalue()


def only(patch, *checks):
    for table in ("_RANK_CHECKS", "_JOB_CHECKS"):
        patch.setattr(doctor, table, {name: check for name, check in getattr(doctor, table).items() if name in checks})


@pytest.mark.parametrize("processes", [long_case(1), 2])
def test_this_machine_is_ready(processes, tmp_path):
    status, output = run_python(tmp_path / "log", "-m", "megatron_pp", "doctor", processes=processes)
    assert status == 0 and re.search(r"^ready to train: 0 failed", output, re.MULTILINE), output
    passed = set(re.findall(r"^ok +(\w+)", output, re.MULTILINE))
    expected = {"versions", "compiler", "devices", "kernels", "steps", "speed"}
    assert passed == (expected | {"links"} if processes > 1 else expected)
    assert re.search(r"attention: (native .*; )?tiled [\d.]+ ms, error", output) and "within" in output
    assert re.search(r"delta_rule: (native .*; )?chunked [\d.]+ ms, error", output)


def with_a_slow_rank(slow):
    real = torch.mm
    with pytest.MonkeyPatch.context() as patch:
        only(patch, "speed")
        patch.setattr(cluster, "_ROUND_SECONDS", 0.06)
        if dist.get_rank() == slow:
            patch.setattr(torch, "mm", lambda *args, **kwargs: time.sleep(0.05) or real(*args, **kwargs))
        return report("--strict")


@pytest.mark.parametrize("slow", [0, 1])
def test_a_slow_rank_is_named(ranks, slow):
    (status, output), (other_status, other_output) = ranks.run(2, with_a_slow_rank, slow)
    assert re.findall(r"warning speed +rank (\d) \(process \d+ on \S+\) is slow: it multiplies", output) == [str(slow)]
    assert (status, other_status, other_output) == (1, 1, "")


MEMBERS = [Member(rank, "abc"[rank // 2], rank, 0) for rank in range(6)]


def test_a_node_is_named_when_all_its_ranks_are_slow():
    rates = dict(zip(MEMBERS, [10, 10, 5, 6, 10, 7], strict=True))
    texts = [finding.text for finding in cluster.slow_ranks(rates, 1.15, "multiplies", "TFLOP/s")]
    assert [text.split(" is slow")[0] for text in texts] == ["node b", "rank 5 (process 5 on c)"]


def links_with_a_slow_rank():
    real = dist.batch_isend_irecv
    with pytest.MonkeyPatch.context() as patch:
        only(patch, "links")
        patch.setenv("SLURMD_NODENAME", "ab"[dist.get_rank() // 2])
        if dist.get_rank() == 3:
            patch.setattr(dist, "batch_isend_irecv", lambda operations: time.sleep(0.3) or real(operations))
        return report()[1]


def test_slow_links_are_named_within_and_between_nodes(ranks):
    output = ranks.run(4, links_with_a_slow_rank)[0]
    assert re.findall(r"the link between rank (\d) .* and rank (\d) .* is slow", output) == [("2", "3"), ("1", "3")]


def test_a_link_that_changes_values_fails():
    (finding,) = cluster.faulty_links({(0, 1): 5.0, (1, 0): 0.0}, MEMBERS)
    assert finding.status == "FAILED" and "changes the values" in finding.text


def test_a_missing_compiler_fails_with_its_fix_and_hides_no_other_check(monkeypatch):
    monkeypatch.setattr(cluster, "_ROUND_SECONDS", 0.01)
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(library, "_library", functools.cache(library._library.__wrapped__))  # it remembers a failure
    status, output = report()
    assert status == 1 and re.search(r"FAILED +compiler .*install one, point CXX at it", output)
    assert re.search(r"ok +speed", output) and "not ready to train" in output and "Traceback" not in output


def test_a_wrong_kernel_is_named(monkeypatch):
    only(monkeypatch, "kernels")
    monkeypatch.setattr(training, "TABLE", {"norm": TABLE["norm"]})
    norms = TABLE["norm"].kernels
    monkeypatch.setitem(norms, "torch", norms["torch"]._replace(make=lambda _: lambda x, weight, eps: x * weight))
    status, output = report()
    assert status == 0 and re.search(r"warning kernels +norm=torch: its output is off by .* leave it out", output)
    monkeypatch.setitem(norms, "plain", norms["torch"])
    assert report()[0] == 1


def test_compiled_steps_that_part_from_fp32_fail(monkeypatch):
    only(monkeypatch, "steps")
    monkeypatch.setattr(training, "_train", lambda cfg, _: ([5.5, 5.4 if cfg.compile else 5.0], [1.0], [1]))
    status, output = report()
    assert status == 1 and "to 5.400, but fp32 reached 5.000" in output
