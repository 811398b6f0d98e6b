"""Added tokens, the built-in chat template, and trained rows of the embedding and the head."""

import json
import math
import re
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import tokenizer_samples
from chats import chat, ids_of, targets_of, turn
from editing import edited_json, edited_tensors
from families import write_multimodal
from harness import DEVICES, PRECISIONS, Job
from merging import assert_same_logits, job_in, merged, stored_tensors
from outputs import assert_alike, assert_identical
from reference import peer, tiny
from reference.agreement import PeftRun, write_random_adapter
from reference.files import read_metrics, write_jsonl
from runs import killed_after

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
SOME = [330, 7, 200, 8, 41, 120, 3, 299, 64]
TIED = {"tie_word_embeddings": True}
GRANITE = {"model_type": "granite", "embedding_multiplier": 3.0, "logits_scaling": 2.0, "attention_multiplier": 0.1}
# The model, the adapter, and how pptrain runs them.
VARIANTS = {
    "tied, scaled, one rank": ({**TIED, **GRANITE}, {"trainable_token_indices": SOME}, {}),
    "tied, replicas": (TIED, {"trainable_token_indices": SOME}, {"ranks": 4, "hardware__stages": 2}),
    "tied, interleaved, offloaded": (
        TIED,
        {"trainable_token_indices": SOME},
        {"ranks": 2, "hardware__stages": 2, "hardware__chunks": 2, "hardware__offload_optimizer": True},
    ),
    "two lists, late layers": (
        {},
        {"trainable_token_indices": {"embed_tokens": SOME, "lm_head": SOME[2:5]}, "layers_to_transform": [2]},
        {"ranks": 2, "hardware__stages": 2, "hardware__offload_weights": True},
    ),
    "the embedding alone": ({}, {"trainable_token_indices": SOME}, {}),
}


def peft_run(folder, model, lora):
    return PeftRun(folder, tiny.write_model(folder / "model", num_hidden_layers=4, **model), longest=30, **lora)


@pytest.mark.parametrize(
    ("device", "variant"),
    [("cpu", name) for name in VARIANTS] + [pytest.param("cuda", list(VARIANTS)[2], marks=DEVICES[1].marks)],
)
def test_rows_train_as_in_peft(tmp_path, device, variant):
    model, lora, options = VARIANTS[variant]
    wanted = peft_run(tmp_path, model, lora)
    output = Job(tmp_path, wanted.settings).train(device=device, **options)
    wanted.check(output, PRECISIONS[device])
    assert trained_tokens(output) == lora["trainable_token_indices"]


def test_rows_train_beside_an_int8_head(tmp_path):
    wanted = peft_run(tmp_path, TIED, {"trainable_token_indices": SOME})
    job = Job(tmp_path, wanted.settings)
    log = job.run(model__matmul="int8").stderr
    assert re.search(r"The head is in int8 \S+ forward and in int8", log), log
    wanted.check(job.output, "int8")


def trained_tokens(output):
    return json.loads((output / "adapter/adapter_config.json").read_text()).get("trainable_token_indices")


def trained_rows(output, module):
    tensors = load_file(output / "adapter/adapter_model.safetensors")
    return next(rows for name, rows in tensors.items() if f"{module}.token_adapter" in name)


def write_base_model(folder, spare_rows=0, kind="split", **config):
    """It has no chat template, and no ChatML tokens. Returns the size of its tokenizer too."""
    model = tokenizer_samples.write_model(folder, kind)
    size = len(transformers.AutoTokenizer.from_pretrained(model))
    return tiny.write_model(model, vocab_size=size + spare_rows, num_hidden_layers=2, **config), size


@pytest.fixture
def chats(job):
    data = write_jsonl(job.folder / "chats.jsonl", [chat("Lunch?", "On <day> Monday")] * 4)
    job.settings.update({"data.path": data, "data.chat_template": "chatml", "model.add_tokens": ["<day>"]})
    return job


