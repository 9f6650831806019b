"""Scripts that export or run a model. The script's own file and torch are the oracles."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from tests.record.conftest import trained

LOADED = "model = Net().eval()\nmodel.load_state_dict(torch.load('best.pt'))\n"


def run_onnx(path, *inputs):
    session = onnxruntime.InferenceSession(path)
    return session.run(
        None, {port.name: each.numpy() for port, each in zip(session.get_inputs(), inputs, strict=True)}
    )


@pytest.fixture
def net(repo):
    net = repo.net()
    repo.save(net.state_dict())
    return net


@pytest.mark.slow
def test_an_export_script_becomes_a_short_recipe_that_follows_its_config(repo):
    net = repo.net(width=6, kernel=5)
    repo.save({"epoch": 3, "net": {f"module.{name}": value for name, value in net.state_dict().items()}})
    repo.write("config.json", json.dumps({"model": {"width": 6, "slope": 0.1}, "data": {"reach": 2}}))
    recorded = repo.record(
        """
        import argparse

        def main(weights):
            config = json.load(open("config.json"))
            reach = config["data"]["reach"]
            model = Net(kernel=2 * reach + 1, **config["model"]).cuda()
            state = torch.load(weights, map_location="cuda")["net"]
            model.load_state_dict({name[7:]: value for name, value in state.items()})
            torch.onnx.export(
                model, torch.randn(1, 4, 12).cuda(), "net.onnx", dynamo=False, opset_version=13,
                input_names=["sound"], output_names=["scores"],
                dynamic_axes={"sound": {0: "batch", 2: "time"}},
            )

        if __name__ == "__main__":
            parser = argparse.ArgumentParser()
            parser.add_argument("--weights")
            main(parser.parse_args().weights)
        """,
        "--weights",
        "best.pt",
    )
    assert recorded.recipe == {
        "source": {"path": "best.pt", "weights": "net"},
        "model": {
            "_target_": "net.Net",
            "_kwargs_": "${file:config.json,model}",
            "kernel": "${calc:'2 * ${file:config.json,data.reach} + 1'}",
        },
        "inputs": {"sound": {"shape": ["batch", 4, "time"]}},
        "dims": {"time": 12},
        "outputs": ["scores"],
        "artifacts": {"onnx": {"format": "onnx", "file": "net.onnx", "opset": 13}},
    }
    assert recorded.verdicts == {"onnx": "equal"}
    x = torch.randn(3, 4, 7)
    np.testing.assert_allclose(run_onnx(repo / "artifacts/export/net.onnx", x)[0], net(x).detach(), atol=1e-5)


@pytest.mark.slow
def test_each_exporter_gives_an_artifact_with_its_own_signature(repo, net):
    np.save(repo / "clip.npy", torch.rand(2, 4, 9))
    recorded = repo.record(
        LOADED
        + """
x = torch.randn(2, 4, 9)
time = torch.export.Dim("time", min=4, max=99)
torch.export.save(torch.export.export(model, (x,), dynamic_shapes={"x": {2: time}}), "net.pt2")
torch.jit.freeze(torch.jit.trace(model, x)).save("net.jit")
torch.onnx.export(model, (x,), "net.onnx", dynamic_shapes=({0: "n"},))
torch.jit.trace_module(model, {"features": x}).save("features.jit")
model(torch.from_numpy(np.load("clip.npy")))
"""
    )
    assert recorded.verdicts == dict.fromkeys(["pt2", "torchscript", "onnx", "features"], "equal")
    recipe, artifacts = recorded.recipe, recorded.recipe["artifacts"]
    assert recipe["inputs"] == {"x": {"shape": [2, 4, "time"], "data": "samples/export/x.npy"}}
    assert recipe["dims"] == {"time": {"size": 9, "min": 4, "max": 99}}
    assert artifacts["torchscript"]["freeze"] is True
    assert artifacts["onnx"]["inputs"]["x"]["shape"] == ["n", 4, 9]
    assert artifacts["features"]["call"] == "features"
    np.testing.assert_array_equal(np.load(repo / "samples/export/x.npy")[0], np.load(repo / "clip.npy"))


@pytest.mark.slow
def test_a_script_that_only_runs_the_model_gives_half_and_onnx_with_its_real_inputs(repo, net):
    clips = [torch.rand(1, 4, length) for length in (10, 14, 12)]
    repo.save(clips, "clips.pt")
    recorded = repo.record(
        LOADED
        + """
