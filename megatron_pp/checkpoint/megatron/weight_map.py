"""Maps each of our parameters to megatron-core's tensors, and to the order that its rows have there.

megatron-core's keys vary with the model's layer spec and its release. Layers and experts may be stacked in one tensor
or have a key each, and a norm may be fused into the linear after it. So the tables below list every spelling, and the
first that the checkpoint has is taken. Rows are reordered where the two layouts differ, as in the fused QKV matrix.
"""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_pp.checkpoint.megatron.arguments import Arguments
from megatron_pp.checkpoint.megatron.folder import MegatronFolder
from megatron_pp.errors import CheckpointError
from megatron_pp.model.mixers.attention import Attention
from megatron_pp.model.mixers.gated_delta_net import GatedDeltaNet
from megatron_pp.model.modules.layers import RMSNorm
from megatron_pp.model.modules.rope import rotary_width
from megatron_pp.model.moe.experts import Experts
from megatron_pp.outline import Outline, layer_of
from megatron_pp.utils.text import first_few

EMBEDDING = "embedding.word_embeddings.weight"

_OUTER = {
    "embedding.weight": EMBEDDING,
    "final_norm.weight": "decoder.final_layernorm.weight",
    "head.weight": "output_layer.weight",
}
_OF_PREDICTION = {
    "embedding_norm.weight": "enorm.weight",
    "hidden_norm.weight": "hnorm.weight",
    "projection.weight": "eh_proj.weight",
    "final_norm.weight": "final_layernorm.weight",
}
# The next tables list the Megatron spellings of each of our names in a block. Names joined by + are concatenated by
# rows.
# Transformer Engine keeps a norm inside the linear that follows it, where the local layers give it a name.
_IN_MIXER = {
    "qkv.weight": ["linear_qkv.weight"],
    "qkv.bias": ["linear_qkv.bias"],
    "q_norm.weight": ["q_layernorm.weight"],
    "k_norm.weight": ["k_layernorm.weight"],
    "out.weight": ["linear_proj.weight", "out_proj.weight"],
    "out.bias": ["linear_proj.bias"],
    "sinks": ["core_attention.softmax_offset"],
    "query.weight": ["linear_q_proj.weight"],
    "down.weight": ["linear_q_down_proj.weight+linear_kv_down_proj.weight"],
    "key_value_down.weight": ["linear_kv_down_proj.weight"],
    "query_norm.weight": ["linear_q_up_proj.layer_norm_weight", "q_layernorm.weight"],
    "query_up.weight": ["linear_q_up_proj.weight"],
    "key_value_norm.weight": ["linear_kv_up_proj.layer_norm_weight", "kv_layernorm.weight"],
    "key_value_up.weight": ["linear_kv_up_proj.weight"],
    "qkvz.weight": ["in_proj.weight.query+in_proj.weight.key+in_proj.weight.value+in_proj.weight.z"],
    "ba.weight": ["in_proj.weight.beta+in_proj.weight.alpha"],
    "conv.weight": ["conv1d.weight.query+conv1d.weight.key+conv1d.weight.value"],
    "A_log": ["A_log"],
    "dt_bias": ["dt_bias"],
    "norm.weight": ["out_norm.weight"],
}
_IN_MLP = {
    "gate_up.weight": ["linear_fc1.weight", "linear_fc1.weight_w+linear_fc1.weight_v"],
    "gate_up.bias": ["linear_fc1.bias", "linear_fc1.bias_w+linear_fc1.bias_v"],
    "down.weight": ["linear_fc2.weight"],
    "down.bias": ["linear_fc2.bias"],
}
_IN_BLOCK = {
    "attention_norm.weight": [
        "self_attention.linear_qkv.layer_norm_weight",
        "self_attention.in_proj.layer_norm_weight",
        "input_layernorm.weight",
    ],
    "mlp_norm.weight": ["mlp.linear_fc1.layer_norm_weight", "pre_mlp_layernorm.weight"],
    "mlp.router.weight": ["mlp.router.weight"],
    "mlp.router.bias": ["mlp.router.bias"],
    "mlp.router.selection_bias": ["mlp.router.expert_bias"],
    "mlp.shared_gate.weight": ["mlp.shared_experts.gate_weight"],
}
_MODULES = {
    "": ("", _IN_BLOCK),
    "attention.": ("self_attention.", _IN_MIXER),
    "mlp.": ("mlp.", _IN_MLP),
    "mlp.shared.": ("mlp.shared_experts.", _IN_MLP),
    "mlp.experts.": ("mlp.experts.experts.", _IN_MLP),
}
_FIX = "describe the model as it was trained, with --config, --recipe or model_cfg.KEY=VALUE"


