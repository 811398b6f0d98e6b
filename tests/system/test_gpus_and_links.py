"""Faults of cards and links, provoked in the simulator. Each is named or repaired before any weights load."""

import json
import re
import shutil

import pytest

from harness import MPIRUN, SIMULATOR, needs_simulator, run, the_error
from reference.files import read_metrics

pytestmark = needs_simulator


@pytest.mark.parametrize(
    ("env", "cause"),
    [
        ({"GPUSIM_DRIVER": "0"}, "no NVIDIA driver is loaded"),
        ({"GPUSIM_DRIVER": "11080"}, "the driver is too old: it runs CUDA 11.8"),
        ({"GPUSIM_CARDS": "none"}, "no CUDA-capable device"),
        ({"CUDA_VISIBLE_DEVICES": ""}, 'CUDA_VISIBLE_DEVICES="" hides every card'),
        ({"CUDA_VISIBLE_DEVICES": "8,9"}, "names one that is not there"),
        ({"CUDA_VISIBLE_DEVICES": "0,9"}, 'they see 1 (CUDA_VISIBLE_DEVICES="0,9")'),
        ({"GPUSIM_CARDS": "86:24576"}, "would share GPUs"),
        ({"GPUSIM_CARDS": "86:24576,61:8192"}, "GPU 1 (simulated) is sm_61"),
        ({"GPUSIM_CARDS": "2*120:32768", "GPUSIM_TOOLKIT": "12040"}, "needs CUDA 12.8, and this build has 12.4"),
        ({"GPUSIM_CARDS": "2*130:24576"}, "no code for the GPU's architecture"),
        ({"GPUSIM_CARDS": "86:24576,86:24576:24500"}, "another process has filled or locked GPU 1"),
        ({"GPUSIM_CARDS": "86:24576,86:24576:23900"}, "other processes hold about 23.2"),
        ({"GPUSIM_SKIP_KERNEL": "applying RoPE"}, "gives a wrong result for RoPE"),
    ],
)
def test_a_gpu_that_cannot_be_used_is_never_replaced_by_the_cpu(job, weightless, env, cause):
    error = job.refusal(model__path=weightless, ranks=2, device="cuda", env=env)
    assert cause in error and "hardware.device" in error


@pytest.mark.skipif(bool(shutil.which("nvidia-smi")), reason="this machine has a real GPU")
def test_auto_takes_the_cpu_only_where_there_is_no_gpu(job):
    options = {"device": "cuda", "hardware__device": "auto"}
    assert "GPU 0" in job.run(**options).stderr
    assert ": CPU (" in job.run(env={"GPUSIM_DRIVER": "0"}, **options).stderr
    assert "CUDA_VISIBLE_DEVICES" in job.refusal(env={"CUDA_VISIBLE_DEVICES": ""}, **options)


def test_ranks_that_each_see_one_card_as_device_0_work(job):
    config = job.config("cuda")
    task = [["-np", 1, "env", f"CUDA_VISIBLE_DEVICES={card}", SIMULATOR, config] for card in (3, 5)]
    printed = run([*MPIRUN, *task[0], ":", *task[1]]).stderr
    assert printed.count(": GPU 0 (") == 2 and "Links: NCCL" in printed and "warning" not in printed


def test_idle_cards_get_a_warning_with_the_command(job):
    printed = job.run(ranks=2, device="cuda", env={"GPUSIM_CARDS": "4*86:24576"}).stderr
    assert printed.count("2 of the 4 GPUs") == 1 and "`mpirun -N 4 pptrain CONFIG`" in printed


def test_ranks_share_a_card_when_asked_to(job):
    assert (
        "Links: NCCL"
        in job.run(ranks=2, device="cuda", env={"GPUSIM_CARDS": "86:24576"}, hardware__share_gpu=True).stderr
    )


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("hang:1", "no answer within 4 s"),
        ("zeros:2", "data from rank 2 reached rank"),
        ("error:3", "unhandled system error"),
        ("missing:1", "unhandled system error"),
        ("sum:0", "a sum over the replicas came out wrong"),
    ],
)
def test_a_run_goes_on_over_mpi_when_nccl_fails_its_probe(job, fault, cause):
    options = {"ranks": 4, "device": "cuda", "hardware__stages": 2}
    if fault.startswith(("hang", "error")):  # with these, a rank waits until the probe's deadline
        options["hardware__timeout_seconds"] = 12
    printed = job.run(env={"GPUSIM_LINK": fault}, **options).stderr
    assert printed.count("NCCL failed its probe") == 1 and cause in printed
    repaired = [row["loss"] for row in read_metrics(job.output)]
    assert repaired == pytest.approx([row["loss"] for row in read_metrics(job.train())], rel=5e-3)


