"""`berth download` against a Hub on loopback, with huggingface_hub as the judge of the cache."""

import contextlib
import fcntl
import json
import os
import pty
import random
import shutil
import ssl
import subprocess
import sys
import termios
import threading
import time
from dataclasses import replace

import pytest
from mock_hub import MockHub, Reply, etag_of, json_reply
from native import COMMAND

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
            output, self.stderr = process.communicate(timeout=20)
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


def wait_until(condition):
    deadline = time.monotonic() + 10
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def ranges(hub):
    return [request.headers.get("Range") for request in hub.seen("GET", FIRST_IN_STORE)]


# Local folders


@pytest.mark.parametrize("model", [MODEL, f"./{MODEL}", f"~/{MODEL}"])
def test_a_local_folder_wins_over_the_hub(user, hub, model):
    (user.home / MODEL).mkdir(parents=True)
    assert user.download(model=model) == user.home / MODEL
    assert not hub.requests


@pytest.mark.parametrize(
    "model",
    [
        "/absent",
        "./absent",
        "../absent",
        "~/absent",
        "a/b/c",
        "a/",
        "a b",
        "a--b",
        "a..b",
        "a" * 97,
    ],
)
def test_a_path_that_is_not_a_folder_makes_no_request(user, hub, model):
    assert "neither a folder nor a Hub id" in user.failure(model=model)
    assert not hub.requests


def test_a_file_or_a_broken_link_is_not_taken_for_an_id(user, hub):
    (user.home / "model.gguf").touch()
    (user.home / "mounted").symlink_to("nowhere")
    assert "model.gguf is a file" in user.failure(model="model.gguf")
    assert "mounted is a link" in user.failure(model="mounted")
    assert not hub.requests


# What is downloaded


def test_only_the_files_that_berth_reads_are_downloaded_and_only_once(user, hub):
    folder = user.download()
    assert folder == user.repository / "snapshots" / hub.revisions["main"]
    assert contents(folder) == NEEDED
    hub.requests.clear()
    assert user.download() == folder
    assert len(hub.requests) == 1


def test_a_single_weights_file_wins_over_an_index(user, hub):
    single = {"model.safetensors": noise(100)}
    hub.publish(NEEDED | single)
    assert contents(user.download()) == CONFIGS | TEXT | single
    assert user.download(HF_HUB_OFFLINE=1) == user.download()


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ("quantize_config.json", "model.safetensors"),
        ("quant_config.json", INDEX),
        ("quant_model_description.json", "quant_model_weights.safetensors.index.json"),
        ("quant_model_description_w8a8.json", "quant_model_weight_w8a8.safetensors"),
        (
            "quant_model_description_w8a8_dynamic.json",
            "quant_model_weight_w8a8_dynamic.safetensors.index.json",
        ),
    ],
)
def test_a_quantized_models_own_files_are_downloaded(user, hub, settings, weights):
    configs = stand_ins("config.json", settings)
    shards = {SECOND: noise(100)} if weights.endswith(".json") else {}
    needed = configs | TEXT | shards | {weights: index_of(SECOND)}
    hub.publish(needed | UNUSED)
    assert contents(user.download("--config-only")) == configs
    assert contents(user.download()) == needed
    assert user.download(HF_HUB_OFFLINE=1) == user.download()


def test_a_repository_without_safetensors_gives_its_config_and_nothing_more(user, hub):
    hub.publish(CONFIGS | TEXT | UNUSED)
    assert "only from safetensors" in user.failure()
    assert not hub.seen("GET", "/resolve/")
    assert contents(user.download("--config-only")) == CONFIGS


def test_a_repository_without_a_config_is_refused(user, hub):
    hub.publish(stand_ins("model.gguf"))
    assert "has no config.json" in user.failure("--config-only")


def test_a_missing_shard_is_found_before_any_weights_are_downloaded(user, hub):
    hub.publish(NEEDED | {INDEX: index_of(FIRST, "lost.safetensors")})
    assert "lost.safetensors: the Hub answered HTTP 404" in user.failure()
    assert not hub.seen("GET", "/store/")


