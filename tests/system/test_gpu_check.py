"""tools/gpu-check, rehearsed in the simulator."""

import re
import sys

import pytest

from harness import BUILD, ROOT, SIMULATOR, needs_simulator, run

pytestmark = [needs_simulator, pytest.mark.xdist_group("bundle")]

# It takes only parameters that Unsloth's FastLanguageModel has, and needs the same files.
UNSLOTH = """
import sys
assert "transformers" not in sys.modules
import peft, transformers

class FastLanguageModel:
    def from_pretrained(model_name, max_seq_length, dtype, load_in_4bit, use_gradient_checkpointing):
        model = transformers.AutoModelForCausalLM.from_pretrained(model_name, dtype=dtype)
        return model, transformers.AutoTokenizer.from_pretrained(model_name)

    def get_peft_model(model, r, target_modules, lora_alpha, use_gradient_checkpointing):
        return peft.get_peft_model(model, peft.LoraConfig(r=r, lora_alpha=lora_alpha, target_modules=target_modules))
"""


def gpu_check(root, report, *options, **settings):
    command = [root / "tools/gpu-check", "--rehearse", "--report", report, "--pptrain", SIMULATOR, *options]
    env = {"PPTRAIN_REFERENCE_PYTHON": sys.executable, "GPUSIM_CARDS": "90:81920", **settings.pop("env", {})}
    run(command, env=env, **settings)
    return dict(re.findall(r"^\| (.*) \| (\w+) \| \d+ \|$", report.read_text(), re.M))


def test_gpu_check_rehearses_from_the_bundle(bundle, tmp_path):
    stand_in = tmp_path / "compute-sanitizer"
    crash = 'case "$*" in *racecheck*--kernel-name*) exit 139;; esac'
    stand_in.write_text(f'#!/bin/sh\n{crash}\nwhile [ "${{1#--}}" != "$1" ]; do shift 2; done\nexec "$@"\n')
    stand_in.chmod(0o755)
    options = ["--patience", 100, "--mpirun", BUILD / "mpirun"]  # the simulator is built against the system's MPI
    (tmp_path / "unsloth.py").write_text(UNSLOTH)
    env = {"PATH": f"{tmp_path}:/usr/bin:/bin", "PYTHONPATH": str(tmp_path)}
    verdicts = gpu_check(bundle, tmp_path / "report.md", *options, env=env)
    assert list(verdicts.values()) == ["passed"] * 15
    report = (tmp_path / "report.md").read_text()
    assert "GiB planned" in report and report.count("int8: relative error") == 2
    assert report.count("tokens/s decoding") == 2
    assert report.count("tokens/s with Unsloth") == 4


def test_gpu_check_goes_on_after_a_step_that_fails_or_runs_too_long(tmp_path):
    report, steps = tmp_path / "report.md", ["--only", "doctor", "peer at 8B"]
    verdicts = gpu_check(ROOT, report, *steps, "--patience", 100, env={"GPUSIM_DRIVER": "0"}, status=1)
    assert list(verdicts.values()) == ["FAILED", "passed"]
    assert "tokens/s with compiled PEFT" in report.read_text()
    assert list(gpu_check(ROOT, report, *steps, "--patience", 0.0001, status=1).values()) == ["FAILED"] * 2
    assert report.read_text().count("stopped after") == 2


def test_gpu_check_skips_the_steps_that_would_end_too_late(tmp_path):
    verdicts = gpu_check(ROOT, tmp_path / "report.md", "--patience", 1e-9)
    assert set(verdicts.values()) == {"skipped"}
    assert "--only 'peer at 8B'" in (tmp_path / "report.md").read_text()
