"""State is fed back over the samples as one long stream, in the check and in a calibration."""

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

from tests.checks.models import edit_weights, staged, with_data
from weightsmith.errors import CheckError

SAMPLES = np.random.RandomState(0).rand(300, 8).astype(np.float32)
STATIC = {"format": "onnx", "quantize": "static", "check": {"tolerance": 0.05}}
PRUNED = {"prune": {"sparsity": 0.01, "only": ["read.weight"]}}


class Slow(nn.Module):
    """Its memory takes about a hundred steps to fill."""

    def __init__(self):
        super().__init__()
        self.write, self.read = nn.Linear(8, 16), nn.Linear(32, 4)
        self.decay = nn.Parameter(torch.tensor(127 / 128))

    def forward(self, x, memory):
        hidden = self.write(x).relu()
        memory = self.decay * memory + 0.01 * hidden
        return self.read(torch.cat([hidden, 4 * memory], 1)), memory

    def counts(self, x, memory):
        return self.write(x) * (memory[:, :1] / 1000).sin(), memory + 1

    def fades(self, x, memory):
        """`read` matters only while the count is small."""
        return self.read(x.repeat(1, 4)) * (memory[:, :1] < 300) + x[:, :4], memory + 1

    def only_state(self, x, memory):
        return self(x, memory)[1]


class Cached(nn.Module):
    def __init__(self):
        super().__init__()
        self.positions = nn.Embedding(12, 8)

    def forward(self, x, past):
        present = torch.cat([past, x[:, None]], 1)
        return (present + self.positions(torch.arange(present.shape[1]))).mean(1), present


def stream(root, options, samples=SAMPLES, **keys):
    x = {"shape": ["batch", 8]} if samples is None else with_data(root, samples)["inputs"]["x"]
    inputs = {"x": x, "memory": {"shape": ["batch", 16], "fill": 0}}
    outputs = {"y": {"at": 0}, "next": {"at": 1, "feeds": "memory"}}
    return staged(root, Slow, options, **{"inputs": inputs, "outputs": outputs} | keys)


@pytest.mark.parametrize(
    ("options", "samples", "steps"),
    [
        ({"format": "torchscript"}, SAMPLES, 256),
        ({"format": "torchscript"}, SAMPLES[:5], 256),
        ({"format": "torchscript"}, None, 64),
        (PRUNED | {"check": {"tolerance": 0.1, "samples": 100}}, SAMPLES, 100),
        (PRUNED | {"check": {"tolerance": 0.1}}, SAMPLES, 600),
        (PRUNED | {"check": {"tolerance": 0.1, "steps": 20}}, SAMPLES, 20),
    ],
)
def test_how_long_the_stream_is(tmp_path, options, samples, steps):
    assert stream(tmp_path, options, samples).check()["outputs"]["steps"] == steps


def test_a_slow_drift_fails_unless_the_streams_are_short(tmp_path):
    def drifting(**check):
        artifact = stream(tmp_path, PRUNED | {"check": {"tolerance": 0.05, **check}})
        return edit_weights(artifact, lambda state: state["decay"].fill_(0.997))

    with pytest.raises(CheckError, match=r"'y' over 300 samples and 600 steps .*check\.steps"):
        drifting().check()
    assert drifting(steps=4).check()["outputs"]["error"] < 0.01


@pytest.mark.slow
def test_a_count_is_followed_past_where_float16_stops(tmp_path):
    with pytest.raises(CheckError, match="4096 steps"):
        stream(tmp_path, {"format": "torchscript", "dtype": "float16"}, call="counts").check()


@pytest.mark.slow
def test_the_long_end_of_a_stream_does_not_hide_its_start(tmp_path):
    artifact = stream(tmp_path, PRUNED | {"check": {"tolerance": 0.1}}, call="fades")
    with pytest.raises(CheckError, match="300 samples and 300 steps"):
        edit_weights(artifact, lambda state: state["read.bias"].add_(0.15)).check()


def test_calibration_sees_the_state_of_a_long_stream(tmp_path):
    artifact = stream(tmp_path, STATIC)
    reported = artifact.check()["outputs"]["error"]
    model, file = artifact.materials.model().module, onnxruntime.InferenceSession(artifact.path)
    memory, file_memory, pairs = torch.zeros(1, 16), np.zeros((1, 16), np.float32), []
    for x in np.tile(SAMPLES, (2, 1))[:, None]:
        expected, memory = model(torch.from_numpy(x), memory)
        actual, file_memory = file.run(None, {"x": x, "memory": file_memory})
        pairs.append((expected.detach().numpy(), actual))
    expected, actual = np.array(pairs).swapaxes(0, 1)
    assert np.linalg.norm(actual - expected) / np.linalg.norm(expected) == pytest.approx(reported, rel=1e-2)


def test_a_lossy_files_state_has_a_tolerance_only_if_it_is_given_one_or_is_all_that_there_is(tmp_path):
    def with_other_state(**keys):
        artifact = stream(tmp_path, PRUNED | {"check": {"tolerance": 0.05}}, **keys)

        def change(state):
            state["write.weight"] *= 2
            state["write.bias"] *= 2
            state["read.weight"] /= 2

        return edit_weights(artifact, change)

    assert with_other_state().check()["outputs"]["error"] < 0.05
    outputs = {"y": {"at": 0}, "next": {"at": 1, "feeds": "memory", "tolerance": 0.5}}
    with pytest.raises(CheckError, match=r"output 'next'.* over the tolerance 0\.5"):
        with_other_state(outputs=outputs).check()
    with pytest.raises(CheckError, match="output 'next'"):
        with_other_state(call="only_state", outputs={"next": {"feeds": "memory"}}).check()


def test_a_cache_that_is_full_starts_a_new_stream(tmp_path):
    inputs = with_data(tmp_path, SAMPLES[:40])["inputs"] | {"past": {"shape": ["batch", "past", 8]}}
    outputs = {"y": {"at": 0}, "present": {"at": 1, "feeds": "past"}}
    artifact = staged(
        tmp_path, Cached, {"format": "torchscript"}, inputs=inputs, outputs=outputs, dims={"past": 0}
    )
    figures = artifact.check()["outputs"]
    assert (figures["steps"], figures["samples"]) == (12, 40)
