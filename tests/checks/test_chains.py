"""Graphs that feed each other are run together, and no graph is held to nothing."""

import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

from tests.checks.models import noise
from tests.staging import Staged
from weightsmith.errors import CheckError, WeightsmithError

SAMPLES = noise(200, 32).astype(np.float32)
INT8 = {"format": "onnx", "quantize": "dynamic"}


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Linear(32, 16), nn.Linear(16, 5)
        # The encoder ignores this input, but dynamic int8 rounds all others to zero beside a huge one.
        self.encoder.weight.data[:, 0] = 0


def pair(root, options, feeds="decoder.hidden", samples=SAMPLES, width=16, **keys):
    root = Path(tempfile.mkdtemp(dir=root))
    np.save(root / "y.npy", np.arange(200) % 5)
    encoder = {"shape": ["batch", 32]}
    if samples is not None:
        np.save(root / "x.npy", samples)
        encoder["data"] = "x.npy"
    recipe = {
        "source": "model",
        "model": {"_target_": f"{__name__}.Pair"},
        "graphs": {
            "encoder": {"call": "encoder", "inputs": {"x": encoder}, "outputs": {"states": {"feeds": feeds}}},
            "decoder": {
                "call": "decoder",
                "inputs": {"hidden": {"shape": ["batch", width]}},
                "outputs": ["y"],
            },
        },
        "artifacts": {"it": options},
    }
    return Staged(root, recipe | keys)


def with_a_huge_input():
    samples = SAMPLES.copy()
    samples[:, 0] = 2000
    return samples


@pytest.mark.parametrize("quantize", ["dynamic", "static"])
def test_the_gate_is_what_the_consumer_measures_end_to_end(tmp_path, quantize):
    artifact = pair(tmp_path, INT8 | {"quantize": quantize, "check": {"top1": 0.9}})
    results = artifact.check()
    encoder, decoder = (
        onnxruntime.InferenceSession(artifact.path / f"{name}.onnx") for name in ("encoder", "decoder")
    )
    answers = [decoder.run(None, {"hidden": encoder.run(None, {"x": x[None]})[0]})[0] for x in SAMPLES]
    model = artifact.materials.session().reference().module
    expected = model.decoder(model.encoder(torch.from_numpy(SAMPLES))).argmax(1).numpy()
    assert results["top1"]["agreement"] == (np.concatenate(answers).argmax(1) == expected).mean()
    assert results["outputs"] == results["graphs"]["decoder"]["outputs"] and "warnings" not in results


@pytest.mark.parametrize("check", [{"top1": 0.9}, {"tolerance": 0.1}, {"cosine": 0.99}])
def test_a_ruined_encoder_fails_at_the_end(tmp_path, check):
    with pytest.raises(CheckError, match=r"^graph 'decoder': "):
        pair(tmp_path, INT8 | {"check": check}, samples=with_a_huge_input()).check()


def test_a_weights_file_is_run_through_the_chain_too(tmp_path):
    options = {
        "format": "torch",
        "prune": {"sparsity": 0.9, "only": ["encoder.weight"]},
        "check": {"top1": 0.9},
    }
    with pytest.raises(CheckError, match="graph 'decoder': top-1 agreement"):
        pair(tmp_path, options).check()


def test_labels_are_those_of_the_first_graphs_samples(tmp_path):
    results = pair(tmp_path, INT8 | {"check": {"accuracy_drop": 0.05}}, labels="y.npy").check()
    assert 0.1 < results["accuracy"]["source"] < 0.3


def test_without_a_link_each_graph_needs_a_tolerance(tmp_path):
    with pytest.raises(CheckError, match=r"(?s)graph 'decoder': .*tolerance: 0\.0\d+.*feeds: GRAPH\.INPUT"):
        pair(tmp_path, INT8 | {"check": {"top1": 0.9}}, feeds=None).check()
    bounded = INT8 | {"check": {"top1": 0.9}, "outputs": {"y": {"tolerance": 0.05}}}
    assert pair(tmp_path, bounded, feeds=None).check()["graphs"]["decoder"]["outputs"]["by_output"]["y"]


def score(predict):
    return predict(torch.ones(1, 16)).mean()


def test_a_metric_of_the_last_graph_does_not_vouch_for_the_first(tmp_path):
    metric = {"_target_": f"{__name__}.score", "max_drop": 1}
    with pytest.raises(CheckError, match=r"graph 'encoder': .*no safe default"):
        pair(tmp_path, INT8 | {"check": {"metric": metric}}).check()


def test_a_graph_that_is_exported_without_the_one_that_it_feeds_has_its_own_bound(tmp_path):
    options = INT8 | {"graphs": ["encoder"], "check": {"tolerance": 0.1}}
    with pytest.raises(CheckError, match="output 'states'"):
        pair(tmp_path, options, samples=with_a_huge_input()).check()


def test_a_chain_that_starts_from_noise_says_where_to_give_samples(tmp_path):
    failure = pair(tmp_path, INT8 | {"check": {"top1": 0.5}}, samples=None).failures()["noise-samples"]
    assert "inputs.x.data" in failure


def test_a_link_that_does_not_fit_is_named(tmp_path):
    with pytest.raises(WeightsmithError, match=r"'decoder\.h' is no input tensor.*decoder\.hidden"):
        pair(tmp_path, {"format": "torch"}, feeds="decoder.h")
    circle = {
        name: {"call": name, "inputs": {"x": {"shape": [1, 16]}}, "outputs": {"y": {"feeds": f"{other}.x"}}}
        for name, other in (("encoder", "decoder"), ("decoder", "encoder"))
    }
    with pytest.raises(WeightsmithError, match="leads in a circle"):
        pair(tmp_path, {"format": "torch"}, graphs=circle)
