"""Token ids equal those of transformers, and the targets are what the assistant says."""

import itertools
import json
import random
import shutil

import pytest
from transformers import AutoTokenizer

import tokenizer_samples
from harness import SHARED, needs_shared
from reference import tiny
from reference.files import IGNORED, write_jsonl

# Its terminator is the pad token and not EOS, and it writes BOS itself.
TURNS = (
    "{{ bos_token }}{% for m in messages %}<|open|>{{ m.role }}\n{{ m.content | trim }}<|close|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|open|>assistant\n{% endif %}"
)
BRACKETS = (
    "{% for m in messages %}{% if m.role == 'user' %}{{ bos_token }}[Q] {{ m.content }} [/Q]"
    "{% else %}{% generation %} {{ m.content }} {{ eos_token }}{% endgeneration %}{% endif %}{% endfor %}"
)
# It keeps the reasoning of the last turn only, and there always writes the block.
REASONING = """{% for m in messages %}{% set parts = m.content.split('</think>') %}<|open|>{{ m.role }}
{% if loop.last and m.role == 'assistant' %}<think>
{{ parts[0].replace('<think>', '').strip() if parts | length > 1 else '' }}
</think>
{% endif %}{{ parts[-1].strip() }}<|close|>
{% endfor %}{% if add_generation_prompt %}<|open|>assistant
{% endif %}"""


def chat(*texts):
    return {
        "messages": [
            {"role": role, "content": text} for role, text in zip(itertools.cycle(["user", "assistant"]), texts)
        ]
    }


def random_texts(count):
    chance = random.Random(0)
    pieces = [
        *"ab zq x'.,-09é中😀▁²٣ \t\n\r\x00\x1c\x85\xa0\u180e\u2003\u0301",
        *["  ", "'S", "'re", " meeting", "12345", "<l>", "<r>", "<|open|>", "<|ope", "\r\n", "Monday"],
    ]
    return ["".join(chance.choices(pieces, k=chance.randint(3, 40))) for _ in range(count)]


def targets_of(tokenizer, example):
    runs = itertools.groupby(example["labels"], lambda label: label != IGNORED)
    return [tokenizer.decode(list(labels)) for trained, labels in runs if trained]


def check_documents(job, model, texts):
    tokenizer = AutoTokenizer.from_pretrained(model)
    data = write_jsonl(job.folder / "texts.jsonl", [{"text": text} for text in texts])
    dumped = job.dump(model__path=model, data__path=data, train__max_length=100_000)
    assert len(dumped) == len(texts)
    for text, example in zip(texts, dumped):
        assert example["input_ids"] == example["labels"] == [*tokenizer.encode(text), tokenizer.eos_token_id], repr(
            text
        )


