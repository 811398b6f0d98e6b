"""Small tokenizers of the kinds that Llama models have, trained on the project's own text."""

import json

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from harness import ROOT
from reference import tiny

SPECIAL = ["<unk>", "<s>", "</s>", "<|open|>", "<|close|>"]
WORDS = r"(?i:'s|'t|'re)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
KINDS = ["digits", "split", "prefix space", "sentencepiece", "metaspace", "llama class"]


def build(kind):
    byte_level = kind in ("digits", "split", "prefix space")
    fallback = {"byte_fallback": True, "unk_token": "<unk>", "fuse_unk": True}
    tokenizer = Tokenizer(models.BPE(ignore_merges=kind == "split") if byte_level else models.BPE(**fallback))
    tokenizer.pre_tokenizer = {
        "digits": pre_tokenizers.Sequence([pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(False)]),
        "split": pre_tokenizers.Sequence(
            [pre_tokenizers.Split(Regex(WORDS), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
        ),
        "prefix space": pre_tokenizers.ByteLevel(True),
    }.get(kind, pre_tokenizers.Metaspace(prepend_scheme="first"))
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
    if kind in ("sentencepiece", "llama class"):
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        tokenizer.pre_tokenizer = None
    if kind != "digits":
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer


def write_model(folder, kind="split", template=None, odd_tokens=False):
    tokenizer = build(kind)
    if odd_tokens:
        tokenizer.add_tokens(
            [AddedToken("<l>", lstrip=True, normalized=False), AddedToken("<r>", rstrip=True), "zq", "zqx"]
        )
    tiny.write_model(folder, vocab_size=1000, num_hidden_layers=2)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "LlamaTokenizer" if kind == "llama class" else "PreTrainedTokenizerFast",
        "bos_token": "<s>",
        "eos_token": "</s>",
        "pad_token": "<|close|>",
        "chat_template": template,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder
