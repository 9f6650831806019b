"""Each warning shows for the model that earns it, and for no sound one."""

import pytest
import torch

from tests.checks import models
from tests.checks.models import noise, staged, with_data
from weightsmith.errors import CheckError

HALF = {"dtype": "float16"}
ONNX = {"format": "onnx", "exporter": "torchscript"}
PRUNED = {"prune": {"sparsity": 0.2}, "check": {"tolerance": 0.5}}
TIME = {"inputs": {"x": {"shape": ["batch", "time", 8]}}, "dims": {"time": 4}}


@pytest.mark.parametrize("options", [HALF, ONNX, PRUNED, ONNX | {"quantize": "dynamic"} | PRUNED])
@pytest.mark.parametrize("call", ["forward", "guards", "caches_a_grid", "counts", "harmless_branch"])
def test_a_sound_model_with_real_samples_gets_none(tmp_path, options, call):
    keys = with_data(tmp_path, noise(40, 8)) | {"dims": {"batch": 8}}
    assert staged(tmp_path, "Habits", options, call=call, **keys).warnings() == {}


@pytest.mark.parametrize(
    ("call", "options", "code", "words"),
    [
        ("saturates", HALF, "constant-output", "'output' is the same"),
        ("ignores_inputs", HALF, "constant-output", "'output' is the same"),
        ("passes_through", HALF, "weights-unused", "no output depends"),
        ("forward", PRUNED, "noise-samples", "inputs.x.data"),
        ("remembers", ONNX, "stateful-model", "'grid'"),
        ("warms_up", ONNX, "stateful-model", "'calls'"),
        ("has_key_frames", ONNX, "stateful-model", "'frames'"),
        ("fills_a_window", ONNX, "stateful-model", "'seen'"),
        ("with_a_cache", ONNX, "left-out-output", "'cache' (a Cache)"),
        ("rare_branch", ONNX, "frozen-branch", "tests/checks/models.py:"),
    ],
)
def test_a_check_that_proves_little_says_so(tmp_path, call, options, code, words):
    warnings = staged(tmp_path, "Habits", options, call=call).warnings()
    assert list(warnings) == [code] and words in warnings[code]


def test_state_that_spoils_the_export_is_named_in_its_failure(tmp_path):
    with pytest.raises(CheckError, match=r"leaves state on the model \('running'\)"):
        staged(tmp_path, "Habits", ONNX, call="accumulates").check()


def test_empty_outputs_vouch_for_nothing(tmp_path):
    warnings = staged(tmp_path, "Detector", {"drop": ["box.*"]}, {"threshold": 99}).warnings()
    assert list(warnings) == ["empty-output"]


def test_an_output_left_to_a_metric_needs_one(tmp_path):
    outputs = {"y": {"compare": "metric"}}
    assert list(staged(tmp_path, "Plain", HALF, outputs=outputs).warnings()) == ["unchecked-output"]


def test_a_weights_file_keeps_branches_and_state_so_they_earn_no_warning(tmp_path):
    for call in ("rare_branch", "accumulates", "with_a_cache"):
        assert staged(tmp_path, "Habits", HALF, call=call).warnings() == {}


@pytest.mark.parametrize("call", ["normalises", "loops"])
def test_an_input_that_goes_the_other_way_is_found_and_fails(tmp_path, call):
    with pytest.raises(CheckError, match=r"scaled by .*Tracing freezes what tests/checks/models.py:\d+"):
        staged(tmp_path, "Habits", ONNX, call=call).check()


def test_one_odd_sample_among_many_is_found(tmp_path):
    samples = noise(300, 8)
    samples[222, 0] = 0.123
    with pytest.raises(CheckError, match="on sample 222"):
        staged(tmp_path, "Habits", ONNX, call="rare_branch", **with_data(tmp_path, samples)).check()


def test_inputs_keep_to_their_range(tmp_path):
    inputs = {"x": {"shape": ["batch", 8], "range": [0, 1]}}
    assert list(staged(tmp_path, "Habits", ONNX, call="normalises", inputs=inputs).warnings()) == [
        "frozen-branch"
    ]


def test_a_size_that_is_frozen_fails_at_a_much_larger_one(tmp_path):
    keys = TIME | {"call": "takes_some", "dims": {"time": 30}}
    with pytest.raises(CheckError, match=r"at batch=1, time=\d+"):
        staged(tmp_path, "Habits", ONNX, **keys).check()
    assert staged(tmp_path, "Habits", ONNX | {"dynamic": ["batch"]}, **keys).warnings() == {}


def test_a_size_that_no_probe_takes_the_other_way_is_named(tmp_path):
    assert (
        "x.shape[1] < 10**6"
        in staged(tmp_path, "Habits", ONNX, call="long_branch", **TIME).warnings()["frozen-size"]
    )


@pytest.mark.parametrize(("given", "warned"), [({}, True), ({"range": [0, 1]}, False), ({"fill": 0}, False)])
def test_an_input_of_noise_beside_real_samples(tmp_path, given, warned):
    inputs = with_data(tmp_path, noise(40, 8))["inputs"] | {"shift": {"shape": ["batch", 8], **given}}
    warnings = staged(tmp_path, "Habits", PRUNED, call="shifts", inputs=inputs).warnings()
    assert ("its input 'shift' was noise" in warnings.get("noise-samples", "")) == warned


def test_a_warning_can_be_accepted(tmp_path):
    options = PRUNED | {"check": {"tolerance": 0.5, "accept": ["noise-samples"]}}
    results = staged(tmp_path, "Plain", options).check()
    assert "warnings" not in results and results["accepted"] == {"warnings": ["noise-samples"]}


@pytest.mark.parametrize(("how", "warned"), [("log", True), ("print", True), ("fine", False)])
def test_a_constructor_that_reports_new_weights(tmp_path, how, warned):
    warnings = staged(tmp_path, "reporting", arguments={"how": how}).warnings()
    assert ("initialised bias anew" in warnings.get("new-weights", "")) == warned
    torch.save(models.Plain().state_dict(), tmp_path / "net.pt")
    assert staged(tmp_path, "reporting", arguments={"how": how}, source={"path": "net.pt"}).warnings() == {}


def test_saved_hyperparameters_that_contradict_the_arguments(tmp_path):
    saved = {"state_dict": models.Plain().state_dict(), "hyper_parameters": {"slope": 0.3}}
    torch.save(saved, tmp_path / "last.ckpt")
    source = {"path": "last.ckpt"}
    assert "slope" in staged(tmp_path, "Sloped", source=source).warnings()["hyperparameters"]
    assert staged(tmp_path, "Sloped", arguments={"slope": 0.3}, source=source).warnings() == {}


def padded(root, call, **constants):
    inputs = TIME["inputs"] | {"lengths": {"shape": ["batch"], "dtype": "int64", "fill": "time"}}
    inputs |= {name: {"value": value} for name, value in constants.items()}
    options = ONNX | {"dynamic": False}
    return staged(root, "Padded", options, call=call, inputs=inputs, dims={"batch": 2, "time": 4})


def test_lengths_are_also_tried_below_the_size_that_fills_them(tmp_path):
    with pytest.raises(CheckError, match=r"with shorter 'lengths'.* has the shape"):
        padded(tmp_path, "packed").check()
    assert padded(tmp_path, "packed", total_length=True).warnings() == {}


def test_outputs_that_differ_under_fused_attention(tmp_path):
    assert list(padded(tmp_path, "pooled").warnings()) == ["fused-attention"]
    assert padded(tmp_path, "pooled", masked=True).warnings() == {}
