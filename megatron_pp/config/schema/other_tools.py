"""Maps the settings of Megatron-LM, transformers, torchtitan and other tools to ours, for error messages.

None of these names is accepted. Each table maps a name, in lower case and with underscores, to the advice for it, which
spells our keys in full and says how the value converts unless it carries over as it is. A name that two tools share
needs the same advice in both tables.
"""

import functools
import re
from typing import NamedTuple

from megatron_pp.errors import ConfigError
from megatron_pp.utils.urls import argument_without_credentials

_ALWAYS_ON = "drop it, since that is always on"
_BF16 = "use model_cfg.params_dtype=bfloat16, which is the default"
_FP16 = "use model_cfg.params_dtype=bfloat16, since float16 is not supported"
_DTYPE = "use model_cfg.params_dtype, which is bfloat16 or float32"
_GRADIENT_ACCUMULATION = (
    "use trainer_cfg.global_batch_size, which is the accumulation steps times trainer_cfg.micro_batch_size times the "
    "data-parallel ranks"
)
_ACTIVATION_CHECKPOINTING = "use model_cfg.recompute=full, or selective to recompute only the activations of MLPs"
_OPTIMIZER = "use optim_cfg.name, which is adamw or muon"
_DECAY_STYLE = "use optim_cfg.decay_style, which is cosine, wsd or constant"
_FSDP = "use model_cfg.parallel.zero=3 to shard the weights, or 2 to shard only gradients and optimizer state"
_RESUME = "use trainer_cfg.output_dir, where a run resumes by itself, or checkpoint_cfg.branch_from for another run"
_SEQ_LEN = "use data_cfg.seq_len"
_SCHEDULE = "use optim_cfg.decay_style, with optim_cfg.warmup_iters and optim_cfg.min_lr"
_PROFILE = "use trainer_cfg.profile_steps, which lists the steps, as in [10,11]"
_DATA_PARALLELISM = (
    "drop it, since data parallelism takes the ranks that pp, tp and cp leave. To raise it, start more processes"
)
_EVERY_LAYER = "drop it, since model_cfg.recompute applies to every layer"
_NO_WORKERS = "drop it, since the data loader has no worker processes"
_DROPLESS = "drop it, since routing is dropless and experts have no capacity"
_WEIGHTS_ONLY = "use checkpoint_cfg.init_from, which takes only the weights of the run that it names"

ADVICE_FOR_OTHER_CHOICES = {
    "optim_cfg.decay_style": (
        "For a linear decay, use wsd and set optim_cfg.wsd_decay_iters to the steps of the whole run. "
        "Any other schedule is a plug-in: see docs/how-to/lr_schedule.md"
    ),
}
"""This says, for a key of ours, how to get the values that other tools offer and that the key does not take."""


def _in_tokens(key: str) -> str:
    return f"use {key}, which is the samples times data_cfg.seq_len"


