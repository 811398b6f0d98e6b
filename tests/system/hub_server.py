"""A stand-in for the Hub on this machine."""

import hashlib
import http.server
import threading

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
        hub.requests.append((self.client_address[0], self.path, self.headers))
        if self.path.startswith("/storage/"):
            return self.send_weights(file.read_bytes())
        if self.headers.get("Authorization") != f"Bearer {TOKEN}" or not self.path.startswith(f"/{NAME}/resolve/"):
            return self.reply(401)
        if not file.exists():
            return self.reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": hub.commit})
        content = file.read_bytes()
        if file.suffix != ".safetensors":
            return self.reply(
                200, {"ETag": f'W/"{hashlib.sha1(content).hexdigest()}"', "X-Repo-Commit": hub.commit}, content
            )
        described = {"X-Linked-ETag": f'"{hashlib.sha256(content).hexdigest()}"', "X-Linked-Size": len(content)}
        self.reply(302, {"Location": f"http://{hub.storage_host}:{hub.server_port}/storage/{file.name}", **described})

    do_HEAD = do_GET


def serve(model, address="127.0.0.1", storage_host="localhost"):
    server = http.server.ThreadingHTTPServer((address, 0), Handler)
    server.model, server.commit, server.storage_host = model, COMMIT, storage_host
    server.requests, server.cuts, server.corrupts, server.knows_ranges = [], [], False, True
    server.env = {
        "HF_ENDPOINT": f"http://{address}:{server.server_port}/",
        "HF_HUB_CACHE": "",
        "HF_HUB_OFFLINE": "",
        "HF_TOKEN": TOKEN,
        "no_proxy": f"{address},{storage_host}",
    }
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    return server