def chat_targets(job, model, chats, **options):
    """Also checks the ids."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    dumped = job.dump(model__path=model, data__path=write_jsonl(job.folder / "chats.jsonl", chats), **options)
    assert len(dumped) == len(chats)
    for record, example in zip(chats, dumped):
        ids = tokenizer.apply_chat_template(record["messages"], return_dict=True)["input_ids"]
        assert example["input_ids"] == ids[: options.get("train__max_length")]
    return [targets_of(tokenizer, example) for example in dumped]


@pytest.fixture
def chat_model(tmp_path):
    return lambda template, kind="split": tokenizer_samples.write_model(tmp_path / "chat", kind, template)


@pytest.mark.parametrize("kind", tokenizer_samples.KINDS)
def test_random_text_gets_the_ids_of_transformers(job, tmp_path, kind):
    check_documents(job, tokenizer_samples.write_model(tmp_path / "m", kind, odd_tokens=True), random_texts(1500))


def test_text_that_has_its_start_and_end_token_gets_no_second_one(job, chat_model):
    data = write_jsonl(job.folder / "texts.jsonl", [{"text": "Monday"}, {"text": "<s>Monday</s>"}])
    plain, wrapped = job.dump(model__path=chat_model(None), data__path=data)
    assert plain == wrapped


def test_each_answer_and_its_terminator_are_trained_and_nothing_else(job, chat_model):
    chats = [chat("yes", " yes\n", "assistant", "assistant"), chat("Hi", "", "é中", "a<|close|>b", "Unanswered")]
    assert chat_targets(job, chat_model(TURNS), chats) == [
        ["yes<|close|>", "assistant<|close|>"],
        ["<|close|>", "a<|close|>b<|close|>"],
    ]


@pytest.mark.parametrize("kind", ["sentencepiece", "llama class"])
def test_a_terminator_after_a_space_is_trained(job, chat_model, kind):
    [targets] = chat_targets(job, chat_model(BRACKETS, kind), [chat("One", "Monday", "Two", "Friday")])
    assert [target.strip() for target in targets] == ["Monday </s>", "Friday </s>"]


def test_only_what_survives_a_rewriting_template_is_trained(job, chat_model):
    chats = [chat("a", "<think>lost</think> first", "b", "<think>kept</think>second"), chat("a", "plain")]
    assert chat_targets(job, chat_model(REASONING), chats) == [
        ["first<|close|>", "<think>\nkept\n</think>\nsecond<|close|>"],
        ["plain<|close|>"],
    ]


def test_a_cut_answer_gets_no_terminator(job, chat_model):
    options = {"train__max_length": 40, "train__long_examples": "cut"}
    [[target]] = chat_targets(job, chat_model(TURNS), [chat("Go", "Monday " * 99)], **options)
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
    ],
)
def test_a_template_that_cannot_serve_is_refused(job, chat_model, template, message):
    data = write_jsonl(job.folder / "chats.jsonl", [chat("a", "b")])
    assert message in job.refusal("data", model__path=chat_model(template), data__path=data)


def test_chats_without_python_are_refused_with_the_remedy(job, chat_model):
    data = write_jsonl(job.folder / "chats.jsonl", [chat("a", "b")])
    assert "pip install jinja2" in job.refusal(
        model__path=chat_model(TURNS), data__path=data, env={"PPTRAIN_PYTHON": "false"}
    )


def test_the_adapter_comes_with_its_tokenizer_and_template(job, chat_model):
    output = job.train(
        model__path=chat_model(TURNS), data__path=write_jsonl(job.folder / "chats.jsonl", [chat("a", "b")])
    )
    assert AutoTokenizer.from_pretrained(output / "adapter").chat_template == TURNS


def real_tokenizer(folder, name):
    tiny.write_model(folder, vocab_size=52_000, num_hidden_layers=1)
    for file in (SHARED / "data/tokenizers" / name).glob("tokenizer*.json"):
        shutil.copyfile(file, folder / file.name)
    return folder


@needs_shared
@pytest.mark.parametrize("name", ["llama-2", "phi-2"])
def test_real_tokenizers_on_real_and_random_text(job, tmp_path, name):
    articles = [line for line in (SHARED / "data/datasets/wiki_demo.txt").read_text().splitlines() if line]
    check_documents(job, real_tokenizer(tmp_path / "m", name), articles[:60] + random_texts(500))


@needs_shared
@pytest.mark.parametrize(
    ("name", "terminator"),
    [
        ("Llama-2", "</s>"),
        ("Llama-3.1", "<|eot_id|>"),
        ("Mistral-v0.3", "</s>"),
        ("Phi-3.5", "<|end|>"),
        ("Gemma-3", "<end_of_turn>"),
        ("Qwen2.5", "<|im_end|>"),
        ("Qwen3", "<|im_end|>"),
    ],
)
def test_real_templates(job, tmp_path, name, terminator):
    model = real_tokenizer(tmp_path / "m", "llama-2")
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.add_tokens([terminator], special_tokens=True)
    tokenizer.chat_template = (SHARED / f"data/chat_templates/{name}.jinja").read_text()
    tokenizer.save_pretrained(model)
    lines = (SHARED / "data/datasets/openai_chat_gsm8k.jsonl").read_text().splitlines()[:40]
    turns = [json.loads(line)["messages"][1:] for line in lines]
    chats = [{"messages": one + other} for one, other in zip(turns[::2], turns[1::2])]
    for record, targets in zip(chats, chat_targets(job, model, chats)):
        assert all(target.endswith(terminator) for target in targets)
        answers = [message["content"].strip() for message in record["messages"][1::2]]
        assert [target[: -len(terminator)].strip() for target in targets] == answers
