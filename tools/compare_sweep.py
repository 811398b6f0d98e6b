"""Times a sweep against the same runs one after another, on two stages with one CPU thread each.

    tools/python tools/compare_sweep.py

It counts the steps alone, without loading and saving. Run it on a machine with two idle cores.
"""

from __future__ import annotations

import argparse
import os
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from reference.files import write_config

ROOT = Path(__file__).parent.parent
RATES = [1e-4, 2e-4, 4e-4, 8e-4]


def tokens_per_second(arguments: argparse.Namespace, changes: dict[str, Any]) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        settings = {
            "output_dir": scratch,
            "model.path": arguments.model,
            "data.path": ROOT / "configs/quickstart/train.jsonl",
            "train.steps": arguments.steps,
            "train.examples_per_step": 2 * arguments.micro_batches,
            "hardware.device": "cpu",
            "hardware.stages": 2,
            "hardware.chunks": 1,
            "hardware.micro_batch_tokens": 150,  # two of these examples
            **changes,
        }
        config = write_config(Path(scratch) / "job.toml", settings)
        command = [arguments.build / "mpirun", "--allow-run-as-root", "-np", "2", arguments.build / "pptrain", config]
        environment = {**os.environ, "OMP_NUM_THREADS": "1"}
        printed = subprocess.run(command, env=environment, check=True, capture_output=True, text=True).stderr
    return float(re.findall(r"Trained on .* at (\d+) tokens/s", printed)[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--build", type=Path, default=ROOT / "build")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--micro-batches", type=int, default=1, help="in a step")
    arguments = parser.parse_args()
    sweep: dict[str, Any] = {}
    for index, rate in enumerate(RATES):
        sweep.update({f"sweep.{index}.name": str(rate), f"sweep.{index}.optimizer.learning_rate": rate})
    alone = len(RATES) / sum(1 / tokens_per_second(arguments, {"optimizer.learning_rate": rate}) for rate in RATES)
    together = tokens_per_second(arguments, sweep)
    print(f"Four runs: {alone:.0f} tokens/s. As a sweep: {together:.0f} tokens/s, {together / alone:.2f} times as fast")


if __name__ == "__main__":
    main()
