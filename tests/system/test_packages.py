"""The .deb, the tarball and the bundle run a job outside the checkout."""

import re
import shutil

import pytest

from harness import BUILD, ROOT, built_with_system_libraries, run
from reference.files import read_metrics

GLIBC = re.compile(r"(lib(c|m|dl|rt|pthread|util|resolv|mvec)\.so|ld-linux)")


@pytest.mark.skipif(
    not (shutil.which("dpkg-shlibdeps") and built_with_system_libraries()),
    reason="needs dpkg-dev, and a build with the system's libraries",
)
def test_both_packages_declare_what_they_need_and_train(job, tmp_path):
    run(["cpack", "--config", BUILD / "CPackConfig.cmake", "-B", tmp_path], cwd=tmp_path)
    [deb], [tarball] = tmp_path.glob("*.deb"), tmp_path.glob("*.tar.gz")
    needs = run(["dpkg-deb", "--field", deb, "Depends"]).stdout
    assert all(name in needs for name in ("libhdf5", "libopenmpi", "libyaml-cpp", "openmpi-bin", "python3-jinja2"))
    run(["dpkg-deb", "--extract", deb, tmp_path / "deb"])
    run(["tar", "xf", tarball], cwd=tmp_path)
    for prefix in (tmp_path / "deb/usr", tmp_path / tarball.name.removesuffix(".tar.gz")):
        assert (prefix / "share/doc/pptrain/LICENSE").read_text() == (ROOT / "LICENSE").read_text()
        clean = ["env", "-i", "PATH=/usr/bin:/bin", f"HOME={tmp_path}", "PPTRAIN_RANKS=2"]
        assert "Rank 1" in run([*clean, prefix / "share/pptrain/launch/run", job.config()], cwd="/").stderr
        assert len(read_metrics(job.output)) == 2


@pytest.mark.xdist_group("bundle")
def test_the_bundle_is_small(bundle):
    assert (bundle.parent / "bundle.tar.gz").stat().st_size < 40 * 2**20


@pytest.mark.xdist_group("bundle")
def test_the_bundle_trains_on_two_ranks_with_an_empty_environment_and_only_its_own_libraries(bundle, job, tmp_path):
    launcher = [bundle / "bin/mpirun", "--allow-run-as-root", "--oversubscribe", "-np", 2, bundle / "bin/pptrain"]
    assert "Rank 1" in run(["env", "-i", *launcher, job.config()], cwd="/").stderr
    assert len(read_metrics(job.output)) == 2

    run(["env", "-i", "LD_DEBUG=libs", f"LD_DEBUG_OUTPUT={tmp_path}/loaded", *launcher, job.config()], cwd="/")
    logs = [log.read_text() for log in tmp_path.glob("loaded.*")]
    loaded = {path for log in logs for path in re.findall(r"calling init: (.*)", log)}
    assert any("libmpi" in path for path in loaded)
    assert [path for path in loaded if not path.startswith(str(bundle)) and not GLIBC.search(path)] == []
