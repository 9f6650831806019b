"""The ONNX examples, built by doit."""

import json
import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from examples.pose import PoseNet
from tests.project import Project


def ports(values):
    return [(value.name, value.shape) for value in values]


def test_pose_is_what_npu_toolchains_ask_for(project):
    project.copy_examples("pose")
    project.doit("pose")
    path = project / "artifacts/pose/onnx.onnx"
    assert [each.version for each in onnx.load(path).opset_import] == [11]
    session = onnxruntime.InferenceSession(path)
    assert ports(session.get_inputs()) == [("preact.conv1", [32, 3, 256, 192])]
    assert ports(session.get_outputs()) == [("conv_out", [32, 17, 64, 48])]
    model = torch.nn.DataParallel(PoseNet()).eval()
    model.load_state_dict(torch.load(project / "examples/pose/pose.pth"))
    image = torch.rand(32, 3, 256, 192)
    with torch.no_grad():
        expected = model.module(image)
    np.testing.assert_allclose(session.run(None, {"preact.conv1": image.numpy()})[0], expected, atol=1e-4)


@pytest.mark.slow
def test_style_keeps_emap_last_and_gives_the_same_bytes_anywhere(project, tmp_path):
    project.copy_examples("style")
    recipe = project / "recipes/style.yaml"
    recipe.write_text(
        recipe.read_text()
        + "  dynamo: {format: onnx, exporter: dynamo, simplify: true, metadata: {b: x, a: y}}\n"
        + "  int8: {format: onnx, from: dynamic, quantize: static, check: {tolerance: 0.1}}\n"
        + "  int8-dynamic: {format: onnx, from: static, quantize: dynamic, check: {tolerance: 0.1}}\n"
    )
    shutil.copytree(project.root, tmp_path / "somewhere else")
    other = Project(tmp_path / "somewhere else")
    project.doit("style", env={"PYTHONHASHSEED": "1", "OMP_NUM_THREADS": "1"})
    # The model has served other artifacts first here, and has not there.
    other.doit(
        "style:int8-dynamic", "style:dynamo", "style", env={"PYTHONHASHSEED": "2", "OMP_NUM_THREADS": "3"}
    )
    built = project.artifacts()
    assert [name for name, content in other.artifacts().items() if built[name] != content] == []
    assert not [name for name, content in built.items() if b"site-packages" in content]
    assert not [name for name, content in built.items() if str(tmp_path).encode() in content]

    emap = np.load(project / "examples/style/emap.npz")["emap"]
    for name in ("static", "static-half", "dynamic", "dynamic-half", "int8"):
        model = onnx.load_from_string(built[f"style/{name}.onnx"])
        assert onnx.numpy_helper.to_array(model.graph.initializer[-1]).tobytes() == emap.tobytes()
        session = onnxruntime.InferenceSession(built[f"style/{name}.onnx"])
        image = [1, 3, 128, 128] if "static" in name else ["batch", 3, "height", "width"]
        assert ports(session.get_inputs()) == [("target", image), ("source", [image[0], 512])]
        assert ports(session.get_outputs()) == [("output", image)]

    report = json.loads(project.weightsmith("inspect", "artifacts/style/static.onnx", "--json").output)
    assert report["initializers"][-1].items() >= {"name": "emap", "used": False}.items()
    pair = ["artifacts/style/static.onnx", "artifacts/style/static-half.onnx"]
    assert "float32 -> float16" in project.weightsmith("diff", *pair, ok=False).output

    tight = project.doit("style:static-half", "style.artifacts.static-half.check.tolerance=1e-9", ok=False)
    assert tight.outcomes == {"style:static-half": "failed"}
    assert "first part at module 'down.0' (Conv2d)" in tight.output
    assert project.artifacts() == built


@pytest.mark.network
@pytest.mark.slow
def test_minilm_takes_any_batch_and_sequence(project):
    from transformers import AutoModel

    project.copy_examples("minilm")
    project.doit("minilm")
    ids = torch.tensor([[101, 7592, 2088, 102, 0], [101, 2054, 1037, 2154, 102], [101, 2748, 102, 0, 0]])
    inputs = {"input_ids": ids, "attention_mask": (ids > 0).long(), "token_type_ids": torch.zeros_like(ids)}
    with torch.no_grad():
        expected = AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")(**inputs)[0]
    for name, tolerance in (("onnx", 1e-4), ("half", 3e-2)):
        session = onnxruntime.InferenceSession(project / f"artifacts/minilm/{name}/model.onnx")
        assert ports(session.get_outputs()) == [
            ("last_hidden_state", ["batch_size", "sequence_length", 384]),
            ("sentence_embedding", ["batch_size", 384]),
        ]
        hidden, _ = session.run(None, {key: value.numpy() for key, value in inputs.items()})
        np.testing.assert_allclose(hidden, expected, atol=tolerance)


@pytest.mark.slow
def test_new_calibration_code_rebuilds_the_variant_without_changing_the_export(project):
    code = """
        import torch

        def net():
            return torch.nn.Linear(4, 4)

        def samples():
            return torch.linspace(-{0}, {0}, 32).reshape(8, 4)
    """
    project.write("net.py", code.format(4))
    int8 = {"from": "onnx", "quantize": "static", "calibration": {"input": {"_target_": "net.samples"}}}
    recipe = {
        "source": "model",
        "model": {"_target_": "net.net"},
        "inputs": {"input": {"shape": ["batch", 4]}},
        "artifacts": {
            "onnx": {"format": "onnx"},
            "int8": {"format": "onnx", **int8, "check": {"tolerance": 0.2}},
        },
    }
    project.recipe("net", recipe)
    project.doit()
    before = project.artifacts()
    project.write("net.py", code.format(5))
    project.doit()
    after = project.artifacts()
    assert after["net/onnx.onnx"] == before["net/onnx.onnx"]
    assert after["net/int8.onnx"] != before["net/int8.onnx"]
