"""The same model and loss in transformers and PEFT."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import torch
import transformers

from reference.files import IGNORED, Example, count_targets

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

LINEAR_LAYERS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
# The weights that are quantized and adapted: those of linear layers, and those of fused experts.
PROJECTION = re.compile(r"^model\.(language_model\.)?layers\.\d+\.(?P<path>.*(_proj|_qkv|_z))(?P<linear>\.weight)?$")
NF4_LEVELS = [
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635, -0.18477343022823334,
    -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
]  # fmt: skip


def round_to_nf4(weight: torch.Tensor) -> torch.Tensor:
    """bitsandbytes' values, for hosts that lack it."""
    levels, blocks = torch.tensor(NF4_LEVELS), weight.reshape(-1, 64)
    scales = blocks.abs().amax(1, keepdim=True)
    codes = torch.bucketize((blocks * (1 / scales)).nan_to_num(), (levels[1:] + levels[:-1]) / 2)
    return (levels[codes] * scales).reshape(weight.shape)


def round_to_int8(weight: torch.Tensor) -> torch.Tensor:
    blocks = weight.reshape(-1, 64)
    scales = blocks.abs().amax(1, keepdim=True)
    return (((blocks * (1 / scales)).nan_to_num() * 127).round() / 127 * scales).reshape(weight.shape)


def load_exact(model: str | Path, quantization: str) -> Any:
    """In fp32 on the CPU, with the values that pptrain's frozen weights have."""
    multimodal = hasattr(transformers.AutoConfig.from_pretrained(model), "text_config")
    loader = transformers.AutoModelForImageTextToText if multimodal else transformers.AutoModelForCausalLM
    loaded = loader.from_pretrained(model, torch_dtype=torch.float32, attn_implementation="eager")
    for name, weight in loaded.named_parameters():
        if quantization != "none" and PROJECTION.match(name):
            rows = weight.data.mT if weight.dim() == 3 and loaded.config.model_type == "gpt_oss" else weight.data
            rows.copy_((round_to_nf4 if quantization == "nf4" else round_to_int8)(rows))
    return loaded


def every_target(model: Any) -> dict[str, Any]:
    """For a LoraConfig that adapts what pptrain adapts by default."""
    found = [match for name, _ in model.named_parameters() if (match := PROJECTION.match(name))]
    modules = sorted({match["path"] for match in found if match["linear"]})
    pattern = rf".*language_model\.layers\.\d+\.({'|'.join(modules)})"
    return {
        "target_modules": pattern if hasattr(model.config, "text_config") else modules,
        "target_parameters": sorted({match["path"] for match in found if not match["linear"]}) or None,
    }


def summed_loss(model: Any, examples: list[Example]) -> torch.Tensor:
    """Padded on the right, where causal attention needs no mask."""
    length = max(len(example["labels"]) for example in examples)

    def padded(key: str, filler: int) -> torch.Tensor:
        return torch.tensor([e[key] + [filler] * (length - len(e[key])) for e in examples], device=model.device)

    mean = model(input_ids=padded("input_ids", 0), labels=padded("labels", IGNORED), use_cache=False).loss
    return mean * count_targets(examples)


def mean_loss(model: Any, examples: list[Example]) -> float:
    with torch.no_grad():
        return sum(float(summed_loss(model, [example])) for example in examples) / count_targets(examples)


def train_step(model: Any, optimizer: Any, batch: list[Example], at_once: int, clip_norm: float) -> tuple[float, float]:
    """Returns the loss and the gradient's norm. Examples of like length run together, so that little is padding."""
    ordered = sorted(batch, key=lambda example: len(example["labels"]))
    losses = []
    for first in range(0, len(ordered), at_once):
        loss = summed_loss(model, ordered[first : first + at_once]) / count_targets(batch)
        loss.backward()
        losses.append(loss.detach())
    norm = torch.nn.utils.clip_grad_norm_(trained_weights(model), clip_norm)
    optimizer.step()
    optimizer.zero_grad()
    return float(sum(losses)), float(norm)


def trained_weights(model: Any) -> list[torch.Tensor]:
    return [weight for weight in model.parameters() if weight.requires_grad]