_MEGATRON_LM = {
    # Architecture
    "num_layers": "use model_cfg.num_layers",
    "hidden_size": "use model_cfg.hidden_size",
    "ffn_hidden_size": "use model_cfg.ffn_hidden_size",
    "num_attention_heads": "use model_cfg.num_attention_heads",
    "num_query_groups": "use model_cfg.num_query_groups",
    "group_query_attention": "use model_cfg.num_query_groups, which turns it on",
    "kv_channels": "use model_cfg.head_dim",
    "vocab_size": "use model_cfg.vocab_size",
    "make_vocab_size_divisible_by": "drop it, since model_cfg.vocab_size is never padded",
    "untie_embeddings_and_output_weights": "use model_cfg.tie_embeddings=false, which is the default",
    "qk_layernorm": "use model_cfg.qk_norm=true",
    "add_qkv_bias": "use model_cfg.qkv_bias=true",
    "norm_epsilon": "use model_cfg.norm_eps",
    "rotary_base": "use model_cfg.rope_theta",
    "use_rope_scaling": "use model_cfg.rope_scaling.kind=llama3, with model_cfg.rope_scaling.factor",
    "rope_scaling_factor": "use model_cfg.rope_scaling.factor",
    "rope_type": "use model_cfg.rope_scaling.kind, which is llama3, linear or yarn, or drop it for no scaling",
    "rotary_percent": "use model_cfg.rotary_fraction",
    "hidden_dropout": "use model_cfg.hidden_dropout",
    "attention_dropout": "drop it, since dropout on attention weights is not supported",
    "init_method_std": "use model_cfg.init_std",
    "window_size": "use model_cfg.sliding_window, which is the left size plus 1, since it counts the query itself",
    "multi_latent_attention": "use model_cfg.latent_attention=on",
    "q_lora_rank": "use model_cfg.latent_attention.query_rank",
    "kv_lora_rank": "use model_cfg.latent_attention.key_value_rank",
    "linear_attention_freq": "use model_cfg.layer_types, where N is N-1 times linear_attention, then full_attention",
    "window_attn_skip_freq": "use model_cfg.layer_types, where N is N-1 times sliding_attention, then full_attention",
    "mtp_num_layers": "use model_cfg.mtp.num_layers",
    "mtp_loss_scaling_factor": "use model_cfg.mtp.loss_coeff",
    "swiglu": _ALWAYS_ON,
    "disable_bias_linear": _ALWAYS_ON,
    "normalization": "drop it, since every norm is an RMSNorm",
    "position_embedding_type": "drop it, since positions are always rotary",
    # Precision and memory
    "bf16": _BF16,
    "fp16": _FP16,
    "fp32_residual_connection": "use model_cfg.fp32_residual_connection",
    "fp8_format": "use model_cfg.fp8=true",
    "fp8_recipe": "use model_cfg.fp8_recipe, which is block for blockwise, mxfp8 or row",
    "cross_entropy_loss_fusion": "use model_cfg.fused_loss=true, which is the default and takes in the output head too",
    "recompute_granularity": "use model_cfg.recompute, whose selective recomputes MLP activations, not attention",
    "recompute_activations": _ACTIVATION_CHECKPOINTING,
    "recompute_method": _EVERY_LAYER,
    "recompute_num_layers": _EVERY_LAYER,
    "optimizer_cpu_offload": "use model_cfg.offload=[optimizer]",
    "cpu_offloading_num_layers": "use model_cfg.offload=[activations], which takes no count of layers",
    "use_flash_attn": "drop it, since the fastest kernel is chosen, or pin one in model_cfg.kernels.attention",
    "accumulate_allreduce_grads_in_fp32": _ALWAYS_ON,
    # Parallelism
    "data_parallel_size": _DATA_PARALLELISM,
    "tensor_model_parallel_size": "use model_cfg.parallel.tp",
    "sequence_parallel": "drop it, since model_cfg.parallel.tp always shards the sequence too",
    "pipeline_model_parallel_size": "use model_cfg.parallel.pp",
    "num_virtual_stages_per_pipeline_rank": "use model_cfg.parallel.virtual_stages, with model_cfg.parallel.schedule",
    "num_layers_per_virtual_pipeline_stage": (
        "use model_cfg.parallel.virtual_stages, which is the layers of a pipeline rank divided by this"
    ),
    "pipeline_model_parallel_layout": "drop it, or list the layers of each stage in model_cfg.parallel.layer_split",
    "decoder_first_pipeline_num_layers": "drop it, or list the layers of each stage in model_cfg.parallel.layer_split",
    "decoder_last_pipeline_num_layers": "drop it, or list the layers of each stage in model_cfg.parallel.layer_split",
    "context_parallel_size": "use model_cfg.parallel.cp",
    "cp_comm_type": "drop it, since model_cfg.parallel.cp works as a2a does",
    "expert_model_parallel_size": "use model_cfg.parallel.ep",
    "expert_tensor_parallel_size": "drop it, since model_cfg.parallel.ep keeps each expert whole, as a size of 1 does",
    "use_megatron_fsdp": _FSDP,
    "data_parallel_sharding_strategy": (
        "use model_cfg.parallel.zero, which is 1 for optim, 2 for optim_grads and 3 for optim_grads_params"
    ),
    "num_distributed_optimizer_instances": (
        "use model_cfg.parallel.zero_ranks, which counts the ranks of one instance, not the instances"
    ),
    "ddp_bucket_size": "use model_cfg.parallel.grad_bucket_size",
    "use_distributed_optimizer": _ALWAYS_ON,
    "overlap_grad_reduce": _ALWAYS_ON,
    "distributed_timeout_minutes": "use trainer_cfg.step_timeout, which is the seconds that a job may make no progress",
    # Mixture of experts
    "num_experts": "use model_cfg.moe.num_experts",
    "moe_router_topk": "use model_cfg.moe.top_k",
    "moe_ffn_hidden_size": "use model_cfg.moe.ffn_hidden_size",
    "moe_shared_expert_intermediate_size": (
        "use model_cfg.moe.num_shared_experts, which is this width divided by an expert's, or set that to 1 and the "
        "width in model_cfg.moe.shared_ffn_hidden_size"
    ),
    "moe_router_num_groups": "use model_cfg.moe.num_groups",
    "moe_router_group_topk": "use model_cfg.moe.top_groups",
    "moe_router_topk_scaling_factor": "use model_cfg.moe.routing_scale",
    "moe_router_score_function": "use model_cfg.moe.score_function",
    "moe_aux_loss_coeff": "use model_cfg.moe.aux_loss_coeff, whose loss is that of seq_aux_loss",
    "moe_z_loss_coeff": "use model_cfg.moe.z_loss_coeff",
    "moe_router_bias_update_rate": "use model_cfg.moe.bias_update_rate",
    "moe_grouped_gemm": _ALWAYS_ON,
    "moe_token_dispatcher_type": "drop it, since tokens always reach their experts by all-to-all",
    "moe_expert_capacity_factor": _DROPLESS,
    "moe_pad_expert_input_to_capacity": _DROPLESS,
    "moe_token_drop_policy": _DROPLESS,
    # Data
    "data_path": "use data_cfg.paths, with any weights in data_cfg.weights",
    "mock_data": "use data_cfg.paths=[builtin:python], which needs no files",
    "num_workers": _NO_WORKERS,
    "split": "use data_cfg.val_fraction, which is 0.01 for a split of 99,1,0",
    "phase_transition_iterations": "use data_cfg.phases, as in '[{start_step: 1001, paths: [b]}]'",
    "valid_data_path": "use data_cfg.validation, as in validation.web=PATH",
    "multiple_validation_sets": "use data_cfg.validation, which scores each of its named sets alone",
    "tokenizer_model": "use data_cfg.tokenizer",
    "tokenizer_type": "drop it, and name the tokenizer in data_cfg.tokenizer",
    "seq_length": _SEQ_LEN,
    "reset_position_ids": _ALWAYS_ON,
    "reset_attention_mask": _ALWAYS_ON,
    "calculate_per_token_loss": _ALWAYS_ON,
    # Optimizer
    "optimizer": _OPTIMIZER,
    "lr": "use optim_cfg.lr",
    "min_lr": "use optim_cfg.min_lr",
    "lr_warmup_iters": "use optim_cfg.warmup_iters",
    "lr_warmup_fraction": "use optim_cfg.warmup_iters, which is this fraction times the steps of the decay",
    "lr_decay_style": _DECAY_STYLE,
    "lr_decay_iters": "use optim_cfg.decay_iters",
    "lr_wsd_decay_iters": "use optim_cfg.wsd_decay_iters",
    "lr_warmup_samples": _in_tokens("optim_cfg.warmup_tokens"),
    "lr_decay_samples": _in_tokens("optim_cfg.decay_tokens"),
    "lr_wsd_decay_samples": _in_tokens("optim_cfg.wsd_decay_tokens"),
    "weight_decay": "use optim_cfg.weight_decay",
    "clip_grad": "use optim_cfg.clip_grad",
    "embedding_init_method_std": (
        "use optim_cfg.decay_embedding=false to spare the embedding from weight decay. It starts at model_cfg.init_std"
    ),
    "adam_beta1": "use optim_cfg.adam_beta1",
    "adam_beta2": "use optim_cfg.adam_beta2",
    "adam_eps": "use optim_cfg.adam_eps",
    # Training loop
    "train_iters": "use trainer_cfg.train_iters",
    "train_samples": _in_tokens("trainer_cfg.train_tokens"),
    "global_batch_size": "use trainer_cfg.global_batch_size",
    "micro_batch_size": "use trainer_cfg.micro_batch_size",
    "seed": "use trainer_cfg.seed",
    "step_batch_size_schedule": "use trainer_cfg.batch_ramp, with a stage for each batch size but the last",
    "rampup_batch_size": "use trainer_cfg.batch_ramp, with a stage for each batch size but the last",
    "iterations_to_skip": "use trainer_cfg.skip_steps",
    "exit_interval": "use trainer_cfg.exit_at_iter, which is the one step to stop after",
    "exit_duration_in_mins": "use trainer_cfg.exit_after_minutes",
    "exit_signal_handler": _ALWAYS_ON,
    "rerun_mode": "use trainer_cfg.replay_interval, which is the steps between checks for silent data corruption",
    # Logging
    "log_interval": "use trainer_cfg.log_interval",
    "eval_interval": "use trainer_cfg.eval_interval",
    "eval_iters": "use trainer_cfg.eval_iters",
    "log_params_norm": "use monitor_cfg.layer_stats_interval, the steps between logs of each layer's norms",
    "profile": _PROFILE,
    "profile_step_start": _PROFILE,
    "profile_step_end": _PROFILE,
    "tensorboard_dir": "drop it, since the curves go to tensorboard/ in trainer_cfg.output_dir",
    # Checkpoints
    "save": "use trainer_cfg.output_dir",
    "load": _RESUME,
    "ckpt_step": "use checkpoint_cfg.branch_from=RUN/checkpoints/step_N",
    "save_interval": "use checkpoint_cfg.interval",
    "async_save": "use checkpoint_cfg.background=true, which is the default",
    "save_retain_interval": "use checkpoint_cfg.keep_every",
    "pretrained_checkpoint": "use checkpoint_cfg.init_from, after `megatron-pp import` has converted it",
    "finetune": _WEIGHTS_ONLY,
    "no_load_optim": _WEIGHTS_ONLY,
    "no_save_optim": "drop it, since a checkpoint always holds the optimizer state",
}

