"""`kind: ultralytics`, with `YOLO()` on the source as the oracle."""

import zipfile

import cv2
import numpy as np
import onnx
import pytest
import torch
import torchvision
import yaml
from torchvision import transforms as T
from torchvision.transforms import v2
from ultralytics import YOLO
from ultralytics.data import augment
from ultralytics.nn import tasks
from ultralytics.nn.autobackend import AutoBackend
from ultralytics.nn.backends.base import BaseBackend
from ultralytics.utils.nms import TorchNMS

from tests.environments.vision.images import save_images
from tests.project import Project
from tests.release.cards import run_staged
from tests.staging import Staged
from weightsmith.errors import CheckError, WeightsmithError
from weightsmith.formats.runtime.kind_files import append_as_archive, require_texts, write_in_folder
from weightsmith.recipes.recipe import read_recipe
from weightsmith.scaffold.kinds import kind_recipe

NAMES = {0: "cat", 1: "it's a dög"}
HEADS = {
    "detect": (tasks.DetectionModel, [[2, 3], 1, "Detect", ["nc"]]),
    "segment": (tasks.SegmentationModel, [[2, 3], 1, "Segment", ["nc", 8, 16]]),
    "pose": (tasks.PoseModel, [[2, 3], 1, "Pose", ["nc", "kpt_shape"]]),
    "obb": (tasks.OBBModel, [[2, 3], 1, "OBB", ["nc", 1]]),
    "classify": (tasks.ClassificationModel, [-1, 1, "Classify", ["nc"]]),
}
HALF = {"format": "native", "dtype": "float16"}
ONNX = {"format": "onnx"}
TORCHSCRIPT = {"format": "torchscript"}
NORMALIZE = T.Normalize([0.5, 0.4, 0.3], [0.2, 0.3, 0.25])


@pytest.fixture(autouse=True)
def nms_without_compiled_operators(monkeypatch):
    monkeypatch.setattr(torchvision.ops, "nms", TorchNMS.nms)


def save(root, task="detect", change=lambda model: None, channels=3):
    """As the trainer saves last.pt: the averaged model in float16, beside the optimizer."""
    torch.manual_seed(0)
    made, head = HEADS[task]
    backbone = [[-1, 1, "Conv", [8, 3, 2]] for _ in range(4)]
    layers = {
        "nc": 2,
        "kpt_shape": [3, 3],
        "backbone": backbone,
        "head": [head],
        "yaml_file": f"{root}/tiny.yaml",
    }
    model = made(layers, ch=channels, verbose=False)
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
@pytest.mark.parametrize("artifact", [HALF, ONNX, TORCHSCRIPT], ids=["native", "onnx", "torchscript"])
def test_yolo_runs_it(tmp_path, task, artifact):
    image = save(tmp_path, task)
    built = staged(tmp_path, artifact)
    assert not built.warnings()
    assert_predicts_as_the_source(built.path, tmp_path, image)
    if artifact is HALF:
        assert run_staged(built)["model"].names == NAMES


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


def test_yolo_runs_a_float16_torchscript_file(tmp_path):
    image = save(tmp_path, "classify")
    built = staged(tmp_path, TORCHSCRIPT | {"dtype": "float16"})
    assert_predicts_as_the_source(built.path, tmp_path, image)


def test_the_metadata_has_the_sizes_that_the_file_fixes(tmp_path):
    image = save(tmp_path)
    built = staged(tmp_path, ONNX | {"dynamic": False}, dynamic=True)
    assert_predicts_as_the_source(built.path, tmp_path, image)


