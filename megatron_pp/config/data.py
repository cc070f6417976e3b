"""Configures the training data: datasets and their blend, phases, validation, tokenizing and SFT chats."""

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
"""In `allow_dropping`, this name allows everything to be dropped."""
ALLOW_CHANGES = "data_cfg.allow_changed_data"
_KEYS_FOR_ANY_SOURCE = ("source", "seq_len", "tokenizer", "validation", "allow_changed_data", "template_date")
_KEYS_FOR_READING = ("text_key", "cache_dir", "prompt_key", "response_key", "token_dtype")
_KEYS_FOR_URLS = ("url_cache_gb", "url_retry_minutes")
_LAST_TRY_SECONDS = 30.0
"""The last pause and request may end this long after `url_retry_minutes` are spent."""


class Dropping(NamedTuple):
    """This lists the content, such as reasoning or tools, that the user allows a chat template to drop.

    It only decides between an error and a warning, and never changes a token.
    """

    names: tuple[str, ...] = ()
    setting_format: str = "data_cfg.allow_dropping=[{}]"
    """The format in which messages spell the setting."""

    def notes(self, where: str, losses: Mapping[str, str], fix: str, cause: str = "") -> list[str]:
        """Returns a warning for each of `losses`, which map a kind of dropped content to its description.

        Each warning begins with `cause`. Raises DataError unless all of the kinds are allowed.
        """
        allowed = {name.lower() for name in self.names}
        if refused := [name for name in losses if name not in allowed and EVERYTHING not in allowed]:
            setting = self.setting_format.format(",".join([*self.names, *refused]))
            problem = ", and ".join(dict.fromkeys(losses[name] for name in refused))
            raise DataError(f"{where}: {cause}{problem}", advice=f"{fix}, or allow that with {setting}")
        return [cause + loss for loss in dict.fromkeys(losses.values())]


class RecordKeys(NamedTuple):
    """These say how a record is read, chiefly which of its fields hold the text, the prompt and the response."""

    text: str | None = "text"
    prompt: str | None = None
    response: str | None = None
    setting_format: str = "data_cfg.{}_key"
    """The format in which messages spell the settings for the three fields above."""
    dropping: Dropping = Dropping()
    variables: tuple[str, ...] = ()
    """The variables that the chat template reads. A record's field of such a name is passed to the template."""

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
    """A phase changes the data mixture or the sequence length partway through a run.

    Give either `start_step` or `start_tokens`. Whatever a phase leaves unset stays as it was.
    """

    # Start
    start_step: Count | None = None
    """The first step of the phase."""
    start_tokens: Tokens | None = None
    """The phase begins after the step that reaches this many tokens."""

    # Changes
    paths: Paths | None = None
    """The datasets of the phase, as in data_cfg.paths. A dataset that was used before continues where it stopped."""
    weights: list[Positive] | None = None
    """The blend weights of the phase, as in data_cfg.weights. New paths without weights are blended by their sizes."""
    seq_len: Length | None = None
    """The sequence length of the phase, in tokens."""


