"""Frozen matmuls in int8: they agree with exact ones, check themselves, and stay as chosen."""

import json
import re

import pytest
import torch

import memory_table
from editing import edited_tensors
from harness import DEVICES, PPTRAIN, Job
from memory_table import Case
from outputs import assert_identical, progress_of
from reference import tiny
from reference.agreement import PeftRun
from reference.files import read_metrics
from runs import killed_after, with_chance


@pytest.fixture(scope="module")
def exact(tmp_path_factory):
    folder = tmp_path_factory.mktemp("peft")
    return PeftRun(folder, tiny.write_model(folder / "model", num_hidden_layers=4), longest=100)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "layout", [{"hardware__chunks": 2}, {"hardware__mlp_tokens": 128, "hardware__expansion_size": "1KiB"}]
)
def test_int8_agrees_with_peft(tmp_path, exact, device, layout):
    job = Job(tmp_path, exact.settings)
    exact.check(job.train(ranks=2, device=device, model__matmul="int8", hardware__stages=2, **layout), "int8")
    assert {row["int8_share"] for row in read_metrics(job.output)} == {1}


@pytest.mark.parametrize("device", DEVICES)
def test_int8_with_dropout_is_close_to_exact(tmp_path, exact, device):
    job = Job(tmp_path, {**exact.settings, "lora.dropout": 0.3, "train.epochs": None, "train.steps": 1})
    wanted, got = read_metrics(job.train()), read_metrics(job.train(device=device, model__matmul="int8"))
    assert [row["grad_norm"] for row in got] == pytest.approx([row["grad_norm"] for row in wanted], rel=3e-2)
    assert "int8_share" not in wanted[0]


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Its widths are whole strips, so that a GPU folds its norms and keeps LoRA's factors in registers."""
    folder = tmp_path_factory.mktemp("wide")
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 4}
    return PeftRun(folder, tiny.write_model(folder / "model", num_hidden_layers=3, **sizes), longest=100)


def test_folded_norms_agree_with_peft_and_with_their_recomputation(tmp_path, wide):
    job = Job(tmp_path, {**wide.settings, "model.matmul": "int8", "hardware.stages": 2, "hardware.chunks": 1})
    kept = job.train(ranks=2, device="cuda", hardware__recompute="none")
    wide.check(kept, "int8")
    assert progress_of(kept)["in_8_bits"] == [1] * 2 * (3 * 4 + 1)
    assert_identical(job.train(ranks=2, device="cuda", hardware__recompute="all"), kept)


@pytest.mark.parametrize(
    "adapter",
    [
        {"lora.dropout": 0.3, "hardware.mlp_tokens": 128},
        {"lora.rank": 32, "lora.dropout": 0.1, "lora.targets": ["v_proj", "up_proj", "down_proj"]},
        {"lora.dora": True, "lora.targets": ["q_proj", "v_proj", "o_proj"]},
    ],
)
def test_any_adapter_passes_the_folded_norms(tmp_path, wide, adapter):
    settings = {key: value for key, value in wide.settings.items() if not key.startswith("lora.")}
    job = Job(
        tmp_path, {**settings, "train.epochs": None, "train.steps": 2, "optimizer.learning_rate": 0.01, **adapter}
    )
    wanted, got = read_metrics(job.train()), read_metrics(job.train(device="cuda", model__matmul="int8"))
    assert [row["grad_norm"] for row in got] == pytest.approx([row["grad_norm"] for row in wanted], rel=3e-2)


def with_outliers(folder):
    """As in Llama 3 70B, a few input channels of early layers have weights hundreds of times the others."""
    model = tiny.write_model(folder, num_hidden_layers=3)
    with edited_tensors(model / "model.safetensors") as tensors:
        tensors["model.layers.1.self_attn.v_proj.weight"][:, 5] = 30 * torch.linspace(-1, 1, 64).sign()
        tensors["model.layers.1.input_layernorm.weight"][5] = 1e-3
    return model


@pytest.mark.parametrize("device", DEVICES)
def test_a_matmul_with_outliers_stays_exact_and_no_other(job, tmp_path, device):
    job.settings["model.path"] = with_outliers(tmp_path / "outliers")
    wanted = read_metrics(job.train())
    printed = job.run(ranks=3, device=device, model__matmul="int8").stderr
    assert "Left exact: layer 1 qkv forward" in printed
    choice = progress_of(job.output)["in_8_bits"]
    assert {index for index, chosen in enumerate(choice) if not chosen} <= {8, 9}
    for row, other in zip(read_metrics(job.output), wanted):
        assert row["loss"] == pytest.approx(other["loss"], rel=5e-3)
        assert row["int8_share"] == pytest.approx(1 - choice.count(0) * 256 / (6 * (256 + 128 + 384 + 192)), abs=1e-4)


def test_the_choice_is_stored_with_the_run(job, tmp_path):
    with_chance(job, 6).settings["model.path"] = with_outliers(tmp_path / "outliers")
    unbroken = job.train(model__matmul="int8")
    job.run(model__matmul="int8", status=-9, **killed_after(2))
    assert "model.matmul was int8, and is now exact" in job.refusal(output_dir=job.output, model__matmul="exact")
    assert "Matmuls:" not in job.run(output_dir=job.output, model__matmul="auto").stderr
    assert_identical(job.output, unbroken)


@pytest.mark.parametrize("device", DEVICES)
def test_the_head_runs_in_int8_whatever_its_rows_have_in_common(job, tmp_path, device):
    job.settings["model.path"] = model = tiny.write_model(tmp_path / "model", "float32", num_hidden_layers=1)
    with edited_tensors(model / "model.safetensors") as tensors:
        tensors["lm_head.weight"] += torch.linspace(-0.6, 0.6, tensors["lm_head.weight"].shape[1])
    printed = job.run(device=device, model__matmul="int8").stderr
    assert re.search(r"The head is in int8 \S+ forward and in int8 \S+ backward", printed)


def test_the_head_stays_exact_where_its_codes_would_cost_time():
    def head(*case):
        return memory_table.plan(PPTRAIN, Case(*case))["head_matmul"]

    assert head("Llama-3.1-8B", "nf4", 16, 2048, "h100") == "int8"
    assert head("Llama-3.1-70B", "nf4", 16, 4096, "2xrtx4090") == "exact"


def test_auto_takes_int8_where_it_is_faster(job):
    def arithmetic(*case):
        return memory_table.plan(PPTRAIN, Case(*case))["matmul"]

    assert arithmetic("Llama-3.1-70B", "nf4", 16, 2048, "2xrtx4090") == "int8"
    assert arithmetic("Llama-3.1-8B", "nf4", 16, 2048, "h100") == "int8"
    assert arithmetic("SmolLM2-360M", "nf4", 16, 2048, "h200") == "exact"
    assert arithmetic("Llama-3.1-8B", "none", 16, 2048, "h100") == "exact"
    assert json.loads(job.run("plan", "--json", "--gpus", "rtx4090").stdout)["matmul"] == "exact"
    assert "needs quantized weights" in job.refusal(model__matmul="int8", model__quantization="none")
