import json
import shutil

import numpy as np
import pytest
import torch
from torch import nn

from tests.formats.tkdnn.exporting import Export, Net
from weightsmith.cli.main import main
from weightsmith.errors import WeightsmithError
from weightsmith.formats.tkdnn.dumps import diff_dumps, is_dump_pair, render_dump_diff


@pytest.fixture
def ours(tmp_path):
    """Its modules run in the reverse of alphabetical order."""
    torch.manual_seed(0)
    layers = {"z": nn.Conv2d(3, 4, 3), "y": nn.BatchNorm2d(4), "x": nn.ReLU(), "a": nn.Conv2d(4, 2, 1)}
    return Export(tmp_path, Net(lambda self, v: self.a(self.x(self.y(self.z(v)))), **layers)).path / "debug"


@pytest.fixture
def theirs(tmp_path, ours):
    return shutil.copytree(ours, tmp_path / "engine")


def add(path, amount, position=0):
    values = np.fromfile(path, "<f4")
    values[position] += amount
    values.tofile(path)


def test_the_first_difference_is_in_execution_order_either_way_round(ours, theirs):
    for name in ("a", "x", "output"):
        add(theirs / f"{name}.bin", 0.5, position=43)
    add(theirs / "y.bin", 0.01)
    for pair in ((ours, theirs), (theirs, ours), (ours.parent, theirs)):
        assert is_dump_pair(*pair)
        report = diff_dumps(*pair, None)
        assert (report["equal"], report["first"]["file"], report["first"]["at"]) == (
            False,
            "x.bin",
            [0, 1, 1, 1],
        )
    lines = render_dump_diff(report).splitlines()
    assert lines[0] == "first difference over 0.02: x.bin (module x)"
    assert lines[1].startswith("  1 of 144 values over the tolerance; the worst is at [0, 1, 1, 1]")
    assert lines[2:] == ["  last good: y.bin, within 0.01", "3 of 6 dumps differ"]


def test_the_tolerance_is_absolute_and_may_be_zero(ours, theirs):
    assert diff_dumps(ours, theirs, 0)["equal"]
    add(theirs / "y.bin", 0.01)
    assert diff_dumps(ours, theirs, 0.005)["first"]["file"] == "y.bin"
    assert render_dump_diff(diff_dumps(ours, theirs, None)) == (
        "6 dumps compared, all within 0.02. The largest difference is 0.01, in y.bin."
    )
    for tolerance in (-1, np.nan):
        with pytest.raises(WeightsmithError, match="tolerance must be"):
            diff_dumps(ours, theirs, tolerance)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_what_is_not_finite_equals_only_its_like(ours, theirs, value):
    add(theirs / "a.bin", value)
    report = diff_dumps(ours, theirs, 1e30)
    assert report["first"]["file"] == "a.bin"
    json.dumps(report, allow_nan=False)
    add(ours / "a.bin", value)
    assert diff_dumps(ours, theirs, 0)["equal"]


def test_a_dump_of_another_size_differs(ours, theirs):
    (theirs / "x.bin").write_bytes(bytes(6))
    assert "x.bin has 6 bytes, and float32 [1, 4, 6, 6] takes 576" in render_dump_diff(
        diff_dumps(ours, theirs)
    )


def test_dumps_that_one_side_lacks_are_listed(ours, theirs):
    (theirs / "z.bin").unlink()
    (theirs / "x.bin").rename(theirs / "relu.bin")
    report = diff_dumps(ours, theirs)
    assert (report["equal"], report["only_in_a"], report["only_in_b"]) == (
        True,
        ["z.bin", "x.bin"],
        ["relu.bin"],
    )
    assert "not compared, only in B (1): relu.bin" in render_dump_diff(report)


def test_a_fused_layer_under_its_convolutions_name_is_pointed_out(ours, theirs):
    (theirs / "y.bin").replace(theirs / "z.bin")
    assert "It matches y.bin" in render_dump_diff(diff_dumps(theirs, ours))


def test_folders_with_only_the_input_in_common_are_not_called_equal(ours, theirs):
    for path in theirs.glob("[!i]*"):
        path.unlink()
    with pytest.raises(WeightsmithError, match="no layer's dump in common"):
        diff_dumps(ours, theirs)


def test_without_an_index_the_order_is_not_guessed(tmp_path, theirs):
    copy = shutil.copytree(theirs, tmp_path / "copy")
    assert is_dump_pair(copy, theirs)
    with pytest.raises(WeightsmithError, match="order of execution"):
        diff_dumps(copy, theirs)


def test_checkpoints_are_not_dumps(tmp_path, ours):
    (tmp_path / "bins").mkdir()
    (tmp_path / "bins/input.bin").touch()
    (tmp_path / "bins/index.json").write_text('{"format": "weightsmith.bins"}')
    assert not is_dump_pair(tmp_path / "bins", tmp_path / "bins")
    assert not is_dump_pair(ours, tmp_path / "bins")
    assert not is_dump_pair(ours, ours / "input.bin")


def test_an_index_of_another_version_is_refused(ours, theirs):
    index = ours.parent / "index.json"
    index.write_text(index.read_text().replace('"version": 1', '"version": 2'))
    with pytest.raises(WeightsmithError, match="has version 2"):
        diff_dumps(ours, theirs)


def test_two_artifacts_are_compared_only_if_both_have_dumps(tmp_path, ours):
    bare = Export(tmp_path / "bare", nn.Conv2d(3, 3, 1), activations=False).path
    for pair in ((bare, ours), (ours, bare)):
        with pytest.raises(WeightsmithError, match="activations: true"):
            diff_dumps(*pair)


def test_inspect_lists_the_artifacts_layers_and_notices_a_missing_one(ours, capsys):
    assert main(["inspect", str(ours.parent)]) == 0
    *_, count, first, second = capsys.readouterr().out.splitlines()
    assert count == "2 layers with weights, 6 debug dumps"
    assert first.split()[:4] == ["layers/z.bin", "Conv2d", "+", "BatchNorm"]
    assert second.split()[:2] == ["layers/a.bin", "Conv2d"] and "BatchNorm" not in second
    (ours.parent / "layers/a.bin").unlink()
    assert main(["inspect", str(ours.parent)]) == 2
    assert "lacks layers/a.bin" in capsys.readouterr().err
