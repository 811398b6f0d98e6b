"""What leaves pptrain is the model that was trained: the same weights, tokens and place to stop."""

import json
import math
import shutil

import pytest
import transformers

import tokenizer_samples
from chats import TURNS, chat, turn
from editing import edited_json, edited_tensors
from families import write_family, write_prequantized
from harness import DEVICES
from outputs import assert_identical
from reference import peer, tiny
from reference.agreement import write_random_adapter
from reference.files import read_metrics, write_jsonl
from runs import killed_after


def merge(job, *flags, **options):
    target = job.folder / f"merged-{job.runs}"
    job.run("merge", "--output", target, *flags, **options)
    return target


@pytest.fixture
def trained(job):
    job.settings.update({"output_dir": job.folder / "run", "optimizer.learning_rate": 1e-2})
    job.settings["eval_data.path"] = write_jsonl(job.folder / "eval.jsonl", tiny.random_examples(4, 30, seed=3))
    return job


@pytest.mark.parametrize("quantization", ["nf4", "int8"])
def test_the_default_merge_has_the_loss_of_the_run(trained, quantization):
    output = trained.train(model__quantization=quantization)
    wanted = pytest.approx(read_metrics(output, "eval_loss")[-1]["eval_loss"], rel=1e-5)
    merged = merge(trained, "--precision", "fp32")
    assert peer.mean_loss(peer.load_exact(merged, "none"), tiny.random_examples(4, 30, seed=3)) == wanted
    assert json.loads(trained.run("eval").stdout)["eval_loss"] == wanted


def test_a_merge_is_not_rounded_back_to_its_base(trained):
    trained.train()
    result = trained.run("merge", "--output", trained.folder / "merged")
    assert "Do not quantize this model to nf4 again" in result.stderr
    transformers.AutoModelForCausalLM.from_pretrained(trained.folder / "merged").save_pretrained(trained.folder / "m")
    original = merge(trained, "--original")
    trained.settings.update({"model.path": trained.folder / "m", "output_dir": trained.folder / "next"})
    for words in ([], ["plan"], ["eval", "--no-adapter"]):
        error = trained.refusal(*words)
        assert "would round that adapter away" in error and "lora.init_from" in error
    trained.train(model__quantization="none")
    assert "round that adapter away" in trained.refusal(model__path=merge(trained), output_dir=trained.folder / "third")
    trained.train(model__path=original, output_dir=trained.folder / "third")


@pytest.mark.parametrize("known_by", ["its folder", "the checkpoints"])
def test_an_adapter_is_refused_on_other_weights(trained, model, tmp_path, known_by):
    adapter = trained.train() / "adapter"
    changed = shutil.copytree(model, tmp_path / "changed")
    with edited_tensors(changed / "model-3-of-3.safetensors") as tensors:
        tensors["model.layers.4.mlp.up_proj.weight"][77, 77] += 1
    if known_by == "its folder":
        adapter = shutil.copytree(adapter, tmp_path / "elsewhere")
    else:
        (adapter / "base_model.json").unlink()
    merged = merge(trained)
    for words in (["eval"], ["merge", "--output", tmp_path / "new"], ["export", "--gguf", tmp_path / "new.gguf"]):
        assert "layers.4.mlp.up_proj.weight has other" in trained.refusal(
            *words, "--adapter", adapter, model__path=changed
        )
        assert "merge" in trained.refusal(*words, "--adapter", adapter, model__path=merged)
        assert not list(tmp_path.glob("new*.partial"))
        trained.run(*words, "--adapter", adapter, "--other-weights", model__path=changed)


def test_a_quantized_checkpoint_is_known_as_its_adapters_base(trained, model, tmp_path):
    write_prequantized(tmp_path / "nf4", model)
    trained.settings["model.path"] = tmp_path / "nf4"
    trained.train()
    assert json.loads((merge(trained) / "config.json").read_text())["pptrain_merged_onto"] == ["nf4"]
    assert "stored in NF4" in trained.refusal("merge", "--output", tmp_path / "new", "--original")


def test_eval_does_not_blend_a_test_file_with_the_held_out_share(trained):
    trained.train()
    alone = json.loads(trained.run("eval").stdout)["eval_loss"]
    both = json.loads(trained.run("eval", data__eval_fraction=0.5).stdout)
    assert both["eval_loss"] == pytest.approx(alone) and len(both["eval_losses"]) == 2


@pytest.mark.parametrize(
    ("family", "kind", "named"),
    [
        ("phi3", "sentencepiece", "LlamaTokenizer"),
        ("llama", "split", "LlamaTokenizerFast"),
        ("llama", "digits", "GPT2Tokenizer"),
        ("llama", "sentencepiece", "LlamaTokenizer"),
        ("qwen2", "prefix space", "PreTrainedTokenizerFast"),
        ("gemma2", "sentencepiece", None),
        ("cohere", "split", None),
    ],
)
def test_every_output_folder_gives_the_ids_of_the_training(job, tmp_path, family, kind, named):
    model = write_family(tmp_path / "model", family, vocab_size=1000)
    for file in tokenizer_samples.write_model(tmp_path / "text", kind, TURNS).glob("tokenizer*"):
        shutil.copy(file, model)
    with edited_json(model / "tokenizer_config.json") as settings:
        settings["tokenizer_class"] = named
        settings["added_tokens_decoder"] = {3: {"content": "<|open|>", "special": True}}
    record = chat("Lunch  on   12 May, e\u0301 1234?", "Yes,\n\n\n5 people")
    job.settings.update({"model.path": model, "data.path": write_jsonl(tmp_path / "c.jsonl", [record])})
    job.settings["output_dir"] = tmp_path / "run"
    [example] = job.dump()
    job.train()
    merged = merge(job)
    for folder in (tmp_path / "run/adapter", merged):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        assert tokenizer.apply_chat_template(record["messages"], return_dict=True)["input_ids"] == example["input_ids"]
    assert job.dump(model__path=merged) == [example]


