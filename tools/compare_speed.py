"""Times one job in pptrain and in transformers + PEFT, on the first GPU if there is one, and else on all cores.

    tools/python tools/compare_speed.py --data chats.jsonl
    tools/python tools/compare_speed.py --shape Llama-3.1-8B --layers 1 --length 512

Both train on the same examples in the same steps. The first step is not counted. PEFT gets its best batch size.
"""

from __future__ import annotations

import argparse
import json
import random
import subprocess
import tempfile
from pathlib import Path

import torch

from reference import speed, tiny
from reference.files import read_metrics, write_config, write_jsonl
from reference.shapes import SHAPES

ROOT = Path(__file__).parent.parent


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--pptrain", default=ROOT / "build/pptrain")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data", default=ROOT / "configs/quickstart/train.jsonl")
    parser.add_argument("--shape", choices=SHAPES, help="random weights and tokens, in place of the model and the data")
    parser.add_argument("--layers", type=int, default=2, help="of the shape; its vocabulary shrinks in proportion")
    parser.add_argument("--length", type=int, default=512, help="of a random example, on average")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--examples-per-step", type=int, default=8)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 2, 4, 8], help="that PEFT may choose from")
    return parser.parse_args()


def write_random_job(folder: Path, arguments: argparse.Namespace) -> tuple[Path, Path]:
    """Returns the model and the data, in which every token is trained."""
    whole = SHAPES[arguments.shape]
    words = whole.vocab_size * arguments.layers // whole.num_hidden_layers
    model = tiny.write_model(
        folder / "model", **whole._replace(num_hidden_layers=arguments.layers, vocab_size=words).config()
    )
    chance = random.Random(0)
    lengths = [
        round(arguments.length * chance.uniform(0.75, 1.25))
        for _ in range(arguments.steps * arguments.examples_per_step)
    ]
    sequences = [chance.choices(range(words), k=length) for length in lengths]
    return model, write_jsonl(folder / "data.jsonl", [{"input_ids": ids, "labels": ids} for ids in sequences])


def time_pptrain(pptrain: str, config: Path, matmul: str) -> float:
    output = config.parent / matmul
    settings = ["--set", f"model.matmul={matmul}", "--set", f"output_dir={output}"]
    subprocess.run([pptrain, config, *settings], check=True)
    steps = read_metrics(output)[1:]
    return sum(step["tokens"] for step in steps) / sum(step["seconds"] for step in steps)


def main() -> None:
    arguments = parse_arguments()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    size = arguments.examples_per_step
    peers = {}
    with tempfile.TemporaryDirectory() as scratch:
        path, data = (
            write_random_job(Path(scratch), arguments) if arguments.shape else (arguments.model, arguments.data)
        )
        settings = {
            "output_dir": scratch,
            "model.path": path,
            "lora.rank": arguments.rank,
            "data.path": data,
            "train.steps": arguments.steps,
            "train.examples_per_step": size,
            "train.max_length": max(2048, 2 * arguments.length),
            "train.shuffle": False,
            "hardware.device": device,
        }
        config = write_config(Path(scratch) / "job.toml", settings)
        dump = subprocess.run([arguments.pptrain, "data", config, "--dump"], check=True, stdout=subprocess.PIPE).stdout
        examples = [json.loads(line) for line in dump.splitlines()[: arguments.steps * size]]
        batches = [examples[first : first + size] for first in range(0, len(examples), size)]
        exact, int8 = (time_pptrain(arguments.pptrain, config, matmul) for matmul in ("exact", "int8"))
        for name, nf4 in (("NF4", True), ("not quantized", False)):
            model = speed.with_adapter(speed.load(str(path), device, nf4), arguments.rank)
            peers[name] = max((speed.tokens_per_second(model, batches, n), n) for n in arguments.batch_sizes)
            del model

    hardware = torch.cuda.get_device_name() if device == "cuda" else f"{torch.get_num_threads()} CPU threads"
    title = arguments.shape or arguments.model
    length = sum(len(example["labels"]) for example in examples) / len(examples)
    print(f"{title}, rank {arguments.rank}, {length:.0f} tokens an example, on {hardware}; tokens/s")
    for name, (rate, batch) in peers.items():
        print(f"transformers + PEFT, {name}: {rate:.0f} at batch size {batch}")
    print(f"pptrain, exact: {exact:.0f}, which is {exact / peers['NF4'][0]:.2f} times their NF4")
    print(f"pptrain, int8: {int8:.0f}, which is {int8 / max(peers.values())[0]:.2f} times their best")


if __name__ == "__main__":
    main()