_TRANSFORMERS = {
    # TrainingArguments
    "gradient_accumulation_steps": _GRADIENT_ACCUMULATION,
    "gradient_checkpointing": _ACTIVATION_CHECKPOINTING,
    "per_device_train_batch_size": (
        "use trainer_cfg.micro_batch_size, and set the sequences of a whole step in trainer_cfg.global_batch_size"
    ),
    "per_device_eval_batch_size": "use trainer_cfg.micro_batch_size, which evaluation shares with training",
    "max_steps": "use trainer_cfg.train_iters",
    "num_train_epochs": "use trainer_cfg.train_tokens, which is the epochs times the tokens of the training data",
    "learning_rate": "use optim_cfg.lr",
    "lr_scheduler_type": _DECAY_STYLE,
    "warmup_steps": "use optim_cfg.warmup_iters",
    "warmup_ratio": "use optim_cfg.warmup_iters, which is the ratio times trainer_cfg.train_iters",
    "optim": _OPTIMIZER,
    "adam_epsilon": "use optim_cfg.adam_eps",
    "max_grad_norm": "use optim_cfg.clip_grad",
    "bf16": _BF16,
    "fp16": _FP16,
    "torch_compile": "use model_cfg.compile, which is on by default and off at None",
    "fsdp": _FSDP,
    "deepspeed": "use model_cfg.parallel.zero for the ZeRO stage, and model_cfg.offload for CPU offloading",
    "logging_steps": "use trainer_cfg.log_interval",
    "report_to": "use monitor_cfg.tensorboard or monitor_cfg.wandb_project",
    "eval_steps": "use trainer_cfg.eval_interval",
    "eval_strategy": "use trainer_cfg.eval_interval, which counts steps and is 0 for no evaluation",
    "evaluation_strategy": "use trainer_cfg.eval_interval, which counts steps and is 0 for no evaluation",
    "save_steps": "use checkpoint_cfg.interval",
    "save_strategy": "use checkpoint_cfg.interval for steps, or checkpoint_cfg.interval_minutes",
    "save_total_limit": "use checkpoint_cfg.keep",
    "resume_from_checkpoint": _RESUME,
    "dataloader_num_workers": _NO_WORKERS,
    "data_seed": "use trainer_cfg.seed, which also decides the order of the data",
    # from_pretrained, and the example scripts
    "model_name_or_path": "use model_cfg.pretrained",
    "pretrained_model_name_or_path": "use model_cfg.pretrained",
    "tokenizer_name": "use data_cfg.tokenizer",
    "train_file": "use data_cfg.paths",
    "validation_file": "use data_cfg.validation, as in validation.web=PATH",
    "validation_split_percentage": "use data_cfg.val_fraction, which is the percentage divided by 100",
    "block_size": _SEQ_LEN,
    "max_length": _SEQ_LEN,
    "max_seq_length": _SEQ_LEN,
    "torch_dtype": _DTYPE,
    "dtype": _DTYPE,
    "attn_implementation": "drop it, since the fastest kernel is chosen, or pin one in model_cfg.kernels.attention",
    # config.json
    "model_type": "use model_cfg.family",
    "num_hidden_layers": "use model_cfg.num_layers",
    "intermediate_size": "use model_cfg.ffn_hidden_size",
    "num_key_value_heads": "use model_cfg.num_query_groups",
    "tie_word_embeddings": "use model_cfg.tie_embeddings",
    "rms_norm_eps": "use model_cfg.norm_eps",
    "initializer_range": "use model_cfg.init_std",
    "attention_bias": "use model_cfg.qkv_bias, which gives the output projection no bias",
    "max_position_embeddings": "use data_cfg.seq_len, since the model itself has no longest length",
    "rope_parameters": "use model_cfg.rope_theta and model_cfg.rope_scaling",
    "original_max_position_embeddings": "use model_cfg.rope_scaling.original_length",
    "partial_rotary_factor": "use model_cfg.rotary_fraction",
    "query_pre_attn_scalar": "use model_cfg.attention_scalar",
    "qk_rope_head_dim": "use model_cfg.latent_attention.rotary_head_dim",
    "qk_nope_head_dim": "use model_cfg.head_dim, which is this plus model_cfg.latent_attention.rotary_head_dim",
    "v_head_dim": "use model_cfg.latent_attention.value_head_dim",
    "num_nextn_predict_layers": "use model_cfg.mtp.num_layers",
    "num_local_experts": "use model_cfg.moe.num_experts",
    "n_routed_experts": "use model_cfg.moe.num_experts",
    "num_experts_per_tok": "use model_cfg.moe.top_k",
    "moe_intermediate_size": "use model_cfg.moe.ffn_hidden_size",
    "n_shared_experts": "use model_cfg.moe.num_shared_experts",
    "shared_expert_intermediate_size": (
        "use model_cfg.moe.shared_ffn_hidden_size, with model_cfg.moe.num_shared_experts=1"
    ),
    "first_k_dense_replace": "use model_cfg.moe.num_dense_layers",
    "norm_topk_prob": "use model_cfg.moe.normalize_top_k",
    "n_group": "use model_cfg.moe.num_groups",
    "topk_group": "use model_cfg.moe.top_groups",
    "routed_scaling_factor": "use model_cfg.moe.routing_scale",
    "router_aux_loss_coef": "use model_cfg.moe.aux_loss_coeff, which weighs each layer's loss, taken for each sequence",
}

