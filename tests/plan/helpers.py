"""Plans for the built-in recipes, and the published sizes from which the tests work out what a plan must say."""

from megatron_pp import cli, load_recipe
from megatron_pp.config.overrides.apply import apply_overrides
from megatron_pp.plan.estimate import Estimate
from megatron_pp.plan.hardware import GPUS

H100 = GPUS["h100"]

# Llama 3 8B, from its config.json. KEY_VALUE is the width of its 8 key heads, and of its 8 value heads.
LAYERS, HIDDEN, KEY_VALUE, FFN, VOCABULARY, SEQ_LEN = 32, 4096, 1024, 14336, 128_256, 8192
PARAMETERS = 8_030_261_248
PARAMETERS_OF_70B = 70_553_706_496

# The run that docs/reference/performance.md reports from one H100: `scripts/profile_step.py dense`.
MEASURED_RUN = "num_layers=4", "vocab_size=32000", "parallel.tp=1", "global_batch_size=8"
MEASURED_TOKENS_PER_SECOND, MEASURED_PEAK_BYTES = 62_493, 22.9 * 2**30


def plan(recipe, gpus, *overrides, hardware=H100):
    exp = apply_overrides(load_recipe(recipe), ["model_cfg.pretrained=None", *overrides])
    return Estimate(exp.resolved(gpus), gpus, hardware)


def printed(capsys, *arguments):
    """Returns the output of `megatron-pp plan`."""
    cli.main(["plan", *arguments])
    return capsys.readouterr().out
