"""`pptrain eval` and `pptrain sample` equal transformers + PEFT."""

import json
import re

import peft
import pytest
import torch
from transformers import AutoTokenizer

import tokenizer_samples
from chats import TURNS, turn
from harness import DEVICES, PRECISIONS, Job, needs_simulator
from reference import peer, tiny
from reference.agreement import BOUNDS, write_random_adapter
from reference.files import write_jsonl

QUESTION = "Friday, 6:30 pm: piano lesson"


def adapted_job(folder, model, **lora):
    adapted = write_random_adapter(folder / "run/adapter", model, "nf4", **lora).eval()
    return Job(folder, {"output_dir": folder / "run", "model.path": model, "data.path": "absent"}), adapted


@pytest.fixture(scope="module")
def decodable_model(tmp_path_factory):
    """A chat model that has no ids beyond its tokenizer's."""
    folder = tokenizer_samples.write_model(tmp_path_factory.mktemp("chat"), template=TURNS)
    return tiny.write_model(folder, vocab_size=700, num_hidden_layers=3)


def greedy(adapted, model, question, count):
    """The answer's tokens, and by how much each was the likeliest."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    prompt = tokenizer.apply_chat_template([turn("user", question)], add_generation_prompt=True, return_tensors="pt")
    stops = tokenizer.convert_tokens_to_ids(["</s>", "<|close|>"])
    options = {"do_sample": False, "eos_token_id": stops, "output_logits": True, "return_dict_in_generate": True}
    made = adapted.generate(**prompt, max_new_tokens=count, use_cache=False, **options)
    tokens = [token for token in made.sequences[0, prompt["input_ids"].shape[1] :].tolist() if token not in stops]
    best = torch.cat(made.logits).topk(2).values
    return tokens, (best[:, 0] - best[:, 1]).tolist()


def printed(model, tokens):
    text = AutoTokenizer.from_pretrained(model).decode(tokens)
    return re.sub(r"[\0-\x08\x0b-\x1f\x7f-\x9f]", lambda found: f"\\u{ord(found[0]):04x}", text) + "\n"


def sample(job, question, count, *flags, **options):
    return job.run("sample", "--prompt", question, "--max-tokens", count, *flags, **options).stdout


@pytest.mark.parametrize(("ranks", "stages"), [(1, 1), (3, 3), (2, 1)])
def test_greedy_samples_equal_peft(tmp_path, decodable_model, ranks, stages):
    job, adapted = adapted_job(tmp_path, decodable_model)
    options = {"ranks": ranks, "hardware__stages": stages}
    question = QUESTION * (60 if ranks == 3 else 1)  # a long prompt is prefilled in several micro-batches
    after = printed(decodable_model, greedy(adapted, decodable_model, question, 40)[0])
    with adapted.disable_adapter():
        before = printed(decodable_model, greedy(adapted, decodable_model, question, 40)[0])
    assert len(after) > 40 and before != after
    assert sample(job, question, 40, **options) == after
    assert sample(job, question, 40, "--no-adapter", **options) == before


@needs_simulator
@pytest.mark.parametrize("ranks", [1, 3])
def test_greedy_samples_in_16_bits_equal_peft_up_to_a_near_tie(tmp_path, decodable_model, ranks):
    job, adapted = adapted_job(tmp_path, decodable_model)
    tokens, leads = greedy(adapted, decodable_model, QUESTION, 12)
    count = next((index for index, lead in enumerate(leads) if lead < 0.01), len(tokens))
    options = {"device": "cuda", "model__precision": "fp16", "ranks": ranks, "hardware__stages": ranks}
    assert count >= 6 and sample(job, QUESTION, count, **options) == printed(decodable_model, tokens[:count])


def test_a_run_is_sampled_with_the_template_that_it_was_trained_with(job, one_chat, decodable_model):
    (job.folder / "own.jinja").write_text(TURNS.replace("<|open|>", "Turn of "))
    job.settings.update({"model.path": decodable_model, "data.chat_template": job.folder / "own.jinja"})
    output = job.train(data__path=one_chat)
    adapted = peft.PeftModel.from_pretrained(peer.load_exact(decodable_model, "nf4"), output / "adapter")
    wanted = greedy(adapted, output / "adapter", QUESTION, 20)[0]
    assert wanted != greedy(adapted, decodable_model, QUESTION, 20)[0]
    assert sample(job, QUESTION, 20, output_dir=output) == printed(decodable_model, wanted)


def test_draws_follow_the_seed_and_the_nucleus(tmp_path, decodable_model):
    job, _ = adapted_job(tmp_path, decodable_model)
    first, again, other = (sample(job, QUESTION, 20, "--top-p", 0.9, "--seed", seed) for seed in (1, 1, 2))
    assert first == again != other
    assert sample(job, QUESTION, 20, "--top-p", 1e-6) == sample(job, QUESTION, 20) != first


@pytest.mark.parametrize("device", DEVICES)
def test_eval_equals_peft_with_and_without_the_adapter(tmp_path, model, device):
    job, adapted = adapted_job(tmp_path, model)
    held_out = tiny.random_examples(5, 40)
    data = write_jsonl(tmp_path / "eval.jsonl", held_out)

    def loss(*flags):
        result = job.run("eval", *flags, device=device, ranks=2, data__path=data, eval_data__path=data)
        return pytest.approx(json.loads(result.stdout)["eval_loss"], rel=BOUNDS[PRECISIONS[device]][0])

    assert peer.mean_loss(adapted, held_out) == loss()
    with adapted.disable_adapter():
        assert peer.mean_loss(adapted, held_out) == loss("--no-adapter")


def test_mistakes_are_named(job, decodable_model):
    assert "no adapter" in job.refusal("sample", "--prompt", "Hi", model__path=decodable_model)
    assert "--prompt" in job.refusal("sample", "--no-adapter", model__path=decodable_model)
    assert "--top-p" in job.refusal("sample", "--no-adapter", "--prompt", "Hi", "--top-p", "90%")
    assert "no evaluation data" in job.refusal("eval", "--no-adapter")
