"""Runs each part of a rank's stages forward and backward, on weights and inputs that are the same on every rank.

They are the modules, kernels and compiled graphs of training, at its shapes. Since the weights are made up, any two
layers of one kind must give the same results, whichever stage, shard or experts they usually hold.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from megatron_pp.config.dtypes import to_dtype
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.kernels.cross_entropy import NO_TARGET, z_loss_on
from megatron_pp.kernels.device import to_device
from megatron_pp.kernels.dropout import mix
from megatron_pp.model.block import Layer
from megatron_pp.model.decoder import Decoder
from megatron_pp.model.delta_core import DeltaCore
from megatron_pp.model.layers import Dropout
from megatron_pp.model.micro_batch import MicroBatch
from megatron_pp.model.pack import Pack
from megatron_pp.model.prediction import PredictionLayer
from megatron_pp.parallel.context_parallel import own_run
from megatron_pp.parallel.rank_model import RankModel
from megatron_pp.parallel.sharded_weights import ShardedBucket
from megatron_pp.parallel.tensor_parallel import SharedGroups
from megatron_pp.seeds import derive_seed
from megatron_pp.train.replay.lending import catching_gradients, lent, noise, spare_rows_of
from megatron_pp.train.replay.sketch import sketch_of

_STREAM_STD = 2**-4  # small, so that what a layer adds to the stream is not lost beside it

Results = dict[str, Tensor]
"""Sketches, by what they are of."""


class Part(NamedTuple):
    name: str
    module: nn.Module
    """Has all the weights that it uses."""
    forward: Callable[[float], tuple[list[Tensor], Tensor]]
    """Returns the inputs and the output. A loss is multiplied by the argument, as its backward takes no factor."""
    is_ours: bool = True
    """A plug-in's backward may clip or add to a gradient, so it need not be linear."""


