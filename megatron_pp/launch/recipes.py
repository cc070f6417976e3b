"""Finds and loads a recipe: a Python file, the name of a built-in one, or a saved config.yaml."""

import ast
import contextlib
import runpy
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path

from megatron_pp.config.schema import one_of
from megatron_pp.errors import ConfigError, MegatronPPError
from megatron_pp.experiment.experiment import Experiment

_PACKAGE = Path(__file__).parent.parent
_CONFIG_SUFFIXES = (".yaml", ".yml")


def builtin_recipes() -> dict[str, Path]:
    """A wheel holds the checkout's recipes/ inside the package."""
    folder = _PACKAGE / "recipes" if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parent / "recipes"
    return {path.stem: path for path in sorted(folder.glob("[!_]*.py"))}


def find_recipe(name_or_path: str) -> Path:
    """A file of that name wins over a built-in recipe."""
    path, builtin = Path(name_or_path).expanduser(), builtin_recipes()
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
        f"the recipe {name_or_path} {fault}; name a Python file, a run's config.yaml, "
        f"or a built-in recipe: {one_of(builtin)}"
    )


def load_recipe(name_or_path: str) -> Experiment:
    """What the recipe's `experiment()` returns. Its `__main__` block does not run."""
    path = find_recipe(name_or_path)
    if path.suffix in _CONFIG_SUFFIXES:
        return Experiment.from_yaml(path)
    with _naming_the_line(path), _beside(path):
        if line := _unguarded_training(path):
            raise ConfigError(f'{path}, line {line}, trains on import; put it under `if __name__ == "__main__":`')
        function = runpy.run_path(str(path)).get("experiment")
        if not callable(function):
            raise ConfigError(f"{path} has no experiment(); define that function, returning an Experiment")
        experiment = function()
    if not isinstance(experiment, Experiment):
        raise ConfigError(f"experiment() in {path} returned {type(experiment).__name__}; return an Experiment")
    return experiment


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
    folder, known = path.resolve().parent, set(sys.modules)
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))
        for name in set(sys.modules) - known:  # another folder's recipes may have neighbours of the same names
            if Path(getattr(sys.modules[name], "__file__", None) or "/").parent == folder:
                del sys.modules[name]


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
