"""How fast transformers and PEFT train, with what makes them fastest: no recomputation, and fused AdamW."""

from __future__ import annotations

import gc
import time
from typing import Any

import peft
import torch
import transformers

from reference import peer
from reference.files import Example


def targets_of(model: Any) -> list[str]:
    has_delta_rule = any(name.endswith(".linear_attn") for name, _ in model.named_modules())
    return peer.LINEAR_LAYERS + (["in_proj_qkv", "in_proj_z", "out_proj"] if has_delta_rule else [])


def with_adapter(model: Any, rank: int) -> Any:
    config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=targets_of(model), task_type="CAUSAL_LM")
    # On a GPU the adapter stays in bf16, which is PEFT's fastest.
    return peft.get_peft_model(model, config, autocast_adapter_dtype=False).train()


def compile_layers(model: Any, backend: str) -> None:
    """Equal layers share one compiled graph."""
    for layer in model.get_base_model().model.layers:
        layer.compile(dynamic=False, backend=backend)


def precision_on(device: str) -> torch.dtype:
    return torch.bfloat16 if device == "cuda" else torch.float32


def load(model: str, device: str, nf4: bool) -> Any:
    options: dict[str, Any] = {"torch_dtype": precision_on(device), "device_map": device}
    if nf4:
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=precision_on(device)
        )
    return transformers.AutoModelForCausalLM.from_pretrained(model, **options)


def random_model(folder: str, device: str) -> Any:
    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, torch_dtype=precision_on(device))


def tokens_per_second(model: Any, batches: list[list[Example]], at_once: int) -> float:
    """The first batch warms up. 0 if it does not fit the GPU."""
    optimizer = torch.optim.AdamW(peer.trained_weights(model), lr=2e-4, fused=True)
    try:
        peer.train_step(model, optimizer, batches[0], at_once, 1.0)
        start = time.perf_counter()
        for batch in batches[1:]:
            peer.train_step(model, optimizer, batch, at_once, 1.0)  # reading the loss waits for the GPU
    except torch.cuda.OutOfMemoryError:
        optimizer.zero_grad()
        gc.collect()
        return 0
    return sum(len(example["labels"]) for batch in batches[1:] for example in batch) / (time.perf_counter() - start)
