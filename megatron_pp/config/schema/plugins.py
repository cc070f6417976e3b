"""Defines plug-ins: config dataclasses from outside the package, each with a `build()` and a tag that names it."""

import dataclasses
import functools
import inspect
import keyword
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, NoReturn, Self

from megatron_pp.errors import ConfigError

_TAG = re.compile(r"(?!(?i:none|null)\Z)[A-Za-z_][\w.-]*")  # what an override can spell


@dataclass
class PlugIn:
    """A plug-in is a config dataclass whose `build()` supplies custom code.

    A direct subclass of `PlugIn` is a kind of plug-in, such as a loss. A subclass of a kind registers itself under its
    `tag`. Files store only the tag and the fields, so reading one never imports code.
    """

    tag: str = field(init=False, default="")
    registered: ClassVar[dict[str, type["PlugIn"]]]
    """The plug-ins of this kind, by tag."""

    def __init_subclass__(cls, tag: str | None = None) -> None:
        if PlugIn in cls.__bases__:
            cls.registered = {}
        if "__slots__" in vars(cls):  # dataclass makes the class a second time, without its tag
            raise ConfigError(f"the plug-in {cls.__name__} cannot have slots", advice="write a plain @dataclass")
        if tag is None:
            return
        if not isinstance(tag, str) or not _TAG.fullmatch(tag):
            raise ConfigError(
                f"{cls.__name__} has the tag {tag!r}", advice="use a word other than none, such as 'my_layer'"
            )
        earlier = cls.registered.get(tag, cls)
        if earlier.__name__ != cls.__name__:  # the same name is a recipe that was loaded twice
            raise ConfigError(f"{cls.__name__} and {earlier.__name__} both have the tag {tag!r}", advice="change one")
        cls.tag = tag
        cls.registered[tag] = cls

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        if args or kwargs:  # Python would only say that the arguments are unexpected
            _require_dataclass(cls, "the plug-in")
        return super().__new__(cls)


class MissingPlugIn:
    """Keeps the stored values of a plug-in that no loaded file defines, for commands that do not need its code."""

    tag: str
    _key: ClassVar[str]

    def build(self, *_: Any, **__: Any) -> NoReturn:
        raise _not_loaded(type(self), self._key)


def _not_loaded(missing: type[MissingPlugIn], key: str) -> ConfigError:
    kind, tag = kind_of(missing), missing.tag
    others = [other.__name__ for other in PlugIn.__subclasses__() if other is not kind and tag in other.registered]
    namesake = f"; the loaded {tag!r} is a {others[0]}" if others else ""
    error = ConfigError(
        f"{key} needs the {kind.__name__} {tag!r}, which no loaded file defines{_loaded_tags(kind)}{namesake}",
        advice="name the file that does with --plugins FILE, or import it",
    )
    if key == "optim_cfg.optimizer":  # which is also what Megatron-LM's --optimizer=adam sets
        error.add_remark("for a built-in optimizer, use optim_cfg.name, which is adamw or muon")
    return error


def kind_of(cls: type) -> type[PlugIn]:
    """Returns the kind of a plug-in class, such as `MixerPlugIn` for a user's mixer."""
    return next(base for base in cls.__mro__ if PlugIn in base.__bases__)


def plug_in_of(kind: type[PlugIn], values: Mapping[str, Any], key: str) -> type[PlugIn]:
    """Returns the class that `values["tag"]` names, or else a `MissingPlugIn` that has a field for each value."""
    tag = values.get("tag")
    if not isinstance(tag, str) or not _TAG.fullmatch(tag):
        raise ConfigError(
            f"{key} does not say which plug-in it is{_loaded_tags(kind)}", advice=f"name a tag, as in {key}=TAG"
        )
    if tag in kind.registered:
        return kind.registered[tag]
    names = tuple(name for name in values if name != "tag")
    for name in names:
        is_name = isinstance(name, str) and name.isidentifier() and not keyword.iskeyword(name)
        if not is_name or name.startswith("__") or name in ("build", "registered", "_key"):
            raise ConfigError(f"{key} has the key {name!r}, which cannot be a field of a plug-in", advice="remove it")
    base: type = kind_of(kind)
    return _missing_class(base, tag, names, key)