@pytest.mark.parametrize(("spare_rows", "config"), [(0, TIED), (1, {}), (9, {})])
def test_a_base_model_becomes_a_chat_model(chats, tmp_path, spare_rows, config):
    model, size = write_base_model(tmp_path / "base", spare_rows, **config)
    chats.settings.update({"model.path": model, "output_dir": tmp_path / "run", "model.quantization": "none"})
    output = chats.train(train__steps=40, optimizer__learning_rate=1e-2, ranks=2, hardware__stages=2)
    new = [size, size + 1, size + 2]
    assert trained_tokens(output) == (new if config else {"embed_tokens": new, "lm_head": new})
    assert chats.run("sample", "--prompt", "Lunch?").stdout == "On <day> Monday\n"
    assert "`pptrain merge`" in chats.refusal("export", "--gguf", tmp_path / "adapter.gguf")

    # The adapter alone says what was added.
    chats.run("merge", "--output", tmp_path / "merged", "--precision", "fp32", model__add_tokens=None)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert loaded.config.vocab_size == size + max(3, spare_rows)
    assert_same_logits(loaded, peft.AutoPeftModelForCausalLM.from_pretrained(output / "adapter", dtype=torch.float32))
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "merged")
    assert tokenizer.convert_tokens_to_ids(["<day>", "<|im_start|>", "<|im_end|>"]) == new
    prompt = tokenizer.apply_chat_template([turn("user", "Lunch?")], add_generation_prompt=True, return_tensors="pt")
    made = loaded.generate(**prompt, max_new_tokens=20)[0, prompt["input_ids"].shape[1] :]
    assert tokenizer.decode(made) == "On <day> Monday<|im_end|>"


@pytest.mark.parametrize(("kind", "start"), [("split", "<s>"), ("sentencepiece", "<s>"), ("digits", "")])
def test_chatml_has_tools_and_reasoning(chats, tmp_path, kind, start):
    model, _ = write_base_model(tmp_path / "base", kind=kind)
    calls = [{"type": "function", "function": {"name": "find", "arguments": {"day": day}}} for day in (1, 2)]
    messages = [turn("system", "Plan"), turn("user", "When?"), turn("assistant", "Wait", tool_calls=calls)]
    messages += [turn("tool", "noon"), turn("assistant", "At noon", reasoning_content="It says so")]
    tools = [{"type": "function", "function": {"name": "find", "parameters": {"type": "object"}}}]
    records = [{"messages": messages, "tools": tools}, chat("a", "b", "c", "d")]
    chats.settings.update({"model.path": model, "data.path": write_jsonl(tmp_path / "tools.jsonl", records)})
    tokenizer = transformers.AutoTokenizer.from_pretrained(chats.train(train__steps=1) / "adapter")
    with_tools, plain = chats.dump()
    assert [with_tools["input_ids"], plain["input_ids"]] == [ids_of(tokenizer, record) for record in records]
    assert tokenizer.apply_chat_template(records[1]["messages"][:1], tokenize=False, add_generation_prompt=True) == (
        f"{start}<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\n"
    )
    assert tokenizer.apply_chat_template(messages, tools, tokenize=False).count(json.dumps(tools[0])) == 1
    written = [f'\n<tool_call>\n{{"name": "find", "arguments": {{"day": {day}}}}}\n</tool_call>' for day in (1, 2)]
    assert targets_of(tokenizer, with_tools) == [
        f"Wait{''.join(written)}<|im_end|>",
        "<think>\nIt says so\n</think>\n\nAt noon<|im_end|>",
    ]


