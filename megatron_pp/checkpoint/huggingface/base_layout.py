"""The layout of a base's files: the names, stacking and dtypes of its tensors, and those that our model lacks.

An export follows this layout, so that it can replace the base. Besides the model's own tensors, it may hold:

- carried tensors, which the run never loaded and which are taken from the base's files, such as a vision tower or
  multi-token prediction (MTP) layers;
- copies of the trained embedding and head, which some families repeat in each MTP layer;
- unused tensors, which no loader reads, such as rotary frequencies.
"""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from megatron_pp.checkpoint.base_record import BaseRecord
from megatron_pp.checkpoint.weight_files import FLOAT_DTYPES, SCALE_SUFFIX
from megatron_pp.config.mtp import MTPConfig
from megatron_pp.families.base_config import prediction_layers_in
from megatron_pp.families.registry import text_config
from megatron_pp.model.decoder import TIED_WEIGHT
from megatron_pp.outline import Outline


class BaseLayout:
    """Tells an export how the base stores each tensor. Without a record, the layout is the family's default.

    Its methods take a tensor's name as the family's files spell it.
    """

    def __init__(
        self,
        outline: Outline,
        config: Mapping[str, Any] | None = None,
        record: BaseRecord | None = None,
        text_only: bool = False,
    ) -> None:
        self._outline, self._record, self._text_only = outline, record or BaseRecord(), text_only
        self._family = family = outline.names.family
        self._stored = {family.loaded_name(name): name for name in self._record.dtypes}
        self._usual_dtype = FLOAT_DTYPES.get(self._record.usual_dtype)
        # Each MTP layer is held as the list of its tensors' names.
        self._base_mtp_layers = (
            prediction_layers_in(*text_config(config), self._stored) if config and self._stored else []
        )
        self._is_resized = bool(
            config and self._stored and text_config(config)[1]["vocab_size"] != outline.cfg.vocab_size
        )
        self._own_mtp_count = len(family.stored_mtp_layers(outline.cfg))
        keeps_the_others = not text_only and not outline.cfg.value_head  # a model without an LM head has no use for MTP
        self._carried_mtp_layers = self._base_mtp_layers[self._own_mtp_count :] if keeps_the_others else []

    @property
    def prediction_layers(self) -> int | None:
        """The number of MTP layers in an export, or None if they are those that the base has."""
        count = self._own_mtp_count + len(self._carried_mtp_layers)
        return None if self.keeps_all_of_base and count == len(self._base_mtp_layers) else count

    @property
    def keeps_all_of_base(self) -> bool:
        """Whether the export takes over the parts of the base that the run did not load."""
        return bool(self._stored) and not self._text_only

    @functools.cached_property
    def carried(self) -> list[str]:
        """The stored names of the tensors that come from the base's files, without the scales of FP8 weights."""
        names = [name for layer in self._carried_mtp_layers for name in layer if name not in self.copies]
        if not self._text_only:
            names += [name for name in self._stored if name.startswith(self._family.other_modalities)]
        return [self._stored[name] for name in names if not name.endswith(SCALE_SUFFIX)]

    @property
    def unused(self) -> list[str]:
        """The tensors of the base that no loader reads, such as rotary frequencies."""
        names = (name for name in self._record.dtypes if name.endswith(self._family.ignored_tensors))
        return [] if self._text_only else sorted(set(names) - set(self.carried))

    @functools.cached_property
    def copies(self) -> dict[str, str]:
        """The tensors that repeat the embedding or the head, with the parameter that each repeats."""
        cfg, names = self._outline.cfg, self._outline.names
        copies = {name: source for name, source in self._family.copied_tensors(cfg).items() if not self.omits(name)}
        for name, source in self._possible_copies.items():
            # An MTP layer may have an embedding or a head of its own. It keeps that, unless the vocabulary was resized.
            if self._is_resized or self._record.are_alike(self._stored[name], self._original_of(source)):
                copies[name] = source
        if cfg.tie_embeddings and (head := f"{names.head}.weight") in self._stored:
            copies[head] = TIED_WEIGHT
        return {name: source for name, source in copies.items() if source in self._outline.shapes}

    @property
    def without_digests(self) -> list[str]:
        """The tensors that must be compared to find the `copies`, and of which the record has no digest."""
        pairs = ((self._stored[name], self._original_of(source)) for name, source in self._possible_copies.items())
        return sorted({name for pair in pairs for name in pair} - self._record.digests.keys())

    def has(self, name: str) -> bool:
        return self._family.loaded_name(name) in self._stored

    def omits(self, name: str) -> bool:
        """Returns whether the base is known to do without a tensor, in a layer that it has."""
        return bool(self._stored) and not self.has(name) and self._own_mtp_count <= len(self._base_mtp_layers)

    def name_of(self, name: str) -> str:
        """Returns the base's spelling. A tensor that the base lacks gets the prefix of the base's text model."""
        loaded = self._family.loaded_name(name)
        theirs, ours = self._text_prefixes
        if self._text_only and theirs != ours:
            return name
        if loaded in self._stored:
            return self._stored[loaded]
        is_outside = name.startswith(self._family.outer_names["value_head"]) or not name.startswith(ours)
        return name if is_outside else theirs + name.removeprefix(ours)

    def dtype_of(self, name: str, dtype: torch.dtype) -> torch.dtype:
        """Returns `dtype`, unless the base keeps this tensor in another dtype than its others."""
        own = self.dtype_in_base(name)
        is_special = own != self._usual_dtype and (own == torch.float32 or dtype == self._usual_dtype)
        return own if own and is_special else dtype

    def dtype_in_base(self, name: str) -> torch.dtype | None:
        """Returns a tensor's dtype in the base, or None if it is quantized or the base lacks it."""
        stored = self._stored.get(self._family.loaded_name(name), "")
        return FLOAT_DTYPES.get(self._record.dtypes.get(stored, ""))

    @functools.cached_property
    def _possible_copies(self) -> dict[str, str]:
        """The embeddings and heads in the carried MTP layers, with the parameter that each may repeat."""
        if not self._carried_mtp_layers:
            return {}
        with_all = replace(self._outline.cfg, mtp=MTPConfig(num_layers=len(self._base_mtp_layers)))
        carried = {name for layer in self._carried_mtp_layers for name in layer}
        return {name: source for name, source in self._family.copied_tensors(with_all).items() if name in carried}

    def _original_of(self, source: str) -> str:
        """Returns the base's name for our embedding or head."""
        embedding = f"{self._outline.names.embedding}.weight"
        head = f"{self._outline.names.head}.weight"
        return self._stored[head if source != TIED_WEIGHT and head in self._stored else embedding]

    @functools.cached_property
    def _text_prefixes(self) -> tuple[str, str]:
        """The prefix of the text model's names in the base, and the prefix that a text-only model has in its place."""
        ours = f"{self._outline.names.embedding}.weight"
        theirs = self._stored.get(self._family.loaded_name(ours), ours)
        their_words, our_words = theirs.split("."), ours.split(".")
        while their_words and our_words and their_words[-1] == our_words[-1]:
            del their_words[-1], our_words[-1]
        return ".".join([*their_words, ""]), ".".join([*our_words, ""])
