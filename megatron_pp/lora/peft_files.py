"""Reads a LoRA adapter in peft's format: adapter_config.json, and the names and shapes of its tensors.

The adapter may come from peft or from this package. `AdapterFiles` checks it, refuses the variants of LoRA that are not
supported, and derives the `LoRAConfig` that can hold it. It reads no weights until `read` is called.

A pair is the A and the B of one adapter. Most pairs adapt one projection, but there are three other cases:

1. Under transformers 5, a layer's experts are stacked in one parameter, and peft saves one pair for the whole stack.
   Some versions of peft exchange its A and B.
2. A file that was saved for SGLang may hold one projection's pair in several parts, which are joined again.
3. The adapter of a multimodal model may also adapt the vision tower, whose tensors are listed apart.
"""

import functools
import json
import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from megatron_pp.config.model import WEIGHTLESS_KEYS, MegatronPPModelConfig
from megatron_pp.config.schema.keys import Count, Positive, convert
from megatron_pp.errors import CheckpointError, ConfigError
from megatron_pp.families.adapter_formats import SPLITS, name_in_tower
from megatron_pp.families.weight_names import WeightNames
from megatron_pp.storage.hub import find_file, read_json

KEY = "model_cfg.lora.adapter"
CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
WEIGHTLESS_FIELD = "model_cfg"
"""The field of our adapters' metadata that holds `WEIGHTLESS_KEYS`, which a run may have changed from its base's."""
TENSOR_PREFIX = "base_model.model."
ADAPTER_FORMAT_VERSION = 1

# A PErFT bypass has a type of its own, so that no other tool takes it for plain LoRA.
PEFT_TYPES = {"per_projection": "LORA", "perft_e": "MEGATRON_PP_PERFT_E", "perft_s": "MEGATRON_PP_PERFT_S"}
_REFUSED_UNLESS_EMPTY = (
    "use_dora",
    "lora_bias",
    "fan_in_fan_out",
    "layer_replication",
    "trainable_token_indices",
    "alora_invocation_tokens",
    "use_qalora",
    "arrow_config",
    "use_bdlora",
    "kasa_config",
    "monteclora_config",
)
# Other initialisations, such as PiSSA, change the base or what is trained.
_PLAIN_INITIALISATIONS = ("none", "true", "false", "gaussian", "eva", "orthogonal")


class Pair(NamedTuple):
    """The A and the B of one adapter in the file."""

    prefix: str
    """The part of its tensors' names before `.lora_A.weight` and `.lora_B.weight`."""
    modules: tuple[str, ...]
    """The modules that it adapts. peft's pair over all experts' gate and up projections has two."""
    is_stacked: bool
    """Whether it covers all experts of a layer, as peft saves them under transformers 5."""
    rank: int
    scale: float
    is_block_diagonal: bool
    """Whether each of its modules has its own slice of the rank, as in our stacks. `rank` is then one slice's."""
    is_transposed: bool = False
    """Whether its A is on the side of the outputs, as in some stacks of peft before 0.19.1."""


