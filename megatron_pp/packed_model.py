"""`PackedModel`: this rank's pipeline stages, their optimizer and its learning-rate schedule, in one object.

It is the interface that the trainer uses, and the one for training loops of your own, such as in RL. A step is one or
more calls of `forward_backward`, which accumulate a gradient, and then `optimizer_step`, which applies it.

This file only joins the parts. The constructor chooses the kernels and the pipeline's partition, allocates and
initialises the stages, builds the optimizer, and loads any pretrained weights. After that, `Passes` runs the pipeline
schedules, `DistributedOptimizer` updates the weights, and `ModelFiles` saves and loads.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from megatron_pp.autotune.fp8_recipe import choose_recipe_and_kernels
from megatron_pp.autotune.shapes import shapes_of
from megatron_pp.checkpoint.assets import Assets
from megatron_pp.checkpoint.model_files import ModelFiles, RandomState
from megatron_pp.checkpoint.search import find_checkpoint
from megatron_pp.checkpoint.step_folders import Checkpoint
from megatron_pp.config.compile import fill_from_level
from megatron_pp.config.lora import LoRAConfig
from megatron_pp.config.model import FP8Recipe, MegatronPPModelConfig
from megatron_pp.config.optim import OptimConfig
from megatron_pp.config.schema.dtypes import to_dtype
from megatron_pp.distributed.collectives import may_outlast_the_call
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.errors import ConfigError, DataError, TrainingError
from megatron_pp.experiment.model import resolve_model, resolve_model_with_outline
from megatron_pp.kernels.problem import Problem
from megatron_pp.model.batch_keys import refuse_unread_loss_keys
from megatron_pp.model.float16_module import Float16Module
from megatron_pp.model.kernel_assignment import use_kernels
from megatron_pp.model.micro_batch import MicroBatch
from megatron_pp.model.torch_compile import Compiler
from megatron_pp.optim.distributed_optimizer import DistributedOptimizer, StepResult
from megatron_pp.optim.model_offloading import Offloading
from megatron_pp.optim.weight_decay import check_decay_embedding
from megatron_pp.optim.whole_matrices import bucket_kind
from megatron_pp.outline import Outline
from megatron_pp.parallel.model_parallel.expert_load_balancing import RouterBalance, RouterStats
from megatron_pp.parallel.partition.pipeline_stages import Workload, choose_layout
from megatron_pp.parallel.runtime.forward_backward import CallersLoss, LogitsFn, LossResult, Passes, Training
from megatron_pp.parallel.runtime.fsdp_executor import FSDPExecutor
from megatron_pp.parallel.runtime.pipeline_parallel import Pipeline
from megatron_pp.parallel.runtime.profiler import profiling
from megatron_pp.parallel.runtime.rank_model import RankModel
from megatron_pp.parallel.zero.buckets import finish_gathers
from megatron_pp.parallel.zero.data_parallel import DataParallel
from megatron_pp.parallel.zero.fsdp import ShardedGradients
from megatron_pp.utils.liveness import limited
from megatron_pp.utils.seeds import derive_seed
from megatron_pp.utils.urls import local_path, require_no_url

DataProcFn = Callable[[Any], Any]


@dataclass
class _Pending:
    """The calls of `forward_backward` that have accumulated a gradient since the last update."""

    calls: int = 0
    targets: int = 0
    has_own_loss: bool = False
    is_lost: bool = False
    """Whether a later call failed, and so discarded their gradients."""


class PackedModel:
    """One model, sharded over the ranks. Every rank of the job builds it, and calls its methods in the same order.

    A `data_list` holds this data-parallel rank's micro-batches, so ranks with the same `dp_rank` pass the same list.
    Without `optim_cfg` the model is frozen, and has no gradients or optimizer state. `init_weights=False` leaves the
    weights zero, for a `load_checkpoint` that follows.

    The arguments from `mesh` on are for the trainer and `apply_lora_to_model`, and are not public.
    """

    model_cfg: MegatronPPModelConfig
    _model: RankModel
    _files: ModelFiles
    _offloading: Offloading

    def __init__(
        self,
        model_cfg: MegatronPPModelConfig,
        optim_cfg: OptimConfig | None = None,
        *,
        seed: int = 1234,
        init_weights: bool = True,
        mesh: Mesh | None = None,
        workload: Workload | None = None,
        run_folder: Path | None = None,
        base: "PackedModel | None" = None,
        kept_fp8_recipe: FP8Recipe | None = None,
    ) -> None:
        already_resolved = model_cfg if run_folder else None  # the trainer passes a resolved config
        cfg, outline = resolve_model_with_outline(model_cfg, base.model_cfg if base else already_resolved)
        self.model_cfg = cfg
        if cfg.parallel.awaits_a_plan:
            raise ConfigError(
                "model_cfg.parallel.auto needs the size of a batch, which only the trainer knows",
                advice="unset it, and name a layout. `megatron-pp plan --search` lists those that fit",
            )
        outline = outline or Outline(cfg)
        if optim_cfg is not None:
            optim_cfg = optim_cfg.resolved()
            check_decay_embedding(optim_cfg, outline.trained)
            if init_weights:
                _check_new_adapter(outline)
        self.mesh = mesh = mesh or Mesh(cfg.parallel)
        if any(
            getattr(mesh, key) != getattr(cfg.parallel, key) for key in ("pp", "tp", "cp", "ep", "zero", "zero_ranks")
        ):
            raise ConfigError("the mesh was made for another model_cfg.parallel", advice="omit it")
        if base is not None:
            base._offloading.require_loaded()
        self.adapters: dict[str, PackedModel] = {}
        """The models that `apply_lora_to_model` made over this one, by name."""
        self.router_stats: RouterStats | None = None
        """With experts, the routers' losses and loads over the batches of the last `optimizer_step`."""
        self._random = RandomState(seed)
        self._pending = _Pending()

        # Choose the kernels, and partition the layers into pipeline stages.
        compile_cfg = fill_from_level(cfg.compile, cfg.default_compile_level)
        planned_lengths = workload.planned_lengths if workload else ()
        with mesh.sync_errors():
            self._compiler = Compiler(compile_cfg, mesh.device, len(planned_lengths)) if compile_cfg else None
        compile = self._compiler.compile if self._compiler else None
        inductor_compile = compile if compile_cfg and compile_cfg.backend == "inductor" else None
        problem = Problem(shapes_of(cfg, workload, mesh, outline), mesh.device, inductor_compile)
        requested = replace(cfg, fp8_recipe=None) if base else replace(cfg)  # `cfg` gets the recipe that is chosen
        layers = outline.distinct_layers
        self._choose_kernels = functools.partial(
            choose_recipe_and_kernels, requested, optim_cfg, problem, layers, mesh, run_folder
        )
        cfg.fp8_recipe, (self.kernels, kernels) = self._choose_kernels(cfg.fp8_recipe if base else kept_fp8_recipe)
        self._may_change_recipe = cfg.fp8_recipe is not None and requested.fp8_recipe is None
        layout = base._model.layout if base else choose_layout(cfg, workload, outline, mesh)
        self._pipeline = pipeline = Pipeline(layout, mesh)
        self._handling_oom = pipeline.explaining_out_of_memory

        # Allocate and initialise this rank's stages, and then their gradients and optimizer state.
        has_new_base = init_weights and base is None
        self._data_parallel = self._optimizer = None
        with self._handling_oom():
            kind = functools.partial(bucket_kind, optim_cfg)
            base_model = base._model if base else None
            self._model = model = RankModel(outline, layout, mesh, kernels, bool(optim_cfg), base_model, kind)
            to_load = set() if has_new_base and not cfg.pretrained else model.names_without_adapters
            to_load = {name for name in to_load if not outline.is_in_mtp_layer(name)}  # files may lack the MTP layers
            model.initialize(model.parameters.keys() - to_load, seed)
            if optim_cfg is not None:
                gradients_class = ShardedGradients if cfg.parallel.zero > 1 else DataParallel
                gradients = gradients_class(model.trained_buckets, model.decoders.values(), mesh, pipeline.queue)
                self._data_parallel = gradients
                self._optimizer = DistributedOptimizer(optim_cfg, cfg, gradients, mesh, kernels, compile)
        self._caller_holds_weights = False
        self._offloading = Offloading(model, self._data_parallel, self._optimizer, mesh.device)

        # Load the weights that come from files.
        self._files = ModelFiles(model, self._optimizer, mesh, self._random, base._files.assets if base else Assets())
        if has_new_base and cfg.pretrained:
            self._files.load_pretrained(with_tokenizer=run_folder is None)
        if init_weights and cfg.lora and cfg.lora.adapter:
            self.load_adapter(cfg.lora.adapter)
        elif init_weights:
            self._files.require_supported_adapter()

        if compile:
            model.compile_with(compile)
        self._balance = RouterBalance(list(model.decoders.values()), cfg, mesh) if cfg.moe else None
        fsdp_executor = (
            FSDPExecutor(model, self._data_parallel, pipeline.queue, mesh.device) if cfg.has_fsdp_ops else None
        )
        self._passes = Passes(model, pipeline, fsdp_executor, mesh, self._compiler, planned_lengths)

    def forward_backward(
        self,
        data_list: Iterable[Any],
        data_proc_fn: DataProcFn | None = None,
        loss_fn: LogitsFn | None = None,
        *,
        logprob_loss_fn: LogitsFn | None = None,
    ) -> LossResult:
        """Adds the gradient of the mean loss to the one that the next `optimizer_step` uses (gradient accumulation).

        `loss_fn(logits, batch)` replaces cross-entropy. It returns the loss summed over the micro-batch, which is then
        divided by the global count of target tokens. `logprob_loss_fn(logprobs, batch)` does the same from what
        `logprobs` returns, without the memory of the logits.

        If it fails on any rank it raises on all, and adds nothing. A failure may also discard the gradients of earlier
        calls; then `zero_grad` must come next.
        """
        data_parallel, _ = self._trainable("forward_backward")
        self._require_no_lost_gradients()
        own_loss = self._callers_loss(loss_fn, logprob_loss_fn)
        batches = self._check(data_list, data_proc_fn, cross_entropy=own_loss is None, trains=True)
        pending = self._pending
        dropout_seed = derive_seed(self._random.seed, "dropout", self._random.training_passes)
        try:
            with self._handling_oom():
                result = self._passes.loss(batches, own_loss, Training(data_parallel, dropout_seed))
        except BaseException as error:
            self._forget_gradients()
            if pending.calls:
                self._pending = _Pending(pending.calls, is_lost=True)
                error.add_note("megatron_pp: the gradients of the earlier calls are lost too; call zero_grad()")
            raise
        self._random.training_passes += 1
        pending.calls += 1
        pending.targets += result.num_targets
        pending.has_own_loss |= own_loss is not None
        return result

    def optimizer_step(self) -> StepResult:
        """Clips the gradient, updates the weights and clears the gradient.

        It skips the update if the gradient is not finite, or if there were no targets.
        """
        data_parallel, optimizer = self._trainable("optimizer_step")
        self._offloading.require_loaded(with_state=True)
        self._require_no_lost_gradients()
        if not data_parallel.has_gradients:
            raise TrainingError("optimizer_step has no gradients to use", advice="call forward_backward first")
        self._files.saver.poll()
        pending = self._pending
        self._pending = _Pending()
        if not (pending.targets or pending.has_own_loss):
            data_parallel.zero_gradients()  # a router's own losses give a gradient even then
        with self._handling_oom():
            result = optimizer.step(had_targets=pending.targets > 0)
        if self._caller_holds_weights or not may_outlast_the_call(self.mesh.device):
            finish_gathers(self._model.buckets)  # else each layer waits for its own all-gather in the next pass
        if self._balance:
            self.router_stats = self._balance.finish_step(result.success)
        return result

    def zero_grad(self) -> None:
        """Undoes every `forward_backward` since the last update, so that repeating one gives the same gradient."""
        self._trainable("zero_grad")
        self._random.training_passes -= self._pending.calls
        self._forget_gradients()

    def evaluate(
        self,
        data_list: Iterable[Any],
        data_proc_fn: DataProcFn | None = None,
        loss_fn: LogitsFn | None = None,
        *,
        logprob_loss_fn: LogitsFn | None = None,
    ) -> LossResult:
        """Returns the loss that `forward_backward` would, but computed without gradients or dropout."""
        own_loss = self._callers_loss(loss_fn, logprob_loss_fn)
        batches = self._check(data_list, data_proc_fn, cross_entropy=own_loss is None)
        with self._handling_oom():
            return self._passes.loss(batches, own_loss, None)

    def logprobs(self, data_list: Iterable[Any], data_proc_fn: DataProcFn | None = None) -> list[Tensor]:
        """Returns, on every rank, an fp32 [batch, seq] for each micro-batch: each target's log-probability, or 0."""
        self._require_logits("logprobs")
        batches = self._check(data_list, data_proc_fn)
        with self._handling_oom():
            return self._passes.logprobs(batches)

    def forward(
        self, data_list: Iterable[Any], data_proc_fn: DataProcFn | None = None, output_fn: LogitsFn | None = None
    ) -> list[Any]:
        """Returns each micro-batch's logits (values, with a value head), or `output_fn(logits, batch)` of them.

        Only ranks with the last stage get them. On the others the list is empty.
        """
        batches = self._check(data_list, data_proc_fn)
        with self._handling_oom():
            return self._passes.outputs(batches, output_fn)

    def profile(self, path: str | os.PathLike[str]) -> contextlib.AbstractContextManager[None]:
        """Returns a context that writes a profiler trace for each pipeline rank, and a timeline picture, to `path`."""
        return profiling(self._pipeline, self.mesh, local_path(path, "profile"))

    def save_checkpoint(
        self,
        path: str | os.PathLike[str],
        *,
        extra: Mapping[str, Any] | None = None,
        background: bool = False,
        on_saved: Callable[[], None] | None = None,
    ) -> None:
        """Writes weights, optimizer, schedule, random state and `extra` (JSON values) to a new folder.

        A background save returns once the state is copied. Its error is raised by `wait_for_save`, the next
        save, or a later `optimizer_step`. `on_saved` runs on rank 0 when the checkpoint is complete.
        With LoRA the frozen base goes to a folder beside `path`, unless a complete copy is there already.
        """
        folder = local_path(path, "save_checkpoint").absolute()
        self._files.save(folder, extra or {}, background, on_saved)

    def wait_for_save(self) -> None:
        """Waits until a background save has finished, and raises its error if it failed."""
        self._files.saver.wait()

    def load_checkpoint(
        self, path: str | os.PathLike[str] | Checkpoint, *, weights_only: bool = False
    ) -> dict[str, Any]:
        """Loads a checkpoint of any layout, or the newest of a run, and returns the `extra` saved with it.

        `weights_only` leaves the optimizer state, the schedule and the random state alone, and allows the RoPE scaling
        to differ. Without it, a model whose `fp8_recipe` was left unset continues with the checkpoint's.
        """
        self._offloading.require_loaded(with_state=True)
        self.wait_for_save()
        checkpoint = (
            path if isinstance(path, Checkpoint) else find_checkpoint(local_path(path, "load_checkpoint"), self.mesh)
        )
        if self._optimizer and not checkpoint.manifest.base:
            _check_new_adapter(self._model.outline)
        if not weights_only:
            self._keep_fp8_recipe(checkpoint.manifest.fp8_recipe())
        with limited("the load of a checkpoint"):
            self._files.load(checkpoint, weights_only)
        if not weights_only:
            self._random.seed = checkpoint.manifest.seed
            self._random.training_passes = checkpoint.manifest.training_passes
        self._forget_gradients()
        return checkpoint.manifest.extra

    def save_adapter(self, path: str | os.PathLike[str]) -> None:
        """Writes the adapter alone, in `lora.save_dtype` and `save_format`, to a new folder that appears atomically."""
        self._files.save_adapter(local_path(path, "save_adapter").absolute())

    def load_adapter(self, path: str | os.PathLike[str]) -> None:
        """Replaces the adapter's weights with saved ones, ours or peft's, for the same modules."""
        self._offloading.require_loaded(with_state=True)
        require_no_url(path, "load_adapter")
        self._files.load_adapter(os.fspath(path))

    def huggingface_weights(self, dtype: str | torch.dtype | None = None) -> Iterator[tuple[str, Tensor]]:
        """Yields the names and whole tensors that an export would hold, one at a time, on every rank's device.

        Any adapter is merged in. Every rank must take all of them, and train nothing meanwhile.
        """
        return self._files.full_weights.exported(to_dtype(dtype or self.model_cfg.params_dtype), self._files.assets)

    def offload_model(self) -> None:
        """Moves the weights to host memory, a shared base included, and frees empty gradient buffers."""
        self._offloading.offload_model()

    def backload_model(self) -> None:
        """Moves the weights back to the device."""
        self._offloading.backload_model()

    def offload_state(self) -> None:
        """Moves master weights and optimizer moments to host memory."""
        self._offloading.offload_state()

    def backload_state(self) -> None:
        """Moves master weights and optimizer moments back to the device."""
        self._offloading.backload_state()

    @contextlib.contextmanager
    def on_gpu(self) -> Iterator["PackedModel"]:
        """Backloads whatever is offloaded, and offloads the same again afterwards."""
        had_model_offloaded = self._offloading.model_is_offloaded
        had_state_offloaded = self._offloading.state_is_offloaded
        self.backload_model()
        self.backload_state()
        try:
            yield self
        finally:
            if had_model_offloaded:
                self.offload_model()
            if had_state_offloaded:
                self.offload_state()

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        """Yields this rank's parameters, under names that do not depend on the layout.

        From then on `optimizer_step` waits for the all-gather of the new weights, so that these are up to date when it
        returns. Under `zero=3` they are copies, all-gathered as they are taken, so every rank must take equally many.
        """
        self._hand_out_weights()
        return self._model.whole_parameters(self._model.parameters)

    @property
    def stages(self) -> dict[int, Float16Module]:
        """Returns this rank's stages by number. Like `named_parameters`, it makes `optimizer_step` wait for weights.

        Under `zero=3` a layer's parameters have their values only while it computes, and read as NaN otherwise.
        """
        self._hand_out_weights()
        return self._model.stages

    @property
    def lr(self) -> float:
        """Returns the learning rate that the next `optimizer_step` will use."""
        return self._trainable("lr")[1].next_lr

    @property
    def compiled_graphs(self) -> int:
        """Returns the number of graphs that this rank has compiled for this model."""
        return self._compiler.graphs if self._compiler else 0

    @property
    def mtp_loss(self) -> float | None:
        """Returns the mean loss of the MTP layers in the last `forward_backward`, before its coefficient."""
        return self._passes.mtp_loss

    @property
    def output_z_loss(self) -> float | None:
        """Returns the last `forward_backward`'s mean of logsumexp(logits)², if `model_cfg.z_loss_coeff` is set."""
        return self._passes.output_z_loss

    def _keep_fp8_recipe(self, recipe: FP8Recipe | None) -> None:
        """Switches to a checkpoint's FP8 recipe and its kernels, unless the user chose the recipe."""
        if self._may_change_recipe and recipe not in (None, self.model_cfg.fp8_recipe):
            self.model_cfg.fp8_recipe, (self.kernels, kernels) = self._choose_kernels(recipe)
            self._model.kernels = kernels
            for decoder in self._model.decoders.values():
                use_kernels(decoder, kernels, self.mesh.tp, self.mesh.cp)

    def _hand_out_weights(self) -> None:
        """Completes the weights' all-gathers, now and after every later step, since the caller may read them."""
        self._caller_holds_weights = True
        finish_gathers(self._model.buckets)

    def _callers_loss(self, loss_fn: LogitsFn | None, logprob_loss_fn: LogitsFn | None) -> CallersLoss | None:
        if loss_fn is not None and logprob_loss_fn is not None:
            raise ConfigError("loss_fn and logprob_loss_fn are both given, but a pass has one loss", advice="drop one")
        if logprob_loss_fn is not None:
            self._require_logits("logprob_loss_fn")
            return CallersLoss(logprob_loss_fn, takes_logprobs=True)
        if loss_fn is None:
            self._require_logits("cross-entropy")
        return None if loss_fn is None else CallersLoss(loss_fn)

    def _require_logits(self, user: str) -> None:
        if self.model_cfg.value_head:
            raise ConfigError(
                f"{user} needs logits, and model_cfg.value_head=true gives values instead",
                advice="pass a loss_fn over those (trainer_cfg.loss in a recipe), or read them with forward",
            )

    def _forget_gradients(self) -> None:
        self._pending = _Pending()
        if self._data_parallel and self._data_parallel.has_gradients:
            self._data_parallel.zero_gradients()
        if self._balance:
            self._balance.forget()

    def _require_no_lost_gradients(self) -> None:
        if self._pending.is_lost:
            raise TrainingError(
                "a failed forward_backward took the gradients of the calls before it",
                advice="call zero_grad(), and repeat every call since the last optimizer_step",
            )

    def _trainable(self, action: str) -> tuple[DataParallel, DistributedOptimizer]:
        if self._data_parallel is None or self._optimizer is None:
            raise TrainingError(
                f"{action} needs an optimizer, and this model is frozen", advice="build it with an optim_cfg"
            )
        return self._data_parallel, self._optimizer

    def _check(
        self,
        data_list: Iterable[Any],
        data_proc_fn: DataProcFn | None,
        *,
        cross_entropy: bool = False,
        trains: bool = False,
    ) -> list[MicroBatch]:
        """Validates the micro-batches and the weights. One rank's error is raised on all, before the pass begins."""
        batches = []
        failure = None
        try:
            self._offloading.require_loaded()
            if trains:
                self._model.require_same_trained_weights()
            if isinstance(data_list, dict | Tensor):
                raise DataError("data_list must be a list of micro-batches", advice="put a single one in brackets")
            vocab_size = self.model_cfg.sizes.vocab
            for item in data_list:
                batches.append(MicroBatch.check(data_proc_fn(item) if data_proc_fn else item, vocab_size))
            if cross_entropy:
                for batch in batches:
                    refuse_unread_loss_keys(batch.given, batch.targets)
        except Exception as error:
            failure = error
        self._pipeline.failure.require_in_step()
        self.mesh.raise_on_all_ranks(failure, as_it_is=True)
        return batches


