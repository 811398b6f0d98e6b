"""Jobs that are signalled, killed or frozen."""

import contextlib
import os
import random
import re
import signal
import time
from pathlib import Path

import pytest

from harness import DEVICES, ROOT, the_error
from outputs import assert_alike, assert_identical, checkpoints, saved_step, steps_done
from processes import PATIENCE, Running, command_line, descendants, wait_for
from reference import tiny
from reference.files import write_jsonl
from runs import after_each, faulty_disk, stalled_after, with_chance


@pytest.mark.parametrize("device", DEVICES)
def test_a_signal_to_any_one_rank_saves_the_last_finished_step(job, tmp_path, device):
    steps = 12 if device == "cpu" else 7
    with_chance(job, steps).settings["hardware.stages"] = 3
    unbroken = job.train(ranks=3, device=device)
    output = tmp_path / "signalled"
    for rank, number in enumerate((signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)):
        before = saved_step(output)
        stalled = before + max(1, steps // 3 - 2)
        stall = stalled_after(stalled)
        with Running(job.command(ranks=3, device=device, output_dir=output, **stall)) as running:
            pid = running.pid_of(rank)
            running.wait_for(lambda stalled=stalled: steps_done(output) > stalled)
            os.kill(pid, number)
            running.ends_with(75)
            assert f"step {steps_done(output)} of {steps} is saved" in running.stderr
        assert saved_step(output) == steps_done(output) > before
    job.run(ranks=3, device=device, output_dir=output)
    assert_identical(output, unbroken)


def blocked_signals(task):
    return int(re.search(r"SigBlk:\s*(\w+)", (task / "status").read_text())[1], 16)


@pytest.mark.parametrize("device", DEVICES)
def test_no_computing_thread_can_take_a_signal(job, tmp_path, device):
    """oneDNN's GEMM has no stack for a handler to run on."""
    command = job.command(ranks=2, device=device, train__steps=10**6, **after_each(1, "exec sleep 99"))
    with Running(command, {"OMP_NUM_THREADS": "3"}) as running:
        running.wait_for(lambda: steps_done(job.output) == 2)
        rank = Path(f"/proc/{running.pid_of(0)}")
        caught = int(re.search(r"SigCgt:\s*(\w+)", (rank / "status").read_text())[1], 16)
        faults = (signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGABRT, signal.SIGILL, signal.SIGTRAP)
        caught &= (1 << 31) - 1 - sum(1 << number - 1 for number in faults)
        tasks = list((rank / "task").iterdir())
        exposed = [(task / "comm").read_text() for task in tasks if caught & ~blocked_signals(task)]
        assert caught >> signal.SIGTERM - 1 & 1 and len(tasks) > 3 and exposed == ["signals\n"]
        [child] = running.wait_for(lambda: [p for p in descendants(rank.name) if command_line(p).startswith(b"sleep")])
        assert blocked_signals(Path(f"/proc/{child}")) == 0


def test_a_signal_at_a_random_moment_always_saves(job, tmp_path):
    """Long examples keep the threads in their GEMMs for most of the time."""
    chance = random.Random(7)
    examples = ({"input_ids": [chance.randrange(300) for _ in range(512)]} for _ in range(8))
    model = tiny.write_model(tmp_path / "wide", num_hidden_layers=1, hidden_size=576, intermediate_size=1536)
    job.settings.update({"model.path": model, "data.path": write_jsonl(tmp_path / "long.jsonl", examples)})
    job.settings.update({"train.steps": 10**6, "train.examples_per_step": 1, "output_dir": tmp_path / "out"})
    job.settings["model.matmul"] = "exact"
    for _ in range(int(os.environ.get("PPTRAIN_TEST_SIGNALS", 10))):
        before = saved_step(tmp_path / "out")
        with Running(job.command()) as running:
            running.wait_for(lambda before=before: steps_done(job.output) > before)
            time.sleep(chance.uniform(0, 0.1))
            running.process.send_signal(chance.choice([signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP]))
            running.ends_with(75)
        assert saved_step(job.output) == steps_done(job.output) > before


@pytest.mark.parametrize("launcher", [False, True])
def test_a_second_signal_ends_the_wait_for_a_copy(job, launcher):
    options = {"train__steps": 10**6, **after_each(10**6, "sleep 999")}
    command = [ROOT / "launch/run", job.config(**options)] if launcher else job.command(**options)
    with Running(command, {"PPTRAIN_RANKS": "2"}) as running:
        running.wait_for(lambda: steps_done(job.output))
        running.process.terminate()
        running.wait_for(lambda: "Waiting for checkpoint.copy_command to copy it; a second signal" in running.stderr)
        os.kill(running.pid_of(1) if launcher else running.process.pid, signal.SIGUSR2)  # as launchers repeat it
        time.sleep(0.3)
        assert running.alive()
        running.process.terminate()
        printed = running.ends_with(75).stderr
    assert "only on this machine" in printed and saved_step(job.output) == steps_done(job.output)
    assert "abort" not in printed and "-----" not in printed


def test_launch_run_shows_what_else_mpirun_says(job):
    with Running([ROOT / "launch/run", job.config(train__steps=10**6)], {"PPTRAIN_RANKS": "2"}) as running:
        running.wait_for(lambda: steps_done(job.output))
        os.kill(running.pid_of(1), signal.SIGKILL)
        running.ends_with(137)
        wait_for(lambda: "signal 9" in running.stderr)


def test_the_step_in_flight_is_abandoned(job, tmp_path):
    """The second step would take minutes."""
    lengths = [8] * 400 + [4000] * 400
    data = write_jsonl(tmp_path / "long.jsonl", ({"input_ids": [1] * n, "labels": [1] * n} for n in lengths))
    options = {"data__path": data, "train__shuffle": False, "train__examples_per_step": 400, "train__max_length": 4000}
    with Running(job.command(ranks=2, hardware__stages=2, **options)) as running:
        running.wait_for(lambda: steps_done(job.output) == 1)
        time.sleep(0.5)
        os.kill(running.pid_of(1), signal.SIGTERM)
        assert "step 1 of 2 is saved" in running.ends_with(75).stderr


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_signal_before_the_first_step_ends_the_job_at_once(job, tmp_path, ranks):
    os.mkfifo(tmp_path / "never")
    with Running(job.command(ranks=ranks, data__path=tmp_path / "never")) as running:
        running.wait_for(lambda: "Rank 0" in running.stderr)
        os.kill(running.pid_of(1) if ranks > 1 else running.process.pid, signal.SIGINT)
        assert "nothing new to save" in running.ends_with(75).stderr


def test_a_signal_cuts_an_outdated_copy_short_and_leaves_no_command_behind(job, tmp_path):
    copy = f'case $PPTRAIN_CHECKPOINT in *000001.h5) sleep 999;; *) cp "$PPTRAIN_CHECKPOINT" {tmp_path};; esac'
    with Running(job.command(train__steps=99, **after_each(1, copy))) as running:
        running.wait_for(lambda: steps_done(job.output) == 2 and len(list(descendants(running.process.pid))) >= 3)
        commands = list(descendants(running.process.pid))
        running.process.terminate()
        running.ends_with(75)
    assert (tmp_path / "step-000002.h5").exists()
    for pid in commands:
        with contextlib.suppress(FileNotFoundError), open(f"/proc/{pid}/stat") as state:
            assert state.read().split()[2] == "Z"


def test_on_a_slow_disk_mpirun_keeps_the_last_checkpoint_and_launch_run_waits_for_a_new_one(job, tmp_path):
    job.settings.update({"output_dir": tmp_path / "out", "train.steps": 10**5})
    slow_disk = {**faulty_disk(tmp_path / "out/checkpoints", sync_ms=3000), "PPTRAIN_RANKS": "2"}
    (tmp_path / "out/checkpoints").mkdir(parents=True)

    def signalled(command, number):
        before = saved_step(job.output)
        with Running(command, slow_disk, start_new_session=True) as running:
            running.wait_for(lambda: "Split" in running.stderr and steps_done(job.output) > before + 2)
            os.killpg(running.process.pid, number)  # as a terminal does
            return running.process.wait(timeout=PATIENCE)

    for number in (signal.SIGINT, signal.SIGTERM):
        assert signalled([ROOT / "launch/run", job.config()], number) == 75
        assert saved_step(job.output) == steps_done(job.output) > 0
    kept = {path: path.read_bytes() for path in checkpoints(job.output)}
    assert signalled(job.command(ranks=2), signal.SIGTERM) != 0
    assert kept == {path: path.read_bytes() for path in checkpoints(job.output)}


@pytest.mark.parametrize("seconds", [0.05, 0.2, 0.4])
def test_launch_run_also_stops_a_job_that_is_just_starting(job, seconds):
    with Running([ROOT / "launch/run", job.config(train__steps=10**6)], {"PPTRAIN_RANKS": "2"}) as running:
        running.wait_for(lambda: any(b"mpirun" in command_line(pid) for pid in descendants(running.process.pid)))
        time.sleep(seconds)
        running.process.terminate()
        running.ends_with(75)


@pytest.mark.parametrize("rank", [0, 2])
def test_a_frozen_rank_is_named(job, rank):
    with Running(job.command(ranks=3, train__steps=10**6, hardware__timeout_seconds=3)) as running:
        running.wait_for(lambda: steps_done(job.output))
        os.kill(running.pid_of(rank), signal.SIGSTOP)
        assert re.search(f"rank {rank} on .* has been silent for 3 s.*; it was ", the_error(running.ends_with(1)))


@pytest.mark.parametrize("rank", [0, 2])
def test_a_dead_rank_is_named(job, rank):
    with Running(job.command(ranks=3, train__steps=10**6)) as running:
        running.wait_for(lambda: steps_done(job.output))
        os.kill(running.pid_of(rank), signal.SIGKILL)
        assert re.search(f"rank {rank} on .* may have died; it was ", running.ends_with(137).stderr)


def test_random_ranks_are_killed_at_random_moments(job, tmp_path):
    kills = int(os.environ.get("PPTRAIN_TEST_KILLS", 6))
    chance = random.Random(5)
    job.settings["model.path"] = tiny.write_model(tmp_path / "four", num_hidden_layers=4)
    with_chance(job, 12 * kills).settings["optimizer.learning_rate"] = 1e-4
    unbroken = job.train()
    output = tmp_path / "killed"
    for _ in range(kills):
        ranks, before = chance.randint(1, 4), saved_step(output)
        # However late the kill comes, the job gets no further than ten steps.
        pause = f"step=${{PPTRAIN_CHECKPOINT##*-}}; sleep 0.03; test ${{step%.h5}} -le {before + 7} || sleep 999"
        slowly = after_each(chance.randint(1, 3), pause)
        with Running(job.command(ranks=ranks, output_dir=output, **slowly)) as running:
            victim = running.pid_of(chance.randrange(ranks)) if ranks > 1 else running.process.pid
            if chance.random() < 0.8:
                goal = before + chance.randint(1, 5)
                running.wait_for(lambda goal=goal, b=before: saved_step(output) > b and steps_done(output) >= goal)
            time.sleep(chance.uniform(0, 0.06))
            os.kill(victim, signal.SIGKILL)
            time.sleep(chance.uniform(0, 0.02))  # the other ranks go on for a moment
            assert "damaged" not in running.stderr and "another job" not in running.stderr
        assert saved_step(output) >= before
    assert kills // 2 < saved_step(output) < 12 * kills
    job.run(ranks=2, output_dir=output)
    assert_alike(output, unbroken)
