"""Reads slices of a Hugging Face model's safetensors files.

FP8 and MXFP4 weights are dequantized and stacked experts are taken apart, so that a caller sees plain floats and one
tensor for each expert.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from megatron_pp.config.model import PRETRAINED_KEY as KEY
from megatron_pp.errors import CheckpointError
from megatron_pp.families.weight_names import InStack, WeightNames
from megatron_pp.model.shard import Stacked
from megatron_pp.storage.hub import find_file, read_json

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"

Box = tuple[slice, ...]
"""A rectangular part of a tensor, as one slice for each dimension."""

FLOAT_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "F64": torch.float64}
SCALE_SUFFIX = "_scale_inv"
"""The suffix that turns the name of an FP8 weight into the name of its block scales."""

_FLOATS = tuple(FLOAT_DTYPES)
_FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # the values of E2M1, whose fourth bit is the sign
_MXFP4_BLOCK = 32  # this many numbers share one scale, which is a power of two
_MXFP4_EXPONENT_BIAS = 127


class StoredTensors:
    """A model's tensors under their names in the files. A shard on the hub is downloaded when it is first opened."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._paths: dict[str, Path | None] = {}
        single = find_file(source, SINGLE_FILE, KEY, required=False)
        if not (entry := single or find_file(source, INDEX_FILE, KEY)):
            raise CheckpointError(
                f"{KEY}={source} has neither {SINGLE_FILE} nor {INDEX_FILE}",
                advice="pickled .bin weights are never loaded, so save the model again with transformers' "
                "save_pretrained",
            )
        self.entry = entry
        """The path of the index, or of the only file."""
        self.file_of = self._only_file() if single else _read_index(entry)
        """The name of the file that holds each tensor."""

    @contextlib.contextmanager
    def open(self, filename: str) -> Iterator[Any]:
        """Opens a shard. Open it anew for each read: a mapped file's pages count as process memory until it closes."""
        path = self._paths[filename] = self._paths.get(filename) or find_file(self._source, filename, KEY)
        if path is None:
            raise CheckpointError(
                f"{KEY}={self._source} lacks {filename}, which its index names", advice="download it again"
            )
        try:
            with safe_open(path, framework="pt") as file:
                yield file
        except (SafetensorError, OSError) as error:
            raise CheckpointError(
                f"cannot read {path} ({error})", advice="it may be truncated, so download it again"
            ) from error

    def _only_file(self) -> dict[str, str]:
        with self.open(SINGLE_FILE) as file:
            return dict.fromkeys(file.keys(), SINGLE_FILE)


