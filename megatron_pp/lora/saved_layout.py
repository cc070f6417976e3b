"""How a LoRA adapter is laid out in its files for peft, vLLM or SGLang, and which adapters those servers refuse.

A pair is the A and the B of one adapted projection. A stack is a parameter in which transformers 5 keeps one or two
projections of all of a layer's experts.
"""

import functools
from collections.abc import Iterable
from typing import Any

from megatron_pp.config.lora import AdapterFormat
from megatron_pp.config.schema.keys import one_of
from megatron_pp.errors import ConfigError
from megatron_pp.families.adapter_formats import name_in_multimodal, rules_of
from megatron_pp.lora.peft_files import PEFT_TYPES, shortest_names
from megatron_pp.lora.targets import Targets


class SavedLayout:
    """The modules and the adapter_config.json that an adapter is saved with, for one `save_format`."""

    def __init__(self, targets: Targets, save_format: AdapterFormat, is_multimodal: bool) -> None:
        """Builds it. With `is_multimodal`, modules are named as in the multimodal class around the text model."""
        self.targets = targets
        self.is_multimodal = is_multimodal
        self.is_for_a_server = save_format != "peft"
        self._cfg, self._lora, self._names = targets.cfg, targets.lora, targets.names
        self.rules = rules_of(save_format, self._names.family, self._cfg, is_multimodal)

    def name_in_base(self, name: str) -> str:
        return name_in_multimodal(name) if self.is_multimodal else name

    @functools.cached_property
    def with_pairs(self) -> set[str]:
        """Returns the modules that get a pair: the adapted ones, and others that the reader needs, saved as zeros."""
        names = self._names
        modules = set(self.targets.adapted)
        in_experts = modules & names.in_experts
        if not self.is_for_a_server:  # peft needs all of an expert's projections only if a fused one is adapted
            fused = {name for stack in names.family.stacked_experts.values() if len(stack) > 1 for name in stack}
            in_experts = {module for module in in_experts if _leaf_name(module) in fused}
        layers = set(map(_parent, in_experts))
        modules |= {module for module in names.in_experts if _parent(module) in layers}
        for group in self.rules.fused:
            parents = {_parent(module) for module in modules if _leaf_name(module) in group}
            modules |= {f"{parent}.{leaf}" for parent in parents for leaf in group} & names.projections.keys()
        return modules

    @functools.cached_property
    def stacks(self) -> dict[str, list[str]]:
        """Returns, for each layer's experts, the stacks that get one pair. It is empty if each expert has its own."""
        if not self.rules.stacks_experts:
            return {}
        stacked = self._names.family.stacked_experts
        return {
            experts: [stack for stack, names in stacked.items() if f"{experts}.{names[0]}" in self.with_pairs]
            for experts in sorted(set(map(_parent, self.with_pairs & self._names.in_experts)))
        }

    def config(self) -> dict[str, Any]:
        """Returns the contents of adapter_config.json."""
        cfg, lora, names, targets = self._cfg, self._lora, self._names, self.targets
        # Where transformers has no `nn.Linear`, peft adapts the bare parameter, and then it allows no dropout.
        parameters = [f"{router}.weight" for router in sorted(targets.adapted & names.routers)]
        parameters += [f"{experts}.{stack}" for experts, stacks in self.stacks.items() for stack in stacks]
        has_tower = cfg.family is not None and cfg.family == names.family.multimodal_type
        config: dict[str, Any] = {
            "peft_type": PEFT_TYPES[lora.moe_lora_mode],
            "task_type": "SEQ_CLS" if cfg.value_head else "CAUSAL_LM",
            "base_model_name_or_path": None if has_tower and not self.is_multimodal else cfg.pretrained,
            "r": lora.rank,
            "lora_alpha": lora.alpha,
            "lora_dropout": 0.0 if parameters or self.with_pairs & names.in_experts else lora.dropout,
            "bias": "none",
            "target_modules": sorted(self._target_modules()),
            "modules_to_save": sorted(map(self.name_in_base, targets.saved)) or None,
            "ensure_weight_tying": cfg.tie_embeddings and targets.saved >= {names.embedding, names.head},
            "inference_mode": True,
        }
        if parameters:
            config["target_parameters"] = list(map(self.name_in_base, parameters))
        if wide := self._wide_stacks():
            config["rank_pattern"] = {rf".*\.{stack}": lora.rank * count for stack, count in wide.items()}
            config["alpha_pattern"] = {rf".*\.{stack}": lora.alpha * count for stack, count in wide.items()}
        return config

    def require_supported(self) -> None:
        """Raises ConfigError if the chosen server would refuse the adapter, or silently ignore a part of it."""
        if not self.is_for_a_server:
            return
        lora, names, targets = self._lora, self._names, self.targets
        if lora.moe_lora_mode != "per_projection":
            raise self.refusal(f"the bypass of moe_lora_mode={lora.moe_lora_mode}", "use per_projection")
        value_head = names.modules.get("value_head", {}).keys()
        if value_head and not self.rules.takes_value_head:
            raise self.refusal("a value head", "unset model_cfg.value_head")
        if whole := (targets.saved | targets.frozen) - value_head:
            raise self.refusal(f"{min(whole)}, which is saved whole", "use no modules_to_save or frozen_modules")
        if unsupported := targets.adapted - self._supported_modules():
            adaptable = [*names.projections, *names.routers]
            rest = shortest_names(targets.adapted - unsupported, adaptable)
            refused = one_of(shortest_names(unsupported, adaptable)[:4], "and")
            fix = f"set model_cfg.lora.target_modules=[{','.join(rest)}]" if rest else "name other target_modules"
            raise self.refusal(f"adapters on {refused}", fix)
        widest = lora.rank * max(self._wide_stacks().values(), default=1)
        if self.rules.max_rank and widest > self.rules.max_rank:
            raise self.refusal(f"a pair of rank {widest}, above {self.rules.max_rank}", "lower model_cfg.lora.rank")

    def refusal(self, what: str, fix: str) -> ConfigError:
        """Returns the error which says that the reader does not apply `what`."""
        return ConfigError(
            f"the adapter is to be saved for {self.rules.reader}, which does not apply {what}",
            advice=f"save it for peft, and serve a merged export; or, in a new run, {fix}",
        )

    def _supported_modules(self) -> set[str]:
        """Returns the modules that the server can adapt. It has none that the family lacks, such as a plug-in's."""
        names = self._names
        supported = self.rules.supported
        modules = (module for ours, theirs in names.modules.items() if ours not in names.unknown for module in theirs)
        return {module for module in modules if supported is None or _leaf_name(module) in supported}

    def _wide_stacks(self) -> dict[str, int]:
        """Returns the saved stacks that fuse several projections, with how many. Their pair has the ranks of all."""
        stacked = self._names.family.stacked_experts
        saved = {stack for stacks in self.stacks.values() for stack in stacks}
        return {stack: len(names) for stack, names in stacked.items() if stack in saved and len(names) > 1}

    def _target_modules(self) -> Iterable[str]:
        """Returns the `target_modules` of adapter_config.json."""
        names = self._names
        linears = [name for name in names.projections if not (self.rules.stacks_experts and name in names.in_experts)]
        chosen = self.with_pairs.intersection(linears)
        if (renamed := self.rules.target_names) is not None:
            return {renamed.get(leaf, leaf) for leaf in map(_leaf_name, chosen)}
        if self.is_multimodal:
            # The last part of a name alone would match in the vision tower. It would also match in the text-only class,
            # which would then load none of the tensors. With full names, peft raises an error there.
            return map(self.name_in_base, chosen)
        # peft matches targets against the modules of a loaded model, where only the leaf name is spelled as in files.
        shortest = (name.rpartition(".") for name in shortest_names(chosen, linears))
        return (parent + dot + names.family.stored_name(f".{leaf}")[1:] for parent, dot, leaf in shortest)


def _parent(module: str) -> str:
    return module.rpartition(".")[0]


def _leaf_name(module: str) -> str:
    return module.rpartition(".")[2]
