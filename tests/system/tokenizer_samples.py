"""Small tokenizers of the kinds that the supported families have, trained on the project's own text."""

import functools
import json
import shutil

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from harness import ROOT, SHARED
from reference import tiny

SPECIAL = ["<unk>", "<s>", "</s>", "<|open|>", "<|close|>"]
WORDS = r"(?i:'s|'t|'re)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
CASED_WORDS = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'re)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'re)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# These take only the vocabulary from the file, so each gets a file that says otherwise than the class.
CLASSES = {
    "llama class": ("LlamaTokenizer", "sentencepiece"),
    "gemma class": ("GemmaTokenizer", "sentencepiece"),
    "qwen class": ("Qwen2Tokenizer", "prefix space"),
    "cohere class": ("CohereTokenizerFast", "split"),
}


def before_bytes(*splits):
    return pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(False, use_regex=False)])


BYTE_LEVEL = {
    "digits": pre_tokenizers.Sequence([pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(False)]),
    "split": before_bytes(pre_tokenizers.Split(Regex(WORDS), "isolated")),
    "prefix space": pre_tokenizers.ByteLevel(True),
    "inverted": before_bytes(pre_tokenizers.Split(Regex(CASED_WORDS), "removed", invert=True)),
    "composed": before_bytes(
        pre_tokenizers.Split(Regex(r"\d{1,3}(?=(?:\d{3})*\b)"), "isolated"),
        pre_tokenizers.Split(" ", "merged_with_previous"),
    ),
}
KINDS = [*BYTE_LEVEL, "sentencepiece", "metaspace", "phrases", *CLASSES]


@functools.lru_cache
def build(kind):
    byte_level = kind in BYTE_LEVEL
    fallback = {"byte_fallback": True, "unk_token": "<unk>", "fuse_unk": True}
    tokenizer = Tokenizer(models.BPE(ignore_merges=kind == "split") if byte_level else models.BPE(**fallback))
    splits = kind != "phrases"  # which so learns tokens that reach across spaces
    tokenizer.pre_tokenizer = BYTE_LEVEL.get(kind, pre_tokenizers.Metaspace(prepend_scheme="first", split=splits))
    alphabet = pre_tokenizers.ByteLevel.alphabet() if byte_level else []
    trainer = trainers.BpeTrainer(
        vocab_size=700, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train([str(ROOT / "configs/quickstart/train.jsonl"), __file__], trainer)
    if byte_level:
        tokenizer.decoder = decoders.ByteLevel()
    else:
        described = json.loads(tokenizer.to_str())
        vocabulary = described["model"]["vocab"]
        byte_count = 0xF0 if kind == "metaspace" else 256  # without the bytes from F0 on, emoji are unknown
        vocabulary.update({f"<0x{byte:02X}>": len(vocabulary) + byte for byte in range(byte_count)})
        tokenizer = Tokenizer.from_str(json.dumps(described))
        tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    if kind == "metaspace":
        tokenizer.decoder = decoders.Metaspace(prepend_scheme="first")
    if kind == "composed":
        tokenizer.normalizer = normalizers.NFC()
    if kind == "sentencepiece":
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        tokenizer.pre_tokenizer = None
    if kind != "digits":
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer.to_str()


def write_model(folder, kind="split", template=None, odd_tokens=False):
    class_name, kind = CLASSES.get(kind, ("PreTrainedTokenizerFast", kind))
    tokenizer = Tokenizer.from_str(build(kind))
    if odd_tokens:
        tokenizer.add_tokens(
            [AddedToken("<l>", lstrip=True, normalized=False), AddedToken("<r>", rstrip=True), "zq", "zqx"]
        )
    tiny.write_model(folder, vocab_size=1000, num_hidden_layers=2)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": class_name,
        "bos_token": "<s>",
        "eos_token": "</s>",
        **dict.fromkeys(["unk_token", "mask_token", "sep_token", "cls_token"], "<unk>"),
        "pad_token": "<|close|>",
        "chat_template": template,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def write_shared(folder, name):
    tiny.write_model(folder, vocab_size=52_000, num_hidden_layers=1)
    for file in (SHARED / "data/tokenizers" / name).glob("tokenizer*.json"):
        shutil.copyfile(file, folder / file.name)
    return folder
