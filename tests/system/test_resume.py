"""The same command continues a run, and any other is refused."""

import json
import shutil

import h5py
import numpy as np
import pytest
import xxhash

from editing import edited_tensors
from harness import DEVICES, PPTRAIN, ROOT, needs_simulator, run
from outputs import adapter_in, assert_alike, assert_identical, checkpoints, saved_step
from reference import tiny
from reference.files import read_metrics, write_jsonl
from runs import faulty_disk, killed_after, with_chance


def interrupted(job, step, ranks=1, **options):
    job.run(ranks=ranks, status=-9 if ranks == 1 else 137, **killed_after(step), **options)
    assert saved_step(job.output) == step
    return job.output


def snapshot(output):
    return {path: path.read_bytes() for path in output.rglob("*") if path.is_file() and path.name != ".claim"}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layout", [{}, {"ranks": 4, "hardware__stages": 2, "hardware__offload_optimizer": True}])
def test_a_resume_on_the_same_layout_is_bit_identical(job, device, layout):
    with_chance(job, 7 if device == "cpu" else 3)
    unbroken = job.train(device=device, **layout)
    output = interrupted(job, 2, device=device, **layout)
    assert "Resuming after step 2" in job.run(device=device, output_dir=output, **layout).stderr
    assert_identical(output, unbroken)


@needs_simulator
def test_a_run_moves_between_devices(job):
    unbroken = with_chance(job, 4).train()
    output = interrupted(job, 2, ranks=2, model__precision="fp32")
    job.run(device="cuda", ranks=3, output_dir=output)
    assert_alike(output, unbroken, 5e-3)


def test_h5py_reads_a_checkpoint(job):
    output = with_chance(job, 7).train(checkpoint__every_steps=1, checkpoint__keep=3)
    assert [path.name for path in checkpoints(output)] == [f"step-00000{n}.h5" for n in (5, 6, 7)]
    with h5py.File(checkpoints(output)[-1]) as file:
        assert dict(file.attrs) == {"format_version": 1, "step": 7}
        assert json.loads(file["progress"][()])["examples"] == 7 * 4
        assert file["metrics"][()] == (output / "metrics.jsonl").read_bytes()
        for name, values in adapter_in(output).items():
            assert np.array_equal(file["adapter"][name], values)
            for group in ("adapter", "adamw_mean", "adamw_variance"):
                stored = file[group][name]
                assert stored.shape == values.shape
                assert stored.attrs["xxh128"].decode() == xxhash.xxh128_hexdigest(stored[()].tobytes())


def test_a_checkpoint_of_format_version_1_still_resumes(tmp_path):
    fixture = shutil.copytree(ROOT / "tests/fixtures/format-1", tmp_path / "fixture")
    assert "Resuming after step 4" in run([PPTRAIN, "job.toml"], cwd=fixture).stderr
    run([PPTRAIN, "job.toml", "--set", "output_dir=unbroken"], cwd=fixture)
    assert_alike(fixture / "run", fixture / "unbroken")
    kept, wanted = (adapter_in(fixture / name, "best_adapter") for name in ("run", "unbroken"))
    assert all(np.allclose(kept[name], values, atol=1e-4) for name, values in wanted.items())


@pytest.mark.parametrize(("matmul", "bound"), [("exact", 1e-5), ("int8", 5e-3)])
def test_a_run_with_the_automatic_batch_resumes_to_the_result_of_its_own_version(tmp_path, matmul, bound):
    fixture = shutil.copytree(ROOT / "tests/fixtures/format-1-nf4", tmp_path / "fixture")
    printed = run([PPTRAIN, "job.toml", "--set", f"output_dir={matmul}"], cwd=fixture).stderr
    assert "Resuming after step 3" in printed
    assert_alike(fixture / matmul, fixture / f"{matmul}-finished", bound)
    shares = [[row.get("int8_share") for row in read_metrics(fixture / f"{matmul}{end}")] for end in ("", "-finished")]
    assert shares[0] == shares[1]


def test_the_best_adapter_is_kept_beside_the_last(job):
    options = {"train__eval_every": 1, "optimizer__learning_rate": 2e-2, "checkpoint__keep": 1}
    output = with_chance(job, 12).train(**options)
    best = min(read_metrics(output, "eval_loss")[1:], key=lambda row: row["eval_loss"])
    assert best["step"] < 12
    again = job.train(lora__init_from=output / "best_adapter", train__steps=1)
    assert read_metrics(again, "eval_loss")[0]["eval_loss"] == best["eval_loss"]


