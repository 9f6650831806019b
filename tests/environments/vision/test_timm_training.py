"""Checkpoints of timm's training script, with its `create_model` and `load_checkpoint` as the oracle."""

import copy
from argparse import Namespace

import onnxruntime
import pytest
import timm
import torch
import yaml
from timm.data.model_config import resolve_input_data_config
from timm.models import load_checkpoint
from timm.utils import CheckpointSaver

from tests.project import Project
from tests.staging import Staged
from weightsmith.errors import WeightsmithError
from weightsmith.scaffold.kinds import kind_recipe

# The script's defaults for the options that matter here.
DEFAULTS = {
    **dict.fromkeys(("gp", "in_chans", "img_size", "input_size", "crop_pct", "mean", "std", "bn_eps")),
    "num_classes": 5,
    "interpolation": "",
    "model_kwargs": {},
    "drop": 0.0,
    "lr": 0.1,
}


def train(root, name, created, ema=False, **options):
    """Save a run whose model the script has `created` with these arguments. Returns it as timm loads it."""
    args = Namespace(**DEFAULTS | options, model=name)
    torch.manual_seed(0)
    model = timm.create_model(name, num_classes=5, **created)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) / 50)
        averaged = copy.deepcopy(model)
        averaged.get_classifier().bias.add_(1)
    optimizer = torch.optim.SGD(model.parameters())
    saver = CheckpointSaver(model, optimizer, args, averaged if ema else None, checkpoint_dir=str(root))
    saver.save_checkpoint(0, metric=1.0)
    (root / "args.yaml").write_text(yaml.safe_dump(vars(args)))
    loaded = timm.create_model(name, num_classes=5, **created).eval()
    load_checkpoint(loaded, str(root / "model_best.pth.tar"))
    return loaded, resolve_input_data_config(loaded, vars(args))


def recipe(root):
    text = kind_recipe("r", "model_best.pth.tar", root / "model_best.pth.tar", None, root)
    return text and yaml.safe_load(text)


def staged(root, **changes):
    return Staged(root, recipe(root) | {"artifacts": {"made": {"format": "native"}}} | changes)


def assert_is_the_trained_model(folder, model, data):
    reopened = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    found = timm.data.resolve_model_data_config(reopened)
    assert yaml.safe_dump(found) == yaml.safe_dump(data)
    x = torch.randn(2, *data["input_size"])
    torch.testing.assert_close(reopened(x), model(x), atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize(
    ("name", "options", "created"),
    [
        ("test_resnet", {"gp": "max", "in_chans": 1, "img_size": 48}, {"global_pool": "max", "in_chans": 1}),
        (
            "test_efficientnet.r160_in1k",
            {
                "input_size": [3, 32, 48],
                "mean": [0.2],
                "crop_pct": 0.7,
                "bn_eps": 0.1,
                "interpolation": "box",
            },
            {"bn_eps": 0.1},
        ),
        ("test_vit", {"img_size": 32, "model_kwargs": {"depth": 1}}, {"img_size": 32, "depth": 1}),
        # As a newer script passes the size on, and as an older one doesn't.
        *(
            ("test_vit", {"img_size": 32, "model_kwargs": any_size}, any_size | size)
            for any_size in [{"dynamic_img_size": True}]
            for size in ({"img_size": 32}, {})
        ),
    ],
)
def test_the_folder_has_the_runs_arguments_and_preprocessing(tmp_path, name, options, created):
    model, data = train(tmp_path, name, created, **options)
    built = staged(tmp_path)
    assert not built.warnings()
    assert_is_the_trained_model(built.path, model, data)


def test_init_and_doit_build_the_averaged_weights_and_follow_the_arguments(tmp_path):
    project = Project(tmp_path)
    model, data = train(tmp_path, "test_resnet", {"global_pool": "max"}, ema=True, gp="max", img_size=32)
    project.weightsmith("init", "model_best.pth.tar")
    assert list(project.doit().outcomes.values()) == ["built", "built"]
    assert_is_the_trained_model(tmp_path / "artifacts/model_best/half", model, data)
    x = torch.randn(3, 3, 32, 32)
    session = onnxruntime.InferenceSession(tmp_path / "artifacts/model_best/onnx.onnx")
    torch.testing.assert_close(torch.tensor(session.run(None, {"pixel_values": x.numpy()})[0]), model(x))

    train(tmp_path, "test_resnet", {"global_pool": "max"}, ema=True, gp="max", img_size=32, lr=0.5)
    assert project.doit().outcomes == {}
    train(tmp_path, "test_resnet", {}, ema=True, img_size=32)
    assert "the training arguments" in project.weightsmith("status", ok=None).output


def test_a_run_from_a_folder_starts_from_its_config(tmp_path):
    start = timm.create_model("test_vit", depth=1, img_size=32)
    timm.models._hub.save_for_hf(start, tmp_path / "start", safe_serialization=True)
    model, data = train(tmp_path, f"local-dir:{tmp_path / 'start'}", {}, std=[0.3])
    assert recipe(tmp_path)["kind"]["files"] == ["start"]
    assert_is_the_trained_model(staged(tmp_path).path, model, data)


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"model": "forked_net"}, "none for the checkpoint's 'forked_net'"), ({"mean": [1, 2]}, "can't use")],
)
def test_arguments_that_timm_cannot_use_are_refused(tmp_path, changes, message):
    train(tmp_path, "test_resnet", {})
    written = recipe(tmp_path)
    saved = torch.load(tmp_path / "model_best.pth.tar", weights_only=False)
    vars(saved["args"]).update(changes)
    torch.save(saved | {"arch": saved["args"].model}, tmp_path / "model_best.pth.tar")
    assert (recipe(tmp_path) is None) == ("model" in changes)
    with pytest.raises(WeightsmithError, match=message):
        Staged(tmp_path, written | {"artifacts": {"made": {"format": "native"}}})
