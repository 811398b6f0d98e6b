"""Each adapter of a sweep is that of its own separate run."""

import json
import shutil
import signal
import subprocess

import pytest

from families import write_family
from harness import PPTRAIN, needs_simulator, run, the_error
from outputs import assert_alike, assert_identical, saved_step, steps_done
from processes import wait_for
from reference.files import overrides, read_metrics, write_jsonl
from reference.shapes import write_shape
from runs import with_chance

RUNS = {
    "plain": {},
    "wide": {"lora.rank": 12, "lora.targets": ["q_proj", "down_proj"], "optimizer.clip_norm": 0.01, "train.seed": 1},
    "dora": {"lora.dora": True, "lora.dropout": 0, "lora.first_layer": 2, "optimizer.learning_rate": 4e-3},
    "tokens": {"lora.train_tokens": [3, 9], "lora.last_layer": 1, "optimizer.schedule": "linear"},
}


def as_sweep(runs):
    return {
        f"sweep__{index}__{key}": value
        for index, (name, changes) in enumerate(runs.items())
        for key, value in {"name": name, **changes}.items()
    }


def saving_each(steps, command):
    both = {"checkpoint__copy_command": f": $PPTRAIN_RUN; {command}", "checkpoint__fetch_command": ": $PPTRAIN_RUN"}
    return {"checkpoint__every_steps": steps, **both}


@pytest.fixture
def small(job):
    """Five steps of two or three micro-batches, with shuffling, dropout and evaluations."""
    with_chance(job, 5).settings.update({"hardware.micro_batch_tokens": 40, "hardware.chunks": 1})
    return job


@pytest.mark.parametrize(("ranks", "stages"), [(1, 1), (3, 3), (4, 2)])
def test_each_adapter_is_that_of_its_separate_run_also_after_a_kill(small, ranks, stages):
    layout = {"ranks": ranks, "hardware__stages": stages}
    swept = small.train(**layout, **as_sweep(RUNS))
    kill = saving_each(1, 'case $PPTRAIN_RUN$PPTRAIN_CHECKPOINT in wide*02.h5) kill -s KILL "$PPID";; esac')
    small.run(status=-9 if ranks == 1 else 137, **layout, **kill, **as_sweep(RUNS))
    assert saved_step(small.output / "wide") == 2
    resumed = small.train(output_dir=small.output, **layout, **as_sweep(RUNS))
    for name, changes in RUNS.items():
        assert_alike(swept / name, small.train(**layout, **changes), 1e-6)  # alone, it may get another split
        assert_identical(resumed / name, swept / name)


@needs_simulator
@pytest.mark.parametrize("options", [{"model__matmul": "int8"}, {"hardware__offload_optimizer": True}])
def test_a_sweep_on_simulated_cards(small, options):
    runs = {name: RUNS[name] for name in ("wide", "tokens")}
    small.settings.update({"train.steps": 3, "train.examples_per_step": 2, "data.eval_fraction": None})
    layout = {"device": "cuda", "ranks": 3, "hardware__stages": 3, "hardware__micro_batch_tokens": 30, **options}
    swept = small.train(**layout, **as_sweep(runs))
    for name, changes in runs.items():
        assert_alike(swept / name, small.train(**layout, **changes), 1e-5)


def test_one_run_adapts_the_experts_and_another_has_dropout(small):
    small.settings["model.path"] = write_family(small.folder / "model", "qwen3_moe")
    runs = {"experts": {"lora.dropout": 0}, "dense": {"lora.targets": "dense", "lora.rank": 16}}
    swept = small.train(**as_sweep(runs))
    for name, changes in runs.items():
        assert_identical(swept / name, small.train(**changes))


def test_preference_pairs_from_different_starts(job, chat_model):
    pairs = [{"prompt": f"Day {i}", "chosen": "at noon " * (i + 1), "rejected": "never"} for i in range(4)]
    job.settings.update({"model.path": chat_model, "data.path": write_jsonl(job.folder / "pairs.jsonl", pairs)})
    job.settings.update({"train.examples_per_step": 2, "train.epochs": 2, "hardware.stages": 2, "hardware.chunks": 1})
    job.settings["hardware.micro_batch_tokens"] = 64
    runs = {"new": {}, "on-top": {"lora.init_from": job.train(ranks=2) / "adapter"}}
    swept = job.train(ranks=2, **as_sweep(runs))
    for name, changes in runs.items():
        assert_identical(swept / name, job.train(ranks=2, **changes))


