"""`kind: timm`, with timm's own loader and preprocessing as the oracle."""

import json

import onnxruntime
import pytest
import timm
import torch
import yaml
from PIL import Image
from safetensors.torch import load_file, save_file

from tests.environments.vision.images import save_images
from tests.project import Project
from tests.release.cards import run_staged
from tests.staging import Staged
from weightsmith.checkpoints.find import find_weights
from weightsmith.errors import CheckError, WeightsmithError
from weightsmith.scaffold.kinds import kind_recipe

DATA = {"input_size": [3, 32, 32], "mean": [0.1, 0.2, 0.3], "std": [0.5, 0.4, 0.3], "crop_pct": 0.8}


def save(root, architecture="test_resnet", classes=4, **arguments):
    torch.manual_seed(0)
    model = timm.create_model(architecture, num_classes=classes, **arguments).eval()
    (root / "model").mkdir()
    save_file(model.state_dict(), root / "model/model.safetensors")
    config = {"architecture": architecture, "num_classes": classes, "model_args": arguments}
    (root / "model/config.json").write_text(json.dumps(config | {"pretrained_cfg": DATA}))
    save_images(root / "images")
    return model


def staged(root, artifact, kind="timm"):
    recipe = {"source": {"path": "model"}, "kind": kind, "samples": {"images": "images/*.png"}}
    return Staged(root, recipe | {"artifacts": {"made": artifact}})


def test_init_knows_the_folder(tmp_path):
    save(tmp_path)
    assert "kind: timm\n" in kind_recipe("model", "model", tmp_path / "model", None, tmp_path)


@pytest.mark.parametrize(("architecture", "arguments"), [("test_resnet", {}), ("test_vit", {"img_size": 32})])
def test_timm_reopens_the_folder_and_onnx_agrees(tmp_path, architecture, arguments):
    model = save(tmp_path, architecture, **arguments)
    half, onnx = (
        staged(tmp_path, {"format": "native", "dtype": "float16"}),
        staged(tmp_path, {"format": "onnx"}),
    )
    assert not half.warnings()
    assert not onnx.warnings()
    loaded = run_staged(half)
    reopened, transform = loaded["model"], loaded["transform"]
    x = transform(Image.open(tmp_path / "images/1.png"))[None]
    torch.testing.assert_close(reopened(x), model(x), atol=5e-3, rtol=5e-3)
    (logits,) = onnxruntime.InferenceSession(onnx.path).run(["logits"], {"pixel_values": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(logits), model(x), atol=1e-4, rtol=1e-4)
    samples = onnx.materials.kind().batches(lambda: reopened, onnx.job.spec)
    assert torch.equal(samples.make([1], {"pixel_values": (1, 3, 32, 32)})["pixel_values"], x)


def test_a_wrong_folder_fails(tmp_path):
    save(tmp_path)
    built = staged(tmp_path, {"format": "native"})
    config = built.path / "config.json"
    config.write_text(config.read_text().replace("0.8", "0.9"))
    with pytest.raises(CheckError, match=r"config\.json"):
        built.check()
    with pytest.raises(CheckError, match="timm can't open it"):
        staged(tmp_path, {"format": "native", "drop": ["fc.bias"]}).check()


def test_loading_is_strict_and_the_config_can_be_corrected(tmp_path):
    save(tmp_path)
    weights = load_file(tmp_path / "model/model.safetensors")
    weights |= {name: weights[name][:2].clone() for name in ("fc.weight", "fc.bias")}
    save_file(weights, tmp_path / "model/model.safetensors")
    with pytest.raises(WeightsmithError, match=r"fc\.weight"):
        staged(tmp_path, {"format": "native"}).check()
    built = staged(tmp_path, {"format": "native"}, {"name": "timm", "config": {"num_classes": 2}})
    built.check()
    assert timm.create_model(f"local-dir:{built.path}", pretrained=True).num_classes == 2
    with pytest.raises(WeightsmithError, match="no architecture 'resnot'"):
        staged(tmp_path, {"format": "onnx"}, {"name": "timm", "config": {"architecture": "resnot"}})


def save_as_old_swin(root, change=lambda state: None):
    """With the buffers and the names of an older timm, in a trainer's checkpoint. Returns the model."""
    sizes = {"img_size": 32, "window_size": 4, "embed_dim": 8, "depths": [2, 1], "num_heads": [2, 2]}
    model = save(root, "swin_tiny_patch4_window7_224", **sizes)
    state = {
        name.replace("layers.1.downsample", "layers.0.downsample").replace("head.fc.", "head."): tensor
        for name, tensor in (model.state_dict() | dict(model.named_buffers())).items()
    }
    change(state)
    (root / "model/model.safetensors").unlink()
    torch.save({"student": state, "teacher": {"w": torch.ones(1)}}, root / "model/net.pt")
    return model


def staged_student(root, artifact):
    source = {"path": "model/net.pt", "weights": "student"}
    return Staged(root, {"source": source, "kind": "timm", "artifacts": {"made": artifact}})


def test_timms_filter_is_applied_to_weights_that_it_would_not_find_by_itself(tmp_path):
    model, x = save_as_old_swin(tmp_path), torch.randn(2, 3, 32, 32)
    assert staged_student(tmp_path, {"format": "safetensors", "dtype": "float16"}).check()["outputs"]
    half = staged_student(tmp_path, {"format": "native", "dtype": "float16"})
    assert not half.warnings()
    assert torch.equal(half.materials.model().module(x), model(x))
    reopened = timm.create_model(f"local-dir:{half.path}", pretrained=True).eval()
    torch.testing.assert_close(reopened(x), model(x), atol=5e-3, rtol=5e-3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("norm.bias"), r"missing from the checkpoint \(1 tensor\): norm\.bias\n"),
        (lambda state: state.update(extra=torch.ones(1)), r"unexpected by the model \(1 tensor\): extra\n"),
        (lambda state: state.update({"norm.bias": torch.ones(3)}), r"norm\.bias is \[3\]"),
    ],
)
def test_what_the_filter_leaves_wrong_fails(tmp_path, change, message):
    save_as_old_swin(tmp_path, change)
    with pytest.raises(WeightsmithError, match=message):
        staged_student(tmp_path, {"format": "native"}).check()


