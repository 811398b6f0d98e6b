"""Files of every type and records of every form give the examples that they mean."""

import csv
import gzip
import io
import json
import os
import sys

import pyarrow
import pyarrow.parquet
import pytest
from transformers import AutoTokenizer

import tokenizer_samples
from chats import TOOLS, TURNS, chat, chat_targets, targets_of, turn
from harness import Job, run
from reference import tiny
from reference.files import count_targets, read_metrics, write_jsonl

PAIRS = [
    {"prompt": 'Say "é", then;\tstop:\n', "completion": " é\n\n中 \\ [}"},
    {"prompt": "Monday, or Friday?", "completion": "Friday"},
    {"prompt": "6 x 7 =", "completion": "42"},
]
LINES = [json.dumps(record, ensure_ascii=False) for record in PAIRS]
WITH_PYARROW = {"PPTRAIN_PYTHON": sys.executable}


def table(delimiter=",", header=("prompt", "completion")):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([header, *(r.values() for r in PAIRS)])
    return text.getvalue()


def windows(text):
    return "\ufeff" + text.replace("\n", "\r\n")


@pytest.fixture(scope="module")
def tokenizer(chat_model):
    return AutoTokenizer.from_pretrained(chat_model)


@pytest.fixture
def job(tmp_path, chat_model):
    return Job(tmp_path, {"model.path": chat_model, "data.path": write_jsonl(tmp_path / "pairs.jsonl", PAIRS)})


def saved(job, name, content):
    path = job.folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def texts_of(job, tokenizer, records, **options):
    """Each example's whole text, and its targets."""
    dumped = job.dump(data__path=write_jsonl(job.folder / "records.jsonl", records), **options)
    return [(tokenizer.decode(example["input_ids"]), targets_of(tokenizer, example)) for example in dumped]


SAME_RECORDS = {
    "array.jsonl": windows(json.dumps(PAIRS, indent=2)),
    "one-line.json": json.dumps(PAIRS),
    "lines.json": "\n\n".join(LINES),
    "lines.txt": "\n".join(LINES),
    "joined.jsonl": "".join(windows(line + "\n") for line in LINES),
    "spread.jsonl": "\n".join(json.dumps(record, indent=0) for record in PAIRS),
    "mac.jsonl": "\r".join(LINES),
    "nulls.jsonl": "\n".join(json.dumps({"text": None, "messages": None, "id": 1, **record}) for record in PAIRS),
    "plain.csv": table(),
    "excel.CSV": windows("sep=;\n" + table(";", ("Prompt ", "Completion")) + ";\n;\n"),
    "joined.csv": table().removesuffix("6 x 7 =,42\n") + windows("Completion,Prompt\n42,6 x 7 =\n"),
    "tabs.tsv": table("\t"),
}


def test_files_as_people_save_them_give_the_same_examples(job):
    expected = job.dump()
    assert len(expected) == 3
    for name, content in SAME_RECORDS.items():
        assert job.dump(data__path=saved(job, name, content)) == expected, name
    piped = run(job.command("data", "--dump", data__path="/dev/stdin"), input=json.dumps(PAIRS)).stdout
    assert [json.loads(line) for line in piped.splitlines()] == expected


