"""Text gets the ids that transformers gives it, and ids the text that tokenizers does."""

import functools
import json
import random
import unicodedata

import pytest
from transformers import AutoTokenizer

import tokenizer_samples
from editing import edited_json
from harness import SHARED, needs_shared
from reference.files import write_jsonl


def random_texts(count):
    chance = random.Random(0)
    pieces = [
        *"ab zq x'.,-09é中😀▁²٣ \t\n\r\x00\x1c\x85\xa0\u180e\u2003\u0301",
        *["  ", "'S", "'re", " meeting", "12345", "<l>", "<r>", "<|open|>", "<|ope", "\r\n", "Monday"],
    ]
    return ["".join(chance.choices(pieces, k=chance.randint(3, 40))) for _ in range(count)]


@functools.lru_cache
def random_unicode(count):
    """Any characters, and many of those that normalization changes."""
    chance = random.Random(1)
    characters = [chr(code) for code in range(0x20000) if unicodedata.category(chr(code)) != "Cs"]
    composed = [character for character in characters if not unicodedata.is_normalized("NFD", character)]
    decomposed = [unicodedata.normalize("NFD", character) for character in composed if character < "\uac80"]
    marks = [character for character in characters if unicodedata.combining(character)]
    kinds = [characters, composed, decomposed, marks, marks, "ae o1\n", [chr(code) for code in range(0x1100, 0x1200)]]
    return ["".join(map(chance.choice, chance.choices(kinds, k=chance.randint(2, 30)))) for _ in range(count)]


def check_documents(job, model, texts):
    tokenizer = AutoTokenizer.from_pretrained(model)
    data = write_jsonl(job.folder / "texts.jsonl", [{"text": text} for text in texts])
    dumped = job.dump(model__path=model, data__path=data, train__max_length=100_000)
    assert len(dumped) == len(texts)
    for text, example in zip(texts, dumped):
        wanted = [*tokenizer.encode(text), tokenizer.eos_token_id]
        assert example["input_ids"] == example["labels"] == wanted, repr(text)


def check_decoding(job, model, vocabulary):
    chance, tokenizer = random.Random(2), AutoTokenizer.from_pretrained(model).backend_tokenizer
    last = range(tokenizer.get_vocab_size() - 260, tokenizer.get_vocab_size())  # byte tokens and added ones
    pools = [range(vocabulary), range(300), last]
    lists = [chance.choices(chance.choice(pools), k=chance.randint(2, 12)) for _ in range(1000)]
    lists += [tokenizer.encode(text).ids * 2 for text in random_texts(200)]
    data = write_jsonl(job.folder / "ids.jsonl", [{"input_ids": ids} for ids in lists])
    lines = job.run("data", "--text", model__path=model, data__path=data).stdout.splitlines()
    assert [json.loads(line)["text"] for line in lines] == tokenizer.decode_batch(lists, skip_special_tokens=False)


@pytest.mark.parametrize("kind", tokenizer_samples.KINDS)
def test_random_text_and_ids_are_treated_as_by_transformers(job, tmp_path, kind):
    model = tokenizer_samples.write_model(tmp_path / "m", kind, odd_tokens=True)
    check_documents(job, model, random_texts(1500) + random_unicode(1000))
    check_decoding(job, model, 1000)


def test_text_that_has_its_start_and_end_token_gets_no_second_one(job, tmp_path):
    data = write_jsonl(job.folder / "texts.jsonl", [{"text": "Monday"}, {"text": "<s>Monday</s>"}])
    plain, wrapped = job.dump(model__path=tokenizer_samples.write_model(tmp_path / "m"), data__path=data)
    assert plain == wrapped


def test_added_tokens_of_the_config_overrule_those_of_the_file(job, tmp_path):
    model = tokenizer_samples.write_model(tmp_path / "m")
    size = AutoTokenizer.from_pretrained(model).backend_tokenizer.get_vocab_size()
    added = {3: {"content": "<|open|>", "rstrip": True, "special": True}, size: {"content": "<l>", "special": True}}
    with edited_json(model / "tokenizer_config.json") as settings:
        settings["added_tokens_decoder"] = added
    check_documents(job, model, ["a<|open|>  b<l>c"])


def test_a_model_with_only_a_sentencepiece_file_is_told_what_to_use(job, weightless):
    (weightless / "tokenizer.model").touch()
    data = write_jsonl(job.folder / "texts.jsonl", [{"text": "Monday"}])
    error = job.refusal("data", model__path=weightless, data__path=data, data__bad_records="skip")
    assert "does not read its tokenizer.model" in error and "save_pretrained" in error


@pytest.mark.parametrize("kind", ["split", "prefix space", "sentencepiece", "llama class"])
def test_a_long_text_file_gets_the_ids_that_it_has_as_a_whole(job, tmp_path, kind):
    model = tokenizer_samples.write_model(tmp_path / "m", kind)
    tokenizer = AutoTokenizer.from_pretrained(model)
    text = " ".join(random_texts(5000)).replace("\r", "").replace("\0", "") + "中文。\n" * 30_000
    (tmp_path / "book.txt").write_bytes(("\ufeff" + text.replace("\n", "\r\n")).encode())
    examples = job.dump(model__path=model, data__path=tmp_path / "book.txt", train__max_length=1000)
    start, *ids = [*tokenizer.encode(text), tokenizer.eos_token_id]
    assert [example["labels"] for example in examples] == [
        [start, *ids[at : at + 999]] for at in range(0, len(ids), 999)
    ]


@needs_shared
@pytest.mark.parametrize("name", ["llama-2", "phi-2"])
def test_real_tokenizers_on_real_and_random_text(job, tmp_path, name):
    articles = [line for line in (SHARED / "data/datasets/wiki_demo.txt").read_text().splitlines() if line]
    model = tokenizer_samples.write_shared(tmp_path / "m", name)
    check_documents(job, model, articles[:60] + random_texts(500) + random_unicode(500))
    check_decoding(job, model, 52_000)
