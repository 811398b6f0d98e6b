"""Fails if a folder includes a header of one that stands above it in the table of docs/architecture.md."""

from __future__ import annotations

import re
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def folder_order() -> list[str]:
    """Both backends count as `kernels`, which is where their headers are."""
    rows = re.findall(r"^\| (`(?:src|kernels)/.*?) \|", (ROOT / "docs/architecture.md").read_text(), re.M)
    cells = re.findall(r"`(src|kernels)/(\w+)`", " ".join(rows))
    return list(dict.fromkeys(name if top == "src" else top for top, name in cells))


def faults(order: list[str]) -> list[str]:
    found = []
    for pattern in ("src/*/*", "include/pptrain/*/*", "kernels/*/**/*"):
        for path in sorted(ROOT.glob(pattern)):
            if path.suffix not in (".cpp", ".hpp", ".cu", ".cuh"):
                continue
            name = path.relative_to(ROOT)
            own = "kernels" if name.parts[0] == "kernels" else path.parent.name
            if own not in order:
                found.append(f"{name}: its folder is not in the table")
                continue
            for header in re.findall(r'#include "([^"]*)"', path.read_text()):
                above = header.startswith("pptrain/") and header.split("/")[1] not in order[order.index(own) :]
                if above or header.startswith(".."):
                    found.append(f"{name}: it may not include {header}")
    return found


if __name__ == "__main__":
    sys.exit("\n".join(faults(folder_order())) or None)