def test_padded_token_records_from_windows_give_the_same_examples(job, tmp_path):
    examples = tiny.random_examples(3, 9000)
    padded = [
        {**{k: [*v, 0] for k, v in e.items()}, "attention_mask": [1] * len(e["labels"]) + [0], "text": None}
        for e in examples
    ]
    path = tmp_path / "windows.jsonl"
    path.write_bytes(("\ufeff" + "\r\n \r\n".join(map(json.dumps, padded))).encode())
    assert job.dump(data__path=path, train__max_length=9000) == examples


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("cut.json", json.dumps(PAIRS, indent=1)[:-20], "record 3 (line 10): the file ends inside it"),
        ("open.json", json.dumps(PAIRS)[:-1], "the file ends before its array does"),
        ("quote.json", '[{"text": "a\nb"}]', "record 1: it is not JSON: a line ends inside quotes"),
        ("wrapped.json", json.dumps({"data": PAIRS}), 'It has "data"'),
        ("first.jsonl", '{"text": "a"\n' + LINES[0], "record 1: it is not JSON"),
        ("latin.jsonl", LINES[0].encode("latin-1", "replace"), "record 1: it is not JSON in UTF-8"),
        ("wide.jsonl", LINES[0].encode("utf-16"), "is in UTF-16"),
        ("packed.jsonl.gz", gzip.compress(gzip.compress(LINES[0].encode())), "is compressed twice"),
        ("empty.csv", "", "has no records"),
        ("latin.txt", "one\ntwo é".encode("latin-1"), "record 1 (line 2): it is not UTF-8"),
        ("latin.csv", table().encode("latin-1", "replace"), "record 1 (line 2): prompt is not UTF-8"),
        ("comma.csv", "prompt,completion\na,b\n\nc,d,e\n", "record 2 (line 4): it has 3 cells, and the header has 2"),
        ("broken.csv", "prompt,completion\na,b\nc\n", "record 2 (line 3): it has 1 of the 2 cells"),
        ("quote.csv", 'prompt,completion\na,"b\nc,d\n', "the row from line 2 is not CSV"),
        ("twice.csv", "text,Text\na,b\n", 'two columns have the name "text"'),
        ("blank.csv", "prompt,completion\na,\n", 'completion is missing. It has "prompt", "completion" (empty)'),
        ("cut.parquet", b"PAR1\x15\0\0", "is not a whole Parquet file"),
    ],
    ids=lambda value: value if isinstance(value, str) and value[-8:].count(".") else "",
)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(job, name, content, message):
    error = job.refusal("data", data__path=saved(job, name, content), env=WITH_PYARROW)
    assert name in error and message in error


@pytest.mark.parametrize("start", ['{"text": "', '[{"text": "'])
def test_a_record_past_the_limit_is_refused(job, start):
    path = saved(job, "huge.json", start)
    os.truncate(path, 200 << 20)
    assert "record 1: it is longer than 64.0 MiB" in job.refusal("data", data__path=path, data__bad_records="skip")
    path.unlink()


def test_parquet_gives_tool_calls_no_null_arguments(job, tmp_path):
    calls = [{"type": "function", "function": {"name": "f", "arguments": {name: 1}}} for name in "xy"]
    records = [{"messages": [turn("user", "a"), turn("assistant", "", tool_calls=[call])]} for call in calls] * 100
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "calls.parquet", row_group_size=70)
    options = {"data__chat_template": saved(job, "tools.jinja", TOOLS), "env": WITH_PYARROW}
    expected = job.dump(data__path=write_jsonl(tmp_path / "calls.jsonl", records), **options)
    assert job.dump(data__path=tmp_path / "calls.parquet", **options) == expected
    assert "pip install pyarrow" in job.refusal(data__path=tmp_path / "calls.parquet", env={"PPTRAIN_PYTHON": "false"})


def test_folders_and_globs_are_read_in_the_order_of_their_names(job, tokenizer):
    for name in ["b.txt", "a/z.txt", "c.txt", "README.md", ".hidden/d.txt", "._b.txt"]:
        saved(job, f"books/{name}", name)
    saved(job, "books/empty.txt", "")

    def read(pattern):
        return [tokenizer.decode(example["labels"][1:-1]) for example in job.dump(data__path=job.folder / pattern)]

    assert read("books") == read("b*s/**/*.txt") == ["a/z.txt", "b.txt", "c.txt"]
    assert read("books/*.txt") == ["b.txt", "c.txt"]
    assert "no file matches" in job.refusal("data", data__path=job.folder / "books/*.csv")
    saved(job, "books/info.json", "{}")
    assert "files of several types" in job.refusal("data", data__path=job.folder / "books")


def test_a_completion_is_trained_and_its_prompt_on_request(job, tokenizer):
    records = [{"prompt": "6 x 7 =\n", "completion": 42}]
    text = "<s>6 x 7 =\n42</s>"
    assert texts_of(job, tokenizer, records) == [(text, ["42</s>"])]
    assert texts_of(job, tokenizer, records, data__train_on="all") == [(text, [text])]


def test_pairs_as_chats_train_only_their_completion(job, chat_model):
    whole = chat("a", "one", "b", "two")
    records = [{"prompt": whole["messages"][:3], "completion": whole["messages"][3:]}, PAIRS[1]]
    meant = [whole, chat(*PAIRS[1].values())]
    assert chat_targets(job, chat_model, records, meant, data__as_chat=True) == [["two<|close|>"], ["Friday<|close|>"]]


