"""Joins each folder's sources into one unit for clang-tidy, which spends nearly all its time on the headers they share.

Takes the build folder, and prints the units' paths. Kernels are linted as the simulator builds them, as plain C++.
"""

from __future__ import annotations

import json
import sys
from pathlib import Path


def main() -> None:
    build = Path(sys.argv[1])
    groups: dict[tuple[Path, str], list[dict[str, str]]] = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        if "nvcc" not in entry["command"]:
            target = entry["command"].split(" -o ")[1].split(".dir/")[0]
            groups.setdefault((Path(entry["file"]).parent, target), []).append(entry)

    (build / "lint").mkdir(exist_ok=True)
    commands = []
    for number, entries in enumerate(sorted(groups.values(), key=len, reverse=True)):
        unit, first = build / f"lint/unit-{number}.cpp", entries[0]
        unit.write_text("".join(f'#include "{entry["file"]}"\n' for entry in entries))
        commands.append({**first, "file": str(unit), "command": first["command"].replace(first["file"], str(unit))})
        print(unit)
    (build / "lint/compile_commands.json").write_text(json.dumps(commands))


if __name__ == "__main__":
    main()
