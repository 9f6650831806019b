"""Releases, verify and reproduce, through real doit and weightsmith processes."""

import hashlib
import json
import os
import shutil

import pytest

from tests.checkpoint_files import LAYERS_CODE, MODEL_CODE, MODEL_KEYS
from tests.project import Project
from tests.release.releasing import add_net, contents, make_key, manifest_of

RELEASE = ("release", "release.version=1.10", "release.archive=tar.gz")
# torch, oneDNN and MKL then take the kernels of a processor without AVX.
OLDER_CPU = {
    "ATEN_CPU_CAPABILITY": "default",
    "ONEDNN_MAX_CPU_ISA": "SSE41",
    "MKL_ENABLE_INSTRUCTIONS": "SSE4_2",
}
LATER_CLOCK = """
    import time
    now, now_ns = time.time, time.time_ns
    time.time, time.time_ns = lambda: now() + 1e8, lambda: now_ns() + 10**17
"""
DIE_ON_PUBLISHING = """
    import os, sys
    sys.addaudithook(lambda event, given: event == "os.rename" and given[1].endswith("1.10") and os._exit(9))
"""


def customized(folder, code):
    """An environment in which every Python process runs `code` first."""
    Project(folder).write("sitecustomize.py", code)
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("digits"))
    project.copy_examples("digits")
    assert "releases/1.10/" in project.doit(*RELEASE, env={"TZ": "UTC", "LC_ALL": "C.UTF-8"}).output
    return project


