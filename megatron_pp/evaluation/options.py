"""Holds the command-line options of `megatron-pp eval`."""

from pathlib import Path
from typing import Literal, NamedTuple

Subject = Literal["own", "data", "tasks"]
"""A subject is what is scored: whatever the run itself evaluates, `--data`, or `--tasks`."""


class TaskOptions(NamedTuple):
    """These are the options for lm-eval's tasks, named as the flags that set them."""

    tasks: list[str]
    include_path: list[Path]
    num_fewshot: int | None
    limit: float | None
    max_length: int | None
    max_new_tokens: int | None
    apply_chat_template: bool
    enable_thinking: bool
    confirm_run_unsafe_code: bool
    log_samples: bool


class Options(NamedTuple):
    """These options say what an evaluation scores."""

    data: dict[str, list[str]]
    """The paths of `--data`, by the name of their set."""
    max_sequences: int | None
    tasks: TaskOptions | None

    @property
    def subjects(self) -> list[Subject]:
        asked: dict[Subject, object] = {"data": self.data, "tasks": self.tasks}
        return [subject for subject, value in asked.items() if value] or ["own"]
