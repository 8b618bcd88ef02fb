"""A user with a home of their own, and a model for them on a Hub on loopback."""

import contextlib
import json
import os
import random
import subprocess
import sys
from dataclasses import replace

import pytest

from support.mock_hub import MockHub, Reply, etag_of
from support.native import COMMAND
from support.server import PATIENCE

MODEL = "acme/tiny-moe"
INDEX = "model.safetensors.index.json"
FIRST, SECOND = "first.safetensors", "more/second part #2.safetensors"


def noise(size):
    return random.Random(size).randbytes(size)


def index_of(*shards):
    return json.dumps({"weight_map": {f"w{i}": name for i, name in enumerate(shards)}}).encode()


def stand_ins(*names):
    return {name: f"the content of {name}".encode() for name in names}


CONFIGS = stand_ins("config.json", "hf_quant_config.json", "quant_model_description.json")
TEXT = stand_ins(
    "generation_config.json",
    "tokenizer.json",
    "tiktoken.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
)
WEIGHTS = {INDEX: index_of(FIRST, SECOND, FIRST), FIRST: noise(1_200_003), SECOND: noise(5000)}
NEEDED = CONFIGS | TEXT | WEIGHTS
UNUSED = stand_ins(
    "README.md", "config.json.bak", "consolidated.safetensors", "model.bin", "onnx/config.json"
)
FIRST_ETAG = etag_of(FIRST, WEIGHTS[FIRST])
FIRST_ON_HUB, FIRST_IN_STORE = f"/resolve/.*/{FIRST}", f"/store/.*/{FIRST}"


def contents(folder):
    files = (path for path in folder.rglob("*") if not path.is_dir())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def changed(**fields):
    return lambda reply: replace(reply, **fields)


def with_headers(headers):
    return lambda reply: reply.headers.update(headers)


def busy(status):
    return lambda reply: Reply(status, {"Retry-After": 0})


class User:
    """Runs programs in a home of their own, with no way to reach anything but the mock."""

    def __init__(self, home, hub):
        self.home = home
        self.cache = home / "hf" / "hub"
        self.repository = self.cache / "models--acme--tiny-moe"
        self.partial = self.repository / "blobs" / f"{FIRST_ETAG}.incomplete"
        self.variables = {"HOME": home, "HF_HOME": home / "hf", "HF_ENDPOINT": hub.endpoint}
        self.variables |= {k: v for k, v in os.environ.items() if k.endswith("SAN_OPTIONS")}

    def spawn(self, command, stderr=subprocess.PIPE, **variables):
        environment = {k: str(v) for k, v in (self.variables | variables).items() if v is not None}
        return subprocess.Popen(
            command,
            env=environment,
            cwd=self.home,
            stdout=subprocess.PIPE,
            stderr=stderr,
            text=True,
        )

    def start(self, *options, model=MODEL, **variables):
        return self.spawn([COMMAND, "download", model, *options], **variables)

    def finish(self, process, status=0):
        try:
            output, self.stderr = process.communicate(timeout=PATIENCE)
        finally:
            process.kill()
        assert process.returncode == status, self.stderr
        return output

    def download(self, *options, **variables):
        return self.home / self.finish(self.start(*options, **variables)).removesuffix("\n")

    def failure(self, *options, **variables):
        assert self.finish(self.start(*options, **variables), status=1) == ""
        message = self.stderr.splitlines()[-1]
        assert message.startswith("berth: ")
        return message

    def python(self, code):
        code = f"import huggingface_hub as hf\nMODEL = {MODEL!r}\n{code}"
        return self.finish(self.spawn([sys.executable, "-c", code], HF_HUB_DISABLE_TELEMETRY=1))

    def leave_partial(self, content):
        self.partial.parent.mkdir(parents=True)
        self.partial.write_bytes(content)


@pytest.fixture
def hub():
    with contextlib.closing(MockHub(MODEL)) as hub:
        hub.publish(NEEDED | UNUSED)
        yield hub


@pytest.fixture
def user(tmp_path, hub):
    return User(tmp_path, hub)


def ranges(hub):
    return [request.headers.get("Range") for request in hub.seen("GET", FIRST_IN_STORE)]