_PEFT = {
    "r": "use model_cfg.lora.rank",
    "lora_r": "use model_cfg.lora.rank",
    "lora_alpha": "use model_cfg.lora.alpha",
    "lora_dropout": "use model_cfg.lora.dropout",
    "lora_target_modules": "use model_cfg.lora.target_modules",
    "target_parameters": "use model_cfg.lora.target_modules=[experts]",
    "use_rslora": "multiply model_cfg.lora.alpha by the square root of model_cfg.lora.rank, for the same scale",
    "use_peft": "use model_cfg.lora=on",
    "peft_config": "use model_cfg.lora",
    "base_model_name_or_path": "use model_cfg.pretrained",
    "task_type": "drop it for a causal language model, or use model_cfg.value_head=true for a reward model",
}

_TRL = {
    "packing": _ALWAYS_ON,
    "assistant_only_loss": _ALWAYS_ON,
    "completion_only_loss": _ALWAYS_ON,
}

_OTHER_FRAMEWORKS = {
    "dp": _DATA_PARALLELISM,
    "dp_size": _DATA_PARALLELISM,
    "tp_size": "use model_cfg.parallel.tp",
    "pp_size": "use model_cfg.parallel.pp",
    "cp_size": "use model_cfg.parallel.cp",
    "ep_size": "use model_cfg.parallel.ep",
    "betas": "use optim_cfg.adam_beta1 and optim_cfg.adam_beta2",
}

