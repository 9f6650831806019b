"""pt2 and torchscript, as their own loaders see them."""

import ast
import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

import weightsmith
from tests.formats.runtimes import models
from tests.project import REPOSITORY
from tests.staging import Staged
from weightsmith import plugin
from weightsmith.errors import CheckError, WeightsmithError
from weightsmith.inspection.diff import diff
from weightsmith.inspection.inspect import inspect

PT2, TRACE = {"format": "pt2"}, {"format": "torchscript"}
SCRIPT, FROZEN = TRACE | {"method": "script"}, TRACE | {"freeze": True}
each_way = pytest.mark.parametrize("way", [PT2, TRACE, SCRIPT], ids=["pt2", "trace", "script"])
each_format = pytest.mark.parametrize("way", [PT2, TRACE], ids=["pt2", "trace"])

X = {"shape": ["batch", 4]}
FRONT = {"call": "front", "inputs": {"x": X}}
INFER = {
    "call": "infer",
    "inputs": {
        "ids": {"shape": ["batch", "time"], "dtype": "int64", "range": [0, 16]},
        "extra": {"dict": {"bias": X}},
        "gain": {"value": 2.0},
        "lift": {"value": None},
    },
    "dims": {"time": 3},
    "outputs": {"scores": {"at": "logits"}},
}
STREAM = {
    "call": "stream",
    "inputs": {"x": {"shape": ["time", "batch", 4]}, "state": {"tuple": [{"shape": [1, "batch", 3]}] * 2}},
    "dims": {"time": 2},
    "outputs": {
        "y": {"at": 0},
        "h": {"at": "1/0", "feeds": "state.0"},
        "c": {"at": "1/1", "feeds": "state.1"},
    },
}
CACHED = {
    "call": "attend",
    "inputs": {
        "x": {"shape": ["batch", "new", 4]},
        "mask": {"shape": ["batch", "total"]},
        "past": {"shape": ["batch", "past", 4]},
    },
    "dims": {"new": 3, "past": 0, "total": "past + new"},
    "outputs": {"y": {}, "present": {"feeds": "past"}},
}


def recipe(artifacts, signature=FRONT, model="Speaker"):
    return {
        "source": "model",
        "model": {"_target_": f"{models.__name__}.{model}"},
        "artifacts": artifacts,
    } | signature


def staged(root, options, signature=FRONT, model="Speaker"):
    return Staged(root, recipe({"it": options}, signature, model))


def load(path):
    return torch.export.load(path).module() if path.suffix == ".pt2" else torch.jit.load(path)


def source(artifact):
    return artifact.materials.model().module


def weights(path):
    return {
        name.removeprefix("model."): each for name, each in load(path).state_dict().items() if each.numel()
    }


@each_way
def test_constants_nesting_picked_outputs_and_ties(tmp_path, way):
    artifact = staged(tmp_path, way, INFER)
    assert artifact.warnings() == {}
    for batch, time in (1, 1), (5, 9):
        ids, bias = torch.randint(16, (batch, time)), torch.randn(batch, 4)
        expected = source(artifact).infer(ids, {"bias": bias}, 2.0)["logits"]
        torch.testing.assert_close(load(artifact.path)(ids, bias), expected)
    held = weights(artifact.path)
    assert {name.split(".")[0] for name in held} <= {"embed", "head", "gru"}
    assert len({each.data_ptr() for each in held.values() if each.shape == (16, 4)}) == 1


@each_way
def test_a_cache_grows_from_nothing(tmp_path, way):
    artifact = staged(tmp_path, way, CACHED)
    assert artifact.warnings() == {}
    run, past = load(artifact.path), torch.zeros(2, 0, 4)
    for new in 5, 1, 1:
        x, mask = torch.randn(2, new, 4), torch.randn(2, past.shape[1] + new)
        expected = source(artifact).attend(x, mask, past)
        torch.testing.assert_close(found := run(x, mask, past), expected)
        past = found[1]


