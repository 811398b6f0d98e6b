"""Reads CSV, Parquet and Arrow files as records of JSON. It is compiled into pptrain.

A line of input starts a file, with its type, 1 for the legacy reading or else 0, and its path in hex. An empty line
asks for more of it. Each is answered with one line, whose items have tabs between them: the share of the file that is
read, and then some rows, or none at the end. A row is its line number, a space, and its JSON or else ! and what is
wrong with it. An answer that starts with ! says why the file cannot be read.
"""

from __future__ import annotations

import csv
import json
import math
import os
import re
import sys
from typing import Any, Iterator, TextIO, Tuple

Row = Tuple[int, str, float]  # line, JSON or fault, share read

LARGEST_RECORD = 64 << 20
BYTES_AT_A_TIME = 1 << 18
ROWS_AT_A_TIME = 64
END_OF_ARROW_STREAM = b"\xff\xff\xff\xff\0\0\0\0"
UNDECODED = re.compile("[\udc80-\udcff]")
NOT_UTF8 = 'is not UTF-8. Save the file so; in a spreadsheet, as "CSV UTF-8"'

encode = json.JSONEncoder(ensure_ascii=False, default=str).encode


class TableError(Exception):
    """A message for the user."""


def lines_of(file: TextIO) -> Iterator[str]:
    while line := file.readline(LARGEST_RECORD):
        if len(line) == LARGEST_RECORD:
            raise csv.Error("it is longer than 64 MiB")
        yield line


def dialect_of(file: TextIO) -> dict[str, Any]:
    """From the header, which has only names in it and so cannot mislead as the cells of text below it do."""
    header = next((line for line in lines_of(file) if line.strip()), "")
    file.seek(0)
    bare = re.sub('"[^"]*"', "x", header)
    delimiter = max(",;\t|", key=bare.count)
    return {"delimiter": delimiter, "skipinitialspace": delimiter + " " in bare, "strict": True}


def names_in(header: list[str]) -> list[str]:
    names = [cell.strip().lower() for cell in header]
    if any(UNDECODED.search(name) for name in names):
        raise TableError(f"its header {NOT_UTF8}")
    seen = set()
    for name in filter(None, names):
        if name in seen:
            raise TableError(f'two columns have the name "{name[:40]}". Put a row of distinct names first')
        seen.add(name)
    return names


def repeats_header(names: list[str], cells: list[str]) -> bool:
    """Perhaps after a byte-order mark, or in another order."""
    if len(cells) != len(names) or len(cells[0]) > 200:
        return False
    return sorted(cell.strip('\ufeff" ').lower() for cell in cells) == sorted(names)


def record_of(names: list[str], cells: list[str]) -> str:
    if any(cell.strip() for cell in cells[len(names) :]):
        return (
            f"!it has {len(cells)} cells, and the header has {len(names)}. Put the names of the columns in the first "
            "row, and quotes around cells that hold the separator"
        )
    if len(cells) < len(names) - names.count(""):
        return f"!it has {len(cells)} of the {len(names)} cells. Put quotes around cells that hold a line end"
    for name, cell in zip(names, cells):
        if not cell.isascii() and UNDECODED.search(cell):
            return f"!{name} {NOT_UTF8}"
    return encode({name: cell or None for name, cell in zip(names, cells) if name})


def csv_rows(path: str, legacy: bool) -> Iterator[Row]:
    csv.field_size_limit(LARGEST_RECORD)
    size = os.path.getsize(path)
    with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
        line, header, names = 1, None, []
        try:
            reader = csv.reader(lines_of(file), **dialect_of(file))
            for cells in reader:
                # Spreadsheets leave empty rows and a hint at the separator, and joined files repeat their header.
                if header is not None and not legacy and repeats_header(names, cells):
                    header, names = cells, names_in([cell.strip('\ufeff"') for cell in cells])
                elif any(cell.strip() for cell in cells) and cells != header:
                    if header is not None:
                        yield line, record_of(names, cells), os.lseek(file.fileno(), 0, os.SEEK_CUR) / size
                    elif not cells[0].startswith("sep="):
                        header, names = cells, names_in(cells)
                line = reader.line_num + 1
        except csv.Error as error:
            raise TableError(
                f"the row from line {line} is not CSV ({error}). Close each quote, and double those inside a cell"
            ) from error


