"""The tokenizer record, PREFIX.tokenizer: which tokenizer made a dataset, and the warnings that came up meanwhile.

docs/reference/data.md has the format.
"""

import functools
import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from megatron_pp.config.data import Dropping
from megatron_pp.data.formats.url_file import UrlFile
from megatron_pp.data.formats.url_path import DataPath
from megatron_pp.data.sft.chat_template import digest_of
from megatron_pp.data.sft.default_template import DefaultFormat, template_of
from megatron_pp.errors import DataError
from megatron_pp.storage.retry import retried
from megatron_pp.storage.versioned_json import UnknownVersionError, decode_versioned

if TYPE_CHECKING:
    from megatron_pp.data.tokenize.dataset_writer import Written
    from megatron_pp.data.tokenize.tokenizer import Tokenizer

RECORD_FORMAT_VERSION = 1


class TokenizerRecord(msgspec.Struct):
    """The content of a .tokenizer file."""

    format_version: int
    content_id: str
    """The content id of the tokens. If another tool has overwritten those, it differs, and the record is ignored."""
    tokenizer: str | None
    """The tokenizer's name, as it was typed. It is None if all records were pre-tokenized."""
    vocabulary: str
    """A digest of the base vocabulary."""
    added_tokens: dict[int, str]
    """The tokenizer's added tokens that the data uses."""
    stop_ids: list[int]
    highest_id: int
    notes: dict[str, int]
    tokenizer_path: str | None = None
    """The tokenizer's absolute path, if it was on a disk. Earlier releases wrote no field from here on."""
    vocab_size: int | None = None
    """The size of the tokenizer's vocabulary."""
    files: list[str] = []
    """The ids of the text files that `preprocess` made it from."""
    own_chat_format: DefaultFormat | None = None
    """The default format that the chats were given, if the tokenizer has no chat template."""
    chat_template: str | None = None
    """A digest of the template that rendered its chats."""

    @staticmethod
    def of(written: "Written", tokenizer: "Tokenizer", content_id: str) -> "TokenizerRecord":
        name = tokenizer.source if written.stop_ids or not written.has_given_ids else None
        path = Path(name).expanduser().absolute() if name and name != "bytes" else None
        template = tokenizer.chat_template if written.has_mask and not written.has_given_ids else None
        return TokenizerRecord(
            RECORD_FORMAT_VERSION,
            content_id,
            name,
            _vocabulary_digest(tokenizer),
            {number: token for number, token in tokenizer.added_tokens.items() if written.is_used[number]},
            sorted(written.stop_ids),
            written.highest_id,
            dict(written.notes),
            str(path) if path and path.exists() else None,
            tokenizer.vocab_size if name else None,
            own_chat_format=written.own_chat_format,
            chat_template=template.digest if template else None,
        )

    def to_json(self) -> bytes:
        return json.dumps(msgspec.to_builtins(self), indent=1).encode() + b"\n"

    @staticmethod
    def read(path: DataPath) -> "TokenizerRecord | None":
        """Returns the record in a file, or None if there is no such file."""
        try:
            # A path in the record need not be UTF-8. `json` escapes it as lone surrogates, which msgspec would refuse.
            return decode_versioned(_content_of(path), TokenizerRecord, [RECORD_FORMAT_VERSION], parse=json.loads)
        except FileNotFoundError:
            return None
        except DataError:  # a store's error already says what to do
            raise
        except UnknownVersionError as error:
            raise DataError(
                f"{path} has format version {error.version}, and this release reads {RECORD_FORMAT_VERSION}",
                advice="upgrade megatron_pp",
            ) from None
        except (OSError, ValueError) as error:
            raise DataError(
                f"cannot read {path}, which records the dataset's tokenizer ({error})",
                advice="copy it again, or delete it",
            ) from error

    def mismatch(self, tokenizer: "Tokenizer") -> str | None:
        """Returns how `tokenizer` gives the data's ids another meaning, or None if it does not.

        It may differ in tokens that the data does not use, as a fine-tuned model's tokenizer does.
        """
        if self.tokenizer is None:
            return None
        if self.vocabulary != _vocabulary_digest(tokenizer):
            return "has another vocabulary"
        for number, token in self.added_tokens.items():
            if token != tokenizer.added_tokens.get(number) and tokenizer.base_vocab.get(token) != number:
                return f"does not have {token} as id {number}"
        return None

    def notes_on_template(self, name: str, tokenizer: "Tokenizer", dropping: Dropping) -> list[str]:
        """Checks that the data's chats were rendered with the run's template, which an export will prompt with.

        If they were not, it raises DataError, or returns a note if `dropping` allows that.
        """
        fitting = {self.chat_template}
        if self.own_chat_format:  # an export has that format as its template
            fitting.add(digest_of([template_of(self.own_chat_format, tokenizer.start_text)]))
        has_chats = self.chat_template or self.own_chat_format
        if not has_chats or (tokenizer.chat_template.digest if tokenizer.chat_template else None) in fitting:
            return []
        loss = f"its chats are in the format of {self.tokenizer}, which the run's tokenizer, and so its export, lacks"
        fix = f"set data_cfg.tokenizer={self.tokenizer}, or preprocess the data again"
        return dropping.notes(name, {"template": loss}, fix)

    def require_same_meaning(self, name: str, tokenizer: "Tokenizer") -> None:
        if fault := self.mismatch(tokenizer):
            raise DataError(
                f"{name} was tokenized with {self.tokenizer}, and the run's tokenizer, {tokenizer.source}, {fault}",
                advice="name the first as the tokenizer, or preprocess the data again",
            )


def _content_of(path: DataPath) -> bytes:
    if isinstance(path, Path):
        return retried(path.read_bytes)
    file = UrlFile(path)
    return file.read(0, file.size)


def first_mismatch(records: Iterable[TokenizerRecord], tokenizer: "Tokenizer") -> tuple[TokenizerRecord, str] | None:
    """Returns the first record whose ids mean other tokens to `tokenizer`, and a description of the difference."""
    return next(((record, fault) for record in records if (fault := record.mismatch(tokenizer))), None)


def require_one_tokenizer(records: Mapping[str, TokenizerRecord], tokenizer: "Tokenizer | None") -> None:
    """Raises DataError unless the records, keyed by dataset name, agree with `tokenizer`, or else with each other."""
    named = {name: record for name, record in records.items() if record.tokenizer is not None}
    first = next(iter(named), "")
    for name, record in named.items():
        if tokenizer is not None:
            record.require_same_meaning(name, tokenizer)
        elif record.vocabulary != named[first].vocabulary:
            raise DataError(
                f"{first} was tokenized with {named[first].tokenizer}, and {name} with {record.tokenizer}, which has "
                "another vocabulary",
                advice="preprocess one of them again",
            )


@functools.lru_cache(1)
def _vocabulary_digest(tokenizer: "Tokenizer") -> str:
    vocab = tokenizer.base_vocab
    return hashlib.sha256(
        json.dumps([sorted(vocab, key=vocab.__getitem__), sorted(vocab.values())]).encode()
    ).hexdigest()
