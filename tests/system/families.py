"""Small random checkpoints of each family, written by transformers."""

import copy

import torch
import transformers

from reference import tiny

SIZES = {key: value for key, value in tiny.CONFIG.items() if key.endswith(("_size", "_heads", "_dim"))}
LONGROPE = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.5,
    "short_factor": [1 + i / 16 for i in range(24)],
    "long_factor": [2.0 + i for i in range(24)],
}
LINEAR = {"sliding_attention": {"rope_type": "default"}, "full_attention": {"rope_type": "linear", "factor": 8.0}}
# The outside referee has the plain form of each family. These have what it lacks.
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "qwen2": {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
    "qwen3": {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}},
    "gemma2": {"head_dim": 192, "sliding_window": 9, "attn_logit_softcapping": 1.5, "final_logit_softcapping": 4.0},
    "gemma3_text": {"sliding_window": 9, "sliding_window_pattern": 2, "rope_parameters": LINEAR},
    "phi3": {
        "hidden_size": 192,
        "head_dim": 96,
        "sliding_window": 33,
        "original_max_position_embeddings": 30,
        "rope_parameters": LONGROPE,
    },
    "cohere": {"use_qk_norm": True},
    "smollm3": {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 9},
    "granite": {
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.06,
        "residual_multiplier": 0.4,
        "logits_scaling": 2.5,
        "attention_bias": True,
        "mlp_bias": True,
    },
}


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
HYBRID = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": {"rope_type": "default", "mrope_section": [3, 3, 2]},
}
GEMMA4 = {
    "layer_types": ["sliding_attention", "full_attention", "full_attention"],
    "sliding_window": 9,
    "global_head_dim": 128,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 4.0,
}
# Families with blocks or traits that Llama lacks. They get fewer tests each, since they are slower.
RECENT = {
    "mixtral": {"num_local_experts": 3, "intermediate_size": 64, "sliding_window": 9},
    "qwen3_moe": {**EXPERTS, "num_experts": 5, "mlp_only_layers": [1]},
    "glm4_moe": {**EXPERTS, "n_routed_experts": 5, "n_shared_experts": 2, "norm_topk_prob": False},
    "gpt_oss": {"num_local_experts": 5, "num_experts_per_tok": 3, "sliding_window": 9, "swiglu_limit": 2.0},
    "ministral3": {"rope_parameters": {**YARN, "mscale": 2.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.4}},
    "qwen3_5_text": HYBRID,
    "qwen3_5_moe_text": {**HYBRID, **EXPERTS, "num_experts": 5, "shared_expert_intermediate_size": 128},
    "gemma4_text": {**GEMMA4, "enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, **EXPERTS},
}


def save_random(model, folder, **options):
    torch.manual_seed(0)
    trained_buffers = (own for name, own in model.named_buffers() if name.endswith(("layer_scalar", "correction_bias")))
    for weight in [*model.parameters(), *trained_buffers]:
        weight.data = torch.randn_like(weight) * (weight.shape[-1] ** -0.5 if weight.dim() > 1 else 0.2) + weight.data
    for name, weight in model.named_parameters():
        # Gemma 4 does not scale its scores. With this norm near 1, its softmax would magnify every rounding.
        if model.config.model_type.startswith("gemma4") and name.endswith("q_norm.weight"):
            weight.data *= len(weight) ** -0.5
    model.bfloat16().save_pretrained(folder, max_shard_size="300KB", **options)
    return folder


def text_config(family, plain=False, **changes):
    options = {**SIZES, "num_hidden_layers": 3, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    traits = {} if plain else copy.deepcopy({**FAMILIES, **RECENT}[family])
    return transformers.AutoConfig.for_model(family, **{**options, **traits, **changes})


def write_family(folder, family, **options):
    return save_random(transformers.AutoModelForCausalLM.from_config(text_config(family, **options)), folder)


def write_multimodal(folder, **options):
    """Qwen3.5 with experts, beside a vision tower."""
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1, "patch_size": 2}
    config = transformers.Qwen3_5MoeConfig(
        text_config=text_config("qwen3_5_moe_text", **options).to_dict(),
        vision_config={**vision, "out_hidden_size": SIZES["hidden_size"], "num_position_embeddings": 4},
    )
    return save_random(transformers.Qwen3_5MoeForConditionalGeneration(config), folder)


def write_prequantized(folder, model, **options):
    nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, **{"bnb_4bit_quant_type": "nf4", **options})
    loaded = transformers.AutoModelForCausalLM.from_pretrained(model, quantization_config=nf4, device_map="cpu")
    loaded.save_pretrained(folder, max_shard_size="20KB")
    return loaded
