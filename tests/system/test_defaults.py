"""The automatic batch, epochs and rate, and the config that records them."""

import shutil

import pytest
import tomllib

from harness import PPTRAIN, ROOT, Job, run
from outputs import assert_identical, rows_of
from reference import tiny
from reference.files import read_metrics, write_jsonl
from runs import killed_after


def resolved(output):
    return tomllib.loads((output / "resolved_config.toml").read_text())


@pytest.fixture
def plain(tmp_path, model):
    data = write_jsonl(tmp_path / "train.jsonl", tiny.random_examples(12, 30))
    defaults = {"train.epochs": None, "optimizer.learning_rate": None}
    return Job(tmp_path, {"model.path": model, "data.path": data, "lora.targets": ["q_proj"], **defaults})


def test_the_automatic_values_are_those_of_the_resolved_config_on_any_hardware(plain):
    output = plain.train()
    settings, rows = resolved(output), read_metrics(output)
    assert rows[-1]["epoch"] == settings["train"]["epochs"] > 1
    assert max(row["tokens"] for row in rows) <= settings["train"]["tokens_per_step"]
    assert max(row["learning_rate"] for row in rows) == settings["optimizer"]["learning_rate"]
    on_two = read_metrics(plain.train(ranks=2))
    assert [(r["tokens"], r["learning_rate"]) for r in on_two] == [(r["tokens"], r["learning_rate"]) for r in rows]


def test_a_run_that_has_begun_keeps_its_values(plain):
    own = {"train__epochs": 2, "train__tokens_per_step": 100, "optimizer__learning_rate": 3e-3}
    unbroken = plain.train(**own)
    plain.run(status=-9, **own, **killed_after(2))
    assert_identical(plain.train(output_dir=plain.output), unbroken)


def test_the_resolved_config_repeats_the_run_and_holds_no_secret(job, tmp_path):
    start = job.train(lora__targets=["v_proj"], lora__rslora=True) / "adapter"
    odd = tmp_path / "a \"b\" 'c' \\ é"
    commands = {"checkpoint__copy_command": "true hunter2", "checkpoint__fetch_command": "true hunter2"}
    data = {"data__eval_fraction": 0.25, "data__template_arguments__x": [1.0, "y"]}
    output = job.train(output_dir=odd, lora__init_from=start, lora__rank=None, **commands, **data)
    assert not [path for path in output.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]
    assert resolved(output)["output_dir"] == str(odd) and resolved(output)["lora"]["rank"] == 4
    assert resolved(output)["data"][0]["template_arguments"] == {"x": [1.0, "y"]}
    assert "already finished" in run([PPTRAIN, output / "resolved_config.toml"]).stderr
    run([PPTRAIN, output / "resolved_config.toml", "--set", f"output_dir={tmp_path / 'again'}"])
    assert_identical(tmp_path / "again", output)


def test_the_resolved_config_of_a_run_from_the_first_version_continues_it(tmp_path):
    fixture = shutil.copytree(ROOT / "tests/fixtures/format-1-nf4", tmp_path / "fixture")
    run([PPTRAIN, "job.toml", "--set", "output_dir=exact"], cwd=fixture)
    assert len(rows_of(fixture / "exact")) == len(rows_of(fixture / "exact-finished"))
    assert "already finished" in run([PPTRAIN, "exact/resolved_config.toml"], cwd=fixture).stderr


def test_a_few_more_steps_after_the_end_get_a_useful_rate(job):
    output = job.train(train__steps=30, optimizer__learning_rate=1e-3)
    job.run(output_dir=output, train__steps=36, optimizer__learning_rate=1e-3)
    rates = [row["learning_rate"] for row in read_metrics(output)[30:]]
    assert max(rates) == pytest.approx(5e-4) and rates[-1] < 1e-4
