"""Writes and reads sharded tensors in the format of torch.distributed.checkpoint (DCP).

A chunk is a rectangular slice of a full tensor. Each rank writes its chunks without any collective, and rank 0 then
writes the index. A reader may ask for any other slices, which is how a checkpoint is resharded. Nothing is unpickled
but DCP's own metadata classes.
"""

import io
import pickle
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import msgspec
import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import MetadataIndex, StorageMeta, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.distributed.checkpoint.storage import WriteResult

from megatron_pp.errors import CheckpointError
from megatron_pp.parallel.zero.state_chunks import Chunk
from megatron_pp.storage.retry import retried
from megatron_pp.utils.liveness import note_progress
from megatron_pp.utils.torch_internals import CHECKPOINT_METADATA_GLOBALS, checkpoint_storage_info

METADATA_FILE = ".metadata"
_DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}


class StoredChunk(msgspec.Struct, array_like=True, gc=False):
    """The place of one chunk in its tensor and in its file. Rank 0 may hold millions, hence the compact form."""

    key: str
    dtype: str
    tensor_shape: tuple[int, ...]
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    first_byte: int
    byte_count: int


Written = dict[str, list[StoredChunk]]
"""The chunks in each file that one rank wrote. It is plain data, and all that rank 0 needs to index them."""


def write_chunks(folder: Path, chunks: Sequence[Chunk], rank: int) -> Written:
    """Writes this rank's chunks, without communicating with other ranks. Raises OSError."""
    writer, planner = _Writer(folder), _SavePlanner(chunks)
    writer.set_up_storage_writer(is_coordinator=False, rank=rank, use_collectives=False)
    plan = writer.prepare_local_plan(planner.create_local_plan())
    try:
        places = {result.index: result.storage_data for result in writer.write_data(plan, planner).wait()}
    except RuntimeError as error:  # torch.save hides a full disk behind an error of its own
        raise error.__context__ if isinstance(error.__context__, OSError) else error from None
    written: Written = {}
    for index, chunk in planner.chunks.items():
        place = places[index]
        values = chunk.values
        stored = StoredChunk(
            chunk.key,
            str(values.dtype),
            tuple(chunk.shape),
            tuple(chunk.offsets),
            tuple(values.shape),
            place.offset,
            place.length,
        )
        written.setdefault(place.relative_path, []).append(stored)
    return written


def write_index(folder: Path, written_by_rank: Sequence[Written]) -> None:
    """Writes DCP's metadata file for the chunks of all ranks. PyTorch checks that they cover each tensor once."""
    plans, results = [], []
    for written in written_by_rank:
        items = []
        for file, chunks in written.items():
            for chunk in chunks:
                box = dcp.ChunkStorageMetadata(torch.Size(chunk.offsets), torch.Size(chunk.sizes))
                items.append(_write_item(chunk.key, box, _DTYPES[chunk.dtype], chunk.tensor_shape))
                place = checkpoint_storage_info(file, chunk.first_byte, chunk.byte_count)
                results.append(WriteResult(items[-1].index, chunk.byte_count, place))
        plans.append(dcp.SavePlan(items))
    _, metadata = _SavePlanner(()).create_global_plan(plans)
    _Writer(folder).finish(metadata, [results])


def _write_item(key: str, box: dcp.ChunkStorageMetadata, dtype: torch.dtype, shape: Sequence[int]) -> WriteItem:
    data = TensorWriteData(box, TensorProperties(dtype), torch.Size(shape))
    return WriteItem(MetadataIndex(key, box.offsets), WriteItemType.SHARD, tensor_data=data)


def _box(chunk: Chunk) -> dcp.ChunkStorageMetadata:
    return dcp.ChunkStorageMetadata(torch.Size(chunk.offsets), chunk.values.shape)


class _SavePlanner(dcp.DefaultSavePlanner):
    def __init__(self, chunks: Sequence[Chunk]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self.chunks = {MetadataIndex(chunk.key, chunk.offsets): chunk for chunk in chunks}

    def create_local_plan(self) -> dcp.SavePlan:
        items = [_write_item(chunk.key, _box(chunk), chunk.values.dtype, chunk.shape) for chunk in self.chunks.values()]
        return dcp.SavePlan(items)

    def resolve_data(self, write_item: WriteItem) -> Tensor:
        note_progress()
        return self.chunks[write_item.index].values


class _Writer(dcp.FileSystemWriter):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder, per_thread_copy_ahead=0)  # a background thread must not queue work on the GPU

    def storage_meta(self) -> StorageMeta:
        return StorageMeta()  # the default records the folder's path, which changes when it is published


class _MetadataUnpickler(pickle.Unpickler):
    """An unpickler that refuses everything but the classes of DCP's metadata."""

    def find_class(self, module: str, name: str) -> Any:
        if name not in CHECKPOINT_METADATA_GLOBALS.get(module, ()):
            raise pickle.UnpicklingError(f"it refers to {module}.{name}, which no checkpoint needs")
        return super().find_class(module, name)


class TensorReader:
    """Reads any slice of any stored tensor, however it was sharded when saved. It needs no other rank."""

    def __init__(self, folder: Path, unpickler: type[pickle.Unpickler] = _MetadataUnpickler) -> None:
        self._folder = folder
        self._reader = dcp.FileSystemReader(folder)
        try:
            self.metadata = unpickler(io.BytesIO(retried((folder / METADATA_FILE).read_bytes))).load()
            self._tensors = self.metadata.state_dict_metadata
            self._reader.set_up_storage_reader(self.metadata, is_coordinator=True)
        except Exception as error:  # a bad pickle can raise nearly anything
            raise CheckpointError(
                f"refusing to read {folder / METADATA_FILE}: {error}", advice="use another checkpoint"
            ) from error

    def has(self, key: str) -> bool:
        return key in self._tensors

    def names(self) -> list[str]:
        return list(self._tensors)

    def read_into(self, chunks: Iterable[Chunk]) -> None:
        """Fills the `values` of each chunk from the files. Raises CheckpointError."""
        by_key: dict[str, list[Chunk]] = {}
        for chunk in chunks:
            stored = self._tensors.get(chunk.key)
            if tuple(getattr(stored, "size", ())) != chunk.shape:
                raise CheckpointError(f"{self._folder} has no {chunk.key} of shape {list(chunk.shape)}")
            by_key.setdefault(chunk.key, []).append(chunk)
        items = [
            item
            for key, wanted in by_key.items()
            for item in create_read_items_for_chunk_list(key, self._tensors[key], [_box(chunk) for chunk in wanted])
        ]
        try:
            retried(lambda: self._reader.read_data(dcp.LoadPlan(items), _LoadPlanner(by_key)).wait())
        except pickle.UnpicklingError as error:
            raise CheckpointError(f"refusing to read {self._folder}: it holds objects other than tensors") from error
        except OSError as error:
            raise CheckpointError(f"cannot read {error.filename or self._folder}: {error.strerror}") from error


class _LoadPlanner(dcp.DefaultLoadPlanner):
    def __init__(self, by_key: dict[str, list[Chunk]]) -> None:
        super().__init__()
        self._by_key = by_key

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        assert index.index is not None
        note_progress()
        return self._by_key[index.fqn][index.index].values
