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
    """Of an ordinary object, its attributes by name."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __call__(self, *arguments: Any) -> "StandIn":
        return type(self)(*arguments)

    def __setitem__(self, key: Any, value: Any) -> None:
        """A pickle fills a subclass of dict with this."""

    def extend(self, items: Any) -> None:
        """A pickle fills a subclass of list with this."""

    def __repr__(self) -> str:
        return self.name


class InertUnpickler(pickle.Unpickler):
    """Only the classes of PyTorch's index of tensors, which are plain data, are themselves."""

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
        """A storage of one number gives that number."""
        _, kind, key, _, count = storage_id
        if count != 1 or kind.name not in _STORAGE_DTYPES:
            return None
        content = bytearray(self._archive.read(f"{self._root}/data/{key}"))
        return torch.frombuffer(content, dtype=_STORAGE_DTYPES[kind.name]).item()


def load_inert(content: bytes) -> Any:
    """What `torch.save` wrote. Megatron saves objects of its own, which `weights_only=True` would refuse."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return _ArchiveUnpickler(archive).load()


def whole_number(value: Any) -> int | None:
    """Of a number, or of the stand-in for a tensor that held one."""
    if isinstance(value, StandIn) and value.arguments:
        value = value.arguments[0]
    return int(value) if isinstance(value, int) or (isinstance(value, float) and value.is_integer()) else None