_TORCHTITAN = {
    "job.dump_folder": "use trainer_cfg.output_dir",
    "model.name": "use model_cfg.family",
    "model.flavor": "use model_cfg.pretrained, or sizes such as model_cfg.num_layers and model_cfg.hidden_size",
    "model.hf_assets_path": "use data_cfg.tokenizer, or model_cfg.pretrained for the weights too",
    "training.steps": "use trainer_cfg.train_iters",
    "training.local_batch_size": (
        "use trainer_cfg.global_batch_size, which is this times the data-parallel ranks, and "
        "trainer_cfg.micro_batch_size for the sequences of one forward pass"
    ),
    "training.global_batch_size": "use trainer_cfg.global_batch_size",
    "training.seq_len": _SEQ_LEN,
    "training.max_norm": "use optim_cfg.clip_grad",
    "training.dataset": "use data_cfg.paths",
    "training.dataset_path": "use data_cfg.paths",
    "training.mixed_precision_param": _DTYPE,
    "training.enable_cpu_offload": "use model_cfg.offload=[optimizer]",
    "optimizer.name": _OPTIMIZER,
    "optimizer.lr": "use optim_cfg.lr",
    "optimizer.beta1": "use optim_cfg.adam_beta1",
    "optimizer.beta2": "use optim_cfg.adam_beta2",
    "optimizer.eps": "use optim_cfg.adam_eps",
    "optimizer.weight_decay": "use optim_cfg.weight_decay",
    "lr_scheduler.warmup_steps": "use optim_cfg.warmup_iters",
    "lr_scheduler.decay_type": _DECAY_STYLE,
    "lr_scheduler.decay_ratio": (
        "use optim_cfg.decay_style=wsd with optim_cfg.wsd_decay_iters, which is the ratio times trainer_cfg.train_iters"
    ),
    "lr_scheduler.min_lr_factor": "use optim_cfg.min_lr, which is the factor times optim_cfg.lr",
    "parallelism.tensor_parallel_degree": "use model_cfg.parallel.tp",
    "parallelism.pipeline_parallel_degree": "use model_cfg.parallel.pp",
    "parallelism.context_parallel_degree": "use model_cfg.parallel.cp",
    "parallelism.expert_parallel_degree": "use model_cfg.parallel.ep",
    "parallelism.data_parallel_shard_degree": (
        "use model_cfg.parallel.zero=3, with model_cfg.parallel.zero_ranks to shard over fewer than all ranks"
    ),
    "parallelism.data_parallel_replicate_degree": (
        "use model_cfg.parallel.zero=3 with model_cfg.parallel.zero_ranks, which counts the ranks of one replica"
    ),
    "parallelism.fsdp_reshard_after_forward": "use model_cfg.parallel.zero, which is 3 to reshard and 2 not to",
    "parallelism.pipeline_parallel_schedule": "use model_cfg.parallel.schedule",
    "parallelism.pipeline_parallel_microbatch_size": "use trainer_cfg.micro_batch_size",
    "activation_checkpoint.mode": _ACTIVATION_CHECKPOINTING,
    "compile.enable": "use model_cfg.compile, which is on by default and off at None",
    "checkpoint.enable": "drop it, since a run always saves. checkpoint_cfg.interval says how often",
    "checkpoint.folder": "drop it, since checkpoints go to checkpoints/ in trainer_cfg.output_dir",
    "checkpoint.interval": "use checkpoint_cfg.interval",
    "checkpoint.keep_latest_k": "use checkpoint_cfg.keep, which is None to keep all",
    "checkpoint.async_mode": "use checkpoint_cfg.background, which is true by default",
    "checkpoint.initial_load_path": "use checkpoint_cfg.init_from, or model_cfg.pretrained for Hugging Face weights",
    "metrics.log_freq": "use trainer_cfg.log_interval",
    "metrics.enable_tensorboard": "use monitor_cfg.tensorboard",
    "metrics.enable_wandb": "use monitor_cfg.wandb_project, which names the project",
    "profiling.enable_profiling": _PROFILE,
}

