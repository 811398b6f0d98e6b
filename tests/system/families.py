"""Small random checkpoints of each family, written by transformers."""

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


def save_random(model, folder):
    torch.manual_seed(0)
    for weight in model.parameters():
        weight.data = torch.randn_like(weight) * (weight.shape[-1] ** -0.5 if weight.dim() > 1 else 0.2) + weight.data
    model.bfloat16().save_pretrained(folder, max_shard_size="300KB")
    return folder


def text_config(family, plain=False, **changes):
    options = {**SIZES, "num_hidden_layers": 3, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return transformers.AutoConfig.for_model(family, **{**options, **({} if plain else FAMILIES[family]), **changes})


def write_family(folder, family, **options):
    return save_random(transformers.AutoModelForCausalLM.from_config(text_config(family, **options)), folder)


def write_prequantized(folder, model, **options):
    nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, **{"bnb_4bit_quant_type": "nf4", **options})
    loaded = transformers.AutoModelForCausalLM.from_pretrained(model, quantization_config=nf4, device_map="cpu")
    loaded.save_pretrained(folder, max_shard_size="20KB")
    return loaded
