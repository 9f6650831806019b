"""A slice of benchmarks/damage: no harmful artifact passes in silence, and no sound one is doubted."""

from unittest.mock import patch

import pytest

from benchmarks.damage import subjects
from benchmarks.damage.trials import Bench


@pytest.mark.parametrize(
    ("subject", "artifact"),
    [
        (subjects.classifier, "weights float16"),
        (subjects.detector, "torchscript"),
        (subjects.forecaster, "onnx float16"),
    ],
)
def test_harm_is_caught(tmp_path, subject, artifact):
    sound, *damaged = Bench(subject, tmp_path).injected(artifact, 7)
    assert (sound.verdict, sound.is_harmful) == ("passed", False)
    harmful = [trial for trial in damaged if trial.is_harmful]
    assert harmful
    assert [trial for trial in harmful if "passed" in (trial.verdict, trial.by_outputs)] == []


def test_a_quantized_graph_that_mixes_its_samples_is_refused(tmp_path):
    trials = Bench(subjects.forecaster, tmp_path).injected("onnx int8", 1, kinds=["axis"])
    assert [(trial.is_harmful, trial.verdict) for trial in trials] == [(False, "passed"), (True, "refused")]


def test_checks_that_see_nothing_are_found_out(tmp_path):
    with patch("tests.staging.Staged.check", return_value={}):
        trials = list(Bench(subjects.classifier, tmp_path).injected("weights", 5))
    assert any(trial.is_missed for trial in trials)