_DEEPSPEED = {
    "train_batch_size": "use trainer_cfg.global_batch_size",
    "train_micro_batch_size_per_gpu": "use trainer_cfg.micro_batch_size",
    "gradient_accumulation_steps": _GRADIENT_ACCUMULATION,
    "gradient_clipping": "use optim_cfg.clip_grad",
    "steps_per_print": "use trainer_cfg.log_interval",
    "bf16.enabled": _BF16,
    "fp16.enabled": _FP16,
    "activation_checkpointing": _ACTIVATION_CHECKPOINTING,
    "optimizer.type": _OPTIMIZER,
    "optimizer.params": "use optim_cfg.lr, optim_cfg.weight_decay and the other keys of optim_cfg",
    "optimizer.params.lr": "use optim_cfg.lr",
    "optimizer.params.betas": "use optim_cfg.adam_beta1 and optim_cfg.adam_beta2",
    "optimizer.params.eps": "use optim_cfg.adam_eps",
    "optimizer.params.weight_decay": "use optim_cfg.weight_decay",
    "scheduler.type": _SCHEDULE,
    "scheduler.params": _SCHEDULE,
    "scheduler.params.warmup_num_steps": "use optim_cfg.warmup_iters",
    "scheduler.params.total_num_steps": "use optim_cfg.decay_iters",
    "zero_optimization": "use model_cfg.parallel.zero for the stage, and model_cfg.offload for CPU offloading",
    "zero_optimization.stage": "use model_cfg.parallel.zero, which is 1, 2 or 3",
    "zero_stage": "use model_cfg.parallel.zero, which is 1, 2 or 3",
    "zero_optimization.offload_optimizer": "use model_cfg.offload=[optimizer]",
    "zero_optimization.offload_optimizer.device": "use model_cfg.offload=[optimizer], which offloads to the CPU",
    "zero_optimization.reduce_bucket_size": "use model_cfg.parallel.grad_bucket_size",
    "zero_optimization.mics_shard_size": "use model_cfg.parallel.zero_ranks",
    "zero_optimization.overlap_comm": _ALWAYS_ON,
    "tensor_parallel.autotp_size": "use model_cfg.parallel.tp",
    "sequence_parallel_size": "use model_cfg.parallel.cp",
}