class _Place(NamedTuple):
    """A location among Megatron's tensors: a key `prefix`, and an index into tensors that stack layers and experts.

    `position` is that index, and `counts` has the sizes of the stacked dimensions, which come first.
    """

    prefix: str
    position: tuple[int, ...] = ()
    counts: tuple[int, ...] = ()

    def inside(self, prefix: str) -> "_Place":
        return self._replace(prefix=self.prefix + prefix)

    def of_item(self, number: int, count: int) -> list["_Place"]:
        """Returns both possible places of one layer or expert out of `count`: in a stack, or under a key of its own."""
        return [_Place(self.prefix, (*self.position, number), (*self.counts, count)), self.inside(f"{number}.")]


class Source(NamedTuple):
    """The Megatron tensors that make up one of our parameters, or one expert's part of it."""

    name: str
    expert: int | None
    keys: list[str]
    """The keys of the tensors, which are concatenated by rows."""
    position: tuple[int, ...]
    rows: Tensor | slice
    """The index of Megatron's row for each of our rows."""
    shift: int
    """The number to add to a norm's weight, where only one of the two models multiplies by one plus the weight."""

    def gather(self, read: Callable[[str, tuple[int, ...]], Tensor]) -> Tensor:
        """Assembles our tensor from what `read` returns for each key: the weight, or any state with its layout."""
        parts = [read(key, self.position) for key in self.keys]
        return (torch.cat(parts) if len(parts) > 1 else parts[0])[self.rows]


