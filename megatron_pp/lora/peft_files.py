"""What an adapter's files say of it: adapter_config.json, and the names and shapes of its tensors."""

import functools
import json
import math
import re
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open

from megatron_pp.config.model import WEIGHTLESS_KEYS, MegatronPPModelConfig
from megatron_pp.config.schema import Count, Positive, convert
from megatron_pp.errors import CheckpointError, ConfigError
from megatron_pp.families.family import Family
from megatron_pp.families.weight_names import WeightNames
from megatron_pp.hub import find_file, read_json
from megatron_pp.lora.targets import Targets

KEY = "model_cfg.lora.adapter"
CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
WEIGHTLESS_FIELD = "model_cfg"
"""Under this name our adapters' metadata has the weightless keys, which a run may have changed in its base."""
TENSOR_PREFIX = "base_model.model."
ADAPTER_FORMAT_VERSION = 1

# A bypass has a type of its own, so that no other tool takes it for plain LoRA.
_PEFT_TYPES = {"per_projection": "LORA", "perft_e": "MEGATRON_PP_PERFT_E", "perft_s": "MEGATRON_PP_PERFT_S"}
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
# The others, such as PiSSA, change the base or what is trained.
_PLAIN_INITIALISATIONS = ("none", "true", "false", "gaussian", "eva", "orthogonal")


class Pair(NamedTuple):
    """One A and B in the file."""

    prefix: str
    """Of `.lora_A.weight` and `.lora_B.weight`."""
    modules: tuple[str, ...]
    """What it adapts. peft's pair over all experts' gate and up projections has two."""
    is_stacked: bool
    """Whether it covers all experts of a layer, as peft saves them under transformers 5."""
    rank: int
    scale: float
    is_block_diagonal: bool
    """Whether each of its modules has a run of the rank to itself, as in the stacks that we save. `rank` is one's."""