@pytest.mark.slow
def test_a_release_is_the_same_whoever_builds_it_wherever_and_whenever(digits, tmp_path):
    other = Project(tmp_path / "some where/else")
    other.copy_examples("digits")
    for path in other.root.rglob("*"):
        os.utime(path, (1e9, 1e9))
    make_key(tmp_path / "key.pem")
    env = customized(tmp_path / "clock", LATER_CLOCK) | {"TZ": "Pacific/Chatham", "PYTHONHASHSEED": "4321"}
    env |= {"USER": "another", "LOGNAME": "another", "HOME": str(tmp_path / "home")}
    env |= {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    umask = os.umask(0o077)
    try:
        other.doit(
            "-n", "2", *RELEASE, "project.artifacts_dir=out", f"release.sign.key={tmp_path}/key.pem", env=env
        )
    finally:
        os.umask(umask)
    ours, theirs = contents(digits / "releases"), contents(other / "releases")
    assert theirs.keys() - ours.keys() == {"1.10/model.sig", "1.10/model.pub"}
    assert "1.10.tar.gz" in ours and [name for name in ours if ours[name] != theirs[name]] == []

    arguments = ("verify", other / "releases/1.10", "--key", tmp_path / "key.pub")
    run = other.weightsmith(*arguments, cwd=tmp_path, env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in run.output.splitlines()}
    assert "model_signing.verifying" in imported and not imported & {
        "torch",
        "numpy",
        "onnx",
        "doit",
        "hydra",
    }
    assert "signed with the key that you gave" in run.output


@pytest.mark.slow
def test_the_manifest_has_the_digests_of_code_and_data(digits):
    inputs = manifest_of(digits / "releases/1.10")["models"]["digits"]["inputs"]
    recorded = {file["path"]: file["sha256"] for file in inputs["code"] + inputs["data"]}
    names = ("examples/__init__.py", "examples/digits/__init__.py", "examples/digits/heldout.npz")
    assert recorded == {name: hashlib.sha256((digits / name).read_bytes()).hexdigest() for name in names}
    assert {"torch", "onnx", "onnxruntime"} <= inputs["libraries"].keys()


@pytest.mark.slow
def test_on_another_cpu_only_what_is_not_promised_differs(digits, tmp_path):
    options = ("--project", digits.root, "--keep", "kept", "--json")
    run = digits.weightsmith("reproduce", digits / "releases/1.10", *options, cwd=tmp_path, env=OLDER_CPU)
    result = json.loads(run.output)
    assert result["reproduced"] and result["documents"] == [] and result["hash_seed"] != 0
    released, rebuilt = (
        contents(digits / "releases/1.10/digits"),
        contents(tmp_path / "kept/artifacts/digits"),
    )
    promised = [name for name in released if not name.endswith(".manifest.json") and "/debug/" not in name]
    # BatchNorm is folded with a square root whose last bit follows the CPU.
    assert {name for name in promised if released[name] != rebuilt[name]} <= {"onnx.onnx", "int8.onnx"}
    if digits.manifest("digits:tkdnn")["details"]["computed_with"]["cpu"].startswith("AVX"):
        (tkdnn,) = (each for each in result["models"][0]["artifacts"] if each["task"] == "digits:tkdnn")
        assert (
            tkdnn["verdict"] == "equivalent" and "activations differ in their last bits" in tkdnn["lines"][0]
        )


@pytest.mark.slow
def test_changed_code_is_named_with_the_node_that_it_changes(project):
    project.write("net.py", MODEL_CODE + "\nimport os\nos.environ.get('NET_MODE')\n")
    project.write("layers.py", LAYERS_CODE)
    artifacts = {"half": {"format": "torch"}, "onnx": {"format": "onnx", "exporter": "torchscript"}}
    add_net(project, artifacts=artifacts, **MODEL_KEYS)
    project.doit("release", "release.version=1", env={"NET_MODE": "hunter2"})
    project.write("layers.py", LAYERS_CODE.replace("relu", "tanh"))
    run = project.weightsmith("reproduce", "releases/1", ok=False)
    assert run.code == 1 and "identical   net:half" in run.output and "differs     net:onnx" in run.output
    assert all(text in run.output for text in ("code layers.py changed", "Relu", "Tanh", "$NET_MODE"))
    assert manifest_of(project / "releases/1")["models"]["net"]["inputs"]["environment"] == ["NET_MODE"]


def test_bytes_that_depend_on_the_hash_seed_are_caught(project):
    project.write(
        "tool.py", "import sys\nopen(sys.argv[1], 'w').write(str(set('abcdefghijklmnopqrstuvwxyz')))"
    )
    add_net(
        project,
        artifacts={"a": {"format": "command", "file": "a.txt", "run": ["python", "tool.py", "{output}"]}},
    )
    project.doit("release", "release.version=1", env={"PYTHONHASHSEED": "5"})
    assert [
        file["path"] for file in manifest_of(project / "releases/1")["models"]["net"]["inputs"]["code"]
    ] == ["tool.py"]
    run = project.weightsmith("reproduce", "releases/1", ok=False, env={"PYTHONHASHSEED": "5"})
    assert run.code == 1 and "a.txt from byte" in run.output and "loops over a set" in run.output
    assert "reproduced: 1 identical" in project.weightsmith("reproduce", "releases/1", "--hash-seed=5").output

    away = shutil.copytree(project / "releases/1", project.root.parent / "away")
    assert "--project" in project.weightsmith("reproduce", ".", cwd=away, ok=False).output
    (away / "net/a.txt").write_text("other")
    run = project.weightsmith("reproduce", away, ok=False)
    assert run.code == 2 and "changed   net/a.txt" in run.output


def test_a_killed_release_leaves_none_and_the_next_run_clears_up(project, tmp_path):
    add_net(project)
    assert project.doit(*RELEASE, ok=False, env=customized(tmp_path / "hook", DIE_ON_PUBLISHING)).code == 9
    (debris,) = os.listdir(project / "releases")
    assert debris.startswith(".tmp-")
    project.doit(*RELEASE)
    assert sorted(os.listdir(project / "releases")) == ["1.10", "1.10.tar.gz"]
    assert "is intact" in project.weightsmith("verify", "releases/1.10").output


def test_the_report_is_written_on_request_and_cleaned(project):
    add_net(project)
    assert "artifacts/report.html  1 model, 3 artifacts" in project.doit("report").output
    assert "report.html" in project.artifacts()
    project.doit("clean")
    assert project.artifacts() == {}
