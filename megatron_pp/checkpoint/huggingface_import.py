"""Reads boxes of our parameters out of a Hugging Face model's safetensors files."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from megatron_pp.config.model import LAYER_PLUG_INS
from megatron_pp.config.model import PRETRAINED_KEY as KEY
from megatron_pp.errors import CheckpointError
from megatron_pp.families.registry import read_config, settings_of
from megatron_pp.hub import find_file, read_json
from megatron_pp.model.decoder import VALUE_WEIGHT
from megatron_pp.model.stacked import Stacked
from megatron_pp.outline import Outline
from megatron_pp.parallel.chunks import Chunk

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"


def read_pretrained(outline: Outline, chunks: Iterable[Chunk]) -> None:
    """Opens, and downloads, only the files that hold these chunks. A value head that they lack stays as it is."""
    cfg, head, embedding = outline.cfg, f"{outline.names.head}.weight", f"{outline.names.embedding}.weight"
    files, settings = _WeightFiles(str(cfg.pretrained)), settings_of(read_config(str(cfg.pretrained)))
    is_tied, has_value_head = bool(settings["tie_embeddings"]), bool(settings.get("value_head"))
    as_stored = Outline(
        replace(cfg, tie_embeddings=is_tied and not has_value_head, value_head=has_value_head, lora=None)
    )
    _require_same_tensors(files, as_stored, may_add=head)

    def read(part: Stacked, box: tuple[slice, ...]) -> torch.Tensor:
        if part.name == head and is_tied:  # an adapter has untied them
            part = part._replace(name=embedding)
        values = files.read(part, box)
        has_stored_twin = is_tied and part.name == embedding and head in files.file_of
        if has_stored_twin and not torch.equal(values, files.read(part._replace(name=head), box)):
            raise CheckpointError(
                f"{KEY}={cfg.pretrained} says tie_word_embeddings=true, but its {head} differs from its "
                "embedding; set it to false in config.json"
            )
        return values

    fill_from_parts((chunk for chunk in chunks if has_value_head or chunk.name != VALUE_WEIGHT), outline, read)


def fill_from_parts(
    chunks: Iterable[Chunk], outline: Outline, read: Callable[[Stacked, tuple[slice, ...]], torch.Tensor]
) -> None:
    """`read` returns a box of one of their tensors."""
    for chunk in chunks:
        for part in outline.stored_tensors(chunk.name):
            if overlap := part.overlap(chunk.region):
                chunk.values[overlap[0]] = read(part, overlap[1])


def _require_same_tensors(files: "_WeightFiles", outline: Outline, may_add: str) -> None:
    expected = {part.name for name in outline.shapes for part in outline.stored_tensors(name)}
    stored = {name for name in files.file_of if not name.endswith(outline.names.family.ignored_tensors)}
    for names, fault in ((expected - stored, "lacks"), (stored - expected - {may_add}, "has the unexpected tensor")):
        if names:
            others = f" and {len(names) - 1} more" if len(names) > 1 else ""
            plug_ins = [key for key in LAYER_PLUG_INS if getattr(outline.cfg, key)]
            fix = f"it has no weights for model_cfg.{plug_ins[0]}, so drop one of the two" if plug_ins else None
            raise CheckpointError(
                f"{KEY}={outline.cfg.pretrained} {fault} {min(names)}{others}; "
                f"{fix or 'its weights and its config.json must be of one model'}"
            )


class _WeightFiles:
    def __init__(self, source: str) -> None:
        self._source = source
        self._paths: dict[str, Path | None] = {}
        self.file_of: dict[str, str]
        if find_file(source, SINGLE_FILE, KEY, required=False):
            with self._open(SINGLE_FILE) as file:
                self.file_of = dict.fromkeys(file.keys(), SINGLE_FILE)
        elif index := find_file(source, INDEX_FILE, KEY):
            self.file_of = read_json(index).get("weight_map", {})
            if not isinstance(self.file_of, dict) or not all(isinstance(name, str) for name in self.file_of.values()):
                raise CheckpointError(f"{index} has no weight_map from tensors to files; download the model again")
        else:
            raise CheckpointError(
                f"{KEY}={source} has neither {SINGLE_FILE} nor {INDEX_FILE}; pickled .bin weights are never loaded, "
                "so save the model again with transformers' save_pretrained"
            )

    def read(self, part: Stacked, box: tuple[slice, ...]) -> torch.Tensor:
        # Opened for each read: pages of a mapped file count as this process's memory until it is closed.
        with self._open(self.file_of[part.name]) as file:
            stored = file.get_slice(part.name)
            if tuple(stored.get_shape()) != part.shape or stored.get_dtype() not in ("F32", "F16", "BF16", "F64"):
                raise CheckpointError(
                    f"{KEY}={self._source}: {part.name} is {stored.get_dtype()} of {stored.get_shape()}, where "
                    f"config.json calls for floats of {list(part.shape)}; use unquantized weights with their own config"
                )
            return stored[box].clone()

    @contextlib.contextmanager
    def _open(self, filename: str) -> Iterator[Any]:
        path = self._paths[filename] = self._paths.get(filename) or find_file(self._source, filename, KEY)
        if path is None:
            raise CheckpointError(f"{KEY}={self._source} lacks {filename}, which its index names; download it again")
        try:
            with safe_open(path, framework="pt") as file:
                yield file
        except (SafetensorError, OSError) as error:
            raise CheckpointError(f"cannot read {path} ({error}); it may be truncated, so download it again") from error
