"""What `plan` promises, and that runs keep to it."""

import json
import math
import re
import shutil
import struct

import pytest

import memory_table
from editing import edited_json
from harness import (
    DEVICES,
    MPIRUN,
    PPTRAIN,
    PRECISIONS,
    ROOT,
    SHARED,
    SIMULATOR,
    WORKSPACE,
    Job,
    needs_shared,
    needs_simulator,
    peak_bytes,
    run,
    the_error,
)
from memory_table import Case
from reference import tiny
from reference.agreement import PeftRun
from reference.files import overrides, read_metrics, write_jsonl
from reference.shapes import SHAPES

GIB = 2**30


def plan(case, *options, **keywords):
    return memory_table.plan(PPTRAIN, case, *options, **keywords)


def counts(planned):
    return [stage["layer_count"] for stage in planned["stages"]]


@pytest.mark.parametrize("case", memory_table.FITTING, ids=lambda case: "-".join(map(str, case)))
def test_the_promised_jobs_fit(case):
    planned = plan(case)
    assert plan(case._replace(offload_weights="auto")) == planned
    assert planned["fits"] and sum(counts(planned)) == SHAPES[case.model].num_hidden_layers
    for stage in planned["stages"]:
        assert stage["arena_bytes"] + GIB <= stage["peak_bytes"] <= stage["capacity_bytes"]
        assert stage["host_bytes"] < 40 * GIB
    assert plan(case._replace(gpus=re.sub(r"(\d+)GiB", lambda size: f"{int(size[1]) - 0.8:g}GiB", case.gpus)))["fits"]


@needs_shared
@pytest.mark.parametrize("case", memory_table.FITTING, ids=lambda case: "-".join(map(str, case)))
def test_the_published_configs_give_the_same_plans(case, tmp_path):
    shutil.copyfile(SHARED / f"data/configs/{case.model}.json", tmp_path / "config.json")
    assert plan(case, model=tmp_path) == plan(case)


@pytest.mark.parametrize("case", memory_table.RECENT_FITTING, ids=lambda case: case.model)
def test_the_promised_jobs_of_recent_models_fit(case, tmp_path):
    planned = plan(case)
    assert planned["fits"], [(stage["peak_bytes"] - stage["capacity_bytes"]) / GIB for stage in planned["stages"]]
    if SHARED.exists():
        shutil.copyfile(SHARED / f"data/configs/next/{case.model}.json", tmp_path / "config.json")
        assert plan(case, model=tmp_path) == planned


def test_micro_batches_grow_only_where_memory_allows():
    assert plan(Case("Llama-3.1-8B", "nf4", 16, 2048, "h200"))["micro_batch_tokens"] > 4096
    assert plan(Case("Llama-3.1-70B", "nf4", 16, 2048, "2x4090"))["micro_batch_tokens"] <= 4096


def test_plan_estimates_the_duration_if_the_data_is_at_hand(job):
    def estimate(**settings):
        return json.loads(job.run("plan", "--json", "--gpus", "3090", **settings).stdout)["estimate"]

    short, long = estimate(train__steps=10), estimate(train__steps=1000)
    assert (short["steps"], long["steps"]) == (10, 1000)
    assert long["seconds"] == pytest.approx(100 * short["seconds"]) and short["seconds"] > 0
    assert "With this data: 10 steps in about" in job.run("plan", "--gpus", "3090", train__steps=10).stdout
    assert "seconds" not in estimate(data__path="not-here-yet.jsonl")


@pytest.mark.parametrize("case", memory_table.LONGEST, ids=lambda case: f"{case.model}-{case.gpus}")
def test_longer_sequences_fit_than_unsloth_publishes(case):
    assert plan(case)["fits"] and memory_table.longest_length(PPTRAIN, case) > case.length


def test_the_split_counts_the_head_and_each_cards_size_and_speed():
    equal = counts(plan(Case("LLaMA-30B", "int8", 4, 2048, "2x40GiB", stages=2)))
    assert abs(equal[0] - equal[1]) <= 4
    with_head = counts(plan(Case("Llama-3.1-8B", "nf4", 16, 2048, "4x80GiB", stages=4)))
    assert with_head[3] < min(with_head[:3])
    small, large = counts(plan(Case("Llama-3.1-70B", "nf4", 16, 2048, "1x12GiB,1x40GiB")))
    assert large > 2 * small
    mixed = plan(Case("Llama-3.1-8B", "nf4", 16, 2048, "rtx4090,rtx3090", stages=2))
    assert counts(mixed)[0] > 2 * counts(mixed)[1] and mixed["estimate"]["tokens_per_second"] > 0


