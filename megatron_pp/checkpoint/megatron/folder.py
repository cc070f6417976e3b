"""Reads the folder of one Megatron iteration: its tensors by key, and the state that all ranks had in common."""

import json
import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorStorageMetadata

from megatron_pp.checkpoint.distributed_checkpoint import METADATA_FILE, TensorReader
from megatron_pp.checkpoint.manifest import MANIFEST_FILE
from megatron_pp.checkpoint.megatron.inert_pickle import InertUnpickler, load_inert
from megatron_pp.errors import CheckpointError, MegatronPPError
from megatron_pp.parallel.zero.state_chunks import Chunk
from megatron_pp.storage.retry import retried

_TRACKER_FILE, _BACKEND_FILE, _COMMON_FILE = "latest_checkpointed_iteration.txt", "metadata.json", "common.pt"
_COMMON_KEY = "common_state/shard_0_1"  # later releases store common.pt among the tensors
_CONVERT = "have Megatron-LM rewrite it, with --ckpt-convert-format torch_dist and --ckpt-convert-save"
_COPY_AGAIN = "copy the checkpoint again, or import another iteration"


class MegatronFolder:
    """One iteration of a `torch_dist` checkpoint."""

    def __init__(self, path: Path) -> None:
        """Opens one iteration's folder, or the latest iteration in a run's folder. Raises CheckpointError."""
        try:
            self.path = _iteration_folder(path.expanduser())
            self._reader = TensorReader(self.path, InertUnpickler)
            metadata = self._reader.metadata
            self.keys: list[str] = self._reader.names()
            """The keys of its tensors, and of its pickled objects, such as random states."""
            self._tensors = {
                key: stored
                for key, stored in metadata.state_dict_metadata.items()
                if isinstance(stored, TensorStorageMetadata)
            }
            self.shapes = {key: tuple(stored.size) for key, stored in self._tensors.items()}
            for key, notes in (getattr(metadata, "mcore_data", None) or {}).items():
                if shape := notes.get("nd_reformulated_orig_global_shape"):
                    self.shapes[key] = tuple(shape)
            self._require_complete()
        except OSError as error:
            raise CheckpointError(
                f"cannot read {error.filename or path}: {error.strerror}", advice=_COPY_AGAIN
            ) from error
        self.common = self._read_common()

    def dtype(self, key: str) -> torch.dtype:
        return self._tensors[key].properties.dtype

    def read(self, key: str, index: tuple[int, ...]) -> Tensor:
        """Returns `tensor[index]` of the tensor under `key`, in the stored dtype."""
        shape = self.shapes[key]
        stored = tuple(self._tensors[key].size)
        if shape == stored:
            return self._read_box(key, index)
        # Up to megatron-core 0.13, optimizer state is a grid of the ranks' blocks, each flattened: [*grid, elements].
        block = [size // count for size, count in zip(shape, stored[:-1], strict=True)]
        inner = shape[len(index) :]
        cell = tuple(at // size for at, size in zip(index, block, strict=False))
        blocks = self._read_box(key, cell).unflatten(-1, block)  # [*inner grid, *block]
        for at, size in zip(index, block, strict=False):
            blocks = blocks.select(len(inner), at % size)
        return blocks.permute([dim + side for dim in range(len(inner)) for side in (0, len(inner))]).reshape(inner)

    def _read_box(self, key: str, index: tuple[int, ...]) -> Tensor:
        shape = tuple(self._tensors[key].size)
        inner = shape[len(index) :]
        values = torch.empty((1,) * len(index) + inner, dtype=self.dtype(key))
        group, _, name = key.partition(".")
        try:
            self._reader.read_into([Chunk(group, name, shape, index + (0,) * len(inner), values)])
        except MegatronPPError:
            raise
        except Exception as error:  # these files have no checksums, and a damaged one can raise nearly anything
            reason = str(error).partition("\n")[0]
            raise CheckpointError(f"{key} in {self.path} is damaged ({reason})", advice=_COPY_AGAIN) from error
        return values.view(inner)

    def _require_complete(self) -> None:
        """Raises CheckpointError if a file is truncated, or the stored chunks do not cover a tensor."""
        ends: dict[str, int] = {}
        for place in self._reader.metadata.storage_data.values():
            ends[place.relative_path] = max(ends.get(place.relative_path, 0), place.offset + place.length)
        for name, end in ends.items():
            if (size := (self.path / name).stat().st_size) < end:
                raise CheckpointError(f"{self.path / name} has {size:,} bytes, not {end:,}", advice=_COPY_AGAIN)
        for key, stored in self._tensors.items():
            # The distributed optimizer's buckets have gaps, and are never read.
            is_bucket = "optimizer.distributed." in key
            if not is_bucket and sum(math.prod(chunk.sizes) for chunk in stored.chunks) < math.prod(stored.size):
                raise CheckpointError(f"{self.path} holds only a part of {key}", advice="import another iteration")

    def _read_common(self) -> dict[str, Any]:
        place = self._reader.metadata.storage_data.get(MetadataIndex(_COMMON_KEY))
        path = self.path / (place.relative_path if place else _COMMON_FILE)
        try:
            with path.open("rb") as file:
                file.seek(place.offset if place else 0)
                common = load_inert(file.read(place.length if place else -1))
            return dict(common[0] if place else common)
        except Exception as error:  # a bad pickle can raise nearly anything
            reason = error.strerror if isinstance(error, OSError) else error
            raise CheckpointError(f"cannot read {path}: {reason}", advice=_COPY_AGAIN) from error


def _iteration_folder(path: Path) -> Path:
    """Returns the iteration's folder that `path` stands for. Raises CheckpointError unless it is `torch_dist`."""
    if (tracker := path / _TRACKER_FILE).is_file():
        latest = retried(tracker.read_bytes).decode(errors="replace").strip()
        if latest != "release" and not latest.isdecimal():
            raise CheckpointError(
                f"{tracker} holds {latest[:20]!r}, not an iteration", advice="name one iter_N folder instead"
            )
        path /= latest if latest == "release" else f"iter_{int(latest):07d}"
        if not path.is_dir():
            raise CheckpointError(
                f"{tracker} names {path.name}, which is not there", advice="name one iter_N folder instead"
            )
    if (path / MANIFEST_FILE).exists():
        raise CheckpointError(f"{path} is a checkpoint of megatron_pp already", advice="use it as it is")
    if any(path.glob("mp_rank_*")):
        raise CheckpointError(f"{path} is in Megatron's torch format, not torch_dist", advice=_CONVERT)
    if not (path / _BACKEND_FILE).is_file():
        if (path / METADATA_FILE).exists() or (path / _COMMON_FILE).exists():
            raise CheckpointError(
                f"{path} has no {_BACKEND_FILE}, so its save did not finish or its format is not torch_dist",
                advice=f"import another iteration, or {_CONVERT}",
            )
        fault = "holds no checkpoint of Megatron's" if path.exists() else "does not exist"
        raise CheckpointError(
            f"{path} {fault}", advice=f"name the folder with {_TRACKER_FILE}, or an iter_N folder in it"
        )
    try:
        backend = json.loads(retried((path / _BACKEND_FILE).read_bytes))["sharded_backend"]
    except (ValueError, LookupError, TypeError):
        raise CheckpointError(f"{path / _BACKEND_FILE} names no sharded_backend", advice=_COPY_AGAIN) from None
    if backend != "torch_dist":
        raise CheckpointError(f"{path} is in Megatron's {backend} format, not torch_dist", advice=_CONVERT)
    return path
