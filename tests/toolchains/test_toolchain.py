import os
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.project import REPOSITORY
from tests.toolchains import tools
from tests.toolchains.pythons import bare_python, site_packages
from weightsmith.errors import WeightsmithError
from weightsmith.toolchains.toolchain import Toolchain, ToolCrashError, ToolError, UnsupportedOperatorsError


@pytest.fixture
def other(tmp_path):
    return Toolchain(str(bare_python(tmp_path / "an env")), "the tools")


def test_data_goes_there_and_back():
    strided = torch.arange(24.0).reshape(2, 3, 4).transpose(0, 2)
    data = {"tensor": strided, "scalar": torch.tensor(True), "empty": np.zeros((0, 2), "i2")}
    found = Toolchain().call("tests.toolchains.tools:echo", path=Path("a b"), **data)
    assert found.pop("path") == "a b"
    for name, array in found.items():
        np.testing.assert_array_equal(array, np.asarray(data[name]), strict=True)


def test_another_python_gets_none_of_our_packages_and_no_telemetry(other, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY / "src"))
    monkeypatch.delenv("OPENVINO_TELEMETRY_OPTOUT")
    first = other.call(tools.surroundings)
    monkeypatch.setenv("PYTHONHASHSEED", "7")
    assert first[:2] == (False, "1")
    assert other.call(tools.surroundings) == first


def test_its_versions_are_its_own(other, tmp_path):
    (site_packages(tmp_path / "an env") / "Tiny_Runtime-1.2.dist-info").mkdir()
    assert other.versions(["tiny-runtime", "torch"]) == {"tiny-runtime": "1.2", "torch": None}


def test_a_served_function_keeps_its_state_and_outlives_an_error(other):
    with other.serve(tools.counter, start=1) as add:
        assert add(5) == 3
        with pytest.raises(ToolError, match=r"^ZeroDivisionError: "):
            add(0)
        assert add(10) == 4


def test_failures_say_what_happened(other):
    with pytest.raises(WeightsmithError, match="the tools was killed by SIGKILL\n  last words"):
        other.call(tools.crash)
    with pytest.raises(WeightsmithError, match="incomplete: No module named 'no_such_runtime'"):
        other.call(tools.incomplete)
    with pytest.raises(UnsupportedOperatorsError, match="aten::sort, aten::erf"):
        other.call(tools.unsupported, words=["aten::sort", "aten::erf"])
    with pytest.raises(ToolError, match="NotImplementedError: not on this device"):
        other.call(tools.unsupported, words=["not on this device"])


def test_what_a_runtime_prints_as_it_fails_is_the_cause(other):
    with other.serve(tools.fragile) as run:
        with pytest.raises(
            ToolError, match=r"^RuntimeError: status 0x12. It printed: the axis is too long.$"
        ):
            run("raise")
        with pytest.raises(ToolCrashError, match=r"SIGABRT, after printing: \S+ the axis is too long$"):
            run("abort")


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (None, "can't be started"),
        ("exit 3", "exited with status 3"),
        ("echo Welcome; sleep 60", "not a Python"),
    ],
)
def test_what_is_no_python(tmp_path, script, message):
    if script:
        (tmp_path / "python").write_text(f"#!/bin/sh\n{script}\n")
        os.chmod(tmp_path / "python", 0o755)
    with pytest.raises(WeightsmithError, match=message):
        Toolchain(str(tmp_path / "python")).versions(["torch"])
