"""Runs that are interrupted: starting them, finding their ranks, and comparing what they leave."""

import contextlib
import json
import os
import subprocess
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np
from safetensors.numpy import load_file

from harness import BUILD
from reference import tiny
from reference.files import read_metrics, write_jsonl


def with_chance(job, steps):
    """Makes the job one that has shuffling, dropout, several epochs and evaluations."""
    data = write_jsonl(job.folder / "more.jsonl", tiny.random_examples(22, 30))
    job.settings.update({"data.path": data, "data.eval_fraction": 0.1, "lora.dropout": 0.1, "train.steps": steps})
    job.settings.update({"train.eval_every": max(3, steps // 4), "optimizer.learning_rate": 1e-3})
    return job


def faulty_disk(folder, **settings):
    """The environment for tests/disk_faults.cpp."""
    variables = {f"DISK_{name.upper()}": str(value) for name, value in settings.items()}
    return {"LD_PRELOAD": str(BUILD / "disk-faults.so"), "DISK_FOLDER": str(folder), **variables}


def wait_for(condition, alive=lambda: True):
    deadline = time.monotonic() + int(os.environ.get("PATIENCE", 120))
    while not (found := condition()):
        assert time.monotonic() < deadline and (alive() or condition())
        time.sleep(0.005)
    return found


def steps_done(output):
    path = output / "metrics.jsonl"
    return path.read_text().count('"loss"') if path.exists() else 0


def checkpoints(output):
    return sorted((output / "checkpoints").glob("*.h5"))


def saved_step(output):
    return max((int(path.stem.split("-")[1]) for path in checkpoints(output)), default=0)


def progress_of(output):
    with h5py.File(checkpoints(output)[-1]) as file:
        return json.loads(file["progress"][()])


def descendants(pid):
    with contextlib.suppress(OSError):
        for task in Path(f"/proc/{pid}/task").iterdir():
            for child in (task / "children").read_text().split():
                yield int(child)
                yield from descendants(child)


def command_line(pid):
    with contextlib.suppress(OSError), open(f"/proc/{pid}/cmdline", "rb") as file:
        return file.read()
    return b""


class Running:
    def __init__(self, command, env=None, **options):
        self.log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self.process = subprocess.Popen(
            map(str, command), env={**os.environ, **(env or {})}, stdin=subprocess.DEVNULL, stderr=self.log, **options
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for pid in [*descendants(self.process.pid), self.process.pid] if self.alive() else []:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, 9)
        self.process.wait()
        self.log.close()

    def alive(self):
        return self.process.poll() is None

    @property
    def stderr(self):
        return os.pread(self.log.fileno(), 1 << 20, 0).decode(errors="replace")

    def wait_for(self, condition):
        try:
            return wait_for(condition, self.alive)
        except AssertionError:
            raise AssertionError(self.stderr) from None

    def pid_of(self, rank):
        def find():
            for pid in descendants(self.process.pid):
                with contextlib.suppress(OSError):
                    if f"OMPI_COMM_WORLD_RANK={rank}\0".encode() in Path(f"/proc/{pid}/environ").read_bytes():
                        return pid

        return self.wait_for(find)

    def ends_with(self, status):
        assert self.process.wait(timeout=int(os.environ.get("PATIENCE", 120))) == status, self.stderr
        return self


def adapter_in(output, name="adapter"):
    return load_file(output / name / "adapter_model.safetensors")


def rows_of(output):
    rows = [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]
    return [{key: value for key, value in row.items() if key != "seconds"} for row in rows]


def assert_identical(output, unbroken):
    assert rows_of(output) == rows_of(unbroken)
    for path in unbroken.glob("*adapter/*"):
        content = (output / path.relative_to(unbroken)).read_bytes()
        assert content == path.read_bytes() or path.name == "adapter_config.json"  # that names the model's path


def assert_alike(output, unbroken, bound=1e-4):
    """Up to rounding. Only the B matrices count, since they start at 0 and hold nothing but what was learned."""
    for having in ("loss", "eval_loss"):
        rows, expected = read_metrics(output, having), read_metrics(unbroken, having)
        assert [row["step"] for row in rows] == [row["step"] for row in expected]
        np.testing.assert_allclose([row[having] for row in rows], [row[having] for row in expected], rtol=bound)
    learned, wanted = (
        np.concatenate([values.ravel() for name, values in sorted(adapter_in(folder).items()) if "lora_B" in name])
        for folder in (output, unbroken)
    )
    assert np.linalg.norm(learned - wanted) < 10 * bound * np.linalg.norm(wanted)


def throttled(folder):
    """Settings under which a job saves each step, and crawls for as long as the returned file exists."""
    hold = folder / "hold"
    hold.touch()
    return hold, {"checkpoint__every_steps": 1, "checkpoint__copy_command": f"test ! -e {hold} || sleep 0.3"}


def killed_after(step, first="true"):
    """Settings under which a job dies once that step's checkpoint is safe."""
    command = f'{first}; case $PPTRAIN_CHECKPOINT in *0{step}.h5) kill -s KILL "$PPID";; esac'
    return {"checkpoint__every_steps": step, "checkpoint__copy_command": command}
