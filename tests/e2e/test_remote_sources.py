import hashlib
import json
import shutil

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


def test_an_unpinned_source_is_looked_at_on_doit_a_or_when_its_download_is_gone(project, web):
    use_source(project, path=f"{web.url}/net.ckpt")
    status = json.loads(project.weightsmith("status", "--json").output)[0]
    assert (status["action"], status["reason"]) == ("build", f"{web.url}/net.ckpt is not downloaded")
    assert web.requests == []
    project.doit("-n", "2")
    web.put(body=1)
    assert project.doit().outcomes == {}
    assert len(web.requests) == 1

    project.doit("-a", "net:half")
    assert project.doit().outcomes == {"net:full": "built"}
    assert torch.equal(body_of(project), state_dict(body=1)["body.weight"])
    assert len(web.requests) == 2

    web.put(body=2)
    shutil.rmtree(project / ".weightsmith/downloads")
    project.doit()
    assert torch.equal(body_of(project), state_dict(body=2)["body.weight"])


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
