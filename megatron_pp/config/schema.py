"""Reads the config dataclasses as a schema: their keys, types, bounds and documentation."""

import ast
import dataclasses
import difflib
import inspect
import itertools
import math
import os
import sys
import types
import typing
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, cast

import msgspec
from msgspec import Meta

from megatron_pp.config.dtypes import DTypeName, dtype_name
from megatron_pp.config.plugins import PlugIn, plug_in_of
from megatron_pp.errors import ConfigError

Section = TypeVar("Section")


_LARGEST_INTEGER, LARGEST_FLOAT = 2**63 - 1, sys.float_info.max  # bounds that keep infinity out

Count = Annotated[int, Meta(ge=1, le=_LARGEST_INTEGER, description="at least 1")]
Natural = Annotated[int, Meta(ge=0, le=_LARGEST_INTEGER, description="0 or more")]
Positive = Annotated[float, Meta(gt=0, le=LARGEST_FLOAT, description="above 0")]
NonNegative = Annotated[float, Meta(ge=0, le=LARGEST_FLOAT, description="0 or more")]
Fraction = Annotated[float, Meta(ge=0, lt=1, description="at least 0 and below 1")]

_WANTED = {bool: "true or false", int: "an integer", float: "a number", str: "a non-empty string"}


class Key(NamedTuple):
    name: str
    annotation: Any
    doc: str


def one_of(values: Iterable[object]) -> str:
    """`1, 2 or 4`."""
    *most, last = map(str, values)
    return f"{', '.join(most)} or {last}" if most else last


def divisors(number: int) -> list[int]:
    small = [d for d in range(1, math.isqrt(number) + 1) if number % d == 0]
    return sorted({*small, *(number // d for d in small)})


def field_types(section: type) -> dict[str, Any]:
    hints = typing.get_type_hints(section, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(section)}


def split_optional(annotation: Any) -> tuple[Any, bool]:
    """The annotation without `| None`, and whether it had it."""
    if typing.get_origin(annotation) in (typing.Union, types.UnionType):
        (inner,) = (arg for arg in typing.get_args(annotation) if arg is not types.NoneType)
        return inner, True
    return annotation, False


def section_type(annotation: Any) -> type | None:
    inner, _ = split_optional(annotation)
    return inner if isinstance(inner, type) and dataclasses.is_dataclass(inner) else None


def walk(section: type, prefix: str = "") -> Iterator[Key]:
    """Every dotted key under `section`, with the docstring that follows its field."""
    docs = _field_docs(section)
    for name, annotation in field_types(section).items():
        yield Key(prefix + name, annotation, docs.get(name, ""))
        if inner := section_type(annotation):
            yield from walk(inner, f"{prefix}{name}.")


def _field_docs(section: type) -> dict[str, str]:
    try:
        definition = ast.parse(inspect.getsource(section)).body[0]
    except (OSError, TypeError, SyntaxError):  # a user's subclass typed into a prompt has no source
        return {}
    assert isinstance(definition, ast.ClassDef)
    return {
        ast.unparse(field.target): " ".join(ast.literal_eval(doc.value).split())
        for field, doc in itertools.pairwise(definition.body)
        if isinstance(field, ast.AnnAssign) and isinstance(doc, ast.Expr)
    }


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested sections as dotted keys."""
    flat = {}
    for name, value in values.items():
        flat.update(flatten(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value})
    return flat


def unknown_key(key: str, root: type, prefix: str = "") -> ConfigError:
    known = [entry.name for entry in walk(root, prefix)]
    wanted = key.lower().replace("-", "_")

    def likeness(name: str) -> float:
        # The last word weighs most, so that a right name in the wrong section finds its home.
        leaves = difflib.SequenceMatcher(None, wanted.rpartition(".")[2], name.rpartition(".")[2])
        return 3 * leaves.ratio() + difflib.SequenceMatcher(None, wanted, name).ratio()

    return ConfigError(f"unknown key {key}; did you mean {max(known, key=likeness)}? --help lists every key")


def checked(section: type[Section], values: Section | Mapping[str, Any], key: str = "") -> Section:
    """A fresh `section` from an instance or a mapping, with every value of its declared type."""
    prefix = f"{key}." if key else ""
    if isinstance(values, section):
        section, values = type(values), vars(values)
    elif issubclass(section, PlugIn) and isinstance(values, Mapping):
        section = cast(type[Section], plug_in_of(section, dict(values), key))
        values = {name: value for name, value in values.items() if name != "tag"}
    if not isinstance(values, Mapping):
        example = f"{prefix}{next(iter(field_types(section)))}"
        raise ConfigError(
            f"{key or 'the config'} must be a {section.__name__}, not {values!r}; set its keys, as in {example}=..."
        )
    hints = field_types(section)
    for name in values:
        if name not in hints:
            raise unknown_key(f"{prefix}{name}", section, prefix)
    return section(**{name: convert(value, hints[name], prefix + name) for name, value in values.items()})


def convert(value: Any, annotation: Any, key: str) -> Any:
    """`value` as the annotated type, or an error that names `key`."""
    annotation, optional = split_optional(annotation)
    if value is None and optional:
        return None
    if section := section_type(annotation):
        return checked(section, value, key)
    origin, args = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Literal:
        spelled = dtype_name(value) if annotation == DTypeName else str(value).lower()
        for choice in args:
            if str(choice) == spelled:
                return choice
        raise ConfigError(f"{key}={value} is not supported; use {one_of(args)}")
    if origin is list:
        if isinstance(value, str) or not isinstance(value, Sequence):
            raise ConfigError(f"{key} must be a list, not {value!r}; write it in brackets, as in [a,b]")
        return [convert(item, args[0], f"{key}[{index}]") for index, item in enumerate(value)]
    kind = args[0] if origin is Annotated else annotation
    complaint = f"{key} must be {_WANTED[kind]}, not {value!r}"
    try:
        value = msgspec.convert(msgspec.to_builtins(value, enc_hook=_as_builtin), kind, strict=False)
        if value == "":
            raise ConfigError(complaint)
        if origin is Annotated:
            complaint = f"{key}={value} is out of range; it must be {args[1].description}"
        msgspec.json.encode(value)  # as config.yaml will be
        return msgspec.convert(value, annotation)
    except UnicodeEncodeError:
        raise ConfigError(f"{key}={value!a} is not UTF-8; rename the file or folder, or link to it") from None
    except (msgspec.ValidationError, TypeError):
        raise ConfigError(complaint) from None


def _as_builtin(value: Any) -> Any:
    """A path, or a number of another library."""
    if isinstance(value, os.PathLike | str):
        return str(os.fspath(value))
    return int(value) if hasattr(value, "__index__") else float(value)
