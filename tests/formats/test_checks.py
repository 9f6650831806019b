"""The checks that all formats share, on weights files and on ONNX."""

import numpy as np
import pytest
import torch
from torch import nn

from tests.staging import Staged
from weightsmith.errors import CheckError, WeightsmithError

PRUNED = {"prune": {"sparsity": 0.9}}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(16, 64)
        self.head = nn.Linear(64, 4)
        self.aux = nn.Linear(64, 4)

    def forward(self, x):
        hidden = self.body(x).relu()
        return {"logits": self.head(hidden), "hidden": hidden}


def spread(predict, rows=32):
    outputs = predict(x=np.linspace(-9, 9, rows * 16).reshape(rows, 16))
    assert outputs.logits is outputs["logits"] is outputs[0]
    return outputs.logits.std()


def ignores(predict):
    return 1.0


def no_number(predict):
    return "good"


def staged(root, options, **keys):
    recipe = {
        "source": "model",
        "model": {"_target_": "tests.formats.test_checks.Net"},
        "inputs": {"x": {"shape": ["batch", 16]}},
        "artifacts": {"it": {"format": "torch", **options}},
    }
    return Staged(root, recipe | keys)


def metric(name, max_drop, **arguments):
    return {"metric": {"_target_": f"tests.formats.test_checks.{name}", "max_drop": max_drop, **arguments}}


@pytest.mark.parametrize(("dtype", "tolerance"), [(None, 1e-4), ("float16", 1e-2), ("bfloat16", 3e-2)])
def test_the_default_tolerance_follows_the_dtype(tmp_path, dtype, tolerance):
    outputs = staged(tmp_path, {"dtype": dtype}).check()["outputs"]
    assert outputs["tolerance"] == tolerance
    assert 0 < outputs["error"] < tolerance if dtype else outputs["error"] == 0


def test_the_error_is_the_relative_l2_of_the_worst_output(tmp_path):
    artifact = staged(tmp_path, PRUNED | {"check": {"tolerance": 9}, "dims": {"batch": [3]}})
    model, pruned = artifact.materials.model(), Net()
    pruned.load_state_dict(torch.load(artifact.path))
    x = torch.cat([case.inputs["x"] for case in artifact.materials.test_inputs(None).usual])
    pairs = zip(pruned(x).values(), model.module(x).values(), strict=True)
    expected = max(((new - old).norm() / old.norm()).item() for new, old in pairs)
    assert artifact.check()["outputs"]["error"] == pytest.approx(expected, rel=1e-3)


def test_a_tolerance_that_is_passed_fails(tmp_path):
    with pytest.raises(
        CheckError, match=r"output '\w+' at batch=\d has a relative L2 error.*tolerance 1e-06"
    ):
        staged(tmp_path, {"dtype": "float16", "check": {"tolerance": 1e-6}}).check()


@pytest.mark.parametrize("format_", ["torch", "safetensors", "sparse", "onnx"])
def test_pruning_needs_a_check_and_the_suggested_one_passes(tmp_path, format_):
    options = PRUNED | {"format": format_}
    with pytest.raises(CheckError, match="no safe default") as caught:
        staged(tmp_path, options | {"check": {"max_size": "1GB"}}).check()
    tolerance = float(str(caught.value).rpartition("tolerance: ")[2].rstrip("}"))
    error = staged(tmp_path, options | {"check": {"tolerance": tolerance}}).check()["outputs"]["error"]
    assert error < tolerance < 1.4 * error


@pytest.mark.parametrize("format_", ["torch", "onnx"])
def test_top1(tmp_path, format_):
    assert staged(tmp_path, {"format": format_, "check": {"top1": 1}}).check()["top1"]["agreement"] == 1
    with pytest.raises(CheckError, match=r"top-1 agreement with the source model is 0\.\d+, under 0.99"):
        staged(tmp_path, PRUNED | {"format": format_, "check": {"top1": 0.99}}).check()


