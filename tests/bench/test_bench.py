import itertools
import json
import time

import numpy as np
import pytest

from tests.bench.bench_project import fill
from weightsmith.bench.clock import in_turns, watching_memory


@pytest.mark.slow
def test_it_builds_and_times_files_and_folders_and_the_report_plots_them(project):
    inputs = {"x": {"shape": ["batch", 64], "data": "x.npy"}}
    graphs = {"whole": {"inputs": inputs}, "start": {"call": "features", "inputs": inputs}}
    artifacts = {
        "half": {"format": "safetensors", "dtype": "float16"},
        # Only one of the two graphs has this layer.
        "int8": {
            "format": "onnx",
            "quantize": "dynamic",
            "keep_dtype": ["blocks.7"],
            "check": {"tolerance": 0.1},
        },
        "copy": {"format": "command", "from": "half", "file": "copy", "run": ["cp", "{input}", "{output}"]},
    }
    fill(project, artifacts, inputs={}, graphs=graphs).doit("report")
    built, page = project.artifacts(), (project / "artifacts/report.html").read_text()
    assert "latency" not in page

    output = project.weightsmith("bench", "--json").output
    assert "not timed, since nothing here can run them: net:copy" in output
    timings = json.JSONDecoder().raw_decode(output[output.index("[\n") :])[0]
    assert [each["task"] for each in timings] == ["net:half", "net:int8"]
    for each in timings:
        assert 0 < each["median_ms"] <= each["p95_ms"] and each["peak_mb"] > 0 and each["noise"] >= 0
        assert np.isclose(each["speedup"], each["source_ms"] / each["median_ms"], rtol=0.01)
    assert timings[1]["size"] == sum(
        len(data) for name, data in built.items() if name.startswith("net/int8/")
    )
    assert project.artifacts() == built

    project.doit("report", "release", "release.version=1")
    page = (project / "artifacts/report.html").read_text()
    assert "Latency against error" in page and "Size against latency" in page
    assert "latency" not in (project / "releases/1/report.html").read_text().lower()

    # The artifact is built again first, and the other's timing is kept.
    output = project.weightsmith(
        "bench", "net:half", "net.artifacts.half.dtype=bfloat16", "--threads", "2"
    ).output
    assert "net, 2 threads" in output and "source model in torch" in output and "net:int8" not in output
    project.doit("report")
    page = (
        (project / "artifacts/report.html")
        .read_text()
        .partition("Size against latency")[2]
        .partition("</svg>")[0]
    )
    assert "<title>int8" in page and "<title>half" not in page


def test_without_a_model_there_is_nothing_to_time(project):
    project.recipe("net", {"source": {"path": "net.ckpt"}, "artifacts": {"it": {"format": "torch"}}})
    assert "nothing to time" in project.weightsmith("bench", ok=False).output


def test_calls_take_turns_and_a_cold_first_call_does_not_count(monkeypatch):
    now, order = [0.0], []
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    def taking(name, seconds):
        def call():
            took = seconds * (1 if order[-1:] == [name] else 2) * (1.5 if now[0] > 1 else 1)
            order.append(name)
            now[0] += took
            return took

        return call

    fast, slow = in_turns([taking("fast", 0.001), taking("slow", 0.004)], 0.8)
    assert sum(a != b for a, b in itertools.pairwise(order)) > 12
    assert (fast.median_ms, fast.percentile_ms(95), slow.median_ms) == (1, 1.5, 4)
    assert fast.spread == 0.25


def test_memory_that_is_freed_again_counts_towards_the_peak():
    with watching_memory() as peak_mb:
        block = np.ones(50_000_000, np.uint8)
        deadline = time.monotonic() + 0.2
        while time.monotonic() < deadline:
            time.sleep(0.01)
        del block
        assert 45 < peak_mb() < 70
