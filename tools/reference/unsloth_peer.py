"""Unsloth as the peer. It patches transformers, so the caller imports it before this module."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers

from reference import speed


def write_checkpoint(folder: Path, device: str) -> None:
    """Adds random weights and a tokenizer to a config, since Unsloth takes only a whole checkpoint."""
    speed.random_model(str(folder), device).save_pretrained(folder)
    torch.cuda.empty_cache()
    special = {f"{role}_token": f"<{role}>" for role in ("unk", "pad", "bos", "eos")}
    words = [*special.values(), *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    model = tokenizers.models.BPE({word: index for index, word in enumerate(words)}, [])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(model), **special)
    tokenizer.save_pretrained(folder)


def random_model(unsloth: Any, folder: Path, device: str, length: int, rank: int) -> Any:
    """In NF4, with an adapter, and without recomputation."""
    write_checkpoint(folder, device)
    loader = unsloth.FastLanguageModel
    model, _ = loader.from_pretrained(
        str(folder),
        max_seq_length=length,
        dtype=speed.precision_on(device),
        load_in_4bit=True,
        use_gradient_checkpointing=False,
    )
    model = loader.get_peft_model(
        model, r=rank, lora_alpha=2 * rank, target_modules=speed.targets_of(model), use_gradient_checkpointing=False
    )
    model.forward = torch.autocast("cuda", torch.bfloat16, enabled=device == "cuda")(model.forward)  # LoRA is in fp32
    return model.train()
