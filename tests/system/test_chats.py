"""A chat gets the ids of apply_chat_template, and the targets are what the assistant says."""

import json

import pytest
from transformers import AutoTokenizer

import tokenizer_samples
from chats import BRACKETS, REASONING, TOOLS, TURNS, chat, chat_targets, ids_of, targets_of, turn
from harness import SHARED, needs_shared
from reference.files import write_jsonl

WEATHER = {"name": "weather", "parameters": {"type": "object", "properties": {"where": {}, "days": {}}}}
CALL = {"name": "weather", "arguments": {"where": "Köln", "days": 1.5}}  # its keys are not in sorted order


def function(body):
    return {"type": "function", "function": body}


TOOL_CHAT = {
    "messages": [
        turn("system", "Be brief"),
        turn("user", "Rain?"),
        turn("assistant", "", tool_calls=[function(CALL)]),
        turn("tool", '{"rain": true}'),
        turn("assistant", "Yes"),
    ],
    "tools": [function(WEATHER)],
}


@pytest.fixture
def with_template(tmp_path):
    return lambda template, kind="split": tokenizer_samples.write_model(tmp_path / "chat", kind, template)


def test_each_answer_and_its_terminator_are_trained_and_nothing_else(job, with_template):
    chats = [chat("yes", " yes\n", "assistant", "assistant"), chat("Hi", "", "é中", "a<|close|>b", "Unanswered")]
    assert chat_targets(job, with_template(TURNS), chats) == [
        ["yes<|close|>", "assistant<|close|>"],
        ["<|close|>", "a<|close|>b<|close|>"],
    ]


@pytest.mark.parametrize("kind", ["sentencepiece", "llama class"])
def test_a_terminator_after_a_space_is_trained(job, with_template, kind):
    [targets] = chat_targets(job, with_template(BRACKETS, kind), [chat("One", "Monday", "Two", "Friday")])
    assert [target.strip() for target in targets] == ["Monday </s>", "Friday </s>"]


def test_only_what_survives_a_rewriting_template_is_trained(job, with_template):
    chats = [chat("a", "<think>lost</think> first", "b", "<think>kept</think>second"), chat("a", "plain")]
    assert chat_targets(job, with_template(REASONING), chats) == [
        ["first<|close|>", "<think>\nkept\n</think>\nsecond<|close|>"],
        ["plain<|close|>"],
    ]


def test_a_cut_answer_gets_no_terminator(job, with_template):
    options = {"train__max_length": 40, "train__long_examples": "cut"}
    [[target]] = chat_targets(job, with_template(TURNS), [chat("Go", "Monday " * 99)], **options)
    assert target.startswith("Monday") and "<|close|>" not in target


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "no chat template"),
        ("{% for m in messages %}{{ m.content }}\n{% endfor %}", "could not learn to stop"),
        (
            "{{ raise_exception('Roles must alternate') }}",
            "record 1: the model's chat template says: Roles must alternate",
        ),
        ("{% for %}", "line 1 of the model's chat template"),
        ("{{ messages.__class__.__mro__[1] }}", "unsafe"),
        ("{% for m in messages %}{% if m.role.__class__ %}{% endif %}{% endfor %}{{ ''.__class__.__mro__ }}", "unsafe"),
        ("{% if ''.format('') %}{% endif %}{{ '{0.__class__.__mro__}'.format(messages) }}", "unsafe"),
        ("{{ messages[0].pop('role') }}", "unsafe"),
    ],
)
def test_a_template_that_cannot_serve_is_refused(job, one_chat, with_template, template, message):
    assert message in job.refusal("data", model__path=with_template(template), data__path=one_chat)


def test_chats_without_python_are_refused_with_the_remedy(job, one_chat, with_template):
    assert "pip install jinja2" in job.refusal(
        model__path=with_template(TURNS), data__path=one_chat, env={"PPTRAIN_PYTHON": "false"}
    )


def test_the_adapter_comes_with_its_tokenizer_and_template(job, one_chat, with_template):
    output = job.train(model__path=with_template(TURNS), data__path=one_chat)
    assert AutoTokenizer.from_pretrained(output / "adapter").chat_template == TURNS


