"""`weightsmith diff` for two releases."""

import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.project import Project
from tests.release.releasing import release
from weightsmith.cli.main import main
from weightsmith.release.diff.checks import check_changes
from weightsmith.release.diff.compare import _recipe_changes, _with_defaults

OLD_RELEASES = sorted(Path(__file__).parents[1].glob("compatibility/*/releases/1.0"))


@pytest.fixture(scope="module")
def releases(tmp_path_factory):
    """1.0 and 1.0.1 differ only in name, 1.0.2 in a limit, and 1.1 in its source and artifacts."""
    project = Project(tmp_path_factory.mktemp("project"))

    def make(version, value, artifacts, *words):
        weights = {"weight": np.full((40, 40), value, "f"), "bias": np.ones(400, "f")}
        save_file(weights, project / "net.safetensors")
        project.recipe("net", {"source": {"path": "net.safetensors"}, "artifacts": artifacts})
        project.doit("release", f"release.version={version}", *words)

    same = {"format": "safetensors", "keep": ["bias"], "check": {"max_size": "1MB"}}
    first = {
        "half": {"format": "safetensors", "dtype": "float16"},
        "moved": {"format": "torch"},
        "raw": {"format": "bins"},
        "same": same,
        "gone": {"format": "safetensors"},
    }
    make("1.0", 1, first, "release.archive=zip")
    make("1.0.1", 1, first, "release.archive=tar.gz")
    make("1.0.2", 1, first | {"same": same | {"check": {"max_size": "2MB"}}})
    second = first | {"half": first["half"] | {"shard_size": 3300}, "moved": {"format": "safetensors"}}
    second["new"] = second.pop("gone")
    make("1.1", 2, second)
    return project / "releases"


@pytest.fixture
def diff(capsys):
    def run(*words):
        code = main(["diff", *map(str, words)])
        output = "".join(capsys.readouterr())
        if "--json" in words:
            return code, json.loads(output, parse_constant=pytest.fail)
        return code, output

    return run


@pytest.mark.parametrize("other", ["1.0.1", "1.0.zip", "1.0.1.tar.gz"])
def test_the_versions_name_is_no_difference(releases, diff, other):
    code, text = diff(releases / "1.0", releases / other)
    assert (code, text.splitlines()[-1]) == (0, "Equal. Of 5 artifacts: 5 same."), text


def test_it_lists_artifacts_options_sources_and_tensors(releases, diff):
    code, report = diff(releases / "1.0", releases / "1.1", "--json")
    model = report["models"]["net"]
    artifacts = model["artifacts"]
    assert (code, report["schema_version"], report["versions"]) == (1, 1, ["1.0", "1.1"])
    assert {name: row["change"] for name, row in artifacts.items()} == {
        **dict.fromkeys(["half", "moved", "raw"], "changed"),
        "same": "same",
        "gone": "removed",
        "new": "added",
    }
    assert [row["name"] for row in model["sources"]] == ["net.safetensors"]
    assert artifacts["half"]["options"] == [{"key": ["shard_size"], "a": None, "b": 3300}]
    for name in ("half", "moved", "raw"):
        [file] = artifacts[name]["files"]
        assert [(row["name"], row["relative_l2"]) for row in file["tensors"]["changed"]] == [("weight", 1)]

    _, text = diff(releases / "1.0", releases / "1.1")
    assert "stored in 1 file -> 3 files" in text and "moved.pt -> moved.safetensors" in text
    assert "+ library_name: safetensors" in text and "artifacts of 1 model" not in text
    assert max(map(len, text.splitlines()[2:])) <= 100


def test_the_users_card_and_the_licence_are_compared(project, diff):
    (project / "model").mkdir()
    project.recipe("net", {"source": {"path": "model"}, "artifacts": {"all": {"format": "safetensors"}}})
    for version, weight, words in (("1", 1, "old"), ("2", 1, "new"), ("3", 2, "newest")):
        save_file({"weight": np.full(4, weight, "f")}, project / "model/model.safetensors")
        project.write("model/LICENSE", f"The {words} terms\n")
        project.write("CARD.md", f"The {words} card\n")
        release(project, "release.card=CARD.md", version=version)
    for version, words in (("2", "new"), ("3", "newest")):
        code, text = diff(project / "releases/1", project / "releases" / version)
        assert code == 1 and f"+ The {words} terms" in text and text.count(f"The {words} card") == 1, text


def test_a_wider_limit_is_a_difference_although_the_files_are_the_same(releases, diff):
    code, text = diff(releases / "1.0", releases / "1.0.2")
    assert code == 1 and text.endswith("Their files are identical.\n")
    assert "Checks that got worse\n  net:same  max_size.limit: 1,000,000 -> 2,000,000" in text
    assert "got worse" not in diff(releases / "1.0.2", releases / "1.0")[1]


@pytest.mark.parametrize("name", ["net/half.safetensors", "manifest.json", "SHA256SUMS", "README.md"])
@pytest.mark.parametrize("damage", [Path.unlink, lambda file: file.write_bytes(file.read_bytes() + b" ")])
def test_an_altered_release_is_refused(releases, diff, tmp_path, name, damage):
    copy = shutil.copytree(releases / "1.0", tmp_path / "copy")
    damage(copy / name)
    code, text = diff(releases / "1.0", copy)
    assert code == 2 and "is not as it was released" in text and name in text


