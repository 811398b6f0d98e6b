"""Chats, templates for them, and what pptrain trains of them."""

import itertools

from transformers import AutoTokenizer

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
# A turn that calls tools has a terminator of its own.
TOOLS = (
    "{% if tools is not none %}Tools: {{ tools | tojson }}\n{% endif %}"
    "{% for m in messages %}<|open|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls %}call {{ call.function | tojson }}{% endfor %}"
    "{{ eos_token if 'tool_calls' in m else '<|close|>' }}\n{% endfor %}"
)


def turn(role, content, **others):
    return {"role": role, "content": content, **others}


def chat(*texts):
    return {"messages": [turn(role, text) for role, text in zip(itertools.cycle(["user", "assistant"]), texts)]}


def targets_of(tokenizer, example):
    runs = itertools.groupby(example["labels"], lambda label: label != IGNORED)
    return [tokenizer.decode(list(labels)) for trained, labels in runs if trained]


def ids_of(tokenizer, record):
    return tokenizer.apply_chat_template(record["messages"], tools=record.get("tools"), return_dict=True)["input_ids"]


def chat_targets(job, model, records, meant=None, **options):
    """Also checks the ids against those of the chats that are `meant`, by default the records themselves."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    dumped = job.dump(model__path=model, data__path=write_jsonl(job.folder / "chats.jsonl", records), **options)
    expected = [ids_of(tokenizer, record)[: options.get("train__max_length")] for record in meant or records]
    assert [example["input_ids"] for example in dumped] == expected
    return [targets_of(tokenizer, example) for example in dumped]
