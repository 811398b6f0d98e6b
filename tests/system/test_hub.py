"""Downloads, from a stand-in for the Hub on this machine."""

import hashlib
import http.server
import threading
from pathlib import Path

import huggingface_hub
import pytest

COMMIT = "c0ffee" * 6 + "abcd"
TOKEN = "hf_madeUpForThisTest"
NAME = "owner/tiny"


class Handler(http.server.BaseHTTPRequestHandler):
    """As the Hub does, it sends requests for weights on to another host, which here is another name for the same."""

    def log_message(self, *_):
        pass

    def reply(self, status, headers=None, body=b"", cut=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:cut])

    def send_weights(self, content):
        hub = self.server
        start = int(self.headers.get("Range", "bytes=0-")[6:-1]) if hub.knows_ranges else 0
        cut = hub.cuts.pop(0) if hub.cuts else None
        self.reply(206 if start else 200, {}, (content[::-1] if hub.corrupts else content)[start:], cut)

    def do_GET(self):
        hub, file = self.server, self.server.model / self.path.split("/")[-1]
        hub.requests.append((self.command, self.path, self.headers))
        if self.path.startswith("/storage/"):
            return self.send_weights(file.read_bytes())
        if self.headers.get("Authorization") != f"Bearer {TOKEN}" or not self.path.startswith(f"/{NAME}/resolve/"):
            return self.reply(401)
        if not file.exists():
            return self.reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})
        content = file.read_bytes()
        if file.suffix != ".safetensors":
            return self.reply(
                200, {"ETag": f'W/"{hashlib.sha1(content).hexdigest()}"', "X-Repo-Commit": COMMIT}, content
            )
        described = {"X-Linked-ETag": f'"{hashlib.sha256(content).hexdigest()}"', "X-Linked-Size": len(content)}
        self.reply(302, {"Location": f"http://localhost:{hub.server_port}/storage/{file.name}", **described})

    do_HEAD = do_GET


@pytest.fixture
def hub(model, tmp_path, job):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.model, server.requests, server.cuts, server.corrupts, server.knows_ranges = model, [], [], False, True
    server.env = {
        "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}/",
        "HF_HOME": str(tmp_path / "hf"),
        "HF_HUB_CACHE": "",
        "HF_HUB_OFFLINE": "",
        "HF_TOKEN": TOKEN,
        "no_proxy": "127.0.0.1,localhost",
    }
    job.settings["model.path"] = NAME
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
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
