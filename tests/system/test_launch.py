"""Faults of launchers and hosts, under the real mpirun."""

import os
import re

import pytest

import tokenizer_samples
from harness import BUILD, MPIRUN, PPTRAIN, in_namespace, needs_namespaces, run, the_error
from reference import tiny
from reference.files import write_jsonl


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
def test_a_small_dev_shm_is_named_with_its_remedy(job):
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
