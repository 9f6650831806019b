"""`prepare`: graphs come from the prepared model, and weights files hold what was loaded."""

import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn.utils.fusion import fuse_linear_bn_eval

from tests.checks.models import edit_weights, staged
from tests.kinds import tiny
from tests.project import Project
from weightsmith.errors import CheckError, WeightsmithError

pytestmark = pytest.mark.filterwarnings("ignore")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.norm = nn.Linear(8, 8), nn.BatchNorm1d(8)
        self.norm.running_var.uniform_(0.5, 2)

    def forward(self, x):
        return self.norm(self.fc(x))

    def fused(self):
        return fuse_linear_bn_eval(self.fc, self.norm)

    def fuse(self):
        self.fc, self.norm = self.fused(), nn.Identity()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.block, self.head, self.gain = Block(), nn.Linear(8, 4), 1.0

    def forward(self, x):
        return self.head(self.block(x)) * self.gain

    def amplify(self, gain=2.0):
        self.gain = gain
        return gain

    def grow(self):
        self.head = nn.Sequential(self.head, nn.Linear(4, 4))


class Wrapper(nn.Module):
    def __init__(self, model, after):
        super().__init__()
        self.model, self.after, self.dropout = model, after, nn.Dropout()

    def forward(self, x):
        return self.after(self.dropout(self.model(x)))


def fuse_block(block):
    block.fuse()
    return block


def normed():
    return nn.utils.weight_norm(nn.Linear(8, 4))


def overflow(model):
    model.block.fuse()
    model.block.fc.weight *= 1e6
    model.head.weight /= 1e3


WRAP = {"_target_": f"{__name__}.Wrapper", "after": {"_target_": "torch.nn.Tanh"}}


@pytest.fixture
def trained(tmp_path):
    torch.manual_seed(5)
    model = Net().eval()
    torch.save(model.state_dict(), tmp_path / "net.pt")
    return model


def prepared(root, steps, options=None, **keys):
    return staged(root, Net, options, **{"source": {"path": "net.pt"}, "prepare": steps} | keys)


@pytest.mark.parametrize(
    ("steps", "change"),
    [
        (["block.fuse", "amplify"], lambda y: 2 * y),
        (["block.fused", "head.float", {"_method_": "amplify", "gain": 3}], lambda y: 3 * y),
        ([WRAP, "model.block.fuse", "cuda"], torch.tanh),
        ([{"_target_": f"{__name__}.fuse_block", "block": {"_model_": "block"}}], lambda y: y),
        (["block.fuse", {"_target_": "weightsmith.set_attributes", "gain": 5}], lambda y: 5 * y),
    ],
)
def test_a_graph_is_that_of_the_prepared_model(tmp_path, trained, steps, change):
    artifact = prepared(tmp_path, steps, {"format": "onnx"})
    assert not artifact.warnings()
    assert "BatchNormalization" not in {node.op_type for node in onnx.load(artifact.path).graph.node}
    x = torch.randn(3, 8)
    found = onnxruntime.InferenceSession(artifact.path).run(None, {"x": x.numpy()})[0]
    torch.testing.assert_close(torch.tensor(found), change(trained(x)))


@pytest.mark.parametrize("source", [{"path": "net.pt"}, "model"])
@pytest.mark.parametrize(
    "options",
    [{"dtype": "float16", "keep_dtype": ["head.*"]}, {"prune": {"sparsity": 0.1}, "check": {"tolerance": 1}}],
)
def test_a_weights_file_holds_the_weights_as_loaded(tmp_path, trained, source, options):
    artifact = prepared(tmp_path, ["block.fuse", WRAP], options, source=source)
    assert artifact.warnings().keys() <= {"noise-samples"}
    Net().load_state_dict(torch.load(artifact.path))
    edit_weights(artifact, lambda state: state["block.norm.running_mean"].fill_(100))
    with pytest.raises(CheckError):
        artifact.check()


def fuse_in_place(model):
    fc, norm = model.block.fc, model.block.norm
    gain = norm.weight / (norm.running_var + norm.eps).sqrt()
    fc.weight.data.mul_(gain[:, None])
    fc.bias.copy_((fc.bias - norm.running_mean) * gain + norm.bias)
    model.block.norm = nn.Identity()


@pytest.mark.parametrize("fuse", ["block.fuse", {"_target_": f"{__name__}.fuse_in_place"}])
def test_a_streamed_model_is_prepared_too(tmp_path, trained, streamed, fuse):
    artifact = prepared(tmp_path, [fuse, WRAP], {"dtype": "float16"})
    assert not artifact.warnings() and artifact.materials.session().placement.is_streamed
    x = torch.randn(3, 8)
    (found,) = artifact.materials.model().run({"x": x}).values()
    torch.testing.assert_close(found, trained(x).tanh())


