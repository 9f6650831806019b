import json
import signal

import pytest
import yaml

from tests.bench.bench_project import fill
from weightsmith.bench.candidates import best_of, changes, overrides, recipe_lines, unbeaten, within_size
from weightsmith.bench.messages import Candidate
from weightsmith.bench.search import Searcher, too_close
from weightsmith.checks.samples import rows_of_split
from weightsmith.formats.search_space import Trial
from weightsmith.recipes.overrides import apply_override, parse_override
from weightsmith.schema.job import Job

BUDGET = {"check": {"tolerance": 0.03}}
SCORE = """
import numpy as np
import torch


def score(predict):
    outputs = predict(torch.from_numpy(np.load("x.npy")[:32]))
    return -float((outputs - score.__dict__.setdefault("source", outputs)).abs().mean())
"""


def json_in(output):
    return json.JSONDecoder().raw_decode(output[output.index('{\n "candidates"') :])[0]


def tuned(project, *arguments, ok=True):
    run = project.weightsmith("tune", *arguments, "--json", ok=ok)
    return json_in(run.output), run.output


def own_files(project):
    paths = (path for path in project.root.rglob("*") if path.is_file())
    return {path: path.read_bytes() for path in paths if not {".weightsmith", "__pycache__"} & {*path.parts}}


@pytest.mark.slow
def test_it_keeps_the_one_bad_layer_in_float_and_the_winner_builds(project):
    # This opset has no int4, whose 8-bit layers would win.
    small = {"format": "onnx", "opset": 17, "quantize": "static", "calibration": {"x": "x.npy"}, **BUDGET}
    fill(project, {"small": small})
    before = own_files(project)
    found, _ = tuned(project, "net:small", "--for", "size")
    assert own_files(project) == before
    best, (plain, dynamic, *others) = found["best"], found["candidates"]
    assert "net.artifacts.small.keep_dtype=[blocks.7]" in best["overrides"]
    assert not dynamic["passes"] and dynamic["checks"]["outputs"]["error"] > 0.03
    assert best["size"] == min(each["size"] for each in found["candidates"] if each["passes"])
    assert best["size"] < plain["size"] / 2 and best["median_ms"] > 0
    assert (best["confirmed"], best["checks"]["outputs"]["samples"]) == (True, 128)
    # Three ladders of 12 rungs at most.
    assert sum("keep_dtype" in " ".join(each["overrides"]) for each in others) <= 3 * 4
    project.doit("net:small", *best["overrides"])
    assert (project / "artifacts/net/small.onnx").stat().st_size == best["size"]


@pytest.mark.slow
def test_a_layer_that_int4_spoils_gets_eight_bits_before_it_gets_float(project):
    fill(project, {"small": {"format": "onnx", **BUDGET}}, model={"_target_": "net.Outliers"})
    best = tuned(project, "net:small", "--for", "size")[0]["best"]
    assert best["overrides"] == [
        f"net.artifacts.small.{key}" for key in ("keep_int8=[blocks.7]", "quantize=int4")
    ]
    project.doit("net:small", *best["overrides"])
    assert (project / "artifacts/net/small.onnx").stat().st_size == best["size"]


@pytest.mark.slow
def test_it_finds_the_sparsity_and_prints_lines_to_paste(project):
    artifact = {
        "format": "sparse",
        "prune": {"pattern": "2:4", "except": ["head.*"]},
        "check": {"tolerance": 0.2},
    }
    output = fill(project, {"thin": artifact}).weightsmith("tune", "net:thin", "--for", "size").output
    assert "The best also passes on 128 samples that the search never saw." in output
    pasted = yaml.safe_load(output.partition("artifacts.thin:")[2].partition("Or try")[0])["prune"]
    assert pasted.keys() == {"sparsity", "pattern"} and pasted["pattern"] is None
    assert f"fails   {pasted['sparsity'] + 0.01:.0%} pruned" in output
    fill(project, {"thin": artifact | {"prune": artifact["prune"] | pasted}}).doit()
    assert 0.15 < project.manifest("net:thin")["checks"]["outputs"]["error"] <= 0.2


@pytest.mark.slow
def test_ctrl_c_gives_the_best_so_far(project):
    fill(project, {"it": {"format": "onnx", "check": {"tolerance": 0.9}}})
    process = project.start("weightsmith", "tune", "net:it", "--for", "latency", "--json")
    assert any(line.startswith("passes  dynamic int8") for line in process.stdout)
    process.send_signal(signal.SIGINT)
    found = json_in(process.stdout.read())
    assert (process.wait(), found["stopped"]) == (130, "interrupted")
    assert found["best"]["median_ms"] == min(each["median_ms"] for each in found["candidates"])
    assert not (project / ".weightsmith/tune").exists()

    # The export is in the cache by now, and there is no time for more.
    found, output = tuned(
        project, "net:it", "net.artifacts.it.check.max_size=1kB", "--for=size", "--minutes=.001", ok=False
    )
    assert (found["stopped"], found["best"], len(found["candidates"])) == ("minutes", None, 1)
    assert "over check.max_size" in output and "nothing passes" in output


