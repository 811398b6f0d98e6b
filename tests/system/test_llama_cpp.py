"""With an exported adapter, llama.cpp predicts what PEFT does."""

import os
import shutil

import numpy as np
import peft
import pytest
import torch

from families import write_family
from gguf_models import ARCHITECTURES, write_base_gguf
from harness import run
from merging import job_in, logits_of
from reference import peer
from reference.agreement import write_random_adapter

LLAMA_CPP = shutil.which("llama-debug", path=os.environ.get("PPTRAIN_LLAMA_CPP"))
# llama.cpp computes these families only as they are published.
AS_PUBLISHED = {
    "llama": {"plain": True},
    "qwen2": {"plain": True},
    "mixtral": {"sliding_window": None},
    "qwen3_moe": {"mlp_only_layers": [], "norm_topk_prob": True},
    "gpt_oss": {"swiglu_limit": 7.0, "rope_parameters": {"rope_type": "default"}},
}


@pytest.mark.skipif(not LLAMA_CPP, reason="needs llama.cpp")
@pytest.mark.parametrize("family", ARCHITECTURES)
def test_llama_cpp_predicts_as_peft_does(tmp_path, family):
    model = write_family(tmp_path / "model", family, **AS_PUBLISHED.get(family, {}))
    write_random_adapter(tmp_path / "adapter", model, "none", use_rslora=family == "qwen2")
    job_in(tmp_path, model).run("export", "--gguf", tmp_path / "adapter.gguf")
    base = write_base_gguf(tmp_path / "base.gguf", model)
    exactly = ["--flash-attn", "off", "--cache-type-k", "f32", "--cache-type-v", "f32", "--threads", 1]
    saving = ["--save-logits", "--logits-output-dir", tmp_path]
    run([LLAMA_CPP, "-m", base, "--lora", tmp_path / "adapter.gguf", "-p", "The piano lesson", *exactly, *saving])
    tokens = torch.from_numpy(np.fromfile(tmp_path / "llamacpp-base-tokens.bin", np.int32)).long()[None]
    got = torch.from_numpy(np.fromfile(tmp_path / "llamacpp-base.bin", np.float32))
    adapted = peft.PeftModel.from_pretrained(peer.load_exact(model, "none"), tmp_path / "adapter")
    bound = 5e-3 if family == "gemma4_text" else 1e-3  # llama.cpp takes GELU from a table in fp16
    torch.testing.assert_close(got, logits_of(adapted, tokens)[-1], atol=bound, rtol=1e-3)
    with adapted.disable_adapter():
        assert (logits_of(adapted, tokens)[-1] - got).abs().max() > 0.05
