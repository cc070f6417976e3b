"""Records where each setting's value came from: the user, the starting weights, or the default.

A default cannot be told from a value that the user chose by comparing the two, since the user may choose the default.
So every config dataclass derives from `Section`, which notes the arguments of its constructor and each later
assignment. The notes follow the section through `copy`, `pickle` and `dataclasses.replace`. They are no field, so
`==`, `repr`, `asdict` and `vars` do not see them.

Code of ours that works out a value for an unset key must use `fill`, because an assignment counts as the user's.
"""

import dataclasses
import inspect
import time
from typing import Any, Literal, NamedTuple, TypeVar, get_args

from megatron_pp.config.schema.fields import field_types
from megatron_pp.config.schema.other_tools import find_foreign_key
from megatron_pp.config.schema.suggestions import did_you_mean
from megatron_pp.errors import ConfigError

Origin = Literal["override", "user", "checkpoint", "weights", "default"]
"""These go from strongest to weakest. An override is the user's too, and a later `pretrained` never takes its place.

`checkpoint` is a value that a run of ours was trained with, and `weights` one that follows from the starting files.
"""

AnySection = TypeVar("AnySection")

_COPY_OF = "_copy_of"


class _Note(NamedTuple):
    """A note records where one key's value came from, and when."""

    origin: Origin
    time: int
    """When the key was last given a value. Times only order the settings of one config, across its sections."""
    first_time: int
    """When the key was first given a value."""


class _NotesItsArguments(type):
    """This metaclass notes the arguments of a section's constructor as set by the user."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        names = list(kwargs)
        notes = {}
        if _COPY_OF in kwargs:  # `replace` passes its caller's changes first, and then the other fields in order
            names = names[: names.index(_COPY_OF)]
            notes = _notes_of(kwargs.pop(_COPY_OF))
        try:
            section = super().__call__(*args, **kwargs)
        except TypeError:
            _explain_arguments(cls, len(args), list(kwargs))
            raise
        if args:
            positional = [field.name for field in dataclasses.fields(section) if not field.kw_only]
            names += positional[: len(args)]
        _keep_notes(section, _with_new_notes(notes, names, "user"))
        return section

    @property
    def __signature__(cls) -> inspect.Signature:
        """The signature of the class's constructor. Without this, `help` would show that of `__call__`."""
        signature = inspect.signature(cls.__init__)  # type: ignore[misc]
        return signature.replace(parameters=list(signature.parameters.values())[1:])


def _explain_arguments(cls: type, positional: int, keywords: list[str]) -> None:
    """Raises ConfigError if a constructor was given an unknown key, or a value without its key."""
    parameters = inspect.signature(cls).parameters
    if any(parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD) for parameter in parameters.values()):
        return  # a subclass of the user's has a constructor of its own
    for name in keywords:
        if name not in parameters:
            _refuse_foreign_key(cls, name)
            advice = did_you_mean(name, _keys_under(cls)) or f"help({cls.__name__}) lists its keys"
            raise ConfigError(f"unknown key {cls.__name__}.{name}", advice=advice) from None
    by_keyword = [name for name, parameter in parameters.items() if parameter.kind is parameter.KEYWORD_ONLY]
    if by_keyword and positional > len(parameters) - len(by_keyword):
        raise ConfigError(
            f"{cls.__name__} takes its settings by keyword", advice=f"name each one, as in {by_keyword[0]}=..."
        ) from None


def _keys_under(cls: type, above: tuple[type, ...] = ()) -> list[str]:
    """Returns the dotted keys of a section and of the sections in it. `above` holds the classes that enclose it."""
    keys = []
    for name, annotation in field_types(cls).items():
        keys.append(name)
        for inner in (annotation, *get_args(annotation)):
            if isinstance(inner, _NotesItsArguments) and inner not in above:
                keys += [f"{name}.{key}" for key in _keys_under(inner, (*above, cls))]
    return keys