def test_torchscript_with_other_metadata_fails(tmp_path):
    save(tmp_path)
    built = staged(tmp_path, TORCHSCRIPT)
    with zipfile.ZipFile(built.path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(built.path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content.replace(b'"cat"', b'"cow"'))
    with pytest.raises(CheckError, match=r"metadata in config\.txt"):
        built.check()


def test_folders_have_the_names_by_which_yolo_picks_a_runtime(tmp_path):
    artifacts = {name: {"format": name} for name in ("openvino", "ncnn", "executorch", "litert")}
    recipe = {"source": {"path": "last.pt"}, "kind": "ultralytics", "artifacts": artifacts}
    for name, job in read_recipe("r", recipe, "r.yaml", tmp_path).jobs.items():
        assert AutoBackend._model_type(job.file) == name


@pytest.mark.parametrize("name", ["openvino", "litert"])
def test_yolo_reads_the_metadata_where_a_runtime_puts_it(tmp_path, name):
    """These toolchains are in another environment, so a few bytes stand for their files."""
    save(tmp_path, "pose")
    built = staged(tmp_path, TORCHSCRIPT)
    module, spec = built.materials.model().module, built.format.job.spec
    files = built.materials.kind().export_files(name, lambda: module, spec)
    path = tmp_path / "made.tflite"
    path.write_bytes(b"flatbuffer")
    place = path if name == "litert" else tmp_path
    with pytest.raises(CheckError, match="lacks the model's metadata"):
        require_texts(files, place)
    (append_as_archive if name == "litert" else write_in_folder)(files, place)
    require_texts(files, place)
    metadata = BaseBackend.read_metadata(place)
    assert (metadata["task"], metadata["imgsz"], metadata["kpt_shape"]) == ("pose", [64, 64], [3, 3])
    assert list(metadata["names"].values()) == list(NAMES.values())
    assert path.read_bytes().startswith(b"flatbuffer")


def save_classifier(root, transforms):
    def change(model):
        model.transforms = transforms
        # So that the probabilities depend more on the picture.
        model.model[-1].linear.weight.data *= 8

    return save(root, "classify", change)


def assert_differs_without_transforms(root, image):
    """So that a test of the transforms can fail."""
    model = YOLO(str(root / "last.pt"))
    with_them = YOLO(str(root / "last.pt"))(str(image), verbose=False)[0].probs.data
    del model.model.transforms
    assert (model(str(image), verbose=False)[0].probs.data - with_them).abs().max() > 0.02


@pytest.mark.parametrize(
    "transforms",
    [
        augment.classify_transforms(64, mean=(0.5, 0.4, 0.3), std=(0.2, 0.3, 0.25)),
        # YOLO() ignores these, since they start with another size.
        T.Compose([T.Resize(80), T.CenterCrop(64), T.ToTensor(), NORMALIZE]),
    ],
)
def test_a_classifiers_export_normalizes_where_yolo_does_for_the_source(tmp_path, transforms):
    image = save_classifier(tmp_path, transforms)
    if transforms.transforms[0].size == 64:
        assert_differs_without_transforms(tmp_path, image)
    for artifact in (HALF, ONNX):
        built = staged(tmp_path, artifact)
        assert not built.warnings()
        assert_predicts_as_the_source(built.path, tmp_path, image)


@pytest.mark.parametrize(
    "transforms",
    [
        T.Compose([T.Resize((64, 64)), T.ToTensor(), NORMALIZE]),
        T.Compose([augment.CenterCrop(64), augment.ToTensor(), NORMALIZE]),
        v2.Compose([v2.Resize((64, 64)), v2.ToImage(), v2.ToDtype(torch.float32, scale=True), NORMALIZE]),
    ],
    ids=["stretched", "of older versions", "v2"],
)
def test_another_framing_stays_in_the_pt_and_is_refused_for_an_export(tmp_path, transforms):
    image = save_classifier(tmp_path, transforms)
    assert_differs_without_transforms(tmp_path, image)
    built = staged(tmp_path, HALF)
    built.check()
    assert_predicts_as_the_source(built.path, tmp_path, image)
    with pytest.raises(WeightsmithError, match=r"make another picture.*check_transforms: false"):
        staged(tmp_path, TORCHSCRIPT)
    assert staged(tmp_path, TORCHSCRIPT, check_transforms=False).check()
    recipe = yaml.safe_load(kind_recipe("r", "last.pt", tmp_path / "last.pt", None, tmp_path))
    assert recipe["artifacts"] == {"half": HALF}


class OwnTransform:
    pass


@pytest.mark.parametrize("step", [OwnTransform(), T.Lambda(print)], ids=["class", "function"])
def test_transforms_with_code_are_refused(tmp_path, step):
    save_classifier(tmp_path, T.Compose([step, T.ToTensor()]))
    for artifact in (HALF, ONNX):
        with pytest.raises(WeightsmithError, match=r"(OwnTransform|print)', which can't be rebuilt"):
            staged(tmp_path, artifact)
    assert staged(tmp_path, HALF, check_transforms=False).check()


@pytest.mark.parametrize(("task", "channels"), [("detect", 4), ("classify", 1), ("classify", 2)])
def test_any_number_of_channels(tmp_path, task, channels):
    save(tmp_path, task, channels=channels)
    recipe = {"source": {"path": "last.pt", "weights": "ema"}, "kind": "ultralytics"}
    assert Staged(tmp_path, recipe | {"artifacts": {"made": HALF}}).check()["outputs"]["samples"] == 8


def test_samples_with_many_channels_are_read_as_yolo_reads_them(tmp_path):
    save(tmp_path, channels=5)
    with pytest.raises(WeightsmithError, match=r"takes 5 channels, and images/0\.png has 3"):
        staged(tmp_path, ONNX)
    pages = np.random.default_rng(0).integers(0, 256, (5, 64, 64), np.uint8)
    cv2.imwritemulti(str(tmp_path / "bands.tiff"), list(pages))
    recipe = {"source": {"path": "last.pt", "weights": "ema"}, "kind": "ultralytics"}
    built = Staged(tmp_path, recipe | {"samples": {"images": "*.tiff"}, "artifacts": {"made": ONNX}})
    batches = built.materials.kind().batches(None, built.job.spec)
    assert torch.equal(batches.make([0], {"images": (1, 5, 64, 64)})["images"][0], torch.tensor(pages) / 255)
    assert_predicts_as_the_source(built.path, tmp_path, tmp_path / "bands.tiff")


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


def test_a_pt_without_its_transforms_fails(tmp_path):
    save_classifier(tmp_path, augment.classify_transforms(64))
    built = staged(tmp_path, HALF)
    saved = torch.load(built.path, weights_only=False)
    del saved["model"].transforms
    torch.save(saved, built.path)
    with pytest.raises(CheckError, match="it has transforms None"):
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
