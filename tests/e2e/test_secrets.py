"""No route leads out for a URL's password or a variable's text. Every secret here starts with `hunter`."""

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


PLAIN_TOOL = """
import sys
print(sys.argv)
open(sys.argv[1], "w").write(str(len(sys.argv)))
"""
WAYS = {
    "directly": ({}, "${oc.env:VENDOR}"),
    "inside other text": ({}, "--key=${oc.env:VENDOR},fast"),
    "through a setting": ({}, "--key=${project.vars.key}"),
    "through a family": ({"foreach": {"it": [{"name": "a", "key": "${oc.env:VENDOR}"}]}}, "-k${each.it.key}"),
    "by a computed name": ({}, "${oc.env:${project.vars.name}}"),
    "by a resolver of the user's": ({}, "${own:VENDOR}"),
}
RESOLVER = (
    "import os, omegaconf\nomegaconf.OmegaConf.register_new_resolver('own', lambda name: os.environ[name])\n"
)


def tool_recipe(project, argument, **keys):
    save_checkpoint(project / "net.ckpt")
    project.write("tool.py", PLAIN_TOOL)
    tool = {"format": "command", "file": "out", "run": ["python", "tool.py", "{output}", argument]}
    project.recipe("net", {"source": {"path": "net.ckpt"}, "artifacts": {"tool": tool}} | keys)


@pytest.mark.parametrize("way", WAYS)
def test_a_variables_text_is_recorded_by_name_and_a_change_rebuilds(project, way):
    keys, argument = WAYS[way]
    tool_recipe(project, argument, **keys)
    project.append("dodo.py", RESOLVER)
    settings = "project: {vars: {key: '${oc.env:VENDOR}', name: VENDOR}, cache: {remote: shared}}"
    project.write("conf/config.yaml", settings)
    first, second = ({"env": {"VENDOR": value}} for value in ("hunter 2!", "hunter 3!"))
    runs = [project.doit("release", "release.version=1", **first)]
    assert "${env:VENDOR:" in (project / "releases/1/manifest.json").read_text()
    runs += [project.weightsmith("config", name, **first) for name in ("net", "project")]
    runs += [project.doit(**second)]
    assert list(runs[-1].outcomes.values()) == ["built"]
    assert leaks(project, runs) == []


def test_reproduce_reads_the_variable_again(project):
    tool_recipe(project, "--key=${oc.env:VENDOR}")
    project.write("tool.py", "import sys\nopen(sys.argv[1], 'w').write(str(len(sys.argv[2])))")
    project.doit("release", "release.version=1", env={"VENDOR": "hunter2"})
    (project / "recipes/net.yaml").unlink()

    def reproduce(value, ok=True):
        return project.weightsmith("reproduce", "releases/1", env=value and {"VENDOR": value}, ok=ok).output

    assert "identical" in (output := reproduce("hunter2")) and "VENDOR" not in output
    assert "identical" in (output := reproduce("hunter3")) and "$VENDOR has another value" in output
    assert "differs" in reproduce("hunter22", ok=False)
    assert "came from $VENDOR" in reproduce(None, ok=False)


@pytest.mark.slow
def test_a_models_arguments_are_hidden_and_typed_keys_are_not(model_project):
    project = model_project
    project.write("chatty.py", CHATTY_MODEL.replace("token.starts", "token['a'].starts"))
    model = {"_target_": "chatty.make", "url": "${oc.env:WHERE}", "token": "${oc.decode:${oc.env:OPTIONS}}"}
    half = {"format": "torch", "dtype": "${oc.env:KIND}", "file": "${oc.env:KIND}.pt"}
    source = {"path": "${oc.env:SOURCE}"}
    project.recipe("net", {"source": source, **MODEL_KEYS, "model": model, "artifacts": {"half": half}})
    env = {"WHERE": "/hunter/data", "OPTIONS": "{a: hunter2}", "KIND": "float16", "SOURCE": "net.ckpt"}
    runs = [project.doit("release", "report", "release.version=1", env=env)]
    runs += [project.weightsmith("reproduce", "releases/1", env=env)]
    assert "1 identical" in runs[-1].output and leaks(project, runs) == []
    options = project.manifest("net:half")["options"]
    assert (options["dtype"], options["file"]) == ("float16", "float16.pt")
    assert project.doit(env=env | {"OPTIONS": "{a: hunter3}"}).outcomes == {"net:half": "checked"}


def test_a_token_that_the_shell_put_into_an_override(project):
    tool_recipe(project, "--key=${project.vars.key}")
    env = {"HF_TOKEN": "hunter_0123456789abcdef"}
    run = project.doit("release", "release.version=1", f"project.vars.key={env['HF_TOKEN']}", env=env)
    assert leaks(project, [run]) == []
    assert "1 identical" in project.weightsmith("reproduce", "releases/1", env=env).output