def _refuse_foreign_key(cls: type, name: str) -> None:
    if foreign := find_foreign_key(name):
        raise foreign._replace(typed=f"{cls.__name__}.{name}").as_unknown_key() from None


@dataclasses.dataclass
class Section(metaclass=_NotesItsArguments):
    """This is the base class of our config dataclasses. It records the origin of each of their values."""

    __slots__ = ("_notes",)

    def __setattr__(self, name: str, value: Any) -> None:
        is_assignment = name != "_notes" and hasattr(self, "_notes")  # it has no notes until its constructor returns
        if is_assignment and name not in self.__dataclass_fields__ and not hasattr(self, name):
            _refuse_foreign_key(type(self), name)  # `checked` finds any other unknown name
        object.__setattr__(self, name, value)
        if is_assignment:
            note(self, name, "user")

    def check_as_given(self) -> None:
        """Validates a section that was built in code. `checked` skips this for a stored file, which must still open."""

    @property
    def _copy_of(self) -> "Section":
        return self


# `replace` passes every entry of this table to the constructor, while `fields` and `asdict` list only declared ones.
# So this entry tells a copy which section it was made from.
Section.__dataclass_fields__[_COPY_OF] = _entry = dataclasses.field(default=None)  # type: ignore[assignment]
_entry.name = _COPY_OF  # type: ignore[attr-defined]


def _notes_of(section: Any) -> dict[str, _Note]:
    return getattr(section, "_notes", {})


def _keep_notes(section: Any, notes: dict[str, _Note]) -> None:
    """Stores the notes of a section. They are replaced and never changed in place, since shallow copies share them."""
    if isinstance(section, Section):
        object.__setattr__(section, "_notes", notes)


def _with_new_notes(notes: dict[str, _Note], names: list[str], origin: Origin) -> dict[str, _Note]:
    now = time.monotonic_ns()
    return notes | {name: _Note(origin, now, notes[name].first_time if name in notes else now) for name in names}


def note(section: Any, name: str, origin: Origin) -> None:
    """Records that the field `name` of `section` has just been given a value from `origin`."""
    _keep_notes(section, _with_new_notes(_notes_of(section), [name], origin))


def origin_of(section: Any, name: str) -> Origin:
    """Returns where a value came from. A user's own dataclass keeps no notes, so all its values count as the user's."""
    if not isinstance(section, Section):
        return "user"
    found = _notes_of(section).get(name)
    return found.origin if found else "default"


def is_set(section: Any, name: str) -> bool:
    """Returns whether the user chose this value."""
    return origin_of(section, name) in ("override", "user")


def time_of(section: Any, name: str) -> int:
    """Returns when the field was last given a value, or 0 if it has its default."""
    found = _notes_of(section).get(name)
    return found.time if found else 0


def first_time_of(section: Any, name: str) -> int:
    """Returns when the field was first given a value, or 0 if it has its default."""
    found = _notes_of(section).get(name)
    return found.first_time if found else 0


def is_open(section: Any, name: str) -> bool:
    """Returns whether our code may still change this value, since neither the user nor an earlier run chose it."""
    return origin_of(section, name) in ("weights", "default")


def fill(section: Any, origin: Origin, **values: Any) -> None:
    """Sets values, or whole sections, that the user did not choose. An equal value of the user's stays the user's."""
    for name, value in values.items():
        current = getattr(section, name)
        if current == value and (origin == "default" or not is_open(section, name)):
            continue
        if isinstance(value, Section) and value is not current:
            _keep_notes(value, {field.name: _Note(origin, 0, 0) for field in dataclasses.fields(value)})
        object.__setattr__(section, name, value)
        note(section, name, origin)


def with_origins_of(source: Any, section: AnySection) -> AnySection:
    """Returns `section`, which was built from the values of `source`, with the origins that they have there."""
    _keep_notes(section, _notes_of(source))
    return section


def without_constructor(cls: type[AnySection]) -> AnySection:
    """Returns a section that has no values yet, and that notes each assignment from here on."""
    section = object.__new__(cls)
    _keep_notes(section, {})
    return section
