"""Builds, runs and saves tiny GPT models with megatron-core's own code, on a CPU.

Its calls to CUDA are pointed at the CPU. Transformer Engine and FLA need a GPU, so a few lines here stand in for the
norms and the attention that only the first has, and for the second's L2 norm.
"""

import argparse
import contextlib
import copy
import dataclasses
import warnings
from unittest import mock

import torch
from torch import nn
from torch.nn import functional as F

from megatron_pp import OptimConfig
from megatron_pp.utils.seeds import derive_seed

PADDED_VOCAB, LENGTH, ITERATION, ADAM_STEPS = 256, 16, 7, 2
IDS = torch.randint(PADDED_VOCAB, (2, LENGTH), generator=torch.Generator().manual_seed(0))
OPTIM = OptimConfig(lr=3e-3, adam_eps=1e-5, weight_decay=0.0, clip_grad=None, warmup_iters=0, decay_style="constant")
ARGS = {
    "num_layers": 2,
    "hidden_size": 32,
    "ffn_hidden_size": 48,
    "num_attention_heads": 4,
    "group_query_attention": True,
    "num_query_groups": 2,
    "normalization": "RMSNorm",
    "layernorm_epsilon": 1e-6,
    "layernorm_zero_centered_gamma": False,
    "swiglu": True,
    "add_bias_linear": False,
    "position_embedding_type": "rope",
    "rotary_base": 100,
    "rotary_percent": 1.0,
    "use_rope_scaling": False,
    "rotary_seq_len_interpolation_factor": None,
    "untie_embeddings_and_output_weights": True,
    "hidden_dropout": 0.0,
    "attention_dropout": 0.0,
    "max_position_embeddings": 512,
    "seq_length": LENGTH,
    "consumed_train_samples": 56,
    "iteration": 3,  # where the job began
    "lr": 1e-3,
}
"""As Megatron-LM's parser names them."""


class Norm(nn.Module):
    """Transformer Engine's RMSNorm, which may be zero-centred."""

    def __init__(self, config, hidden_size, eps):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.empty(hidden_size)), eps
        self.centre = config.layernorm_zero_centered_gamma

    def forward(self, x):
        return F.rms_norm(x, x.shape[-1:], self.weight + self.centre, self.eps)


class WideKeyAttention(nn.Module):
    """Transformer Engine's attention for latents: megatron-core's own needs keys and values of one width."""

    def __init__(self, softmax_scale, **_):
        super().__init__()
        self.scale = softmax_scale

    def forward(self, q, k, v, *_, **__):
        by_head = (each.permute(1, 2, 0, 3) for each in (q, k, v))  # from [seq, batch, heads, width]
        return F.scaled_dot_product_attention(*by_head, is_causal=True, scale=self.scale).permute(2, 0, 1, 3).flatten(2)


def l2norm(x, dim=-1, eps=1e-6):
    return x * torch.rsqrt(x.square().sum(dim, keepdim=True) + eps)


