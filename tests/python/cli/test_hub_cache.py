"""The cache, with huggingface_hub as its judge, and runs that have nothing else."""

import fcntl
import os
import shutil
import threading

import pytest
from support.hub_user import (
    CONFIGS,
    FIRST,
    FIRST_ETAG,
    FIRST_IN_STORE,
    MODEL,
    NEEDED,
    SECOND,
    TEXT,
    UNUSED,
    WEIGHTS,
    busy,
    changed,
    contents,
    index_of,
    noise,
    ranges,
)
from support.mock_hub import Reply
from support.native import ROOT
from support.server import eventually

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
        eventually(lambda: ranges(hub))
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


def test_locks_have_huggingface_hub_s_mode_so_that_a_group_can_share_the_cache(user):
    before = os.umask(0o022)
    try:
        user.download()
    finally:
        os.umask(before)
    assert {lock.stat().st_mode & 0o777 for lock in user.cache.glob(".locks/*/*")} == {0o664}


def test_python_fetches_the_files_that_the_command_does_even_with_an_expired_token(user, hub):
    index, shard = "quant_model_weights.safetensors.index.json", "part[1].safetensors"
    needed = CONFIGS | TEXT | {index: index_of(shard), shard: b"weights"}
    hub.publish(needed | UNUSED)
    code = "import berth._hub\nprint(berth._hub.resolve(MODEL, True, cache_dir='other'))"
    package = {"PYTHONPATH": ROOT / "python", "BERTH_LIBRARY": os.environ["BERTH_LIBRARY"]}
    user.variables |= package | {"HF_TOKEN": hub.expired_token}
    assert contents(user.home / user.python(code).strip()) == needed
    assert "going on without it" in user.stderr
    assert contents(user.download()) == needed
