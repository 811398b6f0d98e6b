"""Proves and times pptrain on one GPU, from a bundle or a checkout. It needs PyTorch, transformers and PEFT.

Each step runs in a process of its own under a time limit, and a failed step does not stop the others. A step is
skipped if its limit would take the whole check past 10 minutes.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, Callable

from reference.files import overrides, read_metrics, write_config
from reference.shapes import SHAPES, Shape

ROOT = Path(__file__).parent.parent
PROGRAMS = ROOT / ("bin" if (ROOT / "bin").exists() else "build")
SKIPPED = 77
MOST_SECONDS = 590

TIMED = {
    "8B": SHAPES["Llama-3.1-8B"],
    # A tenth of the layers, so that the peer's 16-bit weights fit one card too.
    "70B": SHAPES["Llama-3.1-70B"]._replace(num_hidden_layers=8),
    "70B, whole": SHAPES["Llama-3.1-70B"],
    "8B, 4 layers": SHAPES["Llama-3.1-8B"]._replace(num_hidden_layers=4),
    "360M": SHAPES["SmolLM2-360M"],
}
TINY = Shape(1, 64, 64, 1, 1, 128)
# Other families: the sizes that a Llama has too, the rest of the config, and what a rehearsal changes in that.
TIMED_FAMILIES: dict[str, tuple[Shape, dict[str, Any], dict[str, Any]]] = {
    "Qwen3-30B-A3B, 12 layers": (
        Shape(12, 2048, 6144, 32, 4, 151936),
        {
            "model_type": "qwen3_moe",
            "head_dim": 128,
            "num_experts": 128,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 768,
            "norm_topk_prob": True,
        },
        {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
    ),
    "Qwen3.5-9B": (
        Shape(32, 4096, 12288, 16, 4, 248320),
        {"model_type": "qwen3_5_text", "head_dim": 256, "linear_num_key_heads": 16, "linear_num_value_heads": 32},
        {"linear_num_key_heads": 1, "linear_num_value_heads": 1},
    ),
}
EXAMPLES_PER_STEP = 4


class Steps:
    """Each prints its findings, and raises if it fails."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.pptrain: Path = options.pptrain
        self.mpirun: Path = options.mpirun
        self.folder: Path = options.scratch
        self.rehearsal: bool = options.rehearse
        self.length = 32 if self.rehearsal else 2048

    def doctor(self) -> None:
        subprocess.run([self.pptrain, "doctor"], check=True)

    def agree_with_peft(self, ranks: int) -> None:
        from reference import tiny
        from reference.agreement import PeftRun

        model = tiny.write_model(self.folder / "model", head_dim=64 * ranks, num_hidden_layers=3)
        wanted = PeftRun(self.folder, model, longest=min(self.length, 300))
        launcher = [str(self.mpirun), "--allow-run-as-root", "--oversubscribe", "-np", str(ranks)] if ranks > 1 else []
        # `auto` takes int8 for real models, but not for one so small.
        for matmul, bounds in {"exact": "bf16", "int8": "int8"}.items():
            output = self.folder / matmul
            settings = {"output_dir": output, "model.matmul": matmul, "hardware.stages": ranks}
            config = write_config(self.folder / "job.toml", {**wanted.settings, **settings, "hardware.share_gpu": True})
            result = subprocess.run([*launcher, self.pptrain, config], stderr=subprocess.PIPE, text=True)
            print(result.stderr, end="")
            result.check_returncode()
            print(f"{matmul}: {wanted.check(output, bounds)}")
            if matmul == "int8" and read_metrics(output)[0]["int8_share"] < 1:
                raise AssertionError("some matmuls failed their own check in int8, and so were compared in 16 bits")
            if ranks > 1 and "Links: NCCL" not in result.stderr:
                raise AssertionError("the stages did not talk over NCCL")

    def sanitize(self, tool: str) -> None:
        sanitizer = shutil.which("compute-sanitizer", path=f"{os.environ['PATH']}:/usr/local/cuda/bin")
        if not sanitizer:
            print("compute-sanitizer is not installed")
            sys.exit(SKIPPED)
        options = ["--tool", tool, "--target-processes", "all", "--error-exitcode", "1"]
        if tool != "racecheck":  # with a kernel filter, racecheck itself crashes in a cuBLASLt launch
            options += ["--kernel-name", "kns=pptrain"]
        subprocess.run([sanitizer, *options, self.pptrain, "doctor"], check=True)

    def write_shape(self, shape: str) -> str:
        sizes, config, tiny_config = TIMED_FAMILIES.get(shape) or (TIMED[shape], {}, {})
        if self.rehearsal:
            sizes, config = TINY, {**config, **tiny_config}
        return str(sizes.write(self.folder, torch_dtype="bfloat16", **config))

    def bench(
        self, shape: str, rank: int = 16, examples: int = EXAMPLES_PER_STEP, decoded: int = 0, memory: str = "auto"
    ) -> None:
        """Fewer examples are longer, so that a step has the same tokens. `decoded` sequences are timed too."""
        settings = {
            "model.path": self.write_shape(shape),
            "lora.rank": rank,
            "train.max_length": self.length * EXAMPLES_PER_STEP // examples,
            "train.examples_per_step": examples,
            "hardware.memory_limit": memory,
        }
        flags = ["--json", "--batch", str(min(decoded, 3) if self.rehearsal else decoded)]
        result = json.loads(subprocess.check_output([self.pptrain, "bench", *flags, *overrides(settings)]))
        for name, times in sorted(result["operations"].items(), key=lambda item: -item[1]["seconds"]):
            seconds = times["seconds"]
            print(f"{name:<20} {1e3 * seconds:9.2f} ms, {seconds / times['floor_seconds']:.2f} x its floor")
        planned, used = (result["ranks"][0][key] / 2**30 for key in ("planned_bytes", "used_bytes"))
        print(f"{result['tokens_per_second']:.0f} tokens/s in NF4, {result['share_of_peak']:.0%} of peak")
        for rate in result["decoding"]:
            print(f"{rate['tokens_per_second']:.0f} tokens/s decoding {rate['sequences']} sequence(s)")
        print(f"memory: {planned:.2f} GiB planned, {used:.2f} GiB used")
        if used > planned:
            raise AssertionError("the card holds more than was planned")

    def bench_other_jobs(self) -> None:
        for shape, rank, examples in (("8B, 4 layers", 16, 1), ("8B, 4 layers", 64, 4), ("360M", 16, 4)):
            print(f"\n{shape} at rank {rank}, a step in {examples} sequence(s)")
            self.bench(shape, rank, examples)

    def bench_streamed(self) -> None:
        """With the card's whole memory, `bench` prints a plan that shows whether 70B is then resident."""
        for memory in ("23.5GiB", "auto"):
            print(f"\nwith hardware.memory_limit = {memory}")
            self.bench("70B, whole", memory=memory)

    def import_unsloth(self) -> Any:
        """None if it is missing or does not run here. It must come before transformers."""
        os.environ["HF_HUB_OFFLINE"] = "1"  # or it would report the card to the Hub
        os.environ["UNSLOTH_COMPILE_LOCATION"] = str(self.folder / "compiled")
        try:
            import unsloth
        except Exception as error:  # it has several kinds for a host that it does not support
            print(f"Unsloth cannot be imported ({error}), so the peer is transformers + PEFT")
            return None
        return unsloth

    def bench_peer(self, shape: str) -> None:
        unsloth = self.import_unsloth()
        from reference import speed, unsloth_peer

        folder, device = self.write_shape(shape), "cpu" if self.rehearsal else "cuda"
        if unsloth:
            peer, model = "Unsloth in NF4", unsloth_peer.random_model(unsloth, Path(folder), device, self.length, 16)
        else:
            peer, model = "compiled PEFT in 16 bits", speed.with_adapter(speed.random_model(folder, device), 16)
            speed.compile_layers(model, "eager" if self.rehearsal else "inductor")
        tokens = [position % 100 for position in range(self.length)]
        batches = [[{"input_ids": tokens, "labels": tokens}] * EXAMPLES_PER_STEP] * 3
        for size in (2, 1):  # each size is compiled anew, so the slower one runs only if the other does not fit
            if rate := speed.tokens_per_second(model, batches, size):
                print(f"{rate:.0f} tokens/s with {peer}, {size} example(s) at a time")
                return
        raise MemoryError(f"{peer} does not fit this card")


