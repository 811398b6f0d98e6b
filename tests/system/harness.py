"""Runs pptrain as a user does."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from reference.files import write_config

ROOT = Path(__file__).parents[2]
BUILD = ROOT / os.environ.get("PPTRAIN_BUILD", "build")
PPTRAIN, SIMULATOR = BUILD / "pptrain", BUILD / "pptrain-sim"
MPIRUN = [BUILD / "mpirun", "--allow-run-as-root", "--oversubscribe", "--mca", "mpi_yield_when_idle", "1"]
SHARED = ROOT.parent / "shared"

needs_simulator = pytest.mark.skipif(not SIMULATOR.exists(), reason="built without CUDA")
needs_shared = pytest.mark.skipif(not SHARED.exists(), reason="needs the sample files in ../shared")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_simulator)]
WORKSPACE = 32 * 2**20  # cuBLASLt's, the one allocation beside the arena
PRECISIONS = {"cpu": "fp32", "cuda": "bf16"}


def built_with_system_libraries():
    options = BUILD / "options"  # from tools/build
    return options.exists() and "CMAKE_PREFIX_PATH" not in options.read_text()


def run(command, env=None, status=0, **options):
    command = [str(word) for word in command]
    result = subprocess.run(
        command,
        env={**os.environ, **(env or {})},
        capture_output=True,
        text=True,
        errors="replace",
        timeout=600,
        **options,
    )
    assert result.returncode == status, result.stderr
    return result


def peak_bytes(command, env=None):
    """Of resident memory, measured from a small parent, since a child starts with its parent's."""
    measure = "import resource as r, subprocess as s, sys; s.run(sys.argv[1:], check=True); print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"  # noqa: E501
    return 1024 * int(run([sys.executable, "-c", measure, *command], env).stdout.split()[-1])


needs_namespaces = pytest.mark.skipif(
    os.geteuid() != 0 or not shutil.which("ip"), reason="needs root and iproute2, for namespaces of its own"
)


def in_namespace(kind, setup, command, **options):
    return run(["unshare", kind, "sh", "-ec", f"{setup}\nexec {shlex.join(map(str, command))}"], **options)


def the_error(result):
    """The one message that a failed job prints."""
    errors = [line for line in result.stderr.splitlines() if line.startswith("pptrain: error: ")]
    assert len(errors) == 1, result.stderr
    assert "Signal" not in result.stderr and "terminate called" not in result.stderr
    return errors[0]


class Job:
    """A config in a folder. Keyword arguments change keys, with two underscores for the dot.

    It trains one epoch at a fixed rate, unless those keys are set, or are None for pptrain's defaults.
    """

    def __init__(self, folder, settings):
        self.folder, self.settings, self.runs = folder, settings, 0

    def config(self, device="cpu", **changes):
        self.runs += 1
        settings = {"output_dir": self.folder / f"out-{self.runs}", "hardware.device": device, **self.settings}
        settings.update({key.replace("__", "."): value for key, value in changes.items()})
        settings.setdefault("optimizer.learning_rate", 2e-4)
        if settings.get("train.steps") is None:
            settings.setdefault("train.epochs", 1)
        self.output = settings["output_dir"] and Path(settings["output_dir"])
        return write_config(self.folder / f"job-{self.runs}.toml", {k: v for k, v in settings.items() if v is not None})

    def command(self, *words, ranks=1, device="cpu", **changes):
        launcher = [*MPIRUN, "-np", ranks] if ranks > 1 else []
        program = PPTRAIN if device == "cpu" else SIMULATOR
        return [*launcher, program, *words[:1], self.config(device, **changes), *words[1:]]

    def run(self, *words, env=None, status=0, **options):
        return run(self.command(*words, **options), env, status)

    def train(self, **options):
        self.run(**options)
        return self.output

    def refusal(self, *words, status=2, **options):
        return the_error(self.run(*words, status=status, **options))

    def dump(self, **options):
        return [json.loads(line) for line in self.run("data", "--dump", **options).stdout.splitlines()]
