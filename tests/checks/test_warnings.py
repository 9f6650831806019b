"""Each finding shows for the model that earns it, and for no sound one."""

import pytest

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
    ],
)
def test_a_check_that_proves_little_says_so(tmp_path, call, options, code, words):
    warnings = staged(tmp_path, "Habits", options, call=call).warnings()
    assert list(warnings) == [code] and words in warnings[code]


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ("remembers", "'grid'"),
        ("warms_up", "'calls'"),
        ("has_key_frames", "'frames'"),
        ("fills_a_window", "'seen'"),
    ],
)
def test_state_that_the_file_lacks_fails(tmp_path, call, words):
    assert words in staged(tmp_path, "Habits", ONNX, call=call).failures()["stateful-model"]


def test_a_failure_gives_the_line_that_accepts_it_and_is_kept_when_accepted(tmp_path):
    with pytest.raises(CheckError, match=r"check: \{accept: \[noise-samples, stateful-model\]\}"):
        staged(tmp_path, "Habits", ONNX | {"check": {"accept": ["noise-samples"]}}, call="warms_up").check()
    results = staged(
        tmp_path, "Habits", ONNX | {"check": {"accept": ["stateful-model"]}}, call="warms_up"
    ).check()
    assert [each["code"] for each in results["accepted"]["failures"]] == ["stateful-model"]
    assert "warnings" not in results


def test_information_is_no_warning(tmp_path):
    results = staged(tmp_path, "Habits", ONNX, call="with_a_cache").check()
    assert "warnings" not in results and "'cache' (a Cache)" in results["notes"][0]["message"]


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


@pytest.mark.parametrize(("given", "warned"), [({}, True), ({"range": [0, 1]}, False), ({"fill": 0}, False)])
def test_an_input_of_noise_beside_real_samples(tmp_path, given, warned):
    inputs = with_data(tmp_path, noise(40, 8))["inputs"] | {"shift": {"shape": ["batch", 8], **given}}
    warnings = staged(tmp_path, "Habits", PRUNED, call="shifts", inputs=inputs).warnings()
    assert ("its input 'shift' was noise" in warnings.get("noise-samples", "")) == warned


def test_a_warning_can_be_accepted(tmp_path):
    options = PRUNED | {"check": {"tolerance": 0.5, "accept": ["noise-samples"]}}
    results = staged(tmp_path, "Plain", options).check()
    assert "warnings" not in results and results["accepted"] == {"warnings": ["noise-samples"]}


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
    assert list(padded(tmp_path, "pooled").failures()) == ["fused-attention"]
    assert padded(tmp_path, "pooled", masked=True).warnings() == {}
