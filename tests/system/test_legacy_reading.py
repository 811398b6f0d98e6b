"""A run that began before the field rules goes on, with the setting that its refusal names if it needs one."""

import gzip
import hashlib
import json
import shutil

import pytest

from chats import TOOLS, chat, turn
from harness import PPTRAIN, ROOT, Job, run, the_error
from reference.files import write_jsonl

CALL = {"name": "f", "arguments": {"x": 123456789012345678901234}}
ASKED = "<|open|>user\na<|close|>\n<|open|>assistant\n"
SHORT = [turn("user", "a"), turn("assistant", "b")]
READ_RIGHTLY = [
    {**chat("a", " b ", "c", "d"), "system": "s", "id": 3, "only_last": True},
    {"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b", "weight": 1}]},
    {"instruction": "a b", "input": "b", "output": 1.5, "history": [["c", "d"]], "prompt": "other"},
    {"instruction": "", "input": "a", "output": ""},
    {"prompt": "a b", "input": "b", "completion": "c</s>", "label": True},
    {"prompt": SHORT[:1], "completion": SHORT[1:]},
    {"text": "a<|open|>", "prompt": "b", "label": 0},
    {"input_ids": [5, 6, 0], "labels": [-100, 6, 0], "attention_mask": [1, 1, 0], "text": "a"},
    {"messages": [SHORT[0], turn("assistant", None, tool_calls=[{"name": "f"}]), turn("tool", {"a": 1}), SHORT[1]]},
]
PAIRS_READ_RIGHTLY = [
    {"question": "a", "system": "s", "chosen": "b", "rejected": ""},
    {"instruction": "a", "input": "b", "chosen": "c", "rejected": "d"},
    {"prompt": "x", "chosen": SHORT, "rejected": chat("a", "c")["messages"]},
    {"prompt": SHORT[:1], "chosen": SHORT, "rejected": SHORT[1:]},
]
MISREAD = [
    {"instruction": "a", "output": "b", "text": "c"},
    {"messages": SHORT, "chosen": "c", "rejected": "d", "history": [["e", "f"]], "label": False, "images": ["x"]},
    {"instruction": "a", "context": "b", "Input": "c", "output": "d", "reasoning_content": "e"},
    {"instruction": "a", "response": "b"},
    {"prompt": "a", "completion": "b", "label": False},
    {"input_ids": [5, 6, 7], "completion_mask": [0, 0, 1]},
    {"messages": [SHORT[0], turn("assistant", "b</s>", loss=False, thinking="c")], "chat_template_kwargs": {"x": 1}},
    {"messages": [*SHORT, turn("tool_call", json.dumps(CALL)), turn("tool", CALL)]},
    {"prompt": ASKED, "completion": "b<|close|>\n"},
    {"text": "a</s>\n"},
    {"instruction": "a", "output": 123456789012345678901234},
]
MISREAD_PAIRS = [
    {"prompt": ASKED, "chosen": "b<|close|>", "rejected": "c<|close|>"},
    {"instruction": "a", "history": [["b", "c"]], "chosen": "d", "rejected": "e"},
]


# The digests are of what `pptrain data --dump` printed at commit 7d88c16. The tokenizer is trained on the text of
# tokenizer_samples.py, so an edit to that file changes them.
@pytest.mark.parametrize(
    ("records", "readings", "digest"),
    [
        (READ_RIGHTLY, ["current", "legacy"], "7c3d0f57acb34ce6"),
        (PAIRS_READ_RIGHTLY, ["current", "legacy"], "4a0d33e8019abad8"),
        (MISREAD, ["legacy"], "f146a09f633f5133"),
        (MISREAD_PAIRS, ["legacy"], "e0c4f1e86ab27376"),
    ],
    ids=["right", "right pairs", "misread", "misread pairs"],
)
def test_records_give_the_examples_that_they_gave(tmp_path, chat_model, records, readings, digest):
    (tmp_path / "own.jinja").write_text("{{ x }}" + TOOLS + "{{ '<|open|>assistant\n' if add_generation_prompt }}")
    settings = {"data.chat_template": tmp_path / "own.jinja", "data.bad_records": "skip", "model.path": chat_model}
    job = Job(tmp_path, {**settings, "data.path": write_jsonl(tmp_path / "records.jsonl", records)})
    for reading in readings:
        dumped = job.run("data", "--dump", data__reading=None if reading == "current" else reading).stdout
        assert hashlib.sha256(dumped.encode()).hexdigest()[:16] == digest


def with_masks(folder, records):
    masks = ([0] * (len(record["input_ids"]) - 1) + [1] for record in records)
    write_jsonl(folder / "data.jsonl", ({**record, "loss_mask": mask} for record, mask in zip(records, masks)))


def with_bad_labels(folder, records):
    write_jsonl(folder / "data.jsonl", ({**record, "label": False} for record in records))


def in_splits(folder, records):
    write_jsonl(folder / "test.jsonl", records[:2])
    write_jsonl(folder / "train.jsonl", records[2:])
    (folder / "train-more.jsonl.gz").write_bytes(gzip.compress(json.dumps(records[0]).encode()))


@pytest.mark.parametrize("rewrite", [with_masks, with_bad_labels, in_splits])
def test_the_refusal_names_the_setting_that_continues_the_run(tmp_path, rewrite):
    """Each rewriting leaves the examples as they were for the version that wrote the checkpoint."""
    fixture = shutil.copytree(ROOT / "tests/fixtures/format-1", tmp_path / "fixture")
    (fixture / "set").mkdir()
    rewrite(fixture / "set", [json.loads(line) for line in (fixture / "data.jsonl").read_text().splitlines()])
    command = [PPTRAIN, "job.toml", "--set", "data.path=set"]
    assert 'data.reading = "legacy" reads it as before' in the_error(run(command, status=2, cwd=fixture))
    assert "Resuming after step 4" in run([*command, "--set", "data.reading=legacy"], cwd=fixture).stderr
    assert "legacy" in the_error(run(command, status=2, cwd=fixture))


def test_a_run_of_the_current_reading_is_not_sent_to_the_legacy_one(job):
    other = write_jsonl(job.folder / "other.jsonl", [{"input_ids": [1, 2]}])
    assert "legacy" not in job.refusal(output_dir=job.train(), data__path=other).replace(str(job.folder), "")
