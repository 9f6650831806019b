import contextlib
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.servers.ports import closed_port, silent_port
from tests.servers.seaweed import use_s3
from tests.servers.web import Web, serving
from weightsmith.storage.remote import filesystems
from weightsmith.storage.remote import store as remote_store
from weightsmith.storage.remote.store import RemoteStore, open_shared_store
from weightsmith.storage.store import FolderStore


@pytest.fixture(params=["folder", "fsspec"])
def store(request, tmp_path):
    return (
        FolderStore(tmp_path / "store", "")
        if request.param == "folder"
        else RemoteStore(f"local://{tmp_path}/store")
    )


def test_files_come_and_go(store, tmp_path):
    (tmp_path / "in").write_bytes(b"12345")
    assert (store.has("a"), store.size("a/b"), store.names_in("a")) == (False, None, [])
    store.upload("a/b", tmp_path / "in")
    store.write("a/c", b"old")
    store.write("a/c", b"new")
    store.write(blob := f"v1/blobs/00/{'0' * 64}", b"")
    store.download("a/b", tmp_path / "deep" / "out")
    assert (store.has("a"), store.size("a/b"), store.names_in("a")) == (True, 5, ["b", "c"])
    assert (store.read("a/c"), (tmp_path / "deep" / "out").read_bytes()) == (b"new", b"12345")
    store.remove(blob)
    store.remove(blob)
    with pytest.raises(FileNotFoundError):
        store.read(blob)
    assert store.names_in("tmp") == []


def test_a_reader_never_sees_a_part(store):
    contents = [bytes([value]) * 300_000 for value in range(4)]

    def write_and_read(content):
        for _ in range(15):
            store.write("a/b", content)
            assert store.read("a/b") in contents

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write_and_read, contents))


def test_only_old_debris_of_ours_is_cleared(tmp_path):
    store, old, new = FolderStore(tmp_path, ""), f".tmp-{'a' * 16}", f".tmp-{'b' * 16}"
    for name in (f"tmp/{old}", f"tmp/{new}", "tmp/theirs", f"v1/{old}"):
        store.write(name, b"")
        os.utime(tmp_path / name, None if new in name else (0, 0))
    store.clear_scratch(3600)
    assert (store.names_in("tmp"), store.names_in("v1")) == ([new, "theirs"], [old])


def test_a_folder_may_be_a_file_url_or_start_at_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    folder = tmp_path / "my cache"
    for location in (folder.as_uri(), "~/my cache", "my cache"):
        assert open_shared_store(location, tmp_path).folder == folder


@pytest.mark.parametrize("scheme", ["http", "s3"])
@pytest.mark.parametrize("server", [closed_port, silent_port])
def test_a_server_that_does_not_answer_is_an_error_without_secrets(monkeypatch, scheme, server):
    # The client must give up first: its thread would outlive the test, and with it the dummy settings.
    monkeypatch.setattr(remote_store, "FIRST_ANSWER_SECONDS", 600)
    monkeypatch.setattr(filesystems, "_SILENCE_SECONDS", 0.2)
    with server() as port:
        use_s3(monkeypatch, f"http://127.0.0.1:{port}")
        with pytest.raises(OSError, match=r"(?i)connect|does not answer") as caught:
            RemoteStore(f"http://me:hunter2@127.0.0.1:{port}/c?s=hunter3" if scheme == "http" else "s3://b/c")
    assert "hunter" not in str(caught.value)


def test_a_client_that_hangs_is_not_waited_for(monkeypatch, tmp_path):
    released = threading.Event()
    monkeypatch.setattr(remote_store, "FIRST_ANSWER_SECONDS", 0.05)
    monkeypatch.setattr(remote_store, "open_filesystem", lambda url: released.wait(60))
    with pytest.raises(OSError, match="does not answer in time"):
        RemoteStore(f"local://{tmp_path}")
    released.set()


def test_a_store_that_is_not_there_is_not_taken_for_one_absent_file(tmp_path):
    with pytest.raises(OSError, match="not there") as caught:
        RemoteStore(f"zip://cache::{(tmp_path / 'absent.zip').as_uri()}")
    assert not isinstance(caught.value, FileNotFoundError)


@pytest.mark.parametrize(("seconds", "is_waited_for"), [(2, True), (600, False)])
def test_a_busy_server_gets_only_a_short_wait(monkeypatch, seconds, is_waited_for):
    with serving(Web()) as web:
        web.files["v1/a"] = b"a"
        store, waits = RemoteStore(web.url), []
        monkeypatch.setattr("time.sleep", waits.append)
        web.faults = [(503, {"Retry-After": str(seconds)})]
        with contextlib.suppress(OSError):
            assert store.read("v1/a") == b"a"
    assert waits == ([seconds] if is_waited_for else [])