class WeightFiles:
    """A model's tensors, dequantized, under the names that they have in a loaded transformers text model."""

    def __init__(self, source: str, names: WeightNames, experts: int, fp8_block: tuple[int, int] | None) -> None:
        self._source, self._names, self._experts, self._fp8_block = source, names, experts, fp8_block
        self._stored = StoredTensors(source)
        self.stored_names = {names.family.loaded_name(name): name for name in self._stored.file_of}
        """The name in the files, for each name in a loaded model."""

    def sources(self, name: str) -> list[str]:
        """Returns the names of the stored tensors that hold a weight: its values, then any scales.

        The list is empty if the files lack the weight.
        """
        stack = self._names.stack_of(name)
        name = self._names.family.loaded_name(name)
        forms = [[name, name + SCALE_SUFFIX], [name]] if self._fp8_block else [[name]]
        if stack:
            forms += [[stack.name], [f"{stack.name}_blocks", f"{stack.name}_scales"]]
        return next((form for form in forms if all(each in self.stored_names for each in form)), [])

    def read(self, part: Stacked, box: Box) -> Tensor:
        """Returns a slice of one Hugging Face tensor, however it is stored."""
        name, *scales = self.sources(part.name)
        if name == self._names.family.loaded_name(part.name):
            if scales:
                return self._from_fp8(name, scales[0], part.shape, box)
            return self._slice(name, part.shape, box, _FLOATS)
        stack = self._names.stack_of(part.name)
        assert stack is not None
        return self._from_mxfp4(name, scales[0], stack, part, box) if scales else self._from_stack(stack, part, box)

    def outline_of(self, name: str) -> Tensor:
        """Returns a meta tensor with the shape and dtype of the tensor that has this name in the files."""
        with self._stored.open(self._stored.file_of[name]) as file:
            return file.get_tensor(name).to("meta")  # it is mapped, so none of its values is read

    def read_full(self, name: str) -> Tensor:
        """Returns all of the tensor that has this name in the files. An FP8 tensor is dequantized to fp32."""
        loaded = self._names.family.loaded_name(name)
        if self._fp8_block and loaded + SCALE_SUFFIX in self.stored_names:
            shape = tuple(self.outline_of(name).shape)
            return self._from_fp8(loaded, loaded + SCALE_SUFFIX, shape, tuple(slice(0, size) for size in shape))
        with self._stored.open(self._stored.file_of[name]) as file:
            return file.get_tensor(name).clone()

    def _from_stack(self, stack: InStack, part: Stacked, box: Box) -> Tensor:
        """Returns a slice of one expert's projection from a tensor that stacks all experts."""
        rows, *columns = part.shape
        own_rows = slice(stack.place * rows + box[0].start, stack.place * rows + box[0].stop)
        order = -1 if self._names.family.stores_experts_stacked else 1  # such a family stores [experts, in, out]
        shape = (stack.projections * rows, *columns)[::order]
        box = (own_rows, *box[1:])[::order]
        values = self._slice(stack.name, (self._experts, *shape), (_one(stack.expert), *box), _FLOATS)[0]
        return values.t() if order == -1 else values

    def _from_fp8(self, name: str, scales: str, shape: tuple[int, ...], box: Box) -> Tensor:
        """Dequantizes a slice of a block-scaled FP8 matrix, whose last blocks may be short."""
        assert self._fp8_block is not None
        values = self._slice(name, shape, box, ("F8_E4M3",)).float()
        grid = tuple(-(-size // block) for size, block in zip(shape, self._fp8_block, strict=True))
        rows, columns = (torch.arange(s.start, s.stop) // block for s, block in zip(box, self._fp8_block, strict=True))
        return values * self._slice(scales, grid, (slice(None),), _FLOATS).float()[rows][:, columns]

    def _from_mxfp4(self, name: str, scales: str, stack: InStack, part: Stacked, box: Box) -> Tensor:
        """Dequantizes a slice of one expert's MXFP4 matrix. A byte holds two numbers, the earlier in its low bits."""
        rows, columns = part.shape
        grid = (self._experts, rows, columns // _MXFP4_BLOCK)
        where = (_one(stack.expert), box[0])
        packed = self._slice(name, (*grid, _MXFP4_BLOCK // 2), where, ("U8",))[0].int()
        exponents = self._slice(scales, grid, where, ("U8",))[0].int() - _MXFP4_EXPONENT_BIAS
        numbers = torch.tensor([*_FP4_MAGNITUDES, *(-each for each in _FP4_MAGNITUDES)])
        blocks = numbers[torch.stack([packed % 16, packed // 16], dim=-1).flatten(-2)]  # [rows, blocks, 32]
        return torch.ldexp(blocks, exponents[..., None]).flatten(-2)[:, box[1]]

    def _slice(self, name: str, shape: tuple[int, ...], box: Box, dtypes: tuple[str, ...]) -> Tensor:
        """Reads a slice of a stored tensor. Raises CheckpointError unless it has `shape` and one of `dtypes`."""
        name = self.stored_names[name]
        with self._stored.open(self._stored.file_of[name]) as file:
            stored = file.get_slice(name)
            if tuple(stored.get_shape()) != shape or stored.get_dtype() not in dtypes:
                raise CheckpointError(
                    f"{KEY}={self._source}: {name} is {stored.get_dtype()} of {stored.get_shape()}, where config.json "
                    f"calls for {'floats' if dtypes == _FLOATS else dtypes[0]} of {list(shape)}",
                    advice="use weights with their own config.json",
                )
            return stored[box].clone()


def _read_index(index: Path) -> dict[str, str]:
    file_of = read_json(index).get("weight_map", {})
    if not isinstance(file_of, dict) or not all(isinstance(name, str) for name in file_of.values()):
        raise CheckpointError(f"{index} has no weight_map from tensors to files", advice="download the model again")
    return file_of


def _one(index: int) -> slice:
    return slice(index, index + 1)
