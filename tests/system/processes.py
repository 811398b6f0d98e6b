"""Jobs in the background: waiting for them, and finding their ranks."""

import contextlib
import os
import subprocess
import tempfile
import time
from pathlib import Path

PATIENCE = int(os.environ.get("PATIENCE", 120))  # seconds for any one wait


def wait_for(condition, alive=lambda: True):
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < deadline and (alive() or condition())
        time.sleep(0.005)
    return found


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
        assert self.process.wait(timeout=PATIENCE) == status, self.stderr
        return self