def test_a_finished_run_says_so_and_changes_nothing(job):
    output = with_chance(job, 4).train()
    before = snapshot(output)
    assert "already finished" in job.run(ranks=2, output_dir=output).stderr
    assert snapshot(output) == before
    for name in ("adapter", "best_adapter"):
        shutil.rmtree(output / name)
    (output / "metrics.jsonl").write_text("{")
    job.run(output_dir=output)
    assert snapshot(output) == before


def test_a_longer_run_goes_on_without_a_jump(job):
    output = job.train(train__steps=30)
    job.run(output_dir=output, train__steps=60)
    rows = read_metrics(output)
    assert [row["step"] for row in rows] == list(range(1, 61))
    rates = np.array([row["learning_rate"] for row in rows])
    changes = np.abs(np.diff(rates))
    assert changes[29:].max() < changes[2:29].max() and rates[30:].max() > 0.15 * rates.max()
    assert "it has 60 steps, and train.steps now gives only 30" in job.refusal(output_dir=output, train__steps=30)


def test_a_longer_run_at_a_constant_rate_equals_one_that_was_long_from_the_start(job):
    job.settings["optimizer.schedule"] = "constant"
    output = job.train(train__epochs=1.5)
    job.run(output_dir=output, train__epochs=3)
    assert_identical(output, job.train(train__epochs=3))


def test_each_change_that_affects_results_is_refused_by_name(job, model, tmp_path):
    output = interrupted(with_chance(job, 6), 2)
    before = snapshot(output)
    changed = shutil.copytree(model, tmp_path / "changed")
    with edited_tensors(changed / "model-2-of-3.safetensors") as tensors:
        tensors["model.layers.2.mlp.up_proj.weight"][77, 77] += 1
    other_data = write_jsonl(tmp_path / "other.jsonl", tiny.random_examples(22, 30, seed=1))
    cases = {
        "optimizer.learning_rate was 0.001, and is now 0.002": {"optimizer__learning_rate": 2e-3},
        "optimizer.betas was [0.9, 0.999]": {"optimizer__betas": [0.9, 0.95]},
        "train.seed was 0": {"train__seed": 1},
        "train.shuffle was true": {"train__shuffle": False},
        "train.examples_per_step was 4": {"train__examples_per_step": 5},
        "lora.rank was 4": {"lora__rank": 8},
        "lora.dropout was 0.1": {"lora__dropout": 0},
        "lora.targets was q_proj, k_proj": {"lora__targets": ["q_proj"]},
        "lora.init_from was added": {"lora__init_from": output / "adapter"},
        "model.quantization was nf4": {"model__quantization": "none"},
        "data.0.eval_fraction was 0.1": {"data__eval_fraction": 0.2},
        f"data.0 ({other_data}) gives other examples": {"data__path": other_data},
        "eval_data.0 was added": {"eval_data__path": other_data},
        "config.json's rms_norm_eps": {"model__path": tiny.write_model(tmp_path / "eps", rms_norm_eps=1e-6)},
        "tensor model.layers.2.mlp.up_proj.weight": {"model__path": changed, "ranks": 3},
    }
    for message, change in cases.items():
        error = job.refusal(output_dir=output, **change)
        assert message in error and "choose another output_dir" in error
    assert snapshot(output) == before


def test_what_does_not_affect_results_may_change(job, tmp_path):
    unbroken = with_chance(job, 6).train()
    output = shutil.move(interrupted(job, 2), tmp_path / "moved")
    records = map(json.loads, job.settings["data.path"].read_text().splitlines())
    (tmp_path / "copy.jsonl").write_text("".join(json.dumps(r, separators=(",", ":")) + "\r\n" for r in records))
    job.run(
        output_dir=output,
        model__path=tiny.write_model(tmp_path / "one-shard", transformers_version="9"),
        data__path=tmp_path / "copy.jsonl",
        lora__alpha=32.0,
        lora__targets=["v_proj", "q_proj", "k_proj", "o_proj", "up_proj", "gate_proj", "down_proj"],
        hardware__recompute="all",
        checkpoint__keep=5,
    )
    assert_identical(output, unbroken)


