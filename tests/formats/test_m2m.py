import hashlib
from collections import OrderedDict

import pytest
import torch
from torch import nn

from tests.formats.test_sparse import scrambled
from tests.staging import Staged
from weightsmith.errors import CheckError, WeightsmithError
from weightsmith.formats.m2m import run as m2m_run

VALUES, INDICES, BIAS = (f"m.2.M2MSparseConv.{part}" for part in ("W.values", "W.indices", "B"))


def darknet_state():
    weight = scrambled(4, 3, 3, 2)
    return {
        "m.2.Conv2d.weight": weight * (weight.abs() > 0.5),
        "m.2.Conv2d.bias": scrambled(4),
        "m.10.Conv2d.weight": scrambled(5, 4, 1, 1).relu(),
        "m.10.BatchNorm2d.num_batches_tracked": torch.tensor(3),
        "m.11.Conv2d.weight": scrambled(2, 5, 1, 1),
        "m.11.Conv2d.bias": scrambled(2),
    }


def stage(root, state, recipe=None, **keys):
    torch.save(state, root / "model.pt")
    artifacts = {"m": {"format": "m2m"} | keys}
    return Staged(root, {"source": {"path": "model.pt"}, "artifacts": artifacts} | (recipe or {}))


def one_convolution(**options):
    return nn.Sequential(OrderedDict(Conv2d=nn.Conv2d(4, 6, **options)))


def stage_model(root, options, **keys):
    torch.manual_seed(0)
    model = {"_target_": "tests.formats.test_m2m.one_convolution"} | options
    recipe = {"model": model, "inputs": {"x": {"shape": [2, 4, 9, 11]}}}
    return stage(root, one_convolution(**options).state_dict(), recipe, **keys)


def test_the_layout_is_what_torchs_to_sparse_gives(tmp_path):
    state = darknet_state()
    staged = stage(tmp_path, state, **{"except": ["m.11.*"]})
    assert staged.check()["convolutions"] == {"run": 2}
    stored = torch.load(staged.path, mmap=True)
    assert list(stored) == [
        "m.10.BatchNorm2d.num_batches_tracked",
        "m.10.M2MSparseConv.W.indices",
        "m.10.M2MSparseConv.W.values",
        "m.11.Conv2d.bias",
        "m.11.Conv2d.weight",
        BIAS,
        INDICES,
        VALUES,
    ]
    matrix = state["m.2.Conv2d.weight"].flatten(1).to_sparse()
    expected = {VALUES: matrix.values(), INDICES: matrix.indices()}
    expected[BIAS] = state["m.2.Conv2d.bias"].view(1, 4, 1, 1)
    expected |= {name: state[name] for name in stored if name in state}
    torch.testing.assert_close({name: stored[name] for name in expected}, expected, rtol=0, atol=0)
    assert staged.details["shapes"] == {"m.2.Conv2d.weight": [4, 3, 3, 2], "m.10.Conv2d.weight": [5, 4, 1, 1]}
    assert staged.details["sparsity"]["tensors"]["m.2.Conv2d.weight"]["size"] == 20 * matrix.values().numel()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_empty_non_finite_and_large_matrices_in_other_dtypes(tmp_path, dtype):
    odd = torch.tensor([float("nan"), float("inf"), 0, 2]).view(1, 1, 2, 2)
    weights = {"a": torch.zeros(2, 2, 3, 3), "b": odd, "c": scrambled(260, 130, 3, 3)}
    staged = stage(tmp_path, {f"{name}.Conv2d.weight": each for name, each in weights.items()}, dtype=dtype)
    staged.check(alone=True)
    stored = torch.load(staged.path)
    for name, weight in weights.items():
        matrix = weight.to(getattr(torch, dtype)).flatten(1).to_sparse()
        assert torch.equal(stored[f"{name}.M2MSparseConv.W.indices"], matrix.indices())
        torch.testing.assert_close(stored[f"{name}.M2MSparseConv.W.values"], matrix.values(), equal_nan=True)


