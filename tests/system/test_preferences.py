"""DPO equals its definition in PyTorch."""

import json
import math
import shutil

import h5py
import numpy as np
import peft
import pytest
import torch
import xxhash
from safetensors.torch import load_file
from transformers import AutoTokenizer

from chats import chat, ids_of, targets_of, turn
from harness import DEVICES, PRECISIONS, SHARED, Job, needs_shared
from outputs import assert_identical, checkpoints, progress_of
from reference import peer
from reference.agreement import BOUNDS, write_random_adapter
from reference.files import read_metrics, write_jsonl
from runs import killed_after

BETA = 0.05
PAIRS = [
    {"prompt": f"Day {i}: " + "lunch " * i, "chosen": "at noon " * (5 - i), "rejected": f"never on {i}th" * (1 + i % 2)}
    for i in range(5)
]


def dpo_figures(adapted, halves):
    def likelihoods():
        return torch.stack([-peer.summed_loss(adapted, [half]) for half in halves]).view(-1, 2)

    with torch.no_grad(), adapted.disable_adapter():
        reference = likelihoods()
    own = likelihoods()
    chosen, rejected = (BETA * (own - reference)).T
    return {
        "loss": -torch.nn.functional.logsigmoid(chosen - rejected).mean(),
        "reward_accuracy": (chosen > rejected).float().mean(),
        "reward_margin": (chosen - rejected).mean(),
        "chosen_logp": own[:, 0].mean(),
        "rejected_logp": own[:, 1].mean(),
    }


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
    figures = dpo_figures(adapted, job.dump())
    loss = figures["loss"]
    loss.backward()
    output = job.train(device=device, ranks=ranks, hardware__stages=stages, hardware__micro_batch_tokens=80)

    loss_bound, norm_bound, tensor_bound = BOUNDS[PRECISIONS[device]]
    [row] = read_metrics(output)
    assert loss.item() != pytest.approx(math.log(2), rel=1e-2)
    assert row["loss"] == pytest.approx(loss.item(), rel=loss_bound)
    assert read_metrics(output, "eval_loss")[0]["eval_loss"] == pytest.approx(loss.item(), rel=loss_bound)
    for name, wanted in figures.items() if device == "cpu" else ():
        assert row[name] == pytest.approx(wanted.item(), rel=1e-3)
        assert read_metrics(output, "eval_loss")[0][f"eval_{name}"] == pytest.approx(wanted.item(), rel=1e-3)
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
    assert last == pytest.approx(dpo_figures(adapted, job.dump())["loss"].item(), abs=loss_bound * loss.item())


def test_pairs_get_one_epoch_at_a_low_rate(tmp_path, chat_model):
    job = Job(tmp_path, {"model.path": chat_model, "data.path": write_jsonl(tmp_path / "pairs.jsonl", PAIRS)})
    rows = read_metrics(job.train(train__epochs=None, optimizer__learning_rate=None))
    assert rows[-1]["epoch"] == 1 and max(row["learning_rate"] for row in rows) == 1e-5


def test_the_reference_is_worked_out_once_and_kept_in_the_checkpoint(tmp_path, chat_model):
    settings = {"model.path": chat_model, "data.path": write_jsonl(tmp_path / "pairs.jsonl", PAIRS)}
    job = Job(tmp_path, {**settings, "train.examples_per_step": 2, "train.epochs": 2})
    unbroken = job.train(ranks=2)
    assert "Reward accuracy" in (unbroken / "report.html").read_text()
    job.run(ranks=2, status=137, **killed_after(3))
    output, forged = job.output, shutil.copytree(job.output, tmp_path / "forged", ignore=lambda *_: [".claim"])
    assert_identical(job.train(ranks=2, output_dir=output), unbroken)

    # With one more on each chosen answer's stored loss, the second epoch's margins grow by beta.
    progress = progress_of(forged)
    progress["reference_losses"] = [loss + (i + 1) % 2 for i, loss in enumerate(progress["reference_losses"])]
    with h5py.File(checkpoints(forged)[-1], "r+") as file:
        text = json.dumps(progress).encode()
        del file["progress"]
        file["progress"] = np.bytes_(text)
        file["progress"].attrs["xxh128"] = np.bytes_(xxhash.xxh128_hexdigest(text))
    margins = [read_metrics(folder)[3]["reward_margin"] for folder in (unbroken, job.train(output_dir=forged))]
    assert margins[1] - margins[0] == pytest.approx(0.1, abs=1e-3)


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
