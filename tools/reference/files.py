"""pptrain's input and output files."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, Dict, Iterable, List

Example = Dict[str, List[int]]
IGNORED = -100


def write_jsonl(path: Path, records: Iterable[Any]) -> Path:
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def write_config(path: Path, settings: dict[str, Any]) -> Path:
    """`settings` has dotted keys. JSON's scalars and lists are TOML too."""
    path.write_text("".join(f"{key} = {json.dumps(value, default=str)}\n" for key, value in settings.items()))
    return path


def overrides(settings: dict[str, Any]) -> list[str]:
    """The same settings as words of a command line."""
    return [word for key, value in settings.items() for word in ("--set", f"{key}={value}")]


def read_metrics(output: Path, having: str = "loss") -> list[dict[str, float]]:
    rows = map(json.loads, (output / "metrics.jsonl").read_text().splitlines())
    return [row for row in rows if having in row]


def count_targets(examples: Iterable[Example]) -> int:
    return sum(label != IGNORED for example in examples for label in example["labels"][1:])
