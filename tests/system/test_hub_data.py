"""Data sets from a stand-in for the Hub, and folders that describe themselves, against the `datasets` library."""

import json
import shutil
import sys

import datasets
import huggingface_hub
import pyarrow
import pyarrow.parquet
import pytest
import yaml

from chats import TOOLS, turn
from harness import PPTRAIN, Job, run
from hub_server import COMMIT, OTHER_TOKEN, serve
from reference.files import write_jsonl

SET = "owner/set"
ADDRESS = f"hf://datasets/{SET}"
NEWER = "1" * 40
SHARD = "-00000-of-00001"

CONFIGS = [
    {"config_name": "plain", "data_files": "b/one.jsonl"},
    {"config_name": "listed", "data_files": ["b/two.jsonl", "none/*", "a/**/*.jsonl"], "default": True},
    {"config_name": "folder", "data_dir": "a"},
    {
        "config_name": "named",
        "data_dir": "b",
        "data_files": [{"split": "train_sft", "path": ["two*", "one*"]}, {"split": "exam", "path": "test.*"}],
    },
]
LAYOUTS = {
    "card": ["a/train.jsonl", "a/x/test.jsonl", "a/.hidden/a.jsonl", "b/one.jsonl", "b/two.jsonl", "b/test.jsonl"],
    "shards": [f"data/train{SHARD}.parquet", f"data/odd_one{SHARD}.parquet", "raw/train.parquet"],
    "folders": ["train/b.jsonl", "train/test.jsonl", "en-dev/a b.jsonl", "test.jsonl", "__pycache__/train/a.jsonl"],
    "words": ["training.jsonl", "x/my_train2.jsonl", "val.jsonl", "eval-1.jsonl", "contest.jsonl"],
    "none": ["b.parquet", "a/c.parquet", "b.jsonl", "dataset_infos.json.md"],
}
LOAD_ALL = """
import datasets, json, sys
print(json.dumps([
    {split: [row["input_ids"][-1] for row in rows] for split, rows in datasets.load_dataset(name, subset).items()}
    for name, subset in json.loads(sys.argv[1])
]))
"""


def publish(folder, names, first=0, **card):
    """Each file gets two examples, whose last tokens no other file has."""
    for place, name in enumerate(names):
        path, rows = folder / name, [{"input_ids": [5, first + 2 * place + i]} for i in range(2)]
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".parquet":
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
        else:
            write_jsonl(path, rows)
    (folder / "README.md").write_text(f"---\n{yaml.safe_dump({'license': 'mit', **card})}---\n\n# A set\n---\n")
    return folder


@pytest.fixture
def hub(model, tmp_path, monkeypatch):
    server = serve(model)
    server.datasets[SET] = {COMMIT: publish(tmp_path / "set", ["train.jsonl", "test.jsonl", "raw/notes.jsonl"])}
    for name, value in {**server.env, "HF_HOME": tmp_path / "hf", "PPTRAIN_PYTHON": sys.executable}.items():
        monkeypatch.setenv(name, str(value))
    yield server
    server.shutdown()


@pytest.fixture
def job(tmp_path, model, hub):
    return Job(tmp_path, {"model.path": model, "data.path": ADDRESS, "train.examples_per_step": 2, "lora.rank": 4})


def read(job, **options):
    return [example["input_ids"][-1] for example in job.dump(**options)]


def downloads(hub):
    return {path.split(f"{COMMIT}/")[1] for _, path, _ in hub.requests if "/resolve/" in path}


def test_every_split_and_subset_is_what_datasets_loads(job, hub, tmp_path):
    for name, files in LAYOUTS.items():
        card = {"configs": CONFIGS} if name == "card" else {}
        hub.datasets[f"owner/{name}"] = {COMMIT: publish(tmp_path / name, files, **card)}
    wanted = [(f"owner/{name}", None) for name in LAYOUTS] + [("owner/card", one["config_name"]) for one in CONFIGS]
    theirs = {"HF_ENDPOINT": hub.endpoint, "HF_HUB_CACHE": str(tmp_path / "theirs"), "HF_HUB_DISABLE_XET": "1"}
    theirs.update(HF_UPDATE_DOWNLOAD_COUNTS="0", HF_HUB_DISABLE_TELEMETRY="1")
    offline_viewer = "import datasets.config; datasets.config.USE_PARQUET_EXPORT = False"  # it has a host of its own
    loaded = json.loads(run([sys.executable, "-c", offline_viewer + LOAD_ALL, json.dumps(wanted)], theirs).stdout)
    assert sum(map(len, loaded)) == 15
    for (name, subset), splits in zip(wanted, loaded):
        for split, expected in splits.items():
            for path in (f"hf://datasets/{name}", hub.datasets[name][COMMIT]):
                assert read(job, data__path=path, data__subset=subset, data__split=split) == expected, (path, split)


