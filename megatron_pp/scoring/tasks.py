"""Finds and loads lm-eval's tasks, and has it score them. It needs lm-eval, so it is imported only if there are any."""

import difflib
import logging
import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from lm_eval import __version__
from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED
from lm_eval.evaluator import evaluate
from lm_eval.tasks import TaskManager
from lm_eval.tasks._yaml_loader import load_yaml

from megatron_pp.config.user_code import explaining_user_errors
from megatron_pp.data.tokenizer import Tokenizer
from megatron_pp.errors import ConfigError, DataError
from megatron_pp.scoring.harness_model import HarnessModel
from megatron_pp.scoring.limits import Limits
from megatron_pp.scoring.options import TaskOptions
from megatron_pp.scoring.relay import Relay

logger = logging.getLogger(__name__)


class Tasks:
    """Loaded before the model is, so that a wrong name or file shows at once."""

    def __init__(self, options: TaskOptions) -> None:
        self._options = options
        manager = _manager(options.tasks, options.include_path)
        names = list(dict.fromkeys(name for typed in options.tasks for name in _matches(typed, manager)))
        # Some tasks shuffle their choices as they load. These are the seeds of lm-eval's own command.
        random.seed(DEFAULT_RANDOM_SEED)
        np.random.seed(DEFAULT_OTHER_SEED)
        self._loaded: dict[str, dict[str, Any]] = {"tasks": {}, "groups": {}}
        for name in names:
            file = entry.yaml_path if (entry := manager.task_index.get(name)) else None
            with explaining_user_errors(f"loading the task {name}{f' from {file}' if file else ''}", DataError):
                loaded = manager.load(name)
            for kind, found in self._loaded.items():
                found.update(loaded[kind])
        for name, task in self._loaded["tasks"].items():
            self._prepare(name, task)

    def _prepare(self, name: str, task: Any) -> None:
        if getattr(task, "UNSAFE_CODE", False) and not self._options.confirm_run_unsafe_code:
            raise ConfigError(
                f"the task {name} runs code that the model writes; allow it with --confirm-run-unsafe-code"
            )
        if getattr(task, "MULTIMODAL", False):
            raise ConfigError(f"the task {name} has images or sound, and the model reads only text; drop it")
        asked, own = self._options.num_fewshot, task.get_config("num_fewshot")
        if asked and own == 0:
            logger.warning("the task %s sets num_fewshot: 0, which lm-eval keeps in spite of --num-fewshot", name)
        task.set_config(key="num_fewshot", value=(own or 0) if asked is None or own == 0 else asked)
        task.set_fewshot_seed(seed=DEFAULT_OTHER_SEED)

    def score(self, relay: Relay, tokenizer: Tokenizer, limits: Limits) -> dict[str, Any]:
        """lm-eval's own results."""
        options = self._options
        with explaining_user_errors(f"lm-eval on {', '.join(options.tasks)}", DataError):
            results = evaluate(
                lm=HarnessModel(relay, tokenizer, limits),
                task_dict=self._loaded,
                limit=options.limit,
                log_samples=options.log_samples,
                apply_chat_template=options.apply_chat_template,
                fewshot_as_multiturn=options.apply_chat_template,
                confirm_run_unsafe_code=options.confirm_run_unsafe_code,
            )
        return {"lm_eval_version": __version__, "max_length": limits.max_length, **results}


def _manager(names: Sequence[str], folders: Sequence[Path]) -> TaskManager:
    """Listing lm-eval's thousands of tasks takes many seconds, so it is left out where the user's files will do."""
    files = [Path(name).expanduser() for name in names if _is_file_name(name)]
    for folder in folders:
        if not folder.is_dir():
            raise ConfigError(f"--include-path {folder} is not a folder; name one that holds tasks as .yaml files")
        files += sorted(folder.rglob("*.yaml"))
    members = [member for file in files for member in _members(_read_task_file(file))]
    own = TaskManager(include_path=list(folders), include_defaults=False)
    if all(name in own.task_index or _is_file_name(name) for name in (*names, *members)):
        return own
    return TaskManager(include_path=list(folders))


def _is_file_name(name: str) -> bool:
    return name.endswith(".yaml")


def _read_task_file(file: Path) -> dict[str, Any]:
    """lm-eval would pass over a broken file in silence, and perhaps run a task of its own with the same name."""
    try:
        return load_yaml(file, resolve_func=False)
    except Exception as error:  # it reads YAML, and then the files that this one includes
        raise DataError(f"cannot read the task file {file} ({' '.join(str(error).split())}); fix or move it") from error


def _members(config: dict[str, Any]) -> Iterator[str]:
    """The names that a group lists, at any depth."""
    for member in config["task"] if isinstance(config.get("task"), list) else ():
        if isinstance(member, dict) and isinstance(member.get("task"), list):
            yield from _members(member)
        else:
            yield str(member.get("task") or member.get("group") if isinstance(member, dict) else member)


def _matches(typed: str, manager: TaskManager) -> list[str]:
    if found := [typed] if _is_file_name(typed) else manager.match_tasks([typed]):
        return found
    close = difflib.get_close_matches(typed, manager.all_tasks, n=3)
    raise ConfigError(
        f"--tasks names {typed}, which lm-eval does not know; "
        + f"did you mean {' or '.join(close)}? " * bool(close)
        + "`lm-eval ls tasks` lists its tasks, and --include-path adds a folder of yours"
    )
