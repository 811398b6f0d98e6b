"""Faults of launchers and hosts, under the real mpirun."""

import json
import os
import pty
import re
import subprocess

import pytest

import tokenizer_samples
from harness import BUILD, DEVICES, MPIRUN, in_namespace, needs_namespaces, run, the_error
from reference import tiny
from reference.files import write_jsonl

PPTRAIN = BUILD / "pptrain"


def test_tasks_that_mpi_did_not_join_are_refused(job):
    error = job.refusal(env={"SLURM_STEP_NUM_TASKS": "4"})
    assert "started 4 tasks" in error and "srun --mpi=pmix" in error


def test_ranks_must_have_one_binary_one_config_and_one_model(job, tmp_path):
    config = job.config(model__path="model")
    for name, epsilon in (("a", 1e-5), ("b", 1e-6)):
        tiny.write_model(tmp_path / name / "model", rms_norm_eps=epsilon)
    other = tmp_path / "pptrain"
    other.write_bytes(PPTRAIN.read_bytes() + b"\0")
    other.chmod(0o755)

    def error_with(folder, *second):
        first = ["-np", 1, "-wdir", tmp_path / "a", PPTRAIN, config]
        return the_error(run([*MPIRUN, *first, ":", "-np", 1, "-wdir", tmp_path / folder, *second], status=2))

    assert "another pptrain binary" in error_with("a", other, config)
    assert "(train.seed = 5)" in error_with("a", PPTRAIN, config, "--set", "train.seed=5")
    assert "another version of model" in error_with("b", PPTRAIN, config)


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_a_rank_that_mpirun_pinned_takes_its_share_of_the_cores(job):
    def threads(*options):
        printed = run(
            [BUILD / "mpirun", "--allow-run-as-root", *options, *job.command()], env={"OMP_NUM_THREADS": ""}
        ).stderr
        return [int(count) for count in re.findall(r"(\d+) threads?\n", printed)]

    [alone] = threads("-np", 1)
    assert alone >= 2
    assert threads("-np", 2) == [alone // 2] * 2
    assert threads("-np", 1, "--bind-to", "hwthread") == [1]


@needs_namespaces
def test_a_small_dev_shm_is_named_with_its_cure(job):
    printed = in_namespace("--mount", "mount -t tmpfs -o size=64M shm /dev/shm", job.command(ranks=2)).stderr
    assert printed.count("/dev/shm has") == 1 and "--shm-size" in printed


@needs_namespaces
def test_a_full_or_read_only_disk_is_refused_before_training(job, tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    for options, message in (("size=1M", "Make room"), ("ro", "no folder that you can write to")):
        setup = f"mount -t tmpfs -o {options} disk {disk}"
        assert message in the_error(in_namespace("--mount", setup, job.command(output_dir=disk / "out"), status=2))


@needs_namespaces
def test_dockers_bridge_is_named_with_the_setting_that_cures_it(job, tmp_path):
    """Two hosts, by name, in a network of the test's own."""
    agent = tmp_path / "agent"
    agent.write_text('#!/bin/sh\nhost=$1; shift\nexec unshare --uts sh -c "hostname $host; $*"\n')
    agent.chmod(0o755)
    network = """ip link set lo up; ip link add eth0 type veth peer name docker0
        ip address add 192.0.2.1/25 dev eth0; ip address add 192.0.2.129/25 dev docker0
        ip link set eth0 up; ip link set docker0 up"""
    hosts = [*MPIRUN, "--mca", "plm_rsh_agent", agent, "--mca", "if_base_do_not_resolve", 1, "--host", "one,two"]
    printed = in_namespace("--net", network, [*hosts, *job.command()]).stderr
    assert "one has virtual interfaces (docker0)" in printed and "Rank 1 on two" in printed
    cure = re.search(r"`mpirun (.*)`", printed)[1].split()
    assert "NCCL_SOCKET_IFNAME=eth0" in cure
    assert "warning" not in in_namespace("--net", network, [*hosts, *cure, *job.command()]).stderr


def test_slow_tokenizing_that_makes_progress_is_not_timed_out(job, tmp_path):
    slow = "{% for i in range(99999) %}{% for j in range(9) %}{% endfor %}{% endfor %}{{ messages[0].content }}</s>"
    chats = [{"messages": [{"role": "assistant", "content": "Monday"}]}] * 25
    options = {
        "model__path": tokenizer_samples.write_model(tmp_path / "slow", template=slow),
        "data__path": write_jsonl(tmp_path / "chats.jsonl", chats),
    }
    assert "Trained on" in job.run(ranks=2, hardware__timeout_seconds=3, train__steps=1, **options).stderr


def test_a_rank_that_is_stuck_is_named(job, tmp_path):
    os.mkfifo(tmp_path / "never")
    error = job.refusal(ranks=2, data__path=tmp_path / "never", hardware__timeout_seconds=3, status=1)
    assert "no progress for 3 s" in error and "rank 0 on" in error and "rank 1" not in error


def test_a_terminal_gets_a_bar_and_a_log_gets_plain_lines(job):
    options = {"ranks": 2, "train__steps": 400}
    assert not re.search("[\r\033]", job.run(**options).stderr)
    screen, terminal = pty.openpty()
    with subprocess.Popen(map(str, job.command(**options)), stdin=subprocess.DEVNULL, stderr=terminal):
        shown = b""
        while b"Trained on" not in shown and b"error" not in shown:
            shown += os.read(screen, 65536)
    assert re.search(rb"Training \[#*-*\] +\d+%  step \d+/400  loss [\d.]+  \d+ tokens/s  \w+ left", shown)


@pytest.mark.parametrize("device", DEVICES)
def test_bench_needs_only_the_config_and_traces_the_schedule(job, tmp_path, weightless, device):
    options = {
        "model__path": weightless,
        "data__path": "absent",
        "train__max_length": 64,
        "hardware__micro_batch_tokens": 64,
        "hardware__chunks": 1,
    }
    result = job.run(
        "bench", "--json", "--trace", tmp_path / "trace.json", ranks=2, device=device, hardware__stages=2, **options
    )
    report = json.loads(result.stdout)
    assert report["step_tokens"] == 4 * 64 and len(report["ranks"]) == 2
    assert report["operations"]["attention"]["calls"] == 4 * 5
    assert 0 < report["idle_share"] < 1
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    first_stage = [event["name"] for event in events if event["ph"] == "X" and event["tid"] == 0]
    assert first_stage[:4] == ["forward 1", "forward 2", "backward 1", "forward 3"]
