"""Each kind of adapter trains as PEFT's does, and loads there."""

import json

import peft
import pytest

from harness import DEVICES, PRECISIONS, Job
from reference import peer, tiny
from reference.agreement import PeftRun
from reference.files import read_metrics, write_jsonl

KINDS = {
    "rsLoRA and LoRA+": {"use_rslora": True, "loraplus_ratio": 3.0, "lora_alpha": 4},
    "DoRA and LoRA+": {"use_dora": True, "loraplus_ratio": 2.0},
    "layers": {"layers_to_transform": [2]},
}


@pytest.fixture(scope="module", params=KINDS)
def wanted(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("peft")
    return PeftRun(folder, tiny.write_model(folder / "model", num_hidden_layers=4), **KINDS[request.param])


@pytest.mark.parametrize("device", DEVICES)
def test_training_equals_peft(tmp_path, wanted, device):
    wanted.check(Job(tmp_path, wanted.settings).train(device=device, ranks=2, hardware__stages=2), PRECISIONS[device])


def test_training_equals_peft_with_replicas_and_recomputation(tmp_path, wanted):
    wanted.check(Job(tmp_path, wanted.settings).train(ranks=2, hardware__stages=1, hardware__recompute="all"), "fp32")


NEW_ADAPTERS = {
    "some targets, with dropout": (
        {"lora.targets": ["q_proj", "down_proj"], "lora.dropout": 0.1},
        {"lora_dropout": 0.1},
    ),
    "all kinds": (
        {"lora.dora": True, "lora.rslora": True, "lora.first_layer": 1, "lora.last_layer": 3},
        {"layers_to_transform": [1, 2, 3]},
    ),
}


@pytest.mark.parametrize("kind", NEW_ADAPTERS)
def test_a_new_adapter_starts_as_the_model_loads_in_peft_and_resumes(job, model, tmp_path, kind):
    settings, written = NEW_ADAPTERS[kind]
    held_out = tiny.random_examples(5, 40, seed=2)
    job.settings.update({**settings, "optimizer.learning_rate": 0.02})
    job.settings["eval_data.path"] = write_jsonl(tmp_path / "eval.jsonl", held_out)
    output = job.train(ranks=2)
    before, *_, after = (row["eval_loss"] for row in read_metrics(output, "eval_loss"))
    base = peer.load_exact(model, "nf4")
    assert before == pytest.approx(peer.mean_loss(base, held_out), rel=1e-5)
    adapted = peft.PeftModel.from_pretrained(base, output / "adapter")
    assert after == pytest.approx(peer.mean_loss(adapted, held_out), rel=1e-5)
    assert after != pytest.approx(before, rel=1e-3)
    assert written.items() <= json.loads((output / "adapter/adapter_config.json").read_text()).items()
    assert "Resuming after step 2" in job.run(output_dir=output, train__steps=3).stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lora__first_layer": 5}, "lora.first_layer"),
        ({"lora__first_layer": 3, "lora__last_layer": 2}, "lora.last_layer"),
        ({"lora__dora": True, "lora__dropout": 0.1}, "lora.dropout"),
    ],
)
def test_what_cannot_be_is_refused(job, options, message):
    assert message in job.refusal(**options)