def test_alpaca_records_take_the_chat_template_or_else_the_alpaca_prompt(job, tmp_path, chat_model, tokenizer):
    records = [
        {"instruction": "Add", "input": "1, 2", "output": "3"},
        {"instruction": "Hi", "input": "", "output": "Yo"},
    ]
    meant = [chat("Add\n\n1, 2", "3"), chat("Hi", "Yo"), chat("a", "b", "Hi", "Yo")]
    with_history = [*records, {**records[1], "history": [["a", "b"]]}]
    assert chat_targets(job, chat_model, with_history, meant)[0] == ["3<|close|>"]

    task = "<s>Below is an instruction that describes a task"
    request = ". Write a response that appropriately completes the request.\n\n### Instruction:\n"
    context = ", paired with an input that provides further context"
    expected = [
        (f"{task}{context}{request}Add\n\n### Input:\n1, 2\n\n### Response:\n3</s>", ["3</s>"]),
        (f"{task}{request}Hi\n\n### Response:\nYo</s>", ["Yo</s>"]),
    ]
    assert texts_of(job, tokenizer, records, data__as_chat=False) == expected
    assert texts_of(job, tokenizer, records, model__path=tokenizer_samples.write_model(tmp_path / "base")) == expected


def test_other_fields_are_mapped_or_formatted(job, tokenizer):
    records = [{"text": "Why?\n", "id": 7, "answers": [{"text": "{So}"}], "content": "raw"}]
    columns = {"data__columns__prompt": "text", "data__columns__completion": "answers.0.text"}
    assert texts_of(job, tokenizer, records, **columns) == [("<s>Why?\n{So}</s>", ["{So}</s>"])]
    formats = {"data__prompt_format": "{{{id}}} {text}", "data__completion_format": "{answers.0.text}!"}
    assert texts_of(job, tokenizer, records, **formats) == [("<s>{7} Why?\n{So}!</s>", ["{So}!</s>"])]
    assert texts_of(job, tokenizer, records, data__text_format="{id}: {content}")[0][0] == "<s>7: raw</s>"
    assert texts_of(job, tokenizer, [{"content": "raw"}])[0][0] == "<s>raw</s>"
    assert texts_of(job, tokenizer, [{"text": "a", **PAIRS[2]}], data__format="completion")[0][1] == ["42</s>"]

    assert 'data.columns.prompt names "q", which is not in it' in job.refusal("data", "--set", "data.columns.prompt=q")
    assert "your column on the right" in job.refusal("data", data__columns__question="prompt")
    assert "has a single brace" in job.refusal("data", data__text_format="{prompt")


def test_bad_records_are_skipped_on_request_and_counted(job):
    bad_chat = json.dumps({"messages": [turn("judge", "a")]})
    path = saved(job, "some.jsonl", "\n".join([LINES[0], '{"text": "open', LINES[1], bad_chat, LINES[2]]))
    assert job.dump(data__path=path, data__bad_records="skip") == job.dump()
    report = job.run("data", data__path=path, data__bad_records="skip").stdout
    assert f"2 of 5 records skipped. The first is {path}, record 2: it is not JSON" in report
    only_bad = saved(job, "bad.jsonl", bad_chat)
    assert "all of its 1 records are bad" in job.refusal("data", data__path=only_bad, data__bad_records="skip")


def test_long_examples_are_cut_dropped_split_or_refused_and_always_counted(job):
    data = write_jsonl(job.folder / "long.jsonl", [{"text": "1"}, {"text": "中" * 6}])  # 3 and 20 tokens
    options = {"data__path": data, "train__max_length": 8}
    for choice, lengths, note in [
        ("cut", [3, 8], "1 of 2 examples cut at train.max_length, losing 12 targets"),
        ("drop", [3], "1 of 2 examples dropped at train.max_length, losing 19 targets"),
        ("split", [3, 8, 8, 6], "1 of 2 texts split"),
    ]:
        result = job.run("data", "--dump", data__long_examples=choice, **options)
        assert [len(json.loads(line)["labels"]) for line in result.stdout.splitlines()] == lengths
        assert note in result.stderr
    assert "record 2: it has 20 tokens" in job.refusal("data", data__long_examples="refuse", **options)
    assert 'data.long_examples = "split"' in job.refusal("data", **options)


