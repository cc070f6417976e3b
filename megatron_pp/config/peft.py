"""What an adapter's files say of it: adapter_config.json, and the names and shapes of its tensors."""

import functools
import json
import math
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from safetensors import SafetensorError, safe_open

from megatron_pp.config.lora import (
    EMBEDDING_MODULES,
    MIXTRAL_PROJECTIONS,
    MLP_PROJECTIONS,
    adaptable_modules,
    adapted_modules,
    savable_modules,
    saved_modules,
)
from megatron_pp.config.schema import Count, Positive, convert
from megatron_pp.errors import CheckpointError, ConfigError
from megatron_pp.hub import find_file, read_json

if TYPE_CHECKING:
    from megatron_pp.config.model import MegatronPPModelConfig

KEY = "model_cfg.lora.adapter"
CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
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


def neutral_name(name: str) -> str:
    """A Mixtral tensor or module under the names that Qwen3-MoE uses."""
    name = name.replace(".block_sparse_moe.", ".mlp.")
    return re.sub(r"(?<=\.)w[123](?=\.|$)", lambda found: MIXTRAL_PROJECTIONS[found[0]], name)


def mixtral_name(name: str) -> str:
    for theirs, ours in MIXTRAL_PROJECTIONS.items():
        name = name.replace(f".{ours}", f".{theirs}")
    return name.replace(".mlp.", ".block_sparse_moe.")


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


