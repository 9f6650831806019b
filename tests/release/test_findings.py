"""What the card and the report say about an artifact beyond its having passed."""

import json
import re
from pathlib import Path

import pytest
import torch

from tests.release.releasing import built, release
from weightsmith.release.card.sections import model_card
from weightsmith.release.manifest import Model, RecipeInputs, Release
from weightsmith.release.overview import ShownArtifact, ShownFile, ShownModel
from weightsmith.release.report.page import render_page

ACCEPTS = {"check": {"accept": ["empty-tensors"]}}
ARTIFACTS = {
    "full": {"format": "torch"} | ACCEPTS,
    "half": {"format": "safetensors", "from": "full", "dtype": "float16"},
    "again": {"format": "torch", "from": "half"},
    "filled": {"format": "torch", "from": "full", "drop": ["fc.bias"]},
    "web": {"format": "bundle", "files": {"a.pt": "full", "b.pt": "filled"}},
}


@pytest.fixture
def hollow(project):
    torch.save({"fc.weight": torch.ones(2, 2), "fc.bias": torch.ones(0)}, project / "hollow.pt")
    project.recipe("net", {"source": {"path": "hollow.pt"}, "artifacts": ARTIFACTS})
    return project


def failures(project, name):
    accepted = project.manifest(f"net:{name}")["checks"].get("accepted", {})
    return [failure["code"] for failure in accepted.get("failures", ())]


def test_an_accepted_failure_shows_in_the_line_and_the_status(hollow):
    for outcome in ("built", "restored"):
        output = hollow.doit("project.strict=true").output
        assert re.search(rf"^{outcome} +net:full .* s  accepted failure empty-tensors, not run", output, re.M)
        assert re.search(r"^accepted +net:web +empty-tensors: of 'full': ", output, re.M)
        assert re.findall(r"net:(\w+) .*  ok, not run", output) == ["filled"]
        assert not re.search("net:web .*not run", output)
        if outcome == "built":
            hollow.doit("clean")
    assert "accepted failure  net:half  empty-tensors: " in hollow.weightsmith("status").output
    (status,) = json.loads(hollow.weightsmith("status", "net:full", "--json").output)
    assert [failure["code"] for failure in status["accepted_failures"]] == ["empty-tensors"]


@pytest.mark.parametrize("name", ["full", "half", "again", "web"])
def test_an_accepted_failure_shows_in_a_release_of_whatever_is_made_from_it(hollow, name):
    folder = release(hollow, f"release.include=net:{name}")
    assert failures(hollow, name) == ["empty-tensors"]
    assert f"`{name}`, accepted failure `empty-tensors`: " in (folder / "README.md").read_text()
    page = (folder / "report.html").read_text()
    assert f"Accepted failure of <b>{name}</b> <code>empty-tensors</code>" in page
    assert "<b>accepted</b>" not in page


def test_an_inherited_failure_goes_once_its_cause_does_though_the_bytes_stay(project):
    artifacts = {
        "full": {"format": "torch", "check": {"accept": ["hyperparameters"]}},
        "safe": {"format": "safetensors", "from": "full", "check": {"run": False}},
        "web": {"format": "bundle", "files": {"a.pt": "full"}},
    }
    model = {"_target_": "torch.nn.LayerNorm", "normalized_shape": 4}
    keys = {"model": model, "inputs": {"x": {"shape": [2, 4]}}}
    project.recipe("net", {"source": {"path": "net.pt"}, "artifacts": artifacts} | keys)
    state = torch.nn.LayerNorm(4).state_dict()
    for eps, expected in ((0.5, ["hyperparameters"]), (1e-5, [])):
        torch.save({"state_dict": state, "hyper_parameters": {"eps": eps}}, project / "net.pt")
        built(project, tasks=["net"])
        assert [failures(project, name) for name in artifacts] == [expected] * 3


def shown(**manifest):
    """The card and the report for one artifact with this manifest, without their markup."""
    manifest["options"] = {"file": "it.onnx"}
    artifact = ShownArtifact("it", {"format": "onnx"}, manifest, [ShownFile("it.onnx", 1, None)])
    models = [ShownModel("net", None, None, [], [artifact])]
    recorded = {"net": Model({}, RecipeInputs([], [], [], {}, []), {})}
    release = Release(version="1", weightsmith="1", overrides=[], import_roots=[], models=recorded, files=[])
    card = model_card(release, models, Path())
    page = render_page(models, "1").decode()
    return card.replace("`", ""), re.sub("<[^>]*>", "", page)


def test_the_sizes_and_the_way_of_comparing_are_stated():
    sizes = {"batch": {"tried": [1, 4]}, "h": {"tried": [32, 1024], "min": 32, "multiple_of": 8}}
    outputs = {"error": 0.01, "samples": 8, "real": True, "synthetic": True, "steps": 32, "sizes": sizes}
    checks = {
        "outputs": outputs | {"computed_in": "float16"},
        "cosine": {"similarity": 0.9987, "least": 0.99},
        "accepted": {"warnings": ["noise-samples"]},
    }
    for text in shown(checks=checks):
        assert "error 0.01, 8 built-in samples, 32 steps, computed in float16" in text
        assert "0.9987 ≥ 0.99" in text and re.search("accepted:? noise-samples", text)
        assert "axis batch: no range declared, tried from 1 to 4" in text
        assert "axis h: declared from 32 in multiples of 8, tried from 32 to 1024" in text
    graphs = {"encoder": {"outputs": outputs}, "decoder": {"outputs": {"sizes": {"h": {"tried": [2, 2]}}}}}
    for text in shown(checks=checks | {"graphs": graphs}):
        assert "axis encoder.h: declared" in text
        assert "axis decoder.h: no range declared, tried only at 2" in text


def test_a_file_that_was_not_run_says_so_and_still_states_its_range():
    details = {"size_ranges": {"time": {"max": 3000}}}
    for text in shown(checks={"not_run": {"key": "check.run"}}, details=details):
        assert "not run" in text and "axis time: declared up to 3000, not tried" in text


def test_a_warning_stays_one_though_its_code_is_usually_a_failure():
    card, _ = shown(checks={}, warnings=[{"code": "frozen-size", "message": "a size"}])
    assert "it, warning frozen-size: a size" in card
