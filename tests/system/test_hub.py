"""Downloads, from a stand-in for the Hub on this machine."""

import shutil
from pathlib import Path

import huggingface_hub
import pytest

from hub_server import COMMIT, NAME, TOKEN, serve


@pytest.fixture
def hub(model, tmp_path, job):
    server = serve(model)
    server.env["HF_HOME"] = str(tmp_path / "hf")
    job.settings["model.path"] = NAME
    yield server
    server.shutdown()


def weight_requests(hub):
    return [(path, headers) for _, path, headers in hub.requests if path.startswith("/storage/")]


def assert_fetches_all(job, hub):
    snapshot = Path(job.run("fetch", env=hub.env).stdout.strip())
    assert {f.name: f.read_bytes() for f in snapshot.iterdir()} == {f.name: f.read_bytes() for f in hub.model.iterdir()}
    return snapshot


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
    hub.cuts, hub.knows_ranges = [1000, 5000], knows_ranges
    assert_fetches_all(job, hub)
    assert [headers["Range"] for _, headers in weight_requests(hub)[:2]] == [None, "bytes=1000-"]


def test_a_damaged_download_is_not_kept(job, hub):
    hub.corrupts = True
    assert "arrived damaged" in job.refusal("fetch", env=hub.env, status=1)
    hub.corrupts = False
    assert_fetches_all(job, hub)


def test_a_model_that_cannot_be_had_is_refused_with_the_remedy(job, hub):
    assert "set HF_TOKEN (a token was not sent)" in job.refusal(env={**hub.env, "HF_TOKEN": ""})
    assert "no folder models/typo" in job.refusal(env=hub.env, model__path="models/typo")
    assert "pptrain fetch" in job.refusal(env={**hub.env, "HF_HUB_OFFLINE": "true"})


def test_a_new_revision_is_refused_and_the_old_one_can_be_asked_for(job, hub, tmp_path):
    output = job.train(env=hub.env, train__steps=1)
    shutil.rmtree(tmp_path / "hf")
    hub.commit = "1" * 40
    error = job.refusal(env=hub.env, output_dir=output)
    assert f"the Hub revision was {COMMIT}, and is now {hub.commit}" in error and f'"{NAME}@{COMMIT}"' in error
    hub.requests.clear()
    assert "Resuming after step 1" in job.run(env=hub.env, output_dir=output, model__path=f"{NAME}@{COMMIT}").stderr
    assert {path.split("/")[4] for _, path, _ in hub.requests if "resolve" in path} == {COMMIT}
    assert "already finished" in job.run(output_dir=output, model__path=hub.model).stderr
