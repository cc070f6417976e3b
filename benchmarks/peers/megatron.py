"""Runs megatron-core's GPT model, schedules and optimizer as a peer. It is written for 0.16.1, and has never run.

It gets bf16, Transformer Engine's layers, and its fusions. Its schedules name CUDA, so it cannot run on a CPU.
"""

import argparse
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from harness.trainers import BETAS, OPTIM, SEED, TimedTrainer, initial_weights
from torch import Tensor

from megatron_pp import MegatronPPModelConfig
from megatron_pp.device.accelerator import to_device
from peers.transformers import split_for, targets_of


def transformer_config(cfg: MegatronPPModelConfig, split: list[range], pp: int) -> Any:
    from megatron.core.transformer import TransformerConfig

    layout = [["decoder"] * len(layers) for layers in split]
    layout[0].insert(0, "embedding")
    layout[-1].append("loss")
    sizes, interleaves = cfg.sizes, len(split) > pp
    return TransformerConfig(
        num_layers=cfg.num_layers,
        hidden_size=sizes.hidden,
        ffn_hidden_size=sizes.ffn,
        num_attention_heads=sizes.heads,
        num_query_groups=sizes.groups,
        kv_channels=sizes.head_dim,
        normalization="RMSNorm",
        layernorm_epsilon=cfg.norm_eps,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        bf16=True,
        params_dtype=torch.bfloat16,
        pipeline_dtype=torch.bfloat16,
        pipeline_model_parallel_size=pp,
        pipeline_model_parallel_layout=layout if pp > 1 else None,
        virtual_pipeline_model_parallel_size=len(split) // pp if interleaves else None,
        overlap_p2p_comm=interleaves,
        batch_p2p_comm=not interleaves,
        deallocate_pipeline_outputs=True,
        apply_rope_fusion=True,
        bias_activation_fusion=True,
        bias_dropout_fusion=True,
        cross_entropy_loss_fusion=True,
        gradient_accumulation_fusion=importlib.util.find_spec("fused_weight_gradient_mlp_cuda") is not None,  # Apex's
    )


def stage_weights(weights: dict[str, Tensor], layers: range, groups: int) -> dict[str, Tensor]:
    """Renames Hugging Face's weights to those of one stage, which numbers its layers from 0."""
    theirs = {
        "embedding.word_embeddings.weight": weights["model.embed_tokens.weight"],
        "decoder.final_layernorm.weight": weights["model.norm.weight"],
        "output_layer.weight": weights["lm_head.weight"],
    }
    for local, layer in enumerate(layers):
        prefix = f"model.layers.{layer}."
        own = {name.split(".")[-2]: weight for name, weight in weights.items() if name.startswith(prefix)}
        by_group = [own[f"{kind}_proj"].unflatten(0, (groups, -1)) for kind in "qkv"]
        theirs |= {
            f"decoder.layers.{local}.{name}": weight
            for name, weight in {
                "self_attention.linear_qkv.layer_norm_weight": own["input_layernorm"],
                "self_attention.linear_qkv.weight": torch.cat(by_group, dim=1).flatten(0, 1),
                "self_attention.linear_proj.weight": own["o_proj"],
                "mlp.linear_fc1.layer_norm_weight": own["post_attention_layernorm"],
                "mlp.linear_fc1.weight": torch.cat([own["gate_proj"], own["up_proj"]]),
                "mlp.linear_fc2.weight": own["down_proj"],
            }.items()
        }
    return theirs


class MegatronCore(TimedTrainer):
    def __init__(self, args: argparse.Namespace, cfg: MegatronPPModelConfig, schedule: str) -> None:
        from megatron.core import distributed, optimizer, parallel_state, pipeline_parallel, tensor_parallel
        from megatron.core.models.gpt import GPTModel
        from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_with_transformer_engine_spec
        from megatron.core.transformer.module import Float16Module

        super().__init__(args)
        pp, split, weights = dist.get_world_size(), split_for(args, cfg, schedule), initial_weights(cfg)
        config = transformer_config(cfg, split, pp)
        parallel_state.initialize_model_parallel(1, pp, config.virtual_pipeline_model_parallel_size)
        tensor_parallel.model_parallel_cuda_manual_seed(SEED)
        self.chunks = []
        for chunk, stage in enumerate(range(dist.get_rank(), len(split), pp)):
            model = GPTModel(
                config,
                get_gpt_layer_with_transformer_engine_spec(),
                cfg.sizes.vocab,
                args.seq_len,
                pre_process=stage == 0,
                post_process=stage == len(split) - 1,
                position_embedding_type="rope",
                rotary_base=int(cfg.rope_theta),
                vp_stage=chunk if len(split) > pp else None,
            ).to(self.device)
            own = stage_weights(weights, split[stage], cfg.sizes.groups)
            for name, parameter in model.named_parameters():
                parameter.detach().copy_(own[name])
                tensor_parallel.set_defaults_if_not_set_tensor_model_parallel_attributes(parameter)
            in_fp32 = distributed.DistributedDataParallelConfig(grad_reduce_in_fp32=True)
            self.chunks.append(distributed.DistributedDataParallel(config, in_fp32, Float16Module(config, model)))
        self.parameters = [parameter for chunk in self.chunks for parameter in chunk.parameters()]
        adam = optimizer.AdamOptimizerConfig(
            lr=OPTIM.lr,
            weight_decay=OPTIM.weight_decay,
            adam_beta1=BETAS[0],
            adam_beta2=BETAS[1],
            adam_eps=OPTIM.adam_eps,
            clip_grad=OPTIM.clip_grad,
            bf16=True,
            params_dtype=torch.bfloat16,
        )
        self.optimizer = optimizer.get_megatron_optimizer(adam, self.chunks)
        config.finalize_model_grads_func = distributed.finalize_model_grads
        self.forward_backward = pipeline_parallel.get_forward_backward_func()

    def train(self, batches: list[Tensor]) -> float | None:
        batches = [to_device(ids, self.device) for ids in batches]
        for chunk in self.chunks:
            chunk.zero_grad_buffer()
        self.optimizer.zero_grad()
        losses = self.forward_backward(
            forward_step_func=_forward_step,
            data_iterator=[iter(batches) for _ in self.chunks],
            model=self.chunks,
            num_microbatches=len(batches),
            seq_length=self.args.seq_len,
            micro_batch_size=self.args.micro_batch_size,
            forward_only=False,
        )
        self.optimizer.step()
        return torch.stack(losses).mean().item() if losses else None


def _forward_step(batches: Iterator[Tensor], model: Any) -> tuple[Tensor, Callable[[Tensor], tuple[Tensor, Tensor]]]:
    ids = next(batches)
    return model(ids, None, None, labels=targets_of(ids).clamp(min=0)), _mean_loss


def _mean_loss(token_losses: Tensor) -> tuple[Tensor, Tensor]:
    loss = token_losses[:, :-1].float().mean()  # a row's last token has no target
    return loss, loss.detach().clone()  # the schedule divides the first in place
