"""Each output has a limit that fits it, and a gate counts only on real samples."""

import pytest
import torch
from torch import nn

from tests.checks.models import edit_weights, noise, staged, with_data
from weightsmith.errors import CheckError, WeightsmithError

PRUNED = {"prune": {"sparsity": 0.01, "only": ["first.weight"]}}


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 6, bias=False), nn.Linear(8, 6, bias=False)

    def forward(self, x):
        return self.first(x), self.second(x)


def heads(root, check, first=1.0, second=1.0, outputs=("a", "b"), **options):
    """With each head scaled, so that its error is known."""
    keys = with_data(root, noise(64, 8)) | {"outputs": outputs, "dims": {"batch": 16}}

    def scale(state):
        state["first.weight"] *= first
        state["second.weight"] *= second

    return edit_weights(staged(root, Heads, PRUNED | {"check": check} | options, **keys), scale)


def test_a_failure_names_the_worst_output(tmp_path):
    with pytest.raises(CheckError, match=r"output 'b' .* of 0\.3, .*Also over: 'a' \(0\.1\)"):
        heads(tmp_path, {"tolerance": 0.05}, 1.1, 1.3).check()


@pytest.mark.parametrize("in_artifact", [False, True])
def test_an_outputs_tolerance_replaces_the_artifacts(tmp_path, in_artifact):
    def checked(tolerance, first):
        if not in_artifact:
            outputs = {"a": {}, "b": {"tolerance": tolerance}}
            return heads(tmp_path, {"tolerance": 0.05}, first, 1.3, outputs).check()
        own = {"outputs": {"b": {"tolerance": tolerance}}, "check": {"tolerance": 0.05}}
        keys = with_data(tmp_path, noise(64, 8)) | {"outputs": ["a", "b"]}
        artifact = staged(tmp_path, Heads, PRUNED | own, **keys)
        return edit_weights(
            artifact, lambda state: (state["first.weight"].mul_(first), state["second.weight"].mul_(1.3))
        ).check()

    assert checked(0.4, 1)["outputs"]["by_output"] == {"b": {"error": 0.3, "tolerance": 0.4}}
    with pytest.raises(CheckError, match=r"output 'b' .* over the tolerance 0\.2"):
        checked(0.2, 1)
    with pytest.raises(CheckError, match=r"output 'a' .* over the tolerance 0\.05"):
        checked(0.4, 1.1)


def test_tolerances_for_only_some_outputs_leave_the_others_unbounded(tmp_path):
    with pytest.raises(CheckError, match="no safe default"):
        heads(tmp_path, {}, outputs={"a": {"tolerance": 0.1}, "b": {}}).check()
    assert heads(tmp_path, {}, outputs={"a": {"tolerance": 0.1}, "b": {"tolerance": 0.1}}).warnings() == {}


def test_a_tolerance_for_an_output_that_is_not_there_is_refused(tmp_path):
    with pytest.raises(WeightsmithError, match=r"outputs\.c: there is no such output"):
        staged(tmp_path, Heads, {"outputs": {"c": {"tolerance": 1}}}, outputs=["a", "b"])


def test_an_output_that_the_gate_does_not_look_at_may_not_be_ruined(tmp_path):
    assert heads(tmp_path, {"top1": 0.9}, second=1.05).warnings() == {}
    assert "outputs: {b: {tolerance" in heads(tmp_path, {"top1": 0.9}, second=0).failures()["outlier"]


def test_cosine_is_the_mean_over_the_rows(tmp_path):
    def shifted(least):
        return edit_weights(
            heads(tmp_path, {"cosine": least}), lambda state: state["first.weight"].add_(0.02)
        )

    artifact, x = shifted(0.9), torch.tensor(noise(64, 8)).float()
    actual = x @ torch.load(artifact.path)["first.weight"].T
    expected = torch.cosine_similarity(actual, artifact.materials.model().module.first(x)).mean().item()
    assert artifact.check()["cosine"] == {"similarity": pytest.approx(expected, abs=1e-6), "least": 0.9}
    with pytest.raises(CheckError, match=r"cosine similarity .* under 0\.9999"):
        shifted(0.9999).check()


def test_cosine_looks_at_a_sentence_embedding_and_ignores_its_length(tmp_path):
    outputs = ("tokens", "sentence_embedding")
    assert heads(tmp_path, {"cosine": 0.99}, second=2, outputs=outputs).check()["cosine"]["similarity"] == 1
    with pytest.raises(CheckError, match="cosine similarity"):
        heads(tmp_path, {"cosine": 0.99}, second=-1, outputs=outputs).check()


@pytest.mark.parametrize("check", [{"top1": 0.5}, {"cosine": 0.5}])
@pytest.mark.parametrize("options", [{"dtype": "float16"}, {"prune": {"sparsity": 0.1}}])
def test_a_gate_that_saw_only_noise_fails(tmp_path, options, check):
    assert "only noise" in staged(tmp_path, "Plain", options | {"check": check}).failures()["noise-samples"]
    accepted = options | {"check": check | {"accept": ["noise-samples"]}}
    assert staged(tmp_path, "Plain", accepted).check()["accepted"]["failures"]


def test_a_file_that_is_not_run_is_still_read_back(tmp_path):
    options = {"prune": {"sparsity": 0.9}, "check": {"run": False}}
    artifact = staged(tmp_path, "Plain", options)
    assert set(artifact.check()) == {"read_back", "not_run"}
    torch.save({name: tensor + 1 for name, tensor in torch.load(artifact.path).items()}, artifact.path)
    with pytest.raises(CheckError, match="read back"):
        artifact.check()
    with pytest.raises(WeightsmithError, match="no outputs are compared"):
        staged(tmp_path, "Plain", {"check": {"run": False, "top1": 0.9}})


@pytest.mark.slow
def test_an_export_that_is_known_to_be_wrong_fails_without_being_run_again(tmp_path):
    with pytest.raises(CheckError, match="wrong when it was exported"):
        staged(tmp_path, Traced, {"format": "onnx", "check": {"run": False}}).check()


class Traced(Heads):
    def forward(self, x):
        return self.first(x) * (2 if torch.jit.is_tracing() or torch.compiler.is_exporting() else 1)
