"""The data loader for a custom dataset (`data_cfg.source`): it shuffles, checks and batches the user's samples."""

import contextlib
import copy
import hashlib
from collections.abc import Callable, Container, Mapping, Sequence, Sized
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from megatron_pp.config.data import DataConfig
from megatron_pp.config.schema.user_code import explaining_user_errors
from megatron_pp.data.loader.blended_dataset import fix_template_date
from megatron_pp.data.loader.loader_state import LoaderState
from megatron_pp.data.loader.sample_order import shuffled
from megatron_pp.data.tokenize.encoding import ChatFormat
from megatron_pp.data.tokenize.tokenizer import Tokenizer, load_tokenizer
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.errors import ConfigError, DataError
from megatron_pp.kernels.loss.cross_entropy import NO_TARGET
from megatron_pp.model.micro_batch import MicroBatch
from megatron_pp.model.modules.pack import PADDING
from megatron_pp.utils.seeds import derive_seed

_PADDED_WITH = {"targets": NO_TARGET, "document_ids": PADDING}
_SAMPLES_IN_FINGERPRINT = 16


@dataclass
class DataSource:
    """What `DataPlugIn.build` returns.

    A sample is a dict with `input_ids`, of at most `seq_len` tokens. Any other key has one number for each token, or
    a single number. The same sample number must always give the same sample.
    """

    train: Sequence[Mapping[str, Any]] | Callable[[int], Mapping[str, Any]]
    """A list or map-style dataset, which is shuffled in each epoch; or, for endless data, a function of 0, 1, 2..."""
    validation: Sequence[Mapping[str, Any]] = ()
    """A list or map-style dataset, which is read from its start."""
    vocab_size: int | None = None
    """The size of the vocabulary. If it is unset, the model's is used, and failing that the tokenizer's."""
    tokenizer: Tokenizer | None = None
    """The tokenizer that `build` was given, if it made the ids. It is saved with the weights, to generate and export.
    """
    chat_format: ChatFormat | None = None
    """The format that `read_preference_pairs` returned, so that an exported model stops where the answers do. If it is
    unset, the model stops at the end token."""