class AdapterFiles:
    """An adapter's folder or Hub repository, checked against the model that it is to be loaded into."""

    def __init__(self, source: str, cfg: MegatronPPModelConfig, names: WeightNames) -> None:
        self.source, self._cfg, self._names = source, cfg, names
        self._family = names.family
        self._embeddings = {names.embedding, names.head}
        self._expert_layers = {name.rpartition(".")[0] for name in names.in_experts}
        self.config = read_json(self._find(CONFIG_FILE))
        self.weights_path = self._find(WEIGHTS_FILE)
        try:
            with safe_open(self.weights_path, framework="pt") as file:
                self.metadata: dict[str, str] = file.metadata() or {}
                self._shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
        except (SafetensorError, OSError) as error:
            raise CheckpointError(f"cannot read {self.weights_path} ({error})", advice="it may be truncated") from error
        self._refuse_unsupported()
        self._require_matching_pairs()
        self._parts = self._join_split_pairs()
        prefixes = _prefixes_of_pairs(self._shapes)
        # Under save_embedding_layers, peft writes a trained module twice more, under the names of its wrapper.
        stored = [name for name in self._shapes if not re.search(r"\.(original_module|modules_to_save)\.", name)]
        for name in stored:
            if ".lora_" in name and name.rsplit(".", 2)[0] not in prefixes:
                raise self._unsupported(f"the tensor {name}")
        self.in_tower = {name: loaded for name in stored if (loaded := self._in_tower(name))}
        """The names of a vision tower's tensors, each mapped to its name in a loaded model."""
        stored = [name for name in stored if name not in self.in_tower]
        self.pairs = self._oriented([self._pair(prefix) for prefix in sorted(_prefixes_of_pairs(stored))])
        """The pairs of the text model."""
        self.saved = {name: self._module_of(name.rpartition(".")[0]) for name in stored if ".lora_" not in name}
        """The names of the tensors of modules that are saved whole, each mapped to its module."""
        for name, module in self.saved.items():
            if module not in names.savable_modules:
                if module in names.projections:
                    raise self._unsupported(f"the tensor {name}")
                if name.endswith(f".{names.family.outer_names['value_head']}.weight"):
                    raise ConfigError(f"{KEY}={source} has a value head", advice="set model_cfg.value_head=true")
                raise self.for_another_base(f"it has the tensor {name}, which has no place in this model")
        if not self.pairs:
            raise ConfigError(f"{KEY}={source} holds no LoRA weights for the text model", advice="name another adapter")

    def read(self, names: Iterable[str]) -> dict[str, Tensor]:
        """Reads these tensors. Those that the file holds in several parts are joined."""
        with safe_open(self.weights_path, framework="pt") as file:
            return {
                name: self._joined(name, [file.get_tensor(part) for part in self._parts[name]])
                if name in self._parts
                else file.get_tensor(name)
                for name in names
            }

    def scale_of(self, prefix: str, rank: int, stack: str = "") -> float:
        """Returns the factor on a pair's output. `stack` names the parameter of a pair over all experts."""
        module = prefix.removeprefix(TENSOR_PREFIX).removesuffix(".base_layer") + (f".{stack}" if stack else "")
        spellings = module, self._family.loaded_name(module)
        alpha = convert(self.config.get("lora_alpha"), Positive, f"lora_alpha of {self.source}")
        if len(self._family.stacked_experts.get(stack, ())) == 2 and not self.config.get("rank_pattern"):
            # peft doubles rank and alpha for the fused pair, and does not always save that it did.
            alpha *= rank / convert(self.config.get("r"), Count, f"r of {self.source}")
        for pattern, own_alpha in (self.config.get("alpha_pattern") or {}).items():
            if any(re.fullmatch(rf"(.*\.)?({pattern})", name) for name in spellings):
                alpha = own_alpha
                break
        return alpha / (math.sqrt(rank) if self.config.get("use_rslora") else rank)

    @functools.cached_property
    def trained(self) -> set[str]:
        """Returns the saved modules that go on training. An embedding or head may also be saved only to be loaded."""
        modules = set(self.saved.values())
        endings = convert(self.config.get("modules_to_save") or [], list[str], f"modules_to_save of {self.source}")
        trained = {module for module in modules if module not in self._embeddings or module.endswith(tuple(endings))}
        stays_tied = self._cfg.tie_embeddings and self._keeps_ties and trained & self._embeddings
        return trained | self._embeddings if stays_tied else trained

    @property
    def _keeps_ties(self) -> bool:
        """Returns whether a tied embedding and head stay tied. Our first adapters lack the field, and tie them."""
        return bool(self.config.get("ensure_weight_tying", "base_fingerprint" in self.metadata))

    @property
    def unties_embeddings(self) -> bool:
        """Returns whether it unties the embedding and the head. peft does by default, as it trains a module's copy."""
        return bool(self.trained & self._embeddings) and not self._keeps_ties

    @property
    def weightless_settings(self) -> dict[str, Any]:
        """Returns the RoPE settings, sliding window and norm epsilon that it was trained with, where it states them."""
        try:
            stated = json.loads(self.metadata.get(WEIGHTLESS_FIELD, "{}"))
            return {name: stated[name] for name in WEIGHTLESS_KEYS if name in stated}
        except (ValueError, TypeError) as error:
            raise CheckpointError(
                f"the metadata of {self.weights_path} is damaged ({error})", advice="restore it"
            ) from error

    @property
    def vocab_size(self) -> int | None:
        """Returns the vocabulary's size if the file has both the embedding and the head, as after adding tokens."""
        rows = [self._shapes[name][0] for name, module in self.saved.items() if module in self._embeddings]
        return rows[0] if len(rows) == 2 else None

    def settings(self) -> dict[str, Any]:
        """Returns the fields of its `LoRAConfig`. Pairs of a lower rank or another scale are converted as they load."""
        widest = max(self.pairs, key=lambda pair: pair.rank)
        modules = {self._family.for_all_experts(module) for pair in self.pairs for module in pair.modules}
        targets = {module for module in modules if ".bypass" not in module}
        savable = self._names.savable_modules
        return {
            "rank": widest.rank,
            "alpha": widest.scale * widest.rank,
            "target_modules": shortest_names(targets, [*self._names.projections, *self._names.routers]),
            "modules_to_save": shortest_names(self.trained, savable) or None,
            "frozen_modules": shortest_names(set(self.saved.values()) - self.trained, savable) or None,
            "moe_lora_mode": next(mode for mode, kind in PEFT_TYPES.items() if kind == self.config["peft_type"]),
        }

    def for_another_base(self, evidence: str) -> CheckpointError:
        """Returns the error which says that the adapter was trained on another base model."""
        base = self.config.get("base_model_name_or_path")
        fix = f"load it over {base}" if base else "load it over the model that it was trained on"
        return CheckpointError(f"{KEY}={self.source} is for another base model: {evidence}", advice=fix)

    def _unsupported(self, what: str) -> ConfigError:
        return ConfigError(
            f"{KEY}={self.source} has {what}, which is not supported",
            advice="use plain LoRA, or merge it with peft's merge_and_unload and name the result as "
            "model_cfg.pretrained",
        )

    def _find(self, filename: str) -> Path:
        if (path := find_file(self.source, filename, KEY)) is None:
            raise ConfigError(
                f"{KEY}={self.source} has no {filename}", advice="name an adapter's folder, saved as safetensors"
            )
        return path

    def _refuse_unsupported(self) -> None:
        version = self.metadata.get("format_version", "1")
        if version != str(ADAPTER_FORMAT_VERSION):
            raise CheckpointError(f"{self.weights_path} has format version {version}", advice="upgrade megatron_pp")
        config = self.config
        refused = [name for name in _REFUSED_UNLESS_EMPTY if config.get(name)]
        if config.get("peft_type") not in PEFT_TYPES.values():
            refused.append("peft_type")
        if config.get("bias", "none") != "none":
            refused.append("bias")
        if str(config.get("init_lora_weights")).lower() not in _PLAIN_INITIALISATIONS:
            refused.append("init_lora_weights")
        if refused:
            value = json.dumps(config.get(refused[0]))[:80]
            raise self._unsupported(f"{refused[0]}={value}")

    def _require_matching_pairs(self) -> None:
        for prefix in _prefixes_of_pairs(self._shapes):
            a, b = (self._shapes.get(f"{prefix}.lora_{side}.weight", []) for side in "AB")
            is_matrix = len(a) == len(b) == 2 or self._in_tower(prefix)  # a vision tower may have a convolution
            if not is_matrix or len(b) < 2 or a[:1] != b[1:2] or not a[0]:
                raise CheckpointError(
                    f"{self.weights_path}: {prefix} lacks a matching lora_A and lora_B", advice="save it again"
                )

    def _join_split_pairs(self) -> dict[str, list[str]]:
        """Replaces, in `_shapes`, the pairs that were split for SGLang by whole ones. Returns each tensor's parts."""
        joined = {}
        for leaf, split in SPLITS.items():
            for first in [name for name in self._shapes if f".{split.parts[0]}.lora_" in name]:
                whole = first.replace(f".{split.parts[0]}.", f".{leaf}.")
                parts = [first.replace(f".{split.parts[0]}.", f".{part}.") for part in split.parts]
                module = self._family.for_all_experts(self._module_of(whole.rsplit(".", 2)[0]))
                if module in self._names.projections and all(part in self._shapes for part in parts):
                    shapes = [self._shapes.pop(part) for part in parts]
                    rows = shapes[0][0] if ".lora_A." in whole else sum(shape[0] for shape in shapes)
                    self._shapes[whole] = [rows, shapes[0][1]]
                    joined[whole] = parts
        return joined

    def _joined(self, name: str, parts: list[Tensor]) -> Tensor:
        _, leaf, side, _ = name.rsplit(".", 3)
        if side == "lora_B":
            return torch.stack(parts, 1).flatten(0, 1) if SPLITS[leaf].is_interleaved else torch.cat(parts)
        if not all(torch.equal(part, parts[0]) for part in parts):
            raise self._unsupported(f"a lora_A of its own for each of {', '.join(SPLITS[leaf].parts)}")
        return parts[0]

    def _pair(self, prefix: str) -> Pair:
        module = self._module_of(prefix).removesuffix(".base_layer")
        rank = self._shapes[f"{prefix}.lora_A.weight"][0]
        modules: tuple[str, ...] = (module,)
        stack = ""
        is_stacked = module in self._expert_layers
        if is_stacked:
            moe = self._cfg.moe
            assert moe is not None
            stack, modules = self._stack_of(module, self._features(prefix))
            if rank % moe.num_experts:
                raise self.for_another_base(f"{prefix} is not for {moe.num_experts} experts")
            rank //= moe.num_experts
        known = self._family.for_all_experts(modules[0])
        if known in self._embeddings:
            raise self._unsupported(f"an adapter on {module}")
        if not known.endswith(".bypass") and known not in self._names.projections and known not in self._names.routers:
            raise self.for_another_base(f"it adapts {module}, which is not a projection in this model's blocks")
        scale = self.scale_of(prefix, rank, stack)
        is_block_diagonal = is_stacked and "base_fingerprint" in self.metadata  # only our files have that field
        if is_block_diagonal:
            rank //= len(modules)
        return Pair(prefix, modules, is_stacked, rank, scale, is_block_diagonal)

    def _features(self, prefix: str) -> tuple[int, int]:
        """Returns the rows of a pair's B and the columns of its A."""
        return self._shapes[f"{prefix}.lora_B.weight"][0], self._shapes[f"{prefix}.lora_A.weight"][1]

    def _features_of_modules(self, modules: tuple[str, ...]) -> tuple[int, int]:
        """Returns the outputs and inputs of these projections as one matrix."""
        sizes = [self._names.projections[module] for module in modules]
        return sum(outputs for outputs, _ in sizes), sizes[0][1]

    def _stack_of(self, experts: str, features: tuple[int, int]) -> tuple[str, tuple[str, ...]]:
        """Returns the stack that a pair of these `features` adapts, and its modules. Only shapes tell stacks apart."""
        for stack, projections in self._family.stacked_experts.items():
            modules = tuple(f"{experts}.{projection}" for projection in projections)
            found = stack, modules
            if sorted(self._features_of_modules(modules)) == sorted(features):
                break
        return found

    def _oriented(self, pairs: list[Pair]) -> list[Pair]:
        """Marks the stacks that have A and B exchanged. All in a file are alike, so any that is not square shows it."""
        stacks = [pair for pair in pairs if pair.is_stacked and not pair.is_block_diagonal]
        if not stacks:
            return pairs
        shapes = ((self._features(pair.prefix), self._features_of_modules(pair.modules)) for pair in stacks)
        evidence = [found == (inputs, outputs) for found, (outputs, inputs) in shapes if outputs != inputs]
        is_transposed = evidence[0] if evidence else self._version_transposes()
        return [pair._replace(is_transposed=is_transposed and pair.is_stacked) for pair in pairs]

    def _version_transposes(self) -> bool:
        """Returns whether the version of peft that wrote the file exchanged the A and B of stacks.

        peft 0.18 took every stack as [experts, in, out]. From 0.19.1 on, it asks transformers how it is stored.
        """
        version = str(self.config.get("peft_version"))
        if version in ("0.18.0", "0.18.1"):
            return not self._family.stores_experts_stacked
        if version.startswith(("0.18.", "0.19.0", "0.19.1.dev")):
            raise ConfigError(
                f"{KEY}={self.source} has square stacks of experts from peft {version}, which may have exchanged their "
                "A and B",
                advice="merge it with that version's merge_and_unload, and name the result as model_cfg.pretrained",
            )
        return False

    def _in_tower(self, name: str) -> str | None:
        return name_in_tower(self._family, name.removeprefix(TENSOR_PREFIX))

    def _module_of(self, prefix: str) -> str:
        return self._family.loaded_name(prefix.removeprefix(TENSOR_PREFIX))


def _prefixes_of_pairs(names: Iterable[str]) -> set[str]:
    return {name.rsplit(".", 2)[0] for name in names if name.endswith((".lora_A.weight", ".lora_B.weight"))}


def shortest_names(chosen: set[str], modules: list[str]) -> list[str]:
    """Returns names that select exactly `chosen` among `modules`: leaf names where those do, else full names."""
    names = set()
    for leaf in {module.rpartition(".")[2] for module in chosen}:
        alike = {module for module in modules if module.rpartition(".")[2] == leaf}
        names |= {leaf} if alike <= chosen else alike & chosen
    return sorted(names)
