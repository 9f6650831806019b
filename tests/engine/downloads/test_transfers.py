"""What happens on the way: redirects, waits, breaks, and files that are replaced meanwhile."""

import gzip
import os
import time

import pytest
import s3fs
import torch

import weightsmith
from tests.engine.downloads.helpers import Watching, contents, sha256, sharded, weights
from tests.servers.seaweed import use_s3
from tests.servers.web import Web, serving
from weightsmith.engine.sources.downloads import DOWNLOADS
from weightsmith.errors import WeightsmithError
from weightsmith.storage.remote import origins
from weightsmith.storage.remote.receipts import clear_partial_downloads

LONG_AGO = "Mon, 01 Jan 2024 00:00:00 GMT"
SIZE = len(weights())


class Meddling(Watching):
    """Acts once, when more than a quarter of a file has arrived."""

    def __init__(self, act, stage="downloading"):
        super().__init__()
        self._acts, self._stage = [act], stage

    def set(self, stage, fraction=None):
        super().set(stage, fraction)
        if stage.startswith(self._stage) and (fraction or 0) > 0.25 and self._acts:
            self._acts.pop()()


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("location", "request_line"),
    [
        ("/net.safetensors?as=inline%3B+name*%3D%27m&Key=a%2Fb%3Ac&Signature=x%7Ey", None),
        ("/my net.safetensors", "/my%20net.safetensors"),
    ],
)
def test_a_redirect_is_followed_as_it_is_written(web, get, location, request_line):
    with serving(Web()) as other:
        other.files = {"net.safetensors": weights(2), "my net.safetensors": weights(2)}
        web.faults = [(302, {"Location": other.url + location})]
        assert get(web.net).read_bytes() == weights(2)
    assert other.requests == [request_line or location]


def test_redirects_in_a_circle_are_named(web, get, waits):
    web.faults = [(302, {"Location": web.net})] * 100
    with pytest.raises(WeightsmithError, match="redirects in a circle"):
        get(web.net)


def test_retry_after_is_obeyed_in_seconds_or_as_a_date(web, get, waits):
    soon = time.strftime("%a, %d %b %Y %H:%M:%S GMT", time.gmtime(time.time() + 200))
    web.faults = [(429, {"Retry-After": "13"}), (503, {"Retry-After": soon}), (429, {"Retry-After": "soon"})]
    assert get(web.net).read_bytes() == weights()
    assert waits == [13, pytest.approx(200, abs=30)]


def test_a_wait_past_the_cap_is_not_made(web, get, waits):
    web.faults = [(429, {"Retry-After": "3600"})]
    with pytest.raises(WeightsmithError, match=r"HTTP 429\. It asks to be tried again in 60 minutes"):
        get(web.net)
    assert (waits, len(web.requests)) == ([], 1)


@pytest.mark.parametrize("headers", [{"ETag": '"a"'}, {"Last-Modified": LONG_AGO}])
def test_a_download_goes_on_after_any_number_of_breaks(web, get, headers):
    web.describe, web.faults = lambda body: headers, ["cut"] * 6
    assert get(web.net).read_bytes() == weights()
    assert sum(web.sent) < 1.5 * SIZE


