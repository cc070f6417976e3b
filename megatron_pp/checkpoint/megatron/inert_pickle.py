"""Reads the values in Megatron's pickles without importing or calling anything that they name."""

import collections
import io
import pickle
import zipfile
from typing import Any

import torch

from megatron_pp.utils.torch_internals import CHECKPOINT_METADATA_GLOBALS

_STORAGE_DTYPES = {
    "torch.FloatStorage": torch.float32,
    "torch.DoubleStorage": torch.float64,
    "torch.IntStorage": torch.int32,
    "torch.LongStorage": torch.int64,
}


class StandIn:
    """Takes the place of any class or function, and only keeps what it is given."""

    name = ""
    arguments: tuple[Any, ...] = ()
    state: Any = None
    """The attributes of an ordinary object, by name."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __call__(self, *arguments: Any) -> "StandIn":
        return type(self)(*arguments)

    def __setitem__(self, key: Any, value: Any) -> None:
        """Ignores an item. A pickle fills a subclass of dict through this method."""

    def extend(self, items: Any) -> None:
        """Ignores items. A pickle fills a subclass of list through this method."""

    def __repr__(self) -> str:
        return self.name


class InertUnpickler(pickle.Unpickler):
    """An unpickler that replaces every class with a `StandIn`, except the plain data classes of PyTorch's metadata."""

    def find_class(self, module: str, name: str) -> Any:
        if name in CHECKPOINT_METADATA_GLOBALS.get(module, ()):
            return super().find_class(module, name)
        if (module, name) == ("collections", "OrderedDict"):
            return collections.OrderedDict
        return type("StandIn", (StandIn,), {"name": f"{module}.{name}"})


class _ArchiveUnpickler(InertUnpickler):
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive, self._root = archive, archive.namelist()[0].partition("/")[0]
        super().__init__(io.BytesIO(archive.read(f"{self._root}/data.pkl")))

    def persistent_load(self, storage_id: Any) -> Any:
        """Returns the number in a tensor storage that holds just one, and None for any other storage."""
        _, kind, key, _, count = storage_id
        if count != 1 or kind.name not in _STORAGE_DTYPES:
            return None
        content = bytearray(self._archive.read(f"{self._root}/data/{key}"))
        return torch.frombuffer(content, dtype=_STORAGE_DTYPES[kind.name]).item()


def load_inert(content: bytes) -> Any:
    """Returns what `torch.save` wrote, with stand-ins for its objects, which `weights_only=True` would refuse."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return _ArchiveUnpickler(archive).load()


def whole_number(value: Any) -> int | None:
    """Returns the integer in a number or in the stand-in for a one-element tensor, or None if it holds none."""
    if isinstance(value, StandIn) and value.arguments:
        value = value.arguments[0]
    return int(value) if isinstance(value, int) or (isinstance(value, float) and value.is_integer()) else None
