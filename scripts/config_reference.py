"""Rewrites docs/reference/config.md from the config dataclasses."""

from dataclasses import asdict
from pathlib import Path

from megatron_pp import Experiment
from megatron_pp.config.schema import item_type, section_type, walk

PAGE = Path(__file__).parent.parent / "docs" / "reference" / "config.md"


def render() -> str:
    keys = list(walk(Experiment))
    lines = ["# Config reference", "", "Generated from the dataclasses by `scripts/config_reference.py`."]
    for section in keys:
        if cls := section_type(section.annotation):
            lines += ["", f"## `{section.name}`: `{cls.__name__}`", "", "| Key | Default | Meaning |", "|---|---|---|"]
            defaults = asdict(cls())
            for key in keys:
                parent, _, name = key.name.rpartition(".")
                if parent == section.name:
                    default = "see below" if isinstance(defaults[name], dict) else f"`{defaults[name]}`"
                    lines.append(f"| `{name}` | {default} | {key.doc} |")
        elif cls := section_type(item_type(section.annotation)):
            lines += ["", f"## Each of `{section.name}`: `{cls.__name__}`", "", "| Key | Meaning |", "|---|---|"]
            lines += [f"| `{key.name}` | {key.doc} |" for key in walk(cls)]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render())
