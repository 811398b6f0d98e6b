"""A field that changes what is trained is honoured or refused, and any other is named at start-up."""

import csv
import json

import pytest
from transformers import AutoTokenizer

from chats import REASONING, TURNS, chat, chat_targets, ids_of, targets_of, turn
from harness import Job
from reference.files import IGNORED, write_jsonl

ASKED = "<s><|open|>user\n{}<|close|>\n<|open|>assistant\n".format
PROMPT = "{% if add_generation_prompt %}<|open|>assistant\n{% endif %}"
CALLS = (
    "{% for m in messages %}<|open|>{{ m.role }}\n{{ m.content or '' }}"
    "{% for c in m.tool_calls %}[{{ c.function | tojson }}]{% endfor %}<|close|>\n{% endfor %}" + PROMPT
)
CALLING_TURN = "<|open|>assistant\n[{{ m.tool_calls[0].function | tojson }}]<|close|>\n"
SPEAKING_TURN = "<|open|>{{ m.role }}\n{{ m.content }}<|close|>\n"
TWO_ANSWERS = chat("Depth?", "Nine", "Sure?", "Ten")


@pytest.fixture(scope="module")
def tokenizer(chat_model):
    return AutoTokenizer.from_pretrained(chat_model)


@pytest.fixture
def job(tmp_path, chat_model):
    return Job(tmp_path, {"model.path": chat_model, "data.path": tmp_path / "records.jsonl"})


@pytest.fixture
def trained(job, tokenizer):
    """Each example's whole text, and its targets."""

    def texts(records, **options):
        write_jsonl(job.settings["data.path"], records)
        return [(tokenizer.decode(one["input_ids"]), targets_of(tokenizer, one)) for one in job.dump(**options)]

    return texts


def refusal(job, record, **options):
    write_jsonl(job.settings["data.path"], [record])
    return job.refusal("data", **options)


def template(job, source):
    (job.folder / "own.jinja").write_text(source)
    job.settings["data.chat_template"] = job.folder / "own.jinja"


def flagged(index, record=TWO_ANSWERS, **flags):
    return {"messages": [{**one, **flags} if i == index else one for i, one in enumerate(record["messages"])]}


