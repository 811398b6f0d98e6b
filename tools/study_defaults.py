"""Trains three small made-up tasks with several batches, epochs and rates, and prints the tables of docs/tuning.md.

    tools/python tools/study_defaults.py runs/study

Each run keeps its folder, so the same command continues an interrupted study.
"""

from __future__ import annotations

import argparse
import json
import random
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from make_quickstart_data import make_chat
from reference.files import read_metrics, write_config, write_jsonl

TRAINED, HELD_OUT = 200, 64
THINGS = ["lamp", "kettle", "router", "chair", "printer", "bike", "camera", "heater", "desk", "phone", "drill", "fan"]
COMPLAINTS = {
    "red": ["I was charged twice for the {}.", "The invoice for my {} is wrong.", "Why does the {} cost more now?"],
    "green": ["My {} has not arrived.", "Where is the {} that I ordered?", "The {} went to the wrong address."],
    "blue": ["The {} broke after a day.", "My {} makes a strange noise.", "A part of the {} is cracked."],
    "gold": ["I want to send the {} back.", "Can I swap the {} for another?", "I no longer need the {}."],
}
OPENINGS = ["Hello.", "Hi there.", "Urgent:", "Good morning.", "Help!", "Dear shop,", "Quick one.", "Sorry, but"]
NAMES = ["Anna", "Tom", "Maria", "Ben", "Lena", "Omar", "Rosa", "Ivan", "Kate", "Hugo"]


class Setting(NamedTuple):
    epochs: int
    batch: int
    rate: float


def extraction(chance: random.Random, noise: float) -> dict[str, str]:
    """The quickstart's requests. Each has one right answer, so it takes no noise."""
    request, entry = (turn["content"] for turn in json.loads(make_chat(chance))["messages"])
    return {"prompt": request + "\n", "completion": entry}


def routing(chance: random.Random, noise: float) -> dict[str, str]:
    """A complaint and its team. Some labels are random, so that a long run can overfit."""
    team = chance.choice(list(COMPLAINTS))
    complaint = chance.choice(COMPLAINTS[team]).format(chance.choice(THINGS))
    label = chance.choice(list(COMPLAINTS)) if chance.random() < noise else team
    return {"prompt": f"{chance.choice(OPENINGS)} {complaint}\nTeam:", "completion": f" {label}"}


def preference(chance: random.Random, noise: float) -> dict[str, str]:
    """An answer that follows from the prompt, against one that does not. Some pairs are in random order."""
    names, things, asked = chance.sample(NAMES, 2), chance.sample(THINGS, 2), chance.randrange(2)
    prompt = f"{names[0]} has a {things[0]}, {names[1]} a {things[1]}. Who has no {things[asked]}?"
    answers = [f" {names[1 - asked]}.", f" {names[asked]}."]
    if chance.random() < noise:
        chance.shuffle(answers)
    return {"prompt": prompt, "chosen": answers[0], "rejected": answers[1]}


Task = Callable[[random.Random, float], dict[str, str]]
SUPERVISED = [
    Setting(1, 16, 2e-4), Setting(3, 8, 2e-4), Setting(3, 4, 2e-4), Setting(3, 4, 8e-4), Setting(3, 8, 8e-4),
    Setting(5, 8, 8e-4), Setting(1, 4, 8e-4),
]  # fmt: skip
PREFERRED = [Setting(3, 4, rate) for rate in (1e-5, 4e-5, 2e-4, 8e-4)]


def write_task(task: Task, folder: Path) -> None:
    """Only the training data has noise, and no prompt is in both sets."""
    chance = random.Random(0)
    records: dict[str, dict[str, str]] = {}
    while len(records) < HELD_OUT + TRAINED:
        record = task(chance, 0 if len(records) < HELD_OUT else 0.2)
        records.setdefault(record["prompt"], record)
    folder.mkdir(parents=True, exist_ok=True)
    write_jsonl(folder / "eval.jsonl", list(records.values())[:HELD_OUT])
    write_jsonl(folder / "train.jsonl", list(records.values())[HELD_OUT:])


def last_evaluation(arguments: argparse.Namespace, task: Task, setting: Setting) -> dict[str, Any]:
    folder = arguments.folder / task.__name__
    output = folder / "-".join(map(str, setting))
    write_task(task, folder)
    settings = {
        "output_dir": output,
        "model.path": arguments.model,
        "data.path": folder / "train.jsonl",
        "data.as_chat": False,
        "eval_data.path": folder / "eval.jsonl",
        "train.epochs": setting.epochs,
        "train.examples_per_step": setting.batch,
        "train.eval_every": 1000,
        "optimizer.learning_rate": setting.rate,
        "hardware.device": arguments.device,
    }
    subprocess.run([arguments.pptrain, write_config(folder / "job.toml", settings)], check=True)
    return read_metrics(output, "eval_loss")[-1]


def print_supervised(arguments: argparse.Namespace) -> None:
    print("| Epochs | Examples a step | Rate | Steps | Extraction | Routing |\n|---|---|---|---|---|---|")
    for setting in SUPERVISED:
        rows = [last_evaluation(arguments, task, setting) for task in (extraction, routing)]
        losses = " | ".join(f"{row['eval_loss']:.3f}" for row in rows)
        print(f"| {setting.epochs} | {setting.batch} | {setting.rate:.0e} | {rows[0]['step']} | {losses} |", flush=True)


def print_preferences(arguments: argparse.Namespace) -> None:
    print("| Rate | Loss | Reward accuracy | Log-probability of the chosen answer |\n|---|---|---|---|")
    for setting in PREFERRED:
        row = last_evaluation(arguments, preference, setting)
        figures = f"{row['eval_loss']:.3f} | {row['eval_reward_accuracy']:.0%} | {row['eval_chosen_logp']:.1f}"
        print(f"| {setting.rate:.0e} | {figures} |", flush=True)


def main() -> None:
    tables = {"supervised": print_supervised, "preferences": print_preferences}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--pptrain", default=Path(__file__).parent.parent / "build/pptrain")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--only", choices=tables)
    arguments = parser.parse_args()
    for name in [arguments.only] if arguments.only else tables:
        tables[name](arguments)


if __name__ == "__main__":
    main()
