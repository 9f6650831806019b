"""A warning stays with its artifact wherever that goes."""

import json
import re

import pytest
import torch

from tests.checkpoint_files import save_checkpoint, state_dict
from tests.project import REPOSITORY
from tests.test_docs import follow
from weightsmith.findings import SEVERITIES, accepted_failures_in, warnings_in

LINE = re.compile(r"^warning +rough:pruned +noise-samples: .*real samples", re.MULTILINE)


@pytest.mark.slow
def test_a_warning_persists_can_be_accepted_and_fails_a_strict_build(project):
    follow("docs/reference/checks.md", project)
    manifest = json.loads((project / "artifacts/net/pruned.manifest.json").read_text())
    assert manifest["warnings"] == [] and manifest["checks"]["accuracy"]["source"] == 1
    assert (manifest["checks"]["outputs"]["samples"], manifest["checks"]["outputs"]["real"]) == (500, True)

    assert "3 up to date, 1 warning in" in project.doit().output
    assert LINE.search(project.weightsmith("status").output)
    project.doit("clean", "rough")
    restored = project.doit("rough")
    assert restored.outcomes == {"rough:pruned": "restored"} and LINE.search(restored.output)
    assert "3 noise samples" in restored.output

    project.doit("report", "release", "release.version=1")
    for file in ("artifacts/report.html", "releases/1/README.md", "releases/1/manifest.json"):
        assert "noise-samples" in (project / file).read_text(), file
    project.weightsmith("verify", "releases/1")

    strict = project.doit("--continue", "project.strict=true", ok=False)
    assert strict.outcomes == {"rough:pruned": "failed"} and "accept: [noise-samples]" in strict.output
    assert "will fail" in project.weightsmith("status", "project.strict=true").output
    assert (project / "artifacts/rough/pruned.sparse.safetensors").is_file()
    accepted = project.doit("project.strict=true", "rough.artifacts.pruned.check.accept=[noise-samples]")
    assert accepted.outcomes == {"rough:pruned": "checked"} and "warning" not in accepted.output
    typo = project.doit("rough.artifacts.pruned.check.accept=[noise-sample]", ok=False)
    assert "Did you mean 'noise-samples'" in typo.output


def test_a_warning_about_the_source_goes_everywhere_that_one_from_a_check_does(project):
    weights = state_dict()
    average = {"shadow_params": list(state_dict(body=1).values())}
    torch.save({"state_dict": weights, "ema": average}, project / "last.ckpt")
    project.recipe("net", {"source": {"path": "last.ckpt"}, "artifacts": {"plain": {"format": "torch"}}})
    line = re.compile(r"^warning +net:plain +ema-not-used: .*shadow_params", re.MULTILINE)

    built = project.doit()
    assert line.search(built.output) and "1 built, 1 warning in" in built.output
    assert [warning["code"] for warning in project.manifest("net:plain")["warnings"]] == ["ema-not-used"]
    assert "1 up to date, 1 warning in" in project.doit().output
    assert line.search(project.weightsmith("status").output)
    project.doit("clean", "net")
    restored = project.doit()
    assert restored.outcomes == {"net:plain": "restored"} and line.search(restored.output)

    project.doit("release", "release.version=1")
    assert "`plain`, warning `ema-not-used`" in (project / "releases/1/README.md").read_text()
    page = (project / "releases/1/report.html").read_text()
    assert "<code>ema-not-used</code>" in page and '<dd class="warned">1</dd>' in page

    strict = project.doit("project.strict=true", ok=False)
    assert strict.outcomes == {"net:plain": "failed"} and "accept: [ema-not-used]" in strict.output
    accepted = project.doit("project.strict=true", "net.artifacts.plain.check.accept=[ema-not-used]")
    assert "warning" not in accepted.output and project.manifest("net:plain")["warnings"] == []

    # The weights stay the same, so only the warning can tell the two checkpoints apart.
    assert line.search(project.doit().output)
    torch.save({"state_dict": weights}, project / "last.ckpt")
    assert "warning" not in project.doit("project.strict=true").output
    assert project.manifest("net:plain")["warnings"] == []
    assert "warning" not in project.weightsmith("status").output


def test_a_note_is_shown_apart_from_warnings_and_never_fails_a_strict_build(project):
    save_checkpoint(project / "a.ckpt")
    save_checkpoint(project / "b.ckpt", head=1)
    artifacts = {"plain": {"format": "torch"}, "safe": {"format": "safetensors"}}
    project.recipe("net", {"source": {"average": ["a.ckpt", "b.ckpt"]}, "artifacts": artifacts})

    output = project.doit("release", "release.version=1", "project.strict=true").output
    assert "averaged-checkpoints" in output and "warning" not in output
    manifest = project.manifest("net:plain")
    assert manifest["warnings"] == []
    assert [note["code"] for note in manifest["notes"]] == ["averaged-checkpoints"]

    card = (project / "releases/1/README.md").read_text()
    assert "- `plain`, `safe`, note `averaged-checkpoints`: The weights are the average" in card
    assert "warning" not in card
    page = (project / "releases/1/report.html").read_text()
    assert page.count('<p class="note">') == 1 and "<code>averaged-checkpoints</code>" in page
    assert 'class="warning"' not in page and 'class="warned"' not in page


