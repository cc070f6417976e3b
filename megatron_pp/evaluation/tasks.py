"""Finds and loads lm-eval's tasks, and has it score them. It needs lm-eval, so it is imported only if there are any."""

import difflib
import logging
import random
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from lm_eval import __version__
from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED
from lm_eval.evaluator import evaluate
from lm_eval.tasks import TaskManager
from lm_eval.tasks._yaml_loader import load_yaml

from megatron_pp.config.schema.user_code import explaining_user_errors
from megatron_pp.data.tokenize.tokenizer import Tokenizer
from megatron_pp.errors import ConfigError, DataError
from megatron_pp.evaluation.harness_model import HarnessModel
from megatron_pp.evaluation.limits import Limits
from megatron_pp.evaluation.options import TaskOptions
from megatron_pp.evaluation.relay import Relay

logger = logging.getLogger(__name__)


class Tasks:
    """These are the tasks to score. They are loaded before the model, so that a wrong name or file shows at once."""

    def __init__(self, options: TaskOptions, tokenizer: Tokenizer, limits: Limits) -> None:
        self._options = options
        self._max_length = limits.max_length
        self._model = HarnessModel(tokenizer, limits, options)
        manager = _manager(options.tasks, options.include_path)
        names = list(dict.fromkeys(name for typed in options.tasks for name in _matches(typed, manager)))
        # Some tasks shuffle their choices as they load. These are the seeds of lm-eval's own command.
        random.seed(DEFAULT_RANDOM_SEED)
        np.random.seed(DEFAULT_OTHER_SEED)
        self._loaded: dict[str, dict[str, Any]] = {"tasks": {}, "groups": {}}
        first_seen: dict[str, tuple[str, Any]] = {}
        for name in names:
            file = entry.yaml_path if (entry := manager.task_index.get(name)) else None
            with explaining_user_errors(f"loading the task {name}{f' from {file}' if file else ''}", DataError):
                loaded = manager.load(name)
            _require_one_meaning(name, loaded, first_seen)
            for kind, found in self._loaded.items():
                found.update(loaded[kind])
        self._require_flags_have_an_effect()
        for name, task in self._loaded["tasks"].items():
            self._prepare(name, task)

    def _require_flags_have_an_effect(self) -> None:
        options = self._options
        tasks = self._loaded["tasks"].values()
        named = ", ".join(options.tasks)
        if options.num_fewshot and all(task.get_config("num_fewshot") == 0 for task in tasks):
            raise ConfigError(
                f"--num-fewshot has no effect on {named}, since lm-eval keeps a task's own num_fewshot: 0",
                advice="drop the flag, or drop that line in a copy of the task",
            )
        if options.max_new_tokens and not any(task.OUTPUT_TYPE == "generate_until" for task in tasks):
            raise ConfigError(
                f"--max-new-tokens has no effect on {named}, where the model writes no text", advice="drop it"
            )

    def _prepare(self, name: str, task: Any) -> None:
        if getattr(task, "UNSAFE_CODE", False) and not self._options.confirm_run_unsafe_code:
            raise ConfigError(
                f"the task {name} runs code that the model writes", advice="allow it with --confirm-run-unsafe-code"
            )
        if getattr(task, "MULTIMODAL", False):
            raise ConfigError(f"the task {name} has images or sound, and the model reads only text", advice="drop it")
        if self._options.enable_thinking and (task.OUTPUT_TYPE != "generate_until" or task.get_config("gen_prefix")):
            raise ConfigError(
                f"the task {name} gives the answer or its start, which leaves the model no place to think",
                advice="score it without --enable-thinking",
            )
        asked = self._options.num_fewshot
        own = task.get_config("num_fewshot")
        if asked and own == 0:
            logger.warning("the task %s sets num_fewshot: 0, which lm-eval keeps in spite of --num-fewshot", name)
        task.set_config(key="num_fewshot", value=(own or 0) if asked is None or own == 0 else asked)
        task.set_fewshot_seed(seed=DEFAULT_OTHER_SEED)

    def score(self, relay: Relay) -> dict[str, Any]:
        """Runs the tasks, and returns lm-eval's own results."""
        options = self._options
        self._model.relay = relay
        with explaining_user_errors(f"lm-eval on {', '.join(options.tasks)}", DataError):
            results = evaluate(
                lm=self._model,
                task_dict=self._loaded,
                limit=options.limit,
                log_samples=options.log_samples,
                apply_chat_template=options.apply_chat_template,
                fewshot_as_multiturn=options.apply_chat_template,
                confirm_run_unsafe_code=options.confirm_run_unsafe_code,
            )
        return {
            "lm_eval_version": __version__,
            "max_length": self._max_length,
            "enable_thinking": options.enable_thinking,
            **results,
        }