@pytest.mark.parametrize("table", [EMBEDDING, HEAD])
def test_tokens_that_were_never_trained_are_found_and_start_well(job, chat_model, one_chat, tmp_path, table):
    model = shutil.copytree(chat_model, tmp_path / "base")
    with edited_tensors(model / "model.safetensors") as tensors:
        tensors[table][3] *= 1e-15  # <|open|>, as in Llama 3
        tensors[table][4] = 1.1 * tensors[table][990] + 0.01 * tensors[table][500]  # <|close|>, as in SmolLM2
    job.settings.update({"model.path": model, "data.path": one_chat, "optimizer.learning_rate": 1e-12})
    output = job.train(ranks=2, hardware__stages=2)
    found = [3, 4] if table == EMBEDDING else [4]  # no answer has <|open|>
    assert trained_tokens(output) == {"embed_tokens": found, "lm_head": found}

    frozen = {name: rows.float() for name, rows in stored_tensors(model).items()}
    inputs, outputs = trained_rows(output, "embed_tokens"), trained_rows(output, "lm_head")
    if table == HEAD:
        torch.testing.assert_close((inputs[0], outputs[0]), (frozen[EMBEDDING][4], frozen[HEAD][2]))
    else:
        name = transformers.AutoTokenizer.from_pretrained(model).encode("open", add_special_tokens=False)
        torch.testing.assert_close((inputs[0], outputs), (frozen[EMBEDDING][name].mean(0), frozen[HEAD][3:5]))

    # In the merge, a terminator that still equals the end token counts as trained.
    job.run("merge", "--original", "--output", tmp_path / "merged", output_dir=output)
    assert trained_tokens(job.train(model__path=tmp_path / "merged")) is None
    assert "warning: the data depends" in job.run(lora__train_tokens="none").stderr
    assert trained_tokens(job.output) is None
    pairs = write_jsonl(tmp_path / "pairs.jsonl", [{"prompt": "Day?", "chosen": "At noon", "rejected": "No"}])
    assert "<|close|> (4). DPO cannot" in job.refusal(data__path=pairs)


def test_a_run_keeps_its_tokens_on_any_number_of_ranks(chats, tmp_path):
    model, size = write_base_model(tmp_path / "base", **TIED)
    chats.settings.update({"model.path": model, "train.steps": 4, "lora.train_tokens": ["</s>", 77]})
    whole = chats.train()
    assert trained_tokens(whole) == [2, 77, size, size + 1, size + 2]
    chats.run(status=-9, **killed_after(2))
    stopped, copy = chats.output, shutil.copytree(chats.output, tmp_path / "copy")
    assert "the list of trained tokens was" in chats.refusal(output_dir=stopped, lora__train_tokens=[77])
    assert_identical(chats.train(output_dir=stopped, lora__train_tokens="auto"), whole)
    assert_alike(chats.train(output_dir=copy, ranks=2, hardware__stages=2), whole)
    torch.testing.assert_close(trained_rows(copy, "embed_tokens"), trained_rows(whole, "embed_tokens"))


def test_later_runs_inherit_the_tokens(chats, tmp_path):
    model, size = write_base_model(tmp_path / "base")
    chats.settings.update({"model.path": model, "optimizer.learning_rate": 1e-2, "train.steps": 2})
    held_out = write_jsonl(tmp_path / "eval.jsonl", [chat("Tea?", "<day>")])
    first = chats.train(eval_data__path=held_out)
    loss = read_metrics(first, "eval_loss")[-1]["eval_loss"]
    chats.settings.update({"model.add_tokens": None, "lora.rank": None})
    assert json.loads(chats.run("eval", output_dir=first, eval_data__path=held_out).stdout)["eval_loss"] == loss

    chats.settings["lora.init_from"] = first / "adapter"
    more = chats.train(model__add_tokens=["<hour>"], optimizer__learning_rate=1e-12)
    assert trained_tokens(more)["lm_head"] == list(range(size, size + 4))
    torch.testing.assert_close(trained_rows(more, "lm_head")[:3], trained_rows(first, "lm_head"))
    assert "trains tokens" in chats.refusal(lora__train_tokens="none")

    pairs = write_jsonl(tmp_path / "pairs.jsonl", [{"prompt": "Day?", "chosen": "<day>", "rejected": "No"}])
    preferring = chats.train(data__path=pairs)
    losses = [row["loss"] for row in read_metrics(preferring)]
    assert losses[1] < losses[0] == pytest.approx(math.log(2))
    assert not torch.equal(trained_rows(preferring, "lm_head"), trained_rows(first, "lm_head"))
    assert "DPO keeps the form" in chats.refusal(data__path=pairs, model__add_tokens=["<hour>"])


