"""An experiment's identity: the settings that its user chose, and the content of its data and starting weights.

Each checkpoint records the identity that its run began with, under `extra["identity"]`. That is how a command finds its
default folder again. It is also how a resume knows which weights the run started from, and which values were defaults
rather than the user's choice.

Files count by a digest of their content where one can be had, so moving them does not make another experiment.
"""

import contextlib
import functools
from collections.abc import Iterable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import msgspec

from megatron_pp.checkpoint.inheritance import router_balancing
from megatron_pp.checkpoint.remote.download import SECONDS_FOR_A_LOOK, RemoteSource
from megatron_pp.checkpoint.search import peek_checkpoint, search
from megatron_pp.checkpoint.step_folders import Checkpoint
from megatron_pp.checkpoint.weights_digest import digest_of_checkpoint, digest_of_safetensors
from megatron_pp.config.data import BUILTIN_CORPUS
from megatron_pp.config.model import ARCHITECTURE_KEYS, PRETRAINED_KEY
from megatron_pp.config.schema.identity import Setting, differing_keys, settings_in
from megatron_pp.config.schema.keys import checked
from megatron_pp.config.schema.plugins import require_plug_ins
from megatron_pp.data.loader.content_digest import Content, read_content
from megatron_pp.data.loader.loader_state import LoaderState, content_of
from megatron_pp.distributed import slurm
from megatron_pp.errors import ConfigError, MegatronPPError
from megatron_pp.experiment.experiment import Experiment
from megatron_pp.experiment.starting_weights import pretrained_balancing, without_replaced_positions
from megatron_pp.lora.peft_files import KEY as ADAPTER_KEY
from megatron_pp.storage.digests import digest_of_files
from megatron_pp.storage.retry import Retry
from megatron_pp.storage.store import Store
from megatron_pp.train.state.resume import is_from_the_trainer, saved_loader_state
from megatron_pp.utils.seeds import derive_seed
from megatron_pp.utils.urls import is_url, without_credentials

INIT_KEY = "checkpoint_cfg.init_from"
BRANCH_KEY = "checkpoint_cfg.branch_from"
TOKENIZER_KEY = "data_cfg.tokenizer"
MIRROR_KEY = "checkpoint_cfg.mirror"
LENGTH_KEYS = "train_iters", "train_tokens"
"""These keys of `trainer_cfg` give a run's length."""
MODEL_FILE_KEYS = (PRETRAINED_KEY, ADAPTER_KEY)
"""These keys name Hugging Face files, which decide the architecture as well as the weights."""
WEIGHTS_KEYS = (*MODEL_FILE_KEYS, INIT_KEY, BRANCH_KEY)
"""These keys name a run's starting weights."""
ARCHITECTURE = tuple(f"model_cfg.{name}" for name in (*ARCHITECTURE_KEYS, "family"))
"""The prefixes of the keys that describe the model's architecture."""

_CONFIG_AND_TOKENIZER_FILES = (
    "config.json",
    "adapter_config.json",
    "tokenizer*",
    "*.model",
    "vocab.*",
    "merges.txt",
    "*.jinja",
)


class Input(msgspec.Struct, omit_defaults=True):
    """One input of an experiment: a data path, a tokenizer, or a source of starting weights."""

    name: str
    content: str | None = None
    """A digest of the content. It is None for a name on the hub, and for files that are gone or were not read."""
    beside: str | None = None
    """A digest of the config and tokenizer files that lie beside the weights."""
    updates: int | None = None
    """The number of optimizer updates, if the input is a checkpoint of this package."""
    run: int | None = None
    """A hash of the identity that the input's run began with, if it is a checkpoint of this trainer."""

    def is_same(self, other: "Input") -> bool:
        """Compares the inputs by content if both have a digest, and otherwise by name."""
        if self.content and other.content:
            return (self.content, self.beside) == (other.content, other.beside)
        return self.name == other.name

    def is_later_than(self, earlier: "Input") -> bool:
        """Returns whether both are checkpoints of one run, and this is the later one."""
        return earlier.updates is not None and self.run == earlier.run and (self.updates or 0) > earlier.updates


class Identity(msgspec.Struct, omit_defaults=True):
    """What a checkpoint records about how its run began, and about the job that saved it."""

    settings: dict[str, Any]
    """The settings that can change the loss curve and that the user had set when the run began."""
    inputs: dict[str, Input]
    """The files that the run began with, by the key that named each."""
    user_keys: list[str] | None = None
    """The keys whose values in this checkpoint are the user's choice, or None if that was not recorded."""
    began_unrecorded: bool = False
    """Whether the run began under a release that recorded no identity. Its `settings` are then empty."""
    slurm_job: str | None = None
    """The id of the SLURM job that saved this checkpoint."""
    parents_length: int = 0
    """The longest sequence length in the runs of this trainer that this run descends from."""
    parents_balancing: dict[str, float] = {}
    """The load-balancing settings of `moe` that the routers of the starting weights were trained with."""
    has_reference: bool | None = None
    """Whether the run keeps a frozen reference model for its loss, or None if that was not recorded."""