def test_every_spelling_of_a_chat_with_tools_gives_the_same_example(job, with_template):
    system, question, _, result, answer = TOOL_CHAT["messages"]
    packed = {**CALL, "arguments": json.dumps(CALL["arguments"])}
    in_parts = turn("user", [{"type": "text", "text": "Ra"}, {"type": "text", "text": "in?"}], tool_calls=None)
    openai = [system, in_parts, turn("assistant", None, tool_calls=[{"id": "1", **function(packed)}]), result, answer]
    legacy = [{**system, "role": "developer"}, question, {"role": "assistant", "function_call": packed}]
    mistral = [{"role": "user", "text": "Rain?"}, {"role": "assistant", "tool_calls": [function(packed)]}]
    sharegpt = {"human": "Rain?", "function_call": json.dumps(CALL), "observation": result["content"], "GPT": "Yes"}
    records = [
        TOOL_CHAT,
        {"messages": openai, "tools": [function(WEATHER)], "system": None},
        {"messages": [*legacy, {**result, "role": "function"}, answer], "functions": [WEATHER]},
        {
            "interactions": [*mistral, result, answer],
            "available_tools": [function(WEATHER)],
            "system_prompt": "Be brief",
        },
        {
            "conversations": [{"from": role, "value": text} for role, text in sharegpt.items()],
            "system": "Be brief",
            "tools": json.dumps([WEATHER]),
        },
    ]
    trained = [f"call {json.dumps(CALL, ensure_ascii=False)}</s>", "Yes<|close|>"]
    assert chat_targets(job, with_template(TOOLS), records, [TOOL_CHAT] * 5) == [trained] * 5


def test_text_and_several_calls_in_one_turn_are_one_answer(job, with_template):
    calls = [function({"name": name, "arguments": {"x": "</s>"}}) for name in "fg"]
    record = {"messages": [turn("user", "Go"), turn("assistant", "First:", tool_calls=calls)]}
    written = "".join(f"call {json.dumps(call['function'])}" for call in calls)
    assert chat_targets(job, with_template(TOOLS), [record]) == [[f"First:{written}</s>"]]


def test_calls_that_the_template_numbers_are_found(job, with_template):
    model = with_template(TOOLS.replace("{{ m.content }}", "{{ m.content }}{{ loop.index if m.tool_calls }}"))
    [[call, _]] = chat_targets(job, model, [TOOL_CHAT])
    assert call.startswith("3call {")


def test_chats_with_tools_take_the_template_for_tools(job, with_template):
    model = with_template([{"name": "default", "template": TURNS}, {"name": "tool_use", "template": TOOLS}])
    plain, calling = chat_targets(job, model, [chat("a", "b"), TOOL_CHAT])
    assert plain == ["b<|close|>"] and calling[0].startswith("call ")


def test_the_record_and_the_config_choose_what_is_trained(job, with_template):
    model, three = with_template(TURNS), chat("a", "one", "b", "two", "c", "three")
    weighted = json.loads(json.dumps(three))
    weighted["messages"][1]["weight"], weighted["messages"][3]["weight"] = 1, 0.0
    records = [three, weighted, {**three, "only_last": True}]
    one, two, last = (f"{text}<|close|>" for text in ("one", "two", "three"))
    assert chat_targets(job, model, records) == [[one, two, last], [one, last], [last]]
    assert chat_targets(job, model, records, data__train_on="last") == [[last]] * 3
    [whole], around = chat_targets(job, model, records[:2], data__train_on="all")
    assert whole.startswith("<s><|open|>user") and around == whole.split(two)


def without(role):
    return TOOLS.replace("in messages", f"in messages if m.role != '{role}'")


@pytest.mark.parametrize(
    ("template", "lost"),
    [
        (without("system"), 'system prompt. Put it into the first user turn with data.system_turn = "merge"'),
        (without("tool"), "tool results"),
        (TOOLS.replace("tools | tojson", "'some'"), "tools. "),
        (TOOLS.replace("call.function | tojson", "''"), "tool calls"),
    ],
)
def test_a_template_that_drops_input_is_refused(job, with_template, template, lost):
    data = write_jsonl(job.folder / "chats.jsonl", [chat("a", "b"), TOOL_CHAT])
    error = job.refusal("data", model__path=with_template(template), data__path=data)
    assert f"record 2: the chat template silently drops the {lost}" in error


def test_a_system_prompt_can_join_the_first_user_turn(job, with_template):
    records, meant = [{**chat("a", "b"), "system": "Be brief"}], [chat("Be brief\n\na", "b")]
    model = with_template(without("system"))
    assert chat_targets(job, model, records, meant, data__system_turn="merge") == [["b<|close|>"]]


def test_another_template_is_used_and_saved_with_the_adapter(job, one_chat, with_template, tmp_path):
    (tmp_path / "own.jinja").write_bytes(("\ufeff" + TURNS.replace("\n", "\r\n")).encode())
    options = {
        "model__path": with_template(BRACKETS),
        "data__path": one_chat,
        "data__chat_template": tmp_path / "own.jinja",
    }
    saved = AutoTokenizer.from_pretrained(job.train(**options) / "adapter")
    assert saved.chat_template == TURNS
    assert job.dump(**options)[0]["input_ids"] == ids_of(saved, chat("a", "b"))