class PlugInData:
    """The counterpart of `Corpus` for a plug-in. Every rank builds one, and an error on any rank is raised on all."""

    def __init__(
        self, cfg: DataConfig, vocab_size: int | None, seed: int, mesh: Mesh, loader_state: LoaderState
    ) -> None:
        assert cfg.source is not None
        self.name = f"data_cfg.source ({cfg.source.tag})"
        self.loader_state = loader_state
        self._seq_len = cfg.seq_len
        self._seed = loader_state.seed_of_order(seed)
        self._mesh = mesh
        date = fix_template_date(loader_state, cfg, mesh)
        with mesh.sync_errors():
            tokenizer = load_tokenizer(cfg.tokenizer, template_date=date)
            with explaining_user_errors(f"build() of {self.name}", DataError):
                # `build` runs on a copy, so that attributes which it sets stay out of the config.
                self._source = source = copy.deepcopy(cfg.source).build(cfg.seq_len, seed, tokenizer)
                self._require_usable(source, tokenizer)
                self.train_samples = len(source.train) if _is_dataset(source.train) else None
                """The number of training samples, or None for endless data."""
                self.validation_samples = len(source.validation)
            if self.train_samples == 0:
                raise DataError(f"{self.name} has no training samples", advice="give it at least one")
            self.tokenizer = tokenizer if cfg.tokenizer else source.tokenizer
            self.chat_format = source.chat_format or ChatFormat(frozenset([tokenizer.end_id] if self.tokenizer else []))
            self.vocab_size = self._choose_vocab_size(vocab_size)
            self._keys: list[str] | None = None
            self.fingerprint = self._fingerprint()
            """A digest of the number of training samples and of a few of them."""
            is_repeatable = self._fingerprint() == self.fingerprint
        fingerprint_of_rank_0 = mesh.broadcast_object(self.fingerprint)
        with mesh.sync_errors():
            if not is_repeatable or self.fingerprint != fingerprint_of_rank_0:
                raise DataError(
                    f"{self.name} gives other samples {'on another rank' if is_repeatable else 'when asked again'}",
                    advice="draw random numbers only from a generator that is seeded by the seed and the sample's "
                    "number, and give all ranks the same files",
                )

    def _require_usable(self, source: object, tokenizer: Tokenizer) -> None:
        if not isinstance(source, DataSource):
            raise ConfigError(
                f"build() of {self.name} returned {type(source).__name__}", advice="return a megatron_pp.DataSource"
            )
        if not (_is_dataset(source.train) or callable(source.train)):
            raise ConfigError(
                f"train of {self.name} is a {type(source.train).__name__}, which a resume cannot enter in the middle",
                advice="give a list, a dataset with __len__ and __getitem__, or a function of the sample's number",
            )
        if not _is_dataset(source.validation):
            raise ConfigError(
                f"validation of {self.name} is a {type(source.validation).__name__}",
                advice="give a list, or a dataset with __len__ and __getitem__",
            )
        if source.vocab_size is not None and (type(source.vocab_size) is not int or source.vocab_size < 1):
            raise ConfigError(f"vocab_size of {self.name} is {source.vocab_size!r}", advice="give a positive int")
        if source.tokenizer not in (None, tokenizer):
            raise ConfigError(
                f"the tokenizer of {self.name} is not the one that build() was given",
                advice="name yours in data_cfg.tokenizer, and pass that argument on",
            )

    def _choose_vocab_size(self, of_model: int | None) -> int:
        of_source = self._source.vocab_size
        if of_model and of_source and of_source > of_model:
            raise DataError(
                f"{self.name} has a vocabulary of {of_source:,}, beyond model_cfg.vocab_size={of_model}",
                advice="raise that, or use other data",
            )
        if size := of_model or of_source or (self.tokenizer and self.tokenizer.vocab_size):
            return size
        raise ConfigError(
            f"{self.name} does not say how large its vocabulary is",
            advice="give its DataSource a vocab_size or a tokenizer, or set model_cfg.vocab_size",
        )

    def has_fingerprint(self, fingerprints: Container[str], seq_len: int) -> bool:
        """Returns whether these samples have one of the `fingerprints`, once they are padded to `seq_len`."""
        if self.fingerprint in fingerprints:
            return True
        repadded = copy.copy(self)
        repadded._seq_len = seq_len
        with contextlib.suppress(DataError):
            return repadded._fingerprint() in fingerprints
        return False

    def _fingerprint(self) -> str:
        count = self.train_samples or _SAMPLES_IN_FINGERPRINT
        digest = hashlib.sha256(repr(self.train_samples).encode())
        for index in torch.linspace(0, count - 1, _SAMPLES_IN_FINGERPRINT, dtype=torch.float64).long().unique():
            row = self._row("train", int(index))
            digest.update(repr([(key, row[key].tolist()) for key in sorted(row)]).encode())
        return digest.hexdigest()[:32]

    def train_batch(self, consumed: int, global_size: int, micro_size: int) -> list[dict[str, Tensor]]:
        """Returns this data-parallel rank's micro-batches of the global batch that follows `consumed` samples."""
        share = self._mesh.share_of(range(consumed, consumed + global_size))
        return self._micro_batches("train", [self.index_of(sample) for sample in share], micro_size)

    def validation_batches(
        self, count: int, global_size: int, micro_size: int, sample: int = 0
    ) -> list[list[dict[str, Tensor]]]:
        """Returns this data-parallel rank's share of up to `count` global batches, which do not depend on `sample`."""
        mesh = self._mesh
        chosen = range(min(self.validation_samples, count * global_size))
        return [
            self._micro_batches("validation", chosen[start : start + global_size][mesh.dp_rank :: mesh.dp], micro_size)
            for start in chosen[::global_size]
        ]

    def index_of(self, sample: int) -> int:
        """Returns the index in the source of the run's sample number `sample`."""
        if self.train_samples is None:
            return self.loader_state.first_index + sample
        epoch, place = divmod(sample, self.train_samples)
        return shuffled(place, self.train_samples, derive_seed(self._seed, "data", epoch))

    def _micro_batches(self, split: str, indices: Sequence[int], size: int) -> list[dict[str, Tensor]]:
        rows = [self._row(split, index) for index in indices]
        return [
            {key: torch.stack([row[key] for row in rows[start : start + size]]) for key in rows[start]}
            for start in range(0, len(rows), size)
        ]

    def _row(self, split: str, index: int) -> dict[str, Tensor]:
        """Returns one sample of the "train" or "validation" split, checked and padded."""
        name = f"{split} sample {index} of {self.name}"
        samples = getattr(self._source, split)
        with explaining_user_errors(name, DataError):
            sample = samples[index] if _is_dataset(samples) else samples(index)
        try:
            row = _padded_row(sample, self._seq_len, self.vocab_size)
        except DataError as error:
            raise DataError(f"{name}: {error.problem}", advice=error.advice) from None
        # The keys are compared with the first sample's, not with a neighbour's, so that the micro-batch size does not
        # decide what passes.
        keys = sorted(f"{key} (one number)" if value.ndim == 0 else key for key, value in row.items())
        self._keys = self._keys or keys
        if keys != self._keys:
            raise DataError(
                f"{name} has {', '.join(keys)}, and train sample 0 has {', '.join(self._keys)}",
                advice="give every sample the same keys",
            )
        return row


def _is_dataset(samples: object) -> bool:
    return isinstance(samples, Sized) and hasattr(samples, "__getitem__") and not isinstance(samples, str | Mapping)


def _padded_row(sample: object, seq_len: int, vocab_size: int) -> dict[str, Tensor]:
    """Checks a sample, fills in its targets and document ids, and pads every sequence to `seq_len`."""
    if not isinstance(sample, Mapping) or "input_ids" not in sample:
        found = f"has the keys {list(sample)}" if isinstance(sample, Mapping) else f"is a {type(sample).__name__}"
        raise DataError(f"it {found}", advice="give a dict with input_ids")
    row = {key: _as_tensor(key, value) for key, value in sample.items()}
    shape = row["input_ids"].shape
    if len(shape) != 1 or not 0 < shape[0] <= seq_len:
        raise DataError(
            f"input_ids has the shape {list(shape)}",
            advice=f"give one sequence of 1 to data_cfg.seq_len={seq_len} tokens",
        )
    for key, value in row.items():
        if value.ndim and value.shape != shape:
            raise DataError(
                f"{key} has the shape {list(value.shape)}",
                advice=f"give one number for each of the {shape[0]} tokens, or a single number",
            )
    checked = MicroBatch.check({key: value[None] for key, value in row.items()}, vocab_size)
    row |= {key: getattr(checked, key)[0] for key in ("input_ids", "targets", "document_ids")}
    padding = (0, seq_len - shape[0])
    return {
        key: torch.nn.functional.pad(value, padding, value=_PADDED_WITH.get(key, 0)) if value.ndim else value
        for key, value in row.items()
    }


def _as_tensor(key: object, value: Any) -> Tensor:
    if not isinstance(key, str):
        raise DataError(f"it has the key {key!r}", advice="use text as keys")
    try:
        # torch.tensor copies, so that read-only arrays, such as a tokenizer's or a memory map's, are fine.
        return value.detach().cpu() if isinstance(value, Tensor) else torch.tensor(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise DataError(f"{key} is not made of numbers ({error})", advice="convert it, or leave it out") from None