@each_way
def test_graphs_make_a_folder_and_each_file_has_only_its_own_weights(tmp_path, way):
    artifact = staged(tmp_path, way | {"drop": ["training_only.*"]}, {"graphs": {"a": FRONT, "b": STREAM}})
    assert list(artifact.check()["graphs"]) == ["a", "b"]
    a, b = sorted(artifact.path.iterdir())
    assert [{name.split(".")[0] for name in weights(path)} for path in (a, b)] == [{"front"}, {"lstm"}]
    x, state = torch.randn(7, 3, 4), torch.randn(2, 1, 3, 3).unbind()
    torch.testing.assert_close(load(b)(x, *state)[0], source(artifact).stream(x, state)[0])


@each_format
def test_it_starts_from_a_pruned_artifact(tmp_path, way):
    check = {"check": {"tolerance": 10}}
    artifacts = {"thin": {"format": "torch", "prune": {"pattern": "2:4", "only": ["front.0.weight"]}} | check}
    artifact = Staged(tmp_path, recipe(artifacts | {"it": way | check | {"from": "thin"}}), "it")
    artifact.check()
    assert (weights(artifact.path)["front.0.weight"] == 0).sum() == 8
    # The loose tolerance must not hide an export of other weights.
    artifact.path.write_bytes(staged(tmp_path / "whole", way).path.read_bytes())
    with pytest.raises(CheckError, match="against the model with the same weights"):
        artifact.check(alone=True)