class WithoutDevices(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if (
            function is torch.Tensor.type and len(args) == 1
        ):  # its optimizers take only "torch.cuda.FloatTensor" and such
            return function(*args).replace("torch.", "torch.cuda.")
        return function(*args, **{name: value for name, value in (kwargs or {}).items() if name != "device"})


@contextlib.contextmanager
def on_the_cpu(tp=1, pp=1, ep=1):
    """Within a job of the `ranks` fixture."""
    with warnings.catch_warnings(action="ignore"), contextlib.ExitStack() as stack:
        from megatron.core import parallel_state

        stack.enter_context(WithoutDevices())
        for target, value in {
            "torch.cuda.current_device": lambda: "cpu",
            "torch.cuda.synchronize": lambda *_: None,
            "megatron.core.transformer.multi_latent_attention.TELinear": type("Absent", (), {}),
            # The experts add their bias in place, which autograd forbids on the view that one rank's reduction gives.
            "megatron.core.tensor_parallel.layers.reduce_from_tensor_model_parallel_region": lambda x, **_: x.clone(),
            "megatron.core.transformer.moe.moe_utils.te_general_gemm": None,
            "torch.Tensor.cuda": lambda self, *_: self,
            "megatron.core.tensor_parallel.random.CudaRNGStatesTracker.fork": lambda *_: contextlib.nullcontext(),
            "megatron.core.models.backends.LocalSpecProvider.layer_norm": lambda *_, **__: Norm,
            "megatron.core.models.gpt.gpt_layer_specs.LNImpl": Norm,
            "megatron.core.transformer.moe.grouped_gemm_util.assert_grouped_gemm_is_available": lambda: None,
            "megatron.core.ssm.gated_delta_net.HAVE_FLA": True,
            "megatron.core.ssm.gated_delta_net.l2norm": l2norm,
        }.items():
            stack.enter_context(mock.patch(target, value, create=True))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        parallel_state.initialize_model_parallel(tp, pp, expert_model_parallel_size=ep)
        stack.callback(parallel_state.destroy_model_parallel)
        yield


def _config(args, tp, pp, ep):
    """What Megatron-LM makes of its arguments."""
    from megatron.core.fusions.fused_bias_geglu import quick_gelu
    from megatron.core.transformer import MLATransformerConfig, TransformerConfig

    kind = MLATransformerConfig if args.get("multi_latent_attention") else TransformerConfig
    config = kind(
        **{field.name: args[field.name] for field in dataclasses.fields(kind) if field.name in args}
        | {"num_query_groups": args["num_query_groups"] if args["group_query_attention"] else None},
        num_moe_experts=args.get("num_experts"),
        gated_linear_unit=True,
        activation_func=quick_gelu if args.get("quick_geglu") else F.silu,
        tensor_model_parallel_size=tp,
        pipeline_model_parallel_size=pp,
        expert_model_parallel_size=ep,
        pipeline_dtype=torch.float32,
        use_cpu_initialization=True,
        perform_initialization=False,
        deterministic_mode=True,
    )
    if args["position_embedding_type"] == "yarn":
        names = [name for name in args if name.startswith("yarn_")] + [
            "rotary_scaling_factor",
            "mscale",
            "mscale_all_dim",
        ]
        vars(config).update({f"yarn_{name.removeprefix('yarn_')}": args[name] for name in names})
    return config


def _block_spec(config, engine_names):
    from megatron.core import tensor_parallel
    from megatron.core.models.gpt import experimental_attention_variant_module_specs as variants
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
    from megatron.core.ssm.gated_delta_net import GatedDeltaNet, GatedDeltaNetSubmodules
    from megatron.core.transformer.spec_utils import ModuleSpec

    block = get_gpt_decoder_block_spec(config, use_transformer_engine=False)
    block.layer_specs = [copy.deepcopy(layer) for layer in block.layer_specs]
    for layer, is_linear in zip(block.layer_specs, variants.get_linear_attention_pattern(config), strict=False):
        parts, names = layer.submodules, layer.submodules.sharded_state_dict_keys_map
        if config.multi_latent_attention:
            parts.self_attention.submodules.core_attention = WideKeyAttention
        if is_linear:
            linears = tensor_parallel.ColumnParallelLinear, Norm, tensor_parallel.RowParallelLinear
            parts.self_attention = ModuleSpec(GatedDeltaNet, submodules=GatedDeltaNetSubmodules(*linears))
            names["input_layernorm."] = "self_attention.in_proj.layer_norm_"
        if engine_names:
            names["pre_mlp_layernorm."] = "mlp.linear_fc1.layer_norm_"
            if "MoE" in parts.mlp.module.__name__:
                del names["pre_mlp_layernorm."]
            for latent in ("q", "kv") * config.multi_latent_attention:
                names[f"self_attention.{latent}_layernorm."] = f"self_attention.linear_{latent}_up_proj.layer_norm_"
    return block


def _model(args, engine_names=False, tp=1, pp=1, ep=1):
    from megatron.core import parallel_state
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_mtp_block_spec

    config = _config(args, tp, pp, ep)
    block = _block_spec(config, engine_names)
    model = GPTModel(
        config,
        block,
        PADDED_VOCAB,
        LENGTH,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        share_embeddings_and_output_weights=not args["untie_embeddings_and_output_weights"],
        position_embedding_type=args["position_embedding_type"],
        rotary_percent=args["rotary_percent"],
        rotary_base=args["rotary_base"],
        rope_scaling=args["use_rope_scaling"],
        seq_len_interpolation_factor=args["rotary_seq_len_interpolation_factor"],
        mtp_block_spec=get_gpt_mtp_block_spec(config, block, False) if config.mtp_num_layers else None,
    )
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if isinstance(tensor, torch.Tensor):
                centre = "norm" in name and not config.layernorm_zero_centered_gamma
                tensor.normal_(centre, 0.2, generator=torch.Generator().manual_seed(derive_seed(name)))
    return model


def _logits(model):
    positions = torch.arange(LENGTH).expand_as(IDS)
    return model(IDS, positions, torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool).triu(1))


def _train_step(model, adam):
    adam.zero_grad()
    F.cross_entropy(_logits(model)[:, :-1].flatten(0, 1), IDS[:, 1:].flatten()).backward()
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
    adam.step()


