format_version: 1
model_cfg:
  pretrained: null
  num_layers: 4
  hidden_size: 128
  ffn_hidden_size: 384
  num_attention_heads: 4
  num_query_groups: 4
  head_dim: 32
  vocab_size: null
  tie_embeddings: false
  qk_norm: false
  qkv_bias: false
  norm_eps: 1.0e-05
  rope_theta: 10000.0
  rope_scaling:
    kind: llama3
    factor: 4.0
    low_freq_factor: 1.0
    high_freq_factor: 4.0
    original_length: 8192
  sliding_window: null
  hidden_dropout: 0.0
  init_std: 0.02
  params_dtype: bfloat16
  fp32_output: true
  fp32_residual_connection: false
  fused_loss: true
  check_nan: false
  compile:
    fullgraph: false
    mode: null
    dynamic: null
    backend: inductor
  default_compile_level: 1
  use_default_compile_configs: null
  parallel:
    pp: 2
    ep: 1
    schedule: auto
    virtual_stages: null
    layer_split:
    - 3
    - 1
    grad_bucket_size: 16000000
    tp: 1
    cp: 1
  moe:
    num_experts: 4
    top_k: 2
    ffn_hidden_size: 384
    num_shared_experts: 0
    num_dense_layers: 0
    score_function: softmax
    normalize_top_k: true
    aux_loss_coeff: 0.01
    z_loss_coeff: 0.0
    bias_update_rate: 0.0
  lora:
    rank: 8
    alpha: 32.0
    dropout: 0.0
    target_modules: null
    modules_to_save: null
    moe_lora_mode: per_projection
    adapter: null
    save_dtype: bfloat16
    broadcast_interval: null
    keep_broadcasts: 2
  recompute: none
  fp8: false
  norm_backend: torch
data_cfg:
  paths:
  - a b
  - \${c}/007
  weights:
  - 3.0
  - 1.0
  tokenizer: null
  seq_len: 512
  val_fraction: 0.01
  text_key: text
  cache_dir: null
  prompt_key: null
  response_key: null
optim_cfg:
  name: adamw
  lr: 1.0e-05
  min_lr: null
  warmup_iters: 0
  decay_style: cosine
  decay_iters: null
  wsd_decay_iters: null
  weight_decay: 0.1
  adam_beta1: 0.9
  adam_beta2: 0.95
  adam_eps: 1.0e-08
  clip_grad: 1.0
  backend: torch
  muon_momentum: 0.95
  muon_steps: 5
  muon_scale: match_rms_adamw
  muon_dtype: null
trainer_cfg:
  train_iters: 1000
  exit_at_iter: null
  exit_after_minutes: null
  global_batch_size: 8
  micro_batch_size: 1
  seed: 1234
  output_dir: '007'
  log_interval: 1
  eval_interval: 100
  eval_iters: 4
  max_skipped_steps: 5
  heartbeat_timeout: 60.0
  step_timeout: 540.0
  cpu_threads: null
  profile_steps:
  - 2
checkpoint_cfg:
  interval: 500
  keep: null
  background: true
  init_from: null
monitor_cfg:
  tensorboard: true
  wandb_project: null
  loss_spike_sigmas: 6.0
  straggler_factor: 1.5
