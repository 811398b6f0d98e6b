"""Small random Llama checkpoints and examples for them."""

from __future__ import annotations

import json
import random
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from reference.files import IGNORED, Example

CONFIG: dict[str, Any] = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "num_hidden_layers": 5,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "vocab_size": 331,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
}


def tensor_shapes(config: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    hidden, inner, vocabulary = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    queries, keys = (config[heads] * config["head_dim"] for heads in ("num_attention_heads", "num_key_value_heads"))
    layer: dict[str, tuple[int, ...]] = {
        "input_layernorm": (hidden,),
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "post_attention_layernorm": (hidden,),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    shapes: dict[str, tuple[int, ...]] = {"model.embed_tokens.weight": (vocabulary, hidden)}
    for index in range(config["num_hidden_layers"]):
        shapes.update({f"model.layers.{index}.{name}.weight": shape for name, shape in layer.items()})
    shapes["model.norm.weight"] = (hidden,)
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (vocabulary, hidden)
    return shapes


def write_model(folder: Path, dtype: str = "bfloat16", shards: int = 1, **changes: Any) -> Path:
    config = {**CONFIG, "torch_dtype": dtype, **changes}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    generator = torch.Generator().manual_seed(0)
    shapes = tensor_shapes(config)
    files: dict[str, dict[str, torch.Tensor]] = {}
    for index, (name, shape) in enumerate(shapes.items()):
        noise = torch.randn(shape, generator=generator)
        weight = 1 + noise / 4 if len(shape) == 1 else noise / shape[1] ** 0.5
        shard = f"model-{index * shards // len(shapes) + 1}-of-{shards}" if shards > 1 else "model"
        files.setdefault(f"{shard}.safetensors", {})[name] = weight.to(getattr(torch, dtype))
    for file, tensors in files.items():
        save_file(tensors, folder / file, {"format": "pt"})
    if shards > 1:
        places = {name: file for file, tensors in files.items() for name in tensors}
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    return folder


def random_examples(count: int, longest: int, seed: int = 0) -> list[Example]:
    """Each starts with a prompt that is not trained."""
    chance = random.Random(seed)
    examples = []
    for _ in range(count):
        ids = [chance.randrange(CONFIG["vocab_size"]) for _ in range(chance.randint(2, longest))]
        prompt = chance.randrange(len(ids))
        examples.append({"input_ids": ids, "labels": [IGNORED] * prompt + ids[prompt:]})
    return examples
