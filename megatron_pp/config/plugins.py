"""Plug-ins: config dataclasses from outside the package, each with a `build()` and a tag that finds it again."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any, ClassVar

from megatron_pp.errors import ConfigError


@dataclass
class PlugIn:
    """A direct subclass is a kind, such as a loss. A subclass of a kind registers itself under its `tag`.

    Files store only the tag and the fields, so reading one never imports code.
    """

    tag: str = field(init=False, default="")
    registered: ClassVar[dict[str, type["PlugIn"]]]
    """The plug-ins of this kind, by tag."""

    def __init_subclass__(cls, tag: str | None = None) -> None:
        if PlugIn in cls.__bases__:
            cls.registered = {}
        if tag is None:
            return
        earlier = cls.registered.get(tag, cls)
        if earlier.__name__ != cls.__name__:  # the same name is a recipe that was loaded twice
            raise ConfigError(f"{cls.__name__} and {earlier.__name__} both have the tag {tag!r}; change one")
        cls.tag, cls.registered[tag] = tag, cls


def plug_in_of(kind: type[PlugIn], values: dict[str, Any], key: str) -> type[PlugIn]:
    """The class that `values["tag"]` names."""
    tag = values.get("tag")
    if tag not in kind.registered:
        raise ConfigError(f"{key} needs the plug-in {tag!r}, which no loaded file defines; run its recipe")
    assert dataclasses.is_dataclass(kind.registered[tag])
    return kind.registered[tag]
