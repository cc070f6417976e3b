"""Builds the settings of an evaluation: the checkpoint's, without its run's layout, and then the user's overrides."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from megatron_pp.checkpoint.averaging import as_its_latest_input
from megatron_pp.checkpoint.step_folders import Checkpoint
from megatron_pp.config.kernels import AUTO
from megatron_pp.config.overrides.apply import apply_overrides, validation_set_in
from megatron_pp.config.overrides.short_keys import full_key, require_override
from megatron_pp.config.parallel import ParallelConfig
from megatron_pp.config.schema.keys import checked
from megatron_pp.config.schema.limits import MAX_SCORED_TOKENS
from megatron_pp.config.schema.plugins import require_plug_ins
from megatron_pp.data.loader.blended_dataset import PlannedPhase
from megatron_pp.data.loader.loader_state import LoaderState
from megatron_pp.errors import ConfigError
from megatron_pp.evaluation.options import Subject
from megatron_pp.experiment.experiment import Experiment
from megatron_pp.experiment.model import resolve_model
from megatron_pp.train.state.resume import past_of, saved_loader_state, saved_training_state
from megatron_pp.utils.urls import argument_without_credentials

_SEQ_LEN = "data_cfg.seq_len"
_OF_THE_MODEL = (
    r"parallel\.(pp|tp|cp|ep|zero|zero_ranks|schedule|virtual_stages|layer_split|send_time)"
    r"|params_dtype|fp32_residual_connection|fp8|fp8_recipe|check_nan|rope_theta|rope_scaling.*"
    r"|compile.*|default_compile_level|kernels\.(?!update|.*weight_gradient).*"
)
_OF_ANY_WORK = (
    rf"model_cfg\.({_OF_THE_MODEL})|{_SEQ_LEN}"
    r"|trainer_cfg\.(micro_batch_size|cpu_threads|heartbeat_timeout|step_timeout)"
)
_OF_READING = (
    r"data_cfg\.(cache_dir|token_dtype|long_chats|allow_dropping|(text|prompt|response)_key"
    r"|url_(cache_gb|retry_minutes))"
)
_OF_A_LOSS = rf"{_OF_ANY_WORK}|model_cfg\.fused_loss|{_OF_READING}"
_KEYS_WITH_AN_EFFECT: dict[Subject, str] = {
    "tasks": _OF_ANY_WORK,
    "data": _OF_A_LOSS,
    "own": rf"{_OF_A_LOSS}|data_cfg\.(paths|weights|val_fraction|validation|source.*)|trainer_cfg\.(eval_iters|loss.*)",
}
_OF_THE_RUNS_MACHINES = {"cpu_threads", "heartbeat_timeout", "step_timeout"}


class Settings(NamedTuple):
    """These are the config of an evaluation, and what the checkpoint says about its run's data."""

    exp: Experiment
    """The experiment, with the data of the phase that the checkpoint's step is in."""
    step: int | None
    """The checkpoint's step. It is None for an average, and for whatever else the trainer or an import did not save."""
    loader_state: LoaderState | None
    """The data-loader state at that step, which says what the run held out, if the checkpoint records one."""
    has_the_runs_data: bool
    """Whether the data is the run's. It is not if overrides name other paths, or another way to read them."""
    earlier_phases: list[PlannedPhase]
    first_sample: int
    """The index of any sample of the run that lies in the checkpoint's phase."""
    named_sets_length: int
    """The `seq_len` at which the run scores `data_cfg.validation`."""
    longest_length: int | None
    """The longest `seq_len` that the weights were trained on or that is typed, if there is any."""


def layout_of(overrides: Sequence[str], subjects: Sequence[Subject]) -> ParallelConfig:
    """Returns the parallel layout that the overrides ask for. Raises ConfigError for one that would have no effect.

    It needs no checkpoint, so that the ranks can form their groups first and then share the reading of it.
    """
    keys = [_key_of(override) for override in overrides]
    for override, key in zip(overrides, keys, strict=True):
        if key == "data_cfg.tokenizer":
            raise ConfigError(
                f"`eval` takes the checkpoint's tokenizer, not {key}", advice="name another with --tokenizer"
            )
        if not any(re.fullmatch(_KEYS_WITH_AN_EFFECT[subject], key) for subject in subjects):
            is_of_others = re.fullmatch(_KEYS_WITH_AN_EFFECT["own"], key)
            beside = f" with {' and '.join(f'--{subject}' for subject in subjects)}" if is_of_others else ""
            raise ConfigError(
                f"`eval`{beside} has no use for {key}",
                advice=f"drop {argument_without_credentials(override)}. Overrides set the layout, the precision, "
                "compilation, micro_batch_size and seq_len",
            )
    of_layout = [
        override for override, key in zip(overrides, keys, strict=True) if key.startswith("model_cfg.parallel.")
    ]
    parallel = apply_overrides(Experiment(), of_layout).model_cfg.parallel
    if parallel.zero == 2:
        raise ConfigError(
            "model_cfg.parallel.zero=2 shards gradients, and `eval` has none", advice="use zero=3, or drop it"
        )
    for key in keys:
        if parallel.pp == 1 and key in ("model_cfg.parallel.schedule", "model_cfg.parallel.send_time"):
            raise ConfigError(f"{key} has no effect without a pipeline", advice="set pp, or drop it")
    return parallel


