"""Writes the output folder. results.json collects the results of all calls, and report.md is made from it."""

import collections
import json
import shlex
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from gpu_check.figures import Figure, as_text
from gpu_check.plan import Part
from gpu_check.runner import Ended

FORMAT_VERSION = 1
OUTCOME_TEXTS = {
    "passed": "passed",
    "cannot_run": "cannot run here",
    "failed": "FAILED",
    "timed_out": "stopped at its time limit",
    "interrupted": "stopped at the end of the call",
}
GOOD = "passed", "cannot_run"
OURS = "megatron_pp"

_TAIL_LINES = 45
_BUSY_PERCENT, _BUSY_MIB = 10, 1000
_SAME_WORK = "work", "fp8", "parameters", "trained_parameters", "tokens_a_step"


class UnusableFolderError(Exception):
    """The folder has results that this call must not replace."""


class Results:
    """The results of this call and earlier ones. `call` describes this call, and may grow until the last `save`."""

    def __init__(self, folder: Path, plan: Sequence[Part], call: dict[str, Any]) -> None:
        self._folder, self._plan, self._setup = folder, plan, call["setup"]
        self._calls, self._parts = self._earlier(call["machine"]["device"])
        self._calls.append(call)

    def _earlier(self, device: str) -> tuple[list[dict[str, Any]], dict[str, dict[str, Any]]]:
        if not (path := self._folder / "results.json").exists():
            return [], {}
        try:
            stored = json.loads(path.read_text())
            if (version := stored["format_version"]) != FORMAT_VERSION:
                raise UnusableFolderError(
                    f"{path} has format_version {version}, and this check writes {FORMAT_VERSION}"
                )
            if (theirs := stored["calls"][-1]["machine"]["device"]) != device:
                raise UnusableFolderError(f"{path} has results from another device, {theirs}")
            return stored["calls"], stored["parts"]
        except (ValueError, LookupError, TypeError) as error:
            raise UnusableFolderError(f"{path} is not the GPU check's, or is damaged ({error!r})") from error

    def is_current(self, name: str) -> bool:
        """Returns whether the part's result is for today's code and libraries."""
        return name in self._parts and self._calls[self._parts[name]["call"]]["setup"] == self._setup

    def outcome(self, name: str) -> str | None:
        return self._parts[name]["verdict"] if name in self._parts else None

    def left(self) -> list[Part]:
        """Returns the parts with no final result for today's code. Those that passed with earlier code come last."""
        left = [it for it in self._plan if not self.is_current(it.name) or self.outcome(it.name) == "interrupted"]
        return sorted(left, key=lambda part: self.outcome(part.name) in GOOD)

    def add(self, part: Part, outcome: str, ended: Ended, before: dict[str, Any]) -> None:
        self._parts[part.name] = {
            "item": part.item,
            "verdict": outcome,
            "seconds": round(ended.seconds, 1),
            "call": len(self._calls) - 1,
            "command": shlex.join(["python", *part.arguments]),
            "before": before,
            "figures": ended.figures,
            "output_tail": ended.output.splitlines()[-_TAIL_LINES:],
        }
        self.log(part.name, ended.output)
        if ended.trace:
            self._add_trace(part.name, ended.trace)
        self.save()  # after each part, in case the machine is taken away

    def log(self, title: str, output: str) -> None:
        with (self._folder / "log.txt").open("a") as log:
            log.write(f"==== call {len(self._calls) - 1}: {title}\n{output}\n")

    def _add_trace(self, name: str, trace: bytes) -> None:
        """Keeps all traces in one archive, since a borrowed machine may give back only a few files."""
        path, traces = self._folder / "traces.zip", {}
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                traces = {member: archive.read(member) for member in archive.namelist()}
        traces["_".join(name.lower().replace(",", "").split()) + ".json.gz"] = trace
        with zipfile.ZipFile(temporary := path.with_suffix(".partial"), "w") as archive:
            for member, content in traces.items():
                archive.writestr(member, content)
        temporary.replace(path)

    def save(self) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        order = {part.name: place for place, part in enumerate(self._plan)}
        names = sorted(self._parts, key=lambda name: order.get(name, len(order)))
        parts = {name: self._parts[name] | {"is_current": self.is_current(name)} for name in names}
        data = {
            "format_version": FORMAT_VERSION,
            "calls": self._calls,
            "parts": parts,
            "comparisons": list(_comparisons(parts)),
            "left": [part.name for part in self.left()],
        }
        for name, text in (("results.json", json.dumps(data, indent=1)), ("report.md", "\n".join(_report(data)))):
            (temporary := self._folder / f"{name}.partial").write_text(text + "\n")
            temporary.replace(self._folder / name)