@pytest.mark.parametrize("ranks", [3, 6])
def test_the_link_from_the_last_stage_to_the_first_is_probed(job, ranks):
    options = {"ranks": ranks, "device": "cuda", "hardware__stages": 3, "train__steps": 1}
    printed = job.run(env={"GPUSIM_LINK": "ring:2"}, **options).stderr
    assert "data from rank 2 reached rank 0 corrupted" in printed and "Tensors go over MPI" in printed


@pytest.mark.parametrize(("version", "usable"), [("2.21.05", False), ("2.25.01", False), ("2.26.02", True)])
def test_an_nccl_before_2_26_is_named_and_not_used(job, version, usable):
    env = {"GPUSIM_NCCL_VERSION": version.replace(".", "")}
    printed = job.run(ranks=2, device="cuda", env=env, hardware__stages=1, train__steps=1).stderr
    assert ("Links: NCCL 2.26.2" if usable else "Links: MPI") in printed
    assert ("Install 2.26 or later" in printed) != usable


@pytest.mark.parametrize(("ranks", "stages"), [(2, 2), (6, 3)])
def test_the_plan_counts_all_that_nccl_takes_and_leaves_256_mib(job, tmp_path, ranks, stages):
    """The gradient is large enough to be summed by another algorithm than the probe."""
    env = {"GPUSIM_NCCL_MIB": "200", "GPUSIM_REPORT": str(tmp_path / "report")}
    options = {"ranks": ranks, "device": "cuda", "hardware__stages": stages, "lora__rank": 256, "train__steps": 1}
    printed = job.run(env=env, **options).stderr
    planned = [float(peak) * 2**30 for peak in re.findall(r"stage .* ([\d.]+) GiB of", printed)]
    for rank in range(ranks):
        used = json.loads((tmp_path / f"report.{rank}").read_text())["peak_used_bytes"]
        assert used + 256 * 2**20 <= planned[rank % stages]
    assert "does not fit" in job.refusal(env=env, hardware__memory_limit=used + 255 * 2**20, **options)


def test_peer_to_peer_over_pcie_is_off_unless_asked_for(job):
    options = {"ranks": 2, "device": "cuda", "env": {"GPUSIM_LINK": "iommu"}}
    assert "Links: NCCL" in job.run(**options).stderr
    assert "corrupted" in job.run(hardware__pcie_peer_to_peer=True, **options).stderr


def test_nothing_is_allocated_after_start_up(job, tmp_path):
    def counters(name, **options):
        job.run(ranks=2, device="cuda", env={"GPUSIM_REPORT": str(tmp_path / name)}, **options)
        return [json.loads((tmp_path / f"{name}.{rank}").read_text()) for rank in range(2)]

    for short, long in zip(
        counters("short", train__steps=1), counters("long", train__steps=3, data__eval_fraction=0.3)
    ):
        assert long["launches"] > short["launches"] and long["transfers"] > short["transfers"]
        assert long["allocations"] == short["allocations"]
        assert long["launches_before_last_allocation"] == short["launches_before_last_allocation"]


def test_doctor_reports_every_part_and_the_remedy_for_a_failure():
    report = json.loads(run([*MPIRUN, "-np", 2, SIMULATOR, "doctor", "--json"]).stdout)
    assert report["passed"]
    assert {"launch", "device", "kernels", "links", "speed", "host link", "shared memory"} <= {
        f["topic"] for f in report["findings"]
    }

    result = run([SIMULATOR, "doctor"], env={"GPUSIM_SKIP_KERNEL": "gating"}, status=2)
    failures = [line for line in result.stdout.splitlines() if line.startswith("FAILED")]
    assert failures and all("gate" in line and "try another card" in line for line in failures)
    assert f"{len(failures)} check(s) failed" in the_error(result)


def test_a_throttled_card_stands_out():
    printed = run([*MPIRUN, "-np", 2, SIMULATOR, "doctor"], env={"GPUSIM_THROTTLED_CARD": "1"}).stdout
    [warning] = [line for line in printed.splitlines() if "slower than the best" in line]
    assert "GPU 1" in warning
