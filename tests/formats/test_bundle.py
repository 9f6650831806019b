import json

import pytest
from safetensors.torch import load_file

from tests.checkpoint_files import save_checkpoint
from weightsmith.errors import CheckError, WeightsmithError
from weightsmith.findings import Finding, Severity
from weightsmith.formats.materials import JobContext, Member
from weightsmith.pipeline.artifact import Artifact
from weightsmith.recipes.recipe import read_recipe
from weightsmith.storage.digests import digest_file
from weightsmith.storage.paths import files_under

MEMBERS = {"half": {"format": "safetensors", "dtype": "float16"}, "raw": {"format": "bins"}}


def recipe(files, **members):
    bundle = {"web": {"format": "bundle", "files": files}}
    return {"source": {"path": "net.ckpt"}, "artifacts": bundle | MEMBERS | members}


@pytest.mark.slow
def test_a_bundle_follows_the_files_that_it_takes_and_is_reproduced(project):
    save_checkpoint(project / "net.ckpt")
    project.write("cards/web.md", "one")
    shards = {"format": "safetensors", "shard_size": 1}
    files = {"m/model.safetensors": "half", ".": "raw/*.json", "README.md": "./cards/web.md", "s/": "shards"}
    project.recipe("net", recipe(files, shards=shards))
    assert list(project.doit("net:web").outcomes)[-1] == "net:web"
    web = project / "artifacts/net/web"
    assert sorted(path.name for path in web.iterdir()) == ["README.md", "index.json", "m", "s"]
    weight_map = json.loads((web / "s/shards.safetensors.index.json").read_text())["weight_map"]
    assert all(name in load_file(web / "s" / file) for name, file in weight_map.items())
    assert load_file(web / "m/model.safetensors").keys() == weight_map.keys()

    assert project.doit().outcomes == {}
    project.write("cards/web.md", "two")
    assert project.doit().outcomes == {"net:web": "built"} and (web / "README.md").read_text() == "two"
    other = "net.artifacts.half.dtype=bfloat16"
    assert "net:half is stale" in project.weightsmith("status", other).output
    assert "its m/model.safetensors changed" in project.doit(other).output

    project.doit("release", "release.version=1", "release.include=[net:web]")
    assert [path.name for path in (project / "releases/1/net").iterdir() if path.is_dir()] == ["web"]
    assert "identical" in project.weightsmith("reproduce", "releases/1").output


def prepared(root, files):
    job = read_recipe("net", recipe(files), "net.yaml", root).jobs["web"]
    paths = [root / "raw" / name for name in ("a.onnx", "a.onnx.data", "sub/b.json")]
    for path in paths:
        path.parent.mkdir(exist_ok=True)
        path.write_text(path.name)
    warning = Finding("noise-samples", "noise")
    raw = Member(root / "raw", {path: digest_file(path) for path in paths}, [warning])
    artifact = Artifact(job, JobContext(root, None, None, members={"raw": raw}))
    return artifact.format, artifact.materials, root / "web"


def test_a_projects_hidden_files_come_only_if_they_are_named(tmp_path):
    for name in ("a.txt", ".env", ".git/config", ".gitattributes"):
        (tmp_path / "extra" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "extra" / name).write_text(name)
    format_, materials, web = prepared(tmp_path, {".": "./extra", "b/": "./extra/.gitattr*"})
    format_.write(materials, web)
    assert sorted(files_under(web)) == ["a.txt", "b/.gitattributes"]


def test_a_data_file_and_a_warning_come_along_and_a_wrong_copy_fails(tmp_path):
    format_, materials, web = prepared(tmp_path, {"x/model.onnx": "raw/a.onnx", "y": "raw/**/*.json"})
    details = format_.write(materials, web)
    format_.check(materials, web, details)
    assert (web / "x/a.onnx.data").is_file() and (web / "y/sub/b.json").is_file()
    assert materials.take_findings() == [Finding("noise-samples", "of 'raw': noise", Severity.WARNING)]
    (web / "x/model.onnx").write_text("other")
    with pytest.raises(CheckError, match=r"x/model\.onnx is not the file"):
        format_.check(materials, web, details)
    (web / "x/model.onnx").unlink()
    with pytest.raises(CheckError, match="not those that `files` names"):
        format_.check(materials, web, details)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a": "rwa"}, r"no artifact 'rwa'. Did you mean 'raw'"),
        ({"a": "README.md"}, r"no artifact 'README.md'.*\./README.md"),
        ({"a": "web"}, "a cycle"),
        ({"../a": "raw"}, "inside the bundle"),
        ({"a": "raw/../half"}, "leaves its artifact"),
        ({"a": "raw/*.txt"}, r"matches no file of 'raw', which has: a.onnx"),
        ({"a": "raw/a.onnx", "A": "raw/sub/b.json"}, "would both be"),
        ({"a": "raw/sub/b.json", "A": "raw/sub/b.json"}, "'a' and 'A' differ only in letter case"),
        ({"a.onnx.data": "raw/a.onnx"}, "would both be 'a.onnx.data'"),
        ({"a": "raw/a.onnx", "a/b": "raw/sub/b.json"}, "both a file and a folder"),
    ],
)
def test_a_wrong_entry_is_explained(tmp_path, files, message):
    with pytest.raises(WeightsmithError, match=message):
        format_, materials, web = prepared(tmp_path, files)
        format_.write(materials, web)