class AdapterFiles:
    def __init__(self, source: str, cfg: MegatronPPModelConfig, names: WeightNames) -> None:
        self.source, self._cfg, self._names, self._family = source, cfg, names, names.family
        self._embeddings = {names.embedding, names.head}
        self.config = read_json(self._find(CONFIG_FILE))
        self.weights_path = self._find(WEIGHTS_FILE)
        try:
            with safe_open(self.weights_path, framework="pt") as file:
                self.metadata: dict[str, str] = file.metadata() or {}
                self._shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
        except (SafetensorError, OSError) as error:
            raise CheckpointError(f"cannot read {self.weights_path} ({error})", advice="it may be truncated") from error
        self._refuse_unsupported()
        prefixes = {name.rsplit(".", 2)[0] for name in self._shapes if re.search(r"\.lora_[AB]\.weight$", name)}
        self.pairs = [self._pair(prefix) for prefix in sorted(prefixes)]
        # Under save_embedding_layers, peft writes a trained module twice more, under the names of its wrapper.
        stored = [name for name in self._shapes if not re.search(r"\.(original_module|modules_to_save)\.\w+$", name)]
        self.saved = {name: self._module_of(name.rpartition(".")[0]) for name in stored if ".lora_" not in name}
        """Tensors of whole modules, with those modules."""
        for name in stored:
            if name.rsplit(".", 2)[0] not in prefixes and self.saved.get(name) not in names.whole_modules:
                if self.saved.get(name) in names.projections or ".lora_" in name:
                    raise self._unsupported(f"the tensor {name}")
                if name.endswith(f".{names.family.outer_names['value_head']}.weight"):
                    raise ConfigError(f"{KEY}={source} has a value head", advice="set model_cfg.value_head=true")
                raise self.for_another_base(f"it has the tensor {name}, which has no place in this model")
        if not self.pairs:
            raise ConfigError(f"{KEY}={source} holds no LoRA weights", advice="name another adapter")

    @functools.cached_property
    def trained(self) -> set[str]:
        """The whole modules that go on training. An embedding or head may also be there only to be loaded."""
        modules = set(self.saved.values())
        endings = convert(self.config.get("modules_to_save") or [], list[str], f"modules_to_save of {self.source}")
        trained = {module for module in modules if module not in self._embeddings or module.endswith(tuple(endings))}
        stays_tied = self._cfg.tie_embeddings and self._keeps_ties and trained & self._embeddings
        return trained | self._embeddings if stays_tied else trained

    @property
    def _keeps_ties(self) -> bool:
        """Our adapters always do, unless they say otherwise; the first ones did not have this field."""
        return bool(self.config.get("ensure_weight_tying", "base_fingerprint" in self.metadata))

    @property
    def unties_embeddings(self) -> bool:
        """peft trains a copy of a module, so the embedding and head of a tied model part unless it is told not to."""
        return bool(self.trained & self._embeddings) and not self._keeps_ties

    @property
    def weightless_settings(self) -> dict[str, Any]:
        """The rotary settings, window and epsilon that it was trained with. Empty if it does not say."""
        try:
            stated = json.loads(self.metadata.get(WEIGHTLESS_FIELD, "{}"))
            return {name: stated[name] for name in WEIGHTLESS_KEYS if name in stated}
        except (ValueError, TypeError) as error:
            raise CheckpointError(
                f"the metadata of {self.weights_path} is damaged ({error})", advice="restore it"
            ) from error

    @property
    def vocab_size(self) -> int | None:
        """Where the file has both the embedding and the head, as after tokens were added to the base's."""
        rows = [self._shapes[name][0] for name, module in self.saved.items() if module in self._embeddings]
        return rows[0] if len(rows) == 2 else None

    def settings(self) -> dict[str, Any]:
        """For `LoRAConfig`. Pairs of a lower rank or another scale are padded and rescaled as they load."""
        widest = max(self.pairs, key=lambda pair: pair.rank)
        modules = {self._family.for_all_experts(module) for pair in self.pairs for module in pair.modules}
        savable = self._names.whole_modules
        return {
            "rank": widest.rank,
            "alpha": widest.scale * widest.rank,
            "target_modules": _shortest_names(
                {m for m in modules if ".bypass" not in m}, [*self._names.projections, *self._names.routers]
            ),
            "modules_to_save": _shortest_names(self.trained, savable) or None,
            "frozen_modules": _shortest_names(set(self.saved.values()) - self.trained, savable) or None,
            "moe_lora_mode": next(mode for mode, kind in _PEFT_TYPES.items() if kind == self.config["peft_type"]),
        }

    def for_another_base(self, evidence: str) -> CheckpointError:
        base = self.config.get("base_model_name_or_path")
        fix = f"load it over {base}" if base else "load it over the model that it was trained on"
        return CheckpointError(f"{KEY}={self.source} is for another base model: {evidence}", advice=f"{fix}")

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
        refused += ["peft_type"] * (config.get("peft_type") not in _PEFT_TYPES.values())
        refused += ["bias"] * (config.get("bias", "none") != "none")
        refused += ["init_lora_weights"] * (str(config.get("init_lora_weights")).lower() not in _PLAIN_INITIALISATIONS)
        if refused:
            value = json.dumps(config.get(refused[0]))[:80]
            raise self._unsupported(f"{refused[0]}={value}")

    def _pair(self, prefix: str) -> Pair:
        a, b = (self._shapes.get(f"{prefix}.lora_{side}.weight", []) for side in "AB")
        if len(a) != 2 or len(b) != 2 or a[0] != b[1] or not a[0]:
            raise CheckpointError(
                f"{self.weights_path}: {prefix} lacks a matching lora_A and lora_B", advice="save it again"
            )
        module, rank = self._module_of(prefix).removesuffix(".base_layer"), a[0]
        modules: tuple[str, ...] = (module,)
        name_in_peft, moe = module, self._cfg.moe
        if is_stacked := any(name.rpartition(".")[0] == module for name in self._names.in_experts):
            assert moe is not None
            name_in_peft, modules = self._stack_of(module, (b[0], a[1]))
            if rank % moe.num_experts:
                raise self.for_another_base(f"{prefix} is not for {moe.num_experts} experts")
            rank //= moe.num_experts
        known = self._family.for_all_experts(modules[0])
        if known in self._embeddings:
            raise self._unsupported(f"an adapter on {module}")
        if not known.endswith(".bypass") and known not in self._names.projections.keys() | self._names.routers:
            raise self.for_another_base(f"it adapts {module}, which is not a projection in this model's blocks")
        patterns = self.config.get("alpha_pattern") or {}
        alphas = (alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", name_in_peft))
        default_alpha = convert(self.config.get("lora_alpha"), Positive, f"lora_alpha of {self.source}")
        if len(modules) == 2 and not self.config.get("rank_pattern"):
            # peft doubles rank and alpha for the fused pair, and does not always save that it did.
            default_alpha *= rank / convert(self.config.get("r"), Count, f"r of {self.source}")
        alpha = next(alphas, default_alpha)
        scale = alpha / (math.sqrt(rank) if self.config.get("use_rslora") else rank)
        is_ours = is_stacked and "base_fingerprint" in self.metadata
        return Pair(prefix, modules, is_stacked, rank // len(modules) if is_ours else rank, scale, is_ours)

    def _stack_of(self, experts: str, shape: tuple[int, int]) -> tuple[str, tuple[str, ...]]:
        """peft's name for a stack of all experts, and the modules in it. Only their shapes tell the stacks apart."""
        for stack, projections in self._family.stacked_experts.items():
            found = f"{experts}.{stack}", tuple(f"{experts}.{projection}" for projection in projections)
            sizes = [self._names.projections[module] for module in found[1]]
            if (sum(outputs for outputs, _ in sizes), sizes[0][1]) == shape:
                break
        return found

    def _module_of(self, prefix: str) -> str:
        return self._family.loaded_name(prefix.removeprefix(TENSOR_PREFIX))


def _shortest_names(chosen: set[str], modules: list[str]) -> list[str]:
    """Last words where they select exactly `chosen`, else whole names."""
    names = set()
    for leaf in {module.rpartition(".")[2] for module in chosen}:
        alike = {module for module in modules if module.rpartition(".")[2] == leaf}
        names |= {leaf} if alike <= chosen else alike & chosen
    return sorted(names)


def adapter_config(targets: Targets) -> dict[str, Any]:
    cfg, lora, names = targets.cfg, targets.lora, targets.names
    # peft matches targets against the modules of a loaded model, where only the last word is spelled as in files.
    family, in_base = names.family, functools.partial(names.family.name_in_base, cfg)
    # What is no `nn.Linear` to transformers, peft adapts as a bare parameter.
    stacked = set() if family.peft_stacks_adapters else names.in_experts
    parameters = [f"{router}.weight" for router in sorted(targets.adapted & names.routers)]
    parameters += [f"{experts}.{stack}" for experts, stacks in targets.stacks.items() for stack in stacks if stacked]
    linears = [name for name in names.projections if name not in stacked]
    shortest = (
        in_base(name).rpartition(".") for name in _shortest_names(targets.for_peft.intersection(linears), linears)
    )
    target_modules = sorted(parent + dot + family.stored_name(f".{leaf}")[1:] for parent, dot, leaf in shortest)
    return {
        "peft_type": _PEFT_TYPES[lora.moe_lora_mode],
        "task_type": "SEQ_CLS" if cfg.value_head else "CAUSAL_LM",
        "base_model_name_or_path": cfg.pretrained,
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "lora_dropout": 0.0
        if parameters or targets.for_peft & names.in_experts
        else lora.dropout,  # peft takes none there
        "bias": "none",
        "target_modules": target_modules,
        "modules_to_save": sorted(map(in_base, targets.saved)) or None,
        "ensure_weight_tying": cfg.tie_embeddings and targets.saved >= {names.embedding, names.head},
        "inference_mode": True,
        **({"target_parameters": parameters} if parameters else {}),
        **(_patterns_of_stacks(targets) if stacked & targets.for_peft else {}),
        **({"exclude_modules": _other_modalities(family)} if in_base(names.embedding) != names.embedding else {}),
    }


def _patterns_of_stacks(targets: Targets) -> dict[str, Any]:
    """A stack's pair has the ranks of all its projections."""
    lora, stacked = targets.lora, targets.names.family.stacked_experts
    wide = {rf".*\.{stack}": len(names) for stack, names in stacked.items() if len(names) > 1}
    return {
        "rank_pattern": {pattern: lora.rank * count for pattern, count in wide.items()},
        "alpha_pattern": {pattern: lora.alpha * count for pattern, count in wide.items()},
    }


def _other_modalities(family: Family) -> str:
    """A pattern for their modules, which have the same last words as the text model's."""
    return f"({'|'.join(map(re.escape, family.other_modalities))}).*"
