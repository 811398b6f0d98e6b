"""Downloads, from a stand-in for the Hub on this machine."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import huggingface_hub
import pytest

from harness import BUILD, run
from hub_server import COMMIT, NAME, OTHER_TOKEN, TOKEN, serve

FIRST_SHARD = "model-1-of-3.safetensors"


@pytest.fixture
def hub(model, tmp_path, job):
    server = serve(shutil.copytree(model, tmp_path / "published"))
    server.env["HF_HOME"] = str(tmp_path / "hf")
    job.settings["model.path"] = NAME
    yield server
    server.shutdown()


def weight_requests(hub):
    return [(path, headers) for _, path, headers in hub.requests if path.startswith("/storage/")]


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_fetches_all(job, hub, **options):
    snapshot = Path(job.run("fetch", env=hub.env, **options).stdout.strip())
    assert contents(snapshot) == contents(hub.model)
    assert not list(snapshot.parents[1].rglob("*.pptrain.*"))
    return snapshot


def break_first_shard(hub, *cuts):
    left = list(cuts)
    hub.before_content = lambda name: left.pop(0) if name == FIRST_SHARD and left else None


def answer_first(hub, method, part_of_path, *answers):
    left = list(answers)
    hub.trouble = lambda asked, path: left.pop(0) if asked == method and part_of_path in path and left else None


def standard_download(hub, cache, file, name=NAME, token=TOKEN, **options):
    return Path(
        huggingface_hub.hf_hub_download(name, file, cache_dir=cache, endpoint=hub.endpoint, token=token, **options)
    )


def test_the_standard_client_takes_the_stand_in_for_the_hub(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", hub.env["no_proxy"])
    errors, cache = huggingface_hub.errors, tmp_path / "standard"
    for error, options in [
        (errors.EntryNotFoundError, {"file": "absent.json"}),
        (errors.RepositoryNotFoundError, {"token": False}),
        (errors.RepositoryNotFoundError, {"token": OTHER_TOKEN}),
        (errors.RevisionNotFoundError, {"revision": "0" * 40}),
    ]:
        with pytest.raises(error):
            standard_download(hub, cache, **{"file": "config.json", **options})
    hub.access, hub.moved = "gated", {"former/name": f"/{NAME}"}
    with pytest.raises(errors.GatedRepoError):
        standard_download(hub, cache, "config.json", token=OTHER_TOKEN)
    for file in ("config.json", FIRST_SHARD):
        assert standard_download(hub, cache, file, "former/name").read_bytes() == (hub.model / file).read_bytes()


def test_fetch_takes_all_that_any_command_reads_and_lays_it_out_as_the_standard_client(job, hub, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", hub.env["no_proxy"])
    (hub.model / "additional_chat_templates").mkdir()
    tokenizer = ["tokenizer.json", "tokenizer_config.json", "tokenizer.model", "special_tokens_map.json"]
    templates = ["chat_template.jinja", "additional_chat_templates/tool_use.jinja"]
    processors = [f"{kind}processor_config.json" for kind in ("", "pre", "video_pre")]
    for name in [*tokenizer, *templates, *processors, "generation_config.json"]:
        (hub.model / name).write_text("" if name == "tokenizer.model" else name)
    ours = assert_fetches_all(job, hub).parents[1]
    for file in contents(hub.model):
        standard_download(hub, tmp_path / "standard", str(file))
    theirs = tmp_path / "standard" / ours.name
    assert contents(ours) == contents(theirs)
    assert all(
        link.readlink() == (ours / link.relative_to(theirs)).readlink()
        for link in theirs.rglob("*")
        if link.is_symlink()
    )
    assert not huggingface_hub.scan_cache_dir(ours.parent).warnings

    hub.requests.clear()
    assert standard_download(hub, ours.parent, FIRST_SHARD, local_files_only=True).is_relative_to(ours)
    hub.env["HF_HUB_CACHE"] = str(theirs.parent)
    assert assert_fetches_all(job, hub).is_relative_to(theirs)
    assert hub.requests == []


@pytest.mark.parametrize("quirk", [{"knows_sizes": False}, {"bare_errors": True}])
def test_a_mirror_without_sizes_or_error_codes_works_but_leaves_no_false_notes(job, hub, quirk):
    vars(hub).update(quirk)
    assert (assert_fetches_all(job, hub).parents[1] / ".no_exist").exists() != hub.bare_errors


def test_a_renamed_model_is_followed(job, hub):
    hub.moved = {"former/name": f"/{NAME}"}
    assert "models--former--name" in assert_fetches_all(job, hub, model__path="former/name").parts


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_the_token_follows_no_redirect_to_another_host_or_port(job, hub, host):
    other = serve(hub.model)
    other.access, hub.moved = "public", {NAME: f"http://{host}:{other.server_port}/{NAME}"}
    assert_fetches_all(job, hub)
    other.shutdown()
    assert other.requests and not any("Authorization" in headers for _, _, headers in other.requests)


@pytest.mark.parametrize(
    ("variables", "cache"),
    [
        ({"HF_HOME": "~/hf"}, "home/hf/hub"),
        ({"HF_HOME": "$SCRATCH/a${PART}c"}, "scratch/abc/hub"),
        ({"HF_HUB_CACHE": "~/models", "HUGGINGFACE_HUB_CACHE": "~/older"}, "home/models"),
        ({"HUGGINGFACE_HUB_CACHE": "~/$UNSET_NAME"}, "home/$UNSET_NAME"),
        ({"XDG_CACHE_HOME": "~/xdg"}, "home/xdg/huggingface/hub"),
        ({}, "home/.cache/huggingface/hub"),
    ],
)
def test_the_cache_is_where_the_standard_client_has_it(job, hub, tmp_path, variables, cache):
    hub.env.update(HOME=str(tmp_path / "home"), SCRATCH=str(tmp_path / "scratch"), PART="b")
    hub.env.update({"HF_HOME": "", "XDG_CACHE_HOME": "", **variables})
    assert Path(run(job.command("fetch"), hub.env, cwd=tmp_path).stdout.strip()).parents[2] == tmp_path / cache


def test_the_token_comes_from_where_the_standard_client_takes_it(job, hub, tmp_path):
    def token_sent(**variables):
        hub.requests.clear()
        job.refusal(
            "fetch", env={**hub.env, "HF_TOKEN": "", "HOME": str(tmp_path), **variables}, model__path="no/model"
        )
        return hub.requests[0][2]["Authorization"]

    (tmp_path / "hf").mkdir()
    (tmp_path / "hf/token").write_text("stored\n")
    (tmp_path / "secret").write_text(" elsewhere\r\n")
    assert token_sent() == "Bearer stored"
    assert token_sent(HF_TOKEN_PATH="~/secret") == "Bearer elsewhere"
    assert token_sent(HUGGING_FACE_HUB_TOKEN="older") == "Bearer older"
    assert token_sent(HF_TOKEN="given\r", HUGGING_FACE_HUB_TOKEN="older") == "Bearer given"
    assert token_sent(HF_HUB_DISABLE_IMPLICIT_TOKEN="1") is None


def test_a_wrong_token_leaves_no_file_noted_as_missing(job, hub):
    job.run("data", env=hub.env)
    assert "shows no such model" in job.refusal("fetch", env={**hub.env, "HF_TOKEN": OTHER_TOKEN})
    assert_fetches_all(job, hub)


@pytest.mark.parametrize(("method", "place"), [("HEAD", "/resolve/"), ("GET", "/storage/")])
def test_a_rate_limit_is_waited_out_for_as_long_as_the_hub_says(job, hub, method, place):
    answer_first(hub, method, place, (429, {"RateLimit": '"resolvers";r=0;t=1'}), *[(429, {"Retry-After": 0})] * 5)
    assert "rate limit is reached. Waiting 2 s" in job.run("fetch", env=hub.env).stderr


@pytest.mark.parametrize(("status", "cause"), [(429, "rate limit"), (503, "server error (HTTP status 503)")])
def test_lasting_trouble_at_the_hub_is_not_blamed_on_the_name(job, hub, status, cause):
    hub.trouble = lambda *_: (status, {"Retry-After": 0})
    error = job.refusal("fetch", env=hub.env, status=1)
    assert cause in error and "spelling" not in error


def test_processes_that_no_lock_keeps_apart_leave_an_intact_cache(job, hub, tmp_path):
    together = threading.Barrier(3, timeout=120)

    def hold_until_all_download(name):
        if name == FIRST_SHARD:
            together.wait()

    hub.before_content = hold_until_all_download
    env = {**hub.env, "LD_PRELOAD": str(BUILD / "disk-faults.so"), "DISK_LOCKS": "none"}
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(run, [job.command("fetch")] * 3, [env] * 3))
    assert [path for path, _ in weight_requests(hub)].count(f"/storage/{FIRST_SHARD}") == 3
    assert_fetches_all(job, hub)


@pytest.mark.parametrize("damaged", [False, True])
def test_the_next_command_continues_a_download_unless_that_is_damaged(job, hub, tmp_path, damaged):
    break_first_shard(hub, 1000)
    hub.trouble = lambda *_: (403, {}) if "Range" in hub.requests[-1][2] else None
    assert "The same command continues" in job.refusal("fetch", env=hub.env, status=1)
    [partial] = tmp_path.rglob("*.incomplete")
    if damaged:
        partial.write_bytes(bytes(1000))
    hub.trouble, hub.requests = lambda *_: None, []
    assert_fetches_all(job, hub)
    ranges = [headers["Range"] for path, headers in weight_requests(hub) if path.endswith(FIRST_SHARD)]
    assert ranges == ["bytes=1000-", None][: 1 + damaged]


def test_a_folder_of_links_without_their_files_is_refused(job, hub, tmp_path):
    copy = shutil.copytree(assert_fetches_all(job, hub), tmp_path / "copy", symlinks=True)
    assert "a link that leads nowhere" in job.refusal(model__path=copy)


def test_fetch_fills_the_standard_cache_and_training_then_needs_no_network(job, hub, tmp_path):
    snapshot = assert_fetches_all(job, hub)
    found = huggingface_hub.try_to_load_from_cache(NAME, "config.json", cache_dir=tmp_path / "hf/hub")
    assert found == str(snapshot / "config.json")
    hub.requests.clear()
    job.run(env=hub.env)
    job.run(env={**hub.env, "HF_HUB_OFFLINE": "1"})
    assert hub.requests == []


def test_ranks_that_share_a_cache_download_each_shard_once(job, hub):
    job.run(ranks=3, env=hub.env)
    assert sorted(path for path, _ in weight_requests(hub)) == [
        f"/storage/model-{n}-of-3.safetensors" for n in (1, 2, 3)
    ]


def test_checking_data_downloads_no_weights(job, hub):
    job.run("data", env=hub.env)
    assert {path.split("/")[-1] for _, path, _ in hub.requests} == {"config.json"}


def test_the_token_reaches_the_hub_alone(job, hub, tmp_path):
    result = job.run(env=hub.env)
    assert all("Authorization" not in headers for _, headers in weight_requests(hub))
    assert TOKEN not in result.stdout + result.stderr
    assert not any(TOKEN.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


@pytest.mark.parametrize("knows_ranges", [True, False])
def test_a_broken_download_goes_on_where_it_stopped(job, hub, knows_ranges):
    break_first_shard(hub, 1000, 5000)
    hub.knows_ranges = knows_ranges
    assert_fetches_all(job, hub)
    assert [headers["Range"] for path, headers in weight_requests(hub) if path.endswith(FIRST_SHARD)][:2] == [
        None,
        "bytes=1000-",
    ]


@pytest.mark.parametrize("file", [FIRST_SHARD, "config.json"])
def test_a_damaged_download_is_not_kept(job, hub, file):
    hub.corrupts = {file}
    assert "arrived damaged" in job.refusal("fetch", env=hub.env, status=1)
    hub.corrupts = set()
    assert_fetches_all(job, hub)


def test_a_model_that_cannot_be_had_is_refused_with_the_remedy(job, hub):
    assert "set HF_TOKEN (a token was not sent)" in job.refusal(env={**hub.env, "HF_TOKEN": ""})
    assert "no folder models/typo" in job.refusal(env=hub.env, model__path="models/typo")
    assert "pptrain fetch" in job.refusal(env={**hub.env, "HF_HUB_OFFLINE": "true"})
    assert "pptrain fetch" in job.refusal(env={**hub.env, "TRANSFORMERS_OFFLINE": "1"})
    assert "rejects your token" in job.refusal(env={**hub.env, "HF_TOKEN": "hf_revoked"})
    assert "has no commit" in job.refusal(env=hub.env, model__path=f"{NAME}@{'0' * 40}")
    hub.access = "gated"
    for token in ("", OTHER_TOKEN):
        assert "is gated. Ask for access" in job.refusal(env={**hub.env, "HF_TOKEN": token})


def test_a_new_revision_is_refused_and_the_old_one_can_be_asked_for(job, hub, tmp_path):
    output = job.train(env=hub.env, train__steps=1)
    shutil.rmtree(tmp_path / "hf")
    hub.commit = "1" * 40
    error = job.refusal(env=hub.env, output_dir=output)
    assert f"the Hub revision was {COMMIT}, and is now {hub.commit}" in error and f'"{NAME}@{COMMIT}"' in error
    hub.requests.clear()
    assert "Resuming after step 1" in job.run(env=hub.env, output_dir=output, model__path=f"{NAME}@{COMMIT}").stderr
    assert {path.split("/")[4] for _, path, _ in hub.requests if "/resolve/" in path} == {COMMIT}
    assert "already finished" in job.run(output_dir=output, model__path=hub.model).stderr
