"""Refuses other starting weights for a job that goes on from a checkpoint, since it would never read them."""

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
    Asked,
    Input,
    saved_identity,
)


def require_same_weights(asked: Asked, start: Start) -> None:
    if start.continued is None or (identity := saved_identity(start.continued)) is None:
        return
    keys = WEIGHTS_KEYS if start.kind == "resume" else MODEL_FILE_KEYS
    for key in keys:
        if key not in asked.names or (key == INIT_KEY and BRANCH_KEY in identity.inputs):  # a branch took its parent's
            continue
        ours, theirs = asked.input(key), identity.inputs.get(key)
        if theirs is None or not _are_the_same(asked, key, ours, theirs):
            raise _other_weights(asked.exp, key, ours, theirs, start.kind)


def _are_the_same(asked: Asked, key: str, ours: Input, theirs: Input) -> bool:
    """Weights under the same name are the same unless their files show otherwise. A restart trusts the name."""
    if Path(ours.name).expanduser().resolve() == Path(theirs.name).expanduser().resolve():
        is_unknown = None in (ours.content, theirs.content)
        return is_unknown or ours.content == theirs.content or ours.is_later_than(theirs) or is_restart()
    contents = [it.content or asked.input_named(key, _copy_of(it.name)).content for it in (ours, theirs)]
    return contents[0] is not None and contents[0] == contents[1]


def _copy_of(name: str) -> str:
    """Returns the folder in which the hub's cache has a model, or else `name`."""
    from huggingface_hub import try_to_load_from_cache

    for file in ("config.json", "adapter_config.json"):
        with contextlib.suppress(ValueError):  # which a path that is no name on the hub raises
            if isinstance(found := try_to_load_from_cache(name, file), str):
                return str(Path(found).parent)
    return name


def _other_weights(exp: Experiment, key: str, ours: Input, theirs: Input | None, kind: str) -> ConfigError:
    if kind == "resume":
        run, way_out = f"trainer_cfg.output_dir={exp.trainer_cfg.output_dir}", "choose a new output_dir"
    else:
        run, way_out = f"{BRANCH_KEY}={exp.checkpoint_cfg.branch_from}", "unset branch_from"
    if theirs is None:
        began, fix = f"without {key}, which is now {ours.name}", f"unset {key}"
    elif theirs.name == ours.name:
        began, fix = f"from other weights than {key}={ours.name} has now", f"unset {key}, or restore those files,"
    else:
        began = f"from {key}={theirs.name}, and {ours.name} is not known to have the same weights"
        fix = f"name {theirs.name} again, which need not exist,"
    return ConfigError(
        f"{run} holds a run that began {began}",
        advice=f"{way_out} to start from these, or {fix} to go on with that run",
    )
