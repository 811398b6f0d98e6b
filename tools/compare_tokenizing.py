"""Times the preparation of one JSON Lines file in pptrain and in datasets + transformers, on the same cores.

    tools/python tools/compare_tokenizing.py chats.jsonl

Its records have either `text` or `messages`. Both start with an empty cache and end with the ids on disk. The peer gets
the better of one process and one process a core; its imports are not timed, and it finds no targets.
"""

from __future__ import annotations

import argparse
import os
import re
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any, Callable, NamedTuple

import datasets
import pyarrow.compute
from transformers import AutoTokenizer

from reference.files import write_config

ROOT = Path(__file__).parent.parent


class Timing(NamedTuple):
    wall: float
    cpu: float


def timed(work: Callable[[], Any]) -> tuple[Timing, Any]:
    """Child processes count once they have ended."""
    wall, cpu = time.perf_counter(), sum(os.times()[:4])
    result = work()
    return Timing(time.perf_counter() - wall, sum(os.times()[:4]) - cpu), result


def run_pptrain(pptrain: str, model: str, data: Path, scratch: str) -> tuple[Timing, int]:
    settings = {
        "output_dir": scratch,
        "model.path": model,
        "data.path": data,
        "data.cache_dir": scratch,
        "train.max_length": 1 << 22,
    }
    command = [pptrain, "data", str(write_config(Path(scratch) / "job.toml", settings))]
    timing, report = timed(lambda: subprocess.check_output(command, text=True))
    return timing, int(re.findall(r"Training data: \d+ examples, (\d+) tokens", report)[-1])


def run_peer(model: str, data: Path, scratch: str, processes: int | None) -> tuple[Timing, int]:
    def prepare() -> Any:
        tokenizer = AutoTokenizer.from_pretrained(model, model_max_length=1 << 22)

        def tokenize(batch: dict[str, Any]) -> dict[str, Any]:
            if "text" in batch:
                return {"input_ids": tokenizer(batch["text"], return_attention_mask=False)["input_ids"]}
            return {"input_ids": tokenizer.apply_chat_template(batch["messages"], return_dict=False)}

        rows = datasets.load_dataset("json", data_files=str(data), split="train", cache_dir=f"{scratch}/{processes}")
        return rows.map(tokenize, batched=True, num_proc=processes, remove_columns=rows.column_names)

    os.environ["TOKENIZERS_PARALLELISM"] = "false" if processes else "true"
    timing, rows = timed(prepare)
    return timing, pyarrow.compute.sum(pyarrow.compute.list_value_length(rows.data["input_ids"])).as_py()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--pptrain", default=str(ROOT / "build/pptrain"))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    datasets.disable_progress_bars()
    cores = len(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as scratch:
        own, own_tokens = run_pptrain(arguments.pptrain, arguments.model, arguments.data, scratch)
        peers = [run_peer(arguments.model, arguments.data, scratch, processes) for processes in (cores, None)]
    peer = Timing(min(timing.wall for timing, _ in peers), min(timing.cpu for timing, _ in peers))
    print(f"{arguments.data.stat().st_size / 1e6:.0f} MB on {cores} cores\n")
    print("| | Tokens | Seconds | CPU seconds |\n|---|---|---|---|")
    print(f"| pptrain | {own_tokens} | {own.wall:.1f} | {own.cpu:.1f} |")
    print(f"| datasets + transformers | {peers[0][1]} | {peer.wall:.1f} | {peer.cpu:.1f} |")
    print(f"| Ratio | | {peer.wall / own.wall:.1f} | {peer.cpu / own.cpu:.1f} |")


if __name__ == "__main__":
    main()