@each_format
def test_wrong_files_are_refused(tmp_path, way):
    artifact = staged(tmp_path, way)
    good = artifact.path.read_bytes()
    artifact.path.write_bytes(staged(tmp_path / "other", way, FRONT | {"seed": 1}).path.read_bytes())
    with pytest.raises(CheckError, match="output 'output'"):
        artifact.check(alone=True)
    artifact.path.write_bytes(good[: len(good) // 2])
    with pytest.raises(CheckError, match="its runtime can't load it"):
        artifact.check(alone=True)


def test_a_static_pt2_refuses_other_sizes_and_fails_a_dynamic_check(tmp_path):
    static, dynamic = staged(tmp_path / "a", PT2 | {"dynamic": False}), staged(tmp_path / "b", PT2)
    static.check()
    dynamic.path.write_bytes(static.path.read_bytes())
    with pytest.raises(CheckError, match="batch=2"):
        dynamic.check(alone=True)


def test_a_pt2_takes_sizes_of_one_unless_the_model_branches_on_them(tmp_path):
    signature = {"inputs": {"x": {"shape": ["batch", 4, "time"]}}, "dims": {"time": 12}}
    artifact = staged(tmp_path, PT2, signature, "Listener")
    results = artifact.check()
    assert "warnings" not in results and results["outputs"]["sizes"]["time"]["min"] == 8
    assert "refuses time=2" in artifact.notes()["narrower-range"]
    run = load(artifact.path)
    for x in torch.randn(1, 4, 4), torch.randn(3, 4, 5), torch.randn(1, 4, 31):
        torch.testing.assert_close(run(x), source(artifact)(x))
    with pytest.raises(CheckError, match="batch=1"):
        staged(tmp_path, PT2, FRONT | {"call": "single", "dims": {"batch": 4}}).check()


def test_a_pt2_refuses_a_size_that_takes_another_branch(tmp_path):
    artifact = staged(tmp_path, PT2, FRONT | {"call": "even", "dims": {"batch": [2, 4]}})
    assert "Guard failed" in artifact.failures()["frozen-size"]
    with pytest.raises(AssertionError, match="Guard failed"):
        load(artifact.path)(torch.ones(3, 4))


@pytest.mark.parametrize(
    ("call", "way", "message"),
    [
        ("branch", TRACE, r"Tracing freezes .*models.py:\d+ \(`if x.abs"),
        ("branch", PT2, r"(?s)data-dependent.*if x.abs"),
        ("loop", TRACE, "batch="),
        ("loop", PT2, "fixed 'batch' of the input 'x' at 2.*Leave it out of `dynamic`"),
    ],
)
def test_only_scripting_keeps_branches_and_loops(tmp_path, call, way, message):
    with pytest.raises(CheckError, match=message):
        staged(tmp_path, way, FRONT | {"call": call}).check()
    artifact = staged(tmp_path, SCRIPT | {"freeze": way is PT2}, FRONT | {"call": call})
    assert artifact.warnings() == {}
    x = 100 * torch.randn(5, 4)
    torch.testing.assert_close(load(artifact.path)(x), getattr(source(artifact), call)(x))


def test_what_cannot_be_scripted_is_shown(tmp_path):
    signature = INFER | {"inputs": INFER["inputs"] | {"gain": {"value": 2}}}
    with pytest.raises(CheckError, match=r"(?s)can't compile it.*'float' for argument 'gain'"):
        staged(tmp_path, SCRIPT, signature)


@each_way
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_cast_leaves_the_ports_and_the_source_model_alone(tmp_path, way, dtype):
    artifact = staged(tmp_path, way | {"dtype": dtype})
    assert 0 < artifact.check()["outputs"]["error"] < 0.03
    assert load(artifact.path)(torch.ones(3, 4)).dtype == torch.float32
    expected = source(artifact).front[0].weight
    assert expected.dtype == torch.float32
    assert torch.equal(weights(artifact.path)["front.0.weight"], expected.to(getattr(torch, dtype)))


@each_format
def test_kept_layers_and_the_models_own_float32_meet_the_cast_ones(tmp_path, way):
    options = way | {"dtype": "float16", "keep_dtype": ["front.2.*", "lstm.*"]}
    artifact = staged(tmp_path, options, FRONT | {"call": "mixed"})
    artifact.check()
    held = weights(artifact.path)
    assert [held[name].itemsize for name in ("front.0.weight", "front.2.weight", "lstm.bias_ih_l0")] == [
        2,
        4,
        4,
    ]


@each_format
def test_overflow_is_refused_kept_or_clamped(tmp_path, way):
    def half(**options):
        return staged(tmp_path, way | {"dtype": "float16"} | options, model="loud")

    with pytest.raises(WeightsmithError, match=r"'front.0.weight' holds 100000, which overflows float16"):
        half()
    assert weights(half(on_overflow="clamp").path)["front.0.weight"][0, 0] == 65504
    kept = half(on_overflow="keep", keep_dtype=["front.1.*"])
    kept.check()
    assert weights(kept.path)["front.0.weight"][0, 0] == 1e5
    assert "1 tensor too large for float16 kept" in kept.format.summary(kept.details)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (PT2 | {"keep_dtype": ["*"]}, "keep_dtype can't be used here"),
        (SCRIPT | {"dtype": "float16", "on_overflow": "keep"}, "can't keep some tensors in another type"),
        (TRACE | {"method": "compile"}, "method"),
    ],
)
def test_keys_that_cannot_apply_are_refused(tmp_path, options, message):
    with pytest.raises(WeightsmithError, match=message):
        staged(tmp_path, options)


WAYS = {"a": PT2, "b": TRACE, "c": SCRIPT, "d": FROZEN | {"dtype": "float16"}, "e": SCRIPT | {"freeze": True}}
_BUILD = """
import json, sys
from tests.staging import Staged
recipe = json.loads(sys.argv[2])
for name in reversed(recipe["artifacts"]):
    Staged(sys.argv[1], recipe, name)
"""
_CONSUME = """
import sys, torch
sys.modules["weightsmith"] = sys.modules["tests"] = None
for path in sys.argv[1:]:
    run = torch.export.load(path).module() if path.endswith(".pt2") else torch.jit.load(path)
    print(run(torch.ones(2, 5, dtype=torch.int64), torch.ones(2, 4)).sum().item())
"""


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    root = tmp_path_factory.mktemp("built")
    return {name: Staged(root, recipe(WAYS, INFER), name) for name in WAYS}