def test_a_run_that_diverges_stops_and_the_table_ranks_the_others(small):
    rates = {"wild": 1e30, "slow": 1e-5, "fast": 1e-2}
    runs = {name: {"optimizer.learning_rate": rate} for name, rate in rates.items()}
    layout = {"ranks": 2, "hardware__stages": 2}
    result = small.run(**layout, **as_sweep(runs))
    swept, table = small.output, result.stdout.splitlines()[1:]
    assert "warning: wild: the loss at step 2 is not finite" in result.stderr and saved_step(swept / "wild") == 1
    losses = {name: read_metrics(swept / name, "eval_loss")[-1]["eval_loss"] for name in ("slow", "fast")}
    wanted = [[name, f"{losses[name]:.4f}"] for name in sorted(losses, key=losses.get)]
    assert [line.split()[:2] for line in table] == [*wanted, ["wild", "diverged"]]
    page = (swept / "report.html").read_text()
    assert page.count("<polyline") == 4 * len(runs) and "finished" in page and "optimizer.learning_rate = 0.01" in page
    assert "the run failed" in (swept / "wild/report.html").read_text()
    assert_identical(swept / "fast", small.train(**layout, **runs["fast"]))
    assert small.run(output_dir=swept, **layout, **as_sweep(runs)).stdout == result.stdout
    assert "every run" in small.refusal(status=1, **as_sweep({"wild": runs["wild"]}))


def test_a_signal_saves_every_run(small):
    runs = {name: RUNS[name] for name in ("plain", "wide")}
    options = {"ranks": 2, "hardware__stages": 2, "train__steps": 12, **as_sweep(runs)}
    stall = saving_each(1, "case $PPTRAIN_CHECKPOINT in *plain/*03.h5) sleep 999;; esac")
    command = small.command(**options, **stall)
    stopped = small.output
    with subprocess.Popen(map(str, command), stderr=subprocess.DEVNULL) as process:
        wait_for(lambda: steps_done(stopped / "plain") >= 4)
        process.send_signal(signal.SIGUSR1)
        assert process.wait(60) == 75
    assert all(3 <= saved_step(stopped / name) == steps_done(stopped / name) < 12 for name in runs)
    small.run(output_dir=stopped, **options)
    unbroken = small.train(**options)
    for name in runs:
        assert_identical(stopped / name, unbroken / name)


def test_a_run_of_a_sweep_is_an_ordinary_one_and_more_may_join(small, tmp_path):
    small.settings["optimizer.schedule"] = "constant"
    swept = small.train(**as_sweep({"wide": RUNS["wide"]}))
    own = shutil.copy(swept / "wide/resolved_config.toml", tmp_path)
    assert "Resuming after step 5" in run([PPTRAIN, own, "--set", "train.steps=6"]).stderr
    last = read_metrics(swept / "wide", "eval_loss")[-1]["eval_loss"]
    assert json.loads(run([PPTRAIN, "eval", own]).stdout)["eval_loss"] == pytest.approx(last, rel=1e-5)
    run([PPTRAIN, "merge", own, "--output", tmp_path / "merged"])
    runs = as_sweep({name: RUNS[name] for name in ("plain", "wide")})
    assert "wide: This run is already finished" in small.run(output_dir=swept, train__steps=6, **runs).stderr
    assert_alike(swept / "plain", small.train(train__steps=6, ranks=2))
    assert "holds a single run" in small.refusal(output_dir=small.output, **runs)
    assert "resolved_config.toml" in small.refusal("eval", output_dir=swept, **runs)
    assert "lora.rank was 12" in the_error(small.run(status=2, output_dir=swept, **as_sweep({"wide": {}})))


def test_the_plan_counts_every_adapter_and_the_overlap(job, tmp_path):
    job.settings = {"model.path": write_shape(tmp_path, "Llama-3.1-70B"), "data.path": "none"}
    fixed = {"train.examples_per_step": 4, "hardware.stages": 8, "hardware.chunks": 1, "hardware.recompute": "all"}

    def plan(**options):
        words = ["--gpus", "8xrtx4090", "--json", *overrides(fixed)]
        return json.loads(job.run("plan", *words, **options).stdout)

    alone, swept = plan(), plan(**as_sweep({"a": {}, "b": {}, "c": {}, "d": {"lora.rank": 32}}))
    adapter_bytes = [sum(stage["bytes"]["adapter"] for stage in found["stages"]) for found in (alone, swept)]
    assert adapter_bytes[1] == 5 * adapter_bytes[0]
    assert swept["estimate"]["tokens_per_second"] > 2 * alone["estimate"]["tokens_per_second"]
