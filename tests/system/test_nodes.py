"""launch/cluster on two nodes: network namespaces with a real sshd, and folders that the other node cannot see."""

import contextlib
import ctypes
import os
import re
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import hub_server
from harness import needs_namespaces, run, the_error
from outputs import assert_identical, saved_step, steps_done
from processes import Running, command_line, wait_for
from runs import after_each, stalled_after, with_chance

pytestmark = [
    needs_namespaces,
    pytest.mark.skipif(not Path("/usr/sbin/sshd").exists(), reason="needs openssh-server"),
    pytest.mark.xdist_group("bundle"),
]
ADDRESSES = {"one": "192.0.2.1", "two": "192.0.2.2"}


class Nodes:
    """Each sees its own folder at `home`, and has an interface that leads nowhere."""

    def __init__(self, folder, bundle):
        self.folder, self.home, self.bundle = folder, folder / "home", bundle
        self.spaces = {name: f"pptrain-{name}-{os.getpid()}" for name in ADDRESSES}
        self.home.mkdir()
        for name, space in self.spaces.items():
            (folder / name).mkdir()
            run(["ip", "netns", "add", space])
        self.ip("one", f"link add eth0 type veth peer name eth0 netns {self.spaces['two']}")
        for name, address in ADDRESSES.items():
            self.ip(name, "link add docker0 type veth peer name nowhere")
            for interface, prefix in (("docker0", "198.51.100.1/24"), ("eth0", f"{address}/24")):
                self.ip(name, f"address add {prefix} dev {interface}")
            for interface in ("lo", "docker0", "nowhere", "eth0"):
                self.ip(name, f"link set {interface} up")
        run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / "key"])
        options = {"HostKey": folder / "key", "AuthorizedKeysFile": folder / "key.pub", "StrictModes": "no"}
        options.update(
            {"PidFile": "none", "ListenAddress": ADDRESSES["two"], "SetEnv": f"HOME={self.home} OMP_NUM_THREADS=1"}
        )
        (folder / "sshd_config").write_text("".join(f"{name} {value}\n" for name, value in options.items()))
        start = f"mount -t tmpfs run /run; mkdir /run/sshd; exec /usr/sbin/sshd -D -f {folder}/sshd_config"
        self.sshd = subprocess.Popen(map(str, self.on("two", "sh", "-ec", start)))
        (folder / "ssh_config").write_text(
            f"Host two\nHostName {ADDRESSES['two']}\nIdentityFile {folder}/key\nUserKnownHostsFile {folder}/known\n"
        )
        (folder / "hosts").write_text("\ufeff# our nodes\r\none slots=1\r\n\r\ntwo  # one a GPU")
        self.env = {"PPTRAIN_SSH": f"ssh -F {folder}/ssh_config", "HOME": str(self.home), "OMP_NUM_THREADS": "1"}
        self.env.update({"HF_HOME": str(self.home / "hf"), "LC_ALL": "C"})
        wait_for(lambda: ":22" in run(self.on("two", "ss", "-ltn")).stdout)

    def ip(self, name, words):
        run(["ip", "-n", self.spaces[name], *words.split()])

    def on(self, name, *command):
        other = self.folder / ("two" if name == "one" else "one")
        setup = f"hostname {name}; mount --bind {self.folder / name} {self.home}; mount -t tmpfs none {other}"
        inside = ["sh", "-ec", f'{setup}; cd {self.home}; exec "$@"', "sh", *command]
        return ["ip", "netns", "exec", self.spaces[name], "unshare", "--uts", "--mount", *inside]

    def command(self, job, hosts="hosts", **changes):
        """The data, the config and the output are on the first node alone."""
        shutil.copy(job.settings["data.path"], self.folder / "one/data.jsonl")
        config = job.config(output_dir=job.folder.name, data__path="data.jsonl", **changes)
        shutil.copy(config, self.folder / "one/job.toml")
        job.output = self.folder / "one" / job.folder.name
        return self.on("one", self.bundle / "launch/cluster", self.folder / hosts, "job.toml")

    def serve_hub(self, model):
        def from_first_node():
            with open(f"/run/netns/{self.spaces['one']}") as space:
                assert ctypes.CDLL(None).setns(space.fileno(), 0) == 0
            return hub_server.serve(model, ADDRESSES["one"], ADDRESSES["one"])

        with ThreadPoolExecutor() as thread:
            return thread.submit(from_first_node).result()

    def pids(self):
        return [
            int(pid) for space in self.spaces.values() for pid in run(["ip", "netns", "pids", space]).stdout.split()
        ]

    def close(self):
        for pid in set(self.pids()) - {os.getpid()}:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.sshd.wait()
        for space in self.spaces.values():
            run(["ip", "netns", "delete", space])