def channels_last(stored):
    matrix = darknet_state()["m.2.Conv2d.weight"].permute(0, 2, 3, 1).flatten(1).to_sparse()
    return stored | {VALUES: matrix.values().clone(), INDICES: matrix.indices().clone()}


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (channels_last, "run as a convolution, the matrix for 'm.2.Conv2d.weight' is off"),
        (lambda s: s | {VALUES: s[VALUES] * 1.0001}, "run as a convolution"),
        (lambda s: s | {VALUES: s[VALUES][1:], INDICES: s[INDICES][:, 1:]}, "run as a convolution"),
        (lambda s: s | {VALUES: s[VALUES].double()}, "is float64"),
        (lambda s: s | {VALUES: s[VALUES].flip(0), INDICES: s[INDICES].flip(1)}, "row-major"),
        (lambda s: s | {INDICES: s[INDICES] + 1}, "outside its 4 × 18"),
        (lambda s: s | {INDICES: s[INDICES].int()}, "indices of int32"),
        (lambda s: s | {BIAS: s[BIAS].flatten()}, r"not \[1, 4, 1, 1\]"),
        (lambda s: s | {BIAS: s[BIAS] + 1}, "values of m.2.Conv2d.bias"),
        (lambda s: {key: s[key] for key in s if key != VALUES}, "lacks"),
        (lambda s: dict(reversed(s.items())), "not sorted"),
    ],
)
def test_the_check_refuses_a_wrong_file(tmp_path, spoil, message):
    staged = stage(tmp_path, darknet_state())
    torch.save(spoil(torch.load(staged.path)), staged.path)
    with pytest.raises(CheckError, match=message):
        staged.check()


@pytest.mark.parametrize(
    ("state", "keys", "message"),
    [
        ({"conv1.weight": torch.ones(1, 1, 1, 1)}, {}, "named conv1.weight.*use format sparse"),
        ({"a.Conv2d.weight": torch.ones(2, 2)}, {}, "not a 2-D convolution"),
        (darknet_state(), {"except": ["m.12.*"]}, "matches no tensor"),
        (darknet_state(), {"except": ["m.*"]}, "leaves no convolution"),
        (darknet_state() | {BIAS: torch.ones(1)}, {}, "already"),
    ],
)
def test_what_cannot_be_converted_is_refused(tmp_path, state, keys, message):
    with pytest.raises(WeightsmithError, match=message):
        stage(tmp_path, state, **keys)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": [3, 2], "stride": [2, 1], "padding": [1, 2], "dilation": [1, 2], "bias": False},
        {"kernel_size": [4, 3], "padding": "same"},
        {"kernel_size": 1, "padding": "valid"},
        {"kernel_size": 3, "padding": 1, "padding_mode": "reflect"},
    ],
)
def test_the_model_runs_on_the_matrices(tmp_path, options, monkeypatch):
    staged = stage_model(tmp_path, options)
    assert staged.check()["outputs"]["error"] < 1e-6
    product = torch.sparse.mm
    monkeypatch.setattr(m2m_run.torch.sparse, "mm", lambda matrix, patches: product(matrix, patches) * 2)
    with pytest.raises(CheckError, match="relative L2"):
        staged.check()


def test_a_grouped_convolution_is_named(tmp_path):
    with pytest.raises(CheckError, match=r"'Conv2d\.weight' is a grouped convolution.*except"):
        stage_model(tmp_path, {"kernel_size": 3, "groups": 2}).check()


def test_pruning_a_model_needs_a_check(tmp_path):
    with pytest.raises(CheckError, match=r"check: \{tolerance"):
        stage_model(tmp_path, {"kernel_size": 3}, prune={"sparsity": 0.5}).check()


def test_entries_that_are_not_tensors_are_named(tmp_path):
    staged = stage(tmp_path, darknet_state() | {"m._extra_state": 3})
    assert list(staged.failures()) == ["state-left-out"]
    assert staged.format.summary(staged.details).endswith("can't hold m._extra_state")


def test_golden_bytes(tmp_path):
    staged = stage(tmp_path, darknet_state(), prune={"sparsity": 0.6}, **{"except": ["m.11.*"]})
    assert hashlib.sha256(staged.path.read_bytes()).hexdigest()[:16] == "62e4cc9921c90667"


def test_only_masked_leaves_the_other_convolutions_dense(tmp_path):
    state = {f"{index}.Conv2d.weight": torch.ones(2, 2, 1, 1) for index in range(3)}
    masks = {"0-Conv2d-weight": torch.eye(2).reshape(2, 2, 1, 1), "2-Conv2d-weight": torch.ones(2, 2, 1, 1)}
    torch.save({"model": state, "mask": masks}, tmp_path / "in.pt")
    artifacts = {"m2m": {"format": "m2m", "only_masked": True}}
    staged = Staged(tmp_path, {"source": {"path": "in.pt", "mask": {"key": "mask"}}, "artifacts": artifacts})
    staged.check()
    assert [name for name in torch.load(staged.path) if "Conv2d" in name] == ["1.Conv2d.weight"]
    with pytest.raises(WeightsmithError, match="none has a mask"):
        Staged(tmp_path, {"source": {"path": "in.pt"}, "artifacts": artifacts})
