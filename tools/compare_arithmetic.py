"""Fine-tunes a real model with exact and with int8 matmuls, over several seeds, and prints the evaluation losses.

    tools/python tools/compare_arithmetic.py chats.jsonl

The file's last records are the evaluation set. pptrain always evaluates with exact matmuls.
"""

from __future__ import annotations

import argparse
import statistics
import subprocess
import tempfile
from pathlib import Path

from reference.files import read_metrics, write_config


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--pptrain", default=Path(__file__).parent.parent / "build/pptrain")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=32, help="of four examples each")
    parser.add_argument("--held-out", type=int, default=32)
    return parser.parse_args()


def evaluation_losses(arguments: argparse.Namespace, matmul: str, seed: int) -> list[float]:
    records = arguments.data.read_bytes().splitlines(keepends=True)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "train.jsonl").write_bytes(b"".join(records[: -arguments.held_out]))
        (folder / "eval.jsonl").write_bytes(b"".join(records[-arguments.held_out :]))
        settings = {
            "output_dir": folder,
            "model.path": arguments.model,
            "model.matmul": matmul,
            "data.path": folder / "train.jsonl",
            "eval_data.path": folder / "eval.jsonl",
            "train.steps": arguments.steps,
            "train.eval_every": arguments.steps,
            "train.examples_per_step": 4,
            "train.seed": seed,
            "optimizer.learning_rate": 5e-4,
            "hardware.device": "auto",
        }
        subprocess.run([arguments.pptrain, write_config(folder / "job.toml", settings)], check=True)
        return [row["eval_loss"] for row in read_metrics(folder, "eval_loss")]


def main() -> None:
    arguments = parse_arguments()
    print("| Seed | Before | `exact` | `int8` | Difference |\n|---|---|---|---|---|")
    finals = []
    for seed in range(arguments.seeds):
        (before, exact), (_, int8) = (evaluation_losses(arguments, matmul, seed) for matmul in ("exact", "int8"))
        print(f"| {seed} | {before:.4f} | {exact:.4f} | {int8:.4f} | {int8 / exact - 1:+.2%} |", flush=True)
        finals.append((exact, int8))
    exact, int8 = map(statistics.mean, zip(*finals))
    print(f"| mean | | {exact:.4f} | {int8:.4f} | {int8 / exact - 1:+.2%} |")


if __name__ == "__main__":
    main()