def test_the_report_shows_format_lengths_and_targets_and_cannot_steer_a_terminal(job):
    data = write_jsonl(job.folder / "mixed.jsonl", [chat("Hi \x1b[2J", "Monday"), {"text": "中" * 400}, {"text": "1"}])
    report = job.run("data", "--samples", "3", data__path=data).stdout
    assert "1 x JSON Lines" in report and "1 x messages; 2 x text" in report
    rows = [line.split()[:2] for line in report.splitlines() if line.endswith("#")]
    assert rows == [["3-4", "1"], ["17-32", "1"], ["1025-2048", "1"]]
    assert "user\nHi \\u001b[2J<|close|>\n<|open|>assistant\n⟦Monday<|close|>⟧\n" in report
    assert "… 1001 tokens …" in report and "\x1b" not in report


def test_the_cache_follows_the_content_of_data_tokenizer_template_and_options(job, tmp_path):
    model = tokenizer_samples.write_model(tmp_path / "own", template=TURNS)
    records = [{**chat("a", "one", "b", "two"), "filler": "x" * (1 << 20)}]
    job.settings.update({"model.path": model, "data.cache_dir": tmp_path / "cache"})
    job.settings["data.path"] = data = write_jsonl(tmp_path / "big.jsonl", records)
    seen = []

    def is_cached(**options):
        return "from the cache" in job.run("data", **options).stdout

    def expect_new(**options):
        seen.append(job.dump(**options))
        # Chats cannot be tokenized without Python.
        assert seen[-1] not in seen[:-1] and is_cached(env={"PPTRAIN_PYTHON": "false"}, **options)

    def edit(path, old, new):
        times = path.stat()
        path.write_text(path.read_text().replace(old, new))
        os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))

    expect_new()
    assert is_cached(data__path=write_jsonl(tmp_path / "copy.jsonl", records), data__weight=2)
    [entry] = (tmp_path / "cache").iterdir()
    whole = entry.read_bytes()
    for damaged in (whole[:-1], whole[:50] + bytes([whole[50] ^ 1]) + whole[51:]):
        entry.write_bytes(damaged)
        assert job.dump() == seen[0] and entry.read_bytes() == whole

    os.utime(entry, (0, 0))
    expect_new(data__train_on="last")
    assert not entry.exists()
    expect_new(train__max_length=20, train__long_examples="cut")
    edit(data, "one", "uno")
    expect_new()
    edit(model / "tokenizer.json", '"add_prefix_space": false', '"add_prefix_space": true')
    expect_new()
    edit(model / "tokenizer_config.json", "{{ bos_token }}", "")
    expect_new()
    own = saved(job, "own.jinja", "A" + TURNS)
    expect_new(data__chat_template=own)
    edit(own, "A", "B")
    expect_new(data__chat_template=own)


def test_a_held_out_share_is_not_trained_on(job):
    job.settings["data.path"] = write_jsonl(job.folder / "eight.jsonl", tiny.random_examples(8, 30))
    everything, trained = job.dump(), job.dump(data__eval_fraction=0.25)
    assert len(trained) == 6
    assert trained == [example for example in everything if example in trained]


def test_sets_are_mixed_by_weight_and_evaluated_apart(job):
    short = write_jsonl(job.folder / "short.jsonl", [{"input_ids": [7, 8, 9]}] * 5)
    long = write_jsonl(job.folder / "long.jsonl", [{"input_ids": list(range(100, 200))}] * 4)
    far = saved(job, "far.jsonl", long.read_text())
    sets = [
        f"--set=data=[{{path='{short}', weight=2.5, eval_fraction=0.2}}, {{path='{long}', weight=0.5}}]",
        f"--set=eval_data=[{{path='{far}', name='\"far\"'}}]",
    ]
    run([*job.command(ranks=2, train__examples_per_step=100), *sets])
    assert [row["tokens"] for row in read_metrics(job.output)] == [10 * 3 + 2 * 100]
    first = read_metrics(job.output, "eval_loss")[0]
    apart = first["eval_losses"]
    assert list(apart) == ["short.jsonl", '"far"']
    targets = [2, count_targets(job.dump(data__path=long))]
    assert first["eval_loss"] == pytest.approx(sum(n * loss for n, loss in zip(targets, apart.values())) / sum(targets))
    [alone, _] = read_metrics(job.train(eval_data__path=far, train__steps=1), "eval_loss")
    assert alone == {"step": 0, "eval_loss": pytest.approx(apart['"far"'], rel=1e-5)}


def test_a_run_is_not_continued_with_another_weight(job):
    assert "data.0.weight was added" in job.refusal(output_dir=job.train(), data__weight=2)
