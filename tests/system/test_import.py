"""`pptrain import` gives the same job, or says how it differs."""

import json
import random
import re

import pytest
import tomllib
import yaml

from chats import chat
from harness import PPTRAIN, run, the_error
from reference.files import read_metrics, write_jsonl
from reference.shapes import write_shape

TUNING = {"learning_rate": "3e-4", "gradient_accumulation_steps": 4, "output_dir": "out"}
AXOLOTL = {
    **TUNING,
    "adapter": "qlora",
    "lora_r": 4,
    "lora_alpha": 8,
    "lora_target_linear": True,
    "micro_batch_size": 2,
    "datasets": [{"path": "chats.jsonl", "type": "chat_template"}],
}
LLAMA_FACTORY = {**TUNING, "dataset": "chats", "per_device_train_batch_size": 2}
CATALOGUE = {
    "chats": {"file_name": "../chats.jsonl", "formatting": "sharegpt", "columns": {"messages": "messages"}},
    "faq": {"file_name": "faq.jsonl", "columns": {"prompt": "q", "response": "a"}},
    "pairs": {"file_name": "pairs.jsonl", "ranking": True, "columns": {"prompt": "q", "chosen": "a", "rejected": "b"}},
    "far": {"hf_hub_url": "owner/set", "subset": "en", "split": "train_sft"},
}


class Importer:
    def __init__(self, folder, model):
        self.folder = folder
        self.bases = {
            "axolotl": {"base_model": str(model), **AXOLOTL},
            "factory": {"model_name_or_path": str(model), **LLAMA_FACTORY},
        }

    def run(self, *words, status=0):
        return run([PPTRAIN, *words], {"HF_HUB_OFFLINE": "1"}, status, cwd=self.folder)

    def convert(self, trainer, status=0, extra="", **changes):
        (self.folder / "job.yml").write_text(yaml.safe_dump({**self.bases[trainer], **changes}) + extra)
        return self.run("import", "job.yml", "--gpus", "3", status=status)

    def config(self, trainer, **changes):
        """With the keys that it names as different."""
        result = self.convert(trainer, **changes)
        (self.folder / "job.toml").write_text(result.stdout)
        self.named = set(re.findall(r"^Not carried over as it is: (.+?): ", result.stderr, re.M))
        assert all(f"# - {key}: " in result.stdout for key in self.named)
        return tomllib.loads(result.stdout)

    def texts(self):
        return [json.loads(line)["text"] for line in self.run("data", "job.toml", "--text").stdout.splitlines()]


@pytest.fixture
def importer(tmp_path, chat_model):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/dataset_info.json").write_text(json.dumps(CATALOGUE))
    write_jsonl(tmp_path / "chats.jsonl", [chat("one", "two"), chat("three", "four")])
    for name in ("faq", "pairs"):
        write_jsonl(tmp_path / f"data/{name}.jsonl", [{"q": "Why", "a": "So", "b": "No", "system": "Unmapped"}] * 3)
    return Importer(tmp_path, chat_model)


def test_axolotls_defaults_are_written_out_and_the_job_trains(importer, chat_model):
    assert importer.config("axolotl") == {
        "output_dir": "out",
        "model": {"path": str(chat_model), "quantization": "nf4"},
        "lora": {"rank": 4, "alpha": 8, "targets": "all"},
        "data": [{"path": "chats.jsonl", "format": "messages", "long_examples": "drop"}],
        "train": {"epochs": 1, "seed": 42, "max_length": 512, "examples_per_step": 24},
        "optimizer": {"learning_rate": 3e-4, "schedule": "cosine", "warmup_ratio": 0.03},
    }
    assert not importer.named
    importer.run("job.toml", "--set", "hardware.device=cpu")
    assert (importer.folder / "out/adapter/adapter_model.safetensors").exists()


def test_llama_factorys_defaults_are_written_out(importer):
    config = importer.config("factory", learning_rate=None)
    assert config["model"]["quantization"] == "none" and config["lora"] == {"rank": 8, "alpha": 16, "targets": "all"}
    assert config["optimizer"] == {"learning_rate": 5e-5, "schedule": "linear", "warmup_steps": 0}
    assert config["train"]["epochs"] == 3 and config["train"]["examples_per_step"] == 24
    assert len(importer.texts()) == 2 and not importer.named


def test_a_packed_batch_is_in_tokens_and_one_gpu_is_not_assumed_in_silence(importer):
    assert importer.config("axolotl", sample_packing=True, sequence_len=100)["train"]["tokens_per_step"] == 2400
    alone = importer.run("import", "job.yml")
    assert "tokens_per_step = 800" in alone.stdout and "--gpus N" in alone.stderr