@dataclass(kw_only=True)
class DataConfig(Section):
    """The training data is a weighted blend of datasets, packed into sequences of one length."""

    # Datasets and blending
    paths: list[str] = field(default_factory=lambda: [BUILTIN_CORPUS])
    """The datasets: token files (also at URLs); text, JSON, CSV, Parquet or Arrow files; folders or globs; or
    builtin:python."""
    weights: list[Positive] | None = None
    """The blend weights: the share of the samples that each path gives. Unset blends the paths in proportion to their
    sizes."""
    seq_len: Length = 512
    """The sequence length (context length), in tokens."""
    phases: list[DataPhase] | None = None
    """Later phases that change the blend or the sequence length, as in '[{start_tokens: 280B, seq_len: 32768}]'. The
    keys above describe the first phase."""
    allow_changed_data: bool = same_curve(False)
    """Lets a run resume although its data was edited. Samples may then repeat."""

    # Validation
    val_fraction: Fraction = 0.01
    """The validation split: the share of each dataset, taken from its end, that is held out when a run first uses it.
    With 0 there is no val_loss."""
    validation: dict[str, Paths] | None = same_curve(None)
    """Named validation sets that each evaluation scores, as in '{web: [a.jsonl], code: [b]}', or
    validation.web=a.jsonl."""

    # Reading and tokenizing
    tokenizer: str | None = None
    """The tokenizer: bytes, or a Hugging Face name, folder or tokenizer file. Unset takes that of the starting weights,
    else that of the data, else bytes."""
    text_key: str | None = "text"
    """The field of a record that holds its text or its messages. Unset reads only chats and prompt/response pairs."""
    prompt_key: str | None = None
    """The field of a record that holds its prompt. Unset tries the usual names."""
    response_key: str | None = None
    """The field of a record that holds its response, which alone is trained on. Unset tries the usual names."""
    token_dtype: Literal["uint16", "uint32"] | None = None
    """The dtype of the token ids in files that do not state it, such as a .bin with no index."""

    # Chats for SFT
    long_chats: Literal["refuse", "drop", "truncate"] = "refuse"
    """What happens to a chat that is longer than seq_len: it stops the run at its start, is left out, or loses its
    end."""
    allow_dropping: list[str] | None = same_curve(None)
    """The content that may be left out of a chat, such as reasoning, system or tools, or all. If anything else would be
    lost, the run stops."""
    template_date: str | None = None
    """The date that a chat template prints as today, as in 2026-01-31. Unset is the day on which the run began."""

    # Caches and object stores
    cache_dir: str | None = same_curve(None)
    """The folder that caches tokenized text and data read from URLs. Unset is megatron_pp under $XDG_CACHE_HOME or
    ~/.cache."""
    url_cache_gb: Positive = same_curve(16.0)
    """The most GB that each node caches in cache_dir of token files that are streamed from URLs."""
    url_retry_minutes: Positive = same_curve(5.0)
    """When the object store of a token file has not answered for this many minutes, the run saves and stops."""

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
        """Raises ConfigError if the watchdog could end the job, unsaved, while it still retries an object store."""
        if self.reads_urls and step_timeout and self.longest_url_wait >= step_timeout:
            raise ConfigError(
                f"with data_cfg.url_retry_minutes={self.url_retry_minutes:g} a step may wait {self.longest_url_wait:g} "
                f"s for its data, and trainer_cfg.step_timeout={step_timeout:g} would end the job first, with nothing "
                "saved",
                advice="lower the first, or raise the second",
            )

    def by_phase(self) -> list["DataConfig"]:
        """Returns a config for each phase, from the first, as if a run had only that phase."""
        configs = [replace(self, phases=None)]
        for phase in self.phases or ():
            last = configs[-1]
            weights = phase.weights if phase.paths is not None or phase.weights is not None else last.weights
            paths = last.paths if phase.paths is None else phase.paths
            configs.append(replace(last, paths=paths, weights=weights, seq_len=phase.seq_len or last.seq_len))
        return configs

    def named_paths(self) -> list[tuple[str, str]]:
        """Returns every path of the run, as pairs of the key that names it and the path."""
        phases = [self, *(self.phases or ())]
        lists = {f"{phase_key(number)}.paths": phase.paths for number, phase in enumerate(phases)}
        lists |= {validation_key(name): paths for name, paths in (self.validation or {}).items()}
        return [(key, path) for key, paths in lists.items() for path in paths or ()]

    def absolute_path(self, number: int) -> str:
        """Returns one of `paths` as a checkpoint records it."""
        path = self.paths[number]
        if path == BUILTIN_CORPUS or is_url(path):
            return without_credentials(path)
        return os.path.abspath(os.path.expanduser(path))

    def reading(self) -> dict[str, Any]:
        """Returns the keys that decide how a file is read and that are not at their defaults, with their values."""
        values = {key: getattr(self, key) for key in _KEYS_FOR_READING}
        return {key: value for key, value in values.items() if value != getattr(DataConfig, key)}

    def record_keys(self, is_strict: bool = True) -> RecordKeys:
        """Returns the settings for reading a record.

        `is_strict` is false for a run that an earlier release began, which may drop what a new run would refuse to.
        """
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
    """Returns the key by which messages name a phase. The first phase is number 0."""
    return f"data_cfg.phases.{number - 1}" if number else "data_cfg"


def validation_key(name: str) -> str:
    return f"data_cfg.validation.{name}"


def require_name_of_a_set(name: str, key: str) -> None:
    if not re.fullmatch(r"[\w.-]+", name):
        raise ConfigError(f"{key} has the name {name!r}", advice="use letters, digits, dots, dashes and underscores")
