"""The sizes of published models, without weights."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, NamedTuple


class Shape(NamedTuple):
    num_hidden_layers: int
    hidden_size: int
    intermediate_size: int
    num_attention_heads: int
    num_key_value_heads: int
    vocab_size: int

    def config(self) -> dict[str, Any]:
        return {"model_type": "llama", "head_dim": self.hidden_size // self.num_attention_heads, **self._asdict()}

    def write(self, folder: Path, **more: Any) -> Path:
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps({**self.config(), **more}))
        return folder


SHAPES = {
    "SmolLM2-360M": Shape(32, 960, 2560, 15, 5, 49152),
    "Qwen2.5-0.5B": Shape(24, 896, 4864, 14, 2, 151936),
    "TinyLlama-1.1B": Shape(22, 2048, 5632, 32, 4, 32000),
    "Llama-2-7B": Shape(32, 4096, 11008, 32, 32, 32000),
    "Llama-3.1-8B": Shape(32, 4096, 14336, 32, 8, 128256),
    "LLaMA-30B": Shape(60, 6656, 17920, 52, 52, 32000),
    "Llama-2-70B": Shape(80, 8192, 28672, 64, 8, 32000),
    "Llama-3.1-70B": Shape(80, 8192, 28672, 64, 8, 128256),
    "Llama-3.1-405B": Shape(126, 16384, 53248, 128, 8, 128256),
}


def sizes(layers: int, hidden: int, heads: int, key_heads: int, head_size: int, vocabulary: int) -> dict[str, int]:
    return {**Shape(layers, hidden, 1, heads, key_heads, vocabulary)._asdict(), "head_dim": head_size}


QWEN3_MOE = {"model_type": "qwen3_moe", "num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True}
QWEN3_5 = {"model_type": "qwen3_5_text", "linear_num_value_heads": 48, "intermediate_size": 17408}
QWEN3_5_MOE = {"model_type": "qwen3_5_moe_text", "num_experts": 256, "num_experts_per_tok": 8}
WIDER_QWEN3_5_MOE = {
    "moe_intermediate_size": 1024,
    "shared_expert_intermediate_size": 1024,
    "linear_num_value_heads": 64,
}
GEMMA4 = {
    "model_type": "gemma4_text",
    "intermediate_size": 21504,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 4,
    "sliding_window": 1024,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 30.0,
}
GPT_OSS = {"model_type": "gpt_oss", "intermediate_size": 2880, "quantization_config": {"quant_method": "mxfp4"}}
# Models that are no Llama. What a config leaves out is transformers' default.
RECENT_CONFIGS: dict[str, dict[str, Any]] = {
    "Qwen3-30B-A3B": {**sizes(48, 2048, 32, 4, 128, 151936), **QWEN3_MOE, "moe_intermediate_size": 768},
    "Qwen3-235B-A22B": {**sizes(94, 4096, 64, 4, 128, 151936), **QWEN3_MOE, "moe_intermediate_size": 1536},
    "Qwen3.5-27B": {**sizes(64, 5120, 24, 4, 256, 248320), **QWEN3_5},
    "Qwen3.5-35B-A3B": {**sizes(40, 2048, 16, 2, 256, 248320), **QWEN3_5_MOE},
    "Qwen3.5-122B-A10B": {**sizes(48, 3072, 32, 2, 256, 248320), **QWEN3_5_MOE, **WIDER_QWEN3_5_MOE},
    "gemma-4-31B-it": {**sizes(60, 5376, 32, 16, 256, 262144), **GEMMA4},
    "gpt-oss-120b": {**sizes(36, 2880, 64, 8, 64, 201088), **GPT_OSS},
}


def write_shape(folder: Path, name: str) -> Path:
    """Of either kind of model."""
    if name in SHAPES:
        return SHAPES[name].write(folder)
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(RECENT_CONFIGS[name]))
    return folder
