"""A URL's password or signature leaves by no route. Every secret here starts with `hunter`."""

import sys

import pytest

from tests.checkpoint_files import MODEL_KEYS, save_checkpoint
from tests.servers.web import Web, serving

CHATTY_MODEL = """
from net import Net

def make(url, token):
    print("fetching", url, "with", token)
    assert token.startswith("hunter")
    return Net()
"""
CHATTY_TOOL = """
import sys, urllib.parse
print(sys.argv, urllib.parse.urlsplit(sys.argv[2]))
open(sys.argv[1], "w").write("done")
assert "fail" not in sys.argv, sys.argv
"""


@pytest.fixture
def web(tmp_path):
    with serving(Web()) as web:
        web.files["net.ckpt"] = save_checkpoint(tmp_path / "net.ckpt").read_bytes()
        web.net = f"{web.url}/net.ckpt"
        web.private = web.net.replace("//", "//me:hunter-a@")
        yield web


def leaks(project, runs):
    folders = ["artifacts", "releases", "shared", ".weightsmith/logs", ".weightsmith/cache"]
    files = [file for folder in folders for file in (project / folder).rglob("*") if file.is_file()]
    found = [file for file in files if b"hunter" in bytes(file) + file.read_bytes()]
    return found + [run.output for run in runs if "hunter" in run.output]


@pytest.mark.slow
def test_no_route_leads_into_a_release(model_project, web):
    project, half = model_project, {"half": {"format": "torch", "dtype": "float16"}}
    project.write("chatty.py", CHATTY_MODEL)
    project.write("tool.py", CHATTY_TOOL)
    project.write("conf/config.yaml", "project: {vars: {a: none, b: none, c: none}, cache: {remote: shared}}")
    model = {
        "_target_": "chatty.make",
        "url": web.net + "?sig=${project.vars.a}",
        "token": "${project.vars.a}",
    }
    tool = [sys.executable, "tool.py", "{output}", f"{web.private}?sig=hunter-b"]
    artifacts = half | {"tool": {"format": "command", "file": "out", "run": tool}}
    source = {"path": web.net + "?versionId=v1&t=${project.vars.b}"}
    project.recipe("net", {"source": source, **MODEL_KEYS, "model": model, "artifacts": artifacts})
    each = {"url": [f"{web.private}?sig=hunter-c"]}
    project.recipe("many", {"foreach": each, "source": {"path": "${each.url}"}, "artifacts": half})
    unreleased = {"path": web.net + "?sig=${project.vars.c}"}
    project.recipe("other", {"default": False, "source": unreleased, "artifacts": half})
    variables = [f"project.vars.{name}=hunter-v{name}" for name in "abc"]

    runs = [project.doit("release", "report", "release.version=1", *variables)]
    runs += [project.weightsmith("config", name, *variables) for name in ("net", "many", "project")]
    runs += [project.weightsmith("status", *variables, "project.vars.a=hunter-new", ok=None)]
    assert "a URL in model changed" in runs[-1].output
    assert leaks(project, runs) == []
    project.write("conf/config.yaml", "project: {vars: {a: hunter-va, b: hunter-vb, c: hunter-vc}}")
    assert "hunter" not in project.weightsmith("reproduce", "releases/1").output
    assert "fetching" in (project / ".weightsmith/logs/net/half.log").read_text()
    assert f'"{web.net}?versionId=v1"' in (project / "releases/1/manifest.json").read_text()


def test_no_failure_shows_a_secret(project, web):
    project.write("tool.py", CHATTY_TOOL)
    url = f"{web.private}?sig=hunter-b"
    tool = {"format": "command", "file": "out", "run": [sys.executable, "tool.py", "{output}", url, "fail"]}
    artifacts = {"tool": tool, "noted": {"format": "safetensors", "metadata": {"from": url}}}
    project.recipe("net", {"source": {"path": url}, "artifacts": artifacts})
    runs = [
        project.doit("net:tool", ok=None),
        project.doit(f"net.seed={url}", ok=False),
        project.weightsmith("inspect", url, url, ok=False),
    ]
    assert "AssertionError" in runs[0].output and web.net in runs[1].output
    assert leaks(project, runs) == []
    refusal = project.doit("release", "release.version=1", "release.include=[net:noted]", ok=False).output
    assert "noted.safetensors holds the password or signature of a URL" in refusal
