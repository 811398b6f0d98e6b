"""What users read holds: the manual's commands and generated parts, the shipped configs, and the help."""

import json
import os
import re

import pytest

import count_traffic
import memory_table
from chats import chat
from harness import BUILD, PPTRAIN, ROOT, SIMULATOR, needs_simulator, run
from reference.files import overrides, write_config, write_jsonl
from reference.shapes import write_shape

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MODELS = {  # with the number of cards
    "8b.toml": ("Llama-3.1-8B", 1),
    "30b-a3b.toml": ("Qwen3-30B-A3B", 1),
    "70b.toml": ("Llama-3.1-70B", 2),
    "120b.toml": ("gpt-oss-120b", 4),
}


def test_the_config_reference_is_current():
    assert run([PPTRAIN, "keys"]).stdout in (ROOT / "docs/config.md").read_text()


def test_the_manual_has_the_current_memory_tables():
    manual = (ROOT / "docs/memory.md").read_text()
    assert all(table in manual for table in memory_table.tables(PPTRAIN))


@needs_simulator
def test_the_manual_has_the_counted_traffic():
    assert (
        count_traffic.row(SIMULATOR, count_traffic.Case("Llama-3.1-8B", "int8"))
        in (ROOT / "docs/performance.md").read_text()
    )


def test_links_lead_somewhere():
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = (page.parent / file if file else page).read_text()
            headings = [re.sub(r"[^\w -]", "", line).strip().lower() for line in re.findall(r"^#+(.*)", target, re.M)]
            assert not anchor or anchor in [heading.replace(" ", "-") for heading in headings], (page, anchor)


@pytest.mark.parametrize("config", sorted((ROOT / "configs").glob("*.toml")), ids=lambda path: path.name)
def test_the_shipped_configs_plan_and_read_data(config, model, tmp_path):
    name, cards = MODELS.get(config.name, (None, 2))
    shape = write_shape(tmp_path, name) if name else model
    plan = run([PPTRAIN, "plan", config, "--gpus", f"{cards}x24GiB", "--json", "--set", f"model.path={shape}"])
    assert json.loads(plan.stdout)["stages"]
    data = write_jsonl(tmp_path / "data.jsonl", [{"input_ids": [1, 2]}] * 3)
    settings = overrides({"model.path": model, "data.path": data, "eval_data": []})
    assert "Training data" in run([PPTRAIN, "data", config, *settings]).stdout


def test_the_documented_commands_run(tmp_path, chat_model):
    """All that take job.toml, which is here a small finished job, and those that plan the 70B one."""
    write_jsonl(tmp_path / "test.jsonl", [chat("Monday", "Friday")] * 4)
    data = {"data.path": "test.jsonl", "data.eval_fraction": 0.25, "hardware.device": "cpu"}
    write_config(tmp_path / "job.toml", {"output_dir": "runs/mine", "model.path": chat_model, **data})
    for name, target in {"build": BUILD, "launch": ROOT / "launch", "configs": ROOT / "configs"}.items():
        (tmp_path / name).symlink_to(target)
    env = {"PATH": f"{BUILD}:{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": "", "PPTRAIN_RANKS": "1"}
    blocks = [block for page in PAGES for block in re.findall(r"```sh\n(.*?)```", page.read_text(), re.S)]
    lines = [line.split("  #")[0] for block in blocks for line in block.splitlines()]
    ours = [line for line in lines if re.match(r"((build/)?pptrain( \w+)?|launch/run) job\.toml", line)]
    shape = write_shape(tmp_path / "70b", "Llama-3.1-70B")
    plans = [f"{line} --set model.path={shape}" for line in lines if re.match("pptrain plan configs/70b.*--gpus", line)]
    assert len(ours) >= 10 and len(plans) >= 2
    for index, line in enumerate([*ours, *plans]):
        run(["bash", "-c", re.sub(r"(--output|--gguf) ", rf"\1 {index}-", line)], env, cwd=tmp_path)


def test_version_and_help():
    assert re.match(r"pptrain [\d.]+ \(commit .+\); .*CUDA.*; .*NCCL.*; .*MPI", run([PPTRAIN, "--version"]).stdout)
    assert "pptrain merge CONFIG" in run([PPTRAIN, "--help"]).stdout
    assert "--top-p" in run([PPTRAIN, "sample", "--help"]).stdout