# With its limit in seconds. The peers come last, since they spend minutes on compiling.
STEPS: dict[str, tuple[int, Callable[[Steps], None]]] = {
    "doctor": (35, Steps.doctor),
    "PEFT on 1 rank": (70, lambda steps: steps.agree_with_peft(1)),
    "PEFT on 2 stages over NCCL": (65, lambda steps: steps.agree_with_peft(2)),
    "memcheck": (45, lambda steps: steps.sanitize("memcheck")),
    "racecheck": (60, lambda steps: steps.sanitize("racecheck")),
    "pptrain at 8B": (70, lambda steps: steps.bench("8B", decoded=64)),
    "pptrain at 70B, 8 layers": (50, lambda steps: steps.bench("70B")),
    "pptrain at Qwen3-30B-A3B, 12 layers": (55, lambda steps: steps.bench("Qwen3-30B-A3B, 12 layers")),
    "pptrain at Qwen3.5-9B": (55, lambda steps: steps.bench("Qwen3.5-9B")),
    "pptrain on a long sequence, rank 64 and a small model": (50, Steps.bench_other_jobs),
    "peer at 8B": (150, lambda steps: steps.bench_peer("8B")),
    "peer at 70B, 8 layers": (150, lambda steps: steps.bench_peer("70B")),
    "peer at Qwen3-30B-A3B, 12 layers": (200, lambda steps: steps.bench_peer("Qwen3-30B-A3B, 12 layers")),
    "peer at Qwen3.5-9B": (280, lambda steps: steps.bench_peer("Qwen3.5-9B")),
    "pptrain at 70B, streamed and resident": (280, Steps.bench_streamed),
}


