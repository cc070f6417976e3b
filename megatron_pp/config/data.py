"""What to train on."""

import datetime
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, NamedTuple

from megatron_pp.config.schema.amounts import Paths, Tokens
from megatron_pp.config.schema.identity import same_curve
from megatron_pp.config.schema.keys import Count, Fraction, Positive
from megatron_pp.config.schema.limits import Length
from megatron_pp.config.schema.origins import Section
from megatron_pp.config.schema.plugins import PlugIn
from megatron_pp.errors import ConfigError, DataError
from megatron_pp.utils.urls import is_url, without_credentials

BUILTIN_CORPUS = "builtin:python"
EVERYTHING = "all"
"""The name under `allow_dropping` that stands for every other."""
ALLOW_CHANGES = "data_cfg.allow_changed_data"
_KEYS_FOR_ANY_SOURCE = ("source", "seq_len", "tokenizer", "validation", "allow_changed_data", "template_date")
_KEYS_FOR_READING = ("text_key", "cache_dir", "prompt_key", "response_key", "token_dtype")
_KEYS_FOR_URLS = ("url_cache_gb", "url_retry_minutes")
_LAST_TRY_SECONDS = 30.0
"""The last pause and request may end this long after `url_retry_minutes` are spent."""


class Dropping(NamedTuple):
    """What the user allows to be left out of a chat. It decides between a refusal and a warning, and no token."""

    names: tuple[str, ...] = ()
    setting_format: str = "data_cfg.allow_dropping=[{}]"
    """How messages spell the setting."""

    def notes(self, where: str, losses: Mapping[str, str], fix: str, cause: str = "") -> list[str]:
        """Returns a sentence for each of `losses`, begun with `cause`. Raises DataError unless all are allowed."""
        allowed = {name.lower() for name in self.names}
        if refused := [name for name in losses if name not in allowed and EVERYTHING not in allowed]:
            setting = self.setting_format.format(",".join([*self.names, *refused]))
            problem = ", and ".join(dict.fromkeys(losses[name] for name in refused))
            raise DataError(f"{where}: {cause}{problem}", advice=f"{fix}, or allow that with {setting}")
        return [cause + loss for loss in dict.fromkeys(losses.values())]


class RecordKeys(NamedTuple):
    """The fields that the user named, and what else decides how a record is read."""

    text: str | None = "text"
    prompt: str | None = None
    response: str | None = None
    setting_format: str = "data_cfg.{}_key"
    """How messages spell the setting for each of the above."""
    dropping: Dropping = Dropping()
    variables: tuple[str, ...] = ()
    """The names that the chat template reads. A record's field of such a name is handed to it."""

    @property
    def named(self) -> tuple[str | None, ...]:
        return self.text, self.prompt, self.response

    def setting(self, role: str) -> str:
        return self.setting_format.format(role)

    def validate(self) -> None:
        if (self.prompt or self.response) and self.text not in (None, "text"):
            pair = self.setting("prompt" if self.prompt else "response")
            raise ConfigError(f"{self.setting('text')} has no effect beside {pair}", advice="drop one of the two")


@dataclass
class DataPlugIn(PlugIn):
    """Supplies a run's samples, in place of `data_cfg.paths`."""

    def build(self, seq_len: int, seed: int, tokenizer: Any) -> Any:
        """Returns a `DataSource`, the same on every rank.

        `tokenizer` is the `Tokenizer` that `data_cfg.tokenizer` names, else the starting model's, else bytes.
        """
        raise NotImplementedError


@dataclass(kw_only=True)
class DataPhase(Section):
    """A change of the data partway through a run. Give one of the two starts. What is unset stays as it was."""

    # Start
    start_step: Count | None = None
    """Its first step."""
    start_tokens: Tokens | None = None
    """It begins after the step that reaches this many tokens."""

    # Changes
    paths: Paths | None = None
    """As data_cfg.paths. A source that was used before goes on from where it stood."""
    weights: list[Positive] | None = None
    """As data_cfg.weights. New paths without weights are blended by their sizes."""
    seq_len: Length | None = None
    """Tokens in a sequence."""


