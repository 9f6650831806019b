"""A project that an earlier release built still opens, verifies and builds.

Each folder here is named after the commit that built it, with `doit` and `doit release release.version=1.0`.
Its state/ is the project's .weightsmith/, less the files that name the machine. Never
build these again: add a folder for a later release.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

import weightsmith
from tests.project import Project
from tests.release.releasing import reseal
from weightsmith.engine.project.project import Project as OpenedProject
from weightsmith.release.assemble.documents import documents
from weightsmith.release.manifest import read_release
from weightsmith.release.reproduce.plans import RebuildPlanner

# Their bytes hold no result of floating-point arithmetic, so they are the same on every CPU.
EXACT = ("half.pt", "safe.safetensors", "sparse.sparse.safetensors", "m2m.pt", "bins/", "copy.", "arrays.npz")


def released(commit, plugins, tmp_path, monkeypatch):
    root = shutil.copytree(Path(__file__).with_name(commit), tmp_path / "project")
    (root / "state").rename(root / ".weightsmith")
    monkeypatch.setenv("PYTHONPATH", str(root / plugins))
    return Project(root)


@pytest.fixture
def old(tmp_path, monkeypatch):
    """Version 0.1, with each of its formats and one from a plugin."""
    return released("c677ff1", "npz_format", tmp_path, monkeypatch)


@pytest.fixture
def with_kinds(tmp_path, monkeypatch):
    """Version 0.2, with a kind and a runtime of ours, and one of each from a plugin."""
    return released("e84fd08", "plugins", tmp_path, monkeypatch)


def test_its_artifacts_cache_and_release_open(old):
    source = torch.load(old / "net.ckpt")["state_dict"]
    for file in ("half.pt", "safe.safetensors", "bins", "arrays.npz", "sparse.sparse.safetensors"):
        weights = weightsmith.load(old / "artifacts/net" / file)
        assert weights.keys() == source.keys()
        torch.testing.assert_close(weights["head.bias"].float(), source["head.bias"], atol=1e-3, rtol=0)
    assert "block-Conv2d" in old.weightsmith("inspect", "artifacts/net/tkdnn", "--json").output
    assert "logits" in old.weightsmith("inspect", "artifacts/net/int8.onnx").output
    old.weightsmith("verify", "releases/1.0")
    # Pruning drops every entry that it can't read.
    old.weightsmith("cache", "prune")
    assert "10 results" in old.weightsmith("cache", "info").output


def test_its_records_and_manifests_are_understood(old):
    statuses = json.loads(old.weightsmith("status", "--json").output)
    assert len(statuses) == 10
    assert not [each for each in statuses if "record" in each["reason"] or "first build" in each["reason"]]
    shutil.rmtree(old / ".weightsmith")
    old.doit("clean")
    assert old.artifacts() == {}


def test_it_builds_the_same_artifacts(old):
    before = old.artifacts()
    old.doit()
    after = old.artifacts()
    assert after.keys() == before.keys()
    for name in before:
        if name.removeprefix("net/").startswith(EXACT) and not name.endswith(".manifest.json"):
            assert after[name] == before[name], name
    image = {"image": np.full((2, 1, 4, 4), 0.5, np.float32)}
    for name, tolerance in (("net/onnx.onnx", 1e-6), ("net/int8.onnx", 0.05)):
        was, now = (
            onnxruntime.InferenceSession(files[name]).run(["logits"], image) for files in (before, after)
        )
        np.testing.assert_allclose(now, was, atol=tolerance)
    assert old.doit().outcomes == {}


def test_its_release_is_reproduced(old):
    report = json.loads(old.weightsmith("reproduce", "releases/1.0", "--json", ok=None).output)
    verdicts = {each["task"]: each["verdict"] for each in report["models"][0]["artifacts"]}
    for name in ("half", "safe", "sparse", "m2m", "bins", "copy", "arrays", "onnx"):
        assert verdicts[f"net:{name}"] == "identical", report
    # Its activations are signed, as they then were by default. Another CPU may round their scales otherwise.
    assert verdicts["net:int8"] in ("identical", "equivalent"), report


@pytest.mark.slow
def test_a_file_of_the_removed_quantizer_names_the_version_that_reproduces_it(old):
    def make_dynamic(manifest):
        manifest["models"]["net"]["recipe"]["artifacts"]["int8"]["quantize"] = "dynamic"

    reseal(old / "releases/1.0", make_dynamic)
    output = old.weightsmith("reproduce", "releases/1.0", ok=False).output
    assert "failed      net:int8" in output and "identical   net:onnx" in output
    assert "onnxruntime's dynamic quantizer" in output and "Reproduce it with Weightsmith 0.1.0." in output


@pytest.mark.parametrize("quantizer", [None, "weightsmith", "onnxruntime"])
def test_a_recorded_choice_of_quantizer_is_understood(with_kinds, tmp_path, quantizer):
    folder = with_kinds / "releases/1.0"
    release = read_release(folder)
    release.models["bert"].recipe["artifacts"]["onnx"] |= {"quantize": "dynamic", "quantizer": quantizer}
    planner = RebuildPlanner(release, folder, OpenedProject(with_kinds.root), [])
    plans, unsupported = planner.plan("bert", tmp_path / "rebuilt")
    assert "bert:onnx" in [plan.task for plan in plans]
    if quantizer == "onnxruntime":
        assert unsupported.keys() == {"onnx"} and "with Weightsmith 0.2.0" in unsupported["onnx"]
    else:
        assert unsupported == {}


def test_the_card_and_the_report_can_be_made_from_an_old_release(old):
    folder = old / "releases/1.0"
    contents = documents(read_release(folder), folder)
    assert b"static int8" in contents["README.md"] and b"static int8" in contents["report.html"]


def test_what_a_kind_and_a_runtime_stored_opens(with_kinds):
    old = with_kinds
    source, half = (weightsmith.load(old / folder) for folder in ("bert", "artifacts/bert/half"))
    torch.testing.assert_close(half, {name: tensor.half() for name, tensor in source.items()})
    signature = old.weightsmith("inspect", "artifacts/tagger/script/model.torchscript").output
    assert "features" in signature and "scores" in signature
    old.weightsmith("verify", "releases/1.0")
    old.weightsmith("cache", "prune")
    assert "7 results" in old.weightsmith("cache", "info").output
    reasons = [each["reason"] for each in json.loads(old.weightsmith("status", "--json").output)]
    assert len(reasons) == 7 and not [each for each in reasons if "record" in each or "first build" in each]
    shutil.rmtree(old / ".weightsmith")
    old.doit("clean")
    assert old.artifacts() == {}


@pytest.mark.slow
def test_a_kind_and_a_runtime_build_the_same_artifacts_and_reproduce_them(with_kinds):
    old, before = with_kinds, with_kinds.artifacts()
    old.doit()
    after = old.artifacts()
    assert after.keys() == before.keys()
    for name in before:
        if "/half/" in name or name.endswith(("safe.safetensors", "packed.bin")):
            assert after[name] == before[name], name
    features = {"features": np.ones((2, 4), np.float32)}
    was, now = (
        onnxruntime.InferenceSession(files["tagger/ort/model.ort"]).run(None, features)
        for files in (before, after)
    )
    np.testing.assert_allclose(now, was, atol=1e-6)
    assert old.doit().outcomes == {}
    report = json.loads(old.weightsmith("reproduce", "releases/1.0", "--json", ok=None).output)
    verdicts = {each["task"]: each["verdict"] for model in report["models"] for each in model["artifacts"]}
    for task in ("bert:half", "tagger:half", "tagger:safe", "tagger:packed"):
        assert verdicts[task] == "identical", report
    assert "failed" not in verdicts.values(), report
