"""A new format becomes known to inspect and diff through its viewer alone."""

import json

import numpy as np
import pytest
import torch

from weightsmith.errors import WeightsmithError
from weightsmith.formats import registry
from weightsmith.formats.base import Format
from weightsmith.formats.viewer import Contents, Viewer
from weightsmith.inspection.diff import diff, render_diff
from weightsmith.inspection.inspect import inspect, render_inspection
from weightsmith.release.overview import ShownArtifact
from weightsmith.tensors.dtypes import FLOAT32
from weightsmith.tensors.tensor import StreamTensor
from weightsmith.tensors.weights import Weights


class ToyViewer(Viewer):
    title = "a toy model"

    def recognizes(self, path):
        return path.read_bytes().startswith(b"TOY")

    def contents(self, path):
        data = json.loads(path.read_bytes()[3:])
        values = np.float32(data["w"])
        weights = Weights({"w": StreamTensor(FLOAT32, values.shape, lambda: iter([values]))})
        beside = [path.with_name(name) for name in data["beside"]]
        return Contents({"inputs": data["inputs"]}, weights, data["graph"], beside)

    def steps(self, options, details):
        return [f"level {details['level']}"]


class ToyFormat(Format):
    viewer = ToyViewer


@pytest.fixture
def toy(tmp_path, monkeypatch):
    plugins = {"broken": ("no_such_module:Format", ""), "toy": (f"{__name__}:ToyFormat", "")}
    monkeypatch.setattr(registry.FORMATS, "_installed", plugins)
    monkeypatch.setattr(registry.FORMATS, "_classes", {})

    def save(name, **changes):
        data = {"inputs": ["x\x1b", "y"], "w": [0, 1], "graph": "add", "beside": []} | changes
        (tmp_path / name).write_text("TOY" + json.dumps(data))
        return tmp_path / name

    return save


def test_inspect_shows_the_properties_and_the_tensors(toy):
    report = json.loads(json.dumps(inspect(toy("a"), stats=True)))
    assert (report["kind"], report["tensors"][0]["zeros"]) == ("toy", 1)
    text = render_inspection(report)
    assert all(
        part in text for part in ("a: a toy model", r"inputs  x\x1b, y", "w  float32  [2]", "50.0% zeros")
    )


@pytest.mark.parametrize(
    ("both", "changes", "equal", "said"),
    [
        ({}, {"comment": "x"}, True, "Equal."),
        ({}, {"w": [0, 1.001]}, True, "1 of 2 differ"),
        ({}, {"w": [0, 2]}, False, "1 of 2 differ"),
        ({}, {"inputs": ["z"]}, False, "y -> z"),
        ({}, {"graph": "mul"}, False, "their graphs differ"),
        ({"graph": None}, {}, True, "Equal."),
        ({"graph": None}, {"comment": "x"}, False, "their bytes differ"),
    ],
)
def test_diff_calls_equal_only_what_it_can_vouch_for(toy, both, changes, equal, said):
    report = diff(toy("a", **both), toy("b", **both, **changes), tolerance=0.01)
    assert report["equal"] == equal and said in render_diff(report)


def test_what_cannot_be_read_or_compared_gets_a_message(toy, tmp_path):
    torch.save({"w": torch.ones(2)}, tmp_path / "a.pt")
    with pytest.raises(WeightsmithError, match="a is a toy model: it has no places"):
        inspect(toy("a"), place="model")
    assert inspect(tmp_path / "a.pt")["kind"] == "checkpoint"
    with pytest.raises(WeightsmithError, match=r"a is a toy model and .*a\.pt is not"):
        diff(tmp_path / "a.pt", toy("a"))
    with pytest.raises(WeightsmithError, match="gone does not exist"):
        diff(toy("a"), tmp_path / "gone")
    with pytest.raises(WeightsmithError, match=r"needs a\.data beside it"):
        inspect(toy("a", beside=["a.data"]))
    (tmp_path / "cut").write_text("TOY{")
    with pytest.raises(WeightsmithError, match="cut looks like a toy model, but can't be read"):
        inspect(tmp_path / "cut")


def test_the_report_asks_the_format_what_it_did(toy):
    artifact = ShownArtifact("a", {"format": "toy", "dtype": "float16"}, {"details": {"level": 3}}, [])
    assert artifact.steps == ["float16", "level 3"]