def _key_of(override: str) -> str:
    require_override(override, "write key=value, as in pp=2, and name one run")
    return "data_cfg.validation" if validation_set_in(Experiment, override) else full_key(Experiment, override)


def settings_of(checkpoint: Checkpoint, overrides: Sequence[str], subjects: Sequence[Subject]) -> Settings:
    """Returns the settings for scoring the checkpoint, or raises ConfigError if it cannot score one of `subjects`."""
    is_average = "averaged" in checkpoint.manifest.extra
    checkpoint = as_its_latest_input(checkpoint)
    stored = checkpoint.manifest.extra.get("experiment")
    state = saved_training_state(checkpoint)
    if stored is None and "own" in subjects:
        raise ConfigError(
            f"{checkpoint.folder} records no run, so it has no data of its own", advice="pass --data or --tasks"
        )
    exp = _saved_experiment(checkpoint, stored or {}, with_plug_ins="own" in subjects)
    schedule = exp.batch_schedule(past_of(checkpoint, state) if state and stored else None)
    number = schedule.phase_of(state.step if state else schedule.step_of_update(checkpoint.manifest.updates))
    may_have_skipped = exp.trainer_cfg.rollback_on_spike and number + 1 < len(schedule.first_steps_of_phases)
    if "own" in subjects and state is None and may_have_skipped:
        raise ConfigError(
            f"{checkpoint.folder} does not record its step, and rollbacks may have taken its run into a later phase",
            advice="average the checkpoints again, or name the held-out data with --data",
        )
    starts = (schedule.samples_of(step).start for step in schedule.first_steps_of_phases)
    phases = [PlannedPhase(*phase) for phase in zip(starts, exp.data_cfg.by_phase(), strict=True)][: number + 1]

    exp = replace(exp, data_cfg=phases[-1].cfg)
    if apply_overrides(exp, overrides).model_cfg.fp8 != exp.model_cfg.fp8:  # these pins suit only the run's precision
        kernels = replace(exp.model_cfg.kernels, fp8_linear=AUTO, fp8_grouped=AUTO, fused_experts=AUTO)
        exp.model_cfg = replace(exp.model_cfg, kernels=kernels)
    exp = apply_overrides(exp, overrides)
    data = exp.data_cfg
    data.validate()
    if data.val_fraction not in (0, phases[-1].cfg.val_fraction) and data.paths == phases[-1].cfg.paths:
        raise ConfigError(
            f"data_cfg.val_fraction={data.val_fraction:g} cannot change what the run held out, since it trained on the "
            "rest",
            advice="drop it, or name the data to score with --data",
        )
    if (rows := exp.trainer_cfg.micro_batch_size) * data.seq_len > MAX_SCORED_TOKENS:
        raise ConfigError(
            f"micro_batch_size={rows} times seq_len={data.seq_len} is beyond the {MAX_SCORED_TOKENS:,} tokens that a "
            "micro-batch of `eval` may have",
            advice="lower one of them",
        )
    require_plug_ins(exp)
    exp.model_cfg = resolve_model(exp.model_cfg, saved=exp.model_cfg)  # so that `pretrained` is not read again
    if exp.model_cfg.value_head and "own" not in subjects:
        raise ConfigError(
            f"{checkpoint.folder} has model_cfg.value_head=true, so no logits", advice="drop --data and --tasks"
        )
    typed = [exp.data_cfg.seq_len] if _SEQ_LEN in map(_key_of, overrides) else []
    trained = [checkpoint.manifest.longest_seq_len()] if stored else []
    if not (typed or trained) and "data" in subjects:
        raise ConfigError(f"{checkpoint.folder} records no sequence length to cut --data to", advice="add seq_len=N")
    return Settings(
        exp=exp,
        step=state.step if state and not is_average else None,
        loader_state=saved_loader_state(checkpoint),
        has_the_runs_data=(data.paths, data.reading()) == (phases[-1].cfg.paths, phases[-1].cfg.reading()),
        earlier_phases=phases[:-1],
        first_sample=state.samples if state else phases[-1].first_sample,
        named_sets_length=(typed or [phases[0].cfg.seq_len])[0],
        longest_length=max(typed + trained, default=None),
    )


def _saved_experiment(checkpoint: Checkpoint, stored: dict[str, Any], with_plug_ins: bool) -> Experiment:
    """Returns the stored experiment without what only training needs, so that such plug-ins need not be loaded."""
    unused = {"callbacks", *_OF_THE_RUNS_MACHINES, *(() if with_plug_ins else ("source", "loss"))}
    sections = {
        name: {key: value for key, value in stored.get(name, {}).items() if key not in unused}
        for name in ("data_cfg", "trainer_cfg")
    }
    exp = checked(Experiment, sections)
    saved = checkpoint.manifest.saved_model_cfg()
    # With `fp8_recipe` unset, the model keeps the checkpoint's as a resumed run does, and `fp8=false` is enough.
    exp.model_cfg = replace(saved, parallel=ParallelConfig(), offload=None, recompute="none", mtp=None, fp8_recipe=None)
    exp.trainer_cfg.step_timeout = None  # a pass may take any time on these machines
    return exp