class WeightMap:
    """The source of each parameter. Raises CheckpointError unless the model and `weights` match one to one."""

    def __init__(self, outline: Outline, folder: MegatronFolder, weights: set[str], args: Arguments) -> None:
        self._outline, self._folder, self._weights, self._args = outline, folder, weights, args
        if (latent := outline.cfg.latent_attention) and not latent.interleaved_rotary:
            raise CheckpointError(
                "megatron-core's latent attention rotates neighbouring features as pairs",
                advice="set model_cfg.latent_attention.interleaved_rotary=true",
            )
        self._rows = functools.cache(self._row_order)
        self.sources = [source for name in outline.shapes for source in self._sources_of(name)]
        self.biases = {name: self._find(name, None) for name in outline.selection_biases}
        """The source of each router's selection bias, or None for a router that had none."""
        used = {key for source in (*self.sources, *self.biases.values()) if source for key in source.keys}
        if unused := sorted(weights - used):
            fix = "set model_cfg.mtp.num_layers" if unused[0].startswith("mtp.") else _FIX
            raise CheckpointError(
                f"{folder.path} holds {first_few(unused, 1)}, which the model has no place for", advice=fix
            )

    def _sources_of(self, name: str) -> Iterator[Source]:
        experts = range(self._outline.shapes[name][0]) if name in self._outline.of_experts else [None]
        for expert in experts:
            if source := self._find(name, expert):
                yield source
            elif first := next(self._candidates(name, expert), None):
                _, keys = first
                raise CheckpointError(f"{self._folder.path} has no {keys[0]} for the model's {name}", advice=_FIX)
            else:
                raise CheckpointError(f"megatron-core's GPT model has nothing like the model's {name}", advice=_FIX)

    def _find(self, name: str, expert: int | None) -> Source | None:
        for place, keys in self._candidates(name, expert):
            if self._weights.issuperset(keys):
                self._require_shape(name, expert, place, keys)
                return Source(name, expert, keys, place.position, self._rows(name), self._shift(name))
        return None

    def _candidates(self, name: str, expert: int | None) -> Iterator[tuple[_Place, list[str]]]:
        """Yields each place and list of keys under which Megatron may have stored a parameter."""
        cfg = self._outline.cfg
        layer = layer_of(name)
        if layer is None:
            if name in _OUTER:
                yield _Place(""), [_OUTER[name]]
            return
        inner = name.split(".", 2)[2]
        blocks = _Place("decoder.layers.").of_item(layer, cfg.num_layers)
        if layer in cfg.mtp_layers:
            own = _Place(f"mtp.layers.{layer - cfg.num_layers}.")
            if inner in _OF_PREDICTION:
                yield own, [own.prefix + _OF_PREDICTION[inner]]
            inner = inner.removeprefix("layer.")
            blocks = [own.inside("transformer_layer."), own.inside("mtp_model_layer.")]
        for ours, (theirs, spellings) in _MODULES.items():
            if not inner.startswith(ours):
                continue
            places = [block.inside(theirs) for block in blocks]
            if expert is not None:
                places = [each for place in places for each in place.of_item(expert, self._outline.shapes[name][0])]
            for spelling in spellings.get(inner.removeprefix(ours), []):
                yield from ((place, [place.prefix + key for key in spelling.split("+")]) for place in places)

    def _require_shape(self, name: str, expert: int | None, place: _Place, keys: list[str]) -> None:
        depth = len(place.counts)
        own_shape = (self._outline.shapes | self._outline.selection_biases)[name]
        rows, *across = own_shape if expert is None else own_shape[1:]
        shapes = [self._folder.shapes[key] for key in keys]
        fits = all(
            len(shape) > depth and [*shape[:depth], *shape[depth + 1 :]] == [*place.counts, *across] for shape in shapes
        )
        found = sum(shape[depth] for shape in shapes) if fits else 0
        if found < rows or (found > rows and not _has_vocabulary_rows(name)):
            stored = " and ".join(f"{key} of shape {list(shape)}" for key, shape in zip(keys, shapes, strict=True))
            raise CheckpointError(
                f"{self._folder.path} has {stored}, where the model's {name} needs {[*place.counts, rows, *across]}",
                advice=_FIX,
            )

    def _shift(self, name: str) -> int:
        module = self._outline.decoder.get_submodule(name.rpartition(".")[0])
        return int(self._args.apply_layernorm_1p) - module.zero_centred if isinstance(module, RMSNorm) else 0

    def _row_order(self, name: str) -> Tensor | slice:
        """Returns the index of Megatron's row for each row of our parameter."""
        outline = self._outline
        if _has_vocabulary_rows(name):
            return slice(outline.cfg.sizes.vocab)
        owner_name, _, part = name.rpartition(".")[0].rpartition(".")
        owner = outline.decoder.get_submodule(owner_name)
        if isinstance(owner, Attention) and part == "qkv":
            return self._ungrouped_heads(owner)
        if isinstance(owner, Attention) and part in ("q_norm", "k_norm"):
            return self._head_features()
        if isinstance(owner, Experts) and part == "gate_up" and owner.limit:  # gate and up features alternate
            return torch.arange(outline.shapes[name][1]).view(2, -1).T.flatten()
        if isinstance(owner, GatedDeltaNet) and part in ("qkvz", "ba") and owner.interleaved:
            sizes = owner.core.sizes
            sections = torch.arange(outline.shapes[name][0]).split(
                owner.widths if part == "qkvz" else sizes.value_heads
            )
            return torch.cat([section.view(sizes.key_heads, -1) for section in sections], dim=1).flatten()
        return slice(None)

    def _ungrouped_heads(self, attention: Attention) -> Tensor:
        """Returns the row order of the fused QKV matrix.

        Megatron keeps each group's queries, gates, key and value together. We have all queries first, each followed by
        its gate, then all keys, then all values.
        """
        queries = attention.heads // attention.groups
        kinds = 2 if attention.is_gated else 1
        rows = torch.arange(attention.qkv.out_features).view(attention.groups, -1, attention.head_dim)
        q_and_gates, k, v = rows.split([kinds * queries, 1, 1], dim=1)
        q, *gates = q_and_gates.split(queries, dim=1)  # [groups, queries, head_dim]
        features = self._head_features()
        by_head = torch.stack([q[..., features], *gates], dim=2)
        return torch.cat([by_head.flatten(), k[..., features].flatten(), v.flatten()])

    def _head_features(self) -> Tensor:
        """Returns the order of a head's features.

        With `rotary_interleaved`, Megatron's RoPE pairs neighbouring features. Ours pairs those half the width apart.
        """
        features = torch.arange(self._outline.cfg.sizes.head_dim)
        width = rotary_width(self._outline.cfg)
        if not self._args.rotary_interleaved:
            return features
        return torch.cat([features[:width:2], features[1:width:2], features[width:]])


def _has_vocabulary_rows(name: str) -> bool:
    """Returns whether a parameter has a row for each token. Megatron pads such tensors with further rows."""
    return name in ("embedding.weight", "head.weight")
