"""Real signatures: constants, nesting, picked outputs, state, derived sizes and several graphs."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

from tests.checks.models import Cache
from tests.staging import Staged
from weightsmith.checks.cases import Cases
from weightsmith.errors import CheckError, WeightsmithError
from weightsmith.recipes.recipe import read_recipe

X = {"shape": ["batch", 4]}
STATE = {"tuple": [{"shape": [1, "batch", 3], "fill": 0}] * 2}
STREAM = {
    "call": "stream",
    "inputs": {"x": {"shape": ["time", "batch", 4]}, "state": STATE},
    "dims": {"time": 2},
    "outputs": {
        "y": {"at": 0},
        "h": {"at": "1/0", "feeds": "state.0"},
        "c": {"at": "1/1", "feeds": "state.1"},
    },
}
CACHED = {
    "call": "attend",
    "inputs": {
        "x": {"shape": ["batch", "new", 4]},
        "mask": {"shape": ["batch", "total"]},
        "past": {"shape": ["batch", "past", 4]},
    },
    "dims": {"new": 3, "past": [0, 4], "total": "past + new"},
    "outputs": {"y": {}, "present": {"feeds": "past"}},
}
GRAPHS = {
    "inputs": None,
    "graphs": {
        "front": {"call": "fc", "inputs": {"x": X}},
        "back": {"call": "head", "inputs": {"h": {"shape": ["n", 4]}}, "dims": {"n": 3}, "outputs": ["y"]},
    },
}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.head, self.lstm = nn.Linear(4, 4), nn.Linear(4, 2), nn.LSTM(4, 3)

    def forward(self, x, offset=0.0, gain=1.0, **switches):
        return self.fc(x) * gain + (offset or 0) + switches.get("lift", 0)

    def nested(self, batch, lengths):
        y = self.fc(batch["image"]) + batch["extra"][1] * lengths[:, None]
        return {"scores": y, "hidden": y.tanh()}, Cache(y)

    def keyed(self, x):
        return {"scores": self.fc(x), "hidden": x.tanh()}

    def stream(self, x, state):
        return self.lstm(x, state)

    def attend(self, x, mask, past):
        present = torch.cat([past, self.fc(x)], 1)
        return (present * mask[..., None]).sum(1), present


def staged(root, options=None, **keys):
    recipe = {
        "source": "model",
        "model": {"_target_": f"{__name__}.Net"},
        "inputs": {"x": X},
        "artifacts": {"it": {"format": "onnx", "exporter": "torchscript", **(options or {})}},
    }
    return Staged(root, recipe | keys)


def run(path, **inputs):
    session = onnxruntime.InferenceSession(path)
    assert [port.name for port in session.get_inputs()] == list(inputs)
    arrays = session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})
    return {port.name: torch.from_numpy(a) for port, a in zip(session.get_outputs(), arrays, strict=True)}


def test_constants_reach_the_call_and_not_the_file(tmp_path):
    inputs = {"image": X, "lift": {"value": 5}, "gain": {"value": 2.0}, "offset": {"value": None}}
    artifact, x = staged(tmp_path, inputs=inputs), torch.ones(3, 4)
    artifact.check()
    torch.testing.assert_close(
        run(artifact.path, image=x)["output"], artifact.materials.model().module.fc(x) * 2 + 5
    )


def test_a_name_that_matches_a_parameter_is_bound_to_no_other(tmp_path):
    artifact = staged(tmp_path, inputs={"image": X, "gain": {"shape": [1]}})
    assert not run(artifact.path, image=torch.ones(1, 4), gain=torch.zeros(1))["output"].any()


def test_nested_inputs_are_flat_and_outputs_are_picked(tmp_path):
    inputs = {
        "batch": {"dict": {"image": X, "extra": {"list": [{"value": "text"}, X]}}},
        "lengths": {"shape": ["batch"], "dtype": "int64", "fill": "batch"},
    }
    outputs = {"hidden": {"at": "0/hidden"}, "keys": {"at": "-1/layers/0/keys"}}
    artifact = staged(tmp_path, call="nested", inputs=inputs, outputs=outputs, dims={"batch": 3})
    assert artifact.warnings() == {}
    assert artifact.materials.model().example().inputs["lengths"].tolist() == [3, 3, 3]
    x, lengths = torch.ones(2, 4), torch.tensor([1, 2])
    found = run(artifact.path, **{"batch.image": x, "batch.extra.1": x, "lengths": lengths})
    y = artifact.materials.model().module.fc(x) + lengths[:, None]
    torch.testing.assert_close(found, {"hidden": y.tanh(), "keys": y * 2})


def test_state_is_fed_back_and_a_file_that_ignores_it_is_refused(tmp_path):
    artifact = staged(tmp_path, **STREAM)
    assert artifact.warnings() == {}
    model = onnx.load(artifact.path)
    (lstm,) = (node for node in model.graph.node if node.op_type == "LSTM")
    del lstm.input[5:]
    onnx.save(model, artifact.path)
    with pytest.raises(CheckError, match=r"in step \d.*may ignore the state"):
        artifact.check(alone=True)


def test_a_cache_grows_from_nothing(tmp_path):
    artifact = staged(tmp_path, **CACHED)
    assert {"batch": 1, "new": 3, "past": 0, "total": 3} in artifact.check()["outputs"]["dims"]
    found = run(artifact.path, x=torch.ones(2, 1, 4), mask=torch.ones(2, 8), past=torch.ones(2, 7, 4))
    assert found["present"].shape == (2, 8, 4)
    model = artifact.materials.model()
    cases = Cases(model, cases=[model.example()])
    assert [case.dims["past"] for case, _ in cases][:4] == [0, 3, 6, 9]


def test_several_graphs_make_a_folder(tmp_path):
    artifacts = {
        "all": {"format": "onnx"},
        "half": {"format": "onnx", "from": "all", "dtype": "float16", "graphs": ["back"]},
    }
    artifact = Staged(
        tmp_path,
        {"source": "model", "model": {"_target_": f"{__name__}.Net"}, **GRAPHS, "artifacts": artifacts},
        "half",
    )
    assert list(artifact.check()["graphs"]) == ["back"]
    assert sorted(file.name for file in (tmp_path / "staged/all/all").iterdir()) == [
        "back.onnx",
        "front.onnx",
    ]
    h = torch.ones(5, 4)
    expected = artifact.materials.model().module.head(h)
    torch.testing.assert_close(run(artifact.path / "back.onnx", h=h)["y"], expected, atol=1e-2, rtol=0)


def test_a_weights_file_is_checked_through_all_graphs(tmp_path):
    def dropping(pattern, **options):
        artifacts = {"it": {"format": "torch", "drop": [pattern], **options}}
        return staged(tmp_path, **GRAPHS, artifacts=artifacts).check()

    assert list(dropping("lstm.*")["graphs"]) == ["front", "back"]
    assert list(dropping("head.*", graphs=["front"])["graphs"]) == ["front"]
    with pytest.raises(CheckError, match="graph 'back': output 'y'"):
        dropping("head.*")


def test_an_artifact_has_its_own_call_outputs_and_inputs(tmp_path):
    shared = {"inputs": {"x": X, "gain": {"shape": [1]}}}
    own = {"call": "keyed", "inputs": {"gain": None}, "outputs": ["hidden"]}
    assert list(run(staged(tmp_path, own, **shared).path, x=torch.ones(1, 4))) == ["hidden"]
    fixed = staged(tmp_path, {"inputs": {"gain": {"value": 0}}}, **shared)
    assert not run(fixed.path, x=torch.ones(1, 4))["output"].any()


def test_tkdnn_takes_a_constant_and_graphs(tmp_path):
    graphs = {"a": {"call": "fc", "inputs": {"x": X}}, "b": {"inputs": {"x": X, "gain": {"value": 2.0}}}}
    artifact = staged(tmp_path, inputs=None, graphs=graphs, artifacts={"it": {"format": "tkdnn"}})
    artifact.check()
    weights = np.fromfile(artifact.path / "b/layers/fc.bin", "<f4")
    assert np.array_equal(weights[:16], artifact.materials.model().module.fc.weight.detach().flatten())


@pytest.mark.parametrize(
    ("keys", "options", "message"),
    [
        (
            {"call": "keyed"},
            {"output_names": ["hidden", "scores"]},
            "'hidden' is a key.*position of 'scores'",
        ),
        ({"call": "keyed", "outputs": ["a", "b"]}, {"output_names": ["hidden", "c"]}, "'hidden' is a key"),
        ({"inputs": {"x": X, "gain": X}}, {"input_names": ["gain", "x"]}, "'gain' is the name of an input"),
        (
            STREAM | {"outputs": {"y": {"at": "1/2"}}},
            {},
            r"outputs.y.at: there is no '2' in '1'.*tuple of 0 \(a",
        ),
        (STREAM | {"outputs": {"y": {"at": 1}}}, {}, "must be a tensor, and '1' is a tuple"),
        (STREAM | {"outputs": {"y": {"at": 0, "feeds": "state"}}}, {}, "y.feeds: .* x, state.0, state.1"),
        (
            STREAM | {"outputs": {"y": {"at": 0, "feeds": "state.0"}}},
            {},
            r"y.feeds: the output is float32 \[2, 1, 3\]",
        ),
        (
            {"dims": {"batch": "__import__('os').getpid()"}},
            {},
            "dims.batch: expected a size, or an expression",
        ),
        ({"dims": {"batch": "2 ** 3"}}, {}, "dims.batch: expected a size"),
        ({"dims": {"batch": "size + 1", "sise": 1}}, {}, "dims.batch: 'size' in .* Did you mean 'sise'"),
        ({"dims": {"batch": "n", "n": "batch + 1"}}, {}, "leads back"),
        ({"dims": {"batch": "n // 0", "n": 1}}, {}, "dims.batch: .* divides by zero"),
        ({"dims": {"batch": "n - 2", "n": 1}}, {}, "comes to -1"),
        ({"inputs": {"x": X | {"fill": "bacth"}}}, {}, "inputs.x.fill: .* Did you mean 'batch'"),
        ({"inputs": {"x": X | {"value": 1}}}, {}, "inputs.x: give one of"),
        ({"inputs": {"x": {"value": 1}}}, {}, "none of them is a tensor"),
        ({}, {"inputs": {"y": None}}, "inputs.y: there is no such input"),
        (GRAPHS, {"graphs": ["bakc"]}, "no graph 'bakc'. Did you mean 'back'"),
        (
            {"call": "nested"},
            {},
            r"it takes: +nested\(batch, lengths\)\n  it was given: batch=float32\[1, 4\]",
        ),
    ],
)
def test_a_wrong_signature_is_explained(tmp_path, keys, options, message):
    with pytest.raises(WeightsmithError, match=message):
        staged(tmp_path, options, **keys).check()


def test_an_artifacts_input_inherits_from_its_own_graph_and_not_from_one_with_a_shorter_name(tmp_path):
    recipe = {
        "source": "model",
        "model": {"_target_": "torch.nn.Identity"},
        "graphs": {
            "dec": {"inputs": {"x": {"shape": [2, 3]}}},
            "dec_step": {"inputs": {"x": {"shape": [1, 5]}}},
        },
        "artifacts": {"it": {"format": "onnx", "graphs": "dec_step", "inputs": {"x": {"range": [0, 1]}}}},
    }
    (graph,) = read_recipe("net", recipe, "net.yaml", tmp_path).jobs["it"].spec.by_graph().values()
    assert graph.tensors["x"].shape == (1, 5)
