"""The sizes of published models, each as a Llama without weights."""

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