_EARLIER_RELEASES = {
    "norm_backend": "use model_cfg.kernels.norm=apex for Apex's RMSNorm, or else drop it",
    "backend": (
        "use model_cfg.kernels.update=apex for Apex's AdamW, or else drop it. "
        "The backend of torch.compile is model_cfg.compile.backend"
    ),
}

ADVICE_BY_TOOL = {
    "Megatron-LM": _MEGATRON_LM,
    "transformers": _TRANSFORMERS,
    "peft": _PEFT,
    "TRL": _TRL,
    "torchtitan": _TORCHTITAN,
    "DeepSpeed": _DEEPSPEED,
    "other frameworks": _OTHER_FRAMEWORKS,
    "earlier releases of megatron_pp": _EARLIER_RELEASES,
}


class ForeignKey(NamedTuple):
    """A foreign key is one that a user typed, and that belongs to another tool."""

    typed: str
    """The key as it was typed, without its value or any credentials."""
    name: str
    """The ending of the typed key that the tables list."""
    tools: str
    advice: str

    @property
    def has_section(self) -> bool:
        """Whether the other tool's own section was typed too, as in `optimizer.lr`. Then the match is no accident."""
        return "." in self.name

    @property
    def namesake(self) -> str | None:
        """Our key, if it has the same name and takes the same value. The user may then have meant no other tool."""
        key = self.advice.removeprefix("use ")
        return key if " " not in key and key.endswith(f".{self.name}") else None

    def as_unknown_key(self) -> ConfigError:
        if self.namesake:
            return ConfigError(f"unknown key {self.typed}", advice=f"did you mean {self.namesake}?")
        return ConfigError(f"unknown key {self.typed}, which is a setting of {self.tools}", advice=self.advice)

    def as_bare_flag(self) -> ConfigError:
        """Returns the error for an argument that has no `=`, such as the first of `--lr 3e-4`."""
        if self.namesake:
            advice = f"write key=value with no spaces, as in {self.namesake}=VALUE"
            return ConfigError(f"{self.typed!r} is not an override", advice=advice)
        return ConfigError(
            f"{self.typed!r} is not an override, but a setting of {self.tools}",
            advice=f"{self.advice} (an override is written as key=value)",
        )


def find_foreign_key(argument: str) -> ForeignKey | None:
    """Looks up the key of an argument, with dashes or underscores, with or without `--`, a section or a value."""
    typed = re.split(r"[=\s]", argument.strip(), maxsplit=1)[0]
    if "://" in typed or argument_without_credentials(typed) != typed:
        return None
    words = typed.removeprefix("--").lower().replace("-", "_").split(".")
    for start in range(len(words)):
        if found := _tools_and_advice().get(name := ".".join(words[start:])):
            tools, advice = found
            return ForeignKey(typed, name, " and ".join(tools), advice)
    return None


@functools.cache
def _tools_and_advice() -> dict[str, tuple[list[str], str]]:
    """Indexes the tables by name. A name of several words, such as `tensor_parallel_degree`, needs no section."""
    index: dict[str, tuple[list[str], str]] = {}
    for tool, table in ADVICE_BY_TOOL.items():
        for name, advice in table.items():
            index.setdefault(name, ([], advice))[0].append(tool)
    for name, entry in list(index.items()):
        if "_" in (last_part := name.rpartition(".")[2]):
            index.setdefault(last_part, entry)
    return index