def test_axolotls_data_sets_keep_their_place_and_their_fields(importer):
    far = {"path": "owner/set", "name": "en", "split": "train[:20%]", "revision": "v1", "type": "alpaca"}
    [source] = importer.config("axolotl", datasets=[far], val_set_size=0.1)["data"]
    assert source.items() >= {"path": "hf://datasets/owner/set@v1", "subset": "en", "split": "train[:20%]"}.items()
    assert source["as_chat"] is False and source["eval_fraction"] == 0.1

    turns = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Ho"}]
    write_jsonl(importer.folder / "test.jsonl", [{"talk": turns}] * 3)
    shared = {"type": "chat_template", "field_messages": "talk", "message_property_mappings": {"role": "from"}}
    own = {
        "field_instruction": "q",
        "field_output": "a",
        "format": "Q {instruction}:",
        "no_input_format": "Q {instruction}:",
    }
    sets = [{"path": "test.jsonl", "split": "train[:1]", **shared}, {"path": "data/faq.jsonl", "type": own}]
    importer.config("axolotl", datasets=sets)
    first, *others = importer.texts()
    assert "user\nHi<|close|>" in first and len(others) == 3 and "Q Why:So" in others[0] and not importer.named


def test_llama_factorys_data_sets_come_from_its_catalogue(importer):
    importer.config("factory", dataset="chats, faq", max_samples=1)
    first, second = importer.texts()
    assert "one" in first and "user\nWhy<|close|>" in second and "Unmapped" not in second
    assert importer.config("factory", dataset="pairs", stage="dpo", pref_beta=0.3)["train"]["dpo_beta"] == 0.3
    assert ["So" in text for text in importer.texts()] == [True, False] * 3
    [source] = importer.config("factory", dataset="far")["data"]
    assert source.items() >= {"path": "hf://datasets/owner/set", "subset": "en", "split": "train_sft"}.items()


@pytest.mark.parametrize(
    ("model", "settings", "lora", "differs"),
    [
        ("Llama-3.1-8B", ["v_proj", "self_attn.q_proj"], {"targets": ["q_proj", "v_proj"]}, False),
        ("Llama-3.1-8B", ["q_proj", "lm_head"], {"targets": ["q_proj"]}, True),
        (
            "Llama-3.1-8B",
            r"model.layers.1\d.mlp.up_proj",
            {"targets": ["up_proj"], "first_layer": 10, "last_layer": 19},
            False,
        ),
        ("Llama-3.1-8B", r".*\.(0|31)\.mlp.up_proj", {"targets": ["up_proj"]}, True),
        ("Qwen3-30B-A3B", "all-linear", {"targets": "dense"}, True),
        (None, ["self_attn.q_proj"], {"targets": ["q_proj"]}, True),
    ],
)
def test_targets_are_what_peft_would_match_in_the_model(importer, model, settings, lora, differs):
    path = str(write_shape(importer.folder / "shape", model)) if model else "owner/uncached"
    config = importer.config("axolotl", base_model=path, lora_target_linear=False, lora_target_modules=settings)
    assert config["lora"] == {"rank": 4, "alpha": 8, **lora} and bool(importer.named) == differs


CHANGES = {
    "axolotl": {
        "optimizer": "adamw_bnb_8bit",
        "lr_scheduler": "one_cycle",
        "neftune_noise_alpha": 5,
        "lora_modules_to_save": ["lm_head"],
        "val_set_size": 100,
        "chat_template": "llama3",
        "revision_of_model": "abc1234",
        "plugins": ["my.Plugin"],
        "shuffle_merged_datasets": False,
        "from_next_year": False,
        "weight_decay": 0.1,
        "max_grad_norm": 0.3,
        "max_steps": 7,
        "adam_beta2": 0.95,
        "train_on_inputs": True,
        "peft_use_dora": True,
        "tokens": ["<new>"],
        "peft_trainable_token_indices": [3, 4],
        "lora_model_dir": "earlier",
        "peft_layers_to_transform": [1],
        "excess_length_strategy": "truncate",
    },
    "factory": {
        "template": "vicuna",
        "pissa_init": True,
        "quantization_bit": 8,
        "packing": True,
        "mask_history": True,
        "enable_thinking": False,
        "default_system": "Be brief.",
        "disable_shuffling": True,
        "additional_target": "lm_head",
        "mix_strategy": "interleave_under",
        "warmup_ratio": 0.2,
        "loraplus_lr_ratio": 16,
        "eval_dataset": "faq",
        "freeze_vision_tower": False,
    },
}


