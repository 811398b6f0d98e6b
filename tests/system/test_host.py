"""What pptrain and its build take from the host: libraries, the CUDA toolkit, and the limits of cgroups."""

import json
import shlex

import pytest

from harness import PPTRAIN, ROOT, in_namespace, needs_namespaces, needs_simulator, run

MIB = 2**20


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"{text}\n")
    path.chmod(0o755)
    return path


@needs_simulator
def test_a_new_enough_nccl_is_preferred_to_one_that_comes_first(tmp_path):
    for version in (22105, 22501, 29901, 29902):
        source = write(tmp_path / f"{version}/nccl.c", f"int ncclGetVersion(int* v) {{ *v = {version}; return 0; }}")
        run(["cc", "-shared", "-fPIC", "-Wl,-soname,libnccl.so.2", source, "-o", source.parent / "libnccl.so.2"])
    folders = ":".join(map(str, sorted(tmp_path.iterdir())))
    assert "NCCL 2.99.1;" in run([PPTRAIN, "--version"], {"LD_LIBRARY_PATH": folders}).stdout


@pytest.mark.parametrize(
    ("capabilities", "first", "chosen"),
    [
        ("8.9", ("12.4", 21), "first"),
        ("8.6 12.0", ("12.4", 26), "second"),
        ("12.0", ("12.8", 25), "second"),
        ("12.0", ("12.10", 26), "first"),
        ("12.0", ("13.0", 28), "second"),
    ],
)
def test_the_toolkit_follows_the_cards_and_the_driver(tmp_path, capabilities, first, chosen):
    answers = f"*compute_cap*) printf '%s\\n' {capabilities};; *driver_version*) echo 570.86;; *) echo GPU 0;;"
    write(tmp_path / "bin/nvidia-smi", f'#!/bin/sh\ncase "$*" in {answers} esac')
    for name, (release, nccl) in {"first": first, "second": ("12.8", 26)}.items():
        write(tmp_path / name / "bin/nvcc", f"#!/bin/sh\necho Cuda compilation tools, release {release}, V{release}.1")
        write(tmp_path / name / "include/nccl.h", f"#define NCCL_MAJOR 2\n#define NCCL_MINOR {nccl}")
    env = {"PATH": f"{tmp_path}/bin:/usr/bin:/bin", "CUDACXX": f"{tmp_path}/first/bin/nvcc", "PPTRAIN_CUDA": ""}
    env.update(CUDA_HOME=f"{tmp_path}/second", PPTRAIN_TOOLCHAIN="system", NCCL_HOME="", NCCL_ROOT="")
    script = """set -euo pipefail; source tools/environment.sh; install_system_toolchain() { :; }
        prepare_toolchain; echo "${cmake_options[@]}" """
    assert f"CUDA_COMPILER={tmp_path}/{chosen}/bin/nvcc" in run(["bash", "-c", script], env, cwd=ROOT).stdout


VERSION_1_USE = f"rss 0\ntotal_cache {400 * MIB}\ntotal_rss {70 * MIB}\ntotal_rss_huge 0\ntotal_shmem {30 * MIB}"
VERSION_2_USE = f"anon {70 * MIB}\nfile {400 * MIB}\nshmem {30 * MIB}"
# The process's line in /proc/self/cgroup, and the files under /sys/fs/cgroup. Each leaves 500 MiB.
CGROUPS = {
    "version 1, on the job above the step": (
        "5:cpu,cpuacct:/other\n4:memory:/slurm/job/step\n0::/",
        {
            "memory/slurm/job/memory.limit_in_bytes": 600 * MIB,
            "memory/slurm/job/memory.stat": VERSION_1_USE,
            "memory/slurm/job/step/memory.limit_in_bytes": 9223372036854771712,
        },
    ),
    "version 1, in a container": (
        "4:memory:/docker/f00",
        {"memory/memory.limit_in_bytes": 600 * MIB, "memory/memory.stat": VERSION_1_USE},
    ),
    "version 1, above a container's view": (
        "4:memory:/",
        {"memory/memory.stat": f"hierarchical_memory_limit {600 * MIB}\n{VERSION_1_USE}"},
    ),
    "version 2, on the job above the step": (
        "0::/slurm/job/step",
        {"slurm/job/memory.max": 600 * MIB, "slurm/job/memory.stat": VERSION_2_USE, "slurm/job/step/memory.max": "max"},
    ),
}


@needs_namespaces
@pytest.mark.parametrize("kind", CGROUPS)
def test_the_plan_keeps_within_the_memory_limit_of_a_cgroup(job, tmp_path, kind):
    membership, files = CGROUPS[kind]
    for name, content in files.items():
        write(tmp_path / "groups" / name, content)
    write(tmp_path / "membership", membership)
    folder = shlex.quote(str(tmp_path))
    setup = f"mount --bind {folder}/groups /sys/fs/cgroup; mount --bind {folder}/membership /proc/$$/cgroup"
    [stage] = json.loads(in_namespace("--mount", setup, job.command("plan", "--json")).stdout)["stages"]
    assert stage["capacity_bytes"] == 500 * MIB
