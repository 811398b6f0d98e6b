"""Losses, gradients and adapters equal those of transformers + PEFT."""

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit

from harness import DEVICES, PRECISIONS, Job
from reference import peer, tiny
from reference.agreement import PeftRun
from reference.files import read_metrics

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 4.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 3.0,
    "original_max_position_embeddings": 24,
}


@pytest.fixture(scope="module", params=[5, 7])
def peft_run(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("peft")
    return PeftRun(folder, tiny.write_model(folder / "model", shards=2, num_hidden_layers=request.param))


@pytest.mark.parametrize("stages", [1, 2, 3, 4])
def test_uneven_splits_lose_no_layer_and_clip_over_all_stages(tmp_path, peft_run, stages):
    assert all(norm > 0.3 for _, norm in peft_run.steps), "clipping must be at work"
    peft_run.check(Job(tmp_path, peft_run.settings).train(ranks=stages, hardware__stages=stages), "fp32")


VARIANTS = {
    "replicas": ({}, {}, {"ranks": 4, "hardware__stages": 2}),
    "recomputed": ({}, {}, {"ranks": 3, "hardware__stages": 3, "hardware__recompute": "all"}),
    "interleaved": ({"num_hidden_layers": 7}, {}, {"ranks": 3, "hardware__stages": 3, "hardware__chunks": 2}),
    "interleaved, offloaded": (
        {"num_hidden_layers": 8},
        {},
        {"ranks": 2, "hardware__chunks": 3, "hardware__offload_inputs": True},
    ),
    "unquantized": ({}, {"quantization": "none"}, {}),
    "fp16 weights": ({"dtype": "float16"}, {}, {}),
    "fp32 weights": ({"dtype": "float32"}, {}, {}),
    "wrong dtype in config": ({"dtype": "float32", "torch_dtype": "bfloat16"}, {}, {"ranks": 2}),
    "some targets": ({}, {"target_modules": ["k_proj", "up_proj", "down_proj"], "r": 9}, {}),
    "tied, scaled RoPE": ({"tie_word_embeddings": True, "rope_scaling": LLAMA3_ROPE}, {}, {"ranks": 2}),
    "long, wide heads": ({"head_dim": 128, "num_hidden_layers": 2}, {"longest": 300}, {"ranks": 2}),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("variant", VARIANTS)
def test_variant(tmp_path, device, variant):
    model, reference, options = VARIANTS[variant]
    wanted = PeftRun(tmp_path, tiny.write_model(tmp_path / "model", **{"num_hidden_layers": 3, **model}), **reference)
    wanted.check(Job(tmp_path, wanted.settings).train(device=device, **options), PRECISIONS[device])


def test_both_config_layouts_give_the_same_model(job, tmp_path):
    def first_loss(name, **rope):
        return read_metrics(job.train(model__path=tiny.write_model(tmp_path / name, **rope)))[0]["loss"]

    old = first_loss("old", rope_theta=500.0, rope_scaling=LLAMA3_ROPE)
    assert old == first_loss("new", rope_parameters={**LLAMA3_ROPE, "rope_theta": 500.0})
    assert old != first_loss("unscaled", rope_theta=500.0)
    assert old != first_loss("default theta", rope_scaling=LLAMA3_ROPE)


def test_the_reference_rounds_as_bitsandbytes_does():
    weight = torch.randn(512, 256, generator=torch.Generator().manual_seed(0)).bfloat16().float()
    assert torch.equal(
        peer.round_to_nf4(weight), dequantize_4bit(*quantize_4bit(weight, blocksize=64, quant_type="nf4"))
    )
