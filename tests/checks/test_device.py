"""project.device, on a stand-in for a GPU. tests/e2e/test_large.py has a test for a real one."""

import json
import subprocess
import sys

import onnxruntime
import pytest

from tests.checks.models import staged
from tests.project import REPOSITORY
from weightsmith.formats.onnx.runtime import open_session


@pytest.mark.slow
def test_checks_run_on_the_device_and_the_bytes_stay(tmp_path):
    subprocess.run([sys.executable, "-m", "tests.checks.other_device", tmp_path], cwd=REPOSITORY, check=True)
    results = json.loads((tmp_path / "results.json").read_text())
    for by_place in results.values():
        for found in by_place.values():
            assert found["bytes"] == by_place["cpu"]["bytes"]
            assert found["error"] == pytest.approx(by_place["cpu"]["error"], rel=0.1, abs=1e-6)
    for place in ("whole", "streamed"):
        assert results["weights"][place]["devices"] == ["privateuseone"]
        assert results["onnx"][place]["devices"] == ["cpu", "privateuseone"]


@pytest.mark.parametrize("has_cuda", [True, False])
def test_onnxruntime_gets_the_gpu_if_it_can_use_one(tmp_path, monkeypatch, has_cuda):
    path = staged(tmp_path, "Plain", {"format": "onnx"}).path
    available = ["CUDAExecutionProvider"] * has_cuda + ["CPUExecutionProvider"]
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: available)
    monkeypatch.setattr(onnxruntime, "InferenceSession", lambda *_, providers: providers)
    cuda = ("CUDAExecutionProvider", {"device_id": 1, "use_tf32": 0})
    assert open_session(path, 1, device="cuda:1") == [cuda] * has_cuda + ["CPUExecutionProvider"]
