"""`kind: ultralytics`, with `YOLO()` on the source as the oracle."""

import onnx
import pytest
import torch
import torchvision
from ultralytics import YOLO
from ultralytics.nn import tasks
from ultralytics.utils.nms import TorchNMS

from tests.environments.vision.images import save_images
from tests.project import Project
from tests.staging import Staged
from weightsmith.errors import CheckError, WeightsmithError

NAMES = {0: "cat", 1: "it's a dög"}
HEADS = {
    "detect": (tasks.DetectionModel, [[2, 3], 1, "Detect", ["nc"]]),
    "segment": (tasks.SegmentationModel, [[2, 3], 1, "Segment", ["nc", 8, 16]]),
    "pose": (tasks.PoseModel, [[2, 3], 1, "Pose", ["nc", "kpt_shape"]]),
    "obb": (tasks.OBBModel, [[2, 3], 1, "OBB", ["nc", 1]]),
    "classify": (tasks.ClassificationModel, [-1, 1, "Classify", ["nc"]]),
}
HALF = {"format": "native", "dtype": "float16"}


@pytest.fixture(autouse=True)
def nms_without_compiled_operators(monkeypatch):
    monkeypatch.setattr(torchvision.ops, "nms", TorchNMS.nms)


def save(root, task="detect", change=lambda model: None):
    """As the trainer saves last.pt: the averaged model in float16, beside the optimizer."""
    torch.manual_seed(0)
    made, head = HEADS[task]
    backbone = [[-1, 1, "Conv", [8, 3, 2]] for _ in range(4)]
    yaml = {
        "nc": 2,
        "kpt_shape": [3, 3],
        "backbone": backbone,
        "head": [head],
        "yaml_file": f"{root}/tiny.yaml",
    }
    model = made(yaml, verbose=False)
    model.names = NAMES
    # As it is initialised, all scores are nearly equal, and rounding would decide their order.
    for layer in model.modules():
        if isinstance(layer, torch.nn.Conv2d) and layer.weight.requires_grad:
            torch.nn.init.kaiming_normal_(layer.weight)
            if layer.bias is not None:
                torch.nn.init.zeros_(layer.bias)
    change(model)
    arguments = {"task": task, "imgsz": 64, "data": str(root / "data.yaml")}
    saved = {
        "epoch": 3,
        "model": None,
        "ema": model.half(),
        "optimizer": {"state": {}},
        "train_args": arguments,
    }
    torch.save(saved, root / "last.pt")
    return save_images(root / "images")[0]


def staged(root, artifact, **options):
    recipe = {
        "source": {"path": "last.pt", "weights": "ema"},
        "kind": {"name": "ultralytics", **options},
        "samples": {"images": "images/*.png"},
        "artifacts": {"made": artifact},
    }
    return Staged(root, recipe)


def assert_predicts_as_the_source(path, root, image, **options):
    options = {"conf": 1e-6, "max_det": 3, "rect": False, "verbose": False} | options
    expected, found = (YOLO(str(file))(str(image), **options)[0] for file in (root / "last.pt", path))
    assert found.names == NAMES
    parts = [
        part
        for part in ("boxes", "masks", "keypoints", "obb", "probs")
        if getattr(expected, part) is not None
    ]
    assert parts
    for part in parts:
        assert len(getattr(expected, part).data)
        torch.testing.assert_close(
            getattr(found, part).data, getattr(expected, part).data, atol=1e-2, rtol=1e-3
        )


@pytest.mark.parametrize("task", HEADS)
@pytest.mark.parametrize("artifact", [HALF, {"format": "onnx"}], ids=["native", "onnx"])
def test_yolo_runs_it(tmp_path, task, artifact):
    image = save(tmp_path, task)
    built = staged(tmp_path, artifact)
    assert not built.warnings()
    assert_predicts_as_the_source(built.path, tmp_path, image)


@pytest.mark.parametrize("artifact", [HALF, {"format": "onnx"}], ids=["native", "onnx"])
def test_without_samples_it_is_checked_on_the_built_in_pictures(tmp_path, artifact):
    save(tmp_path)
    source = {"path": "last.pt", "weights": "ema"}
    results = Staged(
        tmp_path, {"source": source, "kind": "ultralytics", "artifacts": {"made": artifact}}
    ).check()
    assert results["outputs"]["samples"] == 8 and "warnings" not in results


def test_a_dynamic_export_takes_other_sizes(tmp_path):
    image = save(tmp_path)
    built = staged(tmp_path, {"format": "onnx"}, dynamic=True)
    assert not built.warnings()
    assert_predicts_as_the_source(built.path, tmp_path, image, imgsz=[96, 128])


def test_layers_that_were_changed_after_building_are_kept(tmp_path):
    def change(model):
        model.model[1].act, model.model[2].bn.eps = torch.nn.LeakyReLU(0.3), 0.5

    image = save(tmp_path, change=change)
    assert_predicts_as_the_source(staged(tmp_path, HALF).path, tmp_path, image)


def test_the_yaml_runs_no_code(tmp_path):
    marker = tmp_path / "ran"
    save(tmp_path, change=lambda model: model.yaml.update(activation=f"open({str(marker)!r}, 'w')"))
    with pytest.raises(WeightsmithError, match="is code"):
        staged(tmp_path, HALF)
    assert not marker.exists()


def test_the_yaml_names_only_layers(tmp_path):
    save(tmp_path, change=lambda model: model.yaml["head"].append([-1, 1, "torch_safe_load", ["other.pt"]]))
    with pytest.raises(WeightsmithError, match="no layer"):
        staged(tmp_path, HALF)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda saved: saved["model"].names.update({0: "cow"}), "names"),
        (lambda saved: saved["train_args"].update(imgsz=32), "size"),
        (lambda saved: saved["model"].model[-1].stride.mul_(2), "output0|size"),
    ],
)
def test_a_wrong_pt_fails(tmp_path, change, message):
    save(tmp_path)
    built = staged(tmp_path, HALF)
    saved = torch.load(built.path, weights_only=False)
    change(saved)
    torch.save(saved, built.path)
    with pytest.raises(CheckError, match=message):
        built.check()


def test_onnx_without_its_metadata_fails(tmp_path):
    save(tmp_path)
    built = staged(tmp_path, {"format": "onnx"})
    model = onnx.load(built.path)
    del model.metadata_props[:]
    onnx.save(model, built.path)
    with pytest.raises(CheckError, match="metadata"):
        built.check()


def test_init_and_doit_give_the_bytes_of_any_other_folder(tmp_path):
    project = Project(tmp_path / "project")
    image = save(project.root)
    project.weightsmith("init", "last.pt")
    run = project.doit()
    assert list(run.outcomes.values()) == ["built", "built"]
    assert "pickled module" not in run.output
    assert not project.doit().outcomes
    (exported,) = project.root.glob("artifacts/**/*.onnx")
    assert_predicts_as_the_source(exported, project.root, image)
    (stripped,) = project.root.glob("artifacts/**/half.pt")
    save(tmp_path)
    assert staged(tmp_path, HALF).path.read_bytes() == stripped.read_bytes()
