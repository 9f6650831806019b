"""`source.fold` with a model that still has the norm, held to torch's own removal."""

import copy

import onnx
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize

from tests.checks.models import edit_weights, staged
from weightsmith.errors import CheckError, WeightsmithError

pytestmark = pytest.mark.filterwarnings("ignore")

NORMS = {
    "weight_norm": nn.utils.weight_norm,
    "weight_norm.new": parametrizations.weight_norm,
    "spectral_norm": nn.utils.spectral_norm,
    "spectral_norm.new": parametrizations.spectral_norm,
    "none": lambda module, **_: module,
}


class Net(nn.Module):
    def __init__(self, norm, dim=0):
        super().__init__()
        self.norm = norm
        self.first = NORMS[norm](nn.Linear(8, 8), dim=dim)
        # Copies of a parametrized module share a class.
        self.second = copy.deepcopy(self.first) if "new" in norm else NORMS[norm](nn.Linear(8, 8), dim=dim)
        self.again = self.first

    def forward(self, x):
        return self.again(self.second(self.first(x).tanh()))

    def remove_first(self):
        if parametrize.is_parametrized(self.first):
            plain = nn.Linear(8, 8)
            plain.weight.copy_(self.first.weight)
            plain.bias.copy_(self.first.bias)
            self.first = self.again = plain
        else:
            getattr(nn.utils, f"remove_{self.norm}")(self.first)


def trained(root, norm, dtype=torch.float32, dim=0):
    torch.manual_seed(3)
    model = Net(norm, dim)
    for parameter in model.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    for _ in range(20):
        model(torch.randn(2, 8))
    torch.save(model.to(dtype).state_dict(), root / "net.pt")
    return model.float().eval()


def folded(root, norm, options=None, source=None, dim=0, **keys):
    source = {"path": "net.pt", "fold": [norm.removesuffix(".new")]} | (source or {})
    return staged(root, Net, options, {"norm": norm, "dim": dim}, source=source, **keys)


@pytest.mark.parametrize("prepare", [[], ["remove_first"]])
@pytest.mark.parametrize("norm", list(NORMS)[:4])
def test_the_file_is_for_the_plain_model_and_is_held_to_the_unfolded_one(tmp_path, norm, prepare):
    owners, x = trained(tmp_path, norm), torch.randn(3, 8)
    artifact = folded(tmp_path, norm, prepare=prepare)
    assert not artifact.warnings()
    plain = Net("none")
    plain.load_state_dict(torch.load(artifact.path))
    torch.testing.assert_close(plain(x), owners(x))
    assert artifact.materials.model().module.second.state_dict().keys() == owners.second.state_dict().keys()
    edit_weights(artifact, lambda state: state["second.weight"].mul_(1.1))
    with pytest.raises(CheckError):
        artifact.check()


@pytest.mark.parametrize("norm", list(NORMS)[:4])
def test_a_graph_has_no_norm(tmp_path, norm):
    trained(tmp_path, norm)
    artifact = folded(tmp_path, norm, {"format": "onnx", "fold_constants": False})
    assert not artifact.warnings()
    assert {node.op_type for node in onnx.load(artifact.path).graph.node} == {"Gemm", "Tanh"}


@pytest.mark.parametrize(
    ("saved", "dtype", "options"),
    [
        ("weight_norm", torch.float16, {}),
        ("weight_norm", torch.bfloat16, {"format": "onnx"}),
        ("weight_norm.new", torch.float32, {"dtype": "float16"}),
        ("weight_norm", torch.float32, {"prune": {"sparsity": 0.1}, "check": {"tolerance": 1}}),
        ("none", torch.float32, {}),
    ],
)
def test_other_types_and_spellings(tmp_path, saved, dtype, options):
    trained(tmp_path, saved, dtype)
    assert folded(tmp_path, "weight_norm", options).warnings().keys() <= {"noise-samples", "nothing-to-fold"}


@pytest.mark.parametrize("norm", list(NORMS)[:4])
def test_a_streamed_model(tmp_path, streamed, norm):
    trained(tmp_path, norm)
    assert not folded(tmp_path, norm, {"dtype": "float16"}).warnings()


def test_a_masked_weight_is_the_references_too(tmp_path):
    trained(tmp_path, "weight_norm")
    torch.save({"second.weight": torch.eye(8).bool()}, tmp_path / "mask.pt")
    artifact = folded(tmp_path, "weight_norm", source={"mask": {"path": "mask.pt"}})
    assert not artifact.warnings()
    assert artifact.materials.model().module.second.weight.count_nonzero() == 8


@pytest.mark.parametrize(("keys", "message"), [({}, "L2 error"), ({"inputs": {}}, "the model's own norm")])
def test_a_fold_that_is_not_the_models_own_fails(tmp_path, keys, message):
    trained(tmp_path, "spectral_norm", dim=1)
    wrong = {"spectral_dim": [{"tensors": "*", "dim": 0}]}
    with pytest.raises(CheckError, match=message):
        folded(tmp_path, "spectral_norm", source=wrong, dim=1, **keys).check()


class UsesLengths(Net):
    def double_lengths(self):
        self.first.weight_g.data *= 2

    def scaled(self, x):
        return self(x) * self.first.weight_g.mean()


@pytest.mark.parametrize("keys", [{"prepare": ["double_lengths"]}, {"call": "scaled"}], ids=str)
def test_code_that_needs_a_folded_norms_tensor_is_told_of_the_fold(tmp_path, keys):
    trained(tmp_path, "weight_norm")
    source = {"path": "net.pt", "fold": ["weight_norm"]}
    with pytest.raises(WeightsmithError, match=r"weight_g.*Leave out source\.fold"):
        staged(tmp_path, UsesLengths, None, {"norm": "weight_norm"}, source=source, **keys).check()