def test_the_reference_is_timms_own_reading_of_the_file(tmp_path, monkeypatch):
    save(tmp_path)
    assert staged(tmp_path, {"format": "safetensors"}).materials.kind().open_source()

    def with_misread_weights(*arguments, **options):
        place, weights = find_weights(*arguments, **options)
        return place, weights.with_tensors(dict(weights) | {"bn1.bias": weights["bn1.weight"]})

    monkeypatch.setattr("weightsmith.transforms.source.find_weights", with_misread_weights)
    with pytest.raises(CheckError, match="output"):
        staged(tmp_path, {"format": "native"}).check()


def test_timms_reading_does_not_tie_an_artifact_to_the_files_place(tmp_path):
    save(tmp_path)
    project = Project(tmp_path)
    project.recipe("r", "source: {path: model}\nkind: timm\nartifacts: {copy: {format: native}}")
    project.doit()
    (tmp_path / "model/model.safetensors").rename(tmp_path / "model/moved.safetensors")
    assert "built" not in project.doit("r.source.path=model/moved.safetensors").outcomes.values()


def test_a_head_that_timm_would_leave_random_is_loaded(tmp_path):
    model = save(tmp_path)
    config = {"architecture": "test_resnet", "model_args": {"num_classes": 4}}
    (tmp_path / "model/config.json").write_text(
        json.dumps(config | {"pretrained_cfg": DATA | {"classifier": "fc"}})
    )
    reference = staged(tmp_path, {"format": "safetensors"}).materials.model().module
    assert torch.equal(reference.fc.weight, model.fc.weight)


def test_an_architecture_that_changes_when_it_is_pretrained_is_the_same_for_every_artifact(tmp_path):
    save(tmp_path, "fbnetc_100")
    kind = staged(tmp_path, {"format": "safetensors"}).materials.kind()
    assert kind.build().bn1.eps == kind.open_source().module.bn1.eps


def test_init_leaves_out_plain_entries_that_the_folder_cannot_hold(tmp_path):
    model = save(tmp_path)
    torch.save({"model": model.state_dict() | {"sizes[0]": [1, 2]}}, tmp_path / "model/net.pt")
    recipe = yaml.safe_load(kind_recipe("r", "model/net.pt", tmp_path / "model/net.pt", None, tmp_path))
    built = Staged(tmp_path, recipe | {"artifacts": {"half": recipe["artifacts"]["half"]}})
    assert not built.failures()
    assert not built.materials.weights().extras
