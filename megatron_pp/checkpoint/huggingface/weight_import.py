"""Imports Hugging Face weights. Each rank reads only the slices that it holds."""

import logging
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace

import torch

from megatron_pp.checkpoint.weight_files import Box, WeightFiles
from megatron_pp.config.model import LAYER_PLUG_INS
from megatron_pp.config.model import PRETRAINED_KEY as KEY
from megatron_pp.config.mtp import MTPConfig
from megatron_pp.config.schema.keys import Natural, convert, one_of
from megatron_pp.errors import CheckpointError
from megatron_pp.families.base_config import prediction_layers_in
from megatron_pp.families.quantization import block_size_of
from megatron_pp.families.registry import read_config, settings_of, text_config
from megatron_pp.model.decoder import VALUE_WEIGHT
from megatron_pp.model.shard import Stacked
from megatron_pp.outline import Outline
from megatron_pp.parallel.zero.state_chunks import Chunk
from megatron_pp.utils.text import first_few

logger = logging.getLogger(__name__)


class Pretrained:
    """The weights that `model_cfg.pretrained` names. Construction raises CheckpointError unless they fit the model."""

    def __init__(self, outline: Outline) -> None:
        self._outline = outline
        cfg, names = outline.cfg, outline.names
        config = read_config(str(cfg.pretrained))
        settings = settings_of(config)
        family, fields = text_config(config)
        self._head = f"{names.head}.weight"
        self._embedding = f"{names.embedding}.weight"
        self._is_tied = bool(settings["tie_embeddings"])
        has_value_head = bool(settings.get("value_head"))
        experts = cfg.moe.num_experts if cfg.moe else 0
        self._files = WeightFiles(str(cfg.pretrained), names, experts, block_size_of(fields, family))

        field = str(family.mtp_field)
        self._declared_mtp = convert(fields.get(field) or 0, Natural, field)
        self._stored_mtp = prediction_layers_in(family, fields, self._files.stored_names)
        self._loaded_mtp = loaded = min(len(self._stored_mtp), len(family.stored_mtp_layers(cfg)))
        with_their_head = replace(cfg, tie_embeddings=self._is_tied and not has_value_head, value_head=has_value_head)
        as_stored = Outline(replace(with_their_head, lora=None, mtp=MTPConfig(num_layers=loaded) if loaded else None))
        self._in_files = as_stored.file_shapes
        self._other_modalities = {name for name in self._files.stored_names if name.startswith(family.other_modalities)}
        self._require_same_tensors(as_stored, self._other_modalities.union(*self._stored_mtp[loaded:]))

    def read_into(self, chunks: Iterable[Chunk]) -> None:
        """Fills the chunks, opening and downloading only the files that hold them. Those that the folder lacks stay."""
        outline = self._outline

        def is_stored(name: str) -> bool:
            may_lack = name == VALUE_WEIGHT or outline.is_in_mtp_layer(name) or name not in outline.shapes
            return name in self._in_files or not may_lack

        fill_from_parts((chunk for chunk in chunks if is_stored(chunk.name)), outline, self._read)

    def log_what_is_left_out(self) -> None:
        """Logs the tensors that are not loaded, such as a vision tower's, and the MTP layers that have no weights."""
        source = self._outline.cfg.pretrained
        loaded = self._loaded_mtp
        wanted = len(self._outline.cfg.mtp_layers)
        if others := self._other_modalities:
            parts = one_of(sorted({name.removeprefix("model.").partition(".")[0] for name in others}), "and")
            logger.info(
                "%s is multimodal: its text model is taken, and %s (%d tensors) left as they are, for an export",
                source,
                parts,
                len(others),
            )
        if spare := set().union(*self._stored_mtp[loaded:]):
            advice = "" if wanted else "; set model_cfg.mtp to train with them"
            logger.info("%s: %d tensors of multi-token prediction (MTP) are left out%s", source, len(spare), advice)
        elif self._declared_mtp > loaded and not wanted:
            logger.info("%s declares multi-token prediction (MTP) without its weights; that is left out", source)
        if wanted > loaded:
            logger.warning(
                "%s has weights for %d of the %d layers of model_cfg.mtp; the others start from the seed",
                source,
                loaded,
                wanted,
            )

    def _read(self, part: Stacked, box: Box) -> torch.Tensor:
        files, head, embedding = self._files, self._head, self._embedding
        if part.name == head and self._is_tied:  # an adapter has untied the head from the embedding
            part = part._replace(name=embedding)
        values = files.read(part, box)
        also_stores_head = self._is_tied and part.name == embedding and head in files.stored_names
        if also_stores_head and not torch.equal(values, files.read(part._replace(name=head), box)):
            raise CheckpointError(
                f"{KEY}={self._outline.cfg.pretrained} says tie_word_embeddings=true, but its {head} differs from its "
                "embedding",
                advice="set it to false in config.json",
            )
        return values

    def _require_same_tensors(self, outline: Outline, left_out: Collection[str]) -> None:
        """Raises CheckpointError if the files lack a tensor of `outline`, or have one that nothing accounts for."""
        cfg, family, files = outline.cfg, outline.names.family, self._files
        parts = (part for name in outline.file_shapes for part in outline.stored_tensors(name))
        sources = {part.name: files.sources(part.name) for part in parts}
        empty = (name for name, shape in family.zero_tensors(cfg).items() if 0 in shape)
        known = {self._head, *left_out, *empty, *family.copied_tensors(cfg)}.union(*sources.values())
        lacking = {name for name, found in sources.items() if not found}
        unexpected = {
            stored
            for name, stored in files.stored_names.items()
            if name not in known and not name.endswith(family.ignored_tensors)
        }
        for names, fault in ((lacking, "lacks"), (unexpected, "has the unexpected tensor")):
            if names:
                plug_ins = [key for key in LAYER_PLUG_INS if getattr(cfg, key)]
                fix = f"it has no weights for model_cfg.{plug_ins[0]}, so drop one of the two" if plug_ins else None
                raise CheckpointError(
                    f"{KEY}={cfg.pretrained} {fault} {first_few(sorted(names), 1)}",
                    advice=fix or "its weights and its config.json must be of one model",
                )


def fill_from_parts(chunks: Iterable[Chunk], outline: Outline, read: Callable[[Stacked, Box], torch.Tensor]) -> None:
    """Fills each chunk from the Hugging Face tensors that it overlaps. `read` returns a slice of one of those."""
    for chunk in chunks:
        for part in outline.stored_tensors(chunk.name):
            if overlap := part.overlap(chunk.region):
                in_chunk, in_part = overlap
                chunk.values[in_chunk] = read(part, in_part)