@pytest.mark.parametrize("headers", [{"ETag": 'W/"a"'}, {"Last-Modified": "Fri, 01 Jan 2100 00:00:00 GMT"}])
def test_without_proof_of_the_same_content_a_download_starts_again(web, get, headers):
    web.describe, web.faults = lambda body: headers, ["cut"]
    get(web.net)
    assert web.sent == [SIZE // 2, SIZE]


def test_a_compressed_answer_is_unpacked_and_not_resumed(web, get):
    web.files["net.safetensors"] = packed = gzip.compress(weights())
    web.describe, web.faults = lambda body: {"ETag": '"a"', "Content-Encoding": "gzip"}, ["cut"]
    assert get(web.net).read_bytes() == weights()
    assert web.sent[-1] == len(packed)


def leave_half(web, get, url, pin=None):
    web.use_etags()
    web.faults = ["cut", *[503] * 7]
    with pytest.raises(WeightsmithError, match="HTTP 503"):
        get(url, pin)
    web.sent.clear()


def test_the_next_command_goes_on_even_under_a_new_signature(web, get, tmp_path):
    leave_half(web, get, f"{web.net}?sig=one", pin := sha256(weights()))
    clear_partial_downloads(tmp_path / DOWNLOADS)
    assert get(f"{web.net}?sig=two", pin).read_bytes() == weights()
    assert web.sent == [SIZE // 2 + 1]
    assert not any((tmp_path / DOWNLOADS / "partial").iterdir())


@pytest.mark.parametrize("heeds_if_range", [True, False])
@pytest.mark.parametrize("new", [weights(2), weights(2, size=10)], ids=["as long", "shorter"])
def test_the_start_of_another_content_is_not_built_on(web, get, heeds_if_range, new):
    leave_half(web, get, web.net)
    web.files["net.safetensors"], web.heeds_if_range = new, heeds_if_range
    assert get(web.net).read_bytes() == new


def test_a_start_that_was_damaged_here_does_not_fail_the_pin(web, get):
    leave_half(web, get, web.net, pin := sha256(weights()))
    next(path for path in get.kept() if path.name == "net.safetensors").write_bytes(weights(2)[:1000])
    assert get(web.net, pin).read_bytes() == weights()


def test_a_start_that_nobody_comes_back_to_is_removed(web, get, tmp_path):
    leave_half(web, get, f"{web.net}?old")
    for path in (tmp_path / DOWNLOADS / "partial").rglob("*"):
        os.utime(path, (0, 0))
    get(web.net)
    assert not any((tmp_path / DOWNLOADS / "partial").iterdir())


def test_a_file_that_is_rewritten_under_the_answer_is_fetched_again(web, get):
    def rewrite(body):
        web.files["net.safetensors"] = weights(2)
        return body[:2000] + weights(2)[2000:]

    web.use_etags()
    web.faults = [rewrite]
    assert get(web.net).read_bytes() == weights(2)


def test_shards_of_two_uploads_are_never_mixed(web, get):
    web.use_etags()
    web.files |= sharded()
    upload = Meddling(lambda: web.files.update(sharded(value=2)), "downloading one part")
    assert contents(get(f"{web.url}/model.safetensors.index.json", activity=upload)) == sharded(value=2)


def test_a_file_that_never_stays_still_is_refused(web, get):
    class Training(Watching):
        def set(self, stage, fraction=None):
            super().set(stage, fraction)
            web.files["net.safetensors"] = weights(len(web.requests))

    web.use_etags()
    with pytest.raises(WeightsmithError, match="keeps changing on the server"):
        get(web.net, activity=Training())
    assert get.kept() == []


def test_a_server_that_tags_each_answer_anew_is_usable(web, get):
    web.describe = lambda body: {"ETag": f'"{len(web.requests)}"'}
    assert get(web.net).read_bytes() == weights()


@pytest.mark.parametrize("is_pinned", [True, False])
def test_a_file_that_is_cut_short_unnoticed_is_fetched_again(web, get, is_pinned):
    web.faults = ["cut unnoticed"]
    assert get(web.net, sha256(weights()) if is_pinned else None).read_bytes() == weights()


def test_a_file_with_a_corrupt_tensor_is_not_kept(web, get, tmp_path):
    torch.save({"w": torch.ones(1000)}, tmp_path / "net.pt")
    sound = (tmp_path / "net.pt").read_bytes()
    web.files["net.pt"] = sound[:2500] + b"\xff" + sound[2501:]
    with pytest.raises(WeightsmithError, match=f"^{web.url}/net.pt is damaged: .*CRC"):
        get(f"{web.url}/net.pt")
    assert (get.kept(), len(web.requests)) == ([], 2)


def test_load_takes_a_url(web):
    assert torch.equal(weightsmith.load(f"{web.net}?sig=1")["w"], torch.ones(1000))
    with pytest.raises(WeightsmithError, match=f"{web.net} "):
        weightsmith.load(f"{web.net}?sig=1", weights="ema")


@pytest.fixture
def s3(endpoint, monkeypatch):
    use_s3(monkeypatch, endpoint)
    monkeypatch.setattr(origins, "_PART_SIZE", 500)
    monkeypatch.setattr(origins, "_PARTS_AT_ONCE", 2)
    return s3fs.S3FileSystem(skip_instance_cache=True)


@pytest.mark.parametrize("new", [weights(2), weights(2, size=10)], ids=["as long", "shorter"])
def test_an_object_that_is_overwritten_between_its_parts_is_fetched_again(s3, get, new):
    s3.pipe_file("private/last.safetensors", weights())
    upload = Meddling(lambda: s3.pipe_file("private/last.safetensors", new))
    assert get("s3://private/last.safetensors", activity=upload).read_bytes() == new


@pytest.mark.parametrize("value", [1, 2])
def test_an_interrupted_object_goes_on_unless_it_was_overwritten(s3, get, value):
    s3.pipe_file("private/big.safetensors", weights())
    with pytest.raises(KeyboardInterrupt):
        get("s3://private/big.safetensors", activity=Meddling(interrupt))
    if value == 2:
        s3.pipe_file("private/big.safetensors", weights(2))
    assert get("s3://private/big.safetensors", activity=(activity := Watching())).read_bytes() == weights(
        value
    )
    assert next(share for _, share in activity.seen if share) == pytest.approx(
        (2000 if value == 1 else 500) / SIZE
    )


def test_a_version_of_an_object_is_honoured(s3, get):
    s3.mkdir("versions")
    s3.make_bucket_versioned("versions")

    def put(name, body):
        answer = s3.call_s3("put_object", Bucket="versions", Key=name, Body=body)
        return f"s3://versions/{name}?versionId={answer['VersionId']}"

    first, second = (put("net.safetensors", weights(value)) for value in (1, 2))
    assert [get(url).read_bytes() for url in (first, second)] == [weights(1), weights(2)]
    index, *_ = (put(name, body) for name, body in sharded().items())
    with pytest.raises(WeightsmithError, match="which versions of its shards"):
        get(index)


def test_an_object_is_asked_whether_it_has_changed(s3, get):
    s3.pipe_file("private/asked.safetensors", weights())
    get(url := "s3://private/asked.safetensors")
    assert get(url, network="ask").read_bytes() == weights()
    s3.pipe_file("private/asked.safetensors", weights(2))
    assert get(url, network="download").read_bytes() == weights(2)
