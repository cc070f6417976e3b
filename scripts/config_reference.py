"""Rewrites docs/reference/config.md from the config dataclasses."""

import typing
from dataclasses import asdict
from pathlib import Path

from megatron_pp import Experiment
from megatron_pp.config.identity import settings_in
from megatron_pp.config.limits import MAX_CHANGES, MAX_TOKENS_IN_A_STEP, MAX_YAML_NODES
from megatron_pp.config.overrides import apply_overrides
from megatron_pp.config.schema import Key, item_type, section_type, split_optional, walk

PAGE = Path(__file__).parent.parent / "docs" / "reference" / "config.md"
INTRODUCTION = """Generated from the dataclasses by `scripts/config_reference.py`.

A key that is marked "same curve" cannot change the loss curve beyond rounding, so it is no part of
[an experiment's identity](recipes.md#a-runs-folder). A value above a key's limit is refused at once. A step holds
at most {tokens:,} tokens, a run at most {changes:,} phases and as many stages of a batch ramp, and a config
file or an override at most {nodes:,} values."""


def meaning(key: Key, same_curve: set[str]) -> str:
    kind = split_optional(key.annotation)[0]
    most = typing.get_args(kind)[1].le if typing.get_origin(kind) is typing.Annotated and kind.__origin__ is int else 0
    limit = f" At most {most:,}." if most and most < 2**63 - 1 else ""
    return key.doc + limit + (" *Same curve.*" if key.name in same_curve else "")


def render() -> str:
    keys = list(walk(Experiment))
    optional = [key.name for key in keys if section_type(key.annotation)]
    settings = settings_in(apply_overrides(Experiment(), [f"{name}={{}}" for name in optional]))
    same_curve = {setting.key for setting in settings if not setting.counts}
    limits = {"tokens": MAX_TOKENS_IN_A_STEP, "changes": MAX_CHANGES, "nodes": MAX_YAML_NODES}
    lines = ["# Config reference", "", INTRODUCTION.format(**limits)]
    for section in keys:
        if cls := section_type(section.annotation):
            lines += ["", f"## `{section.name}`: `{cls.__name__}`", "", "| Key | Default | Meaning |", "|---|---|---|"]
            defaults = asdict(cls())
            for key in keys:
                parent, _, name = key.name.rpartition(".")
                if parent == section.name:
                    default = "see below" if isinstance(defaults[name], dict) else f"`{defaults[name]}`"
                    lines.append(f"| `{name}` | {default} | {meaning(key, same_curve)} |")
        elif cls := section_type(item_type(section.annotation)):
            lines += ["", f"## Each of `{section.name}`: `{cls.__name__}`", "", "| Key | Meaning |", "|---|---|"]
            lines += [f"| `{key.name}` | {meaning(key, set())} |" for key in walk(cls)]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render())
