import shutil

import numpy as np
import onnxruntime
import pytest
from PIL import Image

from tests.checks.models import edit_weights, noise, staged, with_data
from weightsmith.checks.samples import Sampling, sample_cases, spread
from weightsmith.errors import CheckError, WeightsmithError

CLASSES = np.repeat(np.arange(8), 200)
SORTED = CLASSES[:, None] + noise(1600, 8) * 0.1
HALF = {"dtype": "float16"}


@pytest.mark.parametrize("classes", [np.arange(5000) // 500, np.arange(640) % 10], ids=["sorted", "in turn"])
def test_samples_cover_every_class(classes):
    rows = spread(len(classes), 64)
    assert len(set(rows)) == 64 and set(classes[rows]) == set(range(10))


@pytest.mark.parametrize(
    ("options", "count"),
    [
        (HALF, 64),
        (HALF | {"check": {"samples": 70}}, 70),
        (HALF | {"check": {"top1": 0.5}}, 1024),
        ({"prune": {"sparsity": 0.1}, "check": {"tolerance": 9}}, 1024),
    ],
)
def test_how_many_samples_are_compared(tmp_path, options, count):
    artifact = staged(tmp_path, "Plain", options, dims={"batch": 32}, **with_data(tmp_path, SORTED))
    outputs = artifact.check()["outputs"]
    assert (outputs["samples"], outputs["real"]) == (count, True)


def test_noise_is_called_noise(tmp_path):
    outputs = staged(tmp_path, "Plain", HALF).check()["outputs"]
    assert (outputs["samples"], outputs["real"]) == (3, False)


def test_calibration_sees_the_last_classes_too(tmp_path):
    options = {"format": "onnx", "quantize": "static", "check": {"tolerance": 0.1}}
    artifact = staged(tmp_path, "Brightness", options, dims={"batch": 64}, **with_data(tmp_path, SORTED))
    artifact.check()
    (logits,) = onnxruntime.InferenceSession(artifact.path).run(None, {"x": SORTED.astype("f")})
    assert (logits.argmax(1) == CLASSES)[-200:].mean() > 0.8


def test_samples_keep_their_own_length_and_none_is_counted_twice(tmp_path):
    data = noise(5, 3, 8)
    keys = with_data(tmp_path, data, ["batch", "time", 8]) | {"dims": {"batch": 4, "time": 10}}
    artifact = staged(tmp_path, "Plain", {"prune": {"sparsity": 0.5}, "check": {"tolerance": 9}}, **keys)
    model = artifact.materials.model()
    cases = list(sample_cases(model, None, Sampling(64)))
    assert [case.rows for case in cases] == [(0, 1, 2, 3), (4,)] and cases[0].dims["time"] == 3
    weight, pruned = model.module.weight.detach().numpy(), artifact.materials.weights()["weight"].array()
    exact = data @ weight.T + model.module.bias.detach().numpy()
    expected = np.linalg.norm(data @ (pruned - weight).T) / np.linalg.norm(exact)
    assert artifact.check()["outputs"]["error"] == pytest.approx(expected, rel=1e-3)


def test_samples_that_a_static_file_stretches_vouch_for_no_loss(tmp_path):
    keys = with_data(tmp_path, noise(5, 3, 8), ["batch", "time", 8]) | {"dims": {"time": 10}}
    options = {"format": "onnx", "dynamic": False, "quantize": "dynamic", "check": {"tolerance": 9}}
    assert "repeated" in staged(tmp_path, "Plain", options, **keys).warnings()["noise-samples"]


def gated(root, labels=CLASSES, drop=0.01):
    np.save(root / "y.npy", labels)
    options = HALF | {"check": {"accuracy_drop": drop}}
    return staged(root, "Brightness", options, labels="y.npy", dims={"batch": 100}, **with_data(root, SORTED))


def test_accuracy_is_measured_against_the_labels(tmp_path):
    wrong_for_the_last = np.where(CLASSES == 7, 0, CLASSES)
    accuracy = gated(tmp_path, wrong_for_the_last).check()["accuracy"]
    assert accuracy["source"] == accuracy["artifact"] == pytest.approx(7 / 8, abs=0.002)


def test_an_accuracy_that_any_artifact_would_keep_is_a_warning(tmp_path):
    assert gated(tmp_path).warnings() == {}
    assert list(gated(tmp_path, np.random.RandomState(0).permutation(CLASSES)).warnings()) == ["weak-gate"]


def test_a_loss_of_accuracy_in_the_last_class_fails(tmp_path):
    artifact = edit_weights(gated(tmp_path), lambda state: state["fc.bias"][7:].sub_(9))
    with pytest.raises(CheckError, match=r"accuracy falls from 100.00% to 87\.\d+% on 1,?024 samples"):
        artifact.check()


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (CLASSES[1:], "1599 of them, for 1600"),
        (CLASSES + 0.5, "whole numbers"),
        (CLASSES + 1, "8 is no class of the model. Its classes are 0 to 7"),
        (np.r_[-1, -100, 255, CLASSES[3:]], "-100, -1, 255 are no class"),
        (np.r_[CLASSES[:-1], np.nan], "NaN in place of a label at index 1599"),
    ],
)
def test_labels_that_do_not_fit_are_named(tmp_path, labels, message):
    with pytest.raises(WeightsmithError, match=message):
        gated(tmp_path, labels).check()


def test_an_accuracy_needs_labels(tmp_path):
    with pytest.raises(WeightsmithError, match="needs the recipe to have `labels`"):
        staged(tmp_path, "Plain", {"check": {"accuracy_drop": 0}})


def test_folders_are_numbered_in_sorted_order(tmp_path):
    for brightness, name in enumerate(["Zebra", "ant", "bee10", "bee2", "cat", "dog", "eel", "fox"]):
        (tmp_path / "val" / name / "more").mkdir(parents=True)
        for file in ("a.png", "more/b.png"):
            Image.new("L", (8, 8), round(brightness * 255 / 7)).save(tmp_path / "val" / name / file)
    inputs = {"x": {"shape": ["batch", 3, 8, 8], "data": {"images": "val/**/*.png"}}}
    options = HALF | {"check": {"accuracy_drop": 0}}
    results = staged(
        tmp_path, "Brightness", options, inputs=inputs, call="of_images", labels="folders"
    ).check()
    assert results["accuracy"]["artifact"] == 1 and results["outputs"]["samples"] == 16
    shutil.rmtree(tmp_path / "val/ant")
    with pytest.raises(WeightsmithError, match=r"7 folders with samples .* for the model's 8 classes"):
        staged(tmp_path, "Brightness", options, inputs=inputs, call="of_images", labels="folders").check()