def test_without_the_adapter_the_rows_are_the_models_own(job, model, tmp_path):
    job.settings["eval_data.path"] = write_jsonl(tmp_path / "eval.jsonl", tiny.random_examples(4, 30, seed=1))
    output = job.train(lora__train_tokens=list(range(0, 331, 3)), optimizer__learning_rate=0.1)
    wanted = peer.mean_loss(peer.load_exact(model, "nf4"), tiny.random_examples(4, 30, seed=1))
    assert read_metrics(output, "eval_loss")[0]["eval_loss"] == pytest.approx(wanted, rel=1e-5)
    assert json.loads(job.run("eval", "--no-adapter", output_dir=output).stdout)["eval_loss"] == pytest.approx(
        wanted, rel=1e-5
    )


def test_a_grown_multimodal_model_merges_and_its_adapter_exports(tmp_path):
    model = write_multimodal(tmp_path / "model")
    base = peer.load_exact(model, "none")
    size = base.config.text_config.vocab_size
    base.resize_token_embeddings(size + 2)
    rows = [size + 1, 5, size]
    lora = {**peer.every_target(base), "trainable_token_indices": {"embed_tokens": rows, "lm_head": rows}}
    adapted = peft.get_peft_model(base, peft.LoraConfig(**lora))
    for weight in peer.trained_weights(adapted):
        weight.data.normal_(std=0.04)
    adapted.save_pretrained(tmp_path / "trained", save_embedding_layers=False)
    job_in(tmp_path, model).run("export", "--per-expert", tmp_path / "adapter", "--adapter", tmp_path / "trained")
    assert_same_logits(peer.load_exact(merged(tmp_path, model, "--original", "--precision", "fp32"), "none"), adapted)


def test_the_plan_counts_the_rows(job, weightless):
    def peaks(**changes):
        changes.update(model__path=weightless, hardware__stages=2, hardware__recompute="none", hardware__chunks=1)
        stages = json.loads(job.run("plan", "--gpus", "2x24GiB", "--json", device="cuda", **changes).stdout)["stages"]
        return [stage["peak_bytes"] for stage in stages]

    state = 64 * tiny.CONFIG["hidden_size"] * 18  # fp32 weights, gradient and moments, and a 16-bit copy
    for changes in ({"lora__train_tokens": list(range(64))}, {"model__add_tokens": [f"<{i}>" for i in range(64)]}):
        assert sum(peaks(**changes)) >= sum(peaks()) + 2 * state


def test_tokens_that_cannot_be_trained_are_refused(chats, model, tmp_path):
    base, _ = write_base_model(tmp_path / "base", **TIED)
    assert "has no tokenizer.json" in chats.refusal(model__path=model)
    chats.settings["model.path"] = base
    assert "has no rows" in chats.refusal(lora__train_tokens="none")
    assert "model.add_tokens" in chats.refusal(lora__train_tokens=["<night>"])
    assert "the model's ids end at" in chats.refusal(lora__train_tokens=[5000])
    assert "at most 4096" in chats.refusal(model__add_tokens=[f"<{i}>" for i in range(5000)])
    assert '"auto", "none"' in chats.refusal(lora__train_tokens="all")

    write_random_adapter(tmp_path / "start", base, "nf4", trainable_token_indices=[5, 6])
    for indices in ([5, 5], [5, -1], [5, 10**12], [5], "5", {"norm": [5, 6]}, {"embed_tokens": [5, 6], "lm_head": [5]}):
        with edited_json(tmp_path / "start/adapter_config.json") as config:
            config["trainable_token_indices"] = indices
        assert "trainable_token" in chats.refusal(lora__init_from=tmp_path / "start", lora__rank=None)