@pytest.mark.parametrize("format_", ["torch", "onnx"])
def test_a_metric_sees_the_source_and_the_artifact(tmp_path, format_):
    options = PRUNED | {"format": format_}
    scores = staged(tmp_path, options | {"check": metric("spread", 9, rows=5)}).check()["metric"]
    assert scores["artifact"] < scores["source"] / 2
    with pytest.raises(CheckError, match=r"spread falls from .*max_drop \(0.01\)"):
        staged(tmp_path, options | {"check": metric("spread", 0.01)}).check()


@pytest.mark.parametrize(("batch", "rows"), [(1, 5), (4, 10), (4, 3), (4, 1)])
def test_a_metric_may_feed_a_static_file_any_number_of_samples(tmp_path, batch, rows):
    options = {"format": "onnx", "dynamic": False, "check": metric("spread", 1, rows=rows)}
    scores = staged(tmp_path, options, dims={"batch": batch}).check()["metric"]
    assert scores["artifact"] == pytest.approx(scores["source"], rel=1e-5)


def test_top1_of_a_single_score_is_refused_since_it_could_not_fail(tmp_path):
    model = {"_target_": "torch.nn.Linear", "in_features": 16, "out_features": 1}
    with pytest.raises(CheckError, match="two or more classes"):
        staged(tmp_path, PRUNED | {"check": {"top1": 1}}, model=model).check()


@pytest.mark.parametrize(
    ("name", "keys", "hinted"),
    [("mask", {}, True), ("mask", {"range": [1, 2]}, False), ("attention_mask", {}, False)],
)
def test_a_mismatch_points_at_a_mask_that_may_hide_everything(tmp_path, name, keys, hinted):
    model = {"_target_": "torch.nn.Embedding", "num_embeddings": 2, "embedding_dim": 4}
    inputs = {name: {"shape": [2, 4], "dtype": "int64", **keys}}
    artifact = staged(
        tmp_path, {"dtype": "float16", "check": {"tolerance": 1e-9}}, model=model, inputs=inputs
    )
    with pytest.raises(CheckError, match="relative L2 error") as caught:
        artifact.check()
    assert (f"'{name}' holds random zeros and ones" in str(caught.value)) == hinted


def test_a_metric_that_never_runs_a_lossy_artifact_does_not_vouch_for_it(tmp_path):
    with pytest.raises(CheckError, match="ignores never called its first argument"):
        staged(tmp_path, PRUNED | {"check": metric("ignores", 0)}).check()


def test_a_metric_must_return_a_number(tmp_path):
    with pytest.raises(WeightsmithError, match="returned 'good', not a finite number"):
        staged(tmp_path, {"check": metric("no_number", 1)}).check()


def test_max_size_is_exact(tmp_path):
    size = staged(tmp_path, {}).path.stat().st_size
    assert staged(tmp_path, {"check": {"max_size": size}}).check()["max_size"]["size"] == size
    with pytest.raises(CheckError, match=rf"{size} bytes\), over check.max_size"):
        staged(tmp_path, {"check": {"max_size": size - 1}}).check()


def test_a_dropped_tensor_fails_only_if_the_outputs_need_it(tmp_path):
    assert staged(tmp_path, {"drop": ["aux.*"]}).check()["outputs"]["error"] == 0
    artifact = staged(tmp_path, {"drop": ["body.bias"], "check": {"tolerance": 1e9}})
    with pytest.raises(CheckError, match="needs one that keep or drop removes"):
        artifact.check()
    assert artifact.materials.model().module.body.bias.isfinite().all()


def test_a_source_that_gives_nan_vouches_for_nothing(tmp_path):
    torch.save(Net().state_dict() | {"head.bias": torch.full([4], torch.nan)}, tmp_path / "nan.pt")
    with pytest.raises(WeightsmithError, match="source model's output 'logits' at batch=1 holds NaN"):
        staged(tmp_path, {}, source={"path": "nan.pt"}).check()
