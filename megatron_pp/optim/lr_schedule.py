"""Learning-rate schedules: linear warm-up, then cosine or warmup-stable-decay (WSD), or a plug-in's function.

The rate is a pure function of the update's number, so a schedule has no state to save.
"""

import contextlib
import functools
import math
import numbers
from collections.abc import Callable, Iterator

from megatron_pp.config.optim import OptimConfig
from megatron_pp.errors import ConfigError, MegatronPPError


def learning_rate(cfg: OptimConfig, update: int) -> float:
    """Returns the learning rate of an update, counted from 1."""
    return schedule_of(cfg)(update)


def schedule_of(cfg: OptimConfig, clock: Callable[[int], float] = float) -> Callable[[int], float]:
    """Returns the function from an update's number to its rate. A plug-in is built once, and tried on update 1.

    The built-in schedule advances with `clock`, which gives the amount of training done up to each update, such as its
    tokens. By default each update counts as 1.
    """
    if cfg.schedule is None:
        return functools.partial(_built_in_rate, cfg, clock)
    with _reporting_errors(cfg, "in build()"):
        function = cfg.schedule.build(cfg)
    if not callable(function):
        raise _schedule_error(
            cfg, f"built {function!r}", advice="return a function from the update's number to its rate"
        )
    schedule = functools.partial(_plug_in_rate, cfg, function)
    schedule(1)
    return schedule


def _plug_in_rate(cfg: OptimConfig, function: Callable[[int], float], update: int) -> float:
    with _reporting_errors(cfg, f"at update {update}"):
        rate = function(update)
    if not isinstance(rate, numbers.Real) or not 0 <= float(rate) < math.inf:
        raise _schedule_error(
            cfg, f"gives {rate!r} for update {update}", advice="a rate must be a finite float, 0 or more"
        )
    return float(rate)


@contextlib.contextmanager
def _reporting_errors(cfg: OptimConfig, when: str) -> Iterator[None]:
    try:
        yield
    except MegatronPPError:
        raise
    except Exception as error:  # a plug-in is the user's code, and may raise anything
        advice = "fix it"
        if "NoneType" in str(error) and cfg.decay_iters is None:
            advice = "if it uses decay_iters, list that in its `reads`, and outside the trainer set it too"
        raise _schedule_error(cfg, f"failed {when}: {type(error).__name__}: {error}", advice) from error


def _schedule_error(cfg: OptimConfig, problem: str, advice: str) -> ConfigError:
    assert cfg.schedule is not None
    return ConfigError(f"optim_cfg.schedule={cfg.schedule.tag} {problem}", advice=advice, on_every_rank=True)


def _built_in_rate(cfg: OptimConfig, clock: Callable[[int], float], update: int) -> float:
    now = clock(update)
    warmup_end = clock(cfg.warmup_iters)
    if update <= cfg.warmup_iters:
        return cfg.lr * now / warmup_end
    if cfg.decay_iters is None:
        return cfg.lr
    floor = cfg.lr / 10 if cfg.min_lr is None else cfg.min_lr
    end = clock(cfg.decay_iters)
    if update >= cfg.decay_iters:
        return floor
    if cfg.decay_style == "wsd":
        if cfg.wsd_decay_iters:
            decay_length = end - clock(max(0, cfg.decay_iters - cfg.wsd_decay_iters))
        else:
            decay_length = math.ceil(end / 5)
        height = min(1.0, (end - now) / min(decay_length, end - warmup_end))
    else:
        height = (1 + math.cos(math.pi * ((now - warmup_end) / (end - warmup_end)))) / 2
    return floor + (cfg.lr - floor) * height