class Trials:
    """One set of operands. Run it without peers; see `kernels/collectives.py`."""

    def __init__(self, model: RankModel, mesh: Mesh, like: Pack, rows: int, has_own_loss: bool, seed: int) -> None:
        """`like` is the pack of a training pass. Only the first `rows` count, as some ranks may have no more."""
        self._model, self._mesh, self._rows, self._seed = model, mesh, rows, seed
        self._cfg = cfg = model.outline.cfg
        self._has_cross_entropy, self._dtype = not (has_own_loss or cfg.value_head), to_dtype(cfg.params_dtype)
        self._stream_dtype = torch.float32 if cfg.fp32_residual_connection else self._dtype
        self._stream_shape, self._ids_shape = (*like.is_real.shape, cfg.hidden_size), like.positions.shape
        self._pack = next(iter(model.decoders.values())).with_rotations(self._pack_like(like))[0]
        self.kinds: defaultdict[int, list[Part]] = defaultdict(list)
        """Parts that must agree, under a number that is the same on every rank that has such parts."""
        for decoder in model.decoders.values():
            if decoder.is_first:
                self._add(Part("the embedding", decoder.embedding, functools.partial(self._embed, decoder)))
            for number, layer in decoder.blocks():
                # Nothing tells what another's module computes, beyond its place in the model.
                is_ours, forward = not layer.outside_parts(), functools.partial(self._layer, decoder, number, layer)
                part = Part(f"layer {number}", layer, forward, is_ours)
                self._add(part, None if is_ours else number, decoder.has_backward(number))
            if decoder.is_last:
                heads = {"head": decoder.head} if self._has_cross_entropy else {}
                end = nn.ModuleDict({"final_norm": decoder.final_norm, **heads})
                self._add(Part("the last norm and the loss", end, functools.partial(self._end, decoder)))

    def run(self, parts: Sequence[Part], factors: Sequence[float]) -> Iterator[Results]:
        """Each of one kind's parts with each factor on its output's gradient. The results are divided by it again."""
        weights = self._weights_for(parts[0].module)
        return (self._results(part, weights, factor) for part in parts for factor in factors)

    def _add(self, part: Part, *marks: object) -> None:
        marks = *marks, self._stream_shape[1:], *_what_decides_the_result(part.module, self._mesh)
        self.kinds[derive_seed(repr(marks)) % (1 << 48) + 1].append(part)

    def _results(self, part: Part, weights: dict[str, Tensor], factor: float) -> Results:
        results: Results = {}

        def take(name: str, grad: Tensor) -> None:
            results[f"the gradient of {name}"] = sketch_of(grad if factor == 1 else grad / factor)

        trained = {name: each for name, each in part.module.named_parameters() if each.requires_grad}
        self._forget_fp8_copies()
        try:
            with lent(part.module, weights), catching_gradients(part.module, take), torch.enable_grad():
                inputs, output = part.forward(factor)
                results["the output"] = sketch_of(output[: self._rows] if output.ndim else output / factor)
                if not output.requires_grad:  # it lies below the lowest trained weight
                    return results
                grad = self._gradient_for(output) * factor if output.ndim else None
                grads = torch.autograd.grad(output, [*inputs, *trained.values()], grad, allow_unused=True)
        finally:
            self._forget_fp8_copies()
        for grad in grads[: len(inputs)]:
            take("the input", grad[: self._rows])
        found = {name: grad for name, grad in zip(trained, grads[len(inputs) :], strict=True) if grad is not None}
        for name, grad in found.items():
            if grad.ndim > 1:
                take(name, grad)
        # As one, since a vector's gradient may be nothing but rounding, as that of the keys' bias is.
        if vectors := [grad.flatten().float() for grad in found.values() if grad.ndim <= 1]:
            take("its norms and biases", torch.cat(vectors))
        return results

    def _forget_fp8_copies(self) -> None:
        """A layer's hook keeps them in the buckets, where those of real and of lent weights must not meet."""
        for bucket in self._model.buckets if self._cfg.fp8 else ():
            if isinstance(bucket, ShardedBucket):
                bucket.end_pass()
            else:
                bucket.move_weights(self._mesh.device)

    def _layer(self, decoder: Decoder, number: int, layer: Layer, _factor: float) -> tuple[list[Tensor], Tensor]:
        if not decoder.has_backward(number):
            with torch.no_grad():
                return [], layer(self._stream("hidden", self._stream_dtype).detach(), self._pack)
        if not isinstance(layer, PredictionLayer):
            hidden = self._stream("hidden", self._stream_dtype)
            return [hidden], layer(hidden, self._pack)
        hidden, embedded = (self._stream(name, self._dtype) for name in ("hidden", "embedded"))
        return [hidden], layer(hidden, self._pack, embedded.requires_grad_(decoder.embedding.weight.requires_grad))

    def _embed(self, decoder: Decoder, _factor: float) -> tuple[list[Tensor], Tensor]:
        embedding = decoder.embedding
        return [], embedding(self._ids(len(embedding.weight)) + getattr(embedding, "first_id", 0))

    def _end(self, decoder: Decoder, factor: float) -> tuple[list[Tensor], Tensor]:
        cfg, hidden = self._cfg, self._stream("hidden", self._stream_dtype)
        normed = decoder.final_norm(hidden)
        if not self._has_cross_entropy:
            return [hidden], normed
        head, cross_entropy = decoder.head, decoder.cross_entropy
        targets = self._ids(len(head.weight)) + cross_entropy.first_id
        targets[self._rows :] = NO_TARGET
        scale = torch.full((), factor, dtype=torch.float32, device=self._mesh.device)
        z_loss = z_loss_on(targets, cfg.z_loss_coeff * scale) if cfg.z_loss_coeff else None
        if cfg.fused_loss:
            operands = head.gathered(normed), head.weight, targets, scale, head.spare_rows, head.main_grad, z_loss
            return [hidden], cross_entropy.from_hidden(*operands)
        logits = head(normed)
        return [hidden], cross_entropy.from_logits(
            logits.float() if cfg.fp32_output else logits, targets, scale, z_loss
        )

    def _pack_like(self, like: Pack) -> Pack:
        """One document a row, whose positions start again in each context rank's run."""
        mesh, (rows, run) = self._mesh, self._ids_shape
        zeros = torch.zeros(rows, run * mesh.cp, dtype=torch.int64, device="cpu")
        batch = MicroBatch(zeros, zeros, zeros, zeros + torch.arange(run, device="cpu").repeat(mesh.cp), {})
        pack = own_run(batch.padded((rows, run * mesh.cp), mesh.device), mesh).pack
        seeds = None if like.dropout_seeds is None else mix(torch.arange(rows, device=mesh.device), self._seed % 2**31)
        return pack._replace(dropout_seeds=seeds, router_loss_scale=like.router_loss_scale)

    def _weights_for(self, module: nn.Module) -> dict[str, Tensor]:
        weights = {}
        for name, parameter in module.named_parameters():
            shape, dtype = parameter.shape, parameter.dtype
            if len(shape) < 2:
                weights[name] = self._noise(name, (parameter.numel(),), 0.25, dtype).add_(0.75).view(shape)
                continue
            spare = spare_rows_of(module.get_submodule(name.rpartition(".")[0]))
            values = self._noise(name, (shape[0] + spare, *shape[1:]), shape[-1] ** -0.5, dtype)
            values[shape[0] :] = 0
            weights[name] = values[: shape[0]]
        return weights

    def _stream(self, name: str, dtype: torch.dtype) -> Tensor:
        return self._rows_of_noise(name, self._stream_shape, _STREAM_STD, dtype).requires_grad_()

    def _gradient_for(self, output: Tensor) -> Tensor:
        grad = self._rows_of_noise("gradient", output.shape, 1, output.dtype)
        grad[self._rows :] = 0
        return grad

    def _ids(self, below: int) -> Tensor:
        generator, (rows, run) = torch.Generator().manual_seed(self._seed), self._ids_shape
        ids = torch.randint(below, (self._rows, run), generator=generator, device="cpu")
        return to_device(ids[torch.arange(rows, device="cpu") % self._rows], self._mesh.device)

    def _rows_of_noise(self, name: str, shape: Sequence[int], std: float, dtype: torch.dtype) -> Tensor:
        """Its first rows do not depend on how many follow."""
        first = self._noise(name, (self._rows, *shape[1:]), std, dtype)
        return first[torch.arange(shape[0], device=first.device) % self._rows]

    def _noise(self, name: str, shape: Sequence[int], std: float, dtype: torch.dtype) -> Tensor:
        return noise(shape, derive_seed(self._seed, name), std, dtype, self._mesh.device)


def _what_decides_the_result(whole: nn.Module, mesh: Mesh) -> list[object]:
    """Besides weights and inputs. Some of it is a rank's own, since its place is compiled into its graphs."""
    marks: list[object] = [(name, each.shape, each.requires_grad) for name, each in whole.named_parameters()]
    for name, module in whole.named_modules():
        places = () if isinstance(module, Dropout) and module.probability else ("seq_part", "width_part", "first_id")
        settings = [item for item in vars(module).items() if isinstance(item[1], int | float | str)]
        marks += [name, type(module).__name__, *(item for item in settings if item[0] not in places)]
        if isinstance(module, SharedGroups):
            marks.append(module.own)
        if isinstance(module, DeltaCore) or getattr(module, "sinks", None) is not None:
            marks.append(mesh.context.rank)  # each reads its own part of a weight that all hold
    return marks