def test_a_run_keeps_the_date_that_its_template_was_first_given(job, one_chat, with_template):
    options = {"model__path": with_template("{{ strftime_now('%d %b %Y') }}" + TURNS), "data__path": one_chat}
    # These two zones never have the same date.
    job.run(env={"TZ": "WEST+12"}, **options)
    output = job.output
    assert "already finished" in job.run(env={"TZ": "EAST-14"}, output_dir=output, **options).stderr
    west, east = (job.run("data", "--dump", env={"TZ": zone}, **options).stdout for zone in ("WEST+12", "EAST-14"))
    assert west != east


def shared_chats():
    """The outside chat data sets in the order of their names, as transformers takes them."""
    roles = {"human": "user", "gpt": "assistant", "observation": "tool"}
    folder = SHARED / "data/datasets"

    def from_sharegpt(record):
        messages, calls = [], 0
        for entry in record["conversations"]:
            calls += entry["from"] == "function_call"
            if entry["from"] == "function_call":
                call = {**function(json.loads(entry["value"])), "id": f"call{calls:05}"}
                messages.append(turn("assistant", "", tool_calls=[call]))
            else:
                link = {"tool_call_id": f"call{calls:05}"} if entry["from"] == "observation" else {}
                messages.append(turn(roles[entry["from"]], entry["value"], **link))
        return {"messages": messages, "tools": [*map(function, json.loads(record.get("tools", "[]")))] or None}

    yield from map(from_sharegpt, json.loads((folder / "glaive_toolcall_en_demo.json").read_text()))
    for record in json.loads((folder / "identity.json").read_text()):
        yield chat("\n\n".join(filter(None, [record["instruction"], record["input"]])), record["output"])
    for name in ("openai_chat_gsm8k.jsonl", "openai_toolcall_stock.jsonl"):
        for record in map(json.loads, (folder / name).read_text().splitlines()):
            for call in record["messages"][-1].get("tool_calls", []):
                call["function"]["arguments"] = json.loads(call["function"]["arguments"])
                record["messages"][-1]["content"] = ""
            yield record
    yield from_sharegpt(json.loads((folder / "sharegpt_conversation.json").read_text()))


def is_shown_whole(tokenizer, record):
    try:
        text = tokenizer.apply_chat_template(record["messages"], tools=record.get("tools"), tokenize=False)
    except Exception:
        return False
    needed = [message["content"].strip() for message in record["messages"] if message["role"] == "system"]
    return all(
        part in text for part in needed + [tool["function"]["description"] for tool in record.get("tools") or []]
    )


def spoken(message, template):
    """An assistant turn as the template's family writes it."""
    if "tool_calls" not in message:
        return message["content"].strip()
    [call] = message["tool_calls"]
    name, arguments = call["function"]["name"], call["function"]["arguments"]
    if template.startswith("Qwen"):
        return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"
    if template.startswith("Mistral"):
        return "[TOOL_CALLS] " + json.dumps([{**call["function"], "id": call["id"]}], ensure_ascii=False)
    return json.dumps({"name": name, "parameters": arguments}, ensure_ascii=False)


@needs_shared
@pytest.mark.parametrize(
    ("name", "terminator", "usable"),
    [
        ("Gemma-2", "<end_of_turn>", 201),
        ("Gemma-3", "<end_of_turn>", 650),
        ("Llama-2", "</s>", 650),
        ("Llama-3.1", "<|eot_id|>", 927),
        ("Mistral-v0.3", "</s>", 392),
        ("Phi-3.5", "<|end|>", 650),
        ("Qwen2.5", "<|im_end|>", 927),
        ("Qwen3", "<|im_end|>", 927),
        ("Qwen3-training", "<|im_end|>", 927),
    ],
)
def test_real_templates_on_real_chats(job, tmp_path, name, terminator, usable):
    model = tokenizer_samples.write_shared(tmp_path / "m", "llama-2")
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.add_tokens([terminator, "[/INST]", "[TOOL_CALLS]"], special_tokens=True)
    tokenizer.chat_template = (SHARED / f"data/chat_templates/{name}.jinja").read_text()
    tokenizer.save_pretrained(model)
    options = {"data__bad_records": "skip", "data__cache_dir": tmp_path, "train__max_length": 100_000}
    dumped = job.dump(model__path=model, data__path=SHARED / "data/datasets/[!d]*.json*", **options)  # no DPO
    records = [record for record in shared_chats() if is_shown_whole(tokenizer, record)]
    assert len(dumped) == len(records) == usable
    for record, example in zip(records, dumped):
        assert example["input_ids"] == ids_of(tokenizer, record)
        targets = targets_of(tokenizer, example)
        assert all(target.endswith(terminator) for target in targets)
        answers = [spoken(message, name) for message in record["messages"] if message["role"] == "assistant"]
        assert [target[: -len(terminator)].strip() for target in targets] == answers
