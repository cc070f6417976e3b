"""Runs a pass: the forward, and in training the backward, of a list of micro-batches through the pipeline.

A pass pads the list and its micro-batches to what the schedule and the other ranks need, seeds dropout, and runs this
rank's program. The last stage scales each micro-batch's loss by the target tokens of all micro-batches on all
data-parallel ranks, so gradient accumulation gives the gradient of one large batch. At the end one all-reduce tells
every rank the loss, and whether any rank has failed.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_pp.config.schema.dtypes import to_dtype
from megatron_pp.device.accelerator import to_device
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.errors import ConfigError
from megatron_pp.kernels.dropout import mix
from megatron_pp.kernels.loss.cross_entropy import rows_with_targets, z_loss_on
from megatron_pp.kernels.loss.z_loss import ZLoss
from megatron_pp.model.block import Layer
from megatron_pp.model.micro_batch import DeviceBatch, MicroBatch
from megatron_pp.model.modules.pack import Pack
from megatron_pp.model.multi_token_prediction import MTPInputs
from megatron_pp.model.torch_compile import Compiler
from megatron_pp.parallel.model_parallel.context_parallel import shard_batch, whole_logits, whole_sequence
from megatron_pp.parallel.runtime.deferred_weight_gradients import DeferredWeightGradients
from megatron_pp.parallel.runtime.fsdp_executor import FSDPExecutor
from megatron_pp.parallel.runtime.nan_check import NanCheck
from megatron_pp.parallel.runtime.pipeline_parallel import Pipeline
from megatron_pp.parallel.runtime.rank_model import RankModel
from megatron_pp.parallel.schedule.fsdp_units import HeadUse, usual_head_use
from megatron_pp.parallel.zero.all_gather_overlap import ReadyWeights
from megatron_pp.parallel.zero.data_parallel import DataParallel

LogitsFn = Callable[[Tensor, dict[str, Any]], Any]


class LossResult(NamedTuple):
    """The loss of a pass and the number of its target tokens. Both are the same on every rank."""

    loss: float
    """The mean over the target tokens of all micro-batches on all data-parallel ranks, or 0 if there are none."""
    num_targets: int


class CallersLoss(NamedTuple):
    """A user's loss function of each micro-batch's outputs, which takes the place of cross-entropy."""

    function: LogitsFn
    takes_logprobs: bool = False
    """Whether it takes the targets' log-probabilities, rather than what the head puts out."""

    def of(self, outputs: Tensor, batch: MicroBatch) -> Tensor:
        """Calls the function on the outputs without their padding, and checks what it returns."""
        name, given = ("logprob_loss_fn", "logprobs") if self.takes_logprobs else ("loss_fn", "logits")
        rows, length = batch.input_ids.shape
        unpadded = outputs if outputs.shape[:2] == (rows, length) else outputs[:rows, :length]
        loss = self.function(unpadded, batch.for_callback(outputs.device))
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise ConfigError(f"{name} must return one number as a tensor: the loss summed over the micro-batch")
        if outputs.requires_grad and not loss.requires_grad:
            raise ConfigError(
                f"{name} returned a number that does not depend on the {given}, so there is no gradient",
                advice=f"do not detach them, and for a micro-batch with nothing to learn return `{given}.sum() * 0`",
            )
        return loss.float().reshape(())


class Training(NamedTuple):
    """What a pass needs in order to train, and not only to evaluate."""

    data_parallel: DataParallel
    dropout_seed: int


