import pytest
import torch

from tests.checks.models import edit_weights, noise, staged, with_data
from weightsmith.checks.classes import Predictions
from weightsmith.checks.compare import match_rows
from weightsmith.errors import CheckError
from weightsmith.models.inputs import Case
from weightsmith.schema.model import ModelSpec, Output

HALF = {"dtype": "float16"}
MANY = {"dims": {"batch": 300}}
ANCHORS = {"inputs": {"x": {"shape": ["batch", 50, 8]}}}
ROWS = {"outputs": {name: {"compare": "rows"} for name in ("boxes", "scores", "labels")}}


def test_integers_are_compared_by_agreement(tmp_path):
    assert staged(tmp_path, "Tokens", HALF, **MANY).check()["outputs"]["error"] < 0.01
    damaged = edit_weights(staged(tmp_path, "Tokens", HALF, **MANY), lambda state: state["weight"].neg_())
    with pytest.raises(CheckError, match=r"share of unequal labels of (1|0\.9)"):
        damaged.check()


def test_pixels_may_be_rounded_the_other_way(tmp_path):
    assert 0 < staged(tmp_path, "Picture", {"dtype": "bfloat16"}, **MANY).check()["outputs"]["error"] < 0.01
    outputs = {"y": {"compare": "labels"}}
    with pytest.raises(CheckError, match="unequal labels"):
        staged(tmp_path, "Picture", {"dtype": "bfloat16"}, outputs=outputs, **MANY).check()


@pytest.mark.parametrize("axis", [-1, 1])
def test_scores_beside_boxes_are_measured_on_their_own(tmp_path, axis):
    def boxes(options):
        return staged(tmp_path, "BoxesBesideScores", options, {"axis": axis}, **ANCHORS)

    assert boxes({"dtype": "bfloat16"}).warnings() == {}
    pruned = {"prune": {"sparsity": 0.99, "only": ["cls.*"]}, "check": {"tolerance": 0.01}}
    assert f"channels 4 to 9 of axis {axis % 3}" in boxes(pruned).failures()["outlier"]
    exact = edit_weights(boxes({}), lambda state: state["cls.bias"].add_(0.05))
    with pytest.raises(CheckError, match=r"channels 4 to 9 .* far over the tolerance"):
        exact.check()


def test_one_sample_far_beyond_the_tolerance_is_not_lost_among_the_others(tmp_path):
    samples = noise(64, 8) * ([1] * 7 + [0])
    samples[40, 7] = 1

    def damaged(options, change):
        artifact = staged(tmp_path, "Plain", options, **with_data(tmp_path, samples))
        return edit_weights(artifact, lambda state: state["weight"][:, 7].add_(change))

    many = {"dtype": "float32", "check": {"tolerance": 1e-4}}
    assert damaged(many, 2e-4).check()["outputs"]["error"] < 1e-4
    # Alone in 64 samples it would pass: only a sample that is far beyond the tolerance counts by itself.
    samples = samples.repeat(4, 0)[:200] * 1.0
    samples[161:164, 7] = 0
    many["check"]["samples"] = 200
    with pytest.raises(CheckError, match="on sample 160"):
        damaged(many, 7e-4).check()
    assert "on sample 160" in damaged(HALF | {"check": {"samples": 200}}, 0.07).failures()["outlier"]


def test_detections_are_matched_as_rows(tmp_path):
    bfloat = {"dtype": "bfloat16"}
    with pytest.raises(CheckError, match=r"output 'output_[012]'"):
        staged(tmp_path, "Detector", bfloat, **MANY).check()
    assert staged(tmp_path, "Detector", bfloat, **MANY, **ROWS).check()["outputs"]["error"] < 0.02
    for name, message in (("score.bias", "unmatched rows"), ("box.bias", "output 'boxes'")):
        artifact = staged(tmp_path, "Detector", bfloat, **MANY, **ROWS)
        with pytest.raises(CheckError, match=message):
            edit_weights(artifact, lambda state, name=name: state[name].sub_(0.1 + (name[0] == "s"))).check()


def test_rows_are_matched_within_each_image():
    boxes = torch.arange(1.0, 25).reshape(2, 3, 4) ** 2
    found = match_rows({"y": boxes.flip(1)}, {"y": boxes}, ["y"], batch=2)["y"]
    assert found.unmatched == 0 and torch.equal(found.actual, found.expected)
    assert match_rows({"y": boxes.flip(0)}, {"y": boxes}, ["y"], batch=2)["y"].unmatched > 3


def test_a_metric_decides_also_when_lengths_differ(tmp_path):
    def pruned(**check):
        metric = {"_target_": "tests.checks.models.mean_score", "max_drop": 0.1}
        options = {"prune": {"sparsity": 0.3}, "check": {"metric": metric, **check}}
        return staged(tmp_path, "Detector", options, **MANY)

    assert "warnings" not in pruned().check()
    with pytest.raises(CheckError, match=r"has the shape.*compare: rows"):
        pruned(tolerance=9).check()


def agreement(actual, expected, input_shape, **declared):
    spec = ModelSpec("model", outputs={"y": Output(**declared)})
    case = Case({}, {"x": torch.zeros(input_shape)})
    predictions = Predictions.for_model(spec, case, {"y": expected}, None)
    predictions.add(case, actual, expected)
    return predictions.agreement()


@pytest.mark.parametrize(
    ("shape", "input_shape", "axis"),
    [
        ([2, 5], [2, 9], 1),
        ([2, 5, 8, 12], [2, 3, 16, 24], 1),
        ([2, 8, 12, 5], [2, 16, 24, 3], 3),
        ([2, 7, 5], [2, 7], 2),
        ([2, 5, 7], [2, 3, 7], 1),
    ],
)
def test_top1_finds_the_class_axis(shape, input_shape, axis):
    expected = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    # This changes the winner along every axis but the classes'.
    shifted = expected + 9 * expected.mean(axis, keepdim=True)
    assert agreement(shifted, expected, input_shape) == 1
    assert agreement(expected.flip(axis), expected, input_shape) < 0.6


def test_where_several_axes_could_hold_the_classes_the_worst_counts():
    expected = torch.randn(2, 6, 5, generator=torch.Generator().manual_seed(0))
    shifted = expected + 9 * expected.mean(2, keepdim=True)
    assert agreement(shifted, expected, [2, 99]) < 1
    assert agreement(shifted, expected, [2, 99], class_axis=-1) == 1