def test_the_hosts_memory_is_respected():
    case = Case("Llama-3.1-70B", "nf4", 16, 32768, "8x24GiB")
    wanted = sum(stage["host_bytes"] for stage in plan(case)["stages"][:4])
    limit = int(0.9 * wanted)
    planned = plan(case, "--nodes", "2", "--host-memory", f"{limit}B")
    assert planned["fits"] and sum(stage["host_bytes"] for stage in planned["stages"][:4]) <= limit
    assert "use hosts with more memory" in plan(case, "--host-memory", "8GiB")["remedies"]


def test_a_job_that_does_not_fit_is_told_the_nearest_changes_that_do(job, tmp_path):
    case = Case("Llama-3.1-70B", "int8", 64, 8192, "4x21GiB")
    remedies = plan(case)["remedies"]
    length, rank, cards = (
        int(re.search(rf"{key}(\d+)", ";".join(remedies))[1]) for key in ("max_length = ", "rank = ", "add ")
    )
    assert plan(case._replace(length=length))["fits"] and not plan(case._replace(length=length + 128))["fits"]
    assert plan(case._replace(rank=rank))["fits"] and not plan(case._replace(rank=rank + 8))["fits"]
    assert plan(case._replace(gpus=f"{4 + cards}x21GiB"))["fits"]
    assert 'set model.quantization = "nf4"' in remedies

    job.settings.update({"model.path": SHAPES["Llama-3.1-70B"].write(tmp_path), "hardware.offload_weights": False})
    result = job.run("plan", "--gpus", "1x24GiB", status=2)
    assert "too much" in result.stdout and "add 1 more GPU" in the_error(result)


@pytest.mark.parametrize("options", [["2xfast"], ["0x8GiB"], ["2x24"], [","], ["3x8GiB", "--nodes", "2"]])
def test_a_bad_description_of_cards_is_refused(job, options):
    assert re.search("--(gpus|nodes): ", job.refusal("plan", "--gpus", *options))


STRATEGIES = {
    "keep": ({"hardware__recompute": "none"}, "3 kept"),
    "cheap": ({"hardware__recompute": "cheap"}, "3 kept"),
    "recompute": ({"hardware__recompute": "all"}, "3 recomputed"),
    "offload": ({"hardware__offload_inputs": True}, "2 recomputed from the host"),
    "optimizer": ({"hardware__offload_optimizer": True}, "optimizer on the host"),
    "weights": ({"hardware__offload_weights": True}, "3 with streamed weights"),
    "expansion": ({"hardware__expansion_size": "1KiB"}, "weights dequantized in slices of 1.0 KiB"),
    "mlp": ({"hardware__mlp_tokens": 128}, "MLP in slices of 128 tokens"),
}


@pytest.fixture(scope="module")
def six_layers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("peft")
    return PeftRun(folder, tiny.write_model(folder / "model", num_hidden_layers=6), "int8", longest=150)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_every_strategy_agrees_with_peft(tmp_path, six_layers, strategy, device):
    job, (options, shown) = Job(tmp_path, six_layers.settings), STRATEGIES[strategy]
    assert job.run(ranks=2, device=device, hardware__stages=2, hardware__chunks=1, **options).stderr.count(shown) == 2
    six_layers.check(job.output, PRECISIONS[device])


def smallest_limit(job, device, **options):
    where = ["--gpus", "2x24GiB"] if device == "cuda" else []
    result = job.run("plan", "--json", *where, hardware__memory_limit="1MiB", status=2, **options)
    return max(stage["peak_bytes"] for stage in json.loads(result.stdout)["stages"])


@pytest.mark.parametrize("device", DEVICES)
def test_the_smallest_plan_runs_and_one_byte_less_is_refused_before_the_weights(job, tmp_path, weightless, device):
    data = write_jsonl(tmp_path / "full.jsonl", [{"input_ids": list(range(n, n + 256))} for n in range(8)])
    options = {"data__path": data, "train__max_length": 256, "hardware__stages": 2, "lora__dropout": 0.2}
    roomy = read_metrics(job.train(ranks=2, **options))
    least = smallest_limit(job, device, **options)

    printed = job.run(ranks=2, device=device, hardware__memory_limit=least, **options).stderr
    assert "recomputed" in printed and "MLP in slices" in printed
    for key in ("loss", "grad_norm"):
        wanted = pytest.approx([row[key] for row in roomy], rel=1e-5 if device == "cpu" else 1e-2)
        assert [row[key] for row in read_metrics(job.output)] == wanted

    assert "does not fit" in job.refusal(
        ranks=2, device=device, model__path=weightless, hardware__memory_limit=least - 1, **options
    )