class Passes:
    """Runs the training, evaluation and inference passes of one model on this rank."""

    def __init__(
        self,
        model: RankModel,
        pipeline: Pipeline,
        fsdp_executor: FSDPExecutor | None,
        mesh: Mesh,
        compiler: Compiler | None,
        planned_lengths: tuple[int, ...],
    ) -> None:
        cfg = model.outline.cfg
        self._cfg = cfg
        self._decoders = model.decoders
        self._stages = model.stages
        self._pipeline = pipeline
        self._fsdp_executor = fsdp_executor
        self._mesh = mesh
        self._compiler = compiler
        self._nan_check = NanCheck(list(model.decoders.values()), cfg.mtp_layers.stop, mesh) if cfg.check_nan else None
        pipeline.end_backward_at(model.outline.lowest_trained_layer)
        self._grad_modes = 2 if model.outline.lowest_trained_layer > 0 else 1
        self._deferred_gradients = DeferredWeightGradients(model.decoders.values())
        self._weights = ReadyWeights(model.decoders.values(), model.buckets)
        self._failure = pipeline.failure
        self._shape = (1, 1)
        """The rows and the length to which micro-batches are padded."""
        # A rank's share of a batch may be short or empty at first, and grow later.
        if cfg.parallel.auto and planned_lengths:
            self._shape = pipeline.layout.memory.workload.micro_batch_size, min(planned_lengths)
        self._planned_lengths = planned_lengths
        self._compiled_for: set[tuple[bool, int | None]] = set()
        self.last_size: tuple[Any, ...] = (0, 0, 0, 0)
        """The arguments of `FlopCount.of` for the last pass with a loss, summed over all data-parallel ranks."""
        self.mtp_loss: float | None = None
        """The multi-token prediction (MTP) loss of the last training pass, before its coefficient."""
        self.output_z_loss: float | None = None
        """The z-loss on the logits in the last training pass, before its coefficient."""

    def loss(self, batches: list[MicroBatch], own_loss: CallersLoss | None, training: Training | None) -> LossResult:
        """Returns the loss of these micro-batches. With `training`, it also adds their gradients."""
        mesh = self._mesh
        mtp = self._cfg.mtp if training else None
        z_coeff = self._cfg.z_loss_coeff if training else 0
        counted = (self._cfg.sliding_window, mtp.num_layers if mtp else 0)
        local = sum((batch.counts(*counted) for batch in batches), MicroBatch.empty().counts(*counted))
        with self._failure.one_pass():
            counts = mesh.sum_over_dp(to_device(local, mesh.device))
            num_targets, num_tokens = counts[0], counts[1]
            batches, inputs = self._prepare(batches, train=training is not None)
            if training is not None:
                inputs = self._for_training(inputs, batches, training, real_tokens=num_tokens)
            mtp_share, z_share = torch.zeros(2, dtype=torch.float64, device=mesh.device)
            ahead = None
            if mtp:
                scales = mtp.loss_coeff / mtp.num_layers / counts[-mtp.num_layers :].clamp(min=1)
                ahead = functools.partial(self._mtp_inputs, scales=scales, total=mtp_share)
            scale = 1 / num_targets.clamp(min=1)
            z_loss_of = functools.partial(z_loss_on, scale=z_coeff * scale, total=z_share) if z_coeff else None
            share = self._run(batches, inputs, own_loss, scale, training, ahead, z_loss_of)
            # The flag for a failure is summed with the loss, so that a pass without one pays nothing for it.
            totals = mesh.sum(torch.stack([share, mtp_share, z_share, torch.full_like(share, bool(self._failure))]))
            loss, mtp_loss, z_loss, failures, *sizes = torch.cat([totals, counts.double()]).tolist()
            not_finite = self._nan_check.take_failure() if self._nan_check else None
            if failures or not_finite:
                self._failure.raise_on_all(not_finite)
        targets, tokens, pairs, pairs_without_window, *targets_ahead = map(int, sizes)
        head_rows = tokens if self._head_use(own_loss) == "logits" else targets
        self.last_size = tokens, pairs, pairs_without_window, head_rows + sum(targets_ahead)
        if mtp:
            self.mtp_loss = mtp_loss / mtp.loss_coeff / mesh.tp  # every tensor-parallel rank added all of it
        if z_coeff:
            self.output_z_loss = z_loss / z_coeff / mesh.tp
        return LossResult(loss, targets)

    def outputs(self, batches: list[MicroBatch], output_fn: LogitsFn | None, takes_logprobs: bool = False) -> list[Any]:
        """Returns one output for each micro-batch on the ranks with the last stage, and an empty list on the others."""
        outputs = []

        def collect(output: Tensor, batch: dict[str, Any]) -> Tensor:
            outputs.append(output_fn(output, batch) if output_fn else output)
            return output.new_zeros(())

        with self._failure.one_pass():
            collector = CallersLoss(collect, takes_logprobs)
            unscaled = torch.ones((), device=self._mesh.device)
            self._run(*self._prepare(batches, train=False), collector, unscaled, None)
            self._failure.raise_on_all(self._nan_check.take_failure() if self._nan_check else None)
        return outputs

    def logprobs(self, batches: list[MicroBatch]) -> list[Tensor]:
        """Returns the targets' log-probabilities in each micro-batch.

        The last stage broadcasts them to all other stages, so that every rank can put them in its next batches.
        """
        mesh = self._mesh
        found = self.outputs(batches, None, takes_logprobs=True)
        if mesh.pp == 1 or not batches:
            return found
        sizes = [batch.input_ids.numel() for batch in batches]
        flat = (
            torch.cat([each.flatten() for each in found])
            if found
            else torch.empty(sum(sizes), dtype=torch.float32, device=mesh.device)
        )
        dist.broadcast(flat, group=mesh.pp_group, group_src=self._pipeline.layout.ranks[-1])
        return [part.view_as(batch.input_ids) for part, batch in zip(flat.split(sizes), batches, strict=True)]

    def _prepare(self, batches: list[MicroBatch], train: bool) -> tuple[list[MicroBatch], list[DeviceBatch]]:
        """Pads the list to the length that the schedule and the stage's other ranks need, and each entry to one shape.

        Returns the padded list, and this rank's shard of each micro-batch on the device.
        """
        count = self._mesh.max_over_lockstep_ranks(len(batches))
        if count and train:
            count = self._pipeline.layout.runnable_micro_batches(count)
        shapes = [tuple(batch.input_ids.shape) for batch in batches]
        # Compiled blocks keep the largest shape seen, so that a short batch costs no new graph.
        if not shapes or (self._compiler and not self._compiler.cfg.dynamic):
            is_planned = any(length in self._planned_lengths for _, length in shapes)
            shapes.append((self._shape[0], 1) if is_planned else self._shape)
        longest = max(length for _, length in shapes)
        padding = -longest % self._mesh.sequence.size  # so that the sequence divides into equal shards
        self._shape = max(rows for rows, _ in shapes), longest + padding
        batches = batches + [MicroBatch.empty()] * (count - len(batches))
        return batches, [shard_batch(batch.padded(self._shape, self._mesh.device), self._mesh) for batch in batches]

    def _for_training(
        self, inputs: list[DeviceBatch], batches: list[MicroBatch], training: Training, real_tokens: Tensor
    ) -> list[DeviceBatch]:
        """Returns the inputs with their dropout seeds and the scale of the routers' losses."""
        seeds = self._dropout_seeds(batches, training.dropout_seed)
        scale = 1 / real_tokens.clamp(min=1)
        return [
            padded._replace(pack=padded.pack._replace(dropout_seeds=of_rows, router_loss_scale=scale))
            for padded, of_rows in zip(inputs, seeds, strict=True)
        ]

    def _mtp_inputs(self, batch: MicroBatch, scales: Tensor, total: Tensor) -> MTPInputs:
        """Returns the inputs and targets of the MTP layers.

        The tokens are shifted on the host, where each context-parallel rank still has the whole sequence.
        """
        tokens = torch.stack([torch.stack(each.padded_tokens(self._shape)) for each in batch.ahead(len(scales))], dim=1)
        own = self._own_tokens(tokens)  # [ids or targets, layer, batch, seq / cp]
        ids, targets = to_device(own.contiguous(), self._mesh.device)
        return MTPInputs(ids, targets, scales, total, [rows_with_targets(each, self._mesh.device) for each in own[1]])

    def _target_rows(self, batch: MicroBatch) -> Tensor | None:
        """Returns the rows that have a target.

        All tensor-parallel ranks get the same, as they have the same targets.
        """
        _, targets = batch.padded_tokens(self._shape)
        return rows_with_targets(self._own_tokens(targets), self._mesh.device)

    def _own_tokens(self, tokens: Tensor) -> Tensor:
        """Returns this context-parallel rank's shard of the last dimension, which is the sequence."""
        return tokens.chunk(self._mesh.cp, dim=-1)[self._mesh.context.rank]

    def _dropout_seeds(self, batches: list[MicroBatch], pass_seed: int) -> list[Tensor | None]:
        """Returns a seed for each row, which depends on its place in the global batch and not on the layout."""
        if not (self._cfg.hidden_dropout or (self._cfg.lora and self._cfg.lora.dropout)):
            return [None] * len(batches)
        rows = [len(batch.input_ids) for batch in batches]
        places = self._mesh.sum_over_earlier_dp(sum(rows)) + torch.arange(self._shape[0], device=self._mesh.device)
        seed = places.new_full((), pass_seed)
        return [mix(seed, places + end - count) for end, count in zip(itertools.accumulate(rows), rows, strict=True)]

    def _run(
        self,
        batches: list[MicroBatch],
        inputs: list[DeviceBatch],
        own_loss: CallersLoss | None,
        scale: Tensor,
        training: Training | None,
        ahead: Callable[[MicroBatch], MTPInputs] | None = None,
        z_loss_of: Callable[[Tensor], ZLoss] | None = None,
    ) -> Tensor:
        """Returns this rank's share of the loss. `z_loss_of` takes a micro-batch's targets."""
        total = torch.zeros((), dtype=torch.float64, device=self._mesh.device)
        head_use = self._head_use(own_loss)

        def step(number: int, index: int, hidden: Tensor | None) -> Tensor:
            stage = self._stages[number]
            decoder = self._decoders[number]
            input_ids, targets, pack = inputs[index]
            x = input_ids if hidden is None else hidden
            if not decoder.is_last:
                return stage(x, pack)
            rows = None if head_use == "logits" else self._target_rows(batches[index])
            run_last_stage = functools.partial(
                stage, x, pack, ahead=ahead(batches[index]) if ahead else None, target_rows=rows
            )
            z_loss = z_loss_of(targets) if z_loss_of else None
            ranks_with_this_loss = self._mesh.tensor  # only one of them may count it
            if own_loss is not None:
                if own_loss.takes_logprobs:
                    outputs = whole_sequence(run_last_stage(logprobs_of=targets, z_loss=z_loss), self._mesh.context)
                elif self._cfg.value_head:
                    outputs = whole_sequence(run_last_stage(), self._mesh.sequence)
                else:
                    vocab = self._cfg.sizes.vocab
                    outputs = whole_logits(decoder.with_z_loss(run_last_stage(), targets, z_loss), vocab, self._mesh)
                loss = self._callers_loss(own_loss, outputs, batches[index]) * scale
                ranks_with_this_loss = self._mesh.sequence
            elif self._cfg.fused_loss:
                loss = run_last_stage((targets, scale), z_loss=z_loss)
            else:
                loss = decoder.cross_entropy.from_logits(run_last_stage(), targets, scale, z_loss)
            if ranks_with_this_loss.rank == 0:
                total.add_(loss.detach())
            return loss

        if self._nan_check:
            self._nan_check.forget()
        if training:
            training.data_parallel.begin_backward(len(batches))
        if batches:
            train = training is not None
            kind = (not train, own_loss is None, self._planned_length)
            watching = self._compiler.watching(kind, self._grad_modes) if self._compiler else contextlib.nullcontext()
            with watching, self._weights.in_use():
                try:
                    self._compile_in_parallel(inputs[0].pack, train)
                    # Without FSDP ops, the program is the same whatever the head does.
                    program = self._pipeline.program(len(batches), train, head_use if self._fsdp_executor else None)
                    self._pipeline.run(program, step, self._new_hidden_states, self._fsdp_executor, train)
                finally:
                    self._deferred_gradients.remove_gradient_hooks()
                    if self._fsdp_executor:
                        self._fsdp_executor.end_pass()
        if training:
            training.data_parallel.finish_backward()
        return total

    @property
    def _planned_length(self) -> int | None:
        """Returns this pass's sequence length if it is a planned one. Each of those has a warm-up of its own."""
        return self._shape[1] if self._shape[1] in self._planned_lengths else None

    def _head_use(self, own_loss: CallersLoss | None) -> HeadUse:
        if own_loss is None:
            return usual_head_use(self._cfg)
        return "logprobs" if own_loss.takes_logprobs else "logits"

    def _callers_loss(self, own_loss: CallersLoss, outputs: Tensor, batch: MicroBatch) -> Tensor:
        """Returns the user's loss of one micro-batch.

        If the function fails, or the micro-batch is only padding, it returns a zero that still has a backward, which
        keeps this rank in step with its peers.
        """
        if batch.given and not self._failure:
            try:
                return own_loss.of(outputs, batch)
            except Exception as error:
                self._failure.note(error)
        return outputs[0, 0].float().sum() * 0

    def _compile_in_parallel(self, pack: Pack, train: bool) -> None:
        """Makes all stages compile at the same time, by running one block of each kind on noise before the first pass.

        A stage would otherwise start to compile only when the one before it had finished.
        """
        if self._compiler is None or self._mesh.pp == 1 or (train, self._planned_length) in self._compiled_for:
            return
        self._compiled_for.add((train, self._planned_length))
        kinds = {
            (block.kind(), train and decoder.has_backward(number)): block
            for decoder in self._decoders.values()
            for number, block in decoder.blocks()
        }
        gathered = self._fsdp_executor.gathered(kinds.values()) if self._fsdp_executor else contextlib.nullcontext()
        with gathered, self._failure.stopping_on_error("compiling"):
            self._warm_up([(block, has_backward) for (_, has_backward), block in kinds.items()], pack)

    def _warm_up(self, blocks: Iterable[tuple[Layer, bool]], pack: Pack) -> None:
        """Runs each block on noise and discards the result. Each comes with whether it has a backward in this pass."""
        hidden = self._new_hidden_states()
        # Equal tokens would all go to the same experts, and might not fit on their rank.
        hidden.copy_(torch.randn(hidden.shape, generator=torch.Generator().manual_seed(0)))
        pack = next(iter(self._decoders.values())).with_rotations(pack)[0]
        with self._pipeline.queue.collecting():  # weight gradients are never run
            for block, has_backward in blocks:
                with torch.set_grad_enabled(has_backward):
                    self._weights.ready(block)
                    self._deferred_gradients.attach(block, hidden)
                    block.warm_up(hidden.detach().requires_grad_(has_backward), pack)

    def _new_hidden_states(self) -> Tensor:
        """Allocates this rank's shard of the hidden states of one micro-batch."""
        dtype = torch.float32 if self._cfg.fp32_residual_connection else to_dtype(self._cfg.params_dtype)
        rows, length = self._shape
        return torch.empty(
            rows, length // self._mesh.sequence.size, self._cfg.hidden_size, dtype=dtype, device=self._mesh.device
        )