def run_step(name: str, limit: float) -> tuple[str, str]:
    """Returns the verdict and what the step printed."""
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+", errors="replace") as printed:
        command = [sys.executable, "-u", *sys.argv, "--step", name, "--scratch", scratch]
        step = subprocess.Popen(command, stdout=printed, stderr=printed, start_new_session=True)
        try:
            verdict = {0: "passed", SKIPPED: "skipped"}.get(step.wait(limit), "FAILED")
        except subprocess.TimeoutExpired:
            verdict = "FAILED"
            os.write(printed.fileno(), f"\nstopped after {limit:g} s\n".encode())
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(step.pid, signal.SIGKILL)  # ranks end when their mpirun does
        printed.seek(0)
        return verdict, printed.read()


def run_all(options: argparse.Namespace) -> int:
    title = "# pptrain: a rehearsal, whose times say nothing about a GPU" if options.rehearse else "# pptrain on a GPU"
    rows, details, verdicts = ["| Step | Result | Seconds |", "|---|---|---|"], [], []
    deadline = time.monotonic() + MOST_SECONDS * options.patience
    for name in options.only or STEPS:
        start, limit = time.monotonic(), STEPS[name][0] * options.patience
        if options.only or start + limit <= deadline:
            verdict, printed = run_step(name, limit)
        else:
            verdict, printed = "skipped", f"Too little time was left. Run it with --only '{name}'"
        verdicts.append(verdict)
        rows.append(f"| {name} | {verdict} | {time.monotonic() - start:.0f} |")
        details.append(f"## {name}\n\n" + "".join(f"    {line}\n" for line in printed.splitlines()[-200:]))
        options.report.write_text("\n".join([title, "", *rows, "", *details]))  # now, in case the machine goes away
        print(rows[-1], flush=True)
    print(f"The report is in {options.report}")
    return int("FAILED" in verdicts)


def main() -> int:
    parser = argparse.ArgumentParser(prog="gpu-check", description=__doc__)
    parser.add_argument("--report", type=Path, default=Path("gpu-check.md"))
    parser.add_argument("--pptrain", type=Path, default=PROGRAMS / "pptrain")
    parser.add_argument("--mpirun", type=Path, default=PROGRAMS / "mpirun")
    parser.add_argument("--only", nargs="+", choices=STEPS, metavar="STEP", help="of: " + "; ".join(STEPS))
    parser.add_argument("--patience", type=float, default=1, help="multiplies the time limits")
    parser.add_argument("--rehearse", action="store_true", help="tiny shapes, and the peer on the CPU")
    parser.add_argument("--step", help=argparse.SUPPRESS)
    parser.add_argument("--scratch", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.step:
        return run_all(options)
    STEPS[options.step][1](Steps(options))
    return 0


if __name__ == "__main__":
    sys.exit(main())
