"""DPO equals its definition in PyTorch."""

import json
import math

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

from chats import chat, ids_of, targets_of, turn
from harness import DEVICES, PRECISIONS, SHARED, Job, needs_shared
from reference import peer
from reference.agreement import BOUNDS, write_random_adapter
from reference.files import read_metrics, write_jsonl

BETA = 0.05
PAIRS = [
    {"prompt": f"Day {i}: " + "lunch " * i, "chosen": "at noon " * (5 - i), "rejected": f"never on {i}th" * (1 + i % 2)}
    for i in range(5)
]


def dpo_loss(adapted, halves):
    def margins():
        likelihoods = torch.stack([-peer.summed_loss(adapted, [half]) for half in halves])
        return likelihoods[0::2] - likelihoods[1::2]

    with torch.no_grad(), adapted.disable_adapter():
        reference = margins()
    return -torch.nn.functional.logsigmoid(BETA * (margins() - reference)).mean()


@pytest.mark.parametrize(("ranks", "stages"), [(1, 1), (2, 2), (2, 1)])
@pytest.mark.parametrize("device", DEVICES)
def test_loss_and_gradients_equal_pytorch(tmp_path, chat_model, device, ranks, stages):
    adapted = write_random_adapter(tmp_path / "start", chat_model, "nf4")
    data = write_jsonl(tmp_path / "pairs.jsonl", PAIRS)
    # With these, AdamW's first step is the gradient itself, to a part in a thousand.
    as_sgd = {"learning_rate": 1e3, "epsilon": 1e3, "weight_decay": 0, "clip_norm": 1e9, "schedule": "constant"}
    job = Job(tmp_path, {f"optimizer.{key}": value for key, value in {**as_sgd, "warmup_steps": 0}.items()})
    job.settings.update(
        {"model.path": chat_model, "data.path": data, "eval_data.path": write_jsonl(tmp_path / "again.jsonl", PAIRS)}
    )
    job.settings.update({"lora.init_from": tmp_path / "start", "train.dpo_beta": BETA, "train.examples_per_step": 5})
    job.settings["train.dpo_reference"] = "base"
    loss = dpo_loss(adapted, job.dump())
    loss.backward()
    output = job.train(device=device, ranks=ranks, hardware__stages=stages, hardware__micro_batch_tokens=80)

    loss_bound, norm_bound, tensor_bound = BOUNDS[PRECISIONS[device]]
    [row] = read_metrics(output)
    assert loss.item() != pytest.approx(math.log(2), rel=1e-2)
    assert row["loss"] == pytest.approx(loss.item(), rel=loss_bound)
    assert read_metrics(output, "eval_loss")[0]["eval_loss"] == pytest.approx(loss.item(), rel=loss_bound)
    gradients = {name: weight.grad for name, weight in adapted.named_parameters() if weight.requires_grad}
    assert row["grad_norm"] == pytest.approx(math.hypot(*(g.norm() for g in gradients.values())), rel=norm_bound)
    start, end = (
        load_file(folder / "adapter_model.safetensors") for folder in (tmp_path / "start", output / "adapter")
    )
    for name, gradient in peft.get_peft_model_state_dict(adapted, gradients).items():
        assert (start[name] - end[name] - gradient).norm() < tensor_bound * gradient.norm()
    # The last evaluation reuses the reference of the first.
    peft.set_peft_model_state_dict(adapted, end)
    last = read_metrics(output, "eval_loss")[-1]["eval_loss"]
    assert last == pytest.approx(dpo_loss(adapted, job.dump()).item(), abs=loss_bound * loss.item())


def test_every_way_to_write_a_pair_gives_the_same_two_chats(job, chat_model):
    asked = [turn("user", "Hi")]
    good, bad = [turn("assistant", "Yes")], [turn("assistant", "No")]
    records = [
        {"prompt": "Hi", "chosen": "Yes", "rejected": "No"},
        {"instruction": "Hi", "input": "", "chosen": "Yes", "rejected": "No"},
        {"prompt": asked, "chosen": good, "rejected": bad},
        {"chosen": asked + good, "rejected": asked + bad},
        {"prompt": "Hi", "chosen": asked + good, "rejected": asked + bad},
        {
            "conversations": [{"from": "human", "value": "Hi"}],
            "chosen": {"from": "gpt", "value": "Yes"},
            "rejected": {"from": "gpt", "value": "No"},
        },
    ]
    tokenizer = AutoTokenizer.from_pretrained(chat_model)
    dumped = job.dump(model__path=chat_model, data__path=write_jsonl(job.folder / "pairs.jsonl", records))
    both = [ids_of(tokenizer, chat("Hi", answer)) for answer in ("Yes", "No")]
    assert [half["input_ids"] for half in dumped] == both * len(records)
    assert [targets_of(tokenizer, half) for half in dumped] == [["Yes<|close|>"], ["No<|close|>"]] * len(records)


def test_an_answer_of_several_turns_keeps_its_prompt(job, chat_model):
    whole = chat("Hi", "Who?", "Me", "Yes")
    record = {"prompt": "Hi", "chosen": whole["messages"][1:], "rejected": "No"}
    chosen, _ = job.dump(model__path=chat_model, data__path=write_jsonl(job.folder / "pairs.jsonl", [record]))
    assert chosen["input_ids"] == ids_of(AutoTokenizer.from_pretrained(chat_model), whole)


def test_pairs_do_not_mix_with_other_records(job, chat_model):
    data = write_jsonl(job.folder / "mixed.jsonl", [*PAIRS, chat("a", "b")])
    assert "mixes preference pairs" in job.refusal(model__path=chat_model, data__path=data)


@needs_shared
def test_real_pairs_start_from_a_loss_of_log_2(job, chat_model):
    data = SHARED / "data/datasets/dpo_en_demo.json"
    job.settings.update({"model.path": chat_model, "data.path": data, "train.max_length": 16384})
    tokenizer, dumped = AutoTokenizer.from_pretrained(chat_model), job.dump()
    answers = [
        record[half]["value"].strip() for record in json.loads(data.read_text()) for half in ("chosen", "rejected")
    ]
    assert [targets_of(tokenizer, half) for half in dumped] == [[answer + "<|close|>"] for answer in answers]
    first, second = read_metrics(job.train(train__steps=2, train__examples_per_step=1, optimizer__warmup_steps=0))
    assert first["loss"] == pytest.approx(math.log(2), rel=1e-6) and first["grad_norm"] > 0
    assert second["loss"] != first["loss"]
