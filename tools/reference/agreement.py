"""A short training run in PEFT, and how far a run of pptrain is from it."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import peft
import torch
from peft.optimizers import create_loraplus_optimizer
from safetensors.torch import load_file

from reference import peer, tiny
from reference.files import read_metrics, write_jsonl

# The largest relative errors: of a loss, of a gradient's norm, and of the change in an adapter's tensor.
BOUNDS = {
    "fp32": (1e-5, 1e-4, 1e-3),
    "bf16": (5e-3, 3e-2, 1.5e-1),
    "fp16": (1e-3, 5e-3, 2.5e-2),
    "int8": (1e-2, 5e-2, 3e-1),
}
EXAMPLES_PER_STEP = 9
# A large epsilon makes the update grow with the gradient, so a wrong scale shows.
OPTIMIZER: dict[str, Any] = {"lr": 0.03, "betas": (0.7, 0.9), "eps": 0.02, "weight_decay": 0.05}
CLIP_NORM = 0.3


def write_random_adapter(folder: Path, model: Path, quantization: str, **lora: Any) -> Any:
    torch.manual_seed(0)
    base = peer.load_exact(model, quantization)
    options = {"r": 6, "lora_alpha": 10, "task_type": "CAUSAL_LM", **peer.every_target(base), **lora}
    adapted = peft.get_peft_model(base, peft.LoraConfig(**options))
    for name, weight in adapted.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(std=0.04)
    adapted.save_pretrained(folder)
    return adapted


class PeftRun:
    """Two full steps and a short one, from an adapter whose B is not zero, so that every gradient counts at once."""

    def __init__(
        self,
        folder: Path,
        model: Path,
        quantization: str = "nf4",
        longest: int = 60,
        loraplus_ratio: float = 1,
        **lora: Any,
    ) -> None:
        examples = tiny.random_examples(2 * EXAMPLES_PER_STEP + 4, longest)
        held_out = tiny.random_examples(3, longest, seed=1)
        adapted = write_random_adapter(folder / "start", model, quantization, **lora)
        self.start = load_file(folder / "start/adapter_model.safetensors")

        optimizer = torch.optim.AdamW(peer.trained_weights(adapted), **OPTIMIZER)
        if loraplus_ratio != 1:
            plus = {"loraplus_lr_ratio": loraplus_ratio, "loraplus_weight_decay": OPTIMIZER["weight_decay"]}
            optimizer = create_loraplus_optimizer(adapted, torch.optim.AdamW, **plus, **OPTIMIZER)
        batches = [examples[at : at + EXAMPLES_PER_STEP] for at in range(0, len(examples), EXAMPLES_PER_STEP)]
        self.steps = [peer.train_step(adapted, optimizer, batch, 1, CLIP_NORM) for batch in batches]
        self.eval_loss = peer.mean_loss(adapted, held_out)
        self.end = peft.get_peft_model_state_dict(adapted)
        self.settings = {
            "model.path": model,
            "model.quantization": quantization,
            "lora.init_from": folder / "start",
            "data.path": write_jsonl(folder / "train.jsonl", examples),
            "eval_data.path": write_jsonl(folder / "eval.jsonl", held_out),
            "train.examples_per_step": EXAMPLES_PER_STEP,
            "train.shuffle": False,
            "train.epochs": 1,
            "optimizer.learning_rate": OPTIMIZER["lr"],
            "optimizer.loraplus_ratio": loraplus_ratio,
            "optimizer.betas": OPTIMIZER["betas"],
            "optimizer.epsilon": OPTIMIZER["eps"],
            "optimizer.weight_decay": OPTIMIZER["weight_decay"],
            "optimizer.clip_norm": CLIP_NORM,
            "optimizer.schedule": "constant",
            "optimizer.warmup_steps": 0,
            "hardware.micro_batch_tokens": longest,
        }

    def check(self, output: Path, precision: str) -> str:
        """Raises if the run in `output` differs by more than rounding. Returns the errors as text."""
        rows, got = read_metrics(output), load_file(output / "adapter/adapter_model.safetensors")
        if len(rows) != len(self.steps) or got.keys() != self.end.keys():
            raise AssertionError("the run has other steps or other tensors than PEFT's")
        losses = [(row["loss"], loss) for row, (loss, _) in zip(rows, self.steps)]
        losses.append((read_metrics(output, "eval_loss")[-1]["eval_loss"], self.eval_loss))
        errors = (
            max(abs(own / other - 1) for own, other in losses),
            max(abs(row["grad_norm"] / norm - 1) for row, (_, norm) in zip(rows, self.steps)),
            max(float((got[name] - end).norm() / (end - self.start[name]).norm()) for name, end in self.end.items()),
        )
        text = "relative error of loss {:.1e}, gradient norm {:.1e}, adapter {:.1e}".format(*errors)
        if not all(error <= bound for error, bound in zip(errors, BOUNDS[precision])):
            raise AssertionError(text)
        return text
