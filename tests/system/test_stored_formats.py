"""A checkpoint in FP8 or MXFP4 is the model that has its values in fp32."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

from editing import edited_json, edited_tensors
from families import write_family
from harness import peak_bytes
from merging import assert_same_logits, job_in, merged, stored_tensors
from reference import peer, tiny
from reference.agreement import write_random_adapter
from reference.files import read_metrics, write_jsonl

MXFP4_LEVELS = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def random_fp8(name, weight, block):
    """Returns the stored tensors, and their values. Every code but NaN occurs."""
    codes = (torch.randint(127, weight.shape) + 128 * torch.randint(2, weight.shape)).byte().view(torch.float8_e4m3fn)
    rows, columns = weight.shape[-2:]
    down, across = block or (rows, columns)
    scales = (1 + torch.rand(*weight.shape[:-2], -(-rows // down), -(-columns // across))) / 2000
    spread = scales.repeat_interleave(down, -2).repeat_interleave(across, -1)[..., :rows, :columns]
    stored = {name: codes, f"{name}_scale_inv": scales if block else scales.squeeze()}
    if not block:
        stored[name.replace(".weight", ".activation_scale")] = torch.tensor(0.5)
    return stored, codes.float() * spread


def random_mxfp4(name, weight):
    experts, inputs, outputs = weight.shape
    codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
    scales = torch.randint(120, 123, codes.shape[:-1])
    values = MXFP4_LEVELS[codes] * 2.0 ** (scales[..., None] - 127)
    stored = {f"{name}_blocks": (codes[..., ::2] | codes[..., 1::2] << 4).byte(), f"{name}_scales": scales.byte()}
    return stored, values.flatten(-2).mT


def write_pair(folder, family, chosen, quantize, settings):
    """Returns the model in its stored format, and in fp32."""
    original = write_family(folder / "original", family)
    stored, plain = {}, {}
    for name, weight in sorted(stored_tensors(original).items()):
        parts, plain[name] = quantize(name, weight) if chosen(name) else ({name: weight}, weight)
        stored.update(parts)
    for kind, tensors in {"stored": stored, "plain": {name: own.float() for name, own in plain.items()}}.items():
        (folder / kind).mkdir()
        shutil.copy(original / "config.json", folder / kind)
        save_file({name: own.contiguous() for name, own in tensors.items()}, folder / kind / "model.safetensors")
    with edited_json(folder / "stored/config.json") as config:
        config["quantization_config"] = settings
    return folder / "stored", folder / "plain"


def write_fp8(folder, family, block):
    settings = {"quant_method": "fp8", "weight_block_size": block}
    return write_pair(folder, family, peer.PROJECTION.match, lambda *own: random_fp8(*own, block), settings)


def write_mxfp4(folder):
    return write_pair(folder, "gpt_oss", lambda name: name.endswith("_proj"), random_mxfp4, {"quant_method": "mxfp4"})


def losses_of(job, model, **options):
    return [row["loss"] for row in read_metrics(job.train(model__path=model, **options))]


@pytest.mark.parametrize(("family", "block"), [("qwen3_moe", [48, 80]), ("gemma4_text", [128, 64]), ("llama", None)])
def test_fp8_trains_and_merges_as_its_values_do(job, tmp_path, family, block):
    stored, plain = write_fp8(tmp_path, family, block)
    wanted = write_random_adapter(tmp_path / "adapter", plain, "nf4")
    result = merged(tmp_path, stored, "--precision", "fp32")
    assert_same_logits(peer.load_exact(result, "none"), wanted)
    assert stored_tensors(result).keys() == stored_tensors(plain).keys()
    assert losses_of(job, stored) == losses_of(job, plain)


def test_mxfp4_trains_and_merges_as_its_values_do(job, tmp_path):
    stored, plain = write_mxfp4(tmp_path)
    wanted = write_random_adapter(tmp_path / "adapter", plain, "none")
    assert_same_logits(peer.load_exact(merged(tmp_path, stored, "--original", "--precision", "fp32"), "none"), wanted)
    own, other = (losses_of(job, model, model__quantization="none") for model in (stored, plain))
    assert own == pytest.approx(other, rel=1e-6)


def test_fused_experts_are_read_in_slices(job, tmp_path):
    sizes = {"num_hidden_layers": 1, "hidden_size": 192, "intermediate_size": 1088, "num_local_experts": 128}
    model = write_family(tmp_path / "model", "gpt_oss", **sizes)
    examples = tiny.random_examples(2, 200)
    held_out = write_jsonl(tmp_path / "eval.jsonl", examples)
    output = job.train(model__path=model, lora__targets="dense", eval_data__path=held_out, train__steps=1)
    wanted = peer.mean_loss(peer.load_exact(model, "nf4"), examples)
    assert read_metrics(output, "eval_loss")[0]["eval_loss"] == pytest.approx(wanted, rel=1e-5)
    # This reads the weights in other slices than the training did, and compares their digests.
    command = job.command("merge", "--output", tmp_path / "merged", model__path=model, output_dir=output)
    assert peak_bytes(command) < 128 * 2 * 1088 * 192 * 4


def test_a_merge_keeps_mxfp4_experts_that_have_no_adapter(tmp_path):
    stored, plain = write_mxfp4(tmp_path)
    write_random_adapter(tmp_path / "adapter", plain, "none", target_parameters=None)
    result = merged(tmp_path, stored)
    before, after = stored_tensors(stored), stored_tensors(result)
    assert {name for name in before if not torch.equal(before[name], after[name])} == set(
        filter(peer.PROJECTION.match, before)
    )
    assert json.loads((result / "config.json").read_text())["quantization_config"] == {"quant_method": "mxfp4"}


@pytest.mark.parametrize(
    ("ending", "change", "words"),
    [
        ("weight_scale_inv", None, "has the type F8_E4M3"),
        ("weight_scale_inv", lambda own: own[1:], "its FP8 format needs floats of"),
        ("weight", lambda own: own.view(torch.float8_e5m2), "a matrix of F8_E4M3"),
        ("weight", None, "has no tensor"),
    ],
)
def test_damaged_fp8_is_refused(tmp_path, ending, change, words):
    stored, plain = write_fp8(tmp_path, "qwen3_moe", [32, 32])
    write_random_adapter(tmp_path / "adapter", plain, "none")
    name = f"model.layers.2.mlp.experts.3.up_proj.{ending}"
    with edited_tensors(stored / "model.safetensors") as tensors:
        tensors.update({name: change(tensors[name])}) if change else tensors.pop(name)
    error = job_in(tmp_path, stored).refusal("merge", "--output", tmp_path / "merged")
    assert "experts.3.up_proj" in error and words in error