def test_every_code_is_listed_and_explained():
    page = (REPOSITORY / "docs/reference/checks.md").read_text()
    source = "".join(file.read_text() for file in (REPOSITORY / "src").rglob("*.py"))
    assert set(re.findall(r"(?:warn|\bFinding)\(\s*\"([a-z-]+)\",", source)) <= set(SEVERITIES)
    assert [code for code in SEVERITIES if f"| `{code}` |" not in page] == []


def test_an_artifact_that_is_released_without_its_parent_keeps_the_warnings_about_its_weights(project):
    weights = state_dict()
    average = {"shadow_params": list(state_dict(body=1).values())}
    torch.save({"state_dict": weights, "ema": average}, project / "last.ckpt")
    artifacts = {
        "plain": {"format": "torch"},
        "half": {"format": "torch", "from": "plain", "dtype": "float16"},
    }
    project.recipe("net", {"source": {"path": "last.ckpt"}, "artifacts": artifacts})

    project.doit("release", "release.version=1", "release.include=net:half")
    assert "`half`, warning `ema-not-used`" in (project / "releases/1/README.md").read_text()
    project.doit("project.strict=true", "net.artifacts.plain.check.accept=[ema-not-used]")
    assert project.manifest("net:half")["warnings"] == []


def test_an_average_is_released_and_reproduced_wherever_its_checkpoints_are(project, tmp_path_factory):
    runs = tmp_path_factory.mktemp("runs")
    save_checkpoint(runs / "1.ckpt")
    save_checkpoint(runs / "2.ckpt", head=1)
    project.recipe(
        "net", {"source": {"average": [f"{runs}/*.ckpt"]}, "artifacts": {"it": {"format": "torch"}}}
    )
    assert "the average of 2 checkpoints" in project.doit("release", "release.version=1").output

    moved = tmp_path_factory.mktemp("moved")
    for file in list(runs.iterdir()):
        file.rename(moved / f"epoch-{file.name}")
    output = project.weightsmith("reproduce", "releases/1", f"net.source.average=['{moved}/*.ckpt']").output
    assert "reproduced: 1 identical" in output


def test_an_artifact_does_not_inherit_a_warning_about_tensors_that_it_drops(project):
    state = {f"{prefix}.fc.weight": torch.ones(2, 2) for prefix in ("model", "ema_model")}
    torch.save(state | {"model.extra.bias": torch.ones(0)}, project / "both.pt")
    artifacts = {
        "full": {"format": "torch", "check": {"accept": ["empty-tensors"]}},
        "raw": {"format": "torch", "from": "full", "drop": ["ema_model.*"]},
        "filled": {"format": "torch", "from": "full", "drop": ["model.extra.*"]},
        "clean": {"format": "torch", "from": "full", "keep": ["model.fc.*"]},
    }
    project.recipe("net", {"source": {"path": "both.pt"}, "artifacts": artifacts})
    project.doit()
    codes = {}
    for name in artifacts:
        manifest = project.manifest(f"net:{name}")
        codes[name] = [each.code for each in accepted_failures_in(manifest["checks"]) + warnings_in(manifest)]
    assert codes == {
        "full": ["empty-tensors", "raw-and-ema"],
        "raw": ["empty-tensors"],
        "filled": ["raw-and-ema"],
        "clean": [],
    }
    assert project.doit().outcomes == {}


@pytest.mark.slow
def test_a_variant_shows_what_its_export_has_lost_and_a_tolerance_only_checks_again(project):
    variant = {"format": "onnx", "from": "onnx", "quantize": "dynamic"}
    recipe = {
        "source": "model",
        "model": {"_target_": "net.Net"},
        "inputs": {"x": {"shape": ["batch", 16]}},
        "outputs": ["y"],
        "artifacts": {
            "onnx": {"format": "onnx", "check": {"accept": ["frozen-branch"]}},
            "int8": variant | {"check": {"accept": ["frozen-branch"]}, "outputs": {"y": {"tolerance": 0.1}}},
            "quick": variant | {"check": {"run": False}},
        },
    }
    project.write(
        "net.py",
        """
        import torch

        class Net(torch.nn.Linear):
            def __init__(self):
                super().__init__(16, 8)

            def forward(self, x):
                return super().forward(x.nan_to_num() if x.isnan().any() else x)
        """,
    )
    project.recipe("net", recipe)
    assert re.search(r"net:quick .* accepted failure frozen-branch, not run", project.doit().output)

    recipe["artifacts"]["int8"]["outputs"]["y"]["tolerance"] = 0.2
    project.recipe("net", recipe)
    assert project.doit().outcomes == {"net:int8": "checked"}
