"""The fields of full-size models' config.json files, and the parameter counts that are published for them."""

_YARN = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096, "beta_fast": 32, "beta_slow": 1}
_QWEN_HYBRID = {
    "attention_bias": False,
    "full_attention_interval": 4,
    "head_dim": 256,
    "hidden_act": "silu",
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_value_head_dim": 128,
    "max_position_embeddings": 262144,
    "mlp_only_layers": [],
    "rms_norm_eps": 1e-6,
}
_QWEN3_5 = _QWEN_HYBRID | {
    "attn_output_gate": True,
    "mamba_ssm_dtype": "float32",
    "mtp_num_hidden_layers": 1,
    "mtp_use_dedicated_embeddings": False,
    "rope_parameters": {
        "mrope_interleaved": True,
        "mrope_section": [11, 11, 10],
        "partial_rotary_factor": 0.25,
        "rope_theta": 10000000,
        "rope_type": "default",
    },
    "vocab_size": 248320,
}
_QWEN_EXPERTS = {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}


def _sizes(layers, hidden, heads, groups):
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": groups,
    }


def _model(kind, architecture, **fields):
    return {"model_type": kind, "architectures": [architecture], **fields}


PUBLISHED = {
    "Qwen/Qwen3.5-27B": _model(
        "qwen3_5",
        "Qwen3_5ForConditionalGeneration",
        tie_word_embeddings=False,
        text_config=_QWEN3_5 | _sizes(64, 5120, 24, 4) | {"intermediate_size": 17408, "linear_num_value_heads": 48},
    ),
    "Qwen/Qwen3.5-35B-A3B": _model(
        "qwen3_5_moe",
        "Qwen3_5MoeForConditionalGeneration",
        tie_word_embeddings=False,
        text_config=_QWEN3_5 | _sizes(40, 2048, 16, 2) | _QWEN_EXPERTS | {"num_experts": 256, "num_experts_per_tok": 8},
    ),
    "Qwen/Qwen3-Next-80B-A3B-Instruct": _model(
        "qwen3_next",
        "Qwen3NextForCausalLM",
        **_QWEN_HYBRID | _sizes(48, 2048, 16, 2) | _QWEN_EXPERTS,
        decoder_sparse_step=1,
        intermediate_size=5120,
        norm_topk_prob=True,
        num_experts=512,
        num_experts_per_tok=10,
        partial_rotary_factor=0.25,
        rope_scaling=None,
        rope_theta=10000000,
        use_sliding_window=False,
        vocab_size=151936,
    ),
    "openai/gpt-oss-120b": _model(
        "gpt_oss",
        "GptOssForCausalLM",
        **_sizes(36, 2880, 64, 8),
        attention_bias=True,
        experts_per_token=4,
        head_dim=64,
        initial_context_length=4096,
        intermediate_size=2880,
        layer_types=["sliding_attention", "full_attention"] * 18,
        max_position_embeddings=131072,
        num_experts_per_tok=4,
        num_local_experts=128,
        quantization_config={"modules_to_not_convert": ["model.layers.*.self_attn"], "quant_method": "mxfp4"},
        rope_scaling=_YARN | {"rope_type": "yarn", "factor": 32.0, "truncate": False},
        rope_theta=150000,
        sliding_window=128,
        swiglu_limit=7.0,
        vocab_size=201088,
    ),
    "deepseek-ai/DeepSeek-V3": _model(
        "deepseek_v3",
        "DeepseekV3ForCausalLM",
        **_sizes(61, 7168, 128, 128),
        auto_map={"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"},
        ep_size=1,
        first_k_dense_replace=3,
        intermediate_size=18432,
        kv_lora_rank=512,
        max_position_embeddings=163840,
        moe_intermediate_size=2048,
        moe_layer_freq=1,
        n_group=8,
        n_routed_experts=256,
        n_shared_experts=1,
        norm_topk_prob=True,
        num_experts_per_tok=8,
        num_nextn_predict_layers=1,
        q_lora_rank=1536,
        qk_nope_head_dim=128,
        qk_rope_head_dim=64,
        quantization_config={
            "activation_scheme": "dynamic",
            "fmt": "e4m3",
            "quant_method": "fp8",
            "weight_block_size": [128, 128],
        },
        rope_scaling=_YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
        rope_theta=10000,
        routed_scaling_factor=2.5,
        scoring_func="sigmoid",
        topk_group=4,
        topk_method="noaux_tc",
        v_head_dim=128,
        vocab_size=129280,
    ),
    "zai-org/GLM-4.5-Air": _model(
        "glm4_moe",
        "Glm4MoeForCausalLM",
        **_sizes(46, 4096, 96, 8),
        attention_bias=True,
        first_k_dense_replace=1,
        head_dim=128,
        intermediate_size=10944,
        moe_intermediate_size=1408,
        n_group=1,
        n_routed_experts=128,
        n_shared_experts=1,
        num_experts_per_tok=8,
        num_nextn_predict_layers=1,
        partial_rotary_factor=0.5,
        rope_theta=1000000,
        routed_scaling_factor=1.0,
        topk_group=1,
        use_qk_norm=False,
        vocab_size=151552,
    ),
    "google/gemma-3-27b-it": _model(
        "gemma3",
        "Gemma3ForConditionalGeneration",
        text_config=_sizes(62, 5376, 32, 16)
        | {"head_dim": 128, "intermediate_size": 21504, "query_pre_attn_scalar": 168, "sliding_window": 1024}
        | {"model_type": "gemma3_text", "rope_scaling": {"factor": 8.0, "rope_type": "linear"}},
    ),
    "allenai/OLMo-2-1124-7B": _model(
        "olmo2",
        "Olmo2ForCausalLM",
        **_sizes(32, 4096, 32, 32),
        intermediate_size=11008,
        rms_norm_eps=1e-6,
        rope_theta=500000,
        vocab_size=100352,
    ),
    "allenai/Olmo-3-1025-7B": _model(
        "olmo3",
        "Olmo3ForCausalLM",
        **_sizes(32, 4096, 32, 32),
        intermediate_size=11008,
        layer_types=[*["sliding_attention"] * 3, "full_attention"] * 8,
        max_position_embeddings=65536,
        rms_norm_eps=1e-6,
        rope_scaling=_YARN
        | {"factor": 8.0, "original_max_position_embeddings": 8192, "attention_factor": 1.2079441541679836},
        rope_theta=500000,
        sliding_window=4096,
        vocab_size=100278,
    ),
}
PARAMETERS = {
    "Qwen/Qwen3.5-27B": 26_895_998_464,
    "Qwen/Qwen3.5-35B-A3B": 34_660_610_688,
    "Qwen/Qwen3-Next-80B-A3B-Instruct": 79_674_391_296,
    "openai/gpt-oss-120b": 116_829_156_672,
    "deepseek-ai/DeepSeek-V3": 671_026_404_352,
    "zai-org/GLM-4.5-Air": 106_852_245_504,
    "google/gemma-3-27b-it": 27_009_346_304,
    "allenai/OLMo-2-1124-7B": 7_298_617_344,
    "allenai/Olmo-3-1025-7B": 7_298_011_136,
}
"""Of the text model, without multi-token prediction."""
ELEMENTS_IN_FILES = {"Qwen/Qwen3-Next-80B-A3B-Instruct": 81_324_862_720, "zai-org/GLM-4.5-Air": 110_468_824_832}
"""The hub's count of all tensors in the folder: with the prediction layer, selection biases and copies."""