@pytest.mark.parametrize("form", ["chats", "ids", "text"])
def test_a_merged_model_answers_and_stops_as_sample_does(job, chat_model, tmp_path, form):
    """Its template's terminator is not its end token."""
    data = write_jsonl(tmp_path / "chats.jsonl", [chat("Lunch?", "On Monday")] * 4)
    job.settings.update({"model.path": chat_model, "data.path": data, "output_dir": tmp_path / "run"})
    if form == "ids":
        job.settings["data.path"] = write_jsonl(tmp_path / "ids.jsonl", job.dump())
    if form == "text":
        text = transformers.AutoTokenizer.from_pretrained(chat_model).decode(job.dump()[0]["input_ids"])
        job.settings["data.path"] = write_jsonl(tmp_path / "text.jsonl", [{"text": text}] * 4)
    job.train(train__steps=40, optimizer__learning_rate=1e-2)
    assert job.run("sample", "--prompt", "Lunch?").stdout == "On Monday\n"
    assert transformers.GenerationConfig.from_pretrained(tmp_path / "run/adapter").eos_token_id == [2, 4]
    merged = merge(job)
    tokenizer = transformers.AutoTokenizer.from_pretrained(merged)
    prompt = tokenizer.apply_chat_template([turn("user", "Lunch?")], add_generation_prompt=True, return_tensors="pt")
    made = transformers.AutoModelForCausalLM.from_pretrained(merged).generate(**prompt, max_new_tokens=20)
    assert tokenizer.decode(made[0, prompt["input_ids"].shape[1] :]) == "On Monday<|close|>"


def test_the_saved_template_has_the_arguments_of_the_training(job, chat_model, one_chat, tmp_path):
    (tmp_path / "modes.jinja").write_text("{{ mode | default('slow') }} {{ tags | join }}\n" + TURNS)
    job.settings.update(
        {"model.path": chat_model, "data.path": one_chat, "data.chat_template": tmp_path / "modes.jinja"}
    )
    job.settings.update({"data.template_arguments.mode": 'q"%}é', "data.template_arguments.tags": [1, True]})
    tokenizer = transformers.AutoTokenizer.from_pretrained(merge(job, output_dir=job.train()))
    messages = chat("a", "b")["messages"]
    assert tokenizer.apply_chat_template(messages, return_dict=True)["input_ids"] == job.dump()[0]["input_ids"]
    assert tokenizer.apply_chat_template(messages, tokenize=False, mode="own").startswith("own 1True\n<s>")


def test_a_key_of_another_trainer_is_answered_with_ours(job):
    assert "train.examples_per_step" in job.refusal(train__batch_size=8)
    assert "optimizer.learning_rate" in job.refusal(train__lr=1e-4)


def test_the_merge_of_an_adapter_from_peft_stops_at_the_templates_terminator(job, chat_model, tmp_path):
    write_random_adapter(tmp_path / "adapter", chat_model, "nf4")
    merged = merge(job, model__path=chat_model, output_dir=tmp_path)
    assert transformers.GenerationConfig.from_pretrained(merged).eos_token_id == [2, 4]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dora", [False, True])
def test_dpo_compares_with_the_adapter_that_it_starts_from(job, chat_model, tmp_path, device, dora):
    write_random_adapter(tmp_path / "start", chat_model, "nf4", use_dora=dora)
    pairs = [{"prompt": f"Day {i}?", "chosen": "At noon", "rejected": "No"} for i in range(5)]
    job.settings.update({"model.path": chat_model, "data.path": write_jsonl(tmp_path / "pairs.jsonl", pairs[1:])})
    job.settings.update({"eval_data.path": write_jsonl(tmp_path / "eval.jsonl", pairs[:1]), "lora.rank": None})
    job.settings.update({"lora.init_from": tmp_path / "start", "train.steps": 3, "optimizer.learning_rate": 1e-3})
    output = job.train(device=device)
    first, *_, last = read_metrics(output, "eval_loss")
    assert first["eval_loss"] == read_metrics(output)[0]["loss"] == pytest.approx(math.log(2), rel=1e-12)
    assert json.loads(job.run("eval", output_dir=output, device=device).stdout)["eval_loss"] == last["eval_loss"] < 0.69
    job.run(status=-9, device=device, **killed_after(1))
    assert_identical(job.train(output_dir=job.output, device=device), output)


def test_adapters_that_pptrain_cannot_take_are_told_why(job, model, tmp_path):
    cases = {
        "leaves out q_proj of layer 1": {"layers_to_transform": [0, 2]},
        "modules_to_save is set": {"modules_to_save": ["lm_head"]},
        "is a pickle": {},
    }
    for number, (message, lora) in enumerate(cases.items()):
        folder = tmp_path / f"adapter-{number}"
        write_random_adapter(folder, model, "nf4", **lora)
        if not lora:
            (folder / "adapter_model.safetensors").rename(folder / "adapter_model.bin")
        assert message in job.refusal(lora__init_from=folder, lora__rank=None)
