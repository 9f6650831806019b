"""Sound files as an input's `data`."""

import numpy as np
import pytest
import soundfile
from torch import nn

from tests.checks.models import staged
from tests.project import Project
from weightsmith.checks.samples import Sampling, sample_cases
from weightsmith.errors import WeightsmithError

pytestmark = pytest.mark.filterwarnings("ignore")
DATA = {"audio": "sounds/*", "rate": 8000}
SECONDS = (0.25, 0.125, 0.375)


class Gain(nn.Linear):
    def __init__(self):
        super().__init__(1, 1)

    def forward(self, x, state=None):
        y = x * self.weight[0] + self.bias
        return y if state is None else (y + state, y.mean()[None])


def tone(seconds, rate):
    return 0.5 * np.sin(2 * np.pi * 200 * np.arange(int(seconds * rate)) / rate)


@pytest.fixture(autouse=True)
def sounds(tmp_path):
    folder = tmp_path / "sounds"
    folder.mkdir()
    stereo = tone(SECONDS[0], 44100)[:, None] * [1.5, 0.5]
    soundfile.write(folder / "a.wav", stereo, 44100, subtype="PCM_24")
    soundfile.write(folder / "b.flac", tone(SECONDS[1], 48000), 48000)
    soundfile.write(folder / "c.WAV", tone(SECONDS[2], 8000), 8000, subtype="FLOAT")
    (folder / ".DS_Store").write_bytes(b"\0")


def samples(root, shape, dynamic=None, data=DATA, dtype="float32", **keys):
    inputs = {"x": {"shape": shape, "data": data, "dtype": dtype}} | keys.pop("inputs", {})
    model = staged(root, Gain, inputs=inputs, **keys).materials.model()
    cases = list(sample_cases(model, dynamic, Sampling(1000), as_stream=bool(model.spec.feeds)))
    assert all(case.rows for case in cases)
    return [case.inputs["x"].numpy() for case in cases]


@pytest.mark.parametrize(
    ("shape", "time", "dynamic", "length"),
    [
        (["batch", 1600], None, None, 1600),
        ([1, 1, 1600], None, None, 1600),
        ([1600], None, None, 1600),
        ([1, "time", 1], 100, None, 3000),
        (["time"], 100, None, 3000),
        (["batch", "time"], 4000, [], 4000),
    ],
)
def test_files_are_mixed_resampled_and_cut_or_filled(tmp_path, shape, time, dynamic, length):
    found = samples(tmp_path, shape, dynamic, dims={"time": time} if time else {})
    for sample, seconds in zip(found, SECONDS, strict=True):
        expected = tone(seconds, 8000)[:length]
        assert sample.ndim == len(shape) and sample.size == length
        np.testing.assert_allclose(sample.ravel()[60 : len(expected) - 60], expected[60:-60], atol=2e-3)
        assert not sample.ravel()[len(expected) :].any()


@pytest.mark.parametrize("shape", [[1, 2, 800], [1, 800, 2]])
def test_channels_are_kept_where_the_input_has_them(tmp_path, shape):
    stereo, mono, _ = (np.moveaxis(each[0], shape.index(2) - 1, 0) for each in samples(tmp_path, shape))
    np.testing.assert_allclose(stereo[0], 3 * stereo[1], atol=1e-4)
    assert stereo.max() > 0.7 and np.array_equal(*mono)


def test_a_stream_gets_each_file_piece_by_piece(tmp_path):
    state = {"inputs": {"state": {"shape": [1], "fill": 0}}, "outputs": {"y": {}, "s": {"feeds": "state"}}}
    pieces = samples(tmp_path, [1, 100], data=DATA | {"audio": "sounds/c.*"}, **state)
    np.testing.assert_allclose(np.concatenate(pieces[:30], axis=1)[0], tone(SECONDS[2], 8000), atol=1e-6)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"shape": [1, 80, 100]}, "For a spectrogram"),
        ({"shape": [1, 4, 100]}, "a.wav has 2 channels, and the input takes 4"),
        ({"dtype": "int16"}, "audio gives floats"),
        ({"data": {"audio": "sounds/*"}}, "data.rate: this key is required"),
        ({"data": {"audoi": "sounds/*"}}, "Did you mean 'audio'"),
        ({"data": DATA | {"audio": "notes.txt"}}, "notes.txt can't be read as sound"),
    ],
)
def test_what_does_not_fit_is_refused(tmp_path, keys, message):
    (tmp_path / "notes.txt").write_text("Recorded on Monday.")
    with pytest.raises(WeightsmithError, match=message):
        samples(tmp_path, **{"shape": [1, 100]} | keys)


@pytest.mark.slow
def test_they_calibrate_and_a_new_file_rebuilds(tmp_path):
    project = Project(tmp_path)
    recipe = {
        "source": "model",
        "model": {"_target_": "torch.nn.Conv1d", "_args_": [1, 32, 40]},
        "inputs": {"wave": {"shape": ["batch", 1, "time"], "data": DATA}},
        "dims": {"time": 400},
        "artifacts": {"int8": {"format": "onnx", "quantize": "static", "check": {"tolerance": 0.1}}},
    }
    project.recipe("net", recipe)
    assert "noise" not in project.doit().output
    soundfile.write(tmp_path / "sounds/d.ogg", tone(0.2, 22050), 22050)
    assert project.doit().outcomes == {"net:int8": "built"}
