import threading
import time

import pytest
from huggingface_hub import constants

from tests.engine.downloads.helpers import weights
from tests.servers.web import Hub, Web, serving
from weightsmith import progress
from weightsmith.engine.activity import Activity
from weightsmith.engine.sources.downloads import DOWNLOADS, Downloads
from weightsmith.storage.remote import downloads as remote


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(remote, "RETRY_SECONDS", (0, 0, 0))


@pytest.fixture
def waits(monkeypatch):
    """The pauses of this thread, which are not made."""
    seconds, thread, sleep = [], threading.current_thread(), time.sleep

    def note(length):
        (seconds.append if threading.current_thread() is thread and length > 0.1 else sleep)(length)

    monkeypatch.setattr(time, "sleep", note)
    return seconds


@pytest.fixture
def get(tmp_path, monkeypatch):
    """Each call is one command."""
    monkeypatch.setattr(progress, "REPORT_SECONDS", 0)

    def get(url, pin=None, activity=None, **options):
        activity = activity or Activity()
        with progress.listening(activity.set_share):
            return Downloads(tmp_path, **options).locate(url, pin, activity)

    get.kept = lambda: [
        path for path in (tmp_path / DOWNLOADS).rglob("*") if path.is_file() and path.parent.name != "locks"
    ]
    return get


@pytest.fixture
def web():
    with serving(Web()) as web:
        web.files["net.safetensors"] = weights()
        web.net = f"{web.url}/net.safetensors"
        yield web


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serving(Hub()) as hub:
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("HF_TOKEN", "hf_dummy")
        hub.first = hub.push("main", {"model.safetensors": weights(), "README.md": b"a net"})
        yield hub