def _comparisons(parts: dict[str, dict[str, Any]]) -> Iterator[Figure]:
    """Yields the ratio of each of our headline steps to each peer's step on the same work."""
    passed = ((name, part) for name, part in parts.items() if part["item"] == 1 and part["verdict"] == "passed")
    steps = [(name, figure) for name, part in passed for figure in part["figures"] if figure["kind"] == "step"]
    for our_name, ours in steps:
        for peer_name, peer in steps:
            if ours["contender"] == OURS != peer["contender"] and all(ours[key] == peer[key] for key in _SAME_WORK):
                yield {
                    "ours": our_name,
                    "peer": peer_name,
                    "our_tokens_per_second": ours["tokens_per_second"],
                    "peer_tokens_per_second": peer["tokens_per_second"],
                    "ratio": ours["tokens_per_second"] / peer["tokens_per_second"],
                    "is_current": parts[our_name]["is_current"] and parts[peer_name]["is_current"],
                }


def _report(data: dict[str, Any]) -> Iterator[str]:
    machine, parts = data["calls"][-1]["machine"], data["parts"]
    libraries = ", ".join(f"{name} {version}" for name, version in machine["libraries"].items() if version)
    yield f"# GPU check: {machine['device']}\n\nPython {machine['python']}, {libraries}."
    if not machine["gpus"]:
        yield "\nThis is a dry run on a CPU, at tiny sizes. It ran no CUDA code, and its speeds mean nothing."
    yield from _table(
        [
            {"Part": name, "Result": _result(it), "Seconds": it["seconds"], "Item": it["item"]}
            for name, it in parts.items()
        ]
    )
    if data["left"]:
        yield f"\nLeft for another call: {'; '.join(data['left'])}."
    if data["comparisons"]:
        yield "\n## Beside the peers"
        yield from _table(data["comparisons"])
    moments = [
        ({"call": number, "when": when}, call[when])
        for number, call in enumerate(data["calls"])
        for when in ("first", "last")
        if call.get(when)
    ]
    for subject, title in (("gpus", "Clocks and load"), ("processes", "Other processes on the GPUs")):
        if rows := [moment | row for moment, state in moments for row in state[subject] or ()]:
            yield f"\n## {title}"
            yield from _table(rows)
    for name, part in parts.items():
        yield f"\n## {name}"
        yield from _figure_tables(part["figures"])
        has_tables = part["verdict"] in GOOD and part["figures"]
        yield from ("", "```text", f"$ {part['command']}", *([] if has_tables else part["output_tail"]), "```")


def _result(part: dict[str, Any]) -> str:
    """Returns the outcome in words, with what casts doubt on it. A container may show a load but not its process."""
    gpus = part["before"]["gpus"] or ()
    is_loaded = any((it["busy_percent"] or 0) > _BUSY_PERCENT or (it["used_mib"] or 0) > _BUSY_MIB for it in gpus)
    words = [OUTCOME_TEXTS[part["verdict"]]]
    if is_loaded or part["before"]["processes"]:
        words.append("a GPU was in use")
    if not part["is_current"]:
        words.append("with earlier code or libraries")
    return "; ".join(words)


def _figure_tables(figures: Sequence[Figure]) -> Iterator[str]:
    by_kind = collections.defaultdict(list)
    for figure in figures:
        by_kind[figure["kind"]].append({k: v for k, v in figure.items() if k != "kind" and not isinstance(v, list)})
    if tests := by_kind.pop("test", None):
        yield "\n" + as_text(dict(collections.Counter(test["outcome"] for test in tests)))
        by_kind["test"] = [test for test in tests if test["outcome"] != "passed"]
    for rows in by_kind.values():
        is_one_wide_row = len(rows) == 1 and len(rows[0]) > 6
        yield from _table([{"": key, "value": value} for key, value in rows[0].items()] if is_one_wide_row else rows)


def _table(rows: Sequence[dict[str, Any]]) -> Iterator[str]:
    columns = list(dict.fromkeys(key for row in rows for key, value in row.items() if value is not None))
    if columns:
        yield f"\n| {' | '.join(columns)} |\n|{'---|' * len(columns)}"
        for row in rows:
            cells = (" ".join(as_text(row.get(key)).replace("|", "\\|").split()) for key in columns)
            yield f"| {' | '.join(cells)} |"
