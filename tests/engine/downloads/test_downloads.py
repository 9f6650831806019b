import base64
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.engine.downloads.helpers import Watching, contents, sha256, sharded, weights
from tests.servers.ports import closed_port
from tests.servers.seaweed import use_s3
from weightsmith.engine.activity import Activity
from weightsmith.engine.sources.downloads import DOWNLOADS, Downloads, NotDownloadedError
from weightsmith.engine.sources.opening import local_checkpoint
from weightsmith.errors import WeightsmithError
from weightsmith.storage.remote import filesystems
from weightsmith.storage.stamps import stamp


def test_a_file_is_downloaded_once_with_progress(web, get):
    activity = Watching()
    assert get(web.net, activity=activity).read_bytes() == weights()
    assert ("downloading net.safetensors", 1.0) in activity.seen
    get(web.net)
    assert len(web.requests) == 1


def test_threads_share_one_download(web, tmp_path):
    downloads = Downloads(tmp_path, "refresh")
    with ThreadPoolExecutor(4) as pool:
        paths = set(pool.map(lambda _: downloads.locate(web.net, None, Activity()), range(4)))
    assert len(paths) == len(web.requests) == 1


def test_an_unpinned_file_is_looked_at_again_only_on_request(web, get):
    before = stamp(get(web.net))
    assert stamp(get(web.net, network="refresh")) == before
    web.files["net.safetensors"] = weights(2)
    assert get(web.net).read_bytes() == weights()
    assert get(web.net, network="refresh").read_bytes() == weights(2)


def test_a_failed_refresh_keeps_the_old_download(web, get):
    get(web.net)
    web.faults = ["cut"] * 4
    with pytest.raises(WeightsmithError, match="broke before the end"):
        get(web.net, network="refresh")
    assert get(web.net, network="ask").read_bytes() == weights()


def test_a_pinned_file_needs_no_network_under_any_signature(web, get):
    pin = sha256(weights())
    path = get(f"{web.net}?sig=one", pin)
    assert get(f"{web.net}?sig=two", pin.upper(), network="refresh") == path
    assert len(web.requests) == 1


def test_adding_a_pin_downloads_again_only_if_it_does_not_fit(web, get):
    assert get(web.net) == get(web.net, sha256(weights()))
    assert len(web.requests) == 1
    web.files["net.safetensors"] = weights(2)
    assert get(web.net, sha256(weights(2))).read_bytes() == weights(2)


def test_a_file_that_misses_its_pin_is_not_kept(web, get):
    with pytest.raises(WeightsmithError, match=f"{web.net} has the SHA-256 {sha256(weights())}, but"):
        get(web.net, "0" * 64)
    assert get.kept() == []


def test_a_login_page_is_not_kept(web, get):
    web.files["net.safetensors"] = b"<!doctype html><html>Sign in"
    with pytest.raises(WeightsmithError, match=f"^{web.net} is an HTML page"):
        get(web.net)
    assert get.kept() == []


@pytest.mark.parametrize("pinned", [True, False])
def test_a_download_that_was_damaged_here_is_fetched_again(web, get, pinned):
    pin = sha256(weights()) if pinned else None
    get(web.net, pin).write_bytes(weights(2))
    assert get(web.net, pin).read_bytes() == weights()
    get(web.net, pin).touch()
    get(web.net, pin)
    assert len(web.requests) == 2


def test_passing_faults_are_retried(web, get):
    web.faults = [503, "cut", 429]
    assert get(web.net).read_bytes() == weights()


@pytest.mark.parametrize(
    ("fault", "message", "tries"),
    [(404, "it is not there", 1), (403, "access is denied", 1), (500, "HTTP 500. It was tried 4 times", 4)],
)
def test_a_failure_is_reported_without_secrets_and_tried_for_one_artifact(
    web, tmp_path, fault, message, tries
):
    web.faults = [fault] * 9
    url, downloads = web.net.replace("//", "//me:hunter2@") + "?sig=hunter3", Downloads(tmp_path)
    for _ in range(2):
        with pytest.raises(WeightsmithError, match=f"^{web.net} can't be downloaded: .*{message}") as caught:
            downloads.locate(url, None, Activity())
        assert "hunter" not in str(caught.value)
    assert len(web.requests) == tries


def test_a_server_that_is_down_is_named(get):
    with closed_port() as port, pytest.raises(WeightsmithError, match="check the network") as caught:
        get(f"https://me:hunter2@127.0.0.1:{port}/net.pt?sig=hunter3")
    assert "hunter" not in str(caught.value)


def test_credentials_reach_the_server_unchanged_and_are_not_stored(web, get):
    web.authorization = "Basic " + base64.b64encode(b"me:hunter2@").decode()
    activity = Watching()
    get(web.net.replace("//", "//me:hunter2%40@") + "?sig=hunter%2F%7E%3d", activity=activity)
    assert web.requests == ["/net.safetensors?sig=hunter%2F%7E%3d"]
    assert not any(b"hunter" in bytes(path) + path.read_bytes() for path in get.kept())
    assert "hunter" not in str(activity.seen)


@pytest.mark.parametrize("password", ["hunter/2", "hunter?2", "hunter#2", "hunter@2"])
def test_a_password_needs_no_escapes(web, get, password):
    web.authorization = "Basic " + base64.b64encode(f"me:{password}".encode()).decode()
    activity = Watching()
    assert get(web.net.replace("//", f"//me:{password}@"), activity=activity).read_bytes() == weights()
    assert "hunter" not in str(activity.seen)


