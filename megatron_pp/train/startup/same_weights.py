"""Refuses a change of starting weights for a job that continues from a checkpoint, since it would never read them."""

import contextlib
from pathlib import Path

from megatron_pp.distributed.elastic import is_restart
from megatron_pp.errors import ConfigError
from megatron_pp.experiment.experiment import Experiment
from megatron_pp.train.startup.start import Start
from megatron_pp.train.state.identity import (
    BRANCH_KEY,
    INIT_KEY,
    MODEL_FILE_KEYS,
    WEIGHTS_KEYS,
    Input,
    RequestedExperiment,
    saved_identity,
)


def require_same_weights(requested: RequestedExperiment, start: Start) -> None:
    """Raises ConfigError if a resume or a branch names other starting weights than its run began with."""
    if start.continued is None or (identity := saved_identity(start.continued)) is None:
        return
    keys = WEIGHTS_KEYS if start.kind == "resume" else MODEL_FILE_KEYS
    for key in keys:
        # A branch took its parent's weights, whatever `init_from` its recipe still names.
        if key not in requested.names or (key == INIT_KEY and BRANCH_KEY in identity.inputs):
            continue
        ours, theirs = requested.input(key), identity.inputs.get(key)
        if theirs is None or not _are_the_same(requested, key, ours, theirs):
            raise _other_weights_error(requested.exp, key, ours, theirs, start.kind)


def _are_the_same(requested: RequestedExperiment, key: str, ours: Input, theirs: Input) -> bool:
    """Returns whether two inputs are the same weights.

    Under the same name they are, unless their digests show otherwise. A restart always trusts the name.
    """
    if Path(ours.name).expanduser().resolve() == Path(theirs.name).expanduser().resolve():
        is_unknown = None in (ours.content, theirs.content)
        return is_unknown or ours.content == theirs.content or ours.is_later_than(theirs) or is_restart()
    our_content = ours.content or requested.input_named(key, _cached_folder(ours.name)).content
    their_content = theirs.content or requested.input_named(key, _cached_folder(theirs.name)).content
    return our_content is not None and our_content == their_content


def _cached_folder(name: str) -> str:
    """Returns the model's folder in the Hugging Face hub's cache, or `name` itself if it is not cached."""
    from huggingface_hub import try_to_load_from_cache

    for file in ("config.json", "adapter_config.json"):
        with contextlib.suppress(ValueError):  # it is raised for a path that is not a valid name on the hub
            if isinstance(found := try_to_load_from_cache(name, file), str):
                return str(Path(found).parent)
    return name


def _other_weights_error(exp: Experiment, key: str, ours: Input, theirs: Input | None, kind: str) -> ConfigError:
    if kind == "resume":
        run = f"trainer_cfg.output_dir={exp.trainer_cfg.output_dir}"
        way_out = "choose a new output_dir"
    else:
        run = f"{BRANCH_KEY}={exp.checkpoint_cfg.branch_from}"
        way_out = "unset branch_from"
    if theirs is None:
        began = f"without {key}, which is now {ours.name}"
        fix = f"unset {key}"
    elif theirs.name == ours.name:
        began = f"from other weights than {key}={ours.name} has now"
        fix = f"unset {key}, or restore those files,"
    else:
        began = f"from {key}={theirs.name}, and {ours.name} is not known to have the same weights"
        fix = f"name {theirs.name} again, which need not exist,"
    return ConfigError(
        f"{run} holds a run that began {began}",
        advice=f"{way_out} to start from these, or {fix} to go on with that run",
    )
