"""Lists the keys of the config dataclasses, and validates values against their declared types and bounds.

A section is a config dataclass, and a key is the dotted path to a field, such as `optim_cfg.lr`. `walk` lists the keys
under a section. `checked` builds a validated section from an instance or a mapping, and `convert` does the same for one
value. Only types that config.yaml can store are accepted, and every error names its key.
"""

import dataclasses
import functools
import math
import operator
import os
import sys
import types
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, cast

import msgspec
from msgspec import Meta

from megatron_pp.config.schema import origins
from megatron_pp.config.schema.dtypes import DTypeName, dtype_name
from megatron_pp.config.schema.fields import field_docs, field_types
from megatron_pp.config.schema.origins import with_origins_of
from megatron_pp.config.schema.other_tools import ADVICE_FOR_OTHER_CHOICES, find_foreign_key
from megatron_pp.config.schema.plugins import MissingPlugIn, PlugIn, kind_of, plug_in_of, require_well_formed
from megatron_pp.config.schema.suggestions import did_you_mean
from megatron_pp.errors import ConfigError, MegatronPPError
from megatron_pp.utils.urls import argument_without_credentials, refused_value

Section = TypeVar("Section")


# These bounds keep infinity out.
_LARGEST_INTEGER = 2**63 - 1
LARGEST_FLOAT = sys.float_info.max

Count = Annotated[int, Meta(ge=1, le=_LARGEST_INTEGER, description="at least 1")]
Natural = Annotated[int, Meta(ge=0, le=_LARGEST_INTEGER, description="0 or more")]
Positive = Annotated[float, Meta(gt=0, le=LARGEST_FLOAT, description="above 0")]
NonNegative = Annotated[float, Meta(ge=0, le=LARGEST_FLOAT, description="0 or more")]
Fraction = Annotated[float, Meta(ge=0, lt=1, description="at least 0 and below 1")]
Share = Annotated[float, Meta(gt=0, le=1, description="above 0 and at most 1")]

_WANTED = {bool: "true or false", int: "an integer", float: "a number", str: "a non-empty string"}
_STORABLE = "bool, int, float, str, a Literal, or a list, tuple, dict by str or dataclass of those"


class Spelling(NamedTuple):
    """As the last part of an `Annotated` type, this accepts other spellings, which `read(value, key)` converts."""

    read: Callable[[Any, str], Any]


class Key(NamedTuple):
    """A key is a field of a config, under its dotted name."""

    name: str
    annotation: Any
    doc: str
    value: Any = dataclasses.MISSING
    """The value, which is MISSING under a section that is unset, or when a class is walked."""


def one_of(values: Iterable[object], last_word: str = "or") -> str:
    """Returns a list for a message, as in `1, 2 or 4`."""
    *most, last = map(str, values)
    return f"{', '.join(most)} {last_word} {last}" if most else last


