import json

import numpy as np
import pytest
import torch

from weightsmith.errors import WeightsmithError
from weightsmith.models.torch_interop import from_state_dict, to_state_dict
from weightsmith.schema.artifact import ArtifactOptions
from weightsmith.tensors.dtypes import DTYPES, FLOAT32
from weightsmith.tensors.tensor import CHUNK, StreamTensor
from weightsmith.tensors.weights import Weights
from weightsmith.threads import parallel_map
from weightsmith.transforms import cast_kernels
from weightsmith.transforms.cast import cast, describe_cast

INF, NAN = float("inf"), float("nan")
FLOATS = [name for name, dtype in DTYPES.items() if dtype.is_floating]


def run(state, dtype="float16", **options):
    weights, report = cast(from_state_dict(state), ArtifactOptions(format="torch", dtype=dtype, **options))
    return to_state_dict(weights), report.details()


def bits(tensor):
    return tensor.view(getattr(torch, f"uint{8 * tensor.element_size()}")).numpy()


def patterns(name):
    """Every value of a narrow type; for a wide one, rounding ties, their neighbours and noise."""
    size = DTYPES[name].itemsize
    if size <= 2:
        return torch.from_numpy(np.arange(256**size, dtype=f"u{size}")).view(getattr(torch, name))
    leading = np.arange(1 << 16, dtype=np.uint32)[:, None] << 16
    ties = leading | np.array([0, 1, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001], np.uint32)
    singles = torch.from_numpy(ties.ravel().view(np.float32))
    random = np.random.default_rng(0).integers(0, 256**size, 50_001, f"u{size}").view(name)
    return torch.cat([singles if size == 4 else singles.double() * (1 + 2**-40), torch.from_numpy(random)])


@pytest.fixture(params=["numkong", "numpy"])
def kernels(request, monkeypatch):
    if request.param == "numpy":
        monkeypatch.setattr(cast_kernels, "_numkong_is_exact", lambda: False)