def call(name, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def test_a_structured_form_wins_over_text_and_bare_tokens(job, chat_model, trained):
    sharegpt = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yo"}]
    records = [
        {"instruction": "Hi", "input": "", "output": "Yo", "text": "Q: Hi A: Yo"},
        {"text": "Greetings", "conversations": sharegpt},
        {"text": "Greetings", "messages": [], "query": "Hi", "response": "Yo"},
        {"input": "Hi", "output": "Yo", "input_ids": [5, 6]},
        {"messages": [turn("user", "Hi")], "response": "Yo"},
        {"input": [turn("user", "Hi")], "output": "Yo"},
    ]
    assert chat_targets(job, chat_model, records, [chat("Hi", "Yo")] * 6) == [["Yo<|close|>"]] * 6
    review = {"text": "Cold", "prompt": "Cold is\n", "completion": "bad"}
    assert trained([review]) == [("<s>Cold is\nbad</s>", ["bad</s>"])]
    assert trained([review], data__format="text")[0][0] == "<s>Cold</s>"
    assert "its answer looks like an answer" in refusal(job, {"text": "Cold", "question": "How?", "answer": "Cold"})


def test_pairs_win_over_messages_and_keep_their_whole_prompt(job, chat_model):
    good, bad = (chat("a", "b", "c", answer)["messages"] for answer in ("Yes", "No"))
    records = [
        {"prompt": "a", "messages": good, "chosen": good, "rejected": bad},
        {"messages": good[:3], "chosen": good[3], "rejected": bad[3]},
        {"messages": good, "chosen": "Yes", "rejected": "No", "text": "x"},
        {"messages": good[:2], "prompt": "c", "chosen": "Yes", "rejected": "No"},
        {"instruction": "c", "history": [["a", "b"]], "chosen": "Yes", "rejected": "No"},
        {"prompt": good[:2], "chosen": good[2:], "rejected": bad[2:]},
        {"messages": good, "rejected_response": "No"},
        {"messages": good, "rejected_messages": bad},
        {"query": "c", "history": good[:2], "response": "Yes", "rejected_response": "No"},
    ]
    targets = chat_targets(job, chat_model, records, [{"messages": good}, {"messages": bad}] * len(records))
    assert targets == [["Yes<|close|>"], ["No<|close|>"]] * len(records)


REFUSED = [
    ({**TWO_ANSWERS, "label": False}, "label"),
    ({"prompt": "1+1=", "completion": "3", "label": 0}, "label"),
    ({"instruction": "a", "output": "b", "Label": "False"}, "label"),
    ({"instruction": "a", "output": "b", "kto_tag": -1}, "kto_tag"),
    ({"input_ids": [5, 6], "label": False}, "label"),
    ({"text": "a", "label": False}, "label"),
    ({**TWO_ANSWERS, "rejected": True}, "rejected"),
    (flagged(1, label=False), "assistant.label"),
    ({**TWO_ANSWERS, "weight": 0}, "weight"),
    ({"text": "a", "sample_weight": "0.5"}, "sample_weight"),
    ({**TWO_ANSWERS, "completion_mask": [0, 1]}, "completion_mask"),
    ({**TWO_ANSWERS, "images": ["a.png"]}, "images"),
    ({"prompt": "a", "chosen": "b", "rejected": "c", "margin": 2}, "margin"),
    ({"instruction": "a", "input": "b", "Input": "c", "output": "d"}, "Input"),
    ({**TWO_ANSWERS, "system": "a", "system_prompt": "b"}, "system_prompt"),
    ({"prompt": "a", "completion": "b", "history": [["c", "d"]]}, "history"),
    ({"prompt": "a", "completion": "b", "context": ["c"]}, "context"),
    ({"input_ids": [5, 6, 7], "position_ids": [0, 1, 0]}, "position_ids"),
    ({"input_ids": [5, 6, 7], "mask": [True, False, False]}, "mask"),
    ({"input_ids": [5, 6, 7], "loss_mask": [0, 1]}, "loss_mask"),
    (flagged(1, loss_scale=2), "assistant.loss_scale"),
    (flagged(1, loss=True, masked=True), "assistant.masked"),
    (flagged(1, train_detail=[{"begin_offset": 0}]), "assistant.train_detail"),
    (flagged(0, train=True), "user.train"),
    (flagged(1, content=[{"type": "text", "text": "Nine", "train": False}]), "assistant.train"),
]


@pytest.mark.parametrize(("record", "field"), REFUSED, ids=[field for _, field in REFUSED])
def test_what_cannot_be_honoured_is_refused_until_it_is_ignored(job, record, field):
    assert f'data.ignore_fields = ["{field}"]' in refusal(job, record)
    assert f"Fields not used: {field}\n" in job.run("data", data__ignore_fields=[field]).stdout


def test_a_good_label_and_the_class_of_a_text_are_no_fault(trained):
    assert len(trained([{**TWO_ANSWERS, "label": True, "weight": 1, "images": []}, {"text": "a", "label": 0}])) == 2


def test_every_spelling_of_a_mask_is_honoured(job, chat_model):
    flags = [{"loss": False}, {"train": False}, {"training": "false"}, {"masked": True}, {"Weight": 0}]
    records = [flagged(1, **flag) for flag in [*flags, {"loss_weight": 0.0}, {"loss_scale": 0}, {"lossMask": 0}]]
    records.append(flagged(0, records[0], weight=0))
    assert chat_targets(job, chat_model, records) == [["Ten<|close|>"]] * 9

    tokens = [{"input_ids": [5, 6, 7, 8], name: [0, 0, 1, 1]} for name in ("completion_mask", "assistant_masks")]
    tokens.append({"input_ids": [5, 6, 7, 8], "labels": [5, IGNORED, 7, 8], "loss_mask": [False, True, True, True]})
    dumped = job.dump(data__path=write_jsonl(job.folder / "tokens.jsonl", tokens))
    assert [example["labels"] for example in dumped] == [[IGNORED, IGNORED, 7, 8]] * 3


def test_a_passage_is_in_the_prompt(job, chat_model, trained):
    records = [
        {"instruction": "Sum up", "context": "A tale", "response": "Short", "category": "summaries"},
        {"Instruction": "Sum up", "INPUT": "A tale", "output": "Short"},
        {"prompt": "Sum up\n\nA tale", "context": "A tale", "response": "Short"},
    ]
    assert chat_targets(job, chat_model, records, [chat("Sum up\n\nA tale", "Short")] * 3) == [["Short<|close|>"]] * 3
    plain = trained({"prompt": prompt, "input": "cat", "completion": "chat"} for prompt in ("French:\n", "French"))
    assert plain == [("<s>cat\n\nFrench:\nchat</s>", ["chat</s>"]), ("<s>French\n\ncat\nchat</s>", ["chat</s>"])]


def test_cells_that_hold_turns_are_read_as_turns(job, tokenizer):
    def table(spell):
        good, bad = (chat("a", answer)["messages"] for answer in ("Yes", "No"))
        with open(job.folder / "pairs.csv", "w") as file:
            csv.writer(file).writerows([["prompt", "chosen", "rejected"], ["a", spell(good), spell(bad)]])
        return job.folder / "pairs.csv"

    dumped = job.dump(data__path=table(json.dumps))
    assert [half["input_ids"] for half in dumped] == [ids_of(tokenizer, chat("a", one)) for one in ("Yes", "No")]
    assert "as Python prints it" in job.refusal("data", data__path=table(repr))


def test_each_run_says_its_form_its_objective_and_its_unused_fields(job):
    record = {**flagged(1, mood="calm"), "source": "x" * (1 << 20), "id": 7, "nothing": None}
    write_jsonl(job.settings["data.path"], [record])
    job.settings["data.cache_dir"] = job.folder / "cache"
    said = "records.jsonl: 1 x messages\n  Fields not used: assistant.mood, id, source\nObjective: supervised"
    assert said in job.run().stderr
    again = job.run("data").stdout
    assert "from the cache" in again and said in again
    write_jsonl(job.settings["data.path"], [{"prompt": "a", "chosen": "b", "rejected": "c"}])
    assert "1 x preference pairs\nObjective: DPO" in job.run("data", "--dump").stderr


THOUGHT = "<think>\nThree threes\n</think>\n\nNine"
REASONED = [
    *(
        flagged(1, chat("Legs?", "Nine"), **{name: "Three threes"})
        for name in ("reasoning_content", "thinking", "reasoning")
    ),
    chat("Legs?", [{"type": "thinking", "thinking": "Three threes"}, {"type": "text", "text": "Nine"}]),
    {"instruction": "Legs?", "output": "Nine", "reasoning": "Three threes"},
]


@pytest.mark.parametrize("field", ["reasoning_content", "thinking", None])
def test_reasoning_is_trained_under_the_name_that_the_template_reads(job, trained, field):
    block = f"{{% if m.{field} %}}<think>\n{{{{ m.{field} }}}}\n</think>\n\n{{% endif %}}{{{{ m.content"
    template(job, TURNS.replace("{{ m.content", block) if field else REASONING)
    expected = (THOUGHT if field else THOUGHT.replace("\n\n", "\n")) + "<|close|>"
    assert [targets for _, targets in trained(REASONED)] == [[expected]] * len(REASONED)


def test_reasoning_that_the_template_drops_is_refused_with_the_remedy(job, trained):
    assert 'data.reasoning = "inline"' in refusal(job, REASONED[0])
    assert (
        trained(REASONED, data__reasoning="inline")
        == [(f"{ASKED('Legs?')}{THOUGHT}<|close|>\n", [f"{THOUGHT}<|close|>"])] * 5
    )
    template(job, TURNS.replace("m.content", "m.content.split('</think>')[-1]"))
    for record in (REASONED[0], chat("Legs?", THOUGHT)):
        assert "the chat template drops the reasoning" in refusal(job, record)
        assert trained([record], data__reasoning="drop")[0][1] == ["Nine<|close|>"]


@pytest.mark.parametrize("as_chat", ["auto", True])
def test_text_that_has_been_through_the_template_gets_no_second_one(job, trained, as_chat):
    job.settings["data.as_chat"] = as_chat
    good, bad = ((f"{ASKED('Bird?')}{answer}<|close|>\n", [f"{answer}<|close|>"]) for answer in ("Wren", "Cod"))
    records = [
        {"prompt": ASKED("Bird?"), "completion": "Wren<|close|>\n"},
        {"instruction": ASKED("Bird?"), "output": "Wren<|close|>\n"},
        chat("Bird?", "Wren<|close|>\n"),
    ]
    assert trained(records) == [good] * 3
    assert trained([{"prompt": ASKED("Bird?"), "chosen": "Wren<|close|>\n", "rejected": "Cod<|close|>\n"}]) == [
        good,
        bad,
    ]
    assert [text for text, _ in trained([{"text": good[0]}, {"text": "End</s>\n"}])] == [good[0], "<s>End</s>\n"]
    for prompt in (ASKED("Bird?"), "[INST] Bird? [/INST]"):
        assert "a chat inside a chat" in refusal(job, chat(prompt, "Wren"))


def test_a_text_and_the_calls_after_it_are_one_turn(job, trained):
    template(job, CALLS)
    calls = [call("tide", port=port) for port in ("Ayr", "Rye")]
    results = [turn("tool", "low"), turn("tool", "high"), turn("assistant", "Both")]
    apart = [turn("tool_call", json.dumps(one["function"])) for one in calls]
    split, joined = trained(
        {"messages": [turn("user", "Tides?"), *middle, *results]}
        for middle in ([turn("assistant", "Wait"), *apart], [turn("assistant", "Wait", tool_calls=calls)])
    )
    assert split == joined and split[1] == [
        f"Wait[{apart[0]['content']}][{apart[1]['content']}]<|close|>",
        "Both<|close|>",
    ]
    assert "Mark them alike" in refusal(job, {"messages": [turn("user", "a"), turn("assistant", "b", loss=0), *apart]})
    template(job, CALLS.replace("in m.tool_calls", "in (m.tool_calls or [])[:1]"))
    assert "drops the tool calls after a turn's first" in refusal(job, {"messages": [turn("user", "a"), *apart]})


@pytest.mark.parametrize(
    "turns",
    [
        f"{{% if m.tool_calls %}}{CALLING_TURN}{{% endif %}}"
        f"{{% if m.content is not none %}}{SPEAKING_TURN}{{% endif %}}",
        f"{{% if m.content is none %}}{CALLING_TURN}{{% else %}}{SPEAKING_TURN}{{% endif %}}",
    ],
    ids=["both", "either"],
)
def test_a_null_beside_calls_reaches_the_template(job, tokenizer, trained, turns):
    source = f"{{% for m in messages %}}{turns}{{% endfor %}}{PROMPT}"
    template(job, source)
    tide = call("tide", port="Ayr")
    messages = [
        turn("user", "Tide?"),
        turn("assistant", None, tool_calls=[tide]),
        turn("tool", "low"),
        turn("assistant", "Low"),
    ]
    [(text, targets)] = trained([{"messages": messages}])
    # transformers 5.27 removes a null before rendering, with which these templates lose the calls or gain a turn.
    calling = f"<|open|>assistant\n[{json.dumps(tide['function'])}]<|close|>\n"
    before, after = (
        tokenizer.apply_chat_template(part, chat_template=source, tokenize=False)
        for part in (messages[:1], messages[2:])
    )
    assert text == before + calling + after
    assert targets == [f"[{json.dumps(tide['function'])}]<|close|>", "Low<|close|>"]


def test_a_long_integer_keeps_its_digits(job, trained):
    template(job, CALLS)
    number, track = 12345678901234567890123, call("track", parcel=[-98765432109876543210, 1e30, "7"])
    packed = {**track["function"], "arguments": json.dumps(track["function"]["arguments"])}
    records = [{"messages": [turn("user", "a"), turn("assistant", "", tool_calls=[one])]} for one in (track, packed)]
    records.append({"instruction": "a", "output": number})
    written = [f"[{json.dumps(track['function'])}]<|close|>"]
    assert [targets for _, targets in trained(records)] == [written, written, [f"{number}<|close|>"]]


def test_the_template_gets_the_arguments_of_the_config_and_of_the_record(job, trained):
    template(job, "{{ 'quick' if enable_thinking is false else 'slow' }} {{ style.tones | join if style }}" + TURNS)
    plain = chat("a", "b")
    records = [plain, *({**plain, "chat_template_kwargs": {"enable_thinking": on}} for on in (False, True))]

    def modes(**options):
        return [text.split("<s>")[0] for text, _ in trained(records, **options)]

    assert modes() == ["slow ", "quick ", "slow "]
    arguments = {"data__template_arguments__enable_thinking": False, "data__template_arguments__style__tones": [1, "x"]}
    assert modes(**arguments) == ["quick 1x", "quick 1x", "slow 1x"]
    assert "not used: template_arguments.thinks\n" in job.run("data", data__template_arguments__thinks=False).stdout
    assert "tools cannot be an argument" in refusal(job, {**plain, "chat_template_kwargs": {"tools": [1]}})


def test_evaluation_data_inherits_the_template_and_its_settings(job):
    template(job, "{{ greeting }}" + TURNS)
    record = {"system": "Be brief", "prompt": "a", "completion": "b"}
    write_jsonl(job.settings["data.path"], [record])
    job.settings.update({"data.as_chat": True, "data.system_turn": "merge", "data.template_arguments.greeting": "Hey"})
    job.settings["eval_data.path"] = write_jsonl(job.folder / "exam.jsonl", [record])
    merged = ASKED("Be brief\n\na")
    assert job.run("data").stdout.count(f"\nHey{merged}") == 2
    assert f"\n{merged}" in job.run("data", eval_data__chat_template="model").stdout
    assert f"\nHo{merged}" in job.run("data", eval_data__template_arguments__greeting="Ho").stdout


def test_two_training_templates_must_both_be_named(job, one_chat):
    (job.folder / "own.jinja").write_text("A" + TURNS)
    sets = f"--set=data=[{{path='{one_chat}', chat_template='{job.folder}/own.jinja'}}, {{path='{one_chat}'}}]"
    assert 'data.1.chat_template = "model"' in job.refusal("data", sets)
    job.run("data", sets, "--set=data.1.chat_template=model")