def test_a_damaged_checkpoint_is_passed_over(job, tmp_path):
    job.settings.update({"checkpoint.every_steps": 2, "train.steps": 4, "lora.targets": ["q_proj"]})
    unbroken = job.train()
    whole = checkpoints(unbroken)[-1].read_bytes()
    chance = np.random.default_rng(0)
    damaged = [b"", whole[: len(whole) // 2], whole[:-1], bytes(len(whole))]
    for place in chance.integers(len(whole), size=40):
        damaged.append(whole[:place] + bytes([whole[place] ^ 1 << chance.integers(8)]) + whole[place + 1 :])
    noticed = 0
    for number, content in enumerate(damaged):
        output = shutil.copytree(unbroken, tmp_path / f"copy-{number}", ignore=shutil.ignore_patterns("adapter"))
        checkpoints(output)[-1].write_bytes(content)
        printed = job.run(output_dir=output, env=faulty_disk(output)).stderr
        assert_identical(output, unbroken)
        if "already finished" not in printed:  # some bytes of the file are unused
            assert "step-000004.h5 is damaged" in printed and "Resuming after step 2" in printed
            noticed += 1
    assert noticed > 35


def test_a_run_never_starts_again_over_what_it_cannot_read(job):
    output = job.train()
    with h5py.File(checkpoints(output)[0], "r+") as file:
        file.attrs["format_version"] = 2
    assert "Update pptrain" in job.refusal(output_dir=output)
    checkpoints(output)[0].write_text("damaged")
    before = snapshot(output)
    assert "every checkpoint" in job.refusal(output_dir=output)
    assert snapshot(output) == before
    shutil.rmtree(output / "checkpoints")
    assert "adapter of an earlier run" in job.refusal(output_dir=output)
    (output / "adapter").rename(output / "best_adapter")
    assert "earlier run in best_adapter/" in job.refusal(output_dir=output)


@pytest.mark.parametrize("name", ["metrics.jsonl", "report.html", "resolved_config.toml", "adapter.partial"])
def test_a_run_leaves_the_users_own_files(job, tmp_path, name):
    (tmp_path / name).write_text("mine")
    job.run(output_dir=tmp_path, status=0 if name.endswith("partial") else 2)
    assert (tmp_path / name).read_text() == "mine"


@pytest.mark.parametrize("name", ["adapter", "best_adapter"])
@pytest.mark.parametrize("file", ["adapter_model.safetensors", "adapter_config.json"])
def test_an_adapter_that_is_not_the_checkpoints_is_set_aside_and_restored(job, name, file):
    output = with_chance(job, 4).train()
    whole = snapshot(output)
    path = output / name / file
    changed = whole[path][:-20] + b"x" + whole[path][-19:]
    path.write_bytes(changed)
    assert "differs from what the run's checkpoints give" in job.run(output_dir=output).stderr
    now = snapshot(output)
    assert whole.items() <= now.items() and changed in now.values()


def test_a_loss_that_is_not_finite_reaches_no_checkpoint(job):
    options = {"optimizer__learning_rate": 1e30, "train__steps": 9, "checkpoint__every_steps": 1}
    assert "Lower optimizer.learning_rate" in job.refusal(ranks=2, status=1, **options)
    assert saved_step(job.output) == len(read_metrics(job.output)) > 0
    assert all(np.isfinite(values).all() for values in adapter_in(job.output).values())


def test_the_steps_before_a_bad_example_are_saved_and_it_is_named(job, model, tmp_path):
    broken = shutil.copytree(model, tmp_path / "broken")
    with edited_tensors(broken / "model-1-of-3.safetensors") as tensors:
        tensors["model.embed_tokens.weight"][7] = float("nan")
    data = write_jsonl(tmp_path / "d.jsonl", ({"input_ids": [1, 7 if i == 13 else 8, i + 9]} for i in range(20)))
    error = job.refusal(ranks=2, status=1, model__path=broken, data__path=data, train__shuffle=False)
    assert f"step 4 is not finite. The model gives no finite loss for record 14 of {data}, even" in error
    assert "learning_rate" not in error and saved_step(job.output) == 3 and adapter_in(job.output)
    page = (job.output / "report.html").read_text()
    assert "the run failed" in page and "record 14" in page and "http-equiv" not in page


def test_an_adapter_that_is_worse_than_none_is_called_so(job):
    for rate, worse in ((1e-3, False), (0.3, True)):
        with_chance(job, 4).settings["optimizer.learning_rate"] = rate
        data = write_jsonl(job.folder / "same.jsonl", tiny.random_examples(22, 30)[:4])
        options = {"data__eval_fraction": None, "eval_data__path": data, "output_dir": job.folder / str(rate)}
        for _ in ("run", "rerun"):
            assert ("worse than none" in job.run(**options).stderr.splitlines()[-1]) == worse
            assert ("worse than none" in (job.output / "report.html").read_text()) == worse


def test_checkpoints_come_by_the_clock_too(job):
    output = job.train(ranks=2, train__steps=40, checkpoint__every_minutes=1e-9, checkpoint__keep=99)
    assert checkpoints(output)[0].name == "step-000001.h5" and saved_step(output) == 40