def divisors(number: int) -> list[int]:
    small = [d for d in range(1, math.isqrt(number) + 1) if number % d == 0]
    return sorted({*small, *(number // d for d in small)})


def split_optional(annotation: Any) -> tuple[Any, bool]:
    """Returns the annotation without `| None`, and whether it had it."""
    if typing.get_origin(annotation) in (typing.Union, types.UnionType):
        args = typing.get_args(annotation)
        return functools.reduce(operator.or_, (arg for arg in args if arg is not types.NoneType)), type(None) in args
    return annotation, False


def _dataclass_type(annotation: Any) -> type | None:
    inner, _ = split_optional(annotation)
    return inner if isinstance(inner, type) and dataclasses.is_dataclass(inner) else None


def section_type(annotation: Any) -> type | None:
    """Returns the dataclass that an annotation names, or None. It is None for a plug-in, whose tag decides its keys."""
    inner = _dataclass_type(annotation)
    return None if inner and issubclass(inner, PlugIn) else inner


def plug_in_type(annotation: Any) -> type[PlugIn] | None:
    inner = _dataclass_type(annotation)
    return inner if inner and issubclass(inner, PlugIn) else None


def is_section(value: Any) -> bool:
    """Returns whether `value` is an instance of a dataclass, a plug-in included."""
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def item_type(annotation: Any, index: int = 0) -> Any:
    """Returns the type of an item of a list or a tuple, or Any if the annotation does not say."""
    args = [arg for arg in typing.get_args(split_optional(annotation)[0]) if arg is not ...]
    return args[min(index, len(args) - 1)] if args else Any


def walk(section: Any, prefix: str = "", above: tuple[type, ...] = ()) -> Iterator[Key]:
    """Yields every dotted key under a dataclass. An instance also has the keys of the plug-ins that it holds.

    `above` holds the enclosing classes, so that the walk ends for a class with an optional field of its own type.
    """
    cls = section if isinstance(section, type) else type(section)
    docs = field_docs(cls)
    values = {} if section is cls else values_of(section)
    for name, annotation in field_types(cls).items():
        key = prefix + name
        value = values.get(name, dataclasses.MISSING)
        yield Key(key, annotation, docs.get(name, ""), value)
        if is_section(value):
            yield from walk(value, f"{key}.", (*above, cls))
        elif (inner := section_type(annotation)) and inner not in above:
            yield from walk(inner, f"{key}.", (*above, cls))
        for index, item in enumerate(value if isinstance(value, list) else ()):
            if is_section(item):
                yield Key(f"{key}.{index}", item_type(annotation), "", item)
                yield from walk(item, f"{key}.{index}.", (*above, cls))


def values_of(section: Any) -> dict[str, Any]:
    return {name: getattr(section, name) for name in field_types(type(section)) if hasattr(section, name)}


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Returns nested mappings as one mapping with dotted keys."""
    flat = {}
    for name, value in values.items():
        flat.update(flatten(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value})
    return flat


def unknown_key(key: str, root: Any, prefix: str = "", value: Any = None) -> ConfigError:
    """Returns an error that names our equivalent if another tool has the key, and else any key that is like it.

    `root` is a dataclass or an instance, and stands at `prefix`. `value` may be a whole section of another tool.
    """
    if issubclass(root if isinstance(root, type) else type(root), origins.Section):  # a plug-in's keys are its own
        inner = (find_foreign_key(f"{key}.{name}") for name in (value if isinstance(value, Mapping) else ()))
        foreign = next((found for found in inner if found and found.has_section), None) or find_foreign_key(key)
        if foreign:
            return foreign.as_unknown_key()
    key = argument_without_credentials(key)
    known = [entry.name for entry in walk(root, prefix)]
    if not known:
        return ConfigError(f"unknown key {key}", advice=f"{prefix.removesuffix('.')} has no fields, so remove it")
    guess = did_you_mean(key, known) or "no key is like it, and"
    return ConfigError(f"unknown key {key}", advice=f"{guess} `megatron-pp train RECIPE --help` lists every key")


def checked(section: type[Section], values: Section | Mapping[str, Any], key: str = "") -> Section:
    """Returns a new, validated `section` from an instance or a mapping, with every value of its declared type.

    An instance keeps the origins of its values, and all values in a mapping count as the user's. A plug-in may also be
    given by its tag. One that no loaded file defines becomes a `MissingPlugIn`.
    """
    prefix = f"{key}." if key else ""
    source = values
    attributes = []
    if issubclass(section, PlugIn):
        section, values = cast(tuple[type[Section], Any], _choose_plug_in(section, values, key))
    if isinstance(values, section):
        section = type(values)
        attributes = list(getattr(values, "__dict__", ()))
        values = values_of(values)
    hints = field_types(section)
    if not isinstance(values, Mapping):
        raise ConfigError(
            f"{key or 'the config'} must be a {section.__name__}, not {refused_value(values)!r}",
            advice=f"set its keys, as in {prefix}{next(iter(hints), 'KEY')}=...",
        )
    for name in values:
        if name not in hints:
            raise unknown_key(f"{prefix}{name}", section, prefix, values[name])
    converted = {name: convert_field(section, name, value, prefix + name) for name, value in values.items()}
    result = _construct(section, converted, key)
    for name in attributes:  # what the class does not set itself is a mistyped assignment
        if not (name.startswith("_") or name in vars(result) or (_is_users(section) and hasattr(section, name))):
            raise unknown_key(f"{prefix}{name}", section, prefix)
    if isinstance(source, origins.Section) and isinstance(result, origins.Section):
        result.check_as_given()
    return with_origins_of(source, result) if is_section(source) else result


def _choose_plug_in(kind: type[PlugIn], value: Any, key: str) -> tuple[type[PlugIn], Any]:
    """Returns the class of the plug-in that `value` selects, and an instance of it or a mapping of its fields."""
    if isinstance(value, MissingPlugIn):  # its file may have been loaded since
        value = {"tag": value.tag, **values_of(value)}
    elif isinstance(value, str):
        value = {"tag": value}
    if isinstance(value, Mapping):
        cls = plug_in_of(kind, value, key)
        value = {name: item for name, item in value.items() if name != "tag"}
    elif isinstance(value, type) and issubclass(value, kind):
        raise ConfigError(
            f"{key} is the class {value.__name__}", advice=f"make an instance of it, as in {value.__name__}()"
        )
    else:
        cls = type(value)
    if not issubclass(cls, kind | MissingPlugIn):
        found = f"the {kind_of(cls).__name__} {cls.__name__}" if issubclass(cls, PlugIn) else repr(refused_value(value))
        raise ConfigError(f"{key} must be a {kind.__name__}, not {found}", advice=f"use a subclass of {kind.__name__}")
    require_well_formed(cls, key)
    return cls, value


def _construct(section: type[Section], values: dict[str, Any], key: str) -> Section:
    for field in dataclasses.fields(cast(Any, section)):
        if field.name not in values and field.default is field.default_factory is dataclasses.MISSING:
            name = f"{key}.{field.name}".removeprefix(".")
            raise ConfigError(
                f"{name} is not set, and {section.__name__} has no default for it", advice=f"add {name}=..."
            )
    try:
        return section(**values)
    except MegatronPPError:
        raise
    except Exception as error:  # a user's __post_init__ may raise anything
        raise ConfigError(f"{key}: {section.__name__} refuses its values: {type(error).__name__}: {error}") from error


def _is_users(section: type) -> bool:
    return issubclass(section, PlugIn) or not section.__module__.startswith("megatron_pp.")


def convert_field(section: type, name: str, value: Any, key: str) -> Any:
    """Converts the value of one field, as `convert` does.

    An empty string is a mistake in our keys, which are names and paths, but is allowed in a user's own field.
    """
    defaults = _valid_defaults(section)
    if name in defaults and type(value) is type(defaults[name]) and value == defaults[name]:
        return value
    annotation = field_types(section)[name]
    is_ours = any(name in field_types(base) for base in section.__mro__ if _is_our_section(base))
    if isinstance(value, str) and not value and split_optional(annotation)[0] is str and not is_ours:
        return value
    return convert(value, annotation, key)


@functools.cache
def _valid_defaults(section: type) -> dict[str, Any]:
    """Returns the scalar defaults of a section of ours that `convert` leaves as they are.

    A config is validated many times as a run starts, and most of its values are these, which need no second look.
    """
    defaults = {}
    for field in dataclasses.fields(section) if _is_our_section(section) else ():
        if isinstance(field.default, int | float | str | None):
            converted = convert(field.default, field_types(section)[field.name], field.name)
            if type(converted) is type(field.default) and converted == field.default:
                defaults[field.name] = field.default
    return defaults


def _is_our_section(cls: type) -> bool:
    return dataclasses.is_dataclass(cls) and not _is_users(cls)


def convert(value: Any, annotation: Any, key: str) -> Any:
    """Returns `value` as the annotated type, or raises a ConfigError that names `key`."""
    annotation, optional = split_optional(annotation)
    if value is None and (optional or annotation is Any):
        return None
    if optional and isinstance(value, bool) and (section := section_type(annotation)):
        raise ConfigError(
            f"{key} must be a {section.__name__}, not {value}",
            advice=f"use {section.__name__}() to turn it on, or None to turn it off (in YAML, {{}} or null)",
        )
    if section := _dataclass_type(annotation):
        return checked(section, value, key)
    origin, args = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if origin is Annotated and isinstance(args[-1], Spelling):
        return convert(args[-1].read(value, key), Annotated[args[:-1]] if len(args) > 2 else args[0], key)
    if origin is Any:
        return _convert_untyped(value, key)
    if origin is Literal:
        spelled = dtype_name(value) if annotation == DTypeName else str(value)
        for spell in (str, str.lower):
            for choice in args:
                if spell(str(choice)) == spell(spelled):
                    return choice
        advice = ". ".join(filter(None, [f"use {one_of(args)}", ADVICE_FOR_OTHER_CHOICES.get(key)]))
        raise ConfigError(f"{key}={refused_value(value)} is not supported", advice=advice)
    if origin in (list, tuple):
        return _convert_sequence(value, annotation, key)
    if origin is dict and (not args or args[0] is str):
        if not isinstance(value, Mapping) or not all(isinstance(name, str) for name in value):
            problem = f"{key} must map names to values, not {refused_value(value)!r}"
            raise ConfigError(problem, advice=f"write it as in '{key}={{a: 1, b: 2}}'")
        return {name: convert(item, args[1] if args else Any, f"{key}[{name}]") for name, item in value.items()}
    return _convert_scalar(value, annotation, key)


def _convert_untyped(value: Any, key: str) -> Any:
    for kind in (bool, int, float, str):
        if isinstance(value, kind):
            return value if value == "" else convert(value, kind, key)
    if isinstance(value, list | tuple | dict):
        return convert(value, dict if isinstance(value, dict) else list, key)
    raise ConfigError(
        f"{key} holds a {type(value).__name__}, which config.yaml cannot store", advice=f"use {_STORABLE}"
    )


def _convert_sequence(value: Any, annotation: Any, key: str) -> Sequence[Any]:
    container, args = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if isinstance(value, str) and typing.get_origin(item_type(annotation)) is Literal:
        value = [value]  # one of a few fixed words cannot be mistaken for a list
    if isinstance(value, str) or not isinstance(value, Sequence):
        problem = f"{key} must be a list, not {refused_value(value)!r}"
        raise ConfigError(problem, advice="write it in brackets, as in [a,b]")
    if container is tuple and args and ... not in args and len(value) != len(args):
        raise ConfigError(f"{key} must have {len(args)} items, not {len(value)}", advice=f"it is a {annotation}")
    place = "{}.{}" if _dataclass_type(item_type(annotation)) else "{}[{}]"  # only the first can be overridden
    return container(convert(item, item_type(annotation, i), place.format(key, i)) for i, item in enumerate(value))


def _convert_scalar(value: Any, annotation: Any, key: str) -> Any:
    origin, args = typing.get_origin(annotation), typing.get_args(annotation)
    kind = args[0] if origin is Annotated else annotation
    if kind not in list(_WANTED):
        name = kind.__name__ if isinstance(kind, type) else kind
        advice = "str" if isinstance(kind, type) and issubclass(kind, os.PathLike) else _STORABLE
        raise ConfigError(
            f"{key} is declared as {name}, which config.yaml cannot store", advice=f"declare it as {advice}"
        )
    refusal = ConfigError(f"{key} must be {_WANTED[kind]}, not {refused_value(value)!r}")
    try:
        value = msgspec.convert(msgspec.to_builtins(value, enc_hook=_as_builtin), kind, strict=False)
        if value == "":
            raise refusal
        if origin is Annotated:
            allowed = "a finite number" if value == math.inf else getattr(args[1], "description", None) or args[1]
            refusal = ConfigError(f"{key}={value} is out of range", advice=f"it must be {allowed}")
        msgspec.json.encode(value)  # as config.yaml will be
        return msgspec.convert(value, annotation)
    except UnicodeEncodeError:
        problem = f"{key}={refused_value(value)!a} is not UTF-8"
        raise ConfigError(problem, advice="rename the file or folder, or link to it") from None
    except (msgspec.ValidationError, TypeError):
        raise refusal from None


def _as_builtin(value: Any) -> Any:
    """Converts a path, or a number of another library such as NumPy, to a built-in type."""
    if isinstance(value, os.PathLike | str):
        return str(os.fspath(value))
    return int(value) if hasattr(value, "__index__") else float(value)