@functools.cache  # so that two readings of one file are equal
def _missing_class(kind: type[PlugIn], tag: str, names: tuple[str, ...], key: str) -> type[PlugIn]:
    fields = [(name, Any, field(default=None)) for name in names]
    namespace = {"tag": tag, "_key": key}
    return dataclasses.make_dataclass(MissingPlugIn.__name__, fields, bases=(MissingPlugIn, kind), namespace=namespace)


def _loaded_tags(kind: type[PlugIn]) -> str:
    return f" (loaded: {', '.join(sorted(kind.registered))})" if kind.registered else ""


def require_well_formed(cls: type[PlugIn], key: str) -> None:
    """Raises ConfigError for a plug-in class that could not be built, or found again from a saved config."""
    if issubclass(cls, MissingPlugIn):
        return
    name, kind = cls.__name__, kind_of(cls)
    if cls is kind:
        raise ConfigError(f"{key} is a bare {name}", advice=f'subclass it, as in `class Mine({name}, tag="mine")`')
    if "tag" in inspect.get_annotations(cls):
        raise ConfigError(
            f"{key}: {name} has a field named tag, which is where its own tag is stored", advice="rename it"
        )
    if vars(cls).get("tag") not in kind.registered:
        raise ConfigError(
            f"{key}: {name} has no tag", advice=f'write `class {name}({cls.__bases__[0].__name__}, tag="...")`'
        )
    _require_dataclass(cls, f"{key}:")
    wanted, build = getattr(kind, "build"), getattr(cls, "build")  # noqa: B009 - each kind has its own signature
    parameters = list(inspect.signature(wanted).parameters)
    if build is wanted or not callable(build):
        raise ConfigError(f"{key}: {name} has no build()", advice=f"define build({', '.join(parameters)})")
    is_instance_method = inspect.isfunction(inspect.getattr_static(cls, "build"))
    try:
        inspect.signature(build).bind(*(parameters if is_instance_method else parameters[1:]))
    except TypeError:
        raise ConfigError(
            f"{key}: {name}.build takes other arguments", advice=f"define build({', '.join(parameters)})"
        ) from None


def _require_dataclass(cls: type, where: str) -> None:
    for base in cls.__mro__:
        has_settings = "__init__" in vars(base) or any(
            "ClassVar" not in str(annotation) for annotation in inspect.get_annotations(base).values()
        )
        if issubclass(base, PlugIn) and has_settings and "__dataclass_fields__" not in vars(base):
            raise ConfigError(f"{where} {base.__name__} is not a dataclass", advice="put @dataclass above it")


def plug_ins_in(section: Any, key: str = "") -> Iterator[tuple[str, PlugIn]]:
    """Yields every plug-in in a config section or a list, itself included, with its dotted key."""
    prefix = f"{key}." if key else ""
    if isinstance(section, PlugIn):
        yield key, section
    if isinstance(section, list | tuple):
        parts: dict[Any, Any] = dict(enumerate(section))
    else:
        is_section = dataclasses.is_dataclass(section) and not isinstance(section, type)
        names = [entry.name for entry in dataclasses.fields(section)] if is_section else []
        parts = section if isinstance(section, dict) else {name: getattr(section, name, None) for name in names}
    for name, part in parts.items():
        yield from plug_ins_in(part, f"{prefix}{name}")


def require_plug_ins(section: Any, key: str = "") -> None:
    """Raises ConfigError unless the code of every plug-in in `section`, which stands at `key`, is loaded."""
    for place, plug_in in plug_ins_in(section, key):
        if isinstance(plug_in, MissingPlugIn):
            raise _not_loaded(type(plug_in), place)
