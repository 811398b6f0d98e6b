"""The .deb and the tarball run a job outside the checkout."""

import re
import shutil

import pytest

from harness import BUILD, ROOT, run
from reference.files import read_metrics


@pytest.mark.skipif(
    not shutil.which("dpkg-shlibdeps") or "CMAKE_PREFIX_PATH" in (BUILD / "options").read_text(),
    reason="needs dpkg-dev, and a build with the system's libraries",
)
def test_both_packages_declare_what_they_need_and_train(job, tmp_path):
    run(["cpack", "--config", BUILD / "CPackConfig.cmake", "-B", tmp_path], cwd=tmp_path)
    [deb], [tarball] = tmp_path.glob("*.deb"), tmp_path.glob("*.tar.gz")
    needs = run(["dpkg-deb", "--field", deb, "Depends"]).stdout
    assert all(name in needs for name in ("libhdf5", "libopenmpi", "openmpi-bin", "python3-jinja2"))
    run(["dpkg-deb", "--extract", deb, tmp_path / "deb"])
    run(["tar", "xf", tarball], cwd=tmp_path)
    for prefix in (tmp_path / "deb/usr", tmp_path / tarball.name.removesuffix(".tar.gz")):
        assert (prefix / "share/doc/pptrain/LICENSE").read_text() == (ROOT / "LICENSE").read_text()
        clean = ["env", "-i", "PATH=/usr/bin:/bin", f"HOME={tmp_path}", "PPTRAIN_RANKS=2"]
        assert "Rank 1" in run([*clean, prefix / "share/pptrain/launch/run", job.config()], cwd="/").stderr
        assert len(read_metrics(job.output)) == 2


def test_version_and_help():
    assert re.match(
        r"pptrain [\d.]+ \(commit .+\); .*CUDA.*; .*NCCL.*; .*MPI", run([BUILD / "pptrain", "--version"]).stdout
    )
    assert "pptrain merge CONFIG" in run([BUILD / "pptrain", "--help"]).stdout
    assert "--top-p" in run([BUILD / "pptrain", "sample", "--help"]).stdout
