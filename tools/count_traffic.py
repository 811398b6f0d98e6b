"""Prints the bytes that a decoder layer moves and the kernels that it launches, as the simulator counts them.

    python3 tools/count_traffic.py [build/pptrain-sim]

A job runs dry with two numbers of layers and two numbers of micro-batches, so that all else cancels out. That includes
the loops with which `bench` times the card, since the simulator's clock is the same in every run.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import memory_table
from reference.files import write_config, write_jsonl
from reference.shapes import SHAPES

TOKENS = 4096
LENGTH = 2048
ADAPTERS: dict[str, dict[str, float]] = {
    "rank 16": {},
    "rank 64": {"lora.rank": 64},
    "dropout": {"lora.dropout": 0.05},
}


class Case(NamedTuple):
    model: str
    matmul: str
    recompute: str = "none"
    adapter: str = "rank 16"


CASES = [
    Case("Llama-3.1-8B", "exact"),
    *(Case("Llama-3.1-8B", "int8", adapter=adapter) for adapter in ADAPTERS),
    *(Case("Llama-3.1-70B", matmul, recompute) for recompute in ("none", "all") for matmul in ("exact", "int8")),
]


def count(simulator: Path, case: Case, layers: int, batches: int) -> Counter[str]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        SHAPES[case.model].write(folder, num_hidden_layers=layers, vocab_size=64)
        settings = {
            "output_dir": folder,
            "model.path": folder,
            "model.matmul": case.matmul,
            "data.path": write_jsonl(folder / "unused.jsonl", []),
            "train.max_length": LENGTH,
            "train.tokens_per_step": batches * TOKENS,
            "hardware.micro_batch_tokens": TOKENS,
            "hardware.recompute": case.recompute,
            **ADAPTERS[case.adapter],
        }
        dry = {"GPUSIM_DRY": "1", "GPUSIM_CARDS": "89:24576", "GPUSIM_REPORT": str(folder / "report")}
        command: list[str | Path] = [simulator, "bench", write_config(folder / "job.toml", settings), "--batch", "0"]
        subprocess.run(command, env={**os.environ, **dry}, check=True, capture_output=True)
        kernels = json.loads((folder / "report.0").read_text())["kernels"]
    totals: Counter[str] = Counter()
    for traffic in kernels.values():
        totals.update(traffic)
    return totals


def floor_bytes(model: str, matmul: str) -> int:
    """Forward and backward, each matmul's weights are read, written dequantized and read again. Its input and its
    result are each written and read."""
    _, hidden, intermediate, heads, key_heads, _ = SHAPES[model]
    qkv = hidden + 2 * key_heads * hidden // heads
    shapes = [(hidden, qkv), (hidden, hidden), (hidden, 2 * intermediate), (intermediate, hidden)]
    input_bytes, result_bytes = (1, 4) if matmul == "int8" else (2, 2)
    weights = sum(inputs * outputs for inputs, outputs in shapes)
    activations = TOKENS * sum(map(sum, shapes))
    return int(2 * weights * (4.25 / 8 + 2 * input_bytes) + 2 * activations * (input_bytes + result_bytes))


def row(simulator: Path, case: Case) -> str:
    runs = {(layers, batches): count(simulator, case, layers, batches) for layers in (1, 2) for batches in (1, 2)}
    steps = 5  # that `bench` runs
    counted = {key: runs[2, 2][key] - runs[2, 1][key] - runs[1, 2][key] + runs[1, 1][key] for key in runs[2, 2]}
    if any(total % steps for total in counted.values()):
        raise ValueError(f"more than the layer's own work was counted: {counted}")
    layer = {key: total // steps for key, total in counted.items()}
    floor = floor_bytes(case.model, case.matmul)
    return " | ".join([*case, str(layer["launches"]), f"{layer['bytes'] / 1e9:.2f}", f"{floor / 1e9:.2f}"])


def table(simulator: Path) -> str:
    heading = "Model | `matmul` | `recompute` | Adapter | Launches | GB moved | Floor, GB"
    return memory_table.table(heading, [row(simulator, case) for case in CASES])


if __name__ == "__main__":
    print(table(Path(sys.argv[1] if len(sys.argv) > 1 else "build/pptrain-sim")), end="")