def test_a_model_too_large_for_the_disk_is_refused_before_it_starts(user, hub):
    hub.spoil("HEAD", FIRST_ON_HUB, with_headers({"X-Linked-Size": 9 * 10**17}))
    assert "needs 900.0 PB" in user.failure()
    assert not hub.seen("GET", "/store/")


def test_a_disk_that_fills_is_named_and_the_download_resumes(user, hub):
    script = 'trap "" XFSZ; ulimit -f 1000; exec "$@"'
    user.finish(user.spawn(["/bin/sh", "-c", script, "sh", COMMAND, "download", MODEL]), status=1)
    assert f"{FIRST_ETAG}.incomplete: File too large" in user.stderr
    assert 0 < user.partial.stat().st_size < len(WEIGHTS[FIRST])
    assert contents(user.download()) == NEEDED
    assert len(set(ranges(hub))) == 2


def test_revisions_are_branches_or_commits(user, hub):
    old = hub.revisions["main"]
    new = hub.publish(NEEDED | {"config.json": b"{}"}, "refs/pr/1")
    for offline in (0, 1):
        assert user.download("--revision", old, HF_HUB_OFFLINE=offline).name == old
        assert user.download("--revision", "refs/pr/1", HF_HUB_OFFLINE=offline).name == new
    assert contents(user.repository / "refs") == {"refs/pr/1": new.encode()}
    assert len(ranges(hub)) == 1, "the commits share the shard's blob"
    assert 'no branch, tag or commit named "v9"' in user.failure("--revision", "v9")


def test_an_id_needs_no_owner(user, hub):
    hub.repository = "gpt2"
    assert user.download(model="gpt2").parents[1] == user.cache / "models--gpt2"


# The cache


def test_huggingface_hub_reads_what_berth_wrote_even_after_a_move(user, hub):
    commit = user.download().name
    user.variables["HF_HOME"] = shutil.move(user.home / "hf", user.home / "moved")
    hub.requests.clear()
    folder = user.python(f"""
cache = hf.scan_cache_dir()
assert not cache.warnings
[[revision]] = [repository.revisions for repository in cache.repos]
assert revision.refs == {{"main"}} and len(revision.files) == {len(NEEDED)}
hf.hf_hub_download(MODEL, {SECOND!r}, local_files_only=True)
print(hf.snapshot_download(MODEL, allow_patterns={list(NEEDED)!r}), end="")
""")
    assert folder.endswith(commit) and contents(user.home / folder) == NEEDED
    assert not hub.seen("GET", "/resolve/")


def test_berth_reads_what_huggingface_hub_wrote_and_sees_what_it_skipped(user, hub):
    code = "print(hf.snapshot_download(MODEL, ignore_patterns='chat_template.jinja'), end='')"
    folder = user.home / user.python(code)
    assert "chat_template.jinja is missing" in user.failure(HF_HUB_OFFLINE=1)
    hub.requests.clear()
    assert user.download() == user.download(HF_HUB_OFFLINE=1) == folder
    assert len(hub.seen("GET", "/resolve/")) == 1

    shutil.rmtree(folder)
    hub.requests.clear()
    assert contents(user.download()) == NEEDED
    assert not hub.seen("GET", "/resolve/"), "both clients give a file the same blob"


@pytest.mark.parametrize(
    ("variables", "cache"),
    [
        ({"HF_HOME": None}, ".cache/huggingface/hub"),
        ({"HF_HOME": "", "XDG_CACHE_HOME": "~/xdg"}, "xdg/huggingface/hub"),
        ({"HF_HOME": "$HOME/${PART}x/$UNSET", "PART": "a"}, "ax/$UNSET/hub"),
        ({"HUGGINGFACE_HUB_CACHE": "~/older"}, "older"),
        ({"HUGGINGFACE_HUB_CACHE": "~/older", "HF_HUB_CACHE": "~/newer"}, "newer"),
    ],
)
def test_variables_place_the_cache(user, variables, cache):
    assert user.download("--config-only", **variables).parents[2] == user.home / cache


def test_a_deleted_blob_is_downloaded_again(user):
    (user.download() / FIRST).resolve().unlink()
    assert f"{FIRST} is missing" in user.failure(HF_HUB_OFFLINE=1)
    assert contents(user.download()) == NEEDED


