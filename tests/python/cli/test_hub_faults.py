"""Downloads that are interrupted, refused for a while, or damaged."""

import threading
import time

import pytest
from support.hub_user import (
    CONFIGS,
    FIRST,
    FIRST_ETAG,
    FIRST_IN_STORE,
    FIRST_ON_HUB,
    INDEX,
    MODEL,
    NEEDED,
    WEIGHTS,
    busy,
    changed,
    contents,
    index_of,
    noise,
    ranges,
    with_headers,
)
from support.mock_hub import Reply
from support.native import COMMAND
from support.server import eventually


def test_a_disk_that_fills_is_named_and_nothing_is_lost(user, hub):
    older = NEEDED | {FIRST: noise(77)}
    hub.publish(older)
    user.download()
    hub.publish(NEEDED)
    script = 'trap "" XFSZ; ulimit -f 1000; exec "$@"'
    user.finish(user.spawn(["/bin/sh", "-c", script, "sh", COMMAND, "download", MODEL]), status=1)
    assert f"{FIRST_ETAG}.incomplete: File too large" in user.stderr
    held = user.partial.stat().st_size
    assert 0 < held < len(WEIGHTS[FIRST])
    assert contents(user.download(HF_HUB_OFFLINE=1)) == older
    assert contents(user.download()) == NEEDED
    assert ranges(hub)[-1] == f"bytes={held}-"


def test_a_killed_download_resumes(user, hub):
    hub.spoil("GET", FIRST_IN_STORE, changed(cut=70_001, hold=threading.Event()), times=1)
    with user.start() as process:
        eventually(lambda: user.partial.exists() and user.partial.stat().st_size == 70_001)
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
        hub.spoil(method, pattern, busy(status), times=7)
    assert contents(user.download()) == NEEDED


def test_retries_end(user, hub):
    hub.spoil("GET", FIRST_IN_STORE, busy(503))
    assert f"{FIRST}: gave up after 8 attempts: the Hub answered HTTP 503" in user.failure()
    assert len(ranges(hub)) == 8


@pytest.mark.parametrize("header", [{"Retry-After": 1}, {"RateLimit": '"api";r=0;t=0'}], ids=str)
def test_a_retry_waits_as_long_as_it_is_asked_to(user, hub, header):
    hub.spoil("GET", "/revision/", lambda reply: Reply(429, dict(header)), times=1)
    start = time.monotonic()
    user.download("--config-only")
    assert time.monotonic() - start >= 1


@pytest.mark.parametrize(
    ("status", "headers", "seconds"),
    [
        (503, {}, 30),
        (503, {"Retry-After": "Wed, 21 Oct 2015 07:28:00 GMT"}, 30),
        (503, {"Retry-After": 40, "RateLimit": '"api";r=0;t=55'}, 40),
        (429, {"Retry-After": 86400}, 300),
        (429, {"Retry-After": 40, "RateLimit": '"api"; r=0; t=55, "pages";r=9;t=2'}, 56),
        (429, {"RateLimit": '"api";r=499;t=200'}, 30),
    ],
    ids=str,
)
def test_a_long_pause_is_announced_with_its_cause(user, hub, status, headers, seconds):
    hub.spoil("GET", "/revision/", busy(503), times=6)
    hub.spoil("GET", "/revision/", lambda reply: Reply(status, headers))
    with user.start() as process:
        line = process.stderr.readline()
        process.kill()
    assert line == f"Trying again in {seconds} s: the Hub answered HTTP {status}\n"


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


def test_a_store_that_refuses_head_is_not_needed_for_the_size(user, hub):
    hub.spoil("HEAD", FIRST_ON_HUB, with_headers({"X-Linked-Size": None}))
    hub.spoil("HEAD", FIRST_IN_STORE, lambda reply: Reply(403, body=b"Signed for GET"))
    assert contents(user.download()) == NEEDED
    assert f"Downloading {FIRST} (size unknown)" in user.stderr


CHUNKED = {"Content-Length": None, "Transfer-Encoding": "chunked"}


@pytest.fixture
def sizeless(hub):
    hub.spoil("HEAD", "", with_headers({"X-Linked-Size": None, "Content-Length": None}))
    return hub


def test_files_without_any_length_are_downloaded_once_and_resumed(user, sizeless):
    sizeless.spoil("GET", FIRST_IN_STORE, changed(cut=1000), times=1)
    sizeless.spoil("GET", "/small/|/store/", with_headers(CHUNKED))
    folder = user.download()
    assert contents(folder) == NEEDED
    (folder / FIRST).unlink()  # the link, but not its blob
    assert contents(user.download()) == NEEDED
    assert ranges(sizeless) == [None, "bytes=1000-"]


@pytest.mark.parametrize("extra", [-5, 0, 5])
def test_any_leftover_of_a_file_without_a_length_ends_as_the_right_file(user, sizeless, extra):
    user.leave_partial((WEIGHTS[FIRST] + b"extra")[: len(WEIGHTS[FIRST]) + extra])
    assert contents(user.download()) == NEEDED
    assert (None in ranges(sizeless)) == (extra > 0)


@pytest.mark.parametrize(
    ("pattern", "message"), [("/small/.*/config.json", "Git hash"), (FIRST_IN_STORE, "SHA-256")]
)
def test_a_file_without_a_length_is_checked_by_its_hash(user, sizeless, pattern, message):
    sizeless.spoil("GET", pattern, changed(body=b"Proxy error"), times=1)
    assert message in user.failure()
    assert contents(user.download()) == NEEDED
