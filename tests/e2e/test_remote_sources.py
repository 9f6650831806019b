import hashlib
import json
import shutil
import zlib
from email.utils import formatdate

import pytest
import torch

from tests.checkpoint_files import save_checkpoint, state_dict
from tests.servers.ports import wait_until
from tests.servers.web import Web, serving


@pytest.fixture
def web(tmp_path):
    with serving(Web()) as web:
        web.put = lambda **numbers: web.files.update(
            {"net.ckpt": save_checkpoint(tmp_path / "net.ckpt", **numbers).read_bytes()}
        )
        web.put()
        yield web


def use_source(project, **source):
    artifacts = {"full": {"format": "torch"}, "half": {"format": "torch", "dtype": "float16"}}
    project.recipe("net", {"source": source, "artifacts": artifacts})


def body_of(project):
    return torch.load(project / "artifacts/net/full.pt")["body.weight"]


def status_of(project):
    return json.loads(project.weightsmith("status", "--json").output)[0]


DESCRIPTIONS = {
    "etag": lambda body: {"ETag": f'"{hashlib.sha256(body).hexdigest()}"'},
    "weak etag": lambda body: {"ETag": f'W/"{hashlib.sha256(body).hexdigest()}"'},
    # The date says nothing of the order: a file may be put back with its old one.
    "date": lambda body: {"Last-Modified": formatdate(zlib.crc32(body) % 10**9, usegmt=True)},
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", DESCRIPTIONS)
def test_an_unpinned_source_is_asked_once_whether_it_has_changed(project, web, kind):
    web.describe = DESCRIPTIONS[kind]
    use_source(project, path=f"{web.url}/net.ckpt")
    assert status_of(project)["reason"] == f"{web.url}/net.ckpt is not downloaded"
    assert web.requests == []
    project.doit("-n", "2")
    web.requests.clear()
    run = project.doit("-n", "2")
    assert run.output.startswith("2 up to date in") and not status_of(project)["stale"]
    assert (len(web.requests), len(web.sent)) == (2, 1)

    web.put(body=1)
    assert status_of(project)["reason"] == f"{web.url}/net.ckpt has changed on the server"
    assert len(web.sent) == 1
    project.doit("net:half")
    assert project.doit().outcomes == {"net:full": "built"}
    assert torch.equal(body_of(project), state_dict(body=1)["body.weight"])

    web.put(body=2)
    shutil.rmtree(project / ".weightsmith/downloads")
    project.doit()
    assert torch.equal(body_of(project), state_dict(body=2)["body.weight"])


def test_a_server_that_does_not_say_is_downloaded_from_again(project, web):
    use_source(project, path=f"{web.url}/net.ckpt")
    project.doit()
    run = project.doit()
    assert run.outcomes == {} and "Pin it with source.sha256" in run.output
    web.put(body=1)
    assert "doesn't say whether it has changed" in status_of(project)["warnings"][0]["message"]
    project.doit()
    assert torch.equal(body_of(project), state_dict(body=1)["body.weight"])


def test_offline_the_build_goes_on_with_the_copy_and_says_so(project, tmp_path):
    with serving(Web()) as web:
        web.use_etags()
        web.files["net.ckpt"] = save_checkpoint(tmp_path / "net.ckpt").read_bytes()
        use_source(project, path=f"{web.url}/net.ckpt")
        project.doit("net:half")
    run = project.doit("release", "release.version=1")
    assert run.outcomes == {"net:full": "built"}
    assert run.output.count("could not be checked for changes, so the earlier download is used") == 1
    assert "not-checked" not in (project / "artifacts/net/full.manifest.json").read_text()
    assert "could not be checked" in project.weightsmith("status", "--exit-code").output


def test_a_pinned_source_is_never_asked(project, web):
    use_source(project, path=f"{web.url}/net.ckpt", sha256=hashlib.sha256(web.files["net.ckpt"]).hexdigest())
    project.doit()
    web.requests.clear()
    project.doit("release", "release.version=1")
    assert not status_of(project)["stale"] and web.requests == []


def test_a_pinned_source_with_a_mask_keeps_its_secrets(project, web, tmp_path):
    mask = torch.arange(24).reshape(6, 4) % 2 == 0
    torch.save({"body.weight": mask}, tmp_path / "mask.pt")
    web.files["mask.pt"] = (tmp_path / "mask.pt").read_bytes()
    top = web.url.replace("//", "//me:hunter2@")
    pin = hashlib.sha256(web.files["net.ckpt"]).hexdigest()
    use_source(
        project, path=f"{top}/net.ckpt?sig=hunter3", sha256=pin, mask={"path": f"{top}/mask.pt?hunter4"}
    )
    shared = f"project.cache.remote={tmp_path / 'shared'}"
    web.faults = [403]
    runs = [project.doit(shared, ok=False), project.doit(shared), project.doit("-a", shared)]
    runs += [project.weightsmith("config", "net"), project.doit("info", "net:full", ok=None)]

    assert torch.equal(body_of(project), state_dict()["body.weight"] * mask)
    assert [request.partition("?")[0] for request in web.requests] == ["/net.ckpt"] * 2 + ["/mask.pt"] * 2
    assert not any("hunter" in run.output for run in runs)
    folders = [
        project / "artifacts",
        project / ".weightsmith/logs",
        project / ".weightsmith/cache",
        tmp_path / "shared",
    ]
    files = [file for folder in folders for file in folder.rglob("*") if file.is_file()]
    assert files and not any(b"hunter" in file.read_bytes() for file in files)


@pytest.mark.parametrize("stop", ["kill", "terminate"])
def test_an_interrupted_download_leaves_nothing_after_the_next_run(project, web, stop):
    use_source(project, path=f"{web.url}/net.ckpt")
    web.faults = ["stall"]
    process = project.start("doit")
    assert web.stalled.wait(120)
    getattr(process, stop)()
    process.communicate(timeout=120)

    use_source(project, path=f"{web.url}/net.ckpt?again")
    project.doit()
    assert torch.equal(body_of(project), state_dict()["body.weight"])
    assert len(list((project / ".weightsmith/downloads").rglob("net.ckpt"))) == 1
    assert not list((project / ".weightsmith/downloads").glob("partial/*"))


def test_a_killed_download_goes_on_in_the_next_run(project, web):
    use_source(project, path=f"{web.url}/net.ckpt")
    web.use_etags()
    web.faults = ["stall"]
    process = project.start("doit")
    starts = project / ".weightsmith/downloads/partial"
    wait_until(lambda: any(file.stat().st_size for file in starts.glob("*/files/net.ckpt")))
    process.kill()
    process.communicate(timeout=120)

    project.doit()
    assert torch.equal(body_of(project), state_dict()["body.weight"])
    assert sum(web.sent) == len(web.files["net.ckpt"]) + 1