def test_an_artifact_may_hold_a_commit_and_not_a_token(project):
    save_checkpoint(project / "net.ckpt")
    artifacts = {
        name: {"format": "safetensors", "metadata": {"a": f"${{oc.env:{name}}}"}}
        for name in ("SHA", "API_KEY")
    }
    project.recipe("net", {"source": {"path": "net.ckpt"}, "artifacts": artifacts})
    env = {"SHA": "0123456789abcdef" * 2, "API_KEY": "hunter_0123456789abcdef"}
    project.doit("release", "release.version=1", "release.include=[net:SHA]", env=env)
    assert (
        "holds the value of $API_KEY"
        in project.doit("release", "release.version=2", env=env, ok=False).output
    )


ECHOING_FORMAT = """
from weightsmith.plugin import ArtifactOptions, Format

class Options(ArtifactOptions, frozen=True):
    licence: str = ""

class Echo(Format):
    options_type, suffix = Options, ".txt"

    def write(self, materials, path):
        path.write_text(str(len(materials.weights())))
        return {"called": f"convert --licence {self.options.licence}"}

    def check(self, materials, path, details):
        return {}
"""


def test_a_plugins_key_and_its_details(weights_project):
    project = weights_project
    project.write("site/echo.py", ECHOING_FORMAT)
    project.install("site", "echo", {"echo": "echo:Echo"})
    project.recipe("net", "source: {path: net.ckpt}\nartifacts: {a: {format: echo, licence: '${oc.env:L}'}}")
    env = {"PYTHONPATH": str(project / "site"), "L": "hunter_0123456789abcdef"}
    assert leaks(project, [project.doit("release", "release.version=1", env=env)]) == []


def test_a_credential_in_an_artifacts_bytes_reaches_no_cache(project):
    save_checkpoint(project / "net.ckpt")
    project.write("conf/config.yaml", "project: {cache: {remote: shared}}")
    artifacts = {"a": {"format": "safetensors", "metadata": {"a": "${oc.env:API_KEY}"}}}
    project.recipe("net", {"source": {"path": "net.ckpt"}, "artifacts": artifacts})
    env = {"API_KEY": "hunter_0123456789abcdef"}
    runs = [project.doit(env=env), project.weightsmith("cache", "push", env=env)]
    assert "1 kept back" in runs[-1].output
    assert leaks(project, runs) == [project / "artifacts/net/a.safetensors"]


@pytest.mark.parametrize(
    ("values", "argument", "env", "members"),
    [
        (["${oc.env:WHO}"], "${each.it}", {"WHO": "hunter-two"}, {"net-WHO"}),
        (["${oc.env:MY_TOKEN}"], "none", {"MY_TOKEN": "hunter_0123456789abcdef"}, {"net-MY_TOKEN"}),
        (["${oc.env:RUN}"], "none", {"RUN": "monday"}, {"net-monday"}),
        (
            "${oc.decode:${oc.env:NETS}}",
            "${each.it}",
            {"NETS": "[resnet, convnext]"},
            {"net-resnet", "net-convnext"},
        ),
    ],
)
def test_a_members_name_holds_no_secret(project, values, argument, env, members):
    tool_recipe(project, argument, foreach={"it": values})
    run = project.doit("release", "release.version=1", env=env)
    assert set(run.outcomes) == {f"{name}:tool" for name in members} and leaks(project, [run]) == []


def test_reproduce_decodes_a_variable_again(project):
    save_checkpoint(project / "net.ckpt")
    artifacts = {"a": {"format": "safetensors", "metadata": "${oc.decode:${oc.env:TAGS}}"}}
    project.recipe("net", {"source": {"path": "net.ckpt"}, "artifacts": artifacts})
    env = {"TAGS": "{who: someone, why: testing}"}
    project.doit("release", "release.version=1", env=env)
    (project / "recipes/net.yaml").unlink()
    assert "1 identical" in project.weightsmith("reproduce", "releases/1", env=env).output
    other = project.weightsmith("reproduce", "releases/1", env={"TAGS": "{who: nobody}"}, ok=False)
    assert "came from $TAGS" in other.output


@pytest.mark.parametrize(
    ("keys", "argument"),
    [
        ({}, "${flip:${oc.env:VENDOR}}"),
        ({}, "--key=${flip:${project.vars.key}}"),
        ({}, "${flip:${own:VENDOR}}"),
        ({"foreach": {"it": [{"name": "a", "key": "${flip:${oc.env:VENDOR}}"}]}}, "-k${each.it.key}"),
    ],
)
def test_what_a_resolver_makes_of_a_variable_is_hidden_too(project, keys, argument):
    tool_recipe(project, argument, **keys)
    flip = "omegaconf.OmegaConf.register_new_resolver('flip', lambda text: text[::-1])\n"
    project.append("dodo.py", RESOLVER + flip)
    project.write("conf/config.yaml", "project: {vars: {key: '${oc.env:VENDOR}'}, cache: {remote: shared}}")
    first, second = ({"env": {"VENDOR": value[::-1]}} for value in ("hunter2", "hunter3"))
    runs = [project.doit("release", "release.version=1", **first)]
    runs += [project.weightsmith("reproduce", "releases/1", **first), project.doit(**second)]
    assert list(runs[-1].outcomes.values()) == ["built"] and leaks(project, runs) == []