def identity_of(stored: dict[str, Any], recorded: Any = None) -> Identity:
    """Returns the identity that a checkpoint has `recorded`, or else as much of one as its `stored` config tells."""
    if recorded is not None:
        return msgspec.convert(recorded, Identity)
    return Identity({}, {key: Input(name) for key, name in input_names(stored).items()}, began_unrecorded=True)


def saved_identity(checkpoint: Checkpoint) -> Identity | None:
    """Returns the identity in a checkpoint, or None if the trainer did not save the checkpoint."""
    extra = checkpoint.manifest.extra
    if is_from_the_trainer(checkpoint):
        return identity_of(extra["experiment"], extra.get("identity"))
    return None


def input_names(stored: dict[str, Any]) -> dict[str, str]:
    """Returns the files that a config names, by key. A path in a list has a key such as `data_cfg.paths.0`."""
    model = stored.get("model_cfg", {})
    data = stored.get("data_cfg", {})
    checkpointing = stored.get("checkpoint_cfg", {})
    names = {
        PRETRAINED_KEY: model.get("pretrained"),
        ADAPTER_KEY: (model.get("lora") or {}).get("adapter"),
        INIT_KEY: checkpointing.get("init_from"),
        BRANCH_KEY: checkpointing.get("branch_from"),
        TOKENIZER_KEY: data.get("tokenizer"),
    }
    path_lists = {"data_cfg": None if data.get("source") else data.get("paths")}
    for number, phase in enumerate(data.get("phases") or ()):
        path_lists[f"data_cfg.phases.{number}"] = phase["paths"]
    for section, paths in path_lists.items():
        for index, path in enumerate(paths or ()):
            names[f"{section}.paths.{index}"] = path
    return {key: name for key, name in names.items() if name}


def names_files(key: str) -> bool:
    """Returns whether a key counts towards the identity by the content of the files that it names, not by its value."""
    return key in (*WEIGHTS_KEYS, TOKENIZER_KEY) or (key.startswith("data_cfg.") and key.endswith(".paths"))


def counted_settings(exp: Experiment) -> list[Setting]:
    """Returns the settings that make up an identity, with the credentials removed from any URL."""
    counted = (setting for setting in settings_in(exp) if setting.counts and not names_files(setting.key))
    return [setting._replace(value=without_credentials(setting.value)) for setting in counted]


