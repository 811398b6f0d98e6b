"""Disks that fail, fill up, crawl, are shared or vanish."""

import itertools
import shlex
import shutil
import signal

import pytest

from harness import in_namespace, needs_namespaces, the_error
from outputs import adapter_in, assert_identical, checkpoints, saved_step, steps_done
from processes import Running, command_line, descendants
from reference import tiny
from runs import after_each, faulty_disk, killed_after, throttled, with_chance


@pytest.mark.parametrize("fault", ["full", "kill"])
def test_a_fault_at_any_write_sync_or_rename_loses_nothing(job, tmp_path, fault):
    """Through a first save, one that replaces it, and the same again after a resume."""
    with_chance(job, 3).settings.update({"checkpoint.every_steps": 1, "checkpoint.keep": 1, "train.eval_every": 2})
    job.settings.update(
        {"model.path": tiny.write_model(tmp_path / "one", num_hidden_layers=1), "lora.targets": "v_proj"}
    )
    unbroken = job.train()
    hit, highest = set(), 0
    for number in itertools.count(1):
        output = tmp_path / f"fault-{number}"
        for attempt in range(2):
            with Running(job.command(output_dir=output), faulty_disk(output, fault=fault, fault_at=number)) as faulty:
                status = faulty.process.wait()
                if "injected at" not in faulty.stderr:
                    assert status == 0, faulty.stderr
                    break
                hit.add(faulty.stderr.split("injected at ")[1].split()[0])
                if fault == "full":
                    assert status == 1 and f"cannot write {output}" in the_error(faulty), faulty.stderr
            if attempt == 0:
                highest = max(highest, saved_step(output))
                assert saved_step(output) >= highest - 1  # training can be one step ahead of the save
            assert not (output / "adapter").exists() or adapter_in(output)
        assert "damaged" not in job.run(output_dir=output, env=faulty_disk(output)).stderr
        assert_identical(output, unbroken)
        assert not list(output.rglob("*.partial")) and len(checkpoints(output)) == 1
        if attempt == 0:
            break
    assert hit == {"write", "sync", "rename"} and highest == 3


@needs_namespaces
def test_a_disk_that_fills_up_leaves_the_last_checkpoint(job, tmp_path):
    unbroken = with_chance(job, 6).train()
    disk = tmp_path / "disk"
    disk.mkdir()
    fill = f"case $PPTRAIN_CHECKPOINT in *2.h5) cat /dev/zero >{disk}/other; true;; esac"
    command = job.command(ranks=2, output_dir=disk / "out", **after_each(2, fill))
    script = f"{shlex.join(map(str, command))}; status=$?; cp -r {disk}/out {tmp_path}/rescued; exit $status"
    result = in_namespace("--mount", f"mount -t tmpfs -o size=40M disk {disk}", ["sh", "-c", script], status=1)
    assert f"cannot write {disk}/out/" in the_error(result) and "No space left" in the_error(result)
    assert "Resuming after step 2" in job.run(ranks=2, output_dir=tmp_path / "rescued").stderr
    assert steps_done(tmp_path / "rescued") == steps_done(unbroken)


def test_training_goes_on_while_a_checkpoint_is_written(job, tmp_path):
    gate = tmp_path / "gate"
    gate.touch()
    command = job.command(train__steps=20, checkpoint__every_steps=10)
    with Running(command, faulty_disk(job.output, gate=gate)) as running:
        running.wait_for(lambda: steps_done(job.output) == 20)
        assert checkpoints(job.output) == []
        gate.unlink()
        running.ends_with(0)
    assert len(checkpoints(job.output)) == 2


def test_a_disk_that_hangs_ends_the_job(job, tmp_path):
    environment = faulty_disk(tmp_path, gate=tmp_path)
    error = job.refusal(ranks=2, env=environment, hardware__timeout_seconds=2, status=1)
    assert "no progress for 2 s" in error and "waiting for a checkpoint to be written" in error


@pytest.mark.parametrize("locks", ["flock", "none"])
def test_a_live_job_keeps_others_out_and_a_dead_one_does_not(job, tmp_path, locks):
    _, slowly = throttled(tmp_path)
    job.settings.update({"output_dir": tmp_path / "out", "train.steps": 200})
    environment = faulty_disk(tmp_path, locks=locks)
    with Running(job.command(**slowly), environment) as first:
        first.wait_for(lambda: checkpoints(job.output))
        assert "another job is running" in job.refusal(env=environment)
        assert first.alive()
    assert "Resuming" in job.run(env=environment).stderr


def test_a_job_that_was_suspended_gives_way_to_the_one_that_took_over(job, tmp_path):
    _, slowly = throttled(tmp_path)
    with Running(job.command(train__steps=10**4, **slowly)) as first:
        first.wait_for(lambda: checkpoints(job.output))
        first.process.send_signal(signal.SIGSTOP)
        (job.output / ".claim").write_text("elsewhere 123 0")
        first.process.send_signal(signal.SIGCONT)
        assert "a job on elsewhere has taken over" in the_error(first.ends_with(1))


