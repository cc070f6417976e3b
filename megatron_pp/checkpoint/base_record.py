"""What a checkpoint remembers of the pretrained model that it descends from, so that an export can replace that."""

import functools
import hashlib
import math
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from megatron_pp.checkpoint.weight_files import FLOAT_DTYPES, StoredTensors
from megatron_pp.checkpoint.weights_digest import header_of, samples_of
from megatron_pp.config.model import PRETRAINED_KEY
from megatron_pp.families.base_config import is_multimodal, prediction_layers_in
from megatron_pp.families.registry import read_config, text_config
from megatron_pp.storage.hub import find_file, local_folder, matching_files
from megatron_pp.utils.background import concurrently

_SAMPLE_BYTES = 4096
_PROCESSOR_FILES = (
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "processor_config.json",
    "chat_template.json",
)


class BaseRecord(msgspec.Struct, omit_defaults=True):
    source: str | None = None
    """An absolute path, or a name on the hub. It is None if the run took only a config.json from the base."""
    revision: str | None = None
    """The commit, for a name on the hub."""
    weights_file: str = ""
    """The index of the shards, or the one file that holds all tensors."""
    dtypes: dict[str, str] = {}
    """Every tensor, as the files spell its name and type. The type is empty if it is not known."""
    usual_dtype: str = ""
    """The type that most of its unquantized values have."""
    digests: dict[str, str] = {}
    """Of samples of the tensors that an export may copy, and of the embedding and the head that those may repeat."""
    tokenizer: str | None = None
    """The fingerprint of the base's own tokenizer, if a run has used that."""

    @staticmethod
    def of(source: str) -> "BaseRecord":
        """Downloads no shard. The revision stands in for the digests of those that are not on this machine."""
        stored = StoredTensors(source)
        folder, is_local = stored.entry.parent, local_folder(source, PRETRAINED_KEY) is not None
        family, fields = text_config(read_config(source))
        loaded = {family.loaded_name(name): name for name in stored.file_of}
        sampled = {f"{family.outer_names[name]}.weight" for name in ("embedding", "head")}
        sampled.update(*prediction_layers_in(family, fields, loaded))
        sampled.update(
            it for it in loaded if it.startswith(family.other_modalities) or it.endswith(family.ignored_tensors)
        )
        read = functools.partial(_read_shard, stored, {loaded[name] for name in sampled & loaded.keys()})
        shards = concurrently(read, sorted(name for name in set(stored.file_of.values()) if (folder / name).is_file()))
        seen = {name: facts["dtype"] for shard in shards for name, facts in shard.tensors.items()}
        elements: Counter[str] = Counter()
        for facts in (facts for shard in shards for facts in shard.tensors.values() if facts["dtype"] in FLOAT_DTYPES):
            elements[facts["dtype"]] += math.prod(facts["shape"])
        # A tensor in a shard that is not here has the type of its like in another layer.
        of_kind = {_kind_of(name): dtype for name, dtype in seen.items()} if len(seen) < len(stored.file_of) else {}
        return BaseRecord(
            str(folder.resolve()) if is_local else source,
            None if is_local else folder.name,
            stored.entry.name,
            {name: seen.get(name) or of_kind.get(_kind_of(name), "") for name in sorted(stored.file_of)},
            max(elements, key=elements.__getitem__, default=""),
            {name: digest for shard in shards for name, digest in shard.digests.items()},
        )

    def are_alike(self, one: str, other: str) -> bool:
        """Returns whether two tensors have the same values, as far as is known."""
        return len({self.digests[name] for name in (one, other) if name in self.digests}) < 2


class _Shard(NamedTuple):
    tensors: dict[str, dict]
    """What its header says of each."""
    digests: dict[str, str]


def _read_shard(stored: StoredTensors, sampled: set[str], filename: str) -> _Shard:
    path, digests = stored.entry.parent / filename, {}
    with stored.open(filename), path.open("rb") as file:  # the former reports a damaged file
        _, offset, tensors = header_of(path)
        for name in sorted(sampled & tensors.keys()):
            samples = b"".join(samples_of(file, offset, tensors[name], _SAMPLE_BYTES))
            digests[name] = hashlib.sha256(repr(tensors[name]["shape"]).encode() + samples).hexdigest()[:16]
    return _Shard(tensors, digests)


def files_for_servers(source: str, config: Mapping[str, Any]) -> dict[str, Path]:
    """Returns the small files beside a model's weights and tokenizer: its processor, and the code that it names."""
    classes = config.get("auto_map") if isinstance(config.get("auto_map"), dict) else None
    modules = {str(name).rpartition(".")[0] for name in (classes or {}).values()}
    names = sorted(f"{module}.py" for module in modules if module.isidentifier())
    if is_multimodal(config):
        names += _PROCESSOR_FILES
    present = matching_files(source, names, PRETRAINED_KEY) if names else []
    return {name: path for name in present if (path := find_file(source, name, PRETRAINED_KEY))}


def _kind_of(name: str) -> str:
    return re.sub(r"\.\d+\.", ".", name)