class RequestedExperiment:
    """The experiment as a command requests it, before a checkpoint or pretrained files have filled in any value.

    The files that it names are read only when they are needed, and only by rank 0.
    """

    def __init__(self, exp: Experiment) -> None:
        try:
            self.exp = exp = checked(Experiment, exp)
            require_plug_ins(exp)
        except ConfigError as error:
            error.on_every_rank = True  # all ranks read the same recipe and arguments
            raise
        self.settings = counted_settings(replace(exp, model_cfg=without_replaced_positions(exp.model_cfg)))
        self.names = input_names(asdict(exp))
        """The path, URL or hub name of each input, by the key that names it."""
        self._inputs: dict[str, Input] = {}
        self.read_content = functools.cache(self._read_content)
        self.peek_named = functools.cache(peek_named)

    @property
    def output_dir(self) -> Path | None:
        named = self.exp.trainer_cfg.output_dir
        return Path(named).expanduser() if named else None

    @functools.cached_property
    def mirrored(self) -> Checkpoint | None:
        """The newest checkpoint in the mirror. It is None if there is none, or if the mirror does not answer soon."""
        mirror = self.exp.checkpoint_cfg.mirror
        return peek_named(mirror, MIRROR_KEY) if mirror else None

    def keys_differing_from(self, chosen: dict[str, Any]) -> list[str]:
        """Returns the keys in which this experiment differs from one whose user set the values `chosen`."""
        # While these keys are unset, their values come from the starting weights or from LoRA, not from the defaults.
        derived: tuple[str, ...] = ()
        if self.names.keys() & WEIGHTS_KEYS:
            derived += tuple(key for key in ARCHITECTURE if key != "model_cfg.lora")
        if self.exp.model_cfg.lora:
            derived += ("model_cfg.moe.aux_loss_coeff",)
        return differing_keys(self.settings, chosen, derived)

    def has_the_data_of(self, checkpoint: Checkpoint | None) -> bool:
        """Returns whether some phase has the files that the checkpoint's run last trained on, or that is not known."""
        loader_state = saved_loader_state(checkpoint) if checkpoint else None
        if loader_state is None or not loader_state.phases:
            return True
        theirs = file_ids_of(loader_state, [key for key, *_ in loader_state.phases[-1].shares()])
        for phase in self.exp.data_cfg.by_phase():
            contents = [self.read_content(path) for path in phase.paths]
            if None in contents or theirs == {file for content in contents if content for file in content.ids}:
                return True
        return False

    def input(self, key: str) -> Input:
        """Returns the input that `key` names, with its digests. The result is cached."""
        if key not in self._inputs:
            self._inputs[key] = self.input_named(key, self.names[key])
        return self._inputs[key]

    def _read_content(self, path: str) -> Content | None:
        return read_content(path, self.exp.data_cfg)

    def input_named(self, key: str, name: str) -> Input:
        """Returns the input that `key` would name if its value were `name`."""
        if key in (INIT_KEY, BRANCH_KEY):
            return _input_of_run(name, self.peek_named(name, key))
        if key in MODEL_FILE_KEYS:
            folder = Path(name).expanduser()
            return Input(name, digest_of_safetensors(folder), _digest_of_config_and_tokenizer(folder))
        if key == TOKENIZER_KEY:
            return Input(name, _digest_of_config_and_tokenizer(Path(name).expanduser()))
        content = self.read_content(name)
        return Input(without_credentials(name), content and content.digest)

    def identity_at(self, checkpoint: Checkpoint | None, kind: str) -> Identity:
        """Returns the identity that this job's checkpoints will record.

        The job starts from `checkpoint`, and `kind` is its `Start.kind`. A resume keeps the identity of its run.
        """
        if checkpoint and kind == "resume" and (earlier := saved_identity(checkpoint)):
            identity = earlier
        else:
            inputs = {key: self._inputs.get(key, Input(without_credentials(name))) for key, name in self.names.items()}
            inputs |= {key: self.input(key) for key in self.names.keys() & MODEL_FILE_KEYS}
            if checkpoint:
                key = BRANCH_KEY if kind == "branch" else INIT_KEY
                inputs[key] = _input_of_run(self.names[key], checkpoint)
            chosen = {setting.key: setting.value for setting in self.settings if setting.is_recorded}
            identity = Identity(chosen, inputs)
            if checkpoint:
                identity.parents_length = checkpoint.manifest.longest_seq_len()
                identity.parents_balancing = router_balancing(checkpoint)
            elif PRETRAINED_KEY in self.names:
                identity.parents_balancing = pretrained_balancing(self.names[PRETRAINED_KEY])
        return msgspec.structs.replace(identity, slurm_job=slurm.job_id())


def file_ids_of(loader_state: LoaderState, source_keys: Iterable[str]) -> set[str]:
    """Returns the ids of the files in the given sources of a run's data, in the form of `Content.ids`."""
    file_ids: set[str] = set()
    for key in source_keys:
        source = loader_state.sources[key]
        if BUILTIN_CORPUS not in (source.path, source.name):
            file_ids.update(source.files or [content_of(key)])
    return file_ids


def peek_named(name: str, key: str) -> Checkpoint | None:
    """Returns the newest checkpoint at a path or a URL, without verifying it.

    It returns None if there is none, or if the object store does not answer soon.
    """
    if not is_url(name):
        return peek_checkpoint(Path(name))
    with contextlib.suppress(MegatronPPError):
        return search([RemoteSource(Store(name, key, Retry(SECONDS_FOR_A_LOOK)))], None).checkpoint
    return None


def _input_of_run(name: str, checkpoint: Checkpoint | None) -> Input:
    if checkpoint is None:
        return Input(without_credentials(name))
    manifest = checkpoint.manifest
    identity = saved_identity(checkpoint)
    run = None
    if identity and not identity.began_unrecorded:
        run = derive_seed(msgspec.json.encode([identity.settings, identity.inputs], order="sorted").decode())
    return Input(without_credentials(name), digest_of_checkpoint(manifest), updates=manifest.updates, run=run)


def _digest_of_config_and_tokenizer(path: Path) -> str | None:
    """Returns the digest of a tokenizer's file, or of the config and tokenizer files in a folder."""
    with contextlib.suppress(OSError):
        found = (
            {path}
            if path.is_file()
            else {file for pattern in _CONFIG_AND_TOKENIZER_FILES for file in path.glob(pattern)}
        )
        files = sorted(file for file in found if file.is_file())
        return digest_of_files(files) if files else None
    return None
