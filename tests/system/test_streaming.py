"""Frozen weights that wait in host memory give the same bits as those on the card."""

import json
import re

import pytest

import memory_table
from families import write_family
from harness import PPTRAIN, WORKSPACE, needs_simulator, the_error
from memory_table import Case
from outputs import assert_identical
from reference import tiny
from reference.shapes import write_shape


def plan(case, *options):
    return memory_table.plan(PPTRAIN, case, *options)


@pytest.mark.parametrize(
    ("model", "gpus"),
    [
        ("Llama-3.1-70B", "1x24GiB"),
        ("Llama-3.1-70B", "2x12GiB"),
        ("gpt-oss-120b", "1x24GiB"),
        ("Qwen3-235B-A22B", "2x24GiB"),
    ],
)
def test_the_promised_jobs_fit_only_if_they_stream(model, gpus):
    case = Case(model, "nf4", 16, 2048, gpus)
    assert not plan(case)["fits"]
    planned = plan(case._replace(offload_weights="auto"))
    assert planned["fits"] and planned["replicas"] == 1
    for stage in planned["stages"]:
        assert 0 < stage["streamed_bytes"] < stage["host_bytes"] and stage["streamed_layers"] < stage["layer_count"]
        assert 0 <= stage["capacity_bytes"] - stage["peak_bytes"] < stage["streamed_bytes"] / stage["streamed_layers"]


def test_a_slow_link_gets_larger_micro_batches_and_the_plan_names_its_rate(job, tmp_path):
    job.settings = {"model.path": write_shape(tmp_path, "Llama-3.1-70B"), "data.path": "none", "train.steps": 1}
    job.settings["train.tokens_per_step"] = 131072
    usual, riser = (
        json.loads(job.run("plan", "--json", "--gpus", "4090", hardware__host_link_rate=rate).stdout)
        for rate in (None, "2GB")
    )
    assert usual["streaming"]["speed_share"] > 0.85
    assert riser["micro_batch_tokens"] > usual["micro_batch_tokens"]
    assert re.search(r"carries 20 GB/s, that costs an estimated \d+%", job.run("plan", "--gpus", "4090").stdout)


@needs_simulator
def test_a_host_that_cannot_hold_the_weights_is_refused_before_they_load(job, tmp_path):
    job.settings["model.path"] = write_shape(tmp_path, "Llama-3.1-70B")
    result = job.run(device="cuda", env={"GPUSIM_CARDS": "89:24576", "GPUSIM_HOST_MIB": "16000"}, status=2)
    assert "the hosts have too little memory" in the_error(result)


VARIANTS = {
    "recomputed": {"hardware.offload_inputs": True, "hardware.offload_optimizer": True},
    "int8": {"model.matmul": "int8", "hardware.recompute": "none", "lora.first_layer": 1},
    "DoRA": {"lora.dora": True, "hardware.recompute": "all"},
    "interleaved": {"hardware.stages": 2, "hardware.chunks": 2, "hardware.recompute": "all"},
}


@needs_simulator
@pytest.mark.parametrize("variant", VARIANTS)
def test_streaming_every_layer_changes_no_bit(job, tmp_path, variant):
    ranks = VARIANTS[variant].get("hardware.stages", 1)
    model = tiny.write_model(tmp_path / "model", num_hidden_layers=2 + 2 * ranks)
    job.settings.update({"model.path": model, "hardware.micro_batch_tokens": 64, "train.steps": 2})
    job.settings["train.examples_per_step"] = 3
    job.settings.update(VARIANTS[variant])
    resident = job.train(device="cuda", ranks=ranks)
    assert "with streamed weights" in job.run(device="cuda", ranks=ranks, hardware__offload_weights=True).stderr
    assert_identical(job.output, resident)


@needs_simulator
def test_a_model_that_is_a_little_too_large_streams_some_layers_and_changes_no_bit(job, tmp_path):
    job.settings["model.path"] = write_family(tmp_path / "model", "qwen3_moe", num_hidden_layers=8)
    job.settings.update({"hardware.offload_inputs": True, "hardware.offload_optimizer": True, "train.max_length": 30})
    job.settings.update({"hardware.micro_batch_tokens": 128, "hardware.expansion_size": "1MiB"})
    [stage] = json.loads(job.run("plan", "--json", "--gpus", "24GiB").stdout)["stages"]
    resident = job.train(device="cuda")
    printed = job.run(device="cuda", hardware__memory_limit=stage["peak_bytes"] - 1).stderr
    assert re.search("[34] with streamed weights", printed)
    assert_identical(job.output, resident)


@needs_simulator
@pytest.mark.parametrize(("model", "cards"), [("Llama-3.1-70B", 1), ("Qwen3-235B-A22B", 8)])
def test_the_largest_jobs_run_dry_at_their_planned_memory(job, tmp_path, model, cards):
    """The first streams its weights, and the second has its optimizer on the host."""
    job.settings = {"model.path": write_shape(tmp_path, model), "data.path": "none", "train.steps": 1}
    job.settings.update({"train.max_length": 2048 if cards == 1 else 4096, "train.examples_per_step": 8})
    stages = json.loads(job.run("plan", "--json", "--gpus", f"{cards}x24GiB").stdout)["stages"]
    env = {"GPUSIM_CARDS": f"{cards}*89:24576", "GPUSIM_DRY": "1", "GPUSIM_REPORT": str(tmp_path / "report")}
    job.run("bench", "--batch", "0", device="cuda", ranks=cards, env={**env, "GPUSIM_HOST_MIB": "256000"})
    for rank, stage in enumerate(stages):
        report = json.loads((tmp_path / f"report.{rank}").read_text())
        assert report["peak_bytes"] - WORKSPACE == stage["arena_bytes"]
        assert stage["streamed_bytes"] < report["peak_pinned_bytes"] <= stage["host_bytes"]