def _state(model, optimizer, **metadata):
    from megatron.core import parallel_state

    metadata["dp_cp_group"] = parallel_state.get_data_parallel_group(with_context_parallel=True)
    state = {"model": model.sharded_state_dict(metadata=metadata)}
    return state | ({"optimizer": optimizer.sharded_state_dict(state, metadata=metadata)} if optimizer else {})


def _save(run, state, args):
    from megatron.core import dist_checkpointing
    from megatron.core.transformer.enums import AttnBackend

    (folder := run / f"iter_{ITERATION:07d}").mkdir(parents=True, exist_ok=True)
    (run / "latest_checkpointed_iteration.txt").write_text(str(ITERATION))
    others = {"attention_backend": AttnBackend.auto, "params_dtype": torch.float32, "save": run}
    common = {"args": argparse.Namespace(**args, **others), "iteration": ITERATION} if args else {}
    dist_checkpointing.save(state | common, str(folder))


def _adam(model):
    from megatron.core.optimizer import OptimizerConfig
    from megatron.core.optimizer.optimizer import FP32Optimizer

    adam = torch.optim.Adam(model.parameters(), OPTIM.lr, (OPTIM.adam_beta1, OPTIM.adam_beta2), OPTIM.adam_eps)
    return adam, FP32Optimizer(adam, OptimizerConfig(), None)


def train_and_save(run, changes, engine_names=False, saves_args=True, singleton_local_shards=False):
    """Returns the saved model's logits, and those after one more step."""
    with on_the_cpu():
        model = _model(args := ARGS | changes, engine_names)
        adam, optimizer = _adam(model)
        for _ in range(ADAM_STEPS):
            _train_step(model, adam)
        _save(run, _state(model, optimizer, singleton_local_shards=singleton_local_shards), saves_args and args)
        saved = _logits(model).detach()
        _train_step(model, adam)
        return saved, _logits(model).detach()


def save_with_prediction_layers(run, changes):
    """Returns the mean loss of those layers, each over the targets that the sequence has for it."""
    with on_the_cpu():
        model, outputs = _model(args := ARGS | changes), []
        _save(run, _state(model, None), args)
        model.mtp.register_forward_hook(lambda *call: outputs.extend(call[-1].chunk(1 + args["mtp_num_layers"])))
        mask = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool).triu(1)
        model(IDS, torch.arange(LENGTH).expand_as(IDS), mask, labels=IDS.roll(-1, 1))
        logits = [F.linear(hidden, model.output_layer.weight).permute(1, 2, 0) for hidden in outputs[1:]]
        losses = [F.cross_entropy(each[..., :-ahead], IDS[:, ahead:]) for ahead, each in enumerate(logits, start=2)]
        return torch.stack(losses).mean().item()


def save_again(source, run, changes, layout):
    """Loads the weights of `train_and_save` into a model of another layout or kind of experts, and saves that."""
    with on_the_cpu(**layout):
        from megatron.core import dist_checkpointing

        model = _model(args := ARGS | changes, **layout)
        loaded = dist_checkpointing.load(_state(model, None), str(source / f"iter_{ITERATION:07d}"))
        model.load_state_dict(loaded["model"], strict=False)
        _save(run, _state(model, None), args)


def save_in_bf16(run, sharding):
    """With fp32 master weights, from the distributed optimizer if `sharding` names its format.

    Returns the embedding's master weight and first moment, after one step on a random gradient.
    """
    with on_the_cpu():
        from megatron.core import distributed, optimizer

        args = ARGS | {"bf16": True}
        model = _model(args).bfloat16()
        settings = {"use_distributed_optimizer": sharding is not None}
        wrapped = distributed.DistributedDataParallel(
            model.config, distributed.DistributedDataParallelConfig(grad_reduce_in_fp32=True, **settings), model
        )
        adam = optimizer.get_megatron_optimizer(
            optimizer.OptimizerConfig(lr=1e-3, bf16=True, weight_decay=0, clip_grad=0, **settings), [wrapped]
        )
        embedding = model.embedding.word_embeddings.weight
        gradient = torch.randn(embedding.shape, generator=torch.Generator().manual_seed(0))
        embedding.main_grad.copy_(gradient)
        before = embedding.detach().float()
        adam.step()
        metadata = {"distrib_optim_sharding_type": sharding} if sharding else {}
        _save(run, _state(model, adam, **metadata), args)
        return before - 1e-3 * gradient / (gradient.abs() + 1e-8), 0.1 * gradient