@pytest.fixture
def remote(job, tmp_path):
    folder = tmp_path / "remote"
    folder.mkdir()
    job.settings["checkpoint.copy_command"] = f'cp "$PPTRAIN_CHECKPOINT" {folder}'
    job.settings["checkpoint.fetch_command"] = f'cp -r {folder}/. "$PPTRAIN_CHECKPOINTS"'
    return folder


def test_a_run_survives_the_loss_of_its_disk(job, remote, tmp_path):
    with_chance(job, 12).settings.update({"train.eval_every": 1, "optimizer.learning_rate": 2e-2})
    unbroken = job.train(checkpoint__copy_command=None)
    options = killed_after(9, first=job.settings["checkpoint.copy_command"])
    output = tmp_path / "it's $(a) folder"
    assert "brought no checkpoint" in job.run(output_dir=output, status=-9, **options).stderr
    for message in ("Resuming after step 9", "already finished"):
        shutil.rmtree(output)
        assert message in job.run(output_dir=output).stderr
        assert_identical(output, unbroken)


def test_a_failed_fetch_is_an_error_that_shows_no_secret(job):
    for command, minutes, reason in (
        ("exit 3 # hunter2", None, "failed with status 3"),
        ("sleep 99 # hunter2", 0.01, "did not end in time"),
    ):
        result = job.run(ranks=2, checkpoint__fetch_command=command, checkpoint__command_minutes=minutes, status=2)
        assert f"checkpoint.fetch_command {reason}" in the_error(result) and "hunter2" not in result.stderr
        assert steps_done(job.output) == 0


def test_a_failed_copy_stops_no_training_and_is_made_up_for(job, remote):
    result = job.run(train__steps=4, checkpoint__every_steps=2, checkpoint__copy_command="false # hunter2", status=1)
    assert "could not be copied" in the_error(result) and "step-000002.h5 is only on this machine" in result.stderr
    assert saved_step(job.output) == 4 and b"hunter2" not in checkpoints(job.output)[-1].read_bytes()
    job.run(train__steps=4, output_dir=job.output)
    assert [path.name for path in remote.iterdir()] == ["step-000004.h5"]


def test_slow_commands_do_not_trip_the_timeout(job):
    slow = {"checkpoint__copy_command": "sleep 2.5", "checkpoint__fetch_command": "sleep 2.5"}
    assert "The adapter is in" in job.run(ranks=2, hardware__timeout_seconds=2, **slow).stderr


def test_a_backup_that_would_never_be_fetched_is_refused(job, remote):
    assert "fetch_command is not" in job.refusal(checkpoint__fetch_command=None)
    job.train()
    nested = f'cp -r {remote} "$PPTRAIN_CHECKPOINTS"'
    assert "into a subfolder, remote" in job.refusal(checkpoint__fetch_command=nested)
    assert steps_done(job.output) == 0


def test_a_cut_backup_replaces_no_checkpoint(job, remote):
    output = job.train(train__steps=4, checkpoint__keep=1)
    [backup], whole = remote.iterdir(), checkpoints(output)[-1].read_bytes()
    backup.write_bytes(whole[:5000])
    (remote / "step-000005.h5").write_bytes(whole[:5000])
    assert "that checkpoint.fetch_command fetched is damaged" in job.refusal(train__steps=4)
    printed = job.run(train__steps=4, output_dir=output).stderr
    assert "already finished" in printed and "the fetched step-000005.h5 is damaged" in printed
    assert [path.read_bytes() for path in (output / "checkpoints").iterdir()] == [whole] == [backup.read_bytes()]


def test_a_fetched_run_and_a_local_one_never_replace_each_other(job, remote):
    job.train(train__steps=4, train__seed=1)
    backup = {path: path.read_bytes() for path in remote.iterdir()}
    for steps in (2, 6):
        output = job.train(train__steps=steps, checkpoint__copy_command=None, checkpoint__fetch_command=None)
        local = {path: path.read_bytes() for path in checkpoints(output)}
        error = job.refusal(train__steps=6, output_dir=output)
        assert "fetch_command fetched a run" in error and "train.seed was 1" in error
        assert "train.seed was 0" in job.refusal(train__steps=6, train__seed=1, output_dir=output)
        assert local == {path: path.read_bytes() for path in checkpoints(output)}
    assert backup == {path: path.read_bytes() for path in remote.iterdir()}


def test_a_command_is_never_shown(job, tmp_path):
    result = job.run(checkpoint__copy_command=["upload", "--key", "hunter2"], status=2)
    assert "checkpoint.copy_command must be one line" in the_error(result) and "hunter2" not in result.stderr
    seen = tmp_path / "environment"
    with Running(
        job.command(**after_each(1, f"env >{seen}.new; mv {seen}.new {seen}; sleep 99; : hunter2"))
    ) as running:
        running.wait_for(seen.exists)
        assert b"hunter2" not in b"".join(map(command_line, descendants(running.process.pid))) + seen.read_bytes()