model = nn.DataParallel(torch.compile(model))
model(torch.randn(1, 4, 10) * 3 + 1)
model(torch.from_numpy(np.random.default_rng(0).random((1, 4, 10))).float())
torch.save([model(clip) for clip in torch.load("clips.pt")], "results.pt")
"""
    )
    assert recorded.recipe["inputs"] == {
        "x": {"shape": ["batch", 4, "length"], "data": "samples/export/x.npy"}
    }
    assert "prepare" not in recorded.recipe
    assert recorded.verdicts == {"onnx": "equal"}
    # The two calls on noise are no samples.
    np.testing.assert_array_equal(
        np.load(repo / "samples/export/x.npy"), torch.cat([each[..., :10] for each in clips])
    )
    assert torch.load(repo / "artifacts/export/half.pt")["head.weight"].equal(net.head.weight.half())


STREAM = """
import torch
from torch import nn

class Stream(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 5, batch_first=True)

    @torch.no_grad()
    def step(self, frames, state=None, gain=1.0, mode="fast"):
        hidden, state = self.lstm(frames, state)
        return hidden * gain, state
"""


@pytest.mark.slow
def test_a_method_with_constants_and_state(repo):
    repo.write("stream.py", STREAM)
    repo.save(trained(repo.define(STREAM)["Stream"]()).state_dict())
    np.save(repo / "frames.npy", torch.rand(5, 1, 2, 4))
    recorded = repo.record("""
        from stream import Stream
        model = Stream().eval()
        model.load_state_dict(torch.load("best.pt"))
        state = None
        for frames in torch.from_numpy(np.load("frames.npy")):
            _, state = model.step(frames, state, gain=0.5)
    """)
    recipe = recorded.recipe
    assert (recipe["call"], recipe["inputs"]["gain"]) == ("step", {"value": 0.5})
    assert list(recipe["inputs"]) == ["frames", "state", "gain"]
    assert [each.get("feeds") for each in recipe["outputs"].values()] == [None, "state.0", "state.1"]
    assert recorded.verdicts == {"onnx": "equal"}


@pytest.mark.slow
def test_a_derived_dimension_an_uninitialised_example_and_a_misspelt_axis(repo, net):
    script = """
x = torch.full((1, 4, 11), 3e30)
torch.export.export(model, (x,), dynamic_shapes=({2: 2 * torch.export.Dim("n", max=50) + 1},))
torch.onnx.export(model, x, "net.onnx", input_names=["x"], dynamic_axes={"input": [0]}, dynamo=False)
"""
    recorded = repo.record(LOADED + script)
    assert recorded.recipe["inputs"] == {"x": {"shape": [1, 4, "2*n + 1"]}}
    assert recorded.recipe["dims"] == {"n": {"size": 5, "max": 50}}
    assert "dynamic_axes names 'input'" in recorded.marks("MISTAKE")
    assert recorded.verdicts == {"pt2": "equal", "onnx": "equal"}


@pytest.mark.slow
def test_a_batch_that_the_model_does_not_take_is_left_fixed(repo):
    source = """
        from torch import nn
        class Single(nn.Linear):
            def forward(self, x):
                return super().forward(x) / len(x.tolist())
    """
    repo.write("single.py", source)
    repo.save(trained(torch.nn.Linear(4, 2)).state_dict())
    recorded = repo.record("""
        from single import Single
        model = Single(4, 2)
        model.load_state_dict(torch.load("best.pt"))
        model(torch.rand(1, 4))
    """)
    assert "the sizes are fixed" in recorded.marks("NOTE")
    assert recorded.recipe["inputs"]["x"]["shape"] == [1, 4]
    assert recorded.verdicts == {"onnx": "equal"}


@pytest.mark.slow
def test_what_a_script_adds_to_its_onnx_file(repo, net):
    table = np.arange(6, dtype="float32").reshape(2, 3)
    np.save(repo / "table.npy", table)
    recorded = repo.record(
        LOADED
        + """
