"""The record that a checkpoint keeps of its base, the pretrained model that it descends from.

An export uses it to name and type its tensors as the base does, so that it can take the place of the base's folder.
"""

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
    """The location of a base, and the names, dtypes and digests of its tensors."""

    source: str | None = None
    """The base's absolute path, or its name on the hub. It is None if the run took only a config.json from it."""
    revision: str | None = None
    """The commit, if `source` is a name on the hub."""
    weights_file: str = ""
    """The name of the shards' index file, or of the one file that holds all tensors."""
    dtypes: dict[str, str] = {}
    """The dtype of every tensor, both spelled as in the files. A dtype is empty if it is not known."""
    usual_dtype: str = ""
    """The dtype that most of the base's unquantized values have."""
    digests: dict[str, str] = {}
    """Digests of sampled values, for the tensors that an export may copy and for the embedding and the head."""
    tokenizer: str | None = None
    """The fingerprint of the base's own tokenizer, if a run has used that."""

    @staticmethod
    def of(source: str) -> "BaseRecord":
        """Reads the record of a Hugging Face model, without downloading any shard.

        For shards that are not on this machine, the revision takes the place of the digests.
        """
        stored = StoredTensors(source)
        folder = stored.entry.parent
        is_local = local_folder(source, PRETRAINED_KEY) is not None
        family, fields = text_config(read_config(source))
        loaded = {family.loaded_name(name): name for name in stored.file_of}
        sampled = {f"{family.outer_names[name]}.weight" for name in ("embedding", "head")}
        sampled.update(*prediction_layers_in(family, fields, loaded))
        sampled.update(
            name for name in loaded if name.startswith(family.other_modalities) or name.endswith(family.ignored_tensors)
        )
        read = functools.partial(_read_shard, stored, {loaded[name] for name in sampled & loaded.keys()})
        shards = concurrently(read, sorted(name for name in set(stored.file_of.values()) if (folder / name).is_file()))
        known_dtypes = {name: facts["dtype"] for shard in shards for name, facts in shard.tensors.items()}
        elements: Counter[str] = Counter()
        for shard in shards:
            for facts in shard.tensors.values():
                if facts["dtype"] in FLOAT_DTYPES:
                    elements[facts["dtype"]] += math.prod(facts["shape"])
        # A tensor whose shard is not on this machine is assumed to have the dtype of the same tensor in another layer.
        dtype_of_kind = {}
        if len(known_dtypes) < len(stored.file_of):
            dtype_of_kind = {_kind_of(name): dtype for name, dtype in known_dtypes.items()}
        return BaseRecord(
            str(folder.resolve()) if is_local else source,
            None if is_local else folder.name,
            stored.entry.name,
            {name: known_dtypes.get(name) or dtype_of_kind.get(_kind_of(name), "") for name in sorted(stored.file_of)},
            max(elements, key=elements.__getitem__, default=""),
            {name: digest for shard in shards for name, digest in shard.digests.items()},
        )

    def are_alike(self, one: str, other: str) -> bool:
        """Returns whether two tensors have the same values, as far as is known."""
        return len({self.digests[name] for name in (one, other) if name in self.digests}) < 2


class _Shard(NamedTuple):
    tensors: dict[str, dict]
    """The header's entry for each tensor, with its dtype, shape and offsets."""
    digests: dict[str, str]


def _read_shard(stored: StoredTensors, sampled: set[str], filename: str) -> _Shard:
    path = stored.entry.parent / filename
    digests = {}
    with stored.open(filename), path.open("rb") as file:  # `stored.open` is there to report a damaged file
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
    """Returns a tensor's name without its layer and expert numbers."""
    return re.sub(r"\.\d+\.", ".", name)
