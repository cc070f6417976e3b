"""Runs vLLM's own config, registry, model classes, weight loaders and LoRA manager on a CPU.

`check_servers.py` starts it in vLLM's environment. Only what needs a compiled kernel or a device is replaced.
"""

import tempfile
from unittest import mock

import plain_kernels as kernels
import torch
from torch import Tensor, nn
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed import destroy_model_parallel, ensure_model_parallel_initialized, init_distributed_environment
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import get_forward_context, set_forward_context
from vllm.lora.layers import FusedMoEWithLoRA, LoRAMapping
from vllm.lora.request import LoRARequest
from vllm.model_executor.layers.activation import SiluAndMul, SwigluOAIAndMul
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernelModularImpl
from vllm.model_executor.layers.fused_moe.oracle.unquantized import UnquantizedMoeBackend
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.mamba.ops.cpu.gdn_attention import register_cpu_gdn_attention_ops
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.models import registry
from vllm.platforms.cpu import CpuPlatform
from vllm.v1.worker.lora_model_runner_mixin import LoRAModelRunnerMixin
from worker_loop import serve_jobs

_ACTIVATIONS = {"silu": SiluAndMul, "swigluoai": SwigluOAIAndMul}


def attend(layer: Attention, query: Tensor, key: Tensor, value: Tensor, **_: object) -> Tensor:
    query = query.reshape(len(query), layer.num_heads, -1)
    key, value = (each.reshape(len(query), layer.num_kv_heads, -1) for each in (key, value))
    return kernels.attention(query, key, value, layer.impl.scale, layer.sliding_window, layer.impl.sinks)


def run_experts(_: object, layer: nn.Module, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **__: object) -> Tensor:
    return kernels.experts(layer, x, topk_weights, topk_ids, _ACTIVATIONS[layer.activation.value]().forward_native)


def run_delta_rule(mixed: Tensor, b: Tensor, a: Tensor, output: Tensor, name: object) -> None:
    layer = get_forward_context().no_compile_layers[getattr(name, "value", name)]
    weights = layer.conv1d.weight, layer.A_log, layer.dt_bias
    output.copy_(kernels.delta_rule(mixed, a, b, *weights, layer.head_k_dim, layer.head_v_dim))


def replace_kernels() -> None:
    CpuPlatform.check_and_update_config = staticmethod(lambda config: None)  # it asks for a CPU build of Triton
    registry._run_in_subprocess = lambda function: function()
    torch.accelerator.empty_cache = lambda: None
    Attention.forward = attend
    register_cpu_gdn_attention_ops()
    torch.ops.vllm.cpu_gdn_attention_core = run_delta_rule
    unquantized_fused_moe_method.select_unquantized_moe_backend = lambda **_: (UnquantizedMoeBackend.CPU, None)
    UnquantizedFusedMoEMethod.apply = run_experts
    # The wrapper that holds the experts' adapters hands them to this kernel. `apply_adapter` merges them instead.
    kernel = mock.Mock(impl=mock.Mock(spec=FusedMoEKernelModularImpl), is_monolithic=False)
    kernel.prepare_finalize.topk_indices_dtype.return_value = None
    kernel.can_overlap_shared_experts = False
    kernel.output_is_reduced.return_value = False
    UnquantizedFusedMoEMethod._setup_kernel = lambda method, **_: setattr(method, "moe_kernel", kernel)
    MoERunner._replace_quant_method = lambda *_: None
    FusedMoEWithLoRA.set_mapping = lambda *_: None


def apply_adapter(model: nn.Module, config: VllmConfig, folder: str, tokens: int) -> None:
    runner = LoRAModelRunnerMixin()
    runner.load_lora_model(model, config, torch.device("cpu"))
    mapping = LoRAMapping((1,) * tokens, (1,) * tokens, is_prefill=True)
    runner.lora_manager.set_active_adapters({LoRARequest("adapter", 1, folder)}, mapping)
    for module in model.modules():
        if isinstance(module, FusedMoEWithLoRA):
            pairs = zip(module.w13_lora_a_stacked, module.w13_lora_b_stacked, strict=True)
            experts = module.base_layer.routed_experts
            experts.w13_weight += torch.cat([b[0] @ a[0] for a, b in pairs], 1)
            experts.w2_weight += module.w2_lora_b_stacked[0][0] @ module.w2_lora_a_stacked[0][0]


def serve(folder: str, adapter: str | None, ids: Tensor) -> Tensor:
    config = EngineArgs(
        folder,
        dtype="float32",
        enforce_eager=True,
        skip_tokenizer_init=True,
        language_model_only=True,
        enable_lora=adapter is not None,
        compilation_config={"custom_ops": ["none"]},
    ).create_engine_config()
    if config.model_config.max_model_len < len(ids):
        raise ValueError(f"it takes only {config.model_config.max_model_len} tokens")
    with set_current_vllm_config(config):
        if not torch.distributed.is_initialized():
            init_distributed_environment(1, 0, f"file://{tempfile.mkdtemp()}/store", 0, "gloo")
        destroy_model_parallel()  # a model with experts has groups of its own
        ensure_model_parallel_initialized(1, 1)
        model = get_model(vllm_config=config)
        if adapter:
            apply_adapter(model, config, adapter, len(ids))
        with set_forward_context(None, config, num_tokens=len(ids)):
            return model.compute_logits(model(ids, torch.arange(len(ids))))


if __name__ == "__main__":
    replace_kernels()
    serve_jobs(serve)
