"""Bad input ends all ranks with one message, and costs no earlier result."""

import json
import shutil

import pytest

from editing import edited_json, edited_tensors
from harness import DEVICES
from reference import tiny
from reference.files import IGNORED, write_jsonl

GOOD = '{"input_ids": [1, 2, 3]}\n'


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ('{"input_ids": [1, 2', "it is not JSON"),
        ("[1, 2]", "it is a JSON array"),
        ("[", "it is not JSON"),
        ('{"question": "a"}', "no field that pptrain knows"),
        ('{"input_ids": [1, 331]}', "input_ids[1] is 331"),
        ('{"input_ids": [1, "2"]}', 'input_ids[1] is "2"'),
        ('{"input_ids": [1, 2], "labels": [1]}', "labels has 1 entries"),
        ('{"input_ids": [1, 2], "labels": [1, -1]}', "labels[1] is -1"),
        ('{"text": 5}', "text must be a string"),
        ('{"text": "words"}', "has no tokenizer.json"),
        ('{"messages": [{"role": "judge", "content": "a"}]}', 'messages[0].role is "judge"'),
        ('{"messages": [{"role": "user"}]}', "messages[0].content must be a string"),
        ('{"messages": [{"role": "assistant", "content": "a", "weight": 0.5}]}', "messages[0].weight is 0.5"),
        ('{"messages": [{"role": "user", "content": "a"}], "tools": [{}]}', "tools[0].name must be a string"),
        ('{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', 'content[0] has the type "image"'),
        (
            '{"messages": [{"role": "assistant", "tool_calls": [{"name": "f", "arguments": "{"}]}]}',
            "messages[0].tool_calls[0].arguments is not JSON",
        ),
        ('{"system": "a", "messages": [{"role": "system", "content": "b"}]}', "system prompt both"),
        ('{"conversations": [{"from": "human"}]}', "conversations[0].value must be a string"),
        ('{"prompt": [], "chosen": [{"role": "judge"}], "rejected": "b"}', 'chosen[0].role is "judge"'),
        ('{"prompt": "a", "completion": "b", "label": false}', "its label is false"),
        ('{"instruction": "a", "reply": "b"}', 'output is missing. It has "instruction", "reply"'),
        ('{"role": "user", "content": "a"}', "no field that pptrain knows"),
        ('{"\\u001b[2J": 1}', 'It has "\\u001b[2J"'),
        (json.dumps(dict.fromkeys(range(4097))), "more than 4096 fields"),
        ("[" * 100_000, "nests more than 64 levels"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_record_is_named(job, tmp_path, record, message):
    path = tmp_path / "bad.jsonl"
    path.write_text(GOOD + "\n" + GOOD + record + "\n" + "also bad\n" * 500)
    error = job.refusal("data", data__path=path)
    assert f"{path}, record 3 (line 4): " in error
    assert message in error


def test_examples_without_targets_are_counted_and_a_set_of_them_is_refused_before_the_weights(
    job, tmp_path, weightless
):
    empty = {"input_ids": [1, 2, 3], "labels": [1, IGNORED, IGNORED]}
    some = write_jsonl(tmp_path / "some.jsonl", [empty, {"input_ids": [4, 5]}, empty])
    assert "2 of 3 examples left out" in job.run(data__path=some).stderr
    error = job.refusal(ranks=2, model__path=weightless, data__path=write_jsonl(tmp_path / "none.jsonl", [empty]))
    assert "none of its 1 records has a token to train" in error


def test_cutting_is_counted_and_refused_past_a_twentieth(job, tmp_path):
    data = write_jsonl(tmp_path / "long.jsonl", [{"input_ids": [7] * 11}] * 9 + [{"input_ids": [7] * 21}])
    assert (
        "1 of 10 examples cut at train.max_length, losing 5"
        in job.run("data", data__path=data, train__max_length=16).stdout
    )
    assert "5.5% of the targets" in job.refusal(data__path=data, train__max_length=15)
    assert len(job.dump(data__path=data, train__max_length=15, train__long_examples="cut")[-1]["labels"]) == 15


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lora__rnak": 3}, "Did you mean lora.rank"),
        ({"lora__targets": ["query"]}, "choose from q_proj"),
        ({"data__path": "absent.jsonl"}, "absent.jsonl"),
        ({"model__path": "/absent"}, "no folder /absent"),
        ({"hardware__stages": 6}, "only 5 layers"),
        ({"hardware__stages": 2}, "does not divide"),
        ({"hardware__micro_batch_tokens": 5}, "the longest example"),
        ({"hardware__memory_limit": "1MiB"}, "does not fit"),
        ({"model__precision": "bf16"}, "computes in fp32"),
        ({"output_dir": "/dev/null/out"}, "output_dir"),
    ],
)
def test_three_ranks_refuse_with_one_message(job, options, message):
    assert message in job.refusal(ranks=3, **options)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, '"mamba"'),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, '"dynamic"'),
        ({"attention_dropout": 0.1}, "attention_dropout"),
        ({"quantization_config": {}}, "already quantized"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"intermediate_size": 256}, "has the shape [192, 128]"),
        ({"num_hidden_layers": 4}, "model.layers.4"),
        ({"num_hidden_layers": 6}, "no tensor model.layers.5"),
    ],
)
def test_a_model_that_is_not_understood_is_refused(job, tmp_path, model, changes, message):
    copy = shutil.copytree(model, tmp_path / "changed")
    (copy / "config.json").write_text(json.dumps({**tiny.CONFIG, **changes}))
    assert message in job.refusal(model__path=copy)


def test_an_error_on_the_last_rank_alone_ends_all(job, tmp_path, model):
    copy = shutil.copytree(model, tmp_path / "cut")
    shard = copy / "model-3-of-3.safetensors"
    shard.write_bytes(shard.read_bytes()[:-100])
    error = job.refusal(ranks=2, hardware__stages=2, hardware__chunks=1, model__path=copy)
    assert "rank 1" in error and str(shard) in error and "Download it again" in error


@pytest.mark.parametrize("device", DEVICES)
def test_a_nan_in_the_weights_stops_the_run(job, tmp_path, device):
    broken = tiny.write_model(tmp_path / "nan")
    with edited_tensors(broken / "model.safetensors") as tensors:
        tensors["model.layers.1.mlp.up_proj.weight"][3, 5] = float("nan")
    assert "the loss at step 1 is not finite" in job.refusal(ranks=2, device=device, model__path=broken, status=1)
    assert not (job.output / "adapter").exists()


def test_a_starting_adapter_must_suit_the_config(job):
    start = job.train() / "adapter"
    assert "lora.rank differs" in job.refusal(lora__init_from=start, lora__rank=8)
    assert "lora.rank differs" in job.refusal("plan", lora__init_from=start, lora__rank=8)
    with edited_json(start / "adapter_config.json") as settings:
        settings["lora_bias"] = True
    assert "lora_bias" in job.refusal(lora__init_from=start)
