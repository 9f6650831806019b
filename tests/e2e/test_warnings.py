"""A warning stays with its artifact wherever that goes."""

import json
import re

from tests.project import REPOSITORY
from tests.test_docs import follow
from weightsmith.checks.warnings import CODES

LINE = re.compile(r"^warning +rough:pruned +noise-samples: .*real samples", re.MULTILINE)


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


def test_every_code_is_listed_and_explained():
    page = (REPOSITORY / "docs/reference/checks.md").read_text()
    source = "".join(file.read_text() for file in (REPOSITORY / "src").rglob("*.py"))
    assert set(re.findall(r"warn\(\s*\"([a-z-]+)\",", source)) <= set(CODES)
    assert [code for code in CODES if f"| `{code}` |" not in page] == []
