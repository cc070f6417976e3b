"""Finds and loads files of plug-ins, and recipes: a Python file, a built-in one's name, or a saved config.yaml."""

import argparse
import ast
import contextlib
import itertools
import runpy
import sys
import traceback
import types
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from megatron_pp.config.schema.fields import globals_of
from megatron_pp.config.schema.keys import one_of
from megatron_pp.config.schema.plugins import PlugIn
from megatron_pp.errors import ConfigError, MegatronPPError
from megatron_pp.utils.garbage_collection import collector_paused
from megatron_pp.utils.urls import local_path, require_no_url

if TYPE_CHECKING:
    from megatron_pp.experiment.experiment import Experiment

_PACKAGE = Path(__file__).parent.parent
_CONFIG_SUFFIXES = (".yaml", ".yml")

_module_numbers = itertools.count()
_neighbours: dict[str, Path] = {}
"""The modules that recipes have imported from their own folders, with those folders."""


def builtin_recipes() -> dict[str, Path]:
    """A wheel holds the checkout's recipes/ inside the package."""
    folder = _PACKAGE / "recipes" if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parent / "recipes"
    return {path.stem: path for path in sorted(folder.glob("[!_]*.py"))}


def find_recipe(name_or_path: str) -> Path:
    """A file of that name wins over a built-in recipe."""
    path, builtin = local_path(name_or_path, "the recipe"), builtin_recipes()
    try:
        is_file, is_folder = path.is_file(), path.is_dir()
    except OSError as error:
        raise ConfigError(f"cannot reach the recipe {name_or_path}: {error.strerror}") from error
    if is_file and path.suffix in (".py", *_CONFIG_SUFFIXES):
        return path
    if name_or_path in builtin:
        return builtin[name_or_path]
    fault = "is not a .py or .yaml file" if is_file else "is a folder" if is_folder else "does not exist"
    raise ConfigError(
        f"the recipe {name_or_path} {fault}",
        advice=f"name a Python file, a run's config.yaml, or a built-in recipe: {one_of(builtin)}",
    )


def load_recipe(name_or_path: str) -> "Experiment":
    """What the recipe's `experiment()` returns. Its `__main__` block does not run."""
    with collector_paused():  # this imports torch, which `megatron-pp --help` must not wait for to list the recipes
        from megatron_pp.experiment.experiment import Experiment

    path = find_recipe(name_or_path)
    if path.suffix in _CONFIG_SUFFIXES:
        return Experiment.from_yaml(path)
    with _naming_the_line(path), _beside(path):
        function = getattr(_run_as_module(path), "experiment", None)
        if not callable(function):
            raise ConfigError(f"{path} has no experiment()", advice="define that function, returning an Experiment")
        experiment = function()
    if not isinstance(experiment, Experiment):
        raise ConfigError(f"experiment() in {path} returned {type(experiment).__name__}", advice="return an Experiment")
    return experiment


def add_plugins_argument(parser: argparse.ArgumentParser) -> None:
    text = "a Python file or a built-in recipe that defines plug-ins or model families; repeatable"
    parser.add_argument("--plugins", action="append", default=[], metavar="FILE", help=text)


def find_plug_ins(name_or_path: str) -> Path:
    require_no_url(name_or_path, "--plugins")
    try:
        if (path := find_recipe(name_or_path)).suffix == ".py":
            return path
    except ConfigError:
        pass
    raise ConfigError(
        f"--plugins {name_or_path} is not a Python file that can be read", advice="name the one with the classes"
    )


def load_plug_ins(names_or_paths: Iterable[str]) -> None:
    """Runs each file without its `__main__` block, so that the classes in it register themselves."""
    defined_in: dict[tuple[str, str], Path] = {}
    for path in map(find_plug_ins, names_or_paths):
        before = _registered()
        with _naming_the_line(path), _beside(path):
            _run_as_module(path)
        for (kind, tag), cls in _registered().items() - before.items():
            source = Path(globals_of(cls).get("__file__", path)).resolve()
            if (earlier := defined_in.setdefault((kind, tag), source)) != source:
                raise ConfigError(
                    f"{earlier} and {source} both define a {kind} with the tag {tag!r}", advice="change one"
                )


def _registered() -> dict[tuple[str, str], type[PlugIn]]:
    return {(kind.__name__, tag): cls for kind in PlugIn.__subclasses__() for tag, cls in kind.registered.items()}


def _run_as_module(path: Path) -> types.ModuleType:
    """The module stays importable under a name of its own, since torch.compile finds a function's globals so."""
    if line := _unguarded_training(path):
        raise ConfigError(f"{path}, line {line}, trains on import", advice='put it under `if __name__ == "__main__":`')
    module = types.ModuleType(f"_megatron_pp_recipe_{next(_module_numbers)}")
    module.__file__, sys.modules[module.__name__] = str(path), module
    exec(compile(path.read_bytes(), str(path), "exec", dont_inherit=True), vars(module))
    return module


@contextlib.contextmanager
def as_if_run(path: Path, arguments: Iterable[str]) -> Iterator[None]:
    """With the command line of `python recipe.py`, whose name is part of the default output_dir."""
    argv, sys.argv = sys.argv, [str(path), *arguments]
    try:
        yield
    finally:
        sys.argv = argv


def run_main_block(path: Path) -> bool:
    """As `python recipe.py`, since that block may add callbacks. False if the recipe has none."""
    if path.suffix in _CONFIG_SUFFIXES:
        return False
    with _naming_the_line(path):
        statements = ast.parse(path.read_bytes(), str(path)).body
    has_block = any(isinstance(node, ast.If) and "__main__" in ast.unparse(node.test) for node in statements)
    if has_block:
        with _beside(path):
            runpy.run_path(str(path), run_name="__main__")
    return has_block


def _unguarded_training(path: Path) -> int | None:
    for statement in ast.parse(path.read_bytes(), str(path)).body:
        call = statement.value if isinstance(statement, ast.Expr | ast.Assign) else None
        if isinstance(call, ast.Call) and ast.unparse(call.func).endswith(("lm_trainer.main", "lm_trainer.train")):
            return statement.lineno
    return None


@contextlib.contextmanager
def _beside(path: Path) -> Iterator[None]:
    """Lets a recipe import its neighbours, as `python recipe.py` does."""
    folder = path.resolve().parent
    for name, home in list(_neighbours.items()):  # they stay imported for torch.compile, unless they would hide ours
        if home != folder and (folder / f"{name}.py").exists():
            del _neighbours[name]
            sys.modules.pop(name, None)
    known = set(sys.modules)
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))
        for name in set(sys.modules) - known:
            if Path(getattr(sys.modules[name], "__file__", None) or "/").parent == folder:
                _neighbours[name] = folder


@contextlib.contextmanager
def _naming_the_line(path: Path) -> Iterator[None]:
    try:
        yield
    except MegatronPPError:
        raise
    except Exception as error:  # a recipe is the user's code, and may raise anything
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        where = f"{path}, line {lines[-1]}" if lines else path
        raise ConfigError(f"cannot load the recipe {where}: {type(error).__name__}: {error}") from error
