"""Where the token goes, and what a Hub's replies can't make Berth do."""

import contextlib
import shutil
import ssl
import subprocess

import pytest
from support.hub_user import (
    CONFIGS,
    FIRST_ON_HUB,
    INDEX,
    MODEL,
    NEEDED,
    contents,
    index_of,
    stand_ins,
    with_headers,
)
from support.mock_hub import MockHub, Reply, json_reply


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
    assert "check that your token" in user.failure(HF_TOKEN=hub.expired_token)
    hub.access = "private"
    assert "the Hub rejects the token" in user.failure(HF_TOKEN=hub.expired_token)


def test_an_expired_token_does_not_stop_a_public_download(user, hub):
    assert contents(user.download(HF_TOKEN=hub.expired_token)) == NEEDED
    assert "going on without it" in user.stderr
    assert sum("Authorization" in request.headers for request in hub.requests) == 1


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


needs_openssl = pytest.mark.skipif(
    not shutil.which("openssl"), reason="needs openssl to make a certificate"
)


def certify(folder, names):
    certificate, key = folder / "certificate.pem", folder / "key.pem"
    request = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=hub"
    options = ["-addext", f"subjectAltName={names}", "-out", certificate, "-keyout", key]
    subprocess.run(request.split() + options, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    return certificate, tls


@needs_openssl
@pytest.mark.parametrize(
    ("first", "second", "keeps_token"),
    [
        ("hf.co", "huggingface.co", True),
        ("hf.co", "cdn.hf.co", False),
        ("hf.co", "huggingface.co:8443", False),
        ("mirror.example", "huggingface.co", False),
    ],
)
def test_the_token_follows_a_redirect_only_between_the_hub_s_own_names(
    user, hub, first, second, keeps_token
):
    """The mock is the proxy, and answers for each of these hosts itself."""
    names = f"DNS:{first},DNS:{second.split(':')[0]}"
    certificate, hub.proxy_tls = certify(user.home, names)
    hub.redirects[first] = second
    route = {"https_proxy": hub.endpoint, "SSL_CERT_FILE": certificate}
    folder = user.download(
        "--config-only", HF_ENDPOINT=f"https://{first}", HF_TOKEN=hub.token, **route
    )
    assert contents(folder) == CONFIGS
    carried = {(each.headers["Host"], "Authorization" in each.headers) for each in hub.requests}
    assert carried == {(first, True), (second, keeps_token)}


@needs_openssl
def test_https_checks_the_certificate_and_never_falls_to_http(user):
    certificate, tls = certify(user.home, "IP:127.0.0.1")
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