def test_a_link_to_the_wrong_place_and_a_short_blob_are_replaced(user):
    link = user.download() / FIRST
    link.write_bytes(b"short")
    link.unlink()
    link.symlink_to("nowhere")
    assert contents(user.download()) == NEEDED


def test_two_processes_download_a_file_once(user, hub):
    release = threading.Event()
    hub.spoil("GET", FIRST_IN_STORE, changed(cut=1000, hold=release), times=1)
    first = user.start()
    try:
        wait_until(lambda: ranges(hub))
        lock = user.cache / ".locks" / user.repository.name / f"{FIRST_ETAG}.lock"
        with lock.open() as file, pytest.raises(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        second = user.start()
        assert second.stderr.readline() == f"Waiting for another process to download {FIRST}\n"
    finally:
        release.set()
    assert user.finish(first) == user.finish(second)
    assert ranges(hub) == [None]
    assert contents(user.download()) == NEEDED


# Without the Hub


@pytest.mark.parametrize("variables", [{"HF_HUB_OFFLINE": "yes"}, {"TRANSFORMERS_OFFLINE": "On"}])
def test_offline_makes_no_request(user, hub, variables):
    assert "is set, and revision main is not cached" in user.failure(**variables)
    assert not hub.requests
    folder = user.download()
    hub.requests.clear()
    assert user.download(**variables) == folder
    assert not hub.requests


def test_an_unreachable_hub_falls_back_only_on_a_complete_snapshot(user, hub):
    folder = user.download()
    hub.close()
    assert user.download() == folder
    assert f"Using the cached copy of {MODEL}: can't reach {hub.endpoint}" in user.stderr
    (folder / SECOND).unlink()
    message = user.failure()
    assert f"{SECOND} is missing" in message and "gave up" not in message
    assert user.download("--config-only") == folder


@pytest.mark.parametrize("change", [busy(503), changed(body=b"<html>Sign in to the Wi-Fi</html>")])
def test_a_complete_snapshot_does_not_wait_for_a_failing_hub(user, hub, change):
    folder = user.download()
    hub.requests.clear()
    hub.spoil("GET", "/revision/", change)
    assert user.download() == folder
    assert len(hub.requests) == 1


@pytest.mark.parametrize("name", [*CONFIGS, *TEXT, SECOND])
def test_an_interrupted_download_never_passes_for_complete(user, hub, name):
    hub.spoil("GET", f"/resolve/[^/]+/{name.split()[0]}", lambda reply: Reply(403))
    assert name in user.failure()
    options = ["--revision", hub.revisions["main"], *["--config-only"] * (name in CONFIGS)]
    assert "incomplete" in user.failure(*options, HF_HUB_OFFLINE=1)


def test_a_missing_tokenizer_counts_only_if_the_repository_has_one(user, hub):
    (user.download() / "tokenizer.json").unlink()
    assert "tokenizer.json is missing" in user.failure(HF_HUB_OFFLINE=1)
    hub.publish(CONFIGS | WEIGHTS)
    assert user.download() == user.download(HF_HUB_OFFLINE=1)


def test_a_branch_moves_only_to_a_snapshot_that_can_replace_the_old_one(user, hub):
    old = user.download()
    new = hub.publish(NEEDED | {FIRST: noise(77)})
    assert user.download("--config-only").name == new
    hub.spoil("GET", FIRST_IN_STORE, lambda reply: Reply(403), times=1)
    user.failure()
    assert user.download(HF_HUB_OFFLINE=1) == old
    user.download()
    assert user.download(HF_HUB_OFFLINE=1).name == new


# Interruptions and damage


def test_a_killed_download_resumes(user, hub):
    hub.spoil("GET", FIRST_IN_STORE, changed(cut=70_001, hold=threading.Event()), times=1)
    with user.start() as process:
        wait_until(lambda: user.partial.exists() and user.partial.stat().st_size == 70_001)
        process.kill()
    assert contents(user.download()) == NEEDED
    assert ranges(hub) == [None, "bytes=70001-"]
    assert not user.partial.exists()


@pytest.mark.parametrize(
    ("leftover", "requests"),
    [
        (WEIGHTS[FIRST], []),
        (WEIGHTS[FIRST] + b"more", [None]),
        (b"wrong", ["bytes=5-", None]),
    ],
    ids=["whole", "too long", "damaged"],
)
def test_any_leftover_ends_as_the_right_file(user, hub, leftover, requests):
    user.leave_partial(leftover)
    assert contents(user.download()) == NEEDED
    assert ranges(hub) == requests


def test_a_download_that_keeps_getting_further_is_never_given_up(user, hub):
    hub.spoil("GET", FIRST_IN_STORE, changed(cut=200_000))
    assert contents(user.download()) == NEEDED
    assert ranges(hub) == [None] + [f"bytes={200_000 * i}-" for i in range(1, 7)]


def test_a_server_that_ignores_ranges_starts_the_file_again(user, hub):
    user.leave_partial(WEIGHTS[FIRST][:1000])
    hub.spoil("GET", FIRST_IN_STORE, lambda reply: Reply(200, {}, WEIGHTS[FIRST]))
    assert contents(user.download()) == NEEDED
    assert len(ranges(hub)) == 1


def test_a_connection_lost_after_the_last_byte_costs_nothing(user, hub):
    size = len(WEIGHTS[FIRST])
    hub.spoil("GET", FIRST_IN_STORE, changed(body=WEIGHTS[FIRST] + b"!", cut=size), times=1)
    assert contents(user.download()) == NEEDED


def test_an_endless_listing_is_cut_off(user, hub):
    hub.spoil("GET", "/revision/", changed(body=bytes(65 << 20)))
    assert "over the limit" in user.failure()


def test_the_wrong_range_is_refused(user, hub):
    user.leave_partial(WEIGHTS[FIRST][:1000])
    hub.spoil("GET", FIRST_IN_STORE, with_headers({"Content-Range": "bytes 7-99/100"}))
    assert "the request was from byte 1000" in user.failure()


@pytest.mark.parametrize(
    ("pattern", "variable"),
    [(FIRST_IN_STORE, "HF_HUB_DOWNLOAD_TIMEOUT"), ("/revision/", "HF_HUB_ETAG_TIMEOUT")],
)
def test_a_stalled_request_is_made_again(user, hub, pattern, variable):
    hub.spoil("GET", pattern, changed(cut=10, hold=threading.Event()), times=1)
    user.variables |= {"HF_HUB_DOWNLOAD_TIMEOUT": 1e300, "HF_HUB_ETAG_TIMEOUT": 10**30}
    assert contents(user.download(**{variable: 0.5})) == NEEDED
    assert len(hub.seen("GET", pattern)) >= 2


@pytest.mark.parametrize("status", [408, 429, 500, 502, 503, 504])
def test_passing_errors_are_retried(user, hub, status):
    for method, pattern in ("GET", "/revision/"), ("HEAD", FIRST_ON_HUB), ("GET", FIRST_IN_STORE):
        hub.spoil(method, pattern, busy(status), times=4)
    assert contents(user.download()) == NEEDED


def test_retries_end(user, hub):
    hub.spoil("GET", FIRST_IN_STORE, busy(503))
    assert f"{FIRST}: gave up after 5 attempts: the Hub answered HTTP 503" in user.failure()
    assert len(ranges(hub)) == 5


def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(user, hub):
    hub.publish(WEIGHTS | {"config.json": b'{"model_type": "mamba"}'})
    user.finish(user.spawn([COMMAND, "run", MODEL, "-p", "hi"]), status=1)
    assert "mamba" in user.stderr
    assert not hub.seen("GET", "/store/")


@pytest.mark.parametrize("header", [{"Retry-After": 1}, {"RateLimit": '"api";r=0;t=1'}], ids=str)
def test_a_retry_waits_as_long_as_it_is_asked_to(user, hub, header):
    hub.spoil("GET", "/revision/", lambda reply: Reply(429, dict(header)), times=1)
    start = time.monotonic()
    user.download("--config-only")
    assert time.monotonic() - start >= 1


@pytest.mark.parametrize(
    ("pattern", "reply", "message"),
    [
        (FIRST_IN_STORE, Reply(body=WEIGHTS[FIRST][::-1]), f"the Hub announced {FIRST_ETAG}"),
        ("/small/.*/config.json", Reply(body=noise(27)), "more than the 26 bytes"),
        ("/small/.*/config.json", Reply(200, {"Retry-After": 0}, noise(25)), "25 of the 26 bytes"),
    ],
    ids=["hash", "long", "short"],
)
def test_a_damaged_file_never_enters_the_cache(user, hub, pattern, reply, message):
    hub.spoil("GET", pattern, lambda _: reply)
    assert message in user.failure()
    assert not user.partial.exists()
    hub.faults.clear()
    assert contents(user.download()) == NEEDED


@pytest.mark.parametrize("change", [changed(cut=9), changed(body=b"Proxy error")])
def test_a_file_without_a_hash_is_joined_only_from_its_own_pieces(user, hub, change):
    hub.spoil("GET", "/small/.*/config.json", change, times=1)
    assert contents(user.download("--config-only")) == CONFIGS


def test_sha256_agrees_with_hashlib_around_a_block_boundary(user, hub):
    shards = {f"{size}.safetensors": noise(size) for size in (0, 1, 55, 56, 63, 64, 65, 119, 120)}
    files = CONFIGS | shards | {INDEX: index_of(*shards)}
    hub.publish(files)
    assert contents(user.download()) == files


def test_a_mirror_that_redirects_without_a_size_is_followed(user, hub):
    def forget_size(reply):
        del reply.headers["X-Linked-Size"]

    hub.spoil("HEAD", FIRST_ON_HUB, forget_size)
    assert (user.download() / FIRST).resolve().name == FIRST_ETAG


# Tokens and trust


@pytest.mark.parametrize("source", ["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_TOKEN_PATH", "file"])
def test_the_token_goes_to_the_hub_and_nowhere_else(user, hub, source):
    hub.access = "private"
    (user.home / "hf").mkdir()
    (user.home / "hf" / "token").write_text(" hf_right\n" if source == "file" else "hf_wrong")
    (user.home / "other").write_text("hf_right\r\n")
    value = "~/other" if source == "HF_TOKEN_PATH" else "hf_right"
    assert contents(user.download(**{source: value})) == NEEDED
    carried = {(request.host, "Authorization" in request.headers) for request in hub.requests}
    assert carried == {("hub", True), ("store", False)}
    assert not hub.seen("HEAD", "/store/")


def test_refusals_say_what_to_do(user, hub):
    assert "check the spelling" in user.failure(model="acme/typo")
    hub.access = "private"
    assert "if it is private, set HF_TOKEN" in user.failure()
    assert "set HF_TOKEN" in user.failure(HF_TOKEN="hf_right", HF_HUB_DISABLE_IMPLICIT_TOKEN=1)
    hub.access = "gated"
    message = user.failure(HF_TOKEN="hf_wrong")
    assert (
        f"ask for access at https://huggingface.co/{MODEL}, then check that your token" in message
    )
    assert "hf_wrong" not in message


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("HF_TOKEN", "hf_right\r\nX-Extra: 1"),
        ("HF_TOKEN", "x" * 5000),
        ("HF_HUB_ETAG_TIMEOUT", "5 minutes"),
        ("HF_HUB_DOWNLOAD_TIMEOUT", "0"),
        ("HF_ENDPOINT", "{address}"),
    ],
    ids=lambda text: text[:24],
)
def test_a_bad_variable_is_named(user, hub, variable, value):
    value = value.format(address=hub.endpoint.removeprefix("http://"))
    assert variable in user.failure(**{variable: value})
    assert not hub.requests


