"""Runs SGLang's own config, registry, model classes, weight loaders and LoRA manager on a CPU.

`check_servers.py` starts it in SGLang's environment. Only what needs a compiled kernel or a device is replaced.
"""

import tempfile
from unittest import mock

import plain_kernels as kernels
import torch
from sglang.srt.configs.device_config import DeviceConfig
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.distributed import bootstrap
from sglang.srt.layers.logits_processor import LogitsProcessor
from sglang.srt.layers.moe.fused_moe_native import moe_forward_native
from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput
from sglang.srt.layers.quantization.unquant import UnquantizedFusedMoEMethod
from sglang.srt.layers.radix_linear_attention import RadixLinearAttention
from sglang.srt.layers.rotary_embedding import base, factory, rope_variant
from sglang.srt.lora.layers import FusedMoEWithLoRA
from sglang.srt.lora.lora_manager import LoRAManager
from sglang.srt.lora.lora_registry import LoRARef
from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.model_loader import get_model
from sglang.srt.runtime_context import SpawnRanks, publish
from sglang.srt.server_args import ServerArgs
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from worker_loop import serve_jobs


def attend(q: Tensor, k: Tensor, v: Tensor, layer: nn.Module, *_: object, sinks: Tensor | None = None, **__) -> Tensor:
    window = layer.sliding_window_size + 1  # its own count leaves out the query's token
    return kernels.attention(q.reshape(-1, layer.tp_q_head_num, layer.qk_head_dim), k, v, layer.scaling, window, sinks)


def run_experts(_: object, layer: nn.Module, dispatch_output) -> StandardCombineInput:
    x, chosen = dispatch_output.hidden_states, dispatch_output.topk_output
    return StandardCombineInput(moe_forward_native(layer, x, chosen, layer.moe_runner_config))


def run_delta_rule(layer: RadixLinearAttention, forward_batch, mixed_qkv: Tensor, a: Tensor, b: Tensor) -> Tensor:
    weights = layer.conv_weights, layer.A_log, layer.dt_bias
    return kernels.delta_rule(mixed_qkv, a, b, *weights, layer.head_k_dim, layer.head_v_dim)[None]


def all_logits(processor: LogitsProcessor, ids: Tensor, hidden: Tensor, head: nn.Module, *_, **__) -> Tensor:
    return hidden @ head.weight[: processor.vocab_size].T


class WithoutPinnedMemory(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), options=None):
        if function is Tensor.pin_memory:
            return arguments[0]
        return function(*arguments, **{name: value for name, value in (options or {}).items() if name != "pin_memory"})


def replace_kernels() -> None:
    base._is_cpu = True  # rotary embeddings then import no kernel
    rope_variant.get_device = lambda: "cpu"
    factory.get_rope_cpu = lambda *arguments: factory.get_rope(*arguments[:-1])  # as on a GPU
    LogitsProcessor.forward = all_logits
    RadixLinearAttention.forward = run_delta_rule
    UnquantizedFusedMoEMethod.apply = run_experts
    FusedMoEWithLoRA.forward = lambda wrapper, *arguments, **options: wrapper.base_layer(*arguments, **options)


def apply_adapter(
    model: nn.Module, config: ModelConfig, arguments: ServerArgs, folder: str, batch: ForwardBatch
) -> None:
    adapter = LoRARef(lora_name="adapter", lora_path=folder, pinned=False)
    manager = LoRAManager(
        model, config.hf_config, 1, LoadConfig(), torch.float32, arguments, "torch_native", lora_paths=[adapter]
    )
    batch.lora_ids = [adapter.lora_id]
    manager.fetch_new_loras({adapter.lora_id})
    manager.prepare_lora_batch(batch)
    for module in model.modules():
        if isinstance(module, FusedMoEWithLoRA):  # its kernel pairs each half of B's rows with a half of A's
            gate_and_up = (
                each[0].chunk(2, 1) for each in (module.gate_up_lora_a_weights, module.gate_up_lora_b_weights)
            )
            module.base_layer.w13_weight += torch.cat([b @ a for a, b in zip(*gate_and_up, strict=True)], 1)
            module.base_layer.w2_weight += module.down_lora_b_weights[0] @ module.down_lora_a_weights[0]


def serve(folder: str, adapter: str | None, ids: Tensor) -> Tensor:
    arguments = ServerArgs(
        model_path=folder,
        device="cpu",
        dtype="float32",
        skip_tokenizer_init=True,
        disable_radix_cache=True,
        model_impl="sglang",  # a class that fails to import would otherwise give way to that of transformers
    )
    publish(arguments, role="scheduler", ranks=SpawnRanks(world_rank=0, gpu_id=0))
    if not torch.distributed.is_initialized():
        store = f"file://{tempfile.mkdtemp()}/store"
        bootstrap._init_parallel_groups(backend="gloo", dist_init_method=store, server_args=arguments, gpu_id=0)
    config = ModelConfig.from_server_args(arguments)
    bootstrap.init_layer_runtime(model_config=config)
    model = get_model(model_config=config, load_config=LoadConfig(), device_config=DeviceConfig("cpu"))
    positions, lengths = torch.arange(len(ids)), torch.tensor([len(ids)])
    batch = ForwardBatch(
        forward_mode=ForwardMode.EXTEND,
        batch_size=1,
        input_ids=ids,
        req_pool_indices=torch.tensor([0]),
        seq_lens=lengths,
        seq_lens_sum=len(ids),
        extend_seq_lens=lengths,
        extend_seq_lens_cpu=[len(ids)],
        extend_prefix_lens_cpu=[0],
        extend_num_tokens=len(ids),
        out_cache_loc=positions,
        positions=positions,
        mrope_positions=positions.expand(3, -1),
    )
    if adapter:
        with WithoutPinnedMemory():
            apply_adapter(model, config, arguments, adapter, batch)
    backend = mock.Mock(forward=attend)  # it takes what would go into the cache, and offers no fused path
    backend.resolve.return_value = object()
    with forward_context(ForwardContext(attn_backend=backend)):
        return model(ids, positions, batch)


if __name__ == "__main__":
    replace_kernels()
    serve_jobs(serve)
