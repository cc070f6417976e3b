"""Finds and loads recipes and files of plug-ins.

A recipe is named by a Python file that defines `experiment()`, by a built-in recipe's name, or by a saved config.yaml.
"""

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
_sibling_modules: dict[str, Path] = {}
"""Maps each module that a recipe has imported from its own folder to that folder."""


def builtin_recipes() -> dict[str, Path]:
    """Returns the built-in recipes by name. They are inside the package in a wheel, and beside it in a checkout."""
    folder = _PACKAGE / "recipes" if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parent / "recipes"
    return {path.stem: path for path in sorted(folder.glob("[!_]*.py"))}


def find_recipe(name_or_path: str) -> Path:
    """Returns the file of a recipe. An existing file wins over a built-in recipe of the same name."""
    path = local_path(name_or_path, "the recipe")
    builtin = builtin_recipes()
    try:
        is_file, is_folder = path.is_file(), path.is_dir()
    except OSError as error:
        raise ConfigError(f"cannot reach the recipe {name_or_path}: {error.strerror}") from error
    if is_file and path.suffix in (".py", *_CONFIG_SUFFIXES):
        return path
    if name_or_path in builtin:
        return builtin[name_or_path]
    if is_file:
        fault = "is not a .py or .yaml file"
    elif is_folder:
        fault = "is a folder"
    else:
        fault = "does not exist"
    raise ConfigError(
        f"the recipe {name_or_path} {fault}",
        advice=f"name a Python file, a run's config.yaml, or a built-in recipe: {one_of(builtin)}",
    )


def load_recipe(name_or_path: str) -> "Experiment":
    """Returns the experiment of a recipe's file, built-in name or config.yaml. Its `__main__` block does not run."""
    with collector_paused():  # this imports torch, which `megatron-pp --help` must not wait for to list the recipes
        from megatron_pp.experiment.experiment import Experiment

    path = find_recipe(name_or_path)
    if path.suffix in _CONFIG_SUFFIXES:
        return Experiment.from_yaml(path)
    with _reporting_the_line(path), _importing_siblings(path):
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
    """Returns the Python file that a value of `--plugins` names."""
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
        with _reporting_the_line(path), _importing_siblings(path):
            _run_as_module(path)
        for (kind, tag), cls in _registered().items() - before.items():
            source = Path(globals_of(cls).get("__file__", path)).resolve()
            if (earlier := defined_in.setdefault((kind, tag), source)) != source:
                raise ConfigError(
                    f"{earlier} and {source} both define a {kind} with the tag {tag!r}", advice="change one"
                )


def _registered() -> dict[tuple[str, str], type[PlugIn]]:
    """Returns every registered plug-in class, by the name of its kind and its tag."""
    return {(kind.__name__, tag): cls for kind in PlugIn.__subclasses__() for tag, cls in kind.registered.items()}


def _run_as_module(path: Path) -> types.ModuleType:
    """Runs a Python file as a new module, and returns that.

    The module stays in `sys.modules` under a unique name, since torch.compile looks up a function's globals there.
    """
    if line := _line_of_unguarded_training(path):
        raise ConfigError(f"{path}, line {line}, trains on import", advice='put it under `if __name__ == "__main__":`')
    module = types.ModuleType(f"_megatron_pp_recipe_{next(_module_numbers)}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    exec(compile(path.read_bytes(), str(path), "exec", dont_inherit=True), vars(module))
    return module


@contextlib.contextmanager
def as_if_run(path: Path, arguments: Iterable[str]) -> Iterator[None]:
    """Sets `sys.argv` as `python recipe.py ARGUMENTS` would. The script's name is part of the default output_dir."""
    argv, sys.argv = sys.argv, [str(path), *arguments]
    try:
        yield
    finally:
        sys.argv = argv


def run_main_block(path: Path) -> bool:
    """Runs the recipe as a script, as its `__main__` block may add callbacks. Returns False if it has none."""
    if path.suffix in _CONFIG_SUFFIXES:
        return False
    with _reporting_the_line(path):
        statements = ast.parse(path.read_bytes(), str(path)).body
    has_block = any(isinstance(node, ast.If) and "__main__" in ast.unparse(node.test) for node in statements)
    if has_block:
        with _importing_siblings(path):
            runpy.run_path(str(path), run_name="__main__")
    return has_block


def _line_of_unguarded_training(path: Path) -> int | None:
    """Returns the number of the first line that would start training when the file is imported, if there is one."""
    for statement in ast.parse(path.read_bytes(), str(path)).body:
        call = statement.value if isinstance(statement, ast.Expr | ast.Assign) else None
        if isinstance(call, ast.Call) and ast.unparse(call.func).endswith(("lm_trainer.main", "lm_trainer.train")):
            return statement.lineno
    return None


@contextlib.contextmanager
def _importing_siblings(path: Path) -> Iterator[None]:
    """Lets a recipe import the modules in its own folder, as `python recipe.py` does."""
    folder = path.resolve().parent
    # The modules of earlier recipes stay imported for torch.compile, unless one would hide a module of this folder.
    for name, known_folder in list(_sibling_modules.items()):
        if known_folder != folder and (folder / f"{name}.py").exists():
            del _sibling_modules[name]
            sys.modules.pop(name, None)
    known = set(sys.modules)
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))
        for name in set(sys.modules) - known:
            if Path(getattr(sys.modules[name], "__file__", None) or "/").parent == folder:
                _sibling_modules[name] = folder


@contextlib.contextmanager
def _reporting_the_line(path: Path) -> Iterator[None]:
    """Turns an exception in the user's file into a ConfigError that names the line."""
    try:
        yield
    except MegatronPPError:
        raise
    except Exception as error:  # a recipe is the user's code, and may raise anything
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        where = f"{path}, line {lines[-1]}" if lines else path
        raise ConfigError(f"cannot load the recipe {where}: {type(error).__name__}: {error}") from error