def test_the_endpoint_may_have_slashes_and_a_password_that_is_never_shown(user, hub):
    user.variables["HF_ENDPOINT"] = hub.endpoint.replace("//", "//me:secret@") + "//"
    user.download("--config-only")
    hub.close()
    assert "secret" not in user.failure()


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_https_checks_the_certificate_and_never_falls_to_http(user):
    certificate, key = user.home / "certificate.pem", user.home / "key.pem"
    request = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=hub"
    options = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key]
    subprocess.run(request.split() + options, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with contextlib.closing(MockHub(MODEL, tls)) as hub:
        hub.publish(NEEDED)
        user.variables["HF_ENDPOINT"] = hub.endpoint
        assert "can't trust" in user.failure("--config-only")
        assert contents(user.download("--config-only", SSL_CERT_FILE=certificate)) == CONFIGS
        assert "an address that is not HTTPS" in user.failure(CURL_CA_BUNDLE=certificate)
        assert not hub.seen("GET", "/store/")


def test_redirects_end_and_stay_on_http(user, hub):
    other = hub.store.replace("http:", "ftp:")
    hub.spoil("GET", "/revision/", lambda reply: Reply(302, {"Location": other}), times=1)
    assert "not HTTP or HTTPS" in user.failure()
    hub.spoil("GET", "/revision/", lambda reply: Reply(302, {"Location": "main"}))
    assert "redirects more than 20 times" in user.failure()


@pytest.mark.parametrize(
    "name", ["../../../../out", "a/../../b", "{home}/out", "a\x1b[2J", "", "."]
)
def test_a_shard_name_cannot_leave_the_snapshot(user, hub, name):
    name = name.format(home=user.home)
    hub.publish(NEEDED | {INDEX: index_of(name), name: b"x"})
    assert "not a path inside a model" in user.failure()


def test_a_template_name_cannot_leave_the_snapshot(user, hub):
    hub.publish(NEEDED | stand_ins("additional_chat_templates/../../../../../out"))
    assert "not a path inside a model" in user.failure()


@pytest.mark.parametrize("index", [b"[", b"{}", index_of(), index_of(7), index_of(None)])
def test_a_broken_index_is_named(user, hub, index):
    hub.publish(NEEDED | {INDEX: index})
    assert INDEX in user.failure()


@pytest.mark.parametrize(
    ("header", "value", "message"),
    [
        ("X-Linked-Etag", '"../../../out"', "must be a hash"),
        ("X-Linked-Etag", '""', "must be a hash"),
        ("X-Linked-Etag", "a" * 200, "must be a hash"),
        ("X-Linked-Size", "-1", "must be a number of bytes"),
        ("X-Linked-Size", "9" * 25, "must be a number of bytes"),
    ],
    ids=lambda text: text[:16],
)
def test_a_bad_description_of_a_file_is_refused(user, hub, header, value, message):
    hub.spoil("HEAD", FIRST_ON_HUB, with_headers({header: value}))
    assert message in user.failure()


def test_a_commit_or_revision_cannot_leave_the_cache(user, hub):
    assert "can't be a branch" in user.failure("--revision", "../../../out")
    assert not hub.requests

    folder = user.download()
    (user.repository / "refs" / "main").write_text("../..")
    assert "is not cached" in user.failure(HF_HUB_OFFLINE=1)

    answer = {"sha": "../../../".ljust(40, "0"), "siblings": [{"rfilename": "config.json"}]}
    hub.spoil("GET", "/revision/", lambda reply: json_reply(answer))
    assert "must be 40 hexadecimal digits" in user.failure("--config-only")
    answer["sha"] = folder.name
    assert "but the request was for" in user.failure("--config-only", "--revision", "0" * 40)


# Progress


@pytest.mark.parametrize(("quiet", "shown"), [(0, f"Downloading {FIRST} (1.2 MB)\n"), (1, "")])
def test_a_log_gets_one_line_per_large_file(user, quiet, shown):
    user.download(HF_HUB_DISABLE_PROGRESS_BARS=quiet)
    assert user.stderr == shown


def test_a_terminal_gets_a_bar_that_fits(user):
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 60))
    user.finish(user.start(stderr=terminal))
    os.close(terminal)
    shown = b""
    with open(screen, "rb", buffering=0) as file, contextlib.suppress(OSError):
        while piece := file.read(4096):
            shown += piece
    frames = shown.decode().replace("\x1b[K", "").strip().split("\r")
    assert frames[-1].startswith("first.") and f"[{'=' * 20}] 100% of 1.2 MB" in frames[-1]
    assert "  0%" in frames[0] and max(map(len, frames)) < 60
