"""A model whose layers differ in kind and size."""

import json
from unittest import mock

import pytest
import transformers
from transformers.models.smollm3.modeling_smollm3 import SmolLM3DecoderLayer

from editing import edited_json
from families import save_random, text_config
from harness import DEVICES, PRECISIONS, Job
from outputs import assert_alike, assert_identical
from reference import peer
from reference.agreement import PeftRun
from runs import killed_after

# Layers 1 and 3 also have a window, and no RoPE.
SIZES = {
    0: {"intermediate_size": 4096},
    1: {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "intermediate_size": 64},
    3: {"num_attention_heads": 3, "num_key_value_heads": 3, "head_dim": 128},
}


def uneven_model():
    """transformers' SmolLM3 does not read per_layer_config, so each layer is built from its own config."""
    options = {"num_hidden_layers": 5, "attn_implementation": "eager"}
    model = transformers.AutoModelForCausalLM.from_config(text_config("smollm3", **options))
    for index, sizes in SIZES.items():
        model.model.layers[index] = SmolLM3DecoderLayer(text_config("smollm3", **options, **sizes), index)
    return model


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    folder = tmp_path_factory.mktemp("uneven")
    model = uneven_model()
    save_random(model, folder / "model")
    with edited_json(folder / "model/config.json") as config:
        config["per_layer_config"] = SIZES
    reference = uneven_model()
    reference.load_state_dict(model.state_dict())
    with mock.patch.object(peer.transformers.AutoModelForCausalLM, "from_pretrained", return_value=reference):
        return PeftRun(folder, folder / "model")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "layout",
    [
        {"ranks": 3, "hardware__stages": 3, "hardware__recompute": "all"},
        {"ranks": 2, "hardware__stages": 2, "hardware__chunks": 2, "hardware__offload_inputs": True},
    ],
)
def test_it_agrees_with_peft(tmp_path, uneven, device, layout):
    uneven.check(Job(tmp_path, uneven.settings).train(device=device, **layout), PRECISIONS[device])


def test_the_plan_follows_each_layers_size(tmp_path, uneven):
    options = {"hardware__stages": 2, "hardware__chunks": 1, "hardware__micro_batch_tokens": 2048}
    result = Job(tmp_path, uneven.settings).run("plan", "--json", "--gpus", "2x8GiB", **options)
    first, second = json.loads(result.stdout)["stages"]
    assert first["layer_count"] < second["layer_count"]
    assert first["bytes"]["weights"] > second["bytes"]["weights"]


@pytest.mark.parametrize("matmul", ["exact", "int8"])
def test_it_resumes(tmp_path, uneven, matmul):
    job = Job(tmp_path, {**uneven.settings, "model.matmul": matmul})
    unbroken = job.train()
    uneven.check(unbroken, "fp32" if matmul == "exact" else "int8")
    job.run(status=-9, **killed_after(1))
    if matmul == "int8":
        assert_identical(job.train(output_dir=job.output), unbroken)
    else:
        assert_alike(job.train(output_dir=job.output, ranks=3), unbroken)


def test_its_merge_has_the_adapter_in_each_layer(tmp_path, uneven):
    job = Job(tmp_path, uneven.settings)
    output = job.train()
    job.run("merge", "--output", tmp_path / "merged", "--precision", "fp32", output_dir=output)
    options = {"model__path": tmp_path / "merged", "model__quantization": "none", "lora__init_from": None}
    loss = json.loads(job.run("eval", "--no-adapter", **options).stdout)["eval_loss"]
    assert loss == pytest.approx(uneven.eval_loss, rel=1e-5)
