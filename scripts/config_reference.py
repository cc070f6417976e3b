"""Rewrites docs/reference/config.md from the config dataclasses."""

import inspect
import itertools
import re
import typing
from dataclasses import asdict
from pathlib import Path

from megatron_pp import Experiment
from megatron_pp.config.overrides.apply import apply_overrides
from megatron_pp.config.schema.identity import settings_in
from megatron_pp.config.schema.keys import Key, item_type, section_type, split_optional, walk
from megatron_pp.config.schema.limits import MAX_CHANGES, MAX_TOKENS_IN_A_STEP, MAX_YAML_NODES

PAGE = Path(__file__).parent.parent / "docs" / "reference" / "config.md"
INTRODUCTION = """Generated from the dataclasses by `scripts/config_reference.py`. In Python, the classes take their
values by keyword.

A key that is marked "same curve" cannot change the loss curve beyond rounding, so it is no part of
[an experiment's identity](recipes.md#what-identifies-an-experiment). A value above a key's limit is refused at once.
A step holds at most {tokens:,} tokens, a run at most {changes:,} phases and as many stages of a batch ramp, and a
config file or an override at most {nodes:,} values."""


def meaning(key: Key, same_curve: set[str]) -> str:
    """Returns a key's docstring, followed by its limit and whether it keeps the loss curve."""
    kind = split_optional(key.annotation)[0]
    most = typing.get_args(kind)[1].le if typing.get_origin(kind) is typing.Annotated and kind.__origin__ is int else 0
    limit = f" At most {most:,}." if most and most < 2**63 - 1 else ""
    return key.doc + limit + (" *Same curve.*" if key.name in same_curve else "")


def topics_of(cls: type) -> dict[str, str]:
    """Returns the topic of each field, which is the last comment above it in the class. A small class has none."""
    topics = {}
    topic = ""
    for comment, name in re.findall(r"^    (?:# (.*)|(\w+): )", inspect.getsource(cls), re.MULTILINE):
        topic = comment or topic
        if name:
            topics[name] = topic
    return topics


def tables_of(cls: type, prefix: str, same_curve: set[str]) -> list[str]:
    """Returns the lines of a section's tables, one for each topic."""
    lines = []
    defaults = asdict(cls())
    topics = topics_of(cls)
    keys = {key.name.removeprefix(prefix): key for key in walk(cls, prefix)}
    for topic, names in itertools.groupby(defaults, key=topics.get):
        if topic:
            lines += ["", f"### {topic}"]
        lines += ["", "| Key | Default | Meaning |", "|---|---|---|"]
        for name in names:
            default = "see below" if isinstance(defaults[name], dict) else f"`{defaults[name]}`"
            lines.append(f"| `{name}` | {default} | {meaning(keys[name], same_curve)} |")
    return lines


def render() -> str:
    keys = list(walk(Experiment))
    optional = [key.name for key in keys if section_type(key.annotation)]
    settings = settings_in(apply_overrides(Experiment(), [f"{name}={{}}" for name in optional]))
    same_curve = {setting.key for setting in settings if not setting.counts}
    limits = {"tokens": MAX_TOKENS_IN_A_STEP, "changes": MAX_CHANGES, "nodes": MAX_YAML_NODES}
    lines = ["# Config reference", "", INTRODUCTION.format(**limits)]
    for section in keys:
        if cls := section_type(section.annotation):
            lines += ["", f"## `{section.name}`: `{cls.__name__}`", *tables_of(cls, f"{section.name}.", same_curve)]
        elif cls := section_type(item_type(section.annotation)):
            lines += ["", f"## Each of `{section.name}`: `{cls.__name__}`", "", "| Key | Meaning |", "|---|---|"]
            lines += [f"| `{key.name}` | {meaning(key, set())} |" for key in walk(cls)]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render())
