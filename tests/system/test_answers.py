"""Answers in batches: `sample --prompts` and `eval --generate`."""

import json
import random
import re

import pytest
import torch
from transformers import AutoTokenizer

import tokenizer_samples
from chats import turn
from families import FAMILIES, RECENT, write_family
from harness import Job, needs_simulator
from reference import tiny
from reference.agreement import write_random_adapter
from reference.files import write_jsonl
from reference.shapes import write_shape

STOPS = list(range(2, 27))  # config.json's end token, and so many more that answers end at different times
TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}<|open|>{{ m.role }}\n{{ m.content }}<|close|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|open|>assistant\n{% endif %}"
)


def adapted_job(folder, model, **lora):
    adapted = write_random_adapter(folder / "run/adapter", model, "nf4", **lora).eval()
    return Job(folder, {"output_dir": folder / "run", "model.path": model, "data.path": "absent"}), adapted


def stopping_model(folder, family, **options):
    torch.manual_seed(0)
    model = write_family(folder / "model", family, vocab_size=300, **options)
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": STOPS}))
    return model


def random_prompts(*lengths):
    chance = random.Random(0)
    return [{"input_ids": [chance.randrange(30, 300) for _ in range(length)]} for length in lengths]


def answers(job, records, *flags, **options):
    file = write_jsonl(job.folder / "prompts.jsonl", records)
    return [json.loads(line) for line in job.run("sample", "--prompts", file, *flags, **options).stdout.splitlines()]


@torch.no_grad()
def shortfalls(adapted, rows, most_tokens):
    """By how much each token, and each stop, is less likely than the likeliest, in the logits' deviations."""
    for row in rows:
        made = row["output_ids"]
        assert len(made) <= most_tokens and not set(made) & set(STOPS)
        for count in range(min(len(made) + 1, most_tokens)):
            logits = adapted(torch.tensor([row["input_ids"] + made[:count]]), use_cache=False).logits[0, -1]
            yield float((logits.max() - logits[made[count : count + 1] or STOPS].max()) / logits.std())


@pytest.mark.parametrize("family", [*FAMILIES, *RECENT])
def test_each_family_answers_as_transformers_does(tmp_path, family):
    job, adapted = adapted_job(tmp_path, stopping_model(tmp_path, family), use_dora=family == "llama")
    rows = answers(job, random_prompts(26, 1, 40, 7, 29), "--max-tokens", 12, "--batch", 3)
    assert len(rows) == 5 and max(len(row["output_ids"]) for row in rows) >= 6
    assert max(shortfalls(adapted, rows, 12)) < 1e-4


