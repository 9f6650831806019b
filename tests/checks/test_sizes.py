"""A dynamic axis is a promise: the file is tried at odd, small and long sizes, and past the code's limits."""

import math

import onnx
import onnxruntime
import pytest
import torch
import yaml
from torch import nn
from torch.nn import functional

from tests.checks.models import Plain, noise, staged, with_data
from tests.staging import Staged
from weightsmith.errors import WeightsmithError
from weightsmith.models.value_flow import CallWatcher

ONNX = {"format": "onnx", "exporter": "torchscript"}
TRACED = {"format": "torchscript"}
FRAMES = {"x": {"shape": ["batch", "time", 8]}}


class Frames(Plain):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.zeros(20_000))

    def truncates(self, x):
        if x.shape[1] > 30_000:
            x = x[:, :30_000]
        return self(x).mean(1)

    def takes_the_least(self, x):
        return self(x[:, : min(x.shape[1], 30_000)]).mean(1)

    def compares_with_a_table(self, x):
        return self(x).mean(1) * (2 if x.shape[1] > self.table.shape[0] else 1)

    def compares_a_number(self, x):
        return self(x).mean(1) * (2 if int(x.shape[1]) > 30_000 else 1)

    def counts_blocks(self, x):
        return self(x).mean(1) * (2 if x.shape[1] // 512 > 40 else 1)

    def has_a_special_length(self, x):
        return self(x).mean(1) * (2 if x.shape[1] == 77 else 1)

    def tests_parity(self, x):
        return self(x).mean(1) * (2 if x.shape[1] % 2 else 1)

    def treats_one_frame_apart(self, x):
        return self(x).mean(1) * (2 if x.shape[1] == 1 else 1)

    def loops_over_chunks(self, x):
        return sum(self(x[:, start : start + 16_000]).mean(1) for start in range(0, x.shape[1], 16_000))

    def rounds_chunks_up(self, x):
        return self(x).mean(1) * math.ceil(x.shape[1] / 16_000)

    def splits(self, x):
        return sum(self(chunk).mean(1) for chunk in x.split(16_000, dim=1))

    def has_a_huge_limit(self, x):
        return self(x if x.shape[1] < 10**9 else -x)

    def copies_past_a_huge_limit(self, x):
        return self(x.contiguous() if x.numel() > 2**40 else x)

    def refuses_past_a_limit(self, x):
        if x.shape[1] <= 500 and len(x) > 0:
            return self(x)
        raise ValueError("too long")

    def pads_to_a_window(self, x):
        padding = -x.shape[1] % 7
        return self(functional.pad(x, (0, 0, 0, padding))).unflatten(1, (-1, 7)).mean(2)

    def needs_multiples(self, x):
        return self(x).unflatten(1, (-1, 4)).mean(2)


class Compiled(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.jit.script(nn.Linear(8, 4))

    def forward(self, x):
        return self.layer(x[:, :30_000] if x.shape[1] > 30_000 else x).mean(1)


class Untraceable(Plain):
    def forward(self, x):
        if torch.jit.is_tracing():
            raise RuntimeError("no trace")
        return super().forward(x)


class Pictures(nn.Conv2d):
    def __init__(self):
        super().__init__(2, 2, 1)

    def turns_tall_ones(self, x):
        return self(x).flip(2) if x.shape[2] > x.shape[3] else self(x)

    def turns_wide_ones(self, x):
        return self(x).flip(2) if x.shape[2] < x.shape[3] else self(x)

    def limits_the_area(self, x, most=100_000):
        return self(x).mean((2, 3)) * (2 if x.shape[2] * x.shape[3] > most else 1)

    def limits_a_huge_area(self, x):
        return self.limits_the_area(x, 10**8)

    def limits_both(self, x):
        return self(x).flip(2) if x.shape[2] > 300 and x.shape[3] > 200 else self(x)

    def limits_the_shorter(self, x):
        return self(x).flip(2) if min(x.shape[2:]) > 256 else self(x)

    def has_a_native_size(self, x):
        return self(x).flip(2) if x.shape[2:] != (256, 192) else self(x)

    def cuts_off(self, x):
        return self(x[:, :, :512])

    def evens_out(self, x):
        return functional.interpolate(functional.max_pool2d(self(x), 2, ceil_mode=True), scale_factor=2)

    def attends(self, x):
        pixels = self(x).flatten(2).transpose(1, 2)[:, None]
        if pixels.numel() > 2**31:
            pixels = pixels.contiguous()
        return functional.scaled_dot_product_attention(pixels, pixels, pixels)


def frames(root, call, options=TRACED, time=100):
    return staged(root, Frames, options, call=call, inputs=FRAMES, dims={"time": time})


def pictures(root, call, side=16):
    inputs = {"x": {"shape": ["batch", 2, "height", "width"]}}
    return staged(root, Pictures, TRACED, call=call, inputs=inputs, dims={"height": side, "width": side})


@pytest.mark.parametrize(
    "call",
    [
        "truncates",
        "takes_the_least",
        "compares_with_a_table",
        "compares_a_number",
        "counts_blocks",
        "has_a_special_length",
        "tests_parity",
        "treats_one_frame_apart",
        "loops_over_chunks",
        "rounds_chunks_up",
        "splits",
    ],
)
def test_the_size_at_which_the_code_goes_another_way_is_found(tmp_path, call):
    failure = frames(tmp_path, call).failures()["frozen-size"]
    assert "relative L2 error" in failure or "it fails at" in failure
    assert "tests/checks/test_sizes.py:" in failure and "dims: {time: {size: 100, " in failure


@pytest.mark.parametrize(
    ("call", "safe", "unsafe"), [("limits_the_area", 316, 400), ("limits_a_huge_area", 9999, 10_001)]
)
def test_a_limit_that_only_both_sides_together_reach_is_found(tmp_path, call, safe, unsafe):
    assert pictures(tmp_path, call, {"size": 16, "max": safe}).warnings() == {}
    failure = pictures(tmp_path, call, {"size": 16, "max": unsafe}).failures()["frozen-size"]
    assert f"height: {{size: 16, max: {safe}}}, width: {{size: 16, max: {safe}}}" in failure


def test_a_limit_beside_a_compiled_module_is_found(tmp_path):
    assert "frozen-size" in staged(tmp_path, Compiled, TRACED, inputs=FRAMES, dims={"time": 100}).failures()


def test_limits_that_cannot_be_looked_for_are_a_warning_unless_each_axis_has_a_max(tmp_path):
    def findings(batch):
        materials = staged(tmp_path, Untraceable, dims={"batch": batch}).materials
        return [finding.code for finding in materials.test_inputs(["batch"]).probes.findings]

    assert findings(2) == ["not-observed"] and findings({"size": 2, "max": 8}) == []


@pytest.mark.parametrize(
    "call", ["turns_tall_ones", "turns_wide_ones", "limits_both", "limits_the_shorter", "has_a_native_size"]
)
def test_a_branch_on_both_sides_is_found(tmp_path, call):
    assert "frozen-size" in pictures(tmp_path, call).failures()


@pytest.mark.parametrize(
    "call", ["copies_past_a_huge_limit", "refuses_past_a_limit", "pads_to_a_window", "needs_multiples"]
)
def test_a_model_that_is_right_at_every_size_that_it_takes_builds(tmp_path, call):
    assert frames(tmp_path, call).warnings() == {}


@pytest.mark.slow
def test_a_limit_that_is_too_large_to_try_fails_until_the_range_ends_before_it(tmp_path):
    failure = frames(tmp_path, "has_a_huge_limit").failures()["frozen-size"]
    assert "x.shape[1] < 10**9" in failure and "max: 999999999}" in failure
    warnings = frames(tmp_path, "has_a_huge_limit", time={"size": 100, "max": 10**8}).warnings()
    assert list(warnings) == ["untried-size"]


@pytest.mark.parametrize(
    ("call", "limits", "tried"),
    [
        ("truncates", {"max": 30_000}, [1, 30_000]),
        ("loops_over_chunks", {"min": 7, "max": 16_000}, [7, 16_000]),
        ("tests_parity", {"max": 501, "multiple_of": 2}, [2, 500]),
        ("treats_one_frame_apart", {"min": 2, "max": 100}, [2, 100]),
    ],
)
def test_a_range_is_checked_to_its_ends_and_no_further(tmp_path, call, limits, tried):
    results = frames(tmp_path, call, time={"size": 100} | limits).check()
    assert results["outputs"]["sizes"]["time"] == {"tried": tried} | limits and "warnings" not in results


def test_a_range_that_is_too_wide_fails(tmp_path):
    assert "frozen-size" in frames(tmp_path, "truncates", time={"size": 100, "max": 40_000}).failures()
    with pytest.raises(WeightsmithError, match=r"dims\.time\.max: at time=600 the source model fails"):
        frames(tmp_path, "refuses_past_a_limit", time={"size": 100, "max": 600}).check()
    with pytest.raises(WeightsmithError, match="the size 100 is not from 8 in multiples of 8"):
        frames(tmp_path, "truncates", time={"size": 100, "min": 8, "multiple_of": 8})


def test_samples_are_cut_to_the_range(tmp_path):
    keys = with_data(tmp_path, noise(4, 33, 8), ["batch", "time", 8])
    dims = {"time": {"size": 10, "max": 20, "multiple_of": 2}}
    results = staged(tmp_path, Frames, TRACED, call="tests_parity", dims=dims, **keys).check()
    assert results["outputs"]["sizes"]["time"]["tried"] == [2, 20] and results["outputs"]["real"]


@pytest.mark.parametrize("outputs", [["y"], {"y": {"shape": [1, 2, "height", 8]}}])
def test_an_output_that_has_the_inputs_size_only_at_even_ones_builds(tmp_path, outputs):
    keys = {"inputs": {"x": {"shape": [1, 2, "height", 8]}}, "dims": {"height": 8}, "outputs": outputs}
    artifact = staged(tmp_path, Pictures, ONNX, call="evens_out", **keys)
    assert artifact.warnings() == {}
    height = onnxruntime.InferenceSession(artifact.path).get_outputs()[0].shape[2]
    assert (height == "height") == isinstance(outputs, dict)


def test_an_output_that_is_cut_off_at_a_limit_builds(tmp_path):
    keys = {"inputs": {"x": {"shape": [1, 2, "height", 8]}}, "dims": {"height": 8}}
    assert staged(tmp_path, Pictures, ONNX, call="cuts_off", **keys).warnings() == {}


@pytest.mark.parametrize("call", ["truncates", "tests_parity", "compares_with_a_table"])
def test_the_range_that_a_failure_gives_makes_it_build(tmp_path, call):
    failure = frames(tmp_path, call).failures()["frozen-size"]
    dims = yaml.safe_load(failure.rpartition("dims: ")[2])
    assert frames(tmp_path, call, **dims).warnings() == {}


def test_a_static_axis_or_an_accepted_failure_builds(tmp_path):
    assert frames(tmp_path, "truncates", ONNX | {"dynamic": ["batch"]}).warnings() == {}
    accepted = frames(tmp_path, "truncates", ONNX | {"check": {"accept": ["frozen-size"]}}).check()[
        "accepted"
    ]
    assert [each["code"] for each in accepted["failures"]] == ["frozen-size"]


@pytest.mark.parametrize("options", [{}, {"quantize": "dynamic", "check": {"tolerance": 0.05}}])
def test_a_file_that_is_wrong_only_at_odd_sizes_fails(tmp_path, options):
    keys = with_data(tmp_path, noise(8, 32, 8), ["batch", "time", 8]) | {"dims": {"time": 32}}
    artifact = staged(tmp_path, "Plain", ONNX | options, **keys)
    model = onnx.load(artifact.path)
    last = next(node for node in model.graph.node if "output" in node.output)
    last.output[0] = "right"
    sign = onnx.parser.parse_graph("""damage (float right) => (float output) {
        length = Shape<start = 1, end = 2>(right)
        two = Constant<value_int = 2>()
        is_odd = Mod(length, two)
        odd = Cast<to = 9>(is_odd)
        scale = Constant<value_float = 1.1>()
        wrong = Mul(right, scale)
        output = Where(odd, wrong, right)
    }""")
    model.graph.node.extend(sign.node)
    onnx.save(model, artifact.path)
    onnxruntime.InferenceSession(artifact.path)
    artifact.start_again()
    artifact.format.check = lambda *_: {}
    (failure,) = artifact.failures().values()
    assert "(a size that the export has not seen)" in failure


@pytest.mark.parametrize("side", [16, pytest.param(48, marks=pytest.mark.slow)])
def test_no_probe_has_more_attention_scores_than_fit_in_memory(tmp_path, side):
    class Largest(CallWatcher):
        scores = 0

        def handle(self, call):
            if call.name == "scaled_dot_product_attention":
                batch, _, pixels, _ = call.args[0].shape
                self.scores = max(self.scores, int(batch * pixels * pixels))
            return call.run()

    artifact = pictures(tmp_path, "attends", side)
    with Largest() as largest:
        assert artifact.warnings() == {}
    assert side**4 < largest.scores < 33_000_000


class Sums(Plain):
    def forward(self, x):
        return super().forward(x.cumsum(1))

    def each_frame(self, x):
        return super().forward(x)


def quantized(root, call, time):
    keys = with_data(root, noise(64, 12, 8) + 1, ["batch", "time", 8])
    recipe = {
        "source": "model",
        "model": {"_target_": f"{__name__}.Sums"},
        "call": call,
        "dims": {"time": time},
    }
    artifact = ONNX | {"quantize": "static", "check": {"tolerance": 0.05}}
    return Staged(root, recipe | keys | {"artifacts": {"it": artifact}})


def test_a_listed_size_at_which_calibrated_ranges_clip_fails(tmp_path):
    failure = quantized(tmp_path, "forward", {"size": [12, 30], "max": 30}).failures()["outlier"]
    assert "time=30" in failure and "over the tolerance 0.05" in failure
    assert quantized(tmp_path, "forward", {"size": 12, "max": 12}).failures() == {}
    assert quantized(tmp_path, "each_frame", [12, 1, 30]).failures() == {}
