"""The bundle and gpu-check."""

import re
import sys

import pytest

from harness import BUILD, ROOT, needs_simulator, run
from reference.files import read_metrics

pytestmark = pytest.mark.xdist_group("bundle")
GLIBC = re.compile(r"(lib(c|m|dl|rt|pthread|util|resolv|mvec)\.so|ld-linux)")


def test_the_bundle_is_small(bundle):
    assert (bundle.parent / "bundle.tar.gz").stat().st_size < 40 * 2**20


def test_the_bundle_trains_on_two_ranks_with_an_empty_environment_and_only_its_own_libraries(bundle, job, tmp_path):
    launcher = [bundle / "bin/mpirun", "--allow-run-as-root", "--oversubscribe", "-np", 2, bundle / "bin/pptrain"]
    assert "Rank 1" in run(["env", "-i", *launcher, job.config()], cwd="/").stderr
    assert len(read_metrics(job.output)) == 2

    run(["env", "-i", "LD_DEBUG=libs", f"LD_DEBUG_OUTPUT={tmp_path}/loaded", *launcher, job.config()], cwd="/")
    logs = [log.read_text() for log in tmp_path.glob("loaded.*")]
    loaded = {path for log in logs for path in re.findall(r"calling init: (.*)", log)}
    assert any("libmpi" in path for path in loaded)
    assert [path for path in loaded if not path.startswith(str(bundle)) and not GLIBC.search(path)] == []


def gpu_check(root, report, *options, **settings):
    command = [root / "tools/gpu-check", "--rehearse", "--report", report, "--pptrain", BUILD / "pptrain-sim", *options]
    env = {"PPTRAIN_REFERENCE_PYTHON": sys.executable, "GPUSIM_CARDS": "90:81920", **settings.pop("env", {})}
    run(command, env=env, **settings)
    return dict(re.findall(r"^\| (.*) \| (\w+) \| \d+ \|$", report.read_text(), re.M))


@needs_simulator
def test_gpu_check_rehearses_from_the_bundle(bundle, tmp_path):
    stand_in = tmp_path / "compute-sanitizer"
    stand_in.write_text('#!/bin/sh\nwhile [ "${1#--}" != "$1" ]; do shift 2; done\nexec "$@"\n')
    stand_in.chmod(0o755)
    options = ["--patience", 4, "--mpirun", BUILD / "mpirun"]  # the simulator is built against the system's MPI
    verdicts = gpu_check(bundle, tmp_path / "report.md", *options, env={"PATH": f"{tmp_path}:/usr/bin:/bin"})
    assert list(verdicts.values()) == ["passed"] * 9
    assert "GiB planned" in (tmp_path / "report.md").read_text()


@needs_simulator
def test_gpu_check_goes_on_after_a_step_that_fails_or_runs_too_long(tmp_path):
    report, steps = tmp_path / "report.md", ["--only", "doctor", "transformers + PEFT at 8B"]
    verdicts = gpu_check(ROOT, report, *steps, "--patience", 4, env={"GPUSIM_DRIVER": "0"}, status=1)
    assert list(verdicts.values()) == ["FAILED", "passed"]
    assert list(gpu_check(ROOT, report, *steps, "--patience", 0.0001, status=1).values()) == ["FAILED"] * 2
    assert report.read_text().count("stopped after") == 2
