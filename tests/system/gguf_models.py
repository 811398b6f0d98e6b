"""A tiny model as a GGUF file, with the names and row orders that llama.cpp's converter gives."""

import re

import gguf
import torch
from tokenizers.pre_tokenizers import ByteLevel

from reference import peer

ARCHITECTURES = {
    "llama": "llama",
    "qwen2": "qwen2",
    "mixtral": "llama",
    "qwen3_moe": "qwen3moe",
    "gpt_oss": "gpt-oss",
    "qwen3_5_moe_text": "qwen35moe",
    "gemma4_text": "gemma4",
}
# Each replaces the first match in a name, in this order.
NAMES = {
    r"^model.embed_tokens": "token_embd",
    r"^model.norm": "output_norm",
    r"^lm_head": "output",
    r"^model.layers": "blk",
    r"_proj_bias$": "_proj.bias",
    r"(_proj|sinks|layer_scalar)$": r"\1.weight",
    r"input_layernorm": "attn_norm",
    r"post_attention_layernorm": "post_attention_norm",
    r"pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    r"pre_feedforward_layernorm": "ffn_norm",
    r"post_feedforward_layernorm": "post_ffw_norm",
    r"layer_scalar": "layer_output_scale",
    r"self_attn.o_proj": "attn_output",
    r"self_attn.(\w+?)(_proj)?\b": r"attn_\1",
    r"router.per_expert_scale": "ffn_down_exps.scale",
    r"router.scale": "ffn_gate_inp.scale",
    r"(mlp.gate|mlp.router|router.proj)\b": "ffn_gate_inp",
    r"mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    r"mlp.shared_expert.(\w+)_proj": r"ffn_\1_shexp",
    r"(mlp.)?experts.(\w+)_proj": r"ffn_\2_exps",
    r"mlp.(\w+)_proj": r"ffn_\1",
    r"linear_attn.in_proj_qkv": "attn_qkv",
    r"linear_attn.in_proj_z": "attn_gate",
    r"linear_attn.in_proj_a": "ssm_alpha",
    r"linear_attn.in_proj_b": "ssm_beta",
    r"linear_attn.A_log": "ssm_a",
    r"linear_attn.dt_bias": "ssm_dt.bias",
    r"linear_attn.(conv1d|norm|out)(_proj)?": r"ssm_\1",
}


def as_qwen3_5(name, weight, config):
    if "norm" in name and "ssm" not in name:
        return weight + 1
    if not re.search("ssm_(?!norm)|attn_qkv|attn_gate", name):
        return weight.squeeze()
    weight = -weight.exp() if name.endswith("ssm_a") else weight.squeeze()
    rows = weight.T if "ssm_out" in name else weight
    count = min(len(rows), config.linear_num_value_heads * config.linear_value_head_dim)
    values = rows[-count:].unflatten(0, (config.linear_num_key_heads, -1, count // config.linear_num_value_heads))
    rows = torch.cat([rows[:-count], values.transpose(0, 1).flatten(0, 2)])
    return rows.T if "ssm_out" in name else rows


def converted(name, weight, config):
    architecture = ARCHITECTURES[config.model_type]
    for pattern, replacement in NAMES.items():
        name = re.sub(pattern, replacement, name, count=1)
    if architecture in ("llama", "qwen2", "qwen3moe"):
        name = name.replace("post_attention_norm", "ffn_norm")
    if architecture == "llama" and re.search("attn_[qk]", name):
        weight = weight.unflatten(0, (-1, 2, 32)).transpose(1, 2).flatten(0, 2)
    if architecture == "qwen35moe":
        weight = as_qwen3_5(name, weight, config)
    if architecture == "gpt-oss" and "exps.weight" in name:
        weight = weight.mT
    if "gate_up" not in name or architecture == "gemma4":
        return {name: weight}
    halves = (weight[:, ::2], weight[:, 1::2]) if architecture == "gpt-oss" else weight.chunk(2, 1)
    return {name.replace("gate_up", part): half for part, half in zip(("gate", "up"), halves)}


def settings_of(config):
    values = config.to_dict()
    own = {
        "block_count": "num_hidden_layers",
        "embedding_length": "hidden_size",
        "feed_forward_length": "intermediate_size",
        "expert_feed_forward_length": "moe_intermediate_size"
        if "moe_intermediate_size" in values
        else "intermediate_size",
        "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
        "expert_count": "num_local_experts" if "num_local_experts" in values else "num_experts",
        "expert_used_count": "num_experts_per_tok",
        "attention.head_count": "num_attention_heads",
        "attention.head_count_kv": "num_key_value_heads",
        "attention.layer_norm_rms_epsilon": "rms_norm_eps",
        "attention.sliding_window": "sliding_window",
        "final_logit_softcapping": "final_logit_softcapping",
    }
    settings = {key: values[name] for key, name in own.items() if values.get(name)}
    settings.update({"context_length": 256, "rope.freq_base": float(config.rope_parameters.get("rope_theta", 1e6))})
    if config.model_type == "qwen3_5_moe_text":
        sizes = {"conv_kernel": 4, "state_size": 128, "group_count": 2, "time_step_rank": 4, "inner_size": 512}
        settings.update({f"ssm.{name}": size for name, size in sizes.items()})
        settings.update(
            {"full_attention_interval": 2, "rope.dimension_count": 16, "rope.dimension_sections": [3, 3, 2, 0]}
        )
    if config.model_type == "gemma4_text":
        for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
            settings.update({key: 128, f"{key}_swa": 64})
        settings["attention.sliding_window_pattern"] = [kind == "sliding_attention" for kind in config.layer_types]
        settings.update({"rope.freq_base_swa": 1e4, "embedding_length_per_layer_input": 0})
    return settings


def write_base_gguf(path, model):
    loaded = peer.load_exact(model, "none")
    config, architecture = loaded.config, ARCHITECTURES[loaded.config.model_type]
    writer = gguf.GGUFWriter(path, architecture)
    adders = {int: writer.add_uint32, float: writer.add_float32, list: writer.add_array}
    for key, value in settings_of(config).items():
        adders[type(value)](f"{architecture}.{key}", value)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([*sorted(ByteLevel.alphabet()), "qq", *(f"<{i}>" for i in range(config.vocab_size - 257))])
    writer.add_token_merges(["q q"])
    tensors = {"rope_freqs.weight": torch.tensor([1.0] * 16 + [1e30] * 48)} if architecture == "gemma4" else {}
    for name, weight in loaded.state_dict().items():
        tensors.update(converted(name, weight, config))
    for name, weight in tensors.items():
        writer.add_tensor(name, weight.contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