import onnx, onnxslim
torch.onnx.export(model, {"x": torch.zeros(1, 4, 8)}, "net.onnx", opset_version=11, input_names=["in:0"])
graph = onnx.load("net.onnx")
onnx.save(onnxslim.slim(onnx.load("net.onnx")), "slim.onnx")
graph.graph.initializer.append(onnx.numpy_helper.from_array(np.load("table.npy"), "table"))
onnx.helper.set_model_props(graph, {"stride": "32"})
onnx.save(graph, "net.onnx")
"""
    )
    assert recorded.verdicts == {"onnx": "equal", "simplified": "equal"}
    built = onnx.load(repo / "artifacts/export/net.onnx")
    np.testing.assert_array_equal(onnx.numpy_helper.to_array(built.graph.initializer[-1]), table)
    assert {each.key: each.value for each in built.metadata_props}["stride"] == "32"
    assert built.graph.input[0].name == "in:0"


@pytest.mark.slow
def test_a_halved_model_and_the_calls_of_older_torch(repo, net):
    recorded = repo.record(
        LOADED
        + """
assert torch.istft(torch.rand(9, 5, 2), 16).shape == (16,)
x = torch.rand(1, 4, 8)
assert torch.onnx._export(model, x, "net.onnx", opset_version=11).shape == (1, 3)
torch.jit.trace(model.half(), x.half()).save("half.jit")
"""
    )
    assert recorded.recipe["inputs"] == {"x": {"shape": [1, 4, 8], "range": [0, 1]}}
    assert recorded.recipe["artifacts"]["torchscript"] == {
        "format": "torchscript",
        "file": "half.jit",
        "dtype": "float16",
    }
    assert recorded.verdicts == {"onnx": "equal", "torchscript": "equal"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "ending",
    [
        "torch.onnx.export(model, (torch.zeros(1, 4, 8),), 'net.onnx', dynamo=False)",
        "torch.jit.trace(model, torch.rand(1, 4, 8)).save('net.jit')",
        "model(torch.rand(1, 4, 8))",
    ],
)
def test_a_change_that_record_cannot_see_is_found_by_comparing(repo, net, ending):
    patch = "features = Net.features\nNet.features = lambda self, x: features(self, x * 2)\n"
    recorded = repo.record(LOADED + patch + ending, code=1)
    assert list(recorded.verdicts.values()) == ["differs"]
    assert "differs from" in recorded.marks("TODO")
    assert "prepare" in repo.doit(ok=False).output
    assert not repo.artifacts()


@pytest.mark.slow
def test_what_the_scripts_files_have_and_the_artifacts_lack(repo, net):
    repo.append(
        "net.py",
        "class Named(Net):\n    @torch.jit.export\n    def label(self) -> str:\n        return 'a'\n",
    )
    script = """
import onnx
x = torch.rand(1, 4, 8)
torch.onnx.export(model, x, "net.onnx", dynamo=False)
graph = onnx.load("net.onnx")
graph.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "N"
onnx.save(graph, "net.onnx")
torch.jit.trace(model, x).save("extra.jit", _extra_files={"labels.txt": "a"})
both = torch.jit.trace_module(model, {"forward": x, "features": x})
both.save("both.jit")
torch.jit.script(model).save("scripted.jit")
both._save_for_lite_interpreter("net.ptl")
"""
    recorded = repo.record(LOADED.replace("Net()", "__import__('net').Named()") + script, code=1)
    marks = recorded.marks("TODO")
    assert "lacks the dynamic axis 0 of x; the script edits the file" in marks
    assert "lacks the extra file labels.txt" in marks
    assert "the method features" in marks
    assert "scripted.jit: the same outputs, error 0, but the artifact lacks the method label." in marks
    assert "also wrote net.ptl" in recorded.marks("NOTE")
    x = torch.rand(1, 4, 8)
    torch.testing.assert_close(torch.jit.load(repo / "artifacts/export/both.jit")(x), net(x))


@pytest.mark.slow
def test_a_constant_that_varies_and_a_model_that_is_only_timed(repo, net):
    repo.append(
        "net.py", "class Warm(Net):\n    def forward(self, x, t=1.0):\n        return self.features(x) / t\n"
    )
    recorded = repo.record("""
        from net import Warm
        Warm()(torch.rand(2, 4, 8))
        model = Warm().eval()
        model.load_state_dict(torch.load("best.pt"))
        for t in (0.5, 0.5, 2.0):
            model(torch.rand(1, 4, 8), t)
    """)
    assert "calls differ in t" in recorded.marks("NOTE")
    assert [each.name for each in (repo / "recipes").iterdir()] == ["export.yaml"]
    assert "mistake" not in recorded.output