@pytest.mark.parametrize("trainer", CHANGES)
def test_a_setting_that_changes_the_result_changes_the_config_or_is_named(importer, trainer):
    plain = importer.config(trainer)
    for key, value in CHANGES[trainer].items():
        assert importer.config(trainer, **{key: value}) != plain or key in importer.named, key
    assert importer.config(trainer, logging_steps=5, bf16=True, unset=None) == plain and not importer.named


def test_secrets_are_not_printed_and_text_stays_text(importer):
    odd = 'a"\n[model]\npath = "b\x7f\\'
    result = importer.convert("factory", hf_hub_token="hf_secret", my_key="hf_secret", output_dir=odd, **{odd: 1})
    assert "hf_secret" not in result.stdout + result.stderr
    assert tomllib.loads(result.stdout)["output_dir"] == odd


def test_anchors_and_merge_keys_are_expanded(importer):
    extra = (
        "test_datasets:\n- &first {path: a.jsonl, type: alpaca}\n- {path: b.jsonl, <<: *first}\npeft_use_rslora: yes\n"
    )
    config = tomllib.loads(importer.convert("axolotl", extra=extra).stdout)
    assert [(one["path"], one["format"]) for one in config["eval_data"]] == [
        ("a.jsonl", "alpaca"),
        ("b.jsonl", "alpaca"),
    ]
    assert config["lora"]["rslora"]


ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("trainer", "changes", "message"),
    [
        ("axolotl", {"adapter": None}, "adapter is not lora or qlora"),
        ("axolotl", {"rl": "kto"}, "rl: kto is an objective that pptrain lacks"),
        ("axolotl", {"lora_r": 0}, "lora.rank is 0"),
        ("axolotl", {"num_epochs": "many"}, "num_epochs must be a number"),
        ("axolotl", {"lora_target_modules": "("}, "no regular expression"),
        ("axolotl", {"extra": "a: [\n"}, "it is not YAML"),
        ("axolotl", {"extra": ALIASES}, "too large"),
        ("axolotl", {"extra": "a: &a [*a]\n"}, "nests deeper"),
        ("factory", {"stage": "dpo", "pref_loss": "orpo"}, "pref_loss: orpo is an objective"),
        ("factory", {"dataset": "absent"}, "absent is not in data/dataset_info.json"),
        ("factory", {"dataset_dir": "elsewhere"}, "Run this where you run LLaMA-Factory"),
    ],
)
def test_another_kind_of_job_or_a_broken_file_is_refused(importer, trainer, changes, message):
    result = importer.convert(trainer, status=2, **changes)
    assert message in the_error(result) and not result.stdout


def test_a_value_of_any_type_gives_a_config_or_a_refusal(importer):
    draw, values = random.Random(0), [0, -1, 0.5, 1e300, True, "", "x", [], [1], [None], ["x"], [{"x": []}], {"x": 1}]
    for _ in range(60):
        trainer = draw.choice(list(CHANGES))
        key = draw.choice([*CHANGES[trainer], *importer.bases[trainer]])
        try:
            tomllib.loads(importer.convert(trainer, **{key: (value := draw.choice(values))}).stdout)
        except AssertionError:
            assert "job.yml" in the_error(importer.convert(trainer, status=2, **{key: value}))


@pytest.mark.parametrize(
    ("line", "answer"),
    [
        ("micro_batch_size = 2", "train.examples_per_step"),
        ("lora.lora_alpha = 2", "Use lora.alpha"),
        ("train.max_samples = 2", "train[:1000]"),
        ('[[datasets]]\npath = "a"', "path under [[data]]"),
        ("optimizer.shedule = 1", "Did you mean optimizer.schedule?"),
    ],
)
def test_another_trainers_key_is_answered_with_ours(importer, line, answer):
    (importer.folder / "job.toml").write_text(line)
    assert answer in the_error(importer.run("job.toml", status=2))


def test_a_yaml_file_in_place_of_a_config_is_sent_to_import(importer):
    importer.convert("axolotl")
    assert "`pptrain import job.yml`" in the_error(importer.run("job.yml", status=2))


def test_a_warm_up_ratio_is_rounded_up_to_steps(job):
    settings = {"train__steps": 5, "optimizer__schedule": "constant", "optimizer__learning_rate": 0.01}
    rates = [row["learning_rate"] for row in read_metrics(job.train(optimizer__warmup_ratio=0.3, **settings))]
    assert rates == pytest.approx([0.005, 0.01, 0.01, 0.01, 0.01])
    assert "Keep one" in job.refusal(optimizer__warmup_ratio=0.3, optimizer__warmup_steps=1)