def as_written(value: Any, legacy: bool) -> Any:
    """Parquet gives each object the fields of all others as nulls, so that a tool call would gain arguments."""
    if isinstance(value, dict):
        kept = ("content",) if "role" in value else ()  # a turn that only calls tools has null there
        return {name: as_written(item, legacy) for name, item in value.items() if item is not None or name in kept}
    if isinstance(value, list):
        if not legacy and value and isinstance(value[0], tuple):  # a map
            return as_written({str(name): item for name, item in value}, legacy)
        return [as_written(item, legacy) for item in value]
    if isinstance(value, bytes) and not legacy:  # text in a binary column, or else something that no form takes
        text = value.decode(errors="surrogateescape")
        return {"bytes": len(value)} if UNDECODED.search(text) else text
    return None if isinstance(value, float) and not math.isfinite(value) else value


def with_json_parsed(value: Any, kind: Any) -> Any:
    """`datasets` stores values of mixed shape as JSON, in an extension type."""
    if value is None or "arrow.json" not in str(kind):
        return value
    if isinstance(value, str):
        return json.loads(value)
    if isinstance(value, dict):
        return {name: with_json_parsed(item, kind[name].type) for name, item in value.items()}
    return [with_json_parsed(item, kind.value_type) for item in value] if hasattr(kind, "value_type") else value


def records_in(batch: Any, legacy: bool) -> Iterator[str]:
    with_json = [field for field in batch.schema if "arrow.json" in str(field.type) and not legacy]
    for row in batch.to_pylist():
        row.update({field.name: with_json_parsed(row[field.name], field.type) for field in with_json})
        yield encode({name: as_written(cell, legacy) for name, cell in row.items()})


def parquet_rows(path: str, legacy: bool) -> Iterator[Row]:
    import pyarrow.parquet

    try:
        with open(path, "rb") as source:
            file = pyarrow.parquet.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False)
            number, total = 0, file.metadata.num_rows
            for batch in file.iter_batches(batch_size=ROWS_AT_A_TIME, use_threads=False):
                for record in records_in(batch, legacy):
                    number += 1
                    yield number, record, number / total
    except (pyarrow.ArrowException, ValueError) as error:
        raise TableError(f"it is not a whole Parquet file ({error}). Copy or download it again") from error


def arrow_batches(source: Any) -> Iterator[Any]:
    import pyarrow.ipc

    start, end = source.read_at(6, 0), source.read_at(8, max(0, source.size() - 8))
    source.seek(0)
    if start == b"ARROW1":
        file = pyarrow.ipc.open_file(source)
        return map(file.get_batch, range(file.num_record_batches))
    # A stream that is cut between two batches would pass for a shorter one.
    if end != END_OF_ARROW_STREAM:
        raise ValueError("its end is missing")
    return iter(pyarrow.ipc.open_stream(source))


def arrow_rows(path: str, legacy: bool) -> Iterator[Row]:
    import pyarrow

    try:
        with pyarrow.OSFile(path) as source:
            number = 0
            for batch in arrow_batches(source):
                batch.validate(full=True)  # the format has no checksum, and pyarrow trusts its offsets
                for start in range(0, batch.num_rows, ROWS_AT_A_TIME):
                    for record in records_in(batch.slice(start, ROWS_AT_A_TIME), legacy):
                        number += 1
                        yield number, record, source.tell() / source.size()
    except (pyarrow.ArrowException, ValueError) as error:
        raise TableError(f"it is not a whole Arrow file ({error}). Copy or download it again") from error


def next_answer(rows: Iterator[Row]) -> str:
    items, size, share = [], 0, 1.0
    try:
        for line, record, share in rows:  # noqa: B007
            items.append(f"{line} {' '.join(record.split()) if record.startswith('!') else record}")
            size += len(record)
            if size >= BYTES_AT_A_TIME:
                break
    except (TableError, OSError) as error:
        return "!" + " ".join(str(error).split())
    return "\t".join([f"{share:.6f}", *items])


def main() -> None:
    rows: Iterator[Row] = iter(())
    answer = ""
    for question in sys.stdin.buffer:
        if question.strip():
            kind, legacy, name = question.decode().split()
            path = os.fsdecode(bytes.fromhex(name))
            rows = {"CSV": csv_rows, "Parquet": parquet_rows, "Arrow": arrow_rows}[kind](path, legacy == "1")
            answer = next_answer(rows)
        sys.stdout.buffer.write(answer.encode(errors="replace") + b"\n")
        sys.stdout.buffer.flush()
        answer = next_answer(rows)  # before the question, so that reading goes on while pptrain tokenizes


if __name__ == "__main__":
    main()
