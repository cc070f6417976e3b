"""What to train on."""

from dataclasses import dataclass, field, fields
from typing import Any, Literal, NamedTuple

from megatron_pp.config.plugins import PlugIn
from megatron_pp.config.schema import Count, Fraction, Positive
from megatron_pp.errors import ConfigError

BUILTIN_CORPUS = "builtin:python"
_KEYS_FOR_ANY_SOURCE = ("source", "seq_len", "tokenizer")


class RecordKeys(NamedTuple):
    """The fields that the user named."""

    text: str | None = "text"
    prompt: str | None = None
    response: str | None = None
    setting_format: str = "data_cfg.{}_key"
    """How messages spell the setting for each of the above."""

    def setting(self, role: str) -> str:
        return self.setting_format.format(role)

    def validate(self) -> None:
        if (self.prompt or self.response) and self.text not in (None, "text"):
            pair = self.setting("prompt" if self.prompt else "response")
            raise ConfigError(f"{self.setting('text')} has no effect beside {pair}; drop one of the two")


@dataclass
class DataPlugIn(PlugIn):
    """Supplies a run's samples, in place of `data_cfg.paths`."""

    def build(self, seq_len: int, seed: int, tokenizer: Any) -> Any:
        """Returns a `DataSource`, the same on every rank.

        `tokenizer` is the `Tokenizer` that `data_cfg.tokenizer` names, else the starting model's, else bytes.
        """
        raise NotImplementedError


@dataclass
class DataConfig:
    """A weighted blend of datasets, packed to sequences of one length."""

    paths: list[str] = field(default_factory=lambda: [BUILTIN_CORPUS])
    """Token files; text, JSON, CSV, Parquet or Arrow files; folders or globs of either; or builtin:python."""
    weights: list[Positive] | None = None
    """Share of the samples that each path gives. Unset is in proportion to their sizes."""
    tokenizer: str | None = None
    """bytes, or a Hugging Face name, folder or tokenizer file. Unset is the starting model's, else bytes."""
    seq_len: Count = 512
    """Tokens in a sequence."""
    val_fraction: Fraction = 0.01
    """Share of each path, from its end, held out for validation. 0 turns evaluation off."""
    text_key: str | None = "text"
    """The field of a record that holds its text or its messages. Unset reads only chats and prompt/response pairs."""
    cache_dir: str | None = None
    """Where tokenized text is kept. Unset is megatron_pp under $XDG_CACHE_HOME or ~/.cache."""
    prompt_key: str | None = None
    """The field of a record that holds its prompt. Unset tries the usual names."""
    response_key: str | None = None
    """The field of a record that holds its response, which alone is trained on. Unset tries the usual names."""
    token_dtype: Literal["uint16", "uint32"] | None = None
    """The type of the ids in token files that do not state it, such as a .bin with no index."""
    source: DataPlugIn | None = None
    """A plug-in that supplies the samples, in place of paths. Of the other keys only seq_len and tokenizer apply."""

    def record_keys(self) -> RecordKeys:
        return RecordKeys(self.text_key, self.prompt_key, self.response_key)

    def validate(self) -> None:
        if self.source is not None:
            self._refuse_keys_for_files(self.source)
        self.record_keys().validate()
        if not self.paths:
            raise ConfigError("data_cfg.paths is empty; name at least one dataset")
        if self.weights is not None and len(self.weights) != len(self.paths):
            raise ConfigError(
                f"data_cfg.weights has {len(self.weights)} entries for {len(self.paths)} paths; give one for each"
            )

    def _refuse_keys_for_files(self, source: DataPlugIn) -> None:
        for key in fields(unset := DataConfig()):
            if key.name not in _KEYS_FOR_ANY_SOURCE and getattr(self, key.name) != getattr(unset, key.name):
                raise ConfigError(
                    f"data_cfg.{key.name} has no effect, since data_cfg.source ({source.tag}) supplies the samples; "
                    "drop one of the two"
                )