def test_a_server_that_falls_silent_is_given_up(web, get, monkeypatch):
    monkeypatch.setattr(filesystems, "_SILENCE_SECONDS", 0.1)
    web.faults = ["stall"] * 4
    with pytest.raises(WeightsmithError, match=r"does not answer in time\. It was tried 4 times"):
        get(web.net)


def test_half_a_set_of_s3_credentials_is_not_blamed_on_the_network(web, get, monkeypatch):
    use_s3(monkeypatch, web.url)
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(WeightsmithError, match=r"Partial credentials.*Check AWS_ACCESS_KEY_ID"):
        get("s3://bucket/net.pt")


def test_a_password_is_read_from_netrc(web, get, tmp_path, monkeypatch):
    web.authorization = "Basic " + base64.b64encode(b"me:hunter2").decode()
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login me password hunter2\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    assert get(web.net).read_bytes() == weights()


@pytest.mark.parametrize("name", ["模型 1.pt", "%2e%2e%2fout.pt", "a:b.pt", "?id=7"])
def test_any_name_lands_inside_the_downloads(web, get, tmp_path, name):
    web.answer = lambda path: (200, {}, weights())
    path = get(f"{web.url}/{name}")
    assert path.read_bytes() == weights()
    assert path.resolve().parents[2] == (tmp_path / DOWNLOADS).resolve()


def test_an_index_brings_its_shards_with_the_same_query(web, get):
    web.files |= sharded("v1/")
    assert contents(get(f"{web.url}/v1/model.safetensors.index.json?token=t")) == sharded()
    assert all(request.endswith("?token=t") for request in web.requests)


def test_a_receipt_with_a_field_that_is_not_known_still_loads(web, get):
    pin = sha256(weights())
    receipt = get(web.net, pin).parents[1] / "receipt-1.json"
    receipt.write_text(json.dumps(json.loads(receipt.read_text()) | {"is_verified": True}))
    assert get(web.net, pin, network="ask").read_bytes() == weights()


@pytest.mark.parametrize(
    ("shard", "message"), [("../x.pt", "not inside its folder"), ("x.pt", "x.pt of .*not there")]
)
def test_an_index_with_a_bad_shard_leaves_nothing(web, get, shard, message):
    web.files["index.json"] = json.dumps({"weight_map": {"a": shard}}).encode()
    with pytest.raises(WeightsmithError, match=message):
        get(f"{web.url}/index.json")
    assert get.kept() == []


def test_a_command_that_may_not_download_does_not(web, get):
    with pytest.raises(NotDownloadedError):
        get(web.net, network="ask")
    assert web.requests == []


def test_without_a_project_a_download_lasts_for_the_block(web):
    with local_checkpoint(web.net) as path:
        assert path.read_bytes() == weights()
    assert not path.exists()


def test_any_fsspec_folder_is_read_as_a_local_one(get, tmp_path):
    folder = tmp_path / "elsewhere"
    folder.mkdir()
    for name, content in (sharded() | {"optimizer.pt": b"large"}).items():
        (folder / name).write_bytes(content)
    path = get(folder.as_uri())
    assert {file.name: file.read_bytes() for file in path.iterdir()} == sharded()
    with pytest.raises(WeightsmithError, match="over its 3 files"):
        get(folder.as_uri(), "0" * 64)


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("htps://host.test/a.pt", "can't be opened: .*htps"),
        ("s3://KEY:hunter/2@bucket/a.pt", "^s3://bucket/a.pt: .*can't hold credentials"),
        ("hf://net", "not of the form"),
    ],
)
def test_a_wrong_url_gets_a_message(get, url, message):
    with pytest.raises(WeightsmithError, match=message):
        get(url)


def test_s3_names_its_extra(get, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(WeightsmithError, match=r"needs s3fs.*'s3' extra"):
        get("s3://bucket/net.pt")


def test_a_shard_that_changes_under_the_same_index_is_seen(web, get):
    web.use_etags()
    web.files |= sharded()
    url = f"{web.url}/model.safetensors.index.json"
    get(url)
    web.files["two.safetensors"] = weights(2, "b")
    assert contents(get(url, network="download"))["two.safetensors"] == weights(2, "b")


def test_a_server_that_refuses_head_is_asked_for_one_byte(web, get):
    web.use_etags()
    get(web.net)
    web.faults = [403]
    get(web.net, network="download")
    assert web.sent[1:] == [1]
    web.files["net.safetensors"], web.faults = weights(2), [403]
    assert get(web.net, network="download").read_bytes() == weights(2)


def test_a_folder_of_another_file_system_is_asked_for_its_files_and_their_dates(get, tmp_path):
    (folder := tmp_path / "remote").mkdir()
    (folder / "a.safetensors").write_bytes(weights())
    get(folder.as_uri())
    assert get(folder.as_uri(), network="ask")
    (folder / "model.safetensors").write_bytes(weights(2))
    assert contents(get(folder.as_uri(), network="download")) == {"model.safetensors": weights(2)}
    (folder / "model.safetensors").write_bytes(weights(3, size=5))
    with pytest.raises(NotDownloadedError, match="has changed on the server"):
        get(folder.as_uri(), network="ask")