@pytest.mark.slow
def test_a_kinds_model_keeps_its_class_and_shares_no_passes(tmp_path):
    tiny.save(tmp_path / "hf", "BertModel")
    half = {"format": "native", "dtype": "float16"}
    assert not tiny.staged(tmp_path, half, prepare=["eval"]).materials.session().kind.shares_passes
    with pytest.raises(WeightsmithError, match="kind transformers can run only its own BertModel"):
        tiny.staged(tmp_path, half, prepare=[WRAP])


def test_the_weight_that_a_norm_computes_is_no_random_value(tmp_path):
    torch.save(normed().state_dict(), tmp_path / "net.pt")
    assert not staged(tmp_path, normed, {}, source={"path": "net.pt"}, inputs={}).warnings()


def test_m2m_is_refused(tmp_path, trained):
    with pytest.raises(WeightsmithError, match="`prepare` would never reach them"):
        prepared(tmp_path, ["amplify"], {"format": "m2m"})


def test_what_prepare_computes_is_run_in_float16(tmp_path, trained):
    artifact = prepared(tmp_path, [{"_target_": f"{__name__}.overflow"}], {"dtype": "float16"})
    assert "half-overflow" in artifact.warnings()


def test_an_optimizer_is_for_the_weights_in_the_file(tmp_path, trained):
    envelope = {"weights": "net", "optimizer": {"_target_": "torch.optim.SGD", "lr": 0.1}}
    saved = torch.load(prepared(tmp_path, ["block.fuse"], {"envelope": envelope}).path)
    (state,) = (value for key, value in saved.items() if key != "net")
    torch.optim.SGD(Net().parameters()).load_state_dict(state)


def test_a_layer_that_was_never_trained_fails_and_is_the_same_each_time(tmp_path, trained):
    artifact = prepared(tmp_path, ["grow"], {"format": "onnx"})
    assert "`prepare` draws random numbers" in artifact.failures()["random-values"]
    first = artifact.path.read_bytes()
    assert prepared(tmp_path, ["grow"], {"format": "onnx"}).path.read_bytes() == first


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ("block.fuze", r"prepare\[0\]: 'block' \(Block\) has no method .* Did you mean 'fuse'"),
        ("tools.fuse", r"A function is written \{_target_"),
        ({"_target_": "builtins.print", "end": {"_model_": "neck"}}, "_model_ names no submodule"),
        ({"_target_": "builtins.print", "end": {"_model_": ".", "at": 1}}, "_model_ stands alone"),
        (
            {"_target_": "builtins.print", "end": "", "_result_": "end"},
            "name an argument that has a `_target_`",
        ),
        ({"_target_": "weightsmith.set_attributes", "gian": 2}, "no 'gian'. Did you mean 'gain'"),
        ("block", "is a submodule, not a method"),
        ("gain", "is a float, not a method"),
        ("amplify(2)", "To pass arguments, write {_method_"),
        ({"amplify": {"gain": 2}}, "_method_: NAME"),
        ({"_method_": "amplify", "by": 2}, r"prepare\[0\]: calling amplify failed: TypeError"),
    ],
)
def test_a_wrong_step_is_refused(tmp_path, trained, step, message):
    with pytest.raises(WeightsmithError, match=message):
        prepared(tmp_path, [step], {"format": "onnx"})


@pytest.mark.slow
def test_its_steps_and_their_code_make_artifacts_stale(tmp_path):
    project = Project(tmp_path)
    torch.save({"state_dict": nn.Linear(2, 2).state_dict(), "gain": 3}, tmp_path / "net.pt")
    tool = "def scale(model, by):\n    model.weight *= by\n"
    project.write("tools.py", tool)
    recipe = {
        "source": {"path": "net.pt"},
        "model": {"_target_": "torch.nn.Linear", "_args_": [2, 2]},
        "prepare": [{"_target_": "tools.scale", "by": {"_checkpoint_": "gain"}}],
        "inputs": {"x": {"shape": ["batch", 2]}},
        "artifacts": {"onnx": {"format": "onnx"}, "half": {"format": "torch", "dtype": "float16"}},
    }
    project.recipe("net", recipe)
    project.doit()
    project.write("tools.py", tool + "    model.bias *= by\n")
    assert project.doit().outcomes == {"net:onnx": "built", "net:half": "checked"}
    project.recipe("net", recipe | {"prepare": [{"_target_": "tools.scale", "by": 2}]})
    assert project.doit().outcomes == {"net:onnx": "built", "net:half": "checked"}
