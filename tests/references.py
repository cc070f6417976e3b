"""Tiny models written by transformers, to compare against."""

import copy
from pathlib import Path

import torch
import transformers

from tests.helpers import VOCAB

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
QWEN3_MOE = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 24}
YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 300.0, "original_max_position_embeddings": 32}
DELTA = {
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 6,
    "linear_value_head_dim": 10,
    "linear_conv_kernel_dim": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention", "linear_attention"],
}
QWEN3_5_MOE = DELTA | QWEN3_MOE | {"shared_expert_intermediate_size": 20}
GROUPED_EXPERTS = {
    "n_routed_experts": 12,
    "n_group": 4,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 12,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 1.7,
}
DEEPSEEK = GROUPED_EXPERTS | {
    "num_key_value_heads": 4,
    "q_lora_rank": 14,
    "kv_lora_rank": 11,
    "qk_nope_head_dim": 5,
    "qk_rope_head_dim": 8,
    "v_head_dim": 7,
    "rms_norm_eps": 1e-2,
}
LOCAL_AND_GLOBAL = {
    "sliding_window": 5,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention", "sliding_attention"],
    "rope_parameters": {"full_attention": YARN, "sliding_attention": {"rope_type": "default", "rope_theta": 50.0}},
}
BEYOND_LLAMA = {
    "qwen3.5": ("qwen3_5_text", DELTA | {"tie_word_embeddings": True}),
    "qwen3.5-moe": ("qwen3_5_moe_text", QWEN3_5_MOE | {"rope_parameters": YARN | {"partial_rotary_factor": 0.5}}),
    "qwen3-next": ("qwen3_next", QWEN3_5_MOE | {"mlp_only_layers": [0], "norm_topk_prob": False}),
    "gpt-oss": (
        "gpt_oss",
        {"num_local_experts": 6, "num_experts_per_tok": 3, "head_dim": 12, "sliding_window": 5, "swiglu_limit": 1.5},
    ),
    "deepseek-v3": (
        "deepseek_v3",
        DEEPSEEK | {"n_shared_experts": 2, "rope_parameters": YARN | {"mscale": 0.8, "mscale_all_dim": 1.3}},
    ),
    "deepseek-v3-direct-queries": (
        "deepseek_v3",
        DEEPSEEK | {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False, "v_head_dim": 18},
    ),
    "glm4-moe": ("glm4_moe", GROUPED_EXPERTS | {"head_dim": 12, "use_qk_norm": True, "attention_bias": True}),
    "gemma3": ("gemma3_text", LOCAL_AND_GLOBAL | {"head_dim": 12, "query_pre_attn_scalar": 7}),
    "olmo2": ("olmo2", {}),
    "olmo3": ("olmo3", LOCAL_AND_GLOBAL | {"head_dim": 12}),
}
FAMILIES = {
    "llama": ("llama", {}),
    "llama-tied-llama3-rope": ("llama", {"tie_word_embeddings": True, "rope_parameters": LLAMA3_ROPE}),
    "llama-linear-rope": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 100.0}}),
    "mistral-window": ("mistral", {"sliding_window": 5, "rms_norm_eps": 1e-2}),
    "qwen2": ("qwen2", {}),
    "qwen2-window": ("qwen2", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 0}),
    "qwen3": ("qwen3", {"head_dim": 16}),
    "qwen3-moe": ("qwen3_moe", QWEN3_MOE | {"norm_topk_prob": True}),
    "qwen3-moe-dense-first": ("qwen3_moe", QWEN3_MOE | {"mlp_only_layers": [0]}),
    "mixtral": ("mixtral", {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "qwen2-late-windows": ("qwen2", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 2}),
    "qwen3-yarn": ("qwen3", {"head_dim": 16, "rope_parameters": YARN}),
    **BEYOND_LLAMA,
}


def reference_fields(name, **changes):
    sizes = {"num_hidden_layers": 4, "hidden_size": 32, "intermediate_size": 48, "vocab_size": VOCAB}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    # transformers gives the row of a padding token no gradient.
    tokens = {"pad_token_id": None, "eos_token_id": 2} if name in BEYOND_LLAMA else {}
    return copy.deepcopy(sizes | heads | tokens | FAMILIES[name][1] | changes)


@torch.no_grad()
def moved_off_its_start(model):
    """Randomises every parameter, norms, biases and sinks included, so that a swap of two shows."""
    torch.manual_seed(0)
    for key, parameter in model.named_parameters():
        parameter.normal_(1.0 if "norm" in key and parameter.any() else 0.0, 0.2)
    for key, buffer in model.named_buffers():
        if key.endswith("e_score_correction_bias"):
            buffer.normal_(0, 0.2)
    return model


_SAVED = {}


def save_reference(folder, name="llama", dtype=torch.float32, changes=None, **save_options):
    """Saves a tiny model with transformers, and returns it. A model that this process has saved before is copied."""
    folder = Path(folder)
    if folder.exists() and any(folder.iterdir()):  # transformers decides which of those files stay
        return _build_and_save(folder, name, dtype, changes, save_options)
    key = repr((name, dtype, changes, save_options))
    if key not in _SAVED:
        model = _build_and_save(folder, name, dtype, changes, save_options)
        _SAVED[key] = model, {path.name: path.read_bytes() for path in folder.iterdir()}, torch.get_rng_state()
    model, files, random_state = _SAVED[key]
    folder.mkdir(parents=True, exist_ok=True)
    for filename, content in files.items():
        (folder / filename).write_bytes(content)
    torch.set_rng_state(random_state)  # so that a test draws the same numbers whichever tests ran before it
    return copy.deepcopy(model)


def _build_and_save(folder, name, dtype, changes, save_options):
    config = transformers.AutoConfig.for_model(FAMILIES[name][0], **reference_fields(name, **changes or {}))
    model = moved_off_its_start(transformers.AutoModelForCausalLM.from_config(config))
    for parameter in model.parameters():  # selection biases stay fp32, as in published folders
        parameter.data = parameter.data.to(dtype)
    model.save_pretrained(folder, **save_options)
    return model


def load_reference(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    return model


def one_tensor_an_expert(tensors):
    """Unstacks the experts of a loaded model. gpt-oss's stacks are [experts, in, out], with gate and up as one."""
    apart = {name: tensor for name, tensor in tensors.items() if ".experts." not in name}
    is_gpt_oss = any(name.endswith("proj_bias") for name in tensors)
    for name in tensors.keys() - apart.keys():
        experts, _, stacked = name.removesuffix("_bias").rpartition(".")
        parts = ["gate_proj", "up_proj"] if stacked == "gate_up_proj" and not is_gpt_oss else [stacked]
        kind = "bias" if name.endswith("_bias") else "weight"
        for expert, matrix in enumerate(tensors[name]):
            apart |= {
                f"{experts}.{expert}.{part}.{kind}": rows
                for part, rows in zip(parts, (matrix.t() if is_gpt_oss else matrix).chunk(len(parts)), strict=True)
            }
    return apart
