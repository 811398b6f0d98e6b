"""A stand-in for the Hub on this machine, which answers requests for files as the real one does.

    python3 tests/system/hub_server.py FOLDER OWNER/NAME [--dataset FOLDER OWNER/NAME]... [--port N]

serves a folder as that public model, and others as data sets, and prints the value for HF_ENDPOINT.
"""

import argparse
import functools
import hashlib
import http.server
import json
import re
import threading
from pathlib import Path
from urllib.parse import parse_qs, quote, unquote, urlsplit

COMMIT = "c0ffee" * 6 + "abcd"
TOKEN = "hf_madeUpForThisTest"
OTHER_TOKEN = "hf_ofAnAccountWithoutAccess"
NAME = "owner/tiny"
LARGE_SUFFIXES = {".safetensors", ".model", ".bin", ".parquet", ".arrow"}
REPOSITORY = r"(?P<name>[^/]+/[^/]+)"
# The path of a request is matched before it is unquoted, since a revision may have slashes.
RESOLVE = re.compile(rf"/(?P<dataset>datasets/)?{REPOSITORY}/resolve/(?P<revision>[^/]+)/(?P<file>.+)")
RESOLVE_CACHE = re.compile(
    rf"/api/resolve-cache/(models|(?P<dataset>datasets))/{REPOSITORY}/(?P<revision>[^/]+)/(?P<file>.+)"
)
DATASET_API = re.compile(
    rf"/api/(?P<dataset>datasets)/{REPOSITORY}(/(?P<call>revision|tree|paths-info)/(?P<revision>[^/]+)/?(?P<file>.*))?"
)


@functools.lru_cache(maxsize=16)
def etag_of(content, large):
    digest = hashlib.sha256(content) if large else hashlib.sha1(b"blob %d\0" % len(content) + content)
    return f'"{digest.hexdigest()}"'


def tree_entry(folder, path):
    name = str(path.relative_to(folder))
    if path.is_dir():
        return {"type": "directory", "oid": "0" * 40, "size": 0, "path": name}
    content = path.read_bytes()
    entry = {"type": "file", "oid": etag_of(content, False).strip('"'), "size": len(content), "path": name}
    if path.suffix in LARGE_SUFFIXES:
        entry["lfs"] = {"oid": etag_of(content, True).strip('"'), "size": len(content), "pointerSize": 130}
    return entry


class Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, headers=None, body=b"", cut=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            if value is not None:
                self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[:cut])

    def redirect(self, status, location, headers=None):
        self.reply(status, {"Location": location, **(headers or {})}, f"Redirecting to {location}".encode())

    def error(self, status, code, message, headers=None):
        code = None if self.server.bare_errors else code
        self.reply(status, {"X-Error-Code": code, "X-Error-Message": message, **(headers or {})}, message.encode())

    def send_content(self, file, headers):
        hub, content = self.server, file.read_bytes()
        start = int(self.headers.get("Range", "bytes=0-")[6:].split("-")[0]) if hub.knows_ranges else 0
        if start and start >= len(content):
            return self.reply(416, {"Content-Range": f"bytes */{len(content)}"})
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(content) - 1}/{len(content)}"
        if not hub.knows_sizes:
            headers["Content-Length"] = None
        cut = hub.before_content(file.name) if self.command == "GET" else None
        content = content[::-1] if file.name in hub.corrupts else content
        self.reply(206 if start else 200, {"Accept-Ranges": "bytes", **headers}, content[start:], cut)

    def refuse_access(self, asked):
        """Answers, and returns True, unless the request may see the repository."""
        hub, token = self.server, self.headers.get("Authorization", "").removeprefix("Bearer ")
        name = asked["name"]
        exists = name in hub.datasets if asked["dataset"] else name == hub.name
        listed = hub.access == "gated" and asked.re is DATASET_API  # only the content is behind the gate
        if exists and (hub.access == "public" or token == TOKEN or listed):
            return False
        if token not in ("", TOKEN, OTHER_TOKEN):
            self.error(401, None, "Invalid credentials in Authorization header")
        elif exists and hub.access == "gated":
            self.error(403 if token else 401, "GatedRepo", f"Access to {name} is restricted.")
        else:
            self.error(404 if token else 401, "RepoNotFound", "Repository not found")
        return True

    def do_GET(self):
        hub, address = self.server, urlsplit(self.path).path
        path = unquote(address)
        hub.requests.append((self.client_address[0], path, self.headers))
        if trouble := hub.trouble(self.command, path):
            return self.reply(*trouble)
        if ".." in path:
            return self.reply(400)
        if path in hub.stored:
            # Xet's hash has the length of a SHA-256, but is none.
            return self.send_content(hub.stored[path], {"ETag": f'"{"5e" * 32}"'})
        asked = RESOLVE_CACHE.fullmatch(address) or DATASET_API.fullmatch(address) or RESOLVE.fullmatch(address)
        if not asked:
            return self.error(404, "EntryNotFound", "Entry not found")
        if asked["name"] in hub.moved:
            return self.redirect(307, self.path.replace(f"/{asked['name']}", hub.moved[asked["name"]], 1))
        if self.refuse_access(asked):
            return None
        revision = unquote(asked["revision"] or "main")
        folders = hub.datasets[asked["name"]] if asked["dataset"] else {hub.commit: hub.model, COMMIT: hub.model}
        commit = {"main": hub.commit, **hub.refs}.get(revision, revision)
        if commit not in folders:
            return self.error(404, "RevisionNotFound", f"Invalid rev id: {commit}")
        (self.describe if asked.re is DATASET_API else self.resolve)(asked, commit, folders[commit])

    do_HEAD = do_POST = do_GET

    def send_json(self, content, headers=None):
        self.reply(200, {"Content-Type": "application/json", **(headers or {})}, json.dumps(content).encode())

    def describe(self, asked, commit, folder):
        if asked["call"] == "tree":
            return self.list_tree(folder, folder / unquote(asked["file"]))
        if asked["call"] == "paths-info":
            names = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
            return self.send_json([tree_entry(folder, folder / name) for name in names if (folder / name).exists()])
        files = [{"rfilename": str(path.relative_to(folder))} for path in folder.rglob("*") if path.is_file()]
        self.send_json({"id": asked["name"], "sha": commit, "siblings": files})

    def list_tree(self, folder, part):
        if not part.is_dir():
            return self.error(404, "EntryNotFound", "Entry not found")
        hub, query = self.server, parse_qs(urlsplit(self.path).query)
        recursive, start = query.get("recursive", ["false"])[0].lower(), int(query.get("cursor", [0])[0])
        paths, end = sorted(part.glob("**/*" if recursive == "true" else "*")), start + hub.page_size
        following = f'<{hub.pages_at}{urlsplit(self.path).path}?recursive={recursive}&cursor={end}>; rel="next"'
        entries = [tree_entry(folder, path) for path in paths[start:end]]
        self.send_json(entries, {"Link": following if end < len(paths) else None})

    def resolve(self, asked, commit, folder):
        hub, name = self.server, unquote(asked["file"])
        file = folder / name
        headers = {"X-Repo-Commit": commit, "RateLimit": '"resolvers";r=2999;t=172'}
        if not file.is_file():
            return self.error(404, "EntryNotFound", "Entry not found", headers)
        large = file.suffix in LARGE_SUFFIXES
        etag = etag_of(file.read_bytes(), large)
        if asked.re is RESOLVE_CACHE:
            return self.send_content(file, {**headers, "ETag": etag})
        headers["X-Linked-ETag"] = etag
        if not large:
            kind = "datasets" if asked["dataset"] else "models"
            cached = f"/api/resolve-cache/{kind}/{asked['name']}/{commit}/{quote(name, safe='')}"
            return self.redirect(307, f"{cached}?{quote(self.path, safe='')}=&etag={quote(etag)}", headers)
        headers.update({"X-Linked-Size": file.stat().st_size if hub.knows_sizes else None, "X-Xet-Hash": "5e" * 32})
        place = f"/storage/{asked['name']}/{commit}/{name}" if asked["dataset"] else f"/storage/{name}"
        hub.stored[place] = file
        stored = f"http://{hub.storage_host}:{hub.server_port}{quote(place)}"
        self.redirect(302, f"{stored}?Expires=1&Signature=made-up", headers)


class Hub(http.server.ThreadingHTTPServer):
    """The host that stores large files is another name for the same server. Tests set the attributes."""

    request_queue_size = 64

    def __init__(self, model, address, storage_host, port=0):
        super().__init__((address, port), Handler)
        self.model, self.name, self.commit, self.storage_host = model, NAME, COMMIT, storage_host
        self.datasets = {}  # by name, the folder of each commit
        self.refs = {}  # the commits of other branches than main, and of tags
        self.stored = {}  # the large files whose address was given out
        self.access = "private"  # or public, or gated
        self.moved = {}  # former names, and the path or address that stands for each now
        self.trouble = lambda method, path: None  # or the status and headers to answer with
        self.before_content = lambda name: None  # or the number of bytes after which the connection breaks
        self.corrupts, self.knows_ranges, self.knows_sizes, self.bare_errors = set(), True, True, False
        self.requests = []
        self.endpoint = f"http://{address}:{self.server_port}"
        self.page_size, self.pages_at = 3, self.endpoint  # of a listing
        self.env = {
            "HF_ENDPOINT": f"{self.endpoint}/",
            "HF_HUB_CACHE": "",
            "HF_HUB_OFFLINE": "",
            "HF_TOKEN": TOKEN,
            "no_proxy": f"{address},{storage_host}",
        }


def serve(model, address="127.0.0.1", storage_host="localhost"):
    hub = Hub(model, address, storage_host)
    threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
    return hub


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("name")
    parser.add_argument("--dataset", nargs=2, action="append", default=[], metavar=("FOLDER", "NAME"))
    parser.add_argument("--port", type=int, default=0)
    options = parser.parse_args()
    server = Hub(options.folder, "127.0.0.1", "localhost", options.port)
    server.name, server.access = options.name, "public"
    server.datasets = {name: {COMMIT: Path(folder)} for folder, name in options.dataset}
    print(server.endpoint, flush=True)
    server.serve_forever()