class AdapterFiles:
    def __init__(self, source: str, cfg: "MegatronPPModelConfig") -> None:
        self.source, self._cfg = source, cfg
        self.config = read_json(self._find(CONFIG_FILE))
        self.weights_path = self._find(WEIGHTS_FILE)
        try:
            with safe_open(self.weights_path, framework="pt") as file:
                self.metadata: dict[str, str] = file.metadata() or {}
                self._shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
        except (SafetensorError, OSError) as error:
            raise CheckpointError(f"cannot read {self.weights_path} ({error}); it may be truncated") from error
        self._refuse_unsupported()
        prefixes = {name.rsplit(".", 2)[0] for name in self._shapes if re.search(r"\.lora_[AB]\.weight$", name)}
        self.pairs = [self._pair(prefix) for prefix in sorted(prefixes)]
        # Under save_embedding_layers, peft writes a trained module twice more, under the names of its wrapper.
        names = [name for name in self._shapes if not re.search(r"\.(original_module|modules_to_save)\.weight$", name)]
        self.saved = {name: _module_of(name.removesuffix(".weight")) for name in names if ".lora_" not in name}
        """Tensors of whole modules, with those modules."""
        for name in names:
            if name.rsplit(".", 2)[0] not in prefixes and self.saved.get(name) not in savable_modules(cfg):
                if self.saved.get(name) in self._adaptable or ".lora_" in name:
                    raise self._unsupported(f"the tensor {name}")
                raise self.for_another_base(f"it has the tensor {name}, which has no place in this model")
        if not self.pairs:
            raise ConfigError(f"{KEY}={source} holds no LoRA weights; name another adapter")

    @functools.cached_property
    def trained(self) -> set[str]:
        """The whole modules that go on training. An embedding or head may also be there only to be loaded."""
        modules = set(self.saved.values())
        endings = convert(self.config.get("modules_to_save") or [], list[str], f"modules_to_save of {self.source}")
        trained = {module for module in modules if module not in EMBEDDING_MODULES or module.endswith(tuple(endings))}
        stays_tied = self._cfg.tie_embeddings and self._keeps_ties and trained & EMBEDDING_MODULES
        return trained | EMBEDDING_MODULES if stays_tied else trained

    @property
    def _keeps_ties(self) -> bool:
        """Our adapters always do, unless they say otherwise; the first ones did not have this field."""
        return bool(self.config.get("ensure_weight_tying", "base_fingerprint" in self.metadata))

    @property
    def unties_embeddings(self) -> bool:
        """peft trains a copy of a module, so the embedding and head of a tied model part unless it is told not to."""
        return bool(self.trained & EMBEDDING_MODULES) and not self._keeps_ties

    @property
    def vocab_size(self) -> int | None:
        """Where the file has both the embedding and the head, as after tokens were added to the base's."""
        rows = [self._shapes[name][0] for name, module in self.saved.items() if module in EMBEDDING_MODULES]
        return rows[0] if len(rows) == 2 else None

    def settings(self) -> dict[str, Any]:
        """For `LoRAConfig`. Pairs of a lower rank or another scale are padded and rescaled as they load."""
        widest = max(self.pairs, key=lambda pair: pair.rank)
        modules = {_for_all_experts(module) for pair in self.pairs for module in pair.modules}
        savable = savable_modules(self._cfg)
        return {
            "rank": widest.rank,
            "alpha": widest.scale * widest.rank,
            "target_modules": _shortest_names({m for m in modules if ".bypass" not in m}, adaptable_modules(self._cfg)),
            "modules_to_save": _shortest_names(self.trained, savable) or None,
            "frozen_modules": _shortest_names(set(self.saved.values()) - self.trained, savable) or None,
            "moe_lora_mode": next(mode for mode, kind in _PEFT_TYPES.items() if kind == self.config["peft_type"]),
        }

    def for_another_base(self, evidence: str) -> CheckpointError:
        base = self.config.get("base_model_name_or_path")
        fix = f"load it over {base}" if base else "load it over the model that it was trained on"
        return CheckpointError(f"{KEY}={self.source} is for another base model: {evidence}; {fix}")

    def _unsupported(self, what: str) -> ConfigError:
        return ConfigError(
            f"{KEY}={self.source} has {what}, which is not supported; use plain LoRA, "
            "or merge it with peft's merge_and_unload and name the result as model_cfg.pretrained"
        )

    def _find(self, filename: str) -> Path:
        if (path := find_file(self.source, filename, KEY)) is None:
            raise ConfigError(f"{KEY}={self.source} has no {filename}; name an adapter's folder, saved as safetensors")
        return path

    def _refuse_unsupported(self) -> None:
        version = self.metadata.get("format_version", "1")
        if version != str(ADAPTER_FORMAT_VERSION):
            raise CheckpointError(f"{self.weights_path} has format version {version}; upgrade megatron_pp")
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
            raise CheckpointError(f"{self.weights_path}: {prefix} lacks a matching lora_A and lora_B; save it again")
        module, rank = _module_of(prefix).removesuffix(".base_layer"), a[0]
        modules: tuple[str, ...] = (module,)
        name_in_peft, moe = module, self._cfg.moe
        if is_stacked := module.endswith(".experts") and moe is not None:
            assert moe is not None
            is_gate_up = (a[1], b[0]) == (self._cfg.hidden_size, 2 * (moe.ffn_hidden_size or 0))
            modules = (f"{module}.gate_proj", f"{module}.up_proj") if is_gate_up else (f"{module}.down_proj",)
            name_in_peft = f"{module}.{'gate_up_proj' if is_gate_up else 'down_proj'}"
            if rank % moe.num_experts:
                raise self.for_another_base(f"{prefix} is not for {moe.num_experts} experts")
            rank //= moe.num_experts
        known = _for_all_experts(modules[0])
        if known in EMBEDDING_MODULES or known.endswith(".mlp.gate"):
            raise self._unsupported(f"an adapter on {module}")
        if not known.endswith(".bypass") and known not in self._adaptable:
            raise self.for_another_base(f"it adapts {module}, which is not a projection in this model's blocks")
        patterns = self.config.get("alpha_pattern") or {}
        alphas = (alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", name_in_peft))
        default_alpha = convert(self.config.get("lora_alpha"), Positive, f"lora_alpha of {self.source}")
        if len(modules) == 2 and not self.config.get("rank_pattern"):
            # peft doubles rank and alpha for the fused pair, and does not always save that it did.
            default_alpha *= rank / convert(self.config.get("r"), Count, f"r of {self.source}")
        alpha = next(alphas, default_alpha)
        return Pair(
            prefix, modules, is_stacked, rank, alpha / (math.sqrt(rank) if self.config.get("use_rslora") else rank)
        )

    @functools.cached_property
    def _adaptable(self) -> set[str]:
        return set(adaptable_modules(self._cfg))


def _with_mixtral_leaf(name: str) -> str:
    """peft matches targets against the modules of transformers 5, where only the last word is Mixtral's own."""
    parent, dot, leaf = name.rpartition(".")
    return parent + dot + mixtral_name(f".{leaf}")[1:]


def _for_all_experts(module: str) -> str:
    return re.sub(r"\.experts\.\d+\.", ".experts.", module)


def _module_of(prefix: str) -> str:
    return neutral_name(prefix.removeprefix(TENSOR_PREFIX))


def _shortest_names(chosen: set[str], modules: list[str]) -> list[str]:
    """Last words where they select exactly `chosen`, else whole names."""
    names = set()
    for leaf in {module.rpartition(".")[2] for module in chosen}:
        alike = {module for module in modules if module.rpartition(".")[2] == leaf}
        names |= {leaf} if alike <= chosen else alike & chosen
    return sorted(names)


def modules_for_peft(cfg: "MegatronPPModelConfig") -> set[str]:
    """peft adapts the experts' gate and up projections together, and loads them only along with down.

    Those that we leave out are saved as zeros.
    """
    modules = adapted_modules(cfg)
    fused = {module.rpartition(".")[0] for module in modules if re.search(r"\.experts\.(gate|up)_proj$", module)}
    return modules | {f"{experts}.{name}" for experts in fused for name in MLP_PROJECTIONS}


def adapter_config(cfg: "MegatronPPModelConfig") -> dict[str, Any]:
    assert cfg.lora is not None
    lora, modules = cfg.lora, modules_for_peft(cfg)
    targets = _shortest_names(modules, adaptable_modules(cfg))
    if cfg.is_mixtral:
        targets = sorted(_with_mixtral_leaf(name) for name in targets)
    return {
        "peft_type": _PEFT_TYPES[lora.moe_lora_mode],
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": cfg.pretrained,
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "lora_dropout": 0.0
        if any(".experts." in module for module in modules)
        else lora.dropout,  # peft takes none there
        "bias": "none",
        "target_modules": targets,
        "modules_to_save": sorted(saved_modules(cfg)) or None,
        "ensure_weight_tying": cfg.tie_embeddings and saved_modules(cfg) >= EMBEDDING_MODULES,
        "inference_mode": True,
    }
