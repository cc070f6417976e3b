"""The small models at whose shapes test_table.py tries the table's candidates."""

from megatron_pp import CompileConfig, LoRAConfig, MegatronPPModelConfig, MoEConfig
from megatron_pp.autotune.shapes import shapes_of
from megatron_pp.autotune.table import TABLE
from megatron_pp.config.kernels import KernelsConfig
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.experiment.model import resolve_model
from megatron_pp.kernels.fp8.linear import RECIPES
from megatron_pp.kernels.problem import DeltaSizes, Problem
from megatron_pp.model.torch_compile import Compiler
from megatron_pp.parallel.partition.pipeline_stages import Workload

# The pin makes the experts one operation on a CPU too. QuACK takes no experts narrower than 128.
_FUSED = {"kernels": KernelsConfig(fused_experts="plain")}
_ALIGNED = {"vocab_size": 1024, "head_dim": 128, "moe": MoEConfig(num_experts=6, ffn_hidden_size=256)}
_RAGGED = {
    "vocab_size": 5003,
    "head_dim": 64,
    "sliding_window": 70,
    "moe": MoEConfig(num_experts=6, ffn_hidden_size=144),
}
MODELS = {
    "aligned": _ALIGNED | _FUSED,
    "ragged": _RAGGED | _FUSED | {"fp32_residual_connection": True},
    "gpt_oss": _RAGGED | _FUSED | {"family": "gpt_oss"},  # sinks, and experts with biases and a clamped SwiGLU
    "lora": _ALIGNED | _FUSED | {"lora": LoRAConfig(rank=8)},
    **{recipe: _ALIGNED | {"fp8": True, "fp8_recipe": recipe} for recipe in RECIPES},
    "ragged_row": _RAGGED | {"fp8": True, "fp8_recipe": "row"},
}
_USUAL_MODELS, _FP8_MODELS = ("aligned", "ragged"), (*RECIPES, "ragged_row")
_MODELS_OF = {
    "attention": (*_USUAL_MODELS, "gpt_oss"),
    "delta_rule": ("aligned",),  # each size costs fla minutes of tuning
    "fused_experts": (*_USUAL_MODELS, "gpt_oss", "lora"),
    "grouped": (*_USUAL_MODELS, "lora"),
    "grouped_weight_gradient": (*_USUAL_MODELS, "lora"),
    "fp8_linear": _FP8_MODELS,
    "fp8_grouped": _FP8_MODELS,
}
_DELTA_SIZES = DeltaSizes(key_heads=2, value_heads=6, key_dim=128, value_dim=48, conv_width=4)

CASES = [
    (operation, name, model)
    for operation, entry in TABLE.items()
    for name in entry.kernels
    for model in _MODELS_OF.get(operation, _USUAL_MODELS)
]


def problems_of(operation, model, device):
    """Returns each shape and direction at which the model performs the operation."""
    cfg = resolve_model(MegatronPPModelConfig(hidden_size=256, num_query_groups=2, z_loss_coeff=1e-4, **MODELS[model]))
    shapes = shapes_of(cfg, Workload(seq_len=777, micro_batches=1, micro_batch_size=2), Mesh.alone(device))
    shapes = shapes._replace(delta_rules=(_DELTA_SIZES,))
    problem = Problem(shapes, device, lambda function: Compiler(CompileConfig(), device).compile(function))
    problems = TABLE[operation].problems(problem)
    assert problems, f"the model {model} never performs {operation}"
    return problems
