"""Turns a base model into a chat model, with and without trained tokens, and prints the table of docs/tokens.md.

    tools/python tools/study_base_model.py runs/base-study

Each run keeps its folder, so the same command continues an interrupted study.
"""

from __future__ import annotations

import argparse
import itertools
import json
import random
import subprocess
from pathlib import Path
from typing import Any

import torch
import transformers

from reference.files import write_config, write_jsonl

TRAINED, HELD_OUT = 240, 50
NAMES = "Ada Ben Cleo Dev Eli Fay Gus Hana Ivan Jo Kim Leo Mia Ned Omar Pia Raj Sara Tom Uma Vera Will Yuki Zoe"
CITIES = "Paris Oslo Lima Cairo Rome Tokyo Berlin Madrid Dublin Seoul Vienna Boston Delhi Lagos Quito Perth"
DAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday"
SENTENCES = [
    "{who} flies to {city} on {day}.",
    "On {day}, meet {who} in {city}.",
    "{city} trip for {who}, leaving {day}.",
    "Book {who} a room in {city} for {day}.",
    "By {day} {who} will be in {city}.",
]

Chat = list[dict[str, str]]


def make_chats() -> list[Chat]:
    """No two have the same answer."""
    chance = random.Random(0)
    trips = list(itertools.product(NAMES.split(), CITIES.split(), DAYS.split()))
    chance.shuffle(trips)
    return [
        [
            {"role": "user", "content": chance.choice(SENTENCES).format(who=who, city=city, day=day)},
            {"role": "assistant", "content": json.dumps({"who": who, "city": city, "day": day})},
        ]
        for who, city, day in trips[: TRAINED + HELD_OUT]
    ]


def merged_model(arguments: argparse.Namespace, data: Path, train_tokens: str) -> Path:
    folder: Path = arguments.folder / train_tokens
    settings = {
        "output_dir": folder,
        "model.path": arguments.model,
        "data.path": data,
        "data.chat_template": "chatml",
        "lora.train_tokens": train_tokens,
        "hardware.device": arguments.device,
    }
    config = write_config(arguments.folder / "job.toml", settings)
    if not (folder / "merged").exists():
        subprocess.run([arguments.pptrain, config], check=True)
        subprocess.run([arguments.pptrain, "merge", config, "--output", folder / "merged"], check=True)
    return folder / "merged"


def measure(folder: Path, chats: list[Chat]) -> tuple[int, float]:
    """The greedy answers that are right and then stop, and the mean probability of stopping after a right answer."""
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    ends = model.generation_config.eos_token_id
    questions = [chat[:1] for chat in chats]
    prompts = tokenizer.apply_chat_template(questions, add_generation_prompt=True, padding=True, return_tensors="pt")
    made = model.generate(**prompts, max_new_tokens=32, do_sample=False)[:, prompts["input_ids"].shape[1] :]
    right = sum(
        any(text.startswith(chat[1]["content"] + tokenizer.decode(end)) for end in ends)
        for text, chat in zip(tokenizer.batch_decode(made), chats)
    )
    answered = tokenizer.apply_chat_template(chats, continue_final_message=True, padding=True, return_tensors="pt")
    with torch.no_grad():
        probabilities = model(**answered, logits_to_keep=1).logits[:, -1].softmax(-1)
    return right, probabilities[:, ends].sum(-1).mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--pptrain", default=Path(__file__).parent.parent / "build/pptrain")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--device", default="auto")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    chats = make_chats()
    data = write_jsonl(arguments.folder / "train.jsonl", ({"messages": chat} for chat in chats[:TRAINED]))
    rows = []
    for train_tokens in ("auto", "none"):
        right, stopping = measure(merged_model(arguments, data, train_tokens), chats[TRAINED:])
        rows.append(f'| `"{train_tokens}"` | {right} of {HELD_OUT} | {stopping:.1%} |')
    print("| `lora.train_tokens` | Greedy answers that are right and stop |", end=" ")
    print("Mean probability of stopping after the right answer |\n|---|---|---|", *rows, sep="\n")


if __name__ == "__main__":
    main()
