"""The templates of GLM, Qwen3.5, Gemma 4 and gpt-oss: what a model writes is trained, and what it is given is not."""

import json
import re

import pytest
from transformers import AutoTokenizer

import tokenizer_samples
from chats import TURNS, chat, chat_targets, ids_of, targets_of, turn
from editing import edited_json
from families import text_config
from harness import SHARED, needs_shared
from reference.files import write_jsonl

PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "Where"}}}
TOOLS = [{"type": "function", "function": {"name": "f", "description": "Rain", "parameters": PARAMETERS}}]
CALLS = [{"type": "function", "function": {"name": "f", "arguments": {"x": "y"}}, "id": "1"}]


def chats_with(reasoning_name):
    thought = {reasoning_name: "Why"}
    question, result = turn("user", "Q"), turn("tool", "Result", tool_call_id="1")
    calling = [question, turn("assistant", "Wait", tool_calls=CALLS), result, turn("assistant", "A")]
    return [
        {"messages": [*chat("Q", "A", "Q")["messages"], turn("assistant", "B", **thought)]},
        {"messages": [question, turn("assistant", "", tool_calls=CALLS, **thought)], "tools": TOOLS},
        {"messages": calling, "tools": TOOLS},
    ]


GLM_CALL = "<tool_call>f\n<arg_key>x</arg_key>\n<arg_value>y</arg_value>\n</tool_call><|observation|>"
QWEN_CALL = "<tool_call>\n<function=f>\n<parameter=x>\ny\n</parameter>\n</function>\n</tool_call><|im_end|>"
GEMMA_CALL = '<|tool_call>call:f{x:<|"|>y<|"|>}<tool_call|><|tool_response>'
GEMMA_THOUGHT = "<|channel>thought\nWhy\n<channel|>"
GPT_CALL = ' to=functions.f<|channel|>commentary json<|message|>{"x": "y"}<|call|>'
GPT_THOUGHT, FINAL = "<|channel|>analysis<|message|>Why<|end|><|start|>assistant", "<|channel|>final<|message|>"
QWEN_TARGETS = [
    ["A<|im_end|>", "Why\n</think>\n\nB<|im_end|>"],
    [f"Why\n</think>\n\n{QWEN_CALL}"],
    [f"Wait\n\n{QWEN_CALL}", "A<|im_end|>"],
]
TARGETS = {
    "GLM-4.5": [
        ["A<|user|>", "\n<think>Why</think>\nB<|user|>"],
        [f"\n<think>Why</think>\n{GLM_CALL}"],
        [f"Wait\n{GLM_CALL}", "A<|user|>"],
    ],
    "Qwen3.5": QWEN_TARGETS,
    "Qwen3.6": QWEN_TARGETS,
    "gemma-4-31B-it": [
        ["A<turn|>", f"{GEMMA_THOUGHT}B<turn|>"],
        [GEMMA_THOUGHT + GEMMA_CALL],
        [GEMMA_CALL, "WaitA<turn|>"],
    ],
    "gpt-oss": [
        [f"{FINAL}A", f"{GPT_THOUGHT}{FINAL}B<|return|>"],
        [GPT_THOUGHT + GPT_CALL],
        [GPT_CALL, f"{FINAL}A<|return|>"],
    ],
}


def with_real_template(folder, name, stops=()):
    model = tokenizer_samples.write_model(folder / "model")
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.chat_template = (SHARED / f"data/chat_templates/next/{name}.jinja").read_text()
    marks = re.findall(r'<\|[\w"]+\|?>|<\w+\|>|</?(?:think|tool_call)>', tokenizer.chat_template)
    tokenizer.add_tokens(sorted(set(marks)), special_tokens=True)
    tokenizer.save_pretrained(model)
    with edited_json(model / "config.json") as config:
        config["eos_token_id"] = tokenizer.convert_tokens_to_ids(list(stops))
    return model, tokenizer


@needs_shared
@pytest.mark.parametrize("name", TARGETS)
def test_reasoning_calls_and_answers_are_trained(job, tmp_path, name):
    closers = ["<|user|>", "<|observation|>", "<|user|>"] if name == "GLM-4.5" else []
    model, tokenizer = with_real_template(tmp_path, name, closers)
    dumped = job.dump(model__path=model, data__path=write_jsonl(tmp_path / "chats.jsonl", chats_with("reasoning")))
    meant = [
        ids_of(tokenizer, record) for record in chats_with("thinking" if name == "gpt-oss" else "reasoning_content")
    ]
    for ids, closer in zip(meant, closers):
        ids.append(tokenizer.convert_tokens_to_ids(closer))
    assert [example["input_ids"] for example in dumped] == meant
    assert [targets_of(tokenizer, example) for example in dumped] == TARGETS[name]


@needs_shared
def test_the_next_turns_token_ends_an_answer_only_if_the_model_stops_at_it(job, one_chat, tmp_path):
    model, _ = with_real_template(tmp_path, "GLM-4.5")
    assert "could not learn to stop" in job.refusal("data", model__path=model, data__path=one_chat)


@needs_shared
def test_gpt_oss_does_not_stop_at_the_end_of_its_reasoning(job, tmp_path):
    model, tokenizer = with_real_template(tmp_path, "gpt-oss")
    data = write_jsonl(tmp_path / "chats.jsonl", [chat("a", "b", "c", "d"), chats_with("thinking")[1]])
    output = job.train(model__path=model, data__path=data, train__max_length=1024)
    stops = json.loads((output / "adapter/generation_config.json").read_text())["eos_token_id"]
    assert set(tokenizer.convert_ids_to_tokens(stops)) == {"</s>", "<|return|>", "<|call|>"}


@pytest.mark.parametrize(
    ("family", "wrapper", "named"),
    [
        ("qwen3_5_text", "qwen3_5", "qwen class"),
        ("qwen3_5_text", None, "qwen class"),
        ("qwen3_5_moe_text", "qwen3_5_moe", "qwen class"),
        ("qwen3_moe", None, "qwen class"),
        ("gemma4_text", "gemma4", "gemma class"),
        ("ministral3", "mistral3", "llama class"),
        ("mixtral", None, "llama class"),
        ("glm4_moe", None, "qwen class"),
        ("gpt_oss", None, "qwen class"),
    ],
)
def test_a_family_takes_the_tokenizer_class_that_transformers_takes(job, tmp_path, family, wrapper, named):
    model = tokenizer_samples.write_model(tmp_path / "model", named, TURNS)
    config = text_config(family, vocab_size=1000).to_dict()
    (model / "config.json").write_text(
        json.dumps({"model_type": wrapper, "text_config": config} if wrapper else config)
    )
    assert chat_targets(
        job, model, [chat(" Lunch  on 12 May?", "\u0928\u092e\u0938\u094d\u0924\u0947, q\u0301  e\u0301.x\u0301y")]
    )