@dataclass(kw_only=True)
class DataConfig(Section):
    """A weighted blend of datasets, packed to sequences of one length."""

    # Datasets and blending
    paths: list[str] = field(default_factory=lambda: [BUILTIN_CORPUS])
    """Token files, also at URLs; text, JSON, CSV, Parquet or Arrow files; folders or globs; or builtin:python."""
    weights: list[Positive] | None = None
    """Share of the samples that each path gives. Unset is in proportion to their sizes."""
    seq_len: Length = 512
    """Tokens in a sequence."""
    phases: list[DataPhase] | None = None
    """The phases after the first, which the keys above describe, as in '[{start_tokens: 280B, seq_len: 32768}]'."""
    allow_changed_data: bool = same_curve(False)
    """Lets a resume go on with data that was edited, although samples may then repeat."""

    # Validation
    val_fraction: Fraction = 0.01
    """Share of each dataset, from its end, held out when a run first meets it. With 0 there is no val_loss."""
    validation: dict[str, Paths] | None = same_curve(None)
    """Named sets that each evaluation scores, as in '{web: [a.jsonl], code: [b]}', or validation.web=a.jsonl."""

    # Reading and tokenizing
    tokenizer: str | None = None
    """bytes, or a Hugging Face name, folder or tokenizer file. Unset is the weights', the data's, else bytes."""
    text_key: str | None = "text"
    """The field of a record that holds its text or its messages. Unset reads only chats and prompt/response pairs."""
    prompt_key: str | None = None
    """The field of a record that holds its prompt. Unset tries the usual names."""
    response_key: str | None = None
    """The field of a record that holds its response, which alone is trained on. Unset tries the usual names."""
    token_dtype: Literal["uint16", "uint32"] | None = None
    """The type of the ids in token files that do not state it, such as a .bin with no index."""

    # Chats for SFT
    long_chats: Literal["refuse", "drop", "truncate"] = "refuse"
    """What becomes of a chat longer than seq_len: it stops the run at its start, is left out, or loses its end."""
    allow_dropping: list[str] | None = same_curve(None)
    """What may be left out of a chat, such as reasoning, system or tools, or all. Any other loss stops the run."""
    template_date: str | None = None
    """The day, as 2026-01-31, that a chat template prints as today. Unset is the day on which the run began."""

    # Caches and object stores
    cache_dir: str | None = same_curve(None)
    """Where tokenized text and ranges from URLs are kept. Unset is megatron_pp under $XDG_CACHE_HOME or ~/.cache."""
    url_cache_gb: Positive = same_curve(16.0)
    """The most that a node keeps in cache_dir of token files that are read from URLs."""
    url_retry_minutes: Positive = same_curve(5.0)
    """When the store of a token file has not answered for this long, the run saves and stops."""

    # Plug-ins
    source: DataPlugIn | None = None
    """A plug-in that supplies the samples, in place of paths. The keys for reading files then do not apply to it."""

    @property
    def reads_urls(self) -> bool:
        return any(is_url(path) for _, path in self.named_paths())

    @property
    def longest_url_wait(self) -> float:
        """The seconds for which a step may wait for its batch: the retries, a last pause and a last request."""
        return 60 * self.url_retry_minutes + _LAST_TRY_SECONDS

    def require_retries_within(self, step_timeout: float | None) -> None:
        """Else the watchdog would end the job, unsaved, while it waits for a store."""
        if self.reads_urls and step_timeout and self.longest_url_wait >= step_timeout:
            raise ConfigError(
                f"with data_cfg.url_retry_minutes={self.url_retry_minutes:g} a step may wait {self.longest_url_wait:g} "
                f"s for its data, and trainer_cfg.step_timeout={step_timeout:g} would end the job first, with nothing "
                "saved",
                advice="lower the first, or raise the second",
            )

    def by_phase(self) -> list["DataConfig"]:
        """For each phase, from the first, the config of a run that has only that phase."""
        configs = [replace(self, phases=None)]
        for phase in self.phases or ():
            last = configs[-1]
            weights = phase.weights if phase.paths is not None or phase.weights is not None else last.weights
            paths = last.paths if phase.paths is None else phase.paths
            configs.append(replace(last, paths=paths, weights=weights, seq_len=phase.seq_len or last.seq_len))
        return configs

    def named_paths(self) -> list[tuple[str, str]]:
        """Every path of the run, after the key that names it."""
        lists = {f"{phase_key(n)}.paths": it.paths for n, it in enumerate([self, *(self.phases or ())])}
        lists |= {validation_key(name): paths for name, paths in (self.validation or {}).items()}
        return [(key, path) for key, paths in lists.items() for path in paths or ()]

    def absolute_path(self, number: int) -> str:
        """Returns one of `paths` as a checkpoint records it."""
        path = self.paths[number]
        if path == BUILTIN_CORPUS or is_url(path):
            return without_credentials(path)
        return os.path.abspath(os.path.expanduser(path))

    def reading(self) -> dict[str, Any]:
        """Those keys that decide how a file is read, and that are not at their defaults."""
        values = {key: getattr(self, key) for key in _KEYS_FOR_READING}
        return {key: value for key, value in values.items() if value != getattr(DataConfig, key)}

    def record_keys(self, is_strict: bool = True) -> RecordKeys:
        """A run that an earlier release began is not `is_strict`, and goes on with what a new run would refuse."""
        dropping = Dropping(tuple(self.allow_dropping or ()) if is_strict else (EVERYTHING,))
        return RecordKeys(self.text_key, self.prompt_key, self.response_key, dropping=dropping)

    def validate(self) -> None:
        if self.source is not None:
            self._refuse_keys_for_files(self.source)
        self.record_keys().validate()
        template_day(self.template_date)
        for number, cfg in enumerate(self.by_phase()):
            key = phase_key(number)
            if not cfg.paths:
                raise ConfigError(f"{key}.paths is empty", advice="name at least one dataset")
            if cfg.weights is not None and len(cfg.weights) != len(cfg.paths):
                raise ConfigError(
                    f"{key}.weights has {len(cfg.weights)} entries for {len(cfg.paths)} paths",
                    advice="give one for each",
                )
        for number, phase in enumerate(self.phases or (), 1):
            if (phase.paths, phase.weights, phase.seq_len) == (None, None, None):
                raise ConfigError(f"{phase_key(number)} changes nothing", advice="give it paths, weights or a seq_len")
        for name, paths in (self.validation or {}).items():
            require_name_of_a_set(name, "data_cfg.validation")
            if not paths:
                raise ConfigError(f"{validation_key(name)} is empty", advice="name at least one dataset")

    def _refuse_keys_for_files(self, source: DataPlugIn) -> None:
        used = [*_KEYS_FOR_ANY_SOURCE]
        if self.validation:  # its sets are read from files
            used += [*_KEYS_FOR_READING, *_KEYS_FOR_URLS, "long_chats", "allow_dropping"]
        for key in fields(unset := DataConfig()):
            if key.name not in used and getattr(self, key.name) != getattr(unset, key.name):
                raise ConfigError(
                    f"data_cfg.{key.name} has no effect, since data_cfg.source ({source.tag}) supplies the samples",
                    advice="drop one of the two",
                )


def template_day(text: str | None, key: str = "data_cfg.template_date") -> datetime.date:
    """Returns the day that `text` names, or today."""
    try:
        return datetime.date.today() if text is None else datetime.date.fromisoformat(text)
    except ValueError:
        raise ConfigError(f"{key}={text} is not a day", advice="write it as 2026-01-31") from None


def phase_key(number: int) -> str:
    """What messages call a phase. The first is number 0."""
    return f"data_cfg.phases.{number - 1}" if number else "data_cfg"


def validation_key(name: str) -> str:
    return f"data_cfg.validation.{name}"


def require_name_of_a_set(name: str, key: str) -> None:
    if not re.fullmatch(r"[\w.-]+", name):
        raise ConfigError(f"{key} has the name {name!r}", advice="use letters, digits, dots, dashes and underscores")
