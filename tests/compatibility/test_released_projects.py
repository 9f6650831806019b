"""A project that an earlier release built still opens, verifies and builds.

Each folder here is named after the commit that built it, with `doit` and `doit release release.version=1.0`.
Its state/ is the project's .weightsmith/. Never build these again: add a folder for a later release.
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

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/dodo.py"))
# Their bytes hold no result of floating-point arithmetic, so they are the same on every CPU.
EXACT = ("half.pt", "safe.safetensors", "sparse.sparse.safetensors", "m2m.pt", "bins/", "copy.", "arrays.npz")


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def old(request, tmp_path, monkeypatch):
    root = shutil.copytree(request.param, tmp_path / "project")
    (root / "state").rename(root / ".weightsmith")
    monkeypatch.setenv("PYTHONPATH", str(root / "npz_format"))
    return Project(root)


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