@pytest.mark.parametrize(
    ("artifact", "keys", "message"),
    [
        ({"format": "onnx", **BUDGET}, {"inputs": {"x": {"shape": ["batch", 64]}}}, "needs real samples"),
        ({"format": "onnx"}, {}, "no budget"),
        ({"format": "bins", **BUDGET}, {}, "no options to search"),
        ({"format": "sparse", **BUDGET}, {}, "don't change its latency"),
    ],
)
def test_what_cannot_be_searched_is_said(project, artifact, keys, message):
    fill(project, {"it": artifact}, **keys)
    assert message in project.weightsmith("tune", "net:it", "--for", "latency", ok=False).output


@pytest.mark.slow
def test_every_kind_of_missed_budget_points_to_tune(project):
    project.write("score.py", SCORE)
    metric = {"_target_": "score.score", "max_drop": 0.001}
    checks = {"error": BUDGET["check"], "top1": {"top1": 1}, "metric": {"metric": metric}}
    fill(project, {n: {"format": "onnx", "quantize": "dynamic", "check": each} for n, each in checks.items()})
    output = project.doit("--continue", ok=False).output
    assert [name for name in checks if f". `weightsmith tune net:{name} --for size`" not in output] == []


def test_the_base_of_a_variant_is_not_searched(project):
    half = {"format": "onnx", "from": "it", "dtype": "float16"}
    fill(project, {"it": {"format": "onnx", **BUDGET}, "half": half})
    output = project.weightsmith("tune", "net:it", "--for", "size", ok=False).output
    assert "net:half is made from net:it" in output and "`from: it`" in output


@pytest.mark.parametrize(("fits_from", "passes_from"), [(0, 0), (700, 700), (3, 40), (1023, 1023), (5, 2000)])
def test_builds_grow_with_the_logarithm_and_held_back_samples_do_not_steer(fits_from, passes_from):
    tried = {}
    searcher = Searcher.__new__(Searcher)
    searcher._try = lambda n, with_margin: tried.setdefault(
        n, Trial(n, 1, 0, n >= fits_from, n >= passes_from)
    )
    searcher._bisect(range(1024))
    assert fits_from in tried and len(tried) <= (11 if fits_from == passes_from else 22)
    assert any(each.passes for each in tried.values()) == (passes_from < 1024)


def test_a_mixed_candidate_must_clear_the_budget_by_a_margin():
    def checks(agreement, samples):
        return {"outputs": {"samples": samples}, "top1": {"agreement": agreement, "least": 0.99}}

    assert too_close(checks(0.992, 500)) and not too_close(checks(0.996, 500))
    assert not too_close(checks(0.992, 50_000))


@pytest.mark.parametrize(("similarity", "is_close"), [(0.9905, True), (0.992, False)])
def test_a_cosine_similarity_must_clear_its_budget_too(similarity, is_close):
    checks = {"outputs": {"samples": 100}, "cosine": {"similarity": similarity, "least": 0.99}}
    assert too_close(checks) == is_close


def test_the_halves_share_no_sample_and_each_has_both_alternating_classes():
    first, second = (rows_of_split(list(range(201)), half) for half in (0, 1))
    assert sorted(first + second) == list(range(201))
    assert 35 < sum(row % 2 for row in first) < 65


def candidate(size, error, passes=True, time=1.0):
    return Candidate({}, "", size, time, {"outputs": {"error": error}}, passes)


def test_beaten_candidates_are_left_out():
    plain, good, wasteful = candidate(100, 0), candidate(30, 0.01, time=2), candidate(40, 0.02)
    tiny, useless = candidate(10, 0.5, False, 0.1), candidate(50, 0.005, False)
    found = [plain, good, wasteful, tiny, useless]
    assert unbeaten(found, "size") == [tiny, good, plain]
    assert (best_of(found, "size"), best_of(found, "latency")) == (good, wasteful)
    assert not within_size(good, 29).passes and within_size(good, 30).passes


def test_overrides_and_lines_give_back_any_layers_name():
    names = ["a.0", "0", "1.10", "onnx::MatMul_3", "no", "größe", "a b,c", "it's"]
    found = Candidate(changes({"keep_dtype": []}, {"keep_dtype": names}), "", 1, 1, {}, True)
    (text,) = overrides(Job("r", "a", "onnx", "a.onnx", {}, None), found)
    data, override = {}, parse_override(text)
    apply_override(data, override, override.keys[3:])
    assert data == yaml.safe_load("\n".join(recipe_lines(found))) == {"keep_dtype": names}
