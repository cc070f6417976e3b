"""Reads the types and docstrings of a dataclass's fields, whether the class is ours or a user's."""

import ast
import dataclasses
import functools
import inspect
import itertools
import sys
import types
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from megatron_pp.config.schema.plugins import PlugIn
from megatron_pp.errors import ConfigError


def field_types(section: type) -> Mapping[str, Any]:
    """Returns the type of each field. A plug-in's tag belongs to its class, so it is left out."""
    return _field_types(section)


@functools.cache
def _field_types(section: type) -> dict[str, Any]:
    hints = {}
    for field in dataclasses.fields(section):
        if field.name == "tag" and issubclass(section, PlugIn):
            continue
        if not field.init:
            raise ConfigError(
                f"{section.__name__}.{field.name} has init=False, so a saved config could not set it",
                advice="drop the field, and set a plain attribute in __post_init__",
            )
        hints[field.name] = _field_type(section, field)
    return hints


def _field_type(section: type, field: dataclasses.Field[Any]) -> Any:
    """Evaluates an annotation that is still text, as under `from __future__ import annotations`."""
    owner = next(base for base in section.__mro__ if field.name in inspect.get_annotations(base))
    inner_classes = {name: value for name, value in vars(owner).items() if isinstance(value, type)}
    holder = types.SimpleNamespace(__annotations__={field.name: field.type})
    try:
        return typing.get_type_hints(holder, globals_of(owner), inner_classes, include_extras=True)[field.name]
    except Exception as error:  # an annotation is the user's code
        raise ConfigError(
            f"cannot read the type of {section.__name__}.{field.name} ({error})",
            advice="define or import that type at the top level of its file",
        ) from error


def globals_of(cls: type) -> dict[str, Any]:
    """Returns the globals of the file that defines `cls`.

    A dataclass's `__init__` still holds them after runpy has dropped the module of a recipe.
    """
    if isinstance(init := vars(cls).get("__init__"), types.FunctionType):
        return init.__globals__
    return getattr(sys.modules.get(cls.__module__), "__dict__", {})


def field_docs(section: type) -> dict[str, str]:
    """Returns the docstring that follows each field in the source, inherited fields included."""
    docs: dict[str, str] = {}
    for base in reversed(section.__mro__):
        docs |= _own_field_docs(base) if "__dataclass_fields__" in vars(base) else {}
    return docs


@functools.cache
def _own_field_docs(cls: type) -> dict[str, str]:
    try:
        tree = ast.parse(Path(globals_of(cls)["__file__"]).read_bytes())
    except (KeyError, OSError, SyntaxError, ValueError):  # a class typed into a prompt has no source
        return {}
    return {
        ast.unparse(field.target): " ".join(str(doc.value.value).split())
        for node in ast.walk(tree)
        if isinstance(node, ast.ClassDef) and node.name == cls.__name__
        for field, doc in itertools.pairwise(node.body)
        if isinstance(field, ast.AnnAssign) and isinstance(doc, ast.Expr) and isinstance(doc.value, ast.Constant)
    }