@pytest.mark.slow
def test_the_same_bytes_in_another_folder_process_order_and_hash_seed(tmp_path, built):
    renamed = {name: way | {"file": f"{name}.other"} for name, way in WAYS.items()}
    command = [sys.executable, "-c", _BUILD, tmp_path, json.dumps(recipe(renamed, INFER))]
    subprocess.run(command, cwd=REPOSITORY, env=os.environ | {"PYTHONHASHSEED": "77"}, check=True)
    for name, artifact in built.items():
        assert (tmp_path / "staged" / name / f"{name}.other").read_bytes() == artifact.path.read_bytes(), name


@pytest.mark.slow
def test_a_consumer_needs_only_torch(tmp_path, built):
    command = [sys.executable, "-I", "-c", _CONSUME, *(artifact.path for artifact in built.values())]
    sums = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout.split()
    result = source(built["a"]).infer(torch.ones(2, 5, dtype=torch.int64), {"bias": torch.ones(2, 4)}, 2.0)
    assert list(map(float, sums)) == pytest.approx([result["logits"].sum().item()] * len(WAYS), rel=0.02)


@each_format
def test_no_path_or_example_is_inside(tmp_path, way):
    signature = FRONT | {"inputs": {"x": X | {"fill": 1234.5}}, "dims": {"batch": 50_000}}
    path = staged(tmp_path, way, signature).path
    with zipfile.ZipFile(path) as archive:
        content = b"".join(map(archive.read, archive.namelist()))
    assert len(content) < 50_000
    for trace in (
        bytes(tmp_path),
        bytes(REPOSITORY),
        b"site-packages",
        torch.tensor(1234.5).numpy().tobytes(),
    ):
        assert trace not in content


def test_inspect_shows_the_signature_and_the_weights(built):
    for name, artifact in built.items():
        report = inspect(artifact.path, stats=True)
        assert report["kind"] == WAYS[name]["format"]
        assert report["properties"]["inputs"] == [
            "ids: int64 [batch, time]",
            "extra.bias: float32 [batch, 4]",
        ]
        shapes = {tensor["name"]: tensor["shape"] for tensor in report["tensors"]}
        assert shapes.get("model.head.bias") == (None if WAYS[name].get("freeze") else [16])


@each_format
def test_diff_tells_weights_from_graphs(tmp_path, way):
    first = staged(tmp_path / "a", way)
    assert diff(first.path, staged(tmp_path / "b", way).path)["equal"]
    other = staged(tmp_path / "c", way, FRONT | {"seed": 1})
    report = diff(first.path, other.path)
    assert not report["equal"]
    assert report["also_differs"] is None
    assert "model.front.0.weight" in [row["name"] for row in report["tensors"]["changed"]]
    assert diff(first.path, other.path, tolerance=100)["equal"]
    even = staged(tmp_path / "d", way | {"dynamic": False}, FRONT | {"call": "even", "dims": {"batch": 2}})
    assert diff(first.path, even.path)["also_differs"] == "graphs"


def test_both_formats_use_only_public_names():
    formats = Path(weightsmith.__file__).parent / "formats"
    for name in "pt2", "torchscript":
        imports = [
            node
            for path in [*formats.glob(f"{name}.py"), *formats.glob(f"{name}/*.py")]
            for node in ast.walk(ast.parse(path.read_text()))
            if isinstance(node, ast.ImportFrom) and node.module.startswith("weightsmith")
        ]
        used = {each.name for node in imports if f".{name}." not in node.module for each in node.names}
        assert "RuntimeFormat" in used
        assert used - set(plugin.__all__) == set()


@each_format
def test_a_model_that_draws_noise_is_compared_on_the_same_noise(tmp_path, way):
    artifact = staged(tmp_path, way, FRONT | {"call": "noisy"})
    assert artifact.check()["outputs"]["error"] == 0
    run = load(artifact.path)
    assert not torch.equal(run(torch.ones(2, 4)), run(torch.ones(2, 4)))
