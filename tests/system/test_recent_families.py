"""Models with experts, the delta rule or a wrapper train, merge and export as they do in transformers and PEFT."""

import peft
import pytest
import torch
from safetensors.torch import load_file

from editing import edited_json, edited_tensors
from families import RECENT, text_config, write_family, write_multimodal
from harness import Job
from merging import assert_same_logits, job_in, merged, stored_tensors
from reference import peer
from reference.agreement import PeftRun, write_random_adapter


def write_recent(folder, name):
    return write_multimodal(folder) if name == "multimodal" else write_family(folder, name)


def adapted_by(adapter, model, quantization="none"):
    adapted = peft.PeftModel.from_pretrained(peer.load_exact(model, quantization), adapter)
    return adapted, peft.get_peft_model_state_dict(adapted)


@pytest.mark.parametrize("name", [*(name for name in RECENT if name != "qwen3_5_moe_text"), "multimodal"])
def test_a_family_trains_as_in_peft(tmp_path, name):
    model = write_recent(tmp_path / "model", name)
    quantization = {"mixtral": "int8", "glm4_moe": "none"}.get(name, "nf4")
    wanted = PeftRun(tmp_path, model, quantization, longest=30)
    output = Job(tmp_path, wanted.settings).train()
    wanted.check(output, "fp32")
    assert adapted_by(output / "adapter", model)[1].keys() == wanted.end.keys()


@pytest.mark.parametrize("name", ["mixtral", "glm4_moe", "gpt_oss", "gemma4_text", "multimodal"])
def test_a_merge_has_pefts_logits_and_the_originals_layout(tmp_path, name):
    model = write_recent(tmp_path / "model", name)
    wanted = write_random_adapter(tmp_path / "adapter", model, "nf4")
    result = merged(tmp_path, model, "--precision", "fp32")
    assert_same_logits(peer.load_exact(result, "none"), wanted)
    shapes = [{key: value.shape for key, value in stored_tensors(folder).items()} for folder in (model, result)]
    assert shapes[0] == shapes[1]


def test_fused_and_per_expert_checkpoints_are_one_model(job, tmp_path):
    split, fused = write_family(tmp_path / "split", "mixtral"), tmp_path / "fused"
    peer.load_exact(split, "none").bfloat16().save_pretrained(fused, save_original_format=False)
    assert [any("experts.0.w1" in name for name in stored_tensors(model)) for model in (split, fused)] == [True, False]
    adapters = [stored_tensors(job.train(model__path=model) / "adapter") for model in (split, fused)]
    torch.testing.assert_close(*adapters, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "lora", "kept"),
    [
        ("qwen3_moe", {"targets": "dense"}, lambda key: "experts" not in key),
        ("glm4_moe", {"first_layer": 2}, lambda key: "layers.2." in key),
        ("multimodal", {"targets": ["experts"], "last_layer": 0}, lambda key: "layers.0.mlp.experts" in key),
        ("multimodal", {"targets": ["q_proj"]}, lambda key: "q_proj" in key),
    ],
)
def test_peft_adapts_just_what_was_trained(job, tmp_path, name, lora, kept):
    model = write_recent(tmp_path / "model", name)
    everything = peft.get_peft_model_state_dict(write_random_adapter(tmp_path / "whole", model, "none"))
    output = job.train(model__path=model, **{f"lora__{key}": value for key, value in lora.items()})
    stored = load_file(output / "adapter/adapter_model.safetensors")
    assert stored.keys() == set(filter(kept, everything))
    torch.testing.assert_close(adapted_by(output / "adapter", model)[1], stored, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["qwen3_moe", "mixtral"])
def test_the_per_expert_form_is_the_same_adapter(tmp_path, name):
    model, split = write_family(tmp_path / "model", name, mlp_only_layers=[]), tmp_path / "split"
    wanted = write_random_adapter(tmp_path / "adapter", model, "none")
    job_in(tmp_path, model).run("export", "--per-expert", split)
    assert_same_logits(adapted_by(split, model)[0], wanted)
    result = merged(tmp_path, model, "--adapter", split, "--original", "--precision", "fp32")
    assert_same_logits(peer.load_exact(result, "none"), wanted)

    up = {"qwen3_moe": "mlp.experts.2.up_proj", "mixtral": "block_sparse_moe.experts.2.w3"}[name]
    with edited_tensors(split / "adapter_model.safetensors") as tensors:
        tensors[f"base_model.model.model.layers.1.{up}.lora_A.weight"] += 1
    error = job_in(tmp_path, model).refusal("merge", "--adapter", split, "--output", tmp_path / "other")
    assert up in error and "one A for both" in error


def test_an_adapter_of_the_text_model_alone_fits_its_multimodal_checkpoint(tmp_path):
    model = write_multimodal(tmp_path / "model")
    wanted = write_random_adapter(tmp_path / "adapter", model, "none")
    with edited_tensors(tmp_path / "adapter/adapter_model.safetensors") as tensors:
        for name in list(tensors):
            tensors[name.replace("language_model.", "")] = tensors.pop(name)
    assert_same_logits(peer.load_exact(merged(tmp_path, model, "--original", "--precision", "fp32"), "none"), wanted)


def test_what_experts_cannot_have_is_refused(job, tmp_path):
    model = write_family(tmp_path / "model", "qwen3_moe")
    for key, value in {"dropout": 0.1, "dora": True}.items():
        assert 'lora.targets = "dense"' in job.refusal(model__path=model, **{f"lora__{key}": value})
    only_dense = {"lora__first_layer": 1, "lora__last_layer": 1, "lora__targets": ["experts"]}
    assert "none of lora.targets" in job.refusal(model__path=model, **only_dense)
    write_random_adapter(tmp_path / "old", model, "none")
    with edited_tensors(tmp_path / "old/adapter_model.safetensors") as tensors:
        a, b = (f"base_model.model.model.layers.0.mlp.experts.lora_{part}.weight" for part in "AB")
        tensors[a], tensors[b] = tensors[b].T.contiguous(), tensors[a].T.contiguous()
    assert "PEFT 0.18" in job.refusal(model__path=model, lora__init_from=tmp_path / "old")


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("qwen3_5_text", {"model_type": "qwen4_moe"}, "does not support Qwen4"),
        ("gemma4_text", {"hidden_size_per_layer_input": 256}, "Gemma 4's E models"),
        ("gemma4_text", {"num_kv_shared_layers": 1}, "Gemma 4's E models"),
        ("glm4_moe", {"n_group": 2}, "n_group"),
        ("qwen3_moe", {"num_experts_per_tok": 6}, "from 1 to 5"),
        ("qwen3_moe", {"quantization_config": {"quant_method": "compressed-tensors"}}, "compressed-tensors"),
    ],
)
def test_a_model_that_cannot_run_is_refused_by_name(job, weightless, name, changes, words):
    (weightless / "config.json").write_text(text_config(name).to_json_string())
    with edited_json(weightless / "config.json") as config:
        config.update(changes)
    assert words in job.refusal("plan", "--gpus", "24GiB", model__path=weightless)


@pytest.mark.parametrize("name", ["gpt_oss", "gemma4_text"])
def test_a_family_that_overflows_fp16_is_refused_on_cards_without_bf16(job, weightless, name):
    (weightless / "config.json").write_text(text_config(name).to_json_string())
    assert f"{name} overflow fp16" in job.refusal("plan", "--gpus", "t4", model__path=weightless)
    assert "overflow fp16" in job.refusal("plan", "--gpus", "4090", model__path=weightless, model__precision="fp16")
