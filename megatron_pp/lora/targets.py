"""Chooses the modules that get LoRA adapters and those that are saved whole, from their Hugging Face names."""

from collections.abc import Iterable

from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.config.schema.keys import one_of
from megatron_pp.errors import ConfigError
from megatron_pp.families.weight_names import WeightNames


class Targets:
    """The modules that `model_cfg.lora` selects, by their Hugging Face names.

    As in peft, users name a module by any ending of its dotted name. The constructor raises ConfigError for an ending
    that matches nothing, or a setting that the model cannot honour.
    """

    def __init__(self, cfg: MegatronPPModelConfig, names: WeightNames) -> None:
        assert cfg.lora is not None
        self.cfg, self.lora, self.names = cfg, cfg.lora, names
        mode = self.lora.moe_lora_mode
        if mode != "per_projection" and cfg.moe is None:
            raise ConfigError(
                f"model_cfg.lora.moe_lora_mode={mode} bypasses experts, and this model has none",
                advice="use per_projection",
            )
        if cfg.moe and cfg.moe.bias_update_rate:
            raise ConfigError(
                "model_cfg.moe.bias_update_rate would change the base that LoRA freezes", advice="set it to 0"
            )
        self.saved = self._whole_modules("modules_to_save")
        """The modules that are trained in full."""
        if cfg.value_head:  # a base model has none
            self.saved |= names.modules["value_head"].keys()
        self.frozen = self._whole_modules("frozen_modules") - self.saved
        """The modules whose weights the adapter replaces, and that nothing trains."""
        if not names.projections:
            raise ConfigError(
                "model_cfg.lora finds no linear to adapt in the layers", advice="give a block one, or unset lora"
            )
        wanted = self.lora.target_modules
        adaptable = [*names.projections, *sorted(names.routers)]
        chosen = set(names.projections) if wanted is None else self._matching(adaptable, "target_modules")
        if both := chosen & (self.saved | self.frozen):
            raise ConfigError(
                f"model_cfg.lora both adapts {min(both)} and saves it whole", advice="name it in one list only"
            )
        self.adapted = chosen if mode == "per_projection" else chosen - names.in_experts
        """The projections that get an adapter of their own. A bypass takes the place of those inside experts."""
        if not self.adapted and mode == "per_projection":
            raise ConfigError(
                "model_cfg.lora.target_modules is empty, so there is nothing to adapt",
                advice="name a module or unset it",
            )

    def require_complete_modules(self) -> None:
        """Raises ConfigError if a name selects only a part of the module that it names.

        Only a new adapter is checked. One that exists keeps the modules that it has.
        """
        everything = [module for hf_names in self.names.modules.values() for module in hf_names]
        for ending in self.lora.modules_to_save or []:
            has_own_weights = any(f".{module}".endswith(f".{ending}") for module in self.saved)
            trained = self.saved | self.adapted if has_own_weights else self.saved
            if left_out := [module for module in _inside(ending, everything) if module not in trained]:
                inside = _inside(ending, self.names.savable_modules)
                savable = dict.fromkeys(_name_starting_at(ending, module) for module in inside)
                instead = f"name {one_of(savable)} instead, and " if savable else ""
                raise ConfigError(
                    f"model_cfg.lora.modules_to_save: {ending!r} holds {left_out[0]}, which cannot be trained in full "
                    "beside adapters",
                    advice=f"{instead}adapt its projections with target_modules",
                )
        covered = self.adapted if self.lora.moe_lora_mode == "per_projection" else self.adapted | self.names.in_experts
        for ending in self.lora.target_modules or []:
            if left_out := [module for module in _inside(ending, self.names.projections) if module not in covered]:
                parent = _name_starting_at(ending, left_out[0]).rpartition(".")[0]
                raise ConfigError(
                    f"model_cfg.lora.target_modules: {ending!r} takes only the projections directly inside it, and not "
                    f"{left_out[0]}",
                    advice=f"add {parent}, or name the projections",
                )

    def _whole_modules(self, key: str) -> set[str]:
        """Returns the modules that the config's `key` names. A tied embedding and head are selected together."""
        modules = self._matching(self.names.savable_modules, key)
        tied = {self.names.embedding, self.names.head}
        return modules | tied if self.cfg.tie_embeddings and modules & tied else modules

    def _matching(self, modules: list[str], key: str) -> set[str]:
        """Returns those of `modules` that an ending in the config's `key` names, or whose direct parent it names."""
        aliases = self.names.family.expert_aliases
        in_experts = self.names.in_experts
        matched = set()
        for ending in getattr(self.lora, key) or []:
            prefix, dot, leaf = ending.rpartition(".")
            wanted = f".{prefix}{dot}{aliases.get(leaf, leaf)}"
            among = [module for module in modules if leaf not in aliases or module in in_experts]
            inside = {module for module in among if f".{module.rpartition('.')[0]}".endswith(wanted)}
            if key == "target_modules":  # a router is adapted only by its own name
                inside -= self.names.routers
            found = inside | {module for module in among if f".{module}".endswith(wanted)}
            if not found:
                choices = list(dict.fromkeys(module.rpartition(".")[2] for module in modules))
                if not in_experts.isdisjoint(modules):
                    choices.append("experts")
                example = next((module for module in reversed(modules) if module not in in_experts), modules[-1])
                longer = f", or a longer ending of a name such as {example}" if dot else ""
                advice = f"use {one_of(choices)}{longer}"
                if key == "target_modules" and ending in ("all-linear", "all_linear", "all"):
                    advice = "leave it unset, or set it to None, to adapt every projection in the blocks"
                raise ConfigError(f"model_cfg.lora.{key}: {ending!r} matches no module of this model", advice=advice)
            matched |= found
        return matched


def _inside(ending: str, modules: Iterable[str]) -> list[str]:
    """Returns the `modules` that lie at any depth inside one whose name has this ending."""
    return [module for module in modules if f".{ending}." in f".{module}"]


def _name_starting_at(ending: str, module: str) -> str:
    """Returns the part of a module's name that starts with `ending`."""
    return module[f".{module}".index(f".{ending}.") :]