@pytest.mark.parametrize("target", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("source", FLOATS)
def test_equals_torch_bit_for_bit(source, target, kernels):
    tensor = patterns(source)
    # Newer torch rounds float64 once, and ours stays as torch 2.13's: bytes must not follow the version.
    expected = (tensor.float() if source == "float64" else tensor).to(getattr(torch, target))
    state, details = run({"w": tensor}, target, on_overflow="clamp")
    overflows = expected.isinf() & tensor.double().isfinite()
    expected[overflows] = expected[overflows].sign() * torch.finfo(expected.dtype).max
    numbers = ~expected.isnan().numpy()
    assert state["w"].dtype == expected.dtype
    assert torch.equal(state["w"].isnan(), expected.isnan())
    assert np.array_equal(bits(state["w"])[numbers], bits(expected)[numbers])
    assert details["overflow"] == overflows.sum()
    assert details["non_finite"] == (~tensor.double().isfinite()).sum()
    assert details["flushed_to_zero"] == ((expected == 0) & (tensor.double() != 0)).sum()
    json.dumps(details, allow_nan=False)


@pytest.mark.parametrize(
    ("source", "nan", "target", "expected"),
    [
        ("float32", 0x7F80_0001, "float16", 0x7E00),
        ("float32", 0xFFC1_2345, "float16", 0xFE09),
        ("float32", 0x7FC0_0000, "bfloat16", 0xFFFF),
        ("float64", 0x7FF4_0000_0000_0000, "float16", 0x7F00),
        ("float64", 0xFFF4_0000_0000_0000, "float32", 0xFFE0_0000),
        ("bfloat16", 0x7F81, "float16", 0x7E08),
        ("float16", 0x7C01, "float32", 0x7FC0_2000),
        ("float16", 0xFE05, "bfloat16", 0x7FC0),
    ],
)
def test_nans_get_the_bits_that_torch_gives_on_x86(source, nan, target, expected, kernels):
    tensor = torch.from_numpy(np.array([nan], f"u{DTYPES[source].itemsize}")).view(getattr(torch, source))
    assert bits(run({"w": tensor}, target)[0]["w"]).tolist() == [expected]


@pytest.mark.parametrize("target", ["float16", "bfloat16"])
def test_a_computed_nan_stays_one_whatever_its_bits(target, kernels):
    # The first is the NaN that CUDA computes. Rounded like a number, it would be -0.0 in bfloat16.
    result = np.array([0x7FFF_FFFF, 0xFFFF_FFFF, 0x7F80_0001, 0x3F80_0000], np.uint32).view(np.float32)
    rounded = cast_kernels.round_to(result, DTYPES[target])
    found = torch.frombuffer(bytearray(rounded), dtype=getattr(torch, target))
    torch.testing.assert_close(found, torch.from_numpy(result).to(found.dtype), equal_nan=True)


def test_a_kernel_that_flushes_subnormals_is_not_trusted(monkeypatch):
    exact = cast_kernels._numkong_cast

    def flushing(chunk, target):
        return exact(np.where(np.abs(chunk) < 2.0**-126, chunk * 0, chunk), target)

    monkeypatch.setattr(cast_kernels, "_numkong_cast", flushing)
    with np.errstate(invalid="ignore"):
        assert not cast_kernels._numkong_is_exact.__wrapped__()


def test_only_floating_tensors_change():
    source = {
        "num_batches_tracked": torch.tensor(100_000),
        "ids": torch.tensor([2049], dtype=torch.int32),
        "mask": torch.tensor([True]),
        "phase": torch.tensor([1.0001j]),
        "empty": torch.empty(0, 3),
    }
    state, details = run(source)
    assert state.pop("empty").dtype == torch.float16
    for name, tensor in state.items():
        assert tensor.dtype == source[name].dtype and torch.equal(tensor, source[name])
    assert details["tensors"] == {"empty": {"error": 0.0}}


def test_overflow_starts_at_65520_and_is_told_from_the_sources_infinities():
    state, details = run({"w": torch.tensor([65519.996, -INF, INF, NAN])})
    assert state["w"][:3].tolist() == [65504, -INF, INF]
    assert (details["overflow"], details["non_finite"]) == (0, 3)
    assert describe_cast(details) == "3 non-finite values in the source"
    with pytest.raises(WeightsmithError, match=r"'var' holds -65520, which overflows float16.*on_overflow"):
        run({"w": torch.ones(2), "var": torch.tensor([INF, -65520.0])})


def test_keep_spares_just_the_tensors_that_overflow():
    large = torch.ones(CHUNK + 2)
    large[-2:] = 1e6
    state, details = run({"large": large, "mask": torch.tensor([-INF])}, on_overflow="keep")
    assert torch.equal(state["large"], large) and state["mask"].dtype == torch.float16
    assert details["tensors"]["large"] == {"error": 0.0, "overflow": 2, "kept": "float32"}
    assert describe_cast(details).startswith("1 tensor too large for float16 kept")


def test_clamp_leaves_the_sources_infinities():
    state, details = run({"w": torch.tensor([1e6, -1e6, -INF])}, on_overflow="clamp")
    assert state["w"].tolist() == [65504, -65504, -INF]
    assert details["tensors"]["w"] == {"error": 0.934, "overflow": 2, "non_finite": 1}
    assert describe_cast(details).startswith("2 values clamped")


def test_keep_dtype_covers_every_name_of_a_tie_and_must_match():
    shared = torch.ones(2)
    state, _ = run({"embed": shared, "head": shared, "other": torch.ones(2)}, keep_dtype=("head",))
    assert [tensor.dtype for tensor in state.values()] == [torch.float32, torch.float32, torch.float16]
    assert state["embed"] is state["head"]
    with pytest.raises(WeightsmithError, match="keep_dtype: 'haed' matches no tensor"):
        run({"head": shared}, keep_dtype=("haed",))


def test_error_is_the_relative_l2_error():
    generator = torch.Generator().manual_seed(0)
    source = {"a": torch.randn(CHUNK + 7, generator=generator), "b": torch.tensor([1e-9, 0.0, -1e-9])}
    _, details = run(source)
    exact = source["a"].double()
    expected = float((exact - source["a"].half()).norm() / exact.norm())
    assert details["error"] == details["tensors"]["a"]["error"] == pytest.approx(expected, rel=5e-3)
    assert details["tensors"]["b"] == {"error": 1.0, "flushed_to_zero": 2}


def test_non_finite_values_are_reported_without_a_cast():
    source = {"a": torch.tensor([NAN, 1]).half(), "b": torch.tensor([1e300], dtype=torch.float64)}
    assert run(source, None)[1]["tensors"] == {"a": {"error": 0.0, "non_finite": 1}}


def test_the_report_costs_no_second_read_and_ignores_threads_and_repeats():
    reads = []

    def source(seed):
        def pieces():
            reads.append(seed)
            yield np.random.default_rng(seed).standard_normal(5000, np.float32) * 10.0**-seed

        return StreamTensor(FLOAT32, [5000], pieces)

    def details(threads, repeats):
        weights = Weights({str(seed): source(seed) for seed in range(9)})
        halved, report = cast(weights, ArtifactOptions(format="torch", dtype="float16"), threads)
        assert not reads
        parallel_map(lambda tensor: next(tensor.chunks()), [*halved.values()] * repeats, threads)
        found = report.details()
        assert len(reads) == 9 * repeats
        reads.clear()
        return found

    assert details(1, 1) == details(4, 3)
