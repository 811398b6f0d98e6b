"""Models with experts give one result however they are run, and resume like any other."""

import json
import re

import pytest
import torch

from editing import edited_tensors
from families import write_family
from harness import DEVICES, needs_simulator, the_error
from outputs import assert_alike, assert_identical, progress_of, saved_step
from reference.files import read_metrics
from runs import killed_after


def with_experts(job, family, steps, **changes):
    job.settings.update({"model.path": write_family(job.folder / "model", family, **changes), "train.steps": steps})
    job.settings["optimizer.learning_rate"] = 1e-3
    return job


def test_a_killed_run_resumes_to_the_bit_and_on_other_ranks_up_to_rounding(job):
    unbroken = with_experts(job, "qwen3_5_moe_text", 4).train()
    for ranks, compare in ((1, assert_identical), (3, assert_alike)):
        job.run(status=-9, **killed_after(2))
        assert saved_step(job.output) == 2
        resumed = job.run(ranks=ranks, output_dir=job.output, hardware__stages=ranks, hardware__offload_optimizer=True)
        assert "Resuming after step 2" in resumed.stderr
        compare(job.output, unbroken)


@pytest.mark.parametrize("family", ["glm4_moe", "qwen3_5_moe_text", "gemma4_text"])
def test_experts_in_recomputed_slices_agree_with_kept_ones(job, family):
    kept = with_experts(job, family, 2).train(hardware__recompute="none")
    printed = job.run(ranks=2, hardware__stages=2, hardware__mlp_tokens=16, hardware__offload_inputs=True).stderr
    assert "MLP in slices" in printed
    assert_alike(job.output, kept)


@needs_simulator
def test_recomputing_and_an_update_during_the_next_pass_change_no_bit(job):
    with_experts(job, "qwen3_moe", 3, num_hidden_layers=2, mlp_only_layers=[])
    job.settings.update({"model.matmul": "int8", "train.examples_per_step": 2})
    plain = job.train(device="cuda", hardware__recompute="none")
    assert_identical(job.train(device="cuda", hardware__recompute="all", hardware__offload_optimizer=True), plain)


@pytest.mark.parametrize("device", DEVICES)
def test_experts_with_outliers_stay_exact(job, device):
    model = with_experts(job, "qwen3_moe", 1, num_hidden_layers=1, mlp_only_layers=[]).settings["model.path"]
    for shard in model.glob("*.safetensors"):
        with edited_tensors(shard) as tensors:
            for name, weight in tensors.items():
                if re.search(r"experts\.\d+\.(gate|up)_proj", name):
                    weight[:, 5] = 30 * torch.linspace(-1, 1, len(weight)).sign()
                elif "post_attention_layernorm" in name:
                    weight[5] = 1e-3
    printed = job.run(device=device, model__matmul="int8").stderr
    assert re.search("Left exact: layer 0 [^,]*expert[^,]* forward", printed)
    assert {index for index, chosen in enumerate(progress_of(job.output)["in_8_bits"][:8]) if not chosen} <= {4, 5}
    assert read_metrics(job.output)[0]["int8_share"] < 1


@needs_simulator
def test_experts_are_refused_on_a_card_without_bf16(job):
    result = with_experts(job, "mixtral", 1).run(device="cuda", env={"GPUSIM_CARDS": "75:15360"}, status=2)
    assert "mixtral need bf16" in the_error(result)


@needs_simulator
def test_the_simulator_pretends_a_host_that_holds_the_optimizer(job):
    with_experts(job, "qwen3_moe", 1, num_hidden_layers=1, mlp_only_layers=[])
    options = {"device": "cuda", "hardware__offload_optimizer": True}
    job.run("plan", "--json", env={"GPUSIM_CARDS": "89:24576", "GPUSIM_HOST_MIB": "600"}, status=2, **options)
    plan = job.run("plan", "--json", env={"GPUSIM_CARDS": "89:24576", "GPUSIM_HOST_MIB": "4000000"}, **options)
    assert json.loads(plan.stdout)["stages"][0]["host_bytes"] > 0
