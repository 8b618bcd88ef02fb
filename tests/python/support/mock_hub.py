"""A Hugging Face Hub on loopback, with a second host that stores its large files."""

import contextlib
import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote, urlsplit


def is_large(name):
    return name.endswith((".safetensors", ".bin"))


def git_hash(content):
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


def etag_of(name, content):
    return hashlib.sha256(content).hexdigest() if is_large(name) else git_hash(content)


@dataclass
class Request:
    host: str  # "hub" or "store"
    method: str
    path: str
    headers: dict


@dataclass
class Reply:
    status: int = 200
    headers: dict = field(default_factory=dict)
    body: bytes = b""
    cut: int | None = None  # hang up after this many bytes of the body
    hold: threading.Event | None = None  # at the cut, wait for this and then send the rest


def refusal(status, code):
    return Reply(status, {"X-Error-Code": code})


def json_reply(value):
    return Reply(200, {"Content-Type": "application/json"}, json.dumps(value).encode())


def ranged(request, content, headers):
    asked = re.fullmatch(r"bytes=(\d+)-", request.headers.get("Range", ""))
    if not asked:
        return Reply(200, headers, content)
    start, size = int(asked[1]), len(content)
    if start >= size:
        return Reply(416)
    headers["Content-Range"] = f"bytes {start}-{size - 1}/{size}"
    return Reply(206, headers, content[start:])


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.suppress(OSError):  # a client that rejects a reply hangs up
            super().handle()

    def do_GET(self):
        headers = {name.title(): value for name, value in self.headers.items()}
        request = Request(self.server.role, self.command, self.path, headers)
        reply = self.server.hub.answer(request)
        self.send_response(reply.status)
        for name, value in ({"Content-Length": len(reply.body)} | reply.headers).items():
            if value is not None:
                self.send_header(name, str(value))
        self.end_headers()
        if self.command == "HEAD":
            return
        if reply.headers.get("Transfer-Encoding") == "chunked":
            reply.body = b"%x\r\n%s\r\n0\r\n\r\n" % (len(reply.body), reply.body)
        self.wfile.write(reply.body[: reply.cut])
        if reply.hold and reply.hold.wait(30):
            self.wfile.write(reply.body[reply.cut :])
        elif reply.cut is not None:
            self.close_connection = True

    do_HEAD = do_GET

    def do_CONNECT(self):
        """As a proxy, it plays whichever host is asked for, and connects to none."""
        self.send_response(200)
        self.end_headers()
        tunnel = self.server.hub.proxy_tls.wrap_socket(self.connection, server_side=True)
        with tunnel:
            Handler(tunnel, self.client_address, self.server)
        self.close_connection = True

    def log_message(self, *arguments):
        pass


class MockHub:
    """Serves one repository. `tls` is an SSLContext for the Hub; the store never has one."""

    def __init__(self, repository, tls=None):
        self.repository = repository
        self.commits = {}
        self.revisions = {}
        self.access = "public"  # or "private" or "gated"
        self.token = "hf_right"
        self.expired_token = "hf_expired"
        self.proxy_tls = None  # an SSLContext, for when the endpoint is used as a proxy
        self.redirects = {}  # from a host to another
        self.requests = []
        self.faults = []
        self.servers = []
        self.endpoint = self.listen("hub", tls)
        self.store = self.listen("store", None)

    def listen(self, role, tls):
        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.hub, server.role = self, role
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        self.servers.append(server)
        return f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"

    def close(self):
        while self.servers:
            server = self.servers.pop()
            server.shutdown()
            server.server_close()

    def publish(self, files, revision="main"):
        commit = git_hash(b"commit %d" % len(self.commits))
        self.commits[commit] = dict(files)
        self.revisions[revision] = commit
        return commit

    def spoil(self, method, pattern, change, times=float("inf")):
        """Has `change` edit or replace the replies to matching requests."""
        self.faults.append({"method": method, "pattern": pattern, "change": change, "left": times})

    def seen(self, method, pattern):
        return [r for r in self.requests if r.method == method and re.search(pattern, r.path)]

    def answer(self, request):
        self.requests.append(request)
        reply = self.route(request)
        for fault in self.faults:
            matches = request.method == fault["method"] and re.search(
                fault["pattern"], request.path
            )
            if matches and fault["left"] > 0:
                fault["left"] -= 1
                return fault["change"](reply) or reply
        return reply

    def route(self, request):
        if host := self.redirects.get(request.headers["Host"]):
            return Reply(307, {"Location": f"https://{host}{request.path}"})
        if request.headers.get("Authorization") == f"Bearer {self.expired_token}":
            return Reply(401, {"X-Error-Message": "Invalid credentials in Authorization header"})
        path = urlsplit(request.path).path
        found = re.fullmatch(
            r"(?:/api/models)?/(.+?)/(revision|tree|resolve|small|store)/([^/]+)/?(.*)", path
        )
        if not found:
            return Reply(404)
        repository, kind, revision, name = map(unquote, found.groups())
        commit = self.revisions.get(revision, revision)
        if request.host == "store":
            return ranged(request, self.commits[commit][name], {"ETag": '"the-stores-own"'})

        allowed = request.headers.get("Authorization") == f"Bearer {self.token}"
        if repository != self.repository or (self.access == "private" and not allowed):
            return refusal(401, "RepoNotFound")
        if commit not in self.commits or (kind == "revision" and name):
            return refusal(404, "RevisionNotFound")
        files = self.commits[commit]
        if kind == "revision":
            siblings = [{"rfilename": name} for name in sorted(files)]
            return json_reply({"id": repository, "sha": commit, "siblings": siblings})
        if kind == "tree":
            return json_reply([self.tree_entry(*file) for file in sorted(files.items())])
        if self.access == "gated" and not allowed:
            return refusal(403, "GatedRepo")
        if name not in files:
            return Reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        return self.file_reply(request, kind, commit, name)

    def file_reply(self, request, kind, commit, name):
        content = self.commits[commit][name]
        etag = f'"{etag_of(name, content)}"'
        headers = {"X-Repo-Commit": commit}
        if kind == "small":
            return ranged(request, content, headers | {"ETag": f"W/{etag}"})
        if is_large(name):
            headers |= {"X-Linked-Etag": etag, "X-Linked-Size": len(content)}
            place = f"{self.store}/{self.repository}/store"
        else:
            place = f"/{self.repository}/small"
        headers["Location"] = f"{place}/{commit}/{quote(name)}"
        return Reply(302 if is_large(name) else 307, headers, b"Redirecting")

    @staticmethod
    def tree_entry(name, content):
        entry = {"type": "file", "path": name, "size": len(content), "oid": git_hash(content)}
        if is_large(name):
            entry["lfs"] = {"oid": etag_of(name, content), "size": len(content), "pointerSize": 134}
        return entry
