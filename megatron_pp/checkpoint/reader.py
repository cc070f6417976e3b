"""Reads a checkpoint's tensors, each from the most precise copy that is stored."""

from collections.abc import Iterable, Mapping, Sequence

import torch

from megatron_pp.checkpoint.distributed_checkpoint import TensorReader
from megatron_pp.checkpoint.step_folders import Checkpoint
from megatron_pp.errors import CheckpointError
from megatron_pp.model.decoder import TIED_WEIGHT
from megatron_pp.outline import Outline
from megatron_pp.parallel.zero.state_chunks import MASTER_WEIGHTS, WEIGHTS, Chunk, whole_chunk
from megatron_pp.utils.text import first_few


class CheckpointReader:
    """Reads the tensors of a checkpoint and of its frozen LoRA base. It needs no other rank."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._own = TensorReader(checkpoint.folder)
        base = checkpoint.manifest.base_folder(checkpoint.folder)
        self._base = TensorReader(base) if base else None
        cfg = checkpoint.manifest.saved_model_cfg()
        self.outline = Outline(cfg)
        """The outline of the model that was saved."""
        stored = {
            key.removeprefix(f"{WEIGHTS}.")
            for reader in (self._own, self._base)
            if reader
            for key in reader.names()
            if key.startswith(f"{WEIGHTS}.")
        }
        buffers = dict(self.outline.decoder.named_buffers(remove_duplicate=False))
        if unknown := sorted(stored - self.outline.shapes.keys() - buffers.keys()):
            raise CheckpointError(
                f"{checkpoint.folder} holds {first_few(unknown, 1)}, which its model has no place for and which "
                "would be lost",
                advice="use the release of megatron_pp that saved it",
            )

    def read_full(self, shapes: Mapping[str, Sequence[int]]) -> dict[str, torch.Tensor]:
        """Returns the named weights, unsharded and in fp32."""
        tensors = {name: torch.empty(shape) for name, shape in shapes.items()}
        self.read_into(whole_chunk(name, tensor) for name, tensor in tensors.items())
        return tensors

    def read_into(self, chunks: Iterable[Chunk]) -> None:
        """Fills the chunks. fp32 weights come from the master weights, and frozen ones from a LoRA base."""
        own, frozen = [], []
        for chunk in chunks:
            # An adapter has untied the head from the embedding.
            if self.outline.cfg.tie_embeddings and chunk.name == "head.weight":
                chunk = chunk._replace(name=TIED_WEIGHT)
            master = chunk._replace(group=MASTER_WEIGHTS)
            if chunk.group == WEIGHTS and chunk.values.dtype == torch.float32 and self._own.has(master.key):
                own.append(master)
            elif self._base and not self._own.has(chunk.key):
                frozen.append(chunk)
            else:
                own.append(chunk)
        self._own.read_into(own)
        if self._base:
            self._base.read_into(frozen)
