"""What a checkpoint remembers of the pretrained model that it descends from, so that an export can replace that."""

import hashlib
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import torch

from megatron_pp.background import concurrently
from megatron_pp.checkpoint.weight_files import FLOAT_DTYPES, StoredTensors
from megatron_pp.checkpoint.weights_digest import header_of, samples_of
from megatron_pp.config.model import PRETRAINED_KEY
from megatron_pp.families.base_config import prediction_layers_in
from megatron_pp.families.registry import text_config
from megatron_pp.hub import find_file, local_folder, read_json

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
    digests: dict[str, str] = {}
    """Of samples of the tensors that an export may copy, and of the embedding and the head that those may repeat."""
    tokenizer: str | None = None
    """The fingerprint of the base's own tokenizer, if a run has used that."""

    @staticmethod
    def of(source: str) -> "BaseRecord":
        """Downloads no shard. The revision stands in for the digests of those that are not on this machine."""
        stored = StoredTensors(source)
        folder, is_local = stored.entry.parent, local_folder(source, PRETRAINED_KEY) is not None
        paths = [path for name in set(stored.file_of.values()) if (path := folder / name).is_file()]
        family, fields = text_config(read_json(folder / "config.json"))
        layers = prediction_layers_in(family, fields, [family.loaded_name(name) for name in stored.file_of])
        ends = [f"{family.outer_names[name]}.weight" for name in ("embedding", "head")]
        sampled = (*family.other_modalities, *ends, *(prefix for layer in layers for prefix in layer))

        def read(path: Path) -> tuple[dict[str, str], dict[str, str]]:
            _, offset, tensors = header_of(path)
            digests = {}
            with path.open("rb") as file:
                for name, facts in tensors.items():
                    if family.loaded_name(name).startswith(sampled) or name.endswith(family.ignored_tensors):
                        samples = b"".join(samples_of(file, offset, facts, _SAMPLE_BYTES))
                        digests[name] = hashlib.sha256(repr(facts["shape"]).encode() + samples).hexdigest()[:16]
            return {name: facts["dtype"] for name, facts in tensors.items()}, digests

        def checked_read(path: Path) -> tuple[dict[str, str], dict[str, str]]:
            with stored.open(path.relative_to(folder).as_posix()):  # which reports a damaged file
                return read(path)

        of_files = concurrently(checked_read, sorted(paths))
        seen = {name: dtype for dtypes, _ in of_files for name, dtype in dtypes.items()}
        # A tensor in a shard that is not here has the type of its like in another layer.
        of_kind = {_kind_of(name): dtype for name, dtype in seen.items()} if len(seen) < len(stored.file_of) else {}
        return BaseRecord(
            str(folder.resolve()) if is_local else source,
            None if is_local else folder.name,
            stored.entry.name,
            {name: seen.get(name) or of_kind.get(_kind_of(name), "") for name in sorted(stored.file_of)},
            {name: digest for _, digests in of_files for name, digest in digests.items()},
        )

    def usual_dtype(self) -> torch.dtype | None:
        """Returns the type of most of the tensors that are plain floats and no scales."""
        plain = (dtype for name, dtype in self.dtypes.items() if dtype in FLOAT_DTYPES and name.endswith(".weight"))
        return next((FLOAT_DTYPES[dtype] for dtype, _ in Counter(plain).most_common(1)), None)

    def are_alike(self, one: str, other: str) -> bool:
        """Returns whether two tensors have the same values, as far as is known."""
        return len({self.digests[name] for name in (one, other) if name in self.digests}) < 2


def files_for_servers(source: str, config: Mapping[str, Any]) -> dict[str, Path]:
    """Returns the small files beside a model's weights and tokenizer: its processor, and the code that it names."""
    classes = config.get("auto_map") if isinstance(config.get("auto_map"), dict) else None
    modules = {str(name).rpartition(".")[0] for name in (classes or {}).values()}
    names = sorted(f"{module}.py" for module in modules if module.isidentifier())
    if config["model_type"] != text_config(config)[0].name:
        names += _PROCESSOR_FILES
    return {name: path for name in names if (path := find_file(source, name, PRETRAINED_KEY, required=False))}


def _kind_of(name: str) -> str:
    return re.sub(r"\.\d+\.", ".", name)
