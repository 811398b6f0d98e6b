"""Merges an adapter that lies in a folder, and compares models by their logits."""

import torch
from safetensors.torch import load_file

from harness import Job
from reference import tiny

TOKENS = torch.tensor([tiny.random_examples(1, 60, seed=5)[0]["input_ids"]])


def logits_of(model, tokens=TOKENS):
    with torch.no_grad():
        return model.eval()(tokens).logits[0]


def assert_same_logits(model, wanted):
    torch.testing.assert_close(logits_of(model), logits_of(wanted), atol=1e-4, rtol=1e-4)


def job_in(folder, model):
    return Job(folder, {"output_dir": folder, "model.path": model, "data.path": "absent"})


def merged(folder, model, *flags):
    job_in(folder, model).run("merge", "--output", folder / "merged", *flags)
    return folder / "merged"


def stored_tensors(model):
    return {name: tensor for shard in model.glob("*.safetensors") for name, tensor in load_file(shard).items()}
