"""Starts `berth serve` on a free loopback port, and talks to it."""

import contextlib
import copy
import dataclasses
import functools
import http.client
import json
import os
import re
import signal
import socket
import struct
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

from support.mpi import Job, without_noise
from support.native import COMMAND, LEAK_CHECK

# Python can't load a library built with ThreadSanitizer, so such a server is named on its own.
DRAFT_COUNTS = {"drafts", "draft_tokens", "accepted_tokens"}
SERVER = os.environ.get("BERTH_SERVER", COMMAND)
# Any test of the server can be run on several ranks.
RANKS = int(os.environ.get("BERTH_RANKS", 1))
PATIENCE = 60
SMALL = {"--threads": 1, "--max-total-tokens": 8192}


def eventually(condition):
    """Waits for something that no call reports directly, and returns it."""
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)
    return value


@dataclasses.dataclass
class Response:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def text(self):
        return self.body.decode()

    def json(self):
        return json.loads(self.text)

    def events(self):
        """A stream's events, which must end with [DONE]."""
        *events, done, rest = self.text.split("\n\n")
        assert (done, rest) == ("data: [DONE]", "")
        return [json.loads(event.removeprefix("data: ")) for event in events]


class Call:
    """A request that has been sent, on a connection of its own unless that is `kept`."""

    def __init__(self, connection, kept=False):
        self.connection, self.kept = connection, kept

    def response(self):
        with contextlib.nullcontext() if self.kept else contextlib.closing(self.connection):
            reply = self.connection.getresponse()
            return Response(reply.status, reply.headers, reply.read())

    def result(self):
        response = self.response()
        assert response.status == 200, response.text
        return (
            response.json() if response.headers.get_content_subtype() == "json" else response.text
        )

    def hang_up(self):
        self.connection.close()

    def reset(self):
        """As when a process is killed with bytes unread."""
        self.connection.sock.setsockopt(
            socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)
        )
        self.connection.close()


class Server:
    """Leaving its `with` stops it, and fails unless it exits cleanly with no sanitizer's report."""

    def __init__(self, model, *flags, environment=None, stderr=None, ranks=RANKS, launcher=()):
        flags = [str(flag) for flag in flags]
        defaults = [f"{name}={value}" for name, value in SMALL.items() if name not in flags]
        self.errors = tempfile.TemporaryFile()  # noqa: SIM115 (closed by __exit__)
        start = functools.partial(Job, ranks=ranks) if ranks > 1 else subprocess.Popen
        self.process = start(
            [*launcher, SERVER, "serve", model, "--port=0", *defaults, *flags],
            stdout=subprocess.PIPE,
            stderr=stderr or self.errors,
            text=True,
            env=os.environ | LEAK_CHECK | (environment or {}),
        )
        with self.process.stdout as lines:
            found = next(filter(None, (re.match(r"listening on .*:(\d+)", x) for x in lines)), None)
        if not found:
            self.process.wait()
            with self.errors:
                raise RuntimeError(self.log())
        self.port = int(found[1])
        self.link = None
        self.url = f"http://127.0.0.1:{self.port}"

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        with self.errors:
            self.stop()

    def stop(self):
        self.process.send_signal(signal.SIGTERM)
        try:
            status = self.process.wait(PATIENCE)
        finally:
            self.process.kill()
        strays = [line for line in self.log().splitlines() if not line.startswith("berth: ")]
        assert (status, strays) == (0, []), "\n".join(strays) or self.log()[-2000:]

    def pids(self):
        """Of each rank."""
        return self.process.pids() if isinstance(self.process, Job) else [self.process.pid]

    def memory(self, field):
        """Rank 0's, in bytes."""
        status = Path(f"/proc/{self.pids()[0]}/status").read_text()
        return 1024 * int(re.search(rf"{field}:\s*(\d+)", status)[1])

    def descriptors(self):
        """Rank 0's, once it has closed every connection."""
        with self.session() as alone:
            eventually(lambda: re.search(r"^berth:connections.* 1$", alone.get("/metrics"), re.M))
            return len(os.listdir(f"/proc/{self.pids()[0]}/fd"))

    def log(self):
        size = os.fstat(self.errors.fileno()).st_size
        return without_noise(os.pread(self.errors.fileno(), size, 0).decode())

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port), PATIENCE)

    def new_link(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)

    @contextlib.contextmanager
    def session(self):
        """The same server, asked over one connection, and so one call at a time."""
        same = copy.copy(self)
        with contextlib.closing(self.new_link()) as same.link:
            yield same

    def send(self, method, path, body=None, headers=None):
        """A dict or a list goes as JSON, bytes as they are, and an iterator of bytes in chunks."""
        if isinstance(body, dict | list):
            body = json.dumps(body).encode()
        connection = self.link or self.new_link()
        connection.request(method, path, body, headers or {})
        return Call(connection, kept=self.link is not None)

    def request(self, method, path, body=None, headers=None):
        return self.send(method, path, body, headers).response()

    def get(self, path):
        """The reply of a call that must succeed: its JSON, or else its text."""
        return self.send("GET", path).result()

    def post(self, path, body=None):
        return self.send("POST", path, body).result()

    def status(self):
        """Without the counts of drafts, which depend on how long steps took."""
        found = self.get("/berth/status")
        return {key: found[key] for key in found.keys() - DRAFT_COUNTS}


@pytest.fixture
def serve():
    """Starts servers that last as long as the test: serve(folder, "--flag", value, ...)."""
    with contextlib.ExitStack() as stack:
        yield lambda *arguments, **options: stack.enter_context(Server(*arguments, **options))