def test_the_usual_splits_are_the_default_and_nothing_else_is_downloaded(job, hub):
    report = job.run("data", eval_data__path=ADDRESS).stdout
    assert f"Commit     {SET}@{COMMIT}" in report and "Files not read: raw/notes.jsonl, test.jsonl" in report
    assert "Evaluation data: 2 examples" in report and read(job) == [0, 1]
    assert downloads(hub) == {"README.md", "train.jsonl", "test.jsonl"}


def test_a_path_may_name_a_revision_a_file_a_folder_or_a_glob(job, hub, tmp_path):
    hub.datasets[SET][NEWER] = publish(tmp_path / "converted", ["en/train/0.parquet", "de/train/0.parquet"], 50)
    hub.refs = {"refs/convert/parquet": NEWER, "v1": NEWER}
    paths = {"/test.jsonl": [2, 3], "/raw/": [4, 5], "/**/n*": [4, 5], "@v1/de": [52, 53], f"@{NEWER}/en": [50, 51]}
    assert {tail: read(job, data__path=ADDRESS + tail) for tail in paths} == paths
    assert read(job, data__path=f"{ADDRESS}@refs/convert/parquet", data__subset="de") == [52, 53]


def test_after_fetch_no_network_is_needed_and_the_cache_is_the_standard_one(job, hub, tmp_path):
    job.settings["eval_data.path"] = ADDRESS
    assert "pptrain fetch" in job.refusal(env={"HF_HUB_OFFLINE": "1"})
    job.run("fetch")
    hub.requests.clear()
    job.run(env={"HF_HUB_OFFLINE": "1"})
    job.run("data")
    assert "pptrain fetch" in job.refusal(env={"HF_HUB_OFFLINE": "1"}, data__path=f"{ADDRESS}/raw")
    assert hub.requests == []

    cache, tree = tmp_path / "hf/hub", f"datasets--owner--set/trees/{COMMIT}.json"
    assert not huggingface_hub.scan_cache_dir(cache).warnings
    assert huggingface_hub.try_to_load_from_cache(SET, "test.jsonl", cache, repo_type="dataset")
    options = {"repo_type": "dataset", "endpoint": hub.endpoint, "token": hub.env["HF_TOKEN"]}
    huggingface_hub.snapshot_download(SET, cache_dir=tmp_path / "theirs", **options)
    assert json.loads((cache / tree).read_text()) == json.loads((tmp_path / "theirs" / tree).read_text())
    assert read(job, env={"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "theirs")}) == [0, 1]


def test_a_plan_asks_for_no_data_and_uses_what_is_cached(job, hub):
    plan = job.command("plan", "--gpus", "1xh100", hardware__device="cuda")
    assert "duration is not estimated" in run(plan).stderr and hub.requests == []
    job.run("data")
    assert "duration is not estimated" not in run(plan).stderr


def test_a_resume_keeps_its_commit_while_new_runs_take_the_newest(job, hub, tmp_path):
    output = job.train(train__steps=1)
    hub.commit, hub.datasets[SET][NEWER] = NEWER, publish(tmp_path / "newer", ["train.jsonl"], 50)
    assert read(job) == [0, 1]
    shutil.rmtree(tmp_path / "hf")
    assert read(job) == [50, 51]
    assert "Resuming after step 1" in job.run(output_dir=output, train__steps=2).stderr
    shutil.rmtree(tmp_path / "hf")
    job.run("fetch", output_dir=output)
    assert "Resuming after step 2" in job.run(output_dir=output, train__steps=3, env={"HF_HUB_OFFLINE": "1"}).stderr
    assert (
        "eval_loss" in job.run("eval", output_dir=output, data__eval_fraction=0.5, env={"HF_HUB_OFFLINE": "1"}).stdout
    )
    assert "gives other examples" in job.refusal(output_dir=output, data__path=f"{ADDRESS}@{NEWER}")
    assert "Resuming" in job.run(output_dir=output, train__steps=4, data__path=tmp_path / "set").stderr


def test_the_token_goes_to_no_other_host_for_a_further_page(job, hub):
    other = serve(hub.model)
    other.access, other.datasets, hub.pages_at = "public", hub.datasets, other.endpoint
    assert read(job) == [0, 1]
    other.shutdown()
    assert other.requests and not any("Authorization" in headers for _, _, headers in other.requests)


def test_a_data_set_that_cannot_be_had_is_refused_with_the_remedy(job, hub, tmp_path):
    for tail, message in {
        "2": "shows no such data set",
        "@v9": "has no commit v9",
        "@..": "hf://datasets/OWNER/NAME",
    }.items():
        assert message in job.refusal("data", data__path=ADDRESS + tail)
    assert "hf://datasets/OWNER/NAME" in job.refusal("data", data__path=f"hf://{SET}")
    hub.access = "gated"
    assert "data.path: owner/set is gated" in job.refusal("data", env={"HF_TOKEN": OTHER_TOKEN})
    assert "no file matches" in job.refusal("data", data__path=f"{ADDRESS}/absent.jsonl")
    assert 'no split "exam". Set data.split to one of train, test' in job.refusal("data", data__split="exam")
    assert 'has no subset "en"' in job.refusal("data", data__subset="en")
    hub.datasets["owner/script"] = {COMMIT: publish(tmp_path / "script", ["script.py"])}
    assert "refs/convert/parquet" in job.refusal("data", data__path="hf://datasets/owner/script")


@pytest.mark.parametrize(
    ("configs", "message"),
    [
        ([{"config_name": "en"}, {"config_name": 2024}], "no default subset. Set data.subset to one of en, 2024"),
        ([{"config_name": "a", "data_files": "gone.jsonl"}], 'lacks the files of its split "train"'),
        ([{"config_name": "a", "data_files": "../outside.jsonl"}], 'lacks the files of its split "train"'),
        ([{"config_name": "a", "data_files": [{"split": "test", "path": "*"}]}], 'has no split "train"'),
        ([{"config_name": "a", "skiprows": 1}], "sets skiprows"),
        ([{"data_files": "*"}], "not as the Hub defines them"),
        ({"config_name": "a"}, "not as the Hub defines them"),
    ],
)
def test_a_card_that_cannot_be_followed_is_refused_and_a_glob_ignores_it(job, tmp_path, configs, message):
    write_jsonl(tmp_path / "outside.jsonl", [{"input_ids": [5, 9]}])
    folder = publish(tmp_path / "local", ["a.jsonl"], configs=configs)
    assert message in job.refusal("data", data__path=folder)
    assert read(job, data__path=folder / "*.jsonl") == [0, 1]


@pytest.mark.parametrize("part", [":3", "7:", "3:8", ":25%", "35%:-15%", "-4:", ":99"])
def test_a_slice_is_that_of_datasets(job, tmp_path, part):
    job.settings["data.path"] = publish(tmp_path / "local", [f"{number}.parquet" for number in range(5)])
    [expected] = datasets.ReadInstruction.from_spec(f"train[{part}]").to_absolute({"train": 10})
    assert read(job, data__split=f"train[{part}]") == list(range(expected.from_, expected.to))


def test_slices_of_one_split_may_be_trained_and_evaluated_if_they_are_apart(job):
    job.settings.update({"eval_data.path": ADDRESS, "eval_data.split": "train[50%:]"})
    assert read(job, data__split="[:50%]") == [0]
    assert "both trained" in job.refusal("data", data__split="train[:60%]")
    assert "at most one slice" in job.refusal("data", data__split="train[1:2]+test")


def test_save_to_disk_folders_give_their_splits_and_not_their_cache_files(job, hub, tmp_path):
    numbers = {"train": range(70), "validation": range(70, 73)}
    sets = {name: datasets.Dataset.from_list([{"input_ids": [5, n]} for n in part]) for name, part in numbers.items()}
    folder = job.settings["data.path"] = tmp_path / "saved"
    datasets.DatasetDict(sets).save_to_disk(folder, num_shards={"train": 2, "validation": 1})
    datasets.load_from_disk(folder).map(lambda _: {"input_ids": [1, 1]})
    assert list(folder.glob("train/cache-*.arrow"))
    hub.datasets["owner/saved"] = {COMMIT: folder}
    for path in (folder, folder / "train", "hf://datasets/owner/saved"):
        assert read(job, data__path=path) == list(numbers["train"])
    assert "Evaluation data: 3 examples" in job.run("data", eval_data__path=folder).stdout

    first, second = sorted(folder.glob("train/data-*"))
    first.write_bytes(first.read_bytes()[:-8])
    assert "not a whole Arrow file" in job.refusal("data")
    second.unlink()
    assert f"lacks train/{second.name}" in job.refusal("data")


def test_turns_that_datasets_stores_as_json_are_the_same_chats(job, tmp_path, chat_model):
    call = {"function": {"name": "add", "arguments": {"numbers": [1, "two"]}}}
    records = [{"messages": [turn("user", "Add"), turn("assistant", "", tool_calls=[call])]}]
    features = datasets.Features({"messages": datasets.List(datasets.Json())})
    stored = datasets.Dataset.from_list(records, features=features)
    stored.save_to_disk(tmp_path / "saved")
    stored.to_parquet(tmp_path / "saved.parquet")
    (tmp_path / "tools.jinja").write_text(TOOLS)
    job.settings.update({"model.path": chat_model, "data.chat_template": tmp_path / "tools.jinja"})
    expected = job.dump(data__path=write_jsonl(tmp_path / "chats.jsonl", records))
    assert job.dump(data__path=tmp_path / "saved") == job.dump(data__path=tmp_path / "saved.parquet") == expected


def test_import_finds_llama_factorys_catalogue_on_the_hub(job, hub, tmp_path, model):
    (tmp_path / "set/dataset_info.json").write_text(json.dumps({"mine": {"hf_hub_url": "owner/other"}}))
    (tmp_path / "job.yml").write_text(f"model_name_or_path: {model}\rdataset: mine\rdataset_dir: REMOTE:{SET}\r")
    assert 'path = "hf://datasets/owner/other"' in run([PPTRAIN, "import", tmp_path / "job.yml"]).stdout
