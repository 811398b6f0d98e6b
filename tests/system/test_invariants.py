"""The layout changes the result only by rounding, and examples never affect each other."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from harness import DEVICES, needs_simulator
from reference import tiny
from reference.files import IGNORED, count_targets, read_metrics, write_jsonl

WEIGHTS = "adapter/adapter_model.safetensors"
# With a large epsilon, AdamW does not blow up the rounding of gradients that are nearly zero.
SMOOTH = {"optimizer__learning_rate": 0.01, "optimizer__epsilon": 0.01}


def numbers_of(output):
    return [row[key] for row in read_metrics(output) for key in ("loss", "grad_norm")]


def assert_same_run(one, other, rel):
    assert numbers_of(one) == pytest.approx(numbers_of(other), rel=rel)
    wanted = load_file(other / WEIGHTS)
    for name, tensor in load_file(one / WEIGHTS).items():
        assert (tensor - wanted[name]).norm() <= 10 * rel * wanted[name].norm(), name


def test_the_gradient_is_the_same_however_a_step_is_split(job, tmp_path):
    examples = [
        {"input_ids": list(range(61)), "labels": [IGNORED] * (61 - n) + list(range(n))}
        for n in (1, 60, 2, 33, 7, 59, 1, 20)
    ]
    options = {
        "data__path": write_jsonl(tmp_path / "uneven.jsonl", examples + examples[:3]),
        "train__examples_per_step": 8,
        **SMOOTH,
    }
    whole = job.train(hardware__micro_batch_tokens=1000, **options)
    assert [row["tokens"] for row in read_metrics(whole)] == [8 * 61, 3 * 61]
    assert_same_run(job.train(hardware__micro_batch_tokens=61, **options), whole, 1e-5)
    assert_same_run(job.train(hardware__micro_batch_tokens=130, ranks=4, hardware__stages=1, **options), whole, 1e-5)


@pytest.mark.parametrize("device", DEVICES)
def test_shuffling_dropout_and_initial_weights_follow_the_seed_alone(job, device):
    options = {"lora__dropout": 0.3, "train__epochs": 2, **SMOOTH}
    alone = job.train(**options)
    spread = job.train(
        device=device,
        ranks=4,
        hardware__stages=2,
        hardware__recompute="all",
        hardware__micro_batch_tokens=30,
        **options,
    )
    assert_same_run(spread, alone, 1e-5 if device == "cpu" else 1e-2)
    assert numbers_of(job.train(**{**options, "lora__dropout": 0.0})) != pytest.approx(numbers_of(alone), rel=1e-2)
    assert numbers_of(job.train(train__seed=1, **options)) != pytest.approx(numbers_of(alone), rel=1e-2)


def test_the_gradient_under_dropout_is_the_slope_of_the_loss(job, tmp_path):
    start = job.train(**SMOOTH) / "adapter"
    one_step = {"lora__init_from": start, "lora__dropout": 0.4, "train__steps": 1, "optimizer__clip_norm": 0}
    before = load_file(start / "adapter_model.safetensors")
    # With epsilon as large as the rate, and both far above the gradient, the step is minus the gradient.
    stepped = job.train(optimizer__learning_rate=1e4, optimizer__epsilon=1e4, **one_step)
    gradient = {name: before[name] - tensor for name, tensor in load_file(stepped / WEIGHTS).items()}
    for part in ("layers.0.self_attn.k_proj.lora_A", "layers.2.mlp.up_proj.lora_B", "layers.4.mlp.down_proj.lora_A"):
        name = next(name for name in before if part in name)
        slope = gradient[name].norm()
        losses = []
        for distance in (0.005, -0.005):
            save_file(
                {**before, name: before[name] + distance * gradient[name] / slope}, start / "adapter_model.safetensors"
            )
            losses.append(read_metrics(job.train(**one_step))[0]["loss"])
        assert (losses[0] - losses[1]) / 0.01 == pytest.approx(float(slope), rel=0.01)


@pytest.mark.parametrize("device", DEVICES)
def test_packed_examples_do_not_see_each_other(job, tmp_path, device):
    def summed_loss(*examples):
        output = job.train(
            device=device, data__path=write_jsonl(tmp_path / "some.jsonl", examples), hardware__micro_batch_tokens=128
        )
        return read_metrics(output)[0]["loss"] * count_targets(examples)

    def example(ids):
        return {"input_ids": list(ids), "labels": list(ids)}

    watched, one, other = example(range(5, 25)), example(range(100, 140)), example(range(200, 240))
    beside_one = summed_loss(one, watched) - summed_loss(one)
    assert beside_one == pytest.approx(summed_loss(other, watched) - summed_loss(other), rel=2e-6)
    assert beside_one == pytest.approx(summed_loss(watched), rel=2e-6 if device == "cpu" else 3e-3)


@pytest.mark.parametrize("rows", [1, 3])
def test_a_tiny_evaluation_set_works_on_four_stages(job, tmp_path, rows):
    held_out = write_jsonl(tmp_path / "eval.jsonl", tiny.random_examples(rows, 30, seed=3))
    alone, spread = (
        read_metrics(
            job.train(ranks=ranks, hardware__stages=ranks, eval_data__path=held_out, train__eval_every=1), "eval_loss"
        )
        for ranks in (1, 4)
    )
    assert [row["step"] for row in spread] == [0, 1, 2]
    assert [row["eval_loss"] for row in spread] == pytest.approx([row["eval_loss"] for row in alone], rel=1e-5)


def test_a_run_repeats_to_the_bit(job):
    first, *others = ((job.train(lora__dropout=0.1) / WEIGHTS).read_bytes() for _ in range(6))
    assert all(other == first for other in others)


@needs_simulator
def test_the_order_in_which_the_gpu_works_changes_no_bit(job):
    options = {
        "device": "cuda",
        "ranks": 3,
        "hardware__stages": 3,
        "hardware__micro_batch_tokens": 30,
        "train__examples_per_step": 8,
    }
    runs = [
        load_file(job.train(env={"GPUSIM_SEED": str(seed)}, train__epochs=2, **options) / WEIGHTS) for seed in (1, 2, 3)
    ]
    runs.append(load_file(job.train(hardware__transport="mpi", train__epochs=2, **options) / WEIGHTS))
    assert all(torch.equal(run[name], runs[0][name]) for run in runs for name in run)
