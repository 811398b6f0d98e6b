"""The batch scripts, under a real Slurm of two nodes on this machine."""

import os
import shutil
import socket
import subprocess
import time

import pytest

from harness import BUILD, ROOT, run
from outputs import assert_identical, checkpoints, steps_done
from processes import wait_for
from runs import throttled, with_chance

pytestmark = [
    pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("slurmctld"), reason="needs root and slurm-wlm"),
    pytest.mark.xdist_group("slurm"),
]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


class Slurm:
    def __init__(self, folder):
        self.folder, self.daemons = folder, []
        self.env = {"SLURM_CONF": str(folder / "slurm.conf"), "PPTRAIN_HOME": str(ROOT), "PPTRAIN_BUILD": str(BUILD)}
        node = "NodeHostname=localhost NodeAddr=127.0.0.1 CPUs=4 RealMemory=9999"
        (folder / "slurm.conf").write_text(f"""ClusterName=test
            SlurmctldHost={socket.gethostname().split(".")[0]}(127.0.0.1)
            SlurmctldPort={free_port()}
            SlurmUser=root
            AuthInfo=socket={folder}/munge
            CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
            SlurmdParameters=config_overrides
            SchedulerParameters=batch_sched_delay=0,sched_interval=1
            ProctrackType=proctrack/linuxproc
            TaskPlugin=task/none
            SelectType=select/cons_tres
            StateSaveLocation={folder}/state
            SlurmdSpoolDir={folder}/spool-%n
            TmpFS={folder}/spool-%n
            SlurmdLogFile={folder}/%n.log
            SlurmctldPidFile={folder}/controller.pid
            SlurmdPidFile={folder}/%n.pid
            NodeName=a {node} Port={free_port()}
            NodeName=b {node} Port={free_port()}
            PartitionName=debug Nodes=ALL Default=YES State=UP\n""")
        run(["mungekey", "--keyfile", folder / "key"])
        files = [f"--{name}-file={folder}/{name}" for name in ("key", "pid", "seed")]
        self.start("munged", "--foreground", "--force", f"--socket={folder}/munge", *files)
        wait_for((folder / "munge").exists)
        self.start("slurmctld", "-D")
        for node in "ab":
            self.start("slurmd", "-D", "-N", node)

    def start(self, *command):
        with open(self.folder / "daemons.log", "a") as log:
            self.daemons.append(subprocess.Popen(command, env={**os.environ, **self.env}, stdout=log, stderr=log))

    def __call__(self, *command, **env):
        return run(command, {**self.env, **env}, cwd=self.folder).stdout.strip()

    def finish_queue(self):
        def is_empty():
            states = [line.split() for line in self("squeue", "--noheader", "--format=%i %r").splitlines()]
            for job, reason in states:
                if reason == "BeginTime":  # Slurm holds a requeued job for two minutes
                    time.sleep(2)  # the nodes refuse a start in the second in which its credentials were revoked
                    self("scontrol", "update", f"jobid={job}", "StartTime=now")
            return not states

        wait_for(is_empty)


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    cluster = Slurm(tmp_path_factory.mktemp("slurm"))
    try:
        wait_for(lambda: cluster("sinfo", "--noheader", "--format=%D %t") == "2 idle")
        yield cluster
        cluster("scancel", "--partition=debug")
        cluster.finish_queue()
    finally:
        for daemon in reversed(cluster.daemons):
            daemon.terminate()
            daemon.wait()


def submit(slurm, script, config, *options, **env):
    small = ["--parsable", "--gres=none", "--cpus-per-task=1", "--mem=1G"]
    return slurm("sbatch", *small, *options, ROOT / "slurm" / script, config, **env)


def log_of(slurm, job):
    path = slurm.folder / f"slurm-{job}.out"
    return path.read_text() if path.exists() else ""


@pytest.mark.parametrize(
    "script, launcher, options",
    [
        # The script's own signal, five minutes before the limit, is due as soon as Slurm looks.
        ("several-nodes.sbatch", "", ["--ntasks-per-node=1", "--time=4"]),
        ("one-node.sbatch", "mpirun", ["--ntasks-per-node=2"]),
        ("one-node.sbatch", "", ["--ntasks-per-node=2", "--no-requeue"]),
    ],
)
def test_a_job_saves_before_its_limit_and_continues_to_the_adapter(slurm, job, tmp_path, script, launcher, options):
    with_chance(job, 300).settings["hardware.stages"] = 2
    unbroken = job.train(ranks=2, env={"OMP_NUM_THREADS": "1"})
    hold, slowly = throttled(tmp_path)
    first = submit(slurm, script, job.config(**slowly), *options, PPTRAIN_LAUNCHER=launcher, OMP_NUM_THREADS="1")
    if "--time=4" not in options:
        wait_for(lambda: checkpoints(job.output))
        slurm("scancel", "--batch", "--signal=USR1", first)
    wait_for(lambda: "is saved" in log_of(slurm, first))
    hold.unlink()
    if "--time=4" in options:
        wait_for(lambda: slurm("squeue", "--noheader", "--format=%t") == "PD")
        slurm("scontrol", "update", f"jobid={first}", "TimeLimit=60")
    slurm.finish_queue()
    last = int(first) + ("--no-requeue" in options)
    assert "Resuming after step" in log_of(slurm, last) and "Rank 1 on" in log_of(slurm, last)
    assert_identical(job.output, unbroken)


def test_a_cancelled_job_saves_and_stays_cancelled(slurm, job):
    first = submit(slurm, "one-node.sbatch", job.config(train__steps=10**6), "--ntasks-per-node=2")
    wait_for(lambda: steps_done(job.output))
    slurm("scancel", first)
    slurm.finish_queue()
    assert f"step {steps_done(job.output)} of 1000000 is saved" in log_of(slurm, first)
