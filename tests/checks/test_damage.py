"""A slice of benchmarks/damage, and tests that its judge and its report can't be satisfied cheaply."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np
import onnx
import pytest

from benchmarks.damage import subjects
from benchmarks.damage.harm import Harm, load
from benchmarks.damage.report import print_report
from benchmarks.damage.trials import Bench, Trial
from benchmarks.damage.worker import run_trial
from weightsmith.errors import CheckError


def trials_of(bench, artifact, count, **options):
    """The undamaged artifact, and then its injuries."""
    index = [setup.artifact for setup in bench.setups].index(artifact)
    return list(bench.trials(index, count, **options))


def publishing_everything():
    return patch("tests.staging.Staged.check", return_value={"warnings": [{"code": "noise-samples"}]})


@pytest.mark.parametrize(
    ("subject", "artifact"),
    [
        (subjects.classifier, "weights float16"),
        (subjects.detector, "torchscript"),
        (subjects.forecaster, "onnx float16"),
    ],
)
def test_harm_is_refused(tmp_path, subject, artifact):
    sound, *damaged = trials_of(Bench(subject, tmp_path), artifact, 7)
    assert (sound.verdict, sound.is_harmful) == ("published", False)
    harmful = [trial for trial in damaged if trial.is_harmful]
    assert {trial.verdict for trial in harmful} == {"refused"}
    assert {trial.by_outputs for trial in harmful} <= {"refused", None}


def test_a_quantized_graph_that_mixes_its_samples_is_refused(tmp_path):
    sound, mixing = trials_of(Bench(subjects.forecaster, tmp_path), "onnx int8", 1, kinds=["axis"])
    assert (sound.is_harmful, sound.verdict) == (False, "published")
    assert (mixing.is_harmful, mixing.verdict) == (True, "refused")


@pytest.mark.parametrize(
    ("subject", "artifact", "where"),
    [
        (subjects.normalizer, "torchscript float16", "gain 0.0001"),
        (subjects.unlinked_graphs, "onnx int8", "3000"),
        pytest.param(subjects.bert, "native float16", "3 × the limit", marks=pytest.mark.slow),
        pytest.param(subjects.bert, "native float16", "values × 5e-09", marks=pytest.mark.slow),
        pytest.param(subjects.tagger, "torchscript", "thins out long inputs", marks=pytest.mark.slow),
        pytest.param(subjects.unet, "torchscript", "shifts odd images", marks=pytest.mark.slow),
    ],
)
def test_checks_that_only_warn_are_found_out(tmp_path, subject, artifact, where):
    bench = Bench(subject, tmp_path)
    index = [(setup.artifact, setup.where) for setup in bench.setups].index((artifact, where))
    with publishing_everything():
        sound = trials_of(bench, artifact, 0, only=0)[0]
        (risky,) = bench.trials(index, 0)
    assert not sound.is_harmful
    assert not sound.measured.is_beyond(sound.gate)
    assert risky.is_missed


def test_the_judge_can_run_an_onnx_file_in_real_float16(tmp_path):
    """1000 × 1000 overflows, which onnxruntime hides."""
    text = """<ir_version: 8, opset_import: ["" : 17]>
        square (float[1] x) => (float[1] y) {
            half = Cast<to=10>(x)
            squared = Mul(half, half)
            back = Div(squared, half)
            y = Cast<to=1>(back)
        }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "square.onnx")
    with np.errstate(over="ignore"):
        (result,) = load(tmp_path / "square.onnx", None, in_half=True)(np.float32([1000]))
    assert np.isinf(result).all()


@pytest.mark.slow
def test_the_judge_sees_state_that_goes_wrong_late(tmp_path):
    with publishing_everything():
        sound, *damaged = trials_of(Bench(subjects.denoiser, tmp_path), "onnx", 0)
    assert not sound.is_harmful
    assert {trial.damage for trial in damaged if trial.is_missed} == {"leaky state", "capped state"}


@pytest.mark.parametrize(("error", "verdict"), [(CheckError("no"), "refused"), (KeyError("x"), "crashed")])
def test_checks_that_pass_nothing_are_found_out(tmp_path, error, verdict):
    with patch("tests.staging.Staged.check", side_effect=error):
        trials = trials_of(Bench(subjects.classifier, tmp_path), "weights", 0)
    assert [trial.verdict for trial in trials] == [verdict]
    assert print_report(trials) == 1


@pytest.mark.parametrize(
    ("gate", "changed", "error", "is_missed"),
    [
        ({"tolerance": 0.05}, 0.2, 0.06, True),
        ({"tolerance": 0.05}, 0.2, 0.04, False),
        ({"tolerance": 0.05}, 0.04, 0.06, False),
        ({"top1": 0.97}, 0.2, 0.0, True),
        ({"top1": 0.7}, 0.2, 9.0, False),
    ],
)
def test_only_harm_beyond_the_recipes_own_gate_is_listed(capsys, gate, changed, error, is_missed):
    trial = Trial("0/net/2/1", "onnx", "zeroed", "bias", gate, "published", measured=Harm(changed, error))
    assert print_report([trial, replace(trial, verdict="refused")]) == is_missed
    assert ("--trial 0/net/2/1" in capsys.readouterr().out) == is_missed


def test_a_trial_is_the_same_alone(tmp_path):
    last = trials_of(Bench(subjects.classifier, tmp_path, seed=1), "weights float16", 3)[-1]
    (alone,) = run_trial(last.name)
    assert (alone.damage, alone.where, alone.measured) == (last.damage, last.where, last.measured)
    assert alone.verdict == last.verdict