class ModelInternals(NamedTuple):
    """The parts of a `PackedModel` that the trainer and the evaluation work with. They are not public."""

    rank_model: RankModel
    """This rank's stages. Unlike `PackedModel.stages`, it lets all-gathers of the weights overlap the next forward."""
    passes: Passes
    files: ModelFiles
    random: RandomState


def internals_of(model: PackedModel) -> ModelInternals:
    return ModelInternals(model._model, model._passes, model._files, model._random)


def optimizer_of(model: PackedModel) -> DistributedOptimizer:
    """Returns the optimizer of a model that is not frozen. Like `internals_of`, it is not public."""
    return model._trainable("the trainer")[1]


def _check_new_adapter(outline: Outline) -> None:
    if outline.targets and not outline.targets.lora.adapter:
        outline.targets.require_complete_modules()


def apply_lora_to_model(
    model: PackedModel,
    config: LoRAConfig,
    optim_cfg: OptimConfig | None = None,
    *,
    name: str = "default",
    seed: int = 1234,
) -> PackedModel:
    """Adds a named adapter over a frozen model, and returns it as a model of its own that shares those weights.

    It has its own optimizer, schedule and random state, so it trains exactly as it would alone. Without
    `optim_cfg` it gets the default one.
    """
    if not isinstance(model, PackedModel) or model._optimizer or model.model_cfg.lora:
        raise ConfigError("apply_lora_to_model needs a frozen base: a PackedModel built with no optim_cfg and no lora")
    if name in model.adapters:
        raise ConfigError(f"this model already has an adapter named {name!r}", advice="pass another name")
    cfg = replace(model.model_cfg, lora=config)
    own = resolve_model(cfg, model.model_cfg)
    if (own.tie_embeddings, own.vocab_size) != (cfg.tie_embeddings, cfg.vocab_size):
        raise ConfigError(
            f"the adapter {config.adapter} unties or resizes the embedding, so it cannot share this base",
            advice="give it a PackedModel of its own, with model_cfg.lora.adapter",
        )
    model.adapters[name] = PackedModel(cfg, optim_cfg or OptimConfig(), seed=seed, mesh=model.mesh, base=model)
    return model.adapters[name]
