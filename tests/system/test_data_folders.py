"""A folder gives the wanted split and all of it, whether or not its files are compressed."""

import bz2
import gzip
import json
import lzma
import random
import sys

import pyarrow
import pyarrow.parquet
import pytest

from chats import chat
from harness import Job, run
from reference.files import write_jsonl

PACKERS = {
    "gz": gzip.compress,
    "xz": lzma.compress,
    "bz2": bz2.compress,
    "zst": lambda data: pyarrow.compress(data, "zstd", asbytes=True),
}


@pytest.fixture
def job(tmp_path, chat_model):
    return Job(tmp_path, {"model.path": chat_model, "data.path": tmp_path / "set"})


def lines(numbers):
    return "".join(json.dumps({"input_ids": [5, number]}) + "\n" for number in numbers).encode()


def fill(job, names):
    """Each file gets one example, whose last token is the file's place among the names."""
    for number, name in enumerate(names):
        path = job.folder / "set" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(PACKERS.get(path.suffix[1:], bytes)(lines([number])))


def read(job, **options):
    return [example["input_ids"][-1] for example in job.dump(**options)]


@pytest.mark.parametrize(
    "names",
    [
        ["train.jsonl", "validation.jsonl", "test.jsonl"],
        ["pets_Train.json", "pets-dev.json", "pets.test2.json", "README.md", "dataset_infos.json"],
        ["training/a.jsonl", "val/a.jsonl.gz", "en/testing/a.jsonl"],
        [f"data/{split}-00000-of-00001.jsonl" for split in ("train_sft", "valid", "test_sft", "unlabelled")],
    ],
    ids=["plain", "words", "folders", "shards"],
)
def test_only_the_training_split_is_trained_and_the_others_are_named(job, names):
    fill(job, names)
    assert read(job) == [0] and read(job, data__split="test") == [2] and read(job, data__split="validation") == [1]
    report = job.run("data", eval_data__path=job.folder / "set").stdout
    of_training, of_evaluation = (line for line in report.splitlines() if "Files not read" in line)
    assert all(name in of_training for name in names[1:]) and "Evaluation data: 1 examples" in report
    assert names[1] not in of_evaluation
    assert 'no file of the split "exam"' in job.refusal("data", data__split="exam")


@pytest.mark.parametrize(
    ("names", "path", "message"),
    [
        (["all.jsonl", "test.jsonl"], "set", "such as test.jsonl and all.jsonl"),
        (["test.jsonl", "valid.jsonl"], "set", "has no training split"),
        (["train_a-00000-of-00001.jsonl", "train_b-00000-of-00001.jsonl"], "set", 'split = "train_a"'),
        (["test.jsonl", "train.jsonl"], "set/*.jsonl", "such as train.jsonl and test.jsonl"),
    ],
)
def test_splits_that_are_not_clear_are_refused_until_one_is_named(job, names, path, message):
    fill(job, names)
    assert message in job.refusal("data", data__path=job.folder / path)
    assert read(job, data__path=job.folder / path, data__split="all") == [0, 1]


def test_a_split_word_counts_only_on_its_own_and_below_the_folder(job):
    fill(job, ["test/contest.jsonl", "test/latest.jsonl", "test/train.jsonl"])
    assert read(job, data__path=job.folder / "set/test") == read(job, data__path=job.folder / "set/test/*") == [0, 1, 2]


def test_a_file_that_is_trained_and_evaluated_is_refused(job):
    fill(job, ["a.jsonl", "b.jsonl"])
    (job.folder / "link.jsonl").symlink_to(job.folder / "set/b.jsonl")
    assert "link.jsonl is both trained" in job.refusal(eval_data__path=job.folder / "link.jsonl")


def test_compressed_files_are_read_and_a_packed_copy_only_once(job):
    fill(job, ["a.jsonl", "a.jsonl.bz2", "b.jsonl.gz", "c.json.xz", "d.zst", "e.jsonl.old"])
    (job.folder / "set/a.jsonl.gz").write_bytes(gzip.compress(lines([0])))
    assert read(job) == [0, 1, 2, 3, 4]
    assert "Files not read: a.jsonl.gz, e.jsonl.old\n" in job.run("data").stdout


def test_compressed_tables_are_read(job):
    pyarrow.parquet.write_table(pyarrow.table({"input_ids": [[5, 7]]}), job.folder / "plain.parquet")
    tables = {"a.csv.gz": b'input_ids\n"[5, 7]"\n', "b.parquet.zst": (job.folder / "plain.parquet").read_bytes()}
    for name, content in tables.items():
        (job.folder / name).write_bytes(PACKERS[name.split(".")[-1]](content))
        assert read(job, data__path=job.folder / name, env={"PPTRAIN_PYTHON": sys.executable}) == [7]


@pytest.mark.parametrize("kind", PACKERS)
def test_a_compressed_file_is_read_to_its_end_or_refused(job, kind):
    numbers = random.Random(0).choices(range(300), k=8000)
    first = PACKERS[kind](lines(numbers))
    whole = first + PACKERS[kind](lines([9]))
    path = job.settings["data.path"] = job.folder / f"joined.jsonl.{kind}"
    path.write_bytes(whole)
    assert read(job) == [*numbers, 9]
    spoilt = [whole[:length] for length in (0, 1, len(first) // 2, len(first) + 8, len(whole) - 12, len(whole) - 1)]
    if kind != "zst":  # pyarrow leaves out the checksum
        spoilt.append(whole[:2000] + bytes([whole[2000] ^ 1]) + whole[2001:])
    for content in spoilt:
        path.write_bytes(content)
        assert "is cut or damaged" in job.refusal("data", data__bad_records="skip")


def test_data_that_cannot_be_read_is_refused_with_the_cause(job):
    fill(job, ["a.jsonl", "b.xlsx"])
    assert "has b.xlsx, which looks like data" in job.refusal("data")


def test_many_files_and_sets_share_a_few_pythons(job):
    counting = job.folder / "python"
    counting.write_text(f'#!/bin/sh\necho >> {job.folder}/starts\nexec {sys.executable} "$@"\n')
    counting.chmod(0o755)
    (job.folder / "set").mkdir()
    for number in range(20):
        (job.folder / f"set/{number}.csv").write_text(f"instruction,output\na,{number}\n")
    chats = [write_jsonl(job.folder / f"{number}.jsonl", [chat("a", str(number))]) for number in range(20)]
    tables = ", ".join(f"{{path='{path}'}}" for path in [job.folder / "set", *chats])
    dumped = run([*job.command("data", "--dump"), f"--set=data=[{tables}]"], {"PPTRAIN_PYTHON": str(counting)}).stdout
    assert len(dumped.splitlines()) == 40 and len(set(dumped.splitlines())) == 20
    assert (job.folder / "starts").read_text() == "\n" * 4  # for tables and for chats, each after a probe
