"""Each family, and each checkpoint format, gives what transformers computes or a message that says what to use."""

import json
import shutil
import subprocess

import peft
import pytest
import torch
import transformers
from bitsandbytes.functional import dequantize_4bit

from editing import edited_tensors
from families import FAMILIES, LINEAR, SIZES, save_random, text_config, write_family, write_prequantized
from harness import DEVICES, PRECISIONS, SHARED, Job, needs_shared, needs_simulator
from outputs import progress_of
from reference import peer, tiny
from reference.agreement import PeftRun
from reference.files import read_metrics


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    return PeftRun(folder, write_family(folder / "model", request.param), target_modules="all-linear")


@pytest.mark.parametrize("recompute", ["none", "all"])
def test_a_family_agrees_with_peft(tmp_path, family, recompute):
    family.check(Job(tmp_path, family.settings).train(hardware__recompute=recompute), "fp32")


def test_a_family_agrees_in_slices_and_in_int8(tmp_path, family):
    job = Job(tmp_path, family.settings)
    family.check(job.train(hardware__mlp_tokens=16), "fp32")
    family.check(job.train(hardware__mlp_tokens=16, model__matmul="int8"), "int8")


@needs_simulator
def test_a_family_agrees_on_a_card_without_bf16(tmp_path, family):
    job = Job(tmp_path, family.settings)
    options = {"device": "cuda", "env": {"GPUSIM_CARDS": "75:15360"}, "hardware__micro_batch_tokens": 384}
    assert ", fp16" in job.run(**options).stderr
    family.check(job.output, "fp16")


def test_gemma_3_trains_inside_its_multimodal_checkpoint(tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(
        text_config=text_config("gemma3_text"),
        vision_config={**vision, "image_size": 8, "patch_size": 2},
        mm_tokens_per_image=4,
    )
    model = save_random(transformers.Gemma3ForConditionalGeneration(config), tmp_path / "model")
    wanted = PeftRun(tmp_path, model, target_modules=r".*language_model.*_proj")
    output = Job(tmp_path, wanted.settings).train(ranks=2)
    wanted.check(output, "fp32")
    loaded = peft.PeftModel.from_pretrained(peer.load_exact(model, "nf4"), output / "adapter")
    assert peft.get_peft_model_state_dict(loaded).keys() == wanted.end.keys()


def test_gemma_3s_old_config_layout_gives_the_same_model(job, tmp_path):
    model = write_family(tmp_path / "gemma", "gemma3_text")
    wanted = read_metrics(job.train(model__path=model))[0]["loss"]
    config = json.loads((model / "config.json").read_text())
    kept = {key: config[key] for key in [*SIZES, "model_type", "num_hidden_layers", "sliding_window"]}
    old = {**kept, "sliding_window_pattern": 2, "rope_scaling": LINEAR["full_attention"]}
    (model / "config.json").write_text(json.dumps(old))
    assert read_metrics(job.train(model__path=model))[0]["loss"] == wanted


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("double", [False, True])
def test_a_checkpoint_from_bitsandbytes_is_read_directly(tmp_path, device, double):
    original = write_family(tmp_path / "original", "qwen2")
    loaded = write_prequantized(tmp_path / "nf4", original, bnb_4bit_use_double_quant=double)
    plain = peer.load_exact(original, "none")
    for name, weight in loaded.named_parameters():
        if state := getattr(weight, "quant_state", None):
            state.dtype = torch.float32
            plain.get_parameter(name).data = dequantize_4bit(weight.data, state).reshape(state.shape)
    plain.save_pretrained(tmp_path / "plain")
    wanted = PeftRun(tmp_path, tmp_path / "plain", "none")
    job = Job(tmp_path, {**wanted.settings, "model.path": tmp_path / "nf4", "model.quantization": "nf4"})
    wanted.check(job.train(ranks=2, device=device), PRECISIONS[device])
    assert 'must be "nf4"' in job.refusal(model__quantization="none")


def test_other_quantized_checkpoints_are_refused_with_the_remedy(job, model, weightless, tmp_path):
    write_prequantized(tmp_path / "part", model, llm_int8_skip_modules=["lm_head", "model.layers.1.mlp"])
    assert "keeps model.layers.1.mlp.gate_proj.weight in 16 bits" in job.refusal(model__path=tmp_path / "part")
    fp4 = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "fp4"}
    for name, settings in {"gptq": {"quant_method": "gptq"}, "awq": {"quant_method": "awq"}, "FP4": fp4}.items():
        (weightless / "config.json").write_text(json.dumps({**tiny.CONFIG, "quantization_config": settings}))
        error = job.refusal(model__path=weightless)
        assert name in error and "Use the original" in error


@pytest.mark.parametrize(
    "files, remedy",
    [
        (["config.json", "pytorch_model.bin"], "save_pretrained"),
        (["config.json", "pytorch_model.bin.index.json"], "save_pretrained"),
        (["params.json", "consolidated.safetensors"], "Hugging Face's format"),
        (["config.json", "consolidated.safetensors"], "Hugging Face's format"),
        (["model.Q4_K_M.gguf"], "converted from"),
    ],
)
def test_other_formats_are_refused_with_the_remedy(job, tmp_path, files, remedy):
    (tmp_path / "other").mkdir()
    for name in files:
        (tmp_path / "other" / name).write_text(json.dumps(tiny.CONFIG))
    assert remedy in job.refusal(model__path=tmp_path / "other")


@needs_shared
def test_every_real_config_plans(job, tmp_path):
    for config in sorted((SHARED / "data/configs").rglob("*.json")):
        shutil.copyfile(config, tmp_path / "config.json")
        assert json.loads(job.run("plan", "--json", "--gpus", "8xh100", model__path=tmp_path).stdout)["fits"]


@needs_simulator
def test_a_step_that_overflows_in_fp16_runs_again_with_a_smaller_scale(job, tmp_path):
    model = tiny.write_model(tmp_path / "steep", num_hidden_layers=2)
    with edited_tensors(model / "model.safetensors") as tensors:
        for name in tensors:  # a tiny residual stream has huge gradients
            tensors[name] *= 2**-6 if "embed" in name or "o_proj" in name or "down_proj" in name else 1
        tensors["lm_head.weight"] *= 8
    wanted = read_metrics(job.train(model__path=model))
    output = job.train(device="cuda", model__path=model, model__precision="fp16")
    for key in ("loss", "grad_norm"):
        assert [row[key] for row in read_metrics(output)] == pytest.approx([row[key] for row in wanted], rel=1e-2)
    assert progress_of(output)["loss_scale"]["factor"] < 1024


@needs_simulator
def test_one_old_card_makes_the_whole_job_fp16(job):
    options = {"ranks": 2, "device": "cuda", "env": {"GPUSIM_CARDS": "86:8192,75:8192"}}
    assert ", fp16" in job.run(**options).stderr
    assert "a card before sm_80 computes in fp16" in job.refusal(model__precision="bf16", **options)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_bad_value_in_any_field_of_the_config_is_refused_or_unused(job, weightless, name):
    config = json.loads(text_config(name).to_json_string(use_diff=False))
    command = job.command("plan", "--gpus", "24GiB", model__path=weightless)
    statuses = set()
    for key in [*config, "rope_scaling", "per_layer_config"]:
        for value in ("text", {"rope_type": "unknown"}):
            (weightless / "config.json").write_text(json.dumps({**config, key: value}))
            statuses.add(subprocess.run(list(map(str, command)), capture_output=True).returncode)
    assert statuses == {0, 2}