@pytest.fixture(scope="module")
def nodes(tmp_path_factory, bundle):
    with contextlib.closing(Nodes(tmp_path_factory.mktemp("nodes"), bundle)) as made:
        yield made


@pytest.fixture
def unbroken(job):
    with_chance(job, 150).settings.update({"hardware.stages": 2, "hardware.chunks": 1})
    return job.train(ranks=2, env={"OMP_NUM_THREADS": "1"})


def test_each_node_downloads_its_own_shards_with_a_token_that_shows_nowhere(nodes, job, model, unbroken):
    hub = nodes.serve_hub(model)
    command_lines = b""
    with Running(
        nodes.command(job, model__path=hub_server.NAME, **after_each(1000, ": hunter2")), {**nodes.env, **hub.env}
    ) as running:
        while running.alive():
            command_lines += b"".join(map(command_line, nodes.pids()))
        printed = running.ends_with(0).stderr
    hub.shutdown()
    assert "Rank 1 on two" in printed and "warning" not in printed.replace("Warning: Permanently", "")
    assert_identical(job.output, unbroken)
    shards = {(address, path[-18]) for address, path, _ in hub.requests if path.startswith("/storage")}
    assert shards == {(ADDRESSES[node], n) for node, numbers in (("one", "12"), ("two", "23")) for n in numbers}
    token = hub_server.TOKEN.encode()
    assert b"orted" in command_lines and token not in command_lines + printed.encode()
    assert not any(token in path.read_bytes() for path in nodes.folder.rglob("*") if path.is_file())
    assert [path.name for path in (nodes.folder / "two").iterdir()] == [".cache"]
    left = b"".join(path.read_bytes() for path in (nodes.folder / "two").rglob("*") if path.is_file())
    assert b"hunter2" not in left + command_lines


def test_a_cut_link_ends_the_job_on_both_nodes_and_the_run_continues(nodes, job, unbroken):
    with Running(nodes.command(job, hardware__timeout_seconds=3, **stalled_after(99)), nodes.env) as running:
        running.wait_for(lambda: saved_step(job.output))
        nodes.ip("two", "link set eth0 down")
        try:
            assert re.search("rank 1 on two has been silent.*; it was ", the_error(running.ends_with(1)))
            wait_for(lambda: not any(b"libexec/pptrain" in command_line(pid) for pid in nodes.pids()))
        finally:
            nodes.ip("two", "link set eth0 up")
    # The first node remembers for a moment that the other did not answer.
    login = [*map(str, nodes.on("one", *nodes.env["PPTRAIN_SSH"].split(), "two", "true"))]
    wait_for(lambda: subprocess.run(login, stdin=subprocess.DEVNULL).returncode == 0)
    assert "Resuming" in run(nodes.command(job), nodes.env).stderr
    assert_identical(job.output, unbroken)


def test_a_signal_saves_over_a_slow_link(nodes, job, unbroken):
    run(nodes.command(job, train__steps=1), nodes.env)  # the bundle travels while the link is fast
    shutil.rmtree(job.output)
    command = nodes.command(job, hardware__timeout_seconds=10, **stalled_after(99))
    for space in nodes.spaces.values():
        run(f"tc -n {space} qdisc add dev eth0 root tbf rate 10mbit burst 32k latency 400ms".split())
    try:
        with Running(command, nodes.env) as running:
            running.wait_for(lambda: steps_done(job.output) > 2)
            running.process.terminate()
            running.ends_with(75)
        assert saved_step(job.output) == steps_done(job.output)
    finally:
        for space in nodes.spaces.values():
            run(["tc", "-n", space, "qdisc", "delete", "dev", "eth0", "root"])
    run(nodes.command(job), nodes.env)
    assert_identical(job.output, unbroken)


def test_nodes_that_cannot_be_reached_are_named_before_anything_starts(nodes, job):
    for text, message in (("one\n192.0.2.9\n", "cannot log in to 192.0.2.9"), ("one\ntwo;id\n", "line 2: write")):
        (nodes.folder / "bad").write_text(text)
        assert message in run(nodes.command(job, "bad"), nodes.env, status=2).stderr
    nodes.ip("two", "rule add dport 61987 prohibit")  # a firewall that lets only ssh through
    try:
        assert "two cannot reach 192.0.2.1" in run(nodes.command(job), nodes.env, status=2).stderr
    finally:
        nodes.ip("two", "rule delete dport 61987 prohibit")