@needs_simulator
@pytest.mark.parametrize(
    ("family", "ranks", "options"),
    [("llama", 3, {}), ("gpt_oss", 1, {}), ("qwen3_5_text", 2, {}), ("gemma4_text", 1, {"global_head_dim": 512})],
)
def test_answers_on_a_gpu_equal_transformers_up_to_near_ties(tmp_path, family, ranks, options):
    job, adapted = adapted_job(tmp_path, stopping_model(tmp_path, family, **options), use_dora=family == "llama")
    settings = {"device": "cuda", "ranks": ranks, "hardware__stages": ranks}
    rows = answers(job, random_prompts(12, 1, 140, 7, 3), "--max-tokens", 5, "--batch", 4, **settings)
    found = sorted(shortfalls(adapted, rows, 5))
    assert len(found) >= 12 and found[len(found) * 3 // 4] == 0 and found[-1] < 0.25


@pytest.mark.parametrize("flags", [(), ("--top-p", 0.9, "--seed", 3)])
def test_neither_the_batch_nor_the_split_changes_an_answer(tmp_path, flags):
    job, _ = adapted_job(tmp_path, stopping_model(tmp_path, "qwen2"))
    records = random_prompts(5, 60, 1, 33, 9, 60, 2, 17, 41, 8, 3)
    records += [records[0]]

    def made(batch, ranks=1, stages=1, **options):
        return answers(
            job, records, "--max-tokens", 20, "--batch", batch, *flags, ranks=ranks, hardware__stages=stages, **options
        )

    alone = made(1)
    assert [row["input_ids"] for row in alone] == [record["input_ids"] for record in records]
    assert len({len(row["output"]) for row in alone}) > 3
    assert (alone[0] != alone[-1]) == bool(flags)  # each record has draws of its own
    assert made(64) == alone
    assert made(7, 3, 3, hardware__micro_batch_tokens=16) == alone  # prompts must wait for room
    assert made(5, 4, 2) == alone


def test_draws_are_in_proportion_within_the_nucleus(tmp_path):
    job, adapted = adapted_job(tmp_path, stopping_model(tmp_path, "qwen2"))
    (tmp_path / "model/generation_config.json").write_text("{}")
    [record] = random_prompts(2)
    rows = answers(job, [record] * 2000, "--max-tokens", 1, "--temperature", 0.5, "--top-p", 0.7, "--batch", 600)
    logits = adapted(torch.tensor([record["input_ids"]])).logits[0, -1].detach()
    shares, order = (logits / 0.5).softmax(0).sort(descending=True)
    kept = int((shares.cumsum(0) < 0.7).sum()) + 1
    counts = torch.tensor([(row["output"] or [2])[0] for row in rows]).bincount(minlength=300)[order]
    wanted = 2000 * shares[:kept] / shares[:kept].sum()
    assert kept > 2 and counts[kept:].sum() == 0
    assert ((counts[:kept] - wanted).abs() < 4.5 * wanted.sqrt()).all()


@pytest.fixture(scope="module")
def talking_model(tmp_path_factory):
    folder = tokenizer_samples.write_model(tmp_path_factory.mktemp("chat"), template=TEMPLATE)
    return tiny.write_model(folder, vocab_size=700, num_hidden_layers=3)


def test_records_of_every_form_are_answered_from_their_prompts(tmp_path, talking_model):
    job, _ = adapted_job(tmp_path, talking_model)
    tokenizer = AutoTokenizer.from_pretrained(talking_model)
    tools = [{"type": "function", "function": {"name": "book", "parameters": {}}}]
    asked, earlier = [turn("user", "Lunch?")], [turn("user", "Hi"), turn("assistant", "Hello")]

    def chat(turns, **options):
        return tokenizer.apply_chat_template(turns, add_generation_prompt=True, **options)["input_ids"]

    plain = tokenizer("Lunch on")["input_ids"]
    cases = [
        ({"messages": asked, "id": 2**70}, chat(asked)),
        ({"messages": [*earlier, *asked, turn("assistant", "Yes")]}, chat(earlier + asked)),
        ({"messages": asked, "tools": tools}, chat(asked, tools=tools)),
        ({"conversations": [{"from": "human", "value": "Lunch?"}, {"from": "gpt", "value": "No"}]}, chat(asked)),
        ({"instruction": "Lunch?", "output": "Yes"}, chat(asked)),
        ({"instruction": "Lunch?", "system": "Be brief"}, chat([turn("system", "Be brief"), *asked])),
        ({"prompt": asked}, chat(asked)),
        ({"prompt": "Lunch?", "chosen": "Yes", "rejected": "No"}, chat(asked)),
        ({"prompt": "Lunch on", "completion": " Friday"}, plain),
        ({"prompt": "Lunch on"}, plain),
        ({"text": "Lunch on"}, plain),
        ({"input_ids": [*plain, 9, 9], "labels": [-100] * len(plain) + [9, 9]}, plain),
    ]
    rows = answers(job, [record for record, _ in cases] + [{"input_ids": ids} for _, ids in cases], "--max-tokens", 8)
    for (record, _), row, same in zip(cases, rows, rows[len(cases) :]):
        assert row["output"].strip() == same["output"].strip() == tokenizer.decode(same["output_ids"]).strip(), record
        assert all(row[name.replace("output", "expected_output")] == value for name, value in record.items())
    assert len({row["output"] for row in rows}) >= 5

    (tmp_path / "asked.csv").write_text("frage\nLunch?\n")
    named = {"data__columns__prompt": "frage", "data__columns__completion": "antwort", "data__as_chat": True}
    printed = job.run("sample", "--prompts", tmp_path / "asked.csv", "--max-tokens", 8, **named).stdout
    assert json.loads(printed) == {"frage": "Lunch?", "output": rows[0]["output"]}
    assert answers(job, [cases[0][0]], "--max-tokens", 8, **named) == rows[:1]


@pytest.mark.parametrize("ranks", [1, 3])
def test_eval_reports_exact_matches_and_writes_the_answers(tmp_path, talking_model, ranks):
    job = Job(tmp_path, {"model.path": talking_model, "output_dir": tmp_path / "run", "lora.rank": 16})
    days = {"Lunch?": "Monday", "Tea?": "Friday"}
    taught = [{"messages": [turn("user", question), turn("assistant", day)]} for question, day in days.items()]
    wrong = {"messages": [turn("user", "Tea?"), turn("assistant", "Never")]}
    job.settings.update({"data.path": write_jsonl(tmp_path / "train.jsonl", taught * 4), "data.eval_fraction": 0.25})
    job.train(train__steps=60, optimizer__learning_rate=0.01)
    test = write_jsonl(tmp_path / "test.jsonl", [*taught, wrong, taught[0], {"text": "no prompt"}])
    options = {"ranks": ranks, "hardware__stages": ranks, "eval_data__path": test}

    result = job.run("eval", "--generate", **options)
    report = json.loads(result.stdout)
    assert report["exact_match"] == 0.75 and report["exact_matches"] == {"test.jsonl": 0.75, "train.jsonl": 1}
    assert report["eval_loss"] == pytest.approx(json.loads(job.run("eval", **options).stdout)["eval_loss"], rel=1e-5)
    assert "1 examples are not answered" in result.stderr
    rows = [json.loads(line) for line in (tmp_path / "run/answers.jsonl").read_text().splitlines()]
    assert len(rows) == 6 and "Tea?" in rows[4]["prompt"]
    assert [rows[4][name] for name in ("expected", "output", "exact_match", "stopped")] == [
        "Never",
        "Friday",
        False,
        True,
    ]
    before = job.run(
        "eval", "--generate", "--no-adapter", "--max-tokens", 5, "--answers", tmp_path / "a.jsonl", **options
    )
    assert json.loads(before.stdout)["exact_match"] == 0 and len((tmp_path / "a.jsonl").read_text().splitlines()) == 6
    assert "would replace" in job.refusal("eval", "--generate", "--answers", test, eval_data__path=test)


def test_the_batch_shrinks_until_its_cache_fits(tmp_path):
    model = stopping_model(tmp_path, "llama")
    job = Job(tmp_path, {"model.path": model, "data.path": "absent", "hardware.memory_limit": "600MiB"})
    file = write_jsonl(tmp_path / "prompts.jsonl", random_prompts(*[3] * 40))
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": list(range(300))}))
    result = job.run("sample", "--no-adapter", "--prompts", file, "--max-tokens", 20000)
    assert len(result.stdout.splitlines()) == 40
    assert 1 < int(re.search(r"up to (\d+) at once", result.stderr)[1]) < 40


@needs_simulator
def test_a_cache_that_cannot_fit_is_refused_before_any_weights_load(tmp_path):
    job = Job(tmp_path, {"model.path": write_shape(tmp_path / "8b", "Llama-3.1-8B"), "data.path": "absent"})
    file = write_jsonl(tmp_path / "prompts.jsonl", random_prompts(3))
    assert "Lower --max-tokens" in job.refusal(
        "sample", "--no-adapter", "--prompts", file, "--max-tokens", 10**6, device="cuda"
    )


def test_bad_prompts_are_named(job, talking_model):
    def refusal(records, *flags):
        file = write_jsonl(job.folder / "prompts.jsonl", records)
        return job.refusal("sample", "--no-adapter", "--prompts", file, *flags, model__path=talking_model)

    assert "has no records" in refusal([])
    assert "record 2" in refusal([{"text": "Hi"}, {"colour": "red"}])
    assert "no turn before it" in refusal([{"messages": [turn("assistant", "Yes")]}])
    assert "prompt is empty" in refusal([{"input_ids": []}])
    assert "--raw does not go with" in refusal([{"text": "Hi"}], "--raw")
    assert "Add --generate" in job.refusal("eval", "--batch", 2)