@needs_simulator
def test_the_plan_starts_from_the_memory_that_is_free(job):
    env = {"GPUSIM_CARDS": "86:8192:3000,86:8192", "GPUSIM_DISPLAY_CARD": "0"}
    printed = job.run(ranks=2, device="cuda", env=env, hardware__stages=2).stderr
    desktop, idle = map(float, re.findall(r"stage .* of ([\d.]+) GiB", printed))
    assert idle == 8 and desktop < 8 - 3000 / 1024 - 0.5


def write_hollow_model(folder, name, layers=None):
    """Real shapes in a sparse file, in which all tensors lie over the same zeros."""
    with edited_json(SHAPES[name].write(folder) / "config.json") as config:
        config.update(num_hidden_layers=layers or config["num_hidden_layers"], head_dim=128, tie_word_embeddings=False)
    shapes = tiny.tensor_shapes(config)
    entries = {n: {"dtype": "BF16", "shape": s, "data_offsets": [0, 2 * math.prod(s)]} for n, s in shapes.items()}
    header = json.dumps(entries).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        file.truncate(file.tell() + 2 * max(map(math.prod, shapes.values())))
    return folder


@needs_simulator
def test_the_70b_config_runs_dry_on_eight_cards_within_its_plan(tmp_path):
    settings = {
        "model.path": write_hollow_model(tmp_path / "model", "Llama-3.1-70B"),
        "data.path": write_jsonl(tmp_path / "data.jsonl", [{"input_ids": [1] * 2048}] * 65),
        "output_dir": tmp_path / "out",
    }
    config = [ROOT / "configs/70b.toml", *overrides(settings)]
    stages = json.loads(run([PPTRAIN, "plan", *config, "--gpus", "8x24GiB", "--json"]).stdout)["stages"]
    env = {"GPUSIM_CARDS": "8*89:24576", "GPUSIM_DRY": "1", "GPUSIM_REPORT": str(tmp_path / "report")}
    run([*MPIRUN, "-np", 8, SIMULATOR, *config], env)

    assert [row["tokens"] for row in read_metrics(tmp_path / "out")] == [131072]
    assert len(read_metrics(tmp_path / "out", "eval_loss")) == 2
    assert (tmp_path / "out/adapter/adapter_model.safetensors").stat().st_size > 800e6
    shutil.rmtree(tmp_path / "out")
    for rank in range(8):
        report = json.loads((tmp_path / f"report.{rank}").read_text())
        assert report["peak_bytes"] - WORKSPACE == stages[rank % len(stages)]["arena_bytes"]


@needs_simulator
def test_70b_runs_dry_on_two_cards_of_23_5_gib_beside_nccl_with_256_mib_to_spare(tmp_path):
    limit = int(23.5 * GIB)
    settings = {"model.path": SHAPES["Llama-3.1-70B"].write(tmp_path), "train.max_length": 4096}
    settings.update({"train.examples_per_step": 2, "hardware.memory_limit": limit})
    # Four connections, with the 0.6 GiB by which a rank on an H200 exceeded the simulator's context and its arena.
    env = {"GPUSIM_CARDS": "2*89:24576", "GPUSIM_DRY": "1", "GPUSIM_NCCL_MIB": "150"}
    report = run([*MPIRUN, "-np", 2, SIMULATOR, "bench", "--json", *overrides(settings)], env).stdout
    for rank in json.loads(report)["ranks"]:
        assert rank["used_bytes"] + 256 * 2**20 <= rank["planned_bytes"] <= limit


@needs_simulator
def test_host_memory_while_loading_does_not_grow_with_the_layers(job, tmp_path):
    def peak_beyond_plan(layers):
        options = {"model__path": write_hollow_model(tmp_path / str(layers), "Llama-3.1-8B", layers)}
        [stage] = json.loads(job.run("plan", "--json", "--gpus", "80GiB", **options).stdout)["stages"]
        # An evaluation loads as a training does, but has no save, which may take spare memory.
        command = job.command("eval", "--no-adapter", device="cuda", data__eval_fraction=0.2, **options)
        peak = peak_bytes(command, {"GPUSIM_CARDS": "90:81920", "GPUSIM_DRY": "1"})
        print(f"{layers} layers: peak {peak / 2**20:.0f} MiB, planned {stage['host_bytes'] / 2**20:.0f} MiB")
        return peak - stage["host_bytes"]

    few, many = peak_beyond_plan(8), peak_beyond_plan(80)
    assert many < 2 * GIB and many - few < 64 * 2**20