def _require_one_meaning(typed: str, loaded: Mapping[str, Any], first_seen: dict[str, tuple[str, Any]]) -> None:
    """Raises ConfigError if two different tasks or groups have one name, since both would report the last one's score.

    `first_seen` has the place and the definition of each name so far, and gains those in `loaded`.
    """
    for name, place, definition in _definitions(typed, loaded):
        first_place, first_definition = first_seen.setdefault(name, (place, definition))
        if definition != first_definition:
            raise ConfigError(
                f"{name} has other settings in {place} than in {first_place}, and lm-eval keeps one score for a name",
                advice="score them in separate commands, or give one of the two another name",
            )


def _definitions(typed: str, loaded: Mapping[str, Any]) -> Iterator[tuple[str, str, Any]]:
    """Yields each name in what `typed` loaded, where it stands, and all that decides its score."""

    def of_task(task: Any) -> dict[str, Any]:
        return {key: value for key, value in task.dump_config().items() if key != "task_alias"}

    if not loaded["groups"]:
        yield from ((name, f"--tasks {typed}", of_task(task)) for name, task in loaded["tasks"].items())
    for outer in loaded["groups"].values():
        for group in (outer, *outer.get_all_groups()):
            yield group.name, f"--tasks {typed}", (set(group.child_names), group.aggregate_metric_list)
            for task in group.get_all_tasks(recursive=False):
                yield task.task_name, f"the group {group.name}", of_task(task)


def _manager(names: Sequence[str], folders: Sequence[Path]) -> TaskManager:
    """Returns lm-eval's task manager. It skips the slow listing of lm-eval's own tasks if the user's files will do."""
    files = [Path(name).expanduser() for name in names if _is_file_name(name)]
    for folder in folders:
        if not folder.is_dir():
            raise ConfigError(
                f"--include-path {folder} is not a folder", advice="name one that holds tasks as .yaml files"
            )
        files += sorted(folder.rglob("*.yaml"))
    members = [member for file in files for member in _members(_read_task_file(file))]
    own = TaskManager(include_path=list(folders), include_defaults=False)
    if all(name in own.task_index or _is_file_name(name) for name in (*names, *members)):
        return own
    return TaskManager(include_path=list(folders))


def _is_file_name(name: str) -> bool:
    return name.endswith(".yaml")


def _read_task_file(file: Path) -> dict[str, Any]:
    """Returns a task file's content, or raises DataError if it is broken.

    lm-eval would skip a broken file in silence, and perhaps run a task of its own with the same name.
    """
    try:
        return load_yaml(file, resolve_func=False)
    except Exception as error:  # it reads YAML, and then the files that this one includes
        raise DataError(
            f"cannot read the task file {file} ({' '.join(str(error).split())})", advice="fix or move it"
        ) from error


def _members(config: dict[str, Any]) -> Iterator[str]:
    """Yields the names that a group lists, at any depth."""
    for member in config["task"] if isinstance(config.get("task"), list) else ():
        if isinstance(member, dict) and isinstance(member.get("task"), list):
            yield from _members(member)
        else:
            yield str(member.get("task") or member.get("group") if isinstance(member, dict) else member)


def _matches(typed: str, manager: TaskManager) -> list[str]:
    if found := [typed] if _is_file_name(typed) else manager.match_tasks([typed]):
        return found
    close = difflib.get_close_matches(typed, manager.all_tasks, n=3)
    guess = f"did you mean {' or '.join(close)}? " if close else ""
    raise ConfigError(
        f"--tasks names {typed}, which lm-eval does not know",
        advice=f"{guess}`lm-eval ls tasks` lists its tasks, and --include-path adds a folder of yours",
    )
