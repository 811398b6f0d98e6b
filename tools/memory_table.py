"""Prints the tables of docs/memory.md, from `pptrain plan`."""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from reference.files import write_config
from reference.shapes import write_shape


class Case(NamedTuple):
    model: str
    quantization: str
    rank: int
    length: int
    gpus: str
    stages: int | str = "auto"
    offload_weights: bool | str = False


FITTING = [
    Case("Llama-2-7B", "nf4", 16, 2048, "1x6GiB"),
    Case("Llama-2-7B", "int8", 8, 512, "1x12GiB"),
    Case("Llama-3.1-8B", "none", 64, 32768, "4x22GiB"),
    Case("LLaMA-30B", "int8", 4, 2048, "2x40GiB", stages=1),
    Case("LLaMA-30B", "int8", 4, 2048, "2x40GiB", stages=2),
    Case("Llama-2-70B", "nf4", 64, 2048, "2x24GiB"),
    Case("Llama-3.1-70B", "nf4", 16, 4096, "2x24GiB"),
    Case("Llama-3.1-70B", "nf4", 16, 2048, "4x12GiB"),
    Case("Llama-3.1-70B", "nf4", 16, 2048, "1x24GiB,2x16GiB"),
    Case("Llama-3.1-70B", "nf4", 16, 2048, "8x24GiB"),
    Case("Llama-3.1-70B", "nf4", 16, 32768, "8x24GiB"),
    Case("Llama-3.1-405B", "nf4", 16, 2048, "16x24GiB"),
]
RECENT_FITTING = [
    Case("Qwen3-30B-A3B", "nf4", 16, 4096, "1x24GiB"),
    Case("Qwen3.5-27B", "nf4", 16, 4096, "1x24GiB"),
    Case("gemma-4-31B-it", "nf4", 16, 4096, "1x24GiB"),
    Case("Qwen3.5-35B-A3B", "nf4", 16, 4096, "2x16GiB"),
    Case("gpt-oss-120b", "nf4", 16, 4096, "4x24GiB"),
    Case("Qwen3.5-122B-A10B", "nf4", 16, 4096, "4x24GiB"),
    Case("Qwen3-235B-A22B", "nf4", 16, 4096, "8x24GiB"),
]
STREAMED = [
    Case(model, "nf4", 16, 2048, gpus, offload_weights="auto")
    for model, gpus in [
        ("Llama-3.1-70B", "1xrtx4090"),
        ("Llama-3.1-70B", "2xrtx3060"),
        ("gpt-oss-120b", "1xrtx4090"),
        ("Qwen3-235B-A22B", "2xrtx4090"),
    ]
]
# With the lengths that Unsloth publishes.
LONGEST = [
    Case("Llama-3.1-8B", "nf4", 32, 21848, "1x12GiB"),
    Case("Llama-3.1-8B", "nf4", 32, 78475, "1x24GiB"),
    Case("Llama-3.1-70B", "nf4", 32, 12106, "1x48GiB"),
]


def plan(pptrain: str | Path, case: Case, *options: str, model: Path | None = None) -> Any:
    with tempfile.TemporaryDirectory() as scratch:
        settings = {
            "output_dir": "unused",
            "data.path": "unused",
            "model.path": model or write_shape(Path(scratch), case.model),
            "model.quantization": case.quantization,
            "lora.rank": case.rank,
            "train.max_length": case.length,
            "train.tokens_per_step": 131072,
            "hardware.stages": case.stages,
            "hardware.offload_weights": case.offload_weights,
        }
        config = write_config(Path(scratch) / "job.toml", settings)
        command = [str(pptrain), "plan", str(config), "--json", "--gpus", case.gpus, *options]
        return json.loads(subprocess.run(command, capture_output=True).stdout)


def gibibytes(planned: Any, key: str) -> str:
    return f"{max(stage[key] for stage in planned['stages']) / 2**30:.1f}"


def fitting_row(pptrain: str | Path, case: Case) -> str:
    planned = plan(pptrain, case)
    stages = planned["stages"]
    kinds = [sum(stage["layers"][kind] for stage in stages) for kind in ("kept", "recomputed", "offloaded")]
    split = [len(stages), planned["replicas"]] if planned["fits"] else ["does not fit", ""]
    optimizer = "host" if any(stage["optimizer_on_host"] for stage in stages) else "GPU"
    job = [case.model, case.quantization, case.rank, f"{case.length:,}", case.gpus]
    memory = [gibibytes(planned, "peak_bytes"), gibibytes(planned, "host_bytes")]
    return " | ".join(map(str, [*job, *split, *kinds, optimizer, *memory]))


def streamed_row(pptrain: str | Path, case: Case) -> str:
    planned = plan(pptrain, case)
    streamed, layers, host = (
        sum(stage[key] for stage in planned["stages"]) for key in ("streamed_layers", "layer_count", "host_bytes")
    )
    return (
        f"{case.model} | `{case.gpus}` | {streamed} of {layers} | {planned['micro_batch_tokens']:,} "
        f"| {host / 2**30:.0f} | {planned['estimate']['tokens_per_second']:,.0f} "
        f"| {planned['streaming']['speed_share']:.0%}"
    )


def longest_length(pptrain: str | Path, case: Case) -> int:
    """A job that is far too long is told the length that fits."""
    remedies = plan(pptrain, case._replace(length=1 << 20))["remedies"]
    return next(int(remedy.split()[-1]) for remedy in remedies if "max_length" in remedy)


def longest_row(pptrain: str | Path, case: Case) -> str:
    length = longest_length(pptrain, case)
    host = gibibytes(plan(pptrain, case._replace(length=length)), "host_bytes")
    return " | ".join([case.model, case.gpus, f"{length:,}", host, f"{case.length:,}"])


def table(heading: str, rows: list[str]) -> str:
    rule = "|".join("---" for _ in heading.split("|"))
    return "\n".join([f"| {heading} |", f"|{rule}|", *(f"| {row} |" for row in rows)]) + "\n"


def tables(pptrain: str | Path) -> list[str]:
    fitting = (
        "Model | Weights | Rank | Length | Cards | Stages | Replicas | Kept | Recomputed "
        "| Recomputed from the host | Optimizer | Peak GiB | Host GiB"
    )
    streamed = "Model | Cards | Streamed layers | Micro-batch | Host GiB | Estimated tokens/s | Of the resident rate"
    return [
        table(fitting, [fitting_row(pptrain, case) for case in FITTING + RECENT_FITTING]),
        table("Model | Card | Longest | Host GiB | Unsloth", [longest_row(pptrain, case) for case in LONGEST]),
        table(streamed, [streamed_row(pptrain, case) for case in STREAMED]),
    ]


if __name__ == "__main__":
    print(*tables(sys.argv[1] if len(sys.argv) > 1 else "build/pptrain"), sep="\n", end="")
