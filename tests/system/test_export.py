"""Merged models load in transformers, and each result is written whole."""

import signal

import gguf
import pytest
import torch
import transformers

from families import write_family, write_prequantized
from harness import peak_bytes
from merging import job_in, logits_of
from processes import Running
from reference import peer, tiny
from reference.agreement import write_random_adapter
from runs import faulty_disk


@pytest.mark.parametrize(
    ("family", "onto", "lora"),
    [
        ("llama", "none", {}),
        ("llama", "nf4", {"use_rslora": True, "layers_to_transform": [1]}),
        ("qwen2", "nf4", {"use_dora": True}),
        ("phi3", "none", {"target_modules": ["qkv_proj", "gate_up_proj"]}),
        ("gemma2", "none", {}),
    ],
)
def test_merged_logits_equal_base_plus_adapter(tmp_path, family, onto, lora):
    model = write_family(tmp_path / "model", family)
    wanted = logits_of(write_random_adapter(tmp_path / "adapter", model, onto, **lora))
    flags = [] if onto == "nf4" else ["--original"]
    job_in(tmp_path, model).run("merge", "--output", tmp_path / "merged", "--precision", "fp32", *flags)
    torch.testing.assert_close(logits_of(peer.load_exact(tmp_path / "merged", "none")), wanted, atol=1e-4, rtol=1e-4)
    assert (logits_of(peer.load_exact(model, onto)) - wanted).abs().max() > 1e-2


def test_a_quantized_checkpoint_with_matrices_of_several_slices_merges(tmp_path):
    original = tiny.write_model(tmp_path / "original", num_hidden_layers=1, intermediate_size=40960)
    write_prequantized(tmp_path / "nf4", original)
    wanted = logits_of(write_random_adapter(tmp_path / "adapter", original, "nf4"))
    job_in(tmp_path, tmp_path / "nf4").run("merge", "--output", tmp_path / "merged", "--precision", "fp32")
    torch.testing.assert_close(logits_of(peer.load_exact(tmp_path / "merged", "none")), wanted, atol=1e-4, rtol=1e-4)


def test_a_merge_keeps_the_type_and_rounds_once(tmp_path, model):
    adapted = write_random_adapter(tmp_path / "adapter", model, "none")
    job_in(tmp_path, model).run("merge", "--output", tmp_path / "merged", "--original")
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged", dtype="auto").state_dict()
    for name, weight in adapted.merge_and_unload().state_dict().items():
        assert merged[name].dtype == torch.bfloat16 and (merged[name] != weight.bfloat16()).float().mean() < 1e-3


def test_a_merge_holds_no_whole_tensor_in_memory(tmp_path):
    model = tiny.write_model(tmp_path / "model", num_hidden_layers=1, intermediate_size=2**18)
    write_random_adapter(tmp_path / "adapter", model, "none", target_modules=["up_proj"], r=1)
    command = job_in(tmp_path, model).command("merge", "--output", tmp_path / "merged", "--dequantized")
    assert peak_bytes(command) < 2**18 * tiny.CONFIG["hidden_size"] * 4


@pytest.mark.parametrize("words", [["merge", "--output"], ["export", "--gguf"]], ids=["merge", "export"])
def test_a_result_is_whole_or_absent_and_overwrites_nothing(tmp_path, model, words):
    job, target = job_in(tmp_path, model), tmp_path / "results/new"
    assert "no adapter" in job.refusal(*words, target)
    write_random_adapter(tmp_path / "adapter", model, "nf4")
    assert str(target) in job.refusal(
        *words, target, status=1, env=faulty_disk(target.parent, fault="full", fault_at=3)
    )
    assert list(target.parent.iterdir()) == []
    job.run(*words, target)
    assert "new f" in job.refusal(*words, target)


@pytest.mark.parametrize("locks", ["flock", "none"])
@pytest.mark.parametrize("words", [["merge", "--output"], ["export", "--gguf"]], ids=["merge", "export"])
def test_of_two_commands_with_one_output_one_is_refused(tmp_path, model, words, locks):
    job, target = job_in(tmp_path, model), tmp_path / "results/new"
    write_random_adapter(tmp_path / "adapter", model, "nf4")
    (tmp_path / "results/new.partial").mkdir(parents=True)
    environment = faulty_disk(target.parent, locks=locks)

    def staged():
        return list(target.parent.glob("new.*.partial/result"))

    with Running(job.command(*words, target), {**environment, "DISK_SYNC_MS": "300"}) as first:
        first.wait_for(staged)
        first.process.send_signal(signal.SIGSTOP)
        job.run(*words, target, env=environment, status=2 if locks == "flock" else 0)
        first.process.send_signal(signal.SIGCONT)
        first.ends_with(0 if locks == "flock" else 2)
    assert sorted(path.name for path in target.parent.iterdir()) == ["new", "new.partial"]
    assert peer.load_exact(target, "none") if target.is_dir() else gguf.GGUFReader(target).tensors


def test_a_merge_removes_what_a_killed_one_left(tmp_path, model):
    job, target = job_in(tmp_path, model), tmp_path / "results/new"
    write_random_adapter(tmp_path / "adapter", model, "nf4")
    job.run("merge", "--output", target, status=-9, env=faulty_disk(target.parent, fault="kill", fault_at=9))
    assert len(list(target.parent.iterdir())) == 1 and not target.exists()
    job.run("merge", "--output", target)
    assert list(target.parent.iterdir()) == [target]