def test_a_download_of_links_and_hidden_files_is_the_release(releases, diff, tmp_path):
    copy = shutil.copytree(
        releases / "1.0", tmp_path / "copy", copy_function=lambda a, b: Path(b).symlink_to(a)
    )
    (copy / ".gitattributes").touch()
    assert diff(releases / "1.0", copy)[0] == 0
    (copy / "net/half.safetensors").unlink()
    (copy / "net/half.safetensors").symlink_to(releases / "1.0/net/same.safetensors")
    (copy / "net/notes.txt").touch()
    code, text = diff(releases / "1.0", copy)
    assert code == 2 and "half.safetensors is changed" in text and "notes.txt is extra" in text


def test_what_cannot_be_compared_gets_a_message(releases, diff, tmp_path):
    first = releases / "1.0"
    escaping = shutil.copy(releases / "1.0.zip", tmp_path)
    with zipfile.ZipFile(escaping, "a") as archive:
        archive.writestr("1.0/../outside", "")
    for words, message in [
        ([first / "net/half.safetensors"], "is a release and"),
        ([releases / "9"], "does not exist"),
        ([first, "--tolerance", "0"], "--tolerance is not for releases"),
        ([escaping], "outside the release's folder"),
    ]:
        code, text = diff(first, *words)
        assert code == 2 and message in text


@pytest.mark.parametrize("old", OLD_RELEASES, ids=lambda path: path.parts[-3])
def test_older_releases_are_compared_without_torch(releases, diff, old):
    assert diff(old, old)[0] == 0
    script = (
        "import sys; from weightsmith.cli.main import main; print(main(sys.argv[1:]), 'torch' in sys.modules)"
    )
    command = [sys.executable, "-c", script, "diff", old, releases / "1.0"]
    assert subprocess.run(command, capture_output=True, text=True).stdout.endswith("\n1 False\n")


def test_keys_that_an_older_version_lacked_are_no_change(releases):
    old, new = (
        json.loads((path / "manifest.json").read_text()) for path in (OLD_RELEASES[0], releases / "1.0")
    )
    old_options = old["models"]["net"]["recipe"]["artifacts"]["safe"]
    new_options = new["models"]["net"]["recipe"]["artifacts"]["gone"]
    assert old_options != new_options
    assert _recipe_changes(_with_defaults(old_options), _with_defaults(new_options)) == []


OUTPUTS = {"error": 0.01, "tolerance": 0.1, "samples": 8, "real": True, "sizes": {"n": {"tried": [1, 9]}}}
CHECKS = {
    "outputs": OUTPUTS,
    "top1": {"agreement": 0.99, "least": 0.9},
    "metric": {"source": 0.8, "artifact": 0.7, "max_drop": 0.2},
}
FINDING = {"code": "outlier", "message": "one sample is far off"}


@pytest.mark.parametrize(
    ("changes", "text"),
    [
        ({"outputs": OUTPUTS | {"error": 0.02}}, "outputs.error: 0.01 -> 0.02"),
        ({"outputs": OUTPUTS | {"tolerance": 0.5}}, "outputs.tolerance: 0.1 -> 0.5"),
        ({"outputs": OUTPUTS | {"tolerance": None}}, "outputs.tolerance: 0.1 -> no limit"),
        ({"outputs": OUTPUTS | {"samples": 2}}, "outputs.samples: 8 -> 2"),
        ({"outputs": OUTPUTS | {"real": False}}, "real samples -> random inputs"),
        ({"outputs": OUTPUTS | {"synthetic": True}}, "built-in samples"),
        ({"outputs": OUTPUTS | {"sizes": {"n": {"tried": [1, 4]}}}}, "tried: [1, 9] -> [1, 4]"),
        ({"top1": {"agreement": 0.95, "least": 0.9}}, "top1.agreement: 0.99 -> 0.95"),
        ({"top1": {"agreement": 0.99, "least": 0.5}}, "top1.least: 0.9 -> 0.5"),
        ({"top1": None}, "top1: no longer checked"),
        ({"metric": CHECKS["metric"] | {"artifact": 0.65}}, "metric.artifact: 0.7 -> 0.65"),
        ({"not_run": {"key": "check.run"}}, "no longer run"),
        ({"accepted": {"failures": [FINDING]}}, "new accepted failure outlier: one sample"),
        ({"accepted": {"warnings": ["weak-gate"]}}, "new accepted warning weak-gate"),
    ],
)
@pytest.mark.parametrize("graph", [None, "decoder"])
def test_a_check_that_got_worse_is_listed_and_its_reverse_is_not(changes, text, graph):
    def manifest(checks):
        checks = {name: result for name, result in checks.items() if result}
        if graph:
            figures = {name: result for name, result in checks.items() if name != "accepted"}
            checks |= {"graphs": {graph: figures}}
        return {"checks": checks}

    before, after = manifest(CHECKS), manifest(CHECKS | changes)
    [change] = check_changes(before, after)
    assert change["worse"] and text in change["text"]
    assert [each["worse"] for each in check_changes(after, before)] == [False]


def test_a_new_artifacts_warning_is_listed():
    [change] = check_changes(None, {"checks": CHECKS, "warnings": [FINDING]})
    assert change["worse"] and change["text"] == "new warning outlier: one sample is far off"
