import hashlib
import itertools
import json
import os
import shutil
import subprocess
import tarfile
import zipfile

import pytest
import torch
from google.protobuf import json_format
from in_toto_attestation.predicates.provenance.v1 import provenance_pb2
from in_toto_attestation.v1 import statement, statement_pb2
from omegaconf import OmegaConf

from tests.checkpoint_files import save_checkpoint, state_dict
from tests.project import Project as UserProject
from tests.release.releasing import add_net, built, contents, manifest_of, release
from weightsmith.engine.project.project import Project
from weightsmith.errors import WeightsmithError
from weightsmith.release.assemble import release as assemble
from weightsmith.release.assemble.release import assemble_release
from weightsmith.release.assemble.selection import included
from weightsmith.release.verify.folder import verify_release

DOCUMENTS = {"README.md", "SHA256SUMS", "manifest.json", "provenance.intoto.json", "report.html"}


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def test_a_release_is_the_artifacts_and_five_documents(project):
    add_net(project)
    add_net(project, "extra", default=False)
    folder = release(project, version="1.10")
    files = contents(folder)
    assert os.listdir(folder.parent) == ["1.10"]
    assert {name: data for name, data in files.items() if name not in DOCUMENTS} == project.artifacts()
    manifest = manifest_of(folder)
    assert (manifest["schema_version"], manifest["version"], list(manifest["models"])) == (1, "1.10", ["net"])
    net, source = manifest["models"]["net"], project / "last.ckpt"
    assert net["inputs"]["sources"] == [
        {"path": "last.ckpt", "size": source.stat().st_size, "sha256": sha256(source)}
    ]
    assert "numpy" in net["inputs"]["libraries"]
    assert net["recipe"]["artifacts"]["half"]["on_overflow"] == "error"
    assert net["artifacts"]["half"]["checks"] == project.manifest("net:half")["checks"] != {}
    assert "| `net/half.safetensors` | safetensors, float16 |" in files["README.md"].decode()
    assert sha256(folder / "net/stripped.pt") in files["report.html"].decode()
    assert (folder / "net/stripped.pt").stat().st_nlink == 1


@pytest.mark.skipif(not shutil.which("sha256sum"), reason="needs sha256sum")
def test_sha256sum_and_the_card_take_any_file_name(project):
    names = ["a b|c.pt", "模型.pt", "two\nlines.pt", "-`x`.pt"]
    add_net(project, artifacts={f"a{n}": {"format": "torch", "file": name} for n, name in enumerate(names)})
    folder = release(project)
    done = subprocess.run(["sha256sum", "--strict", "-c", "SHA256SUMS"], cwd=folder, capture_output=True)
    assert done.returncode == 0 and done.stdout.count(b": OK") == len(contents(folder)) - 1
    card = (folder / "README.md").read_text(encoding="utf-8")
    assert all(text in card for text in ("| `net/a b\\|c.pt` |", "`net/two\\nlines.pt`", "`` net/-`x`.pt ``"))
    (folder / "manifest.json").unlink()
    assert [problem.path for problem in verify_release(folder).problems] == ["manifest.json"]


def test_the_provenance_fits_in_totos_own_schemas(project):
    add_net(project)
    folder = release(project)
    data = json.loads((folder / "provenance.intoto.json").read_bytes())
    parsed = json_format.ParseDict(data, statement_pb2.Statement())
    statement.Statement.copy_from_pb(parsed).validate()
    predicate = json_format.ParseDict(data["predicate"], provenance_pb2.Provenance())
    assert parsed.predicate_type == "https://slsa.dev/provenance/v1" and predicate.run_details.builder.id
    subjects = {subject.name: subject.digest["sha256"] for subject in parsed.subject}
    assert subjects == {name: sha256(folder / name) for name in project.artifacts()}
    used = {each.name: dict(each.digest) for each in predicate.build_definition.resolved_dependencies}
    assert used["last.ckpt"] == {"sha256": sha256(project / "last.ckpt")} and "numpy" in used


def test_include_narrows_and_keeps_a_parents_recipe_without_its_files(project):
    add_net(project)
    add_net(project, "other")
    folder = release(project, "release.include=['n*:half']")
    assert set(contents(folder)) - DOCUMENTS == {"net/half.safetensors", "net/half.manifest.json"}
    net = manifest_of(folder)["models"]["net"]
    assert list(net["recipe"]["artifacts"]) == ["stripped", "half"] and list(net["artifacts"]) == ["half"]
    assert net["inputs"]["sources"][0]["path"] == "last.ckpt"


def test_a_familys_members_are_released_with_the_familys_overrides(project):
    add_net(
        project,
        artifacts={"a": {"format": "torch", "dtype": "${each.type}"}},
        foreach={"type": ["fp16", "bf16"]},
    )
    manifest = manifest_of(release(project, "net.seed=3", "net-bf16.seed=4", "release.include=[net-fp16]"))
    assert list(manifest["models"]) == ["net-fp16"]
    assert manifest["overrides"] == ["release.version=1.0", "net.seed=3", "release.include=[net-fp16]"]


def test_shards_and_masks_are_sources_too(project):
    add_net(project, artifacts={"shards": {"format": "safetensors", "shard_size": 100}})
    built(project, tasks=["net"])
    shutil.copytree(
        project / "artifacts/net", project / "hub", ignore=shutil.ignore_patterns("*.manifest.json")
    )
    torch.save({"body.weight": torch.ones(6, 4)}, project / "mask.pt")
    index = next((project / "hub").glob("*.index.json")).name
    for number, path in enumerate(("hub", f"hub/{index}")):
        add_net(project, source={"path": path, "mask": {"path": "mask.pt"}})
        sources = manifest_of(release(project, version=str(number)))["models"]["net"]["inputs"]["sources"]
        expected = ["mask.pt", *(f"hub/{name}" for name in os.listdir(project / "hub"))]
        assert {file["path"]: file["sha256"] for file in sources} == {
            n: sha256(project / n) for n in expected
        }


def test_where_and_how_it_was_built_leaves_no_trace(project, tmp_path):
    other = UserProject(tmp_path / "else where")
    for each in (project, other):
        add_net(each)
        add_net(each, "unreleased", default=False)
        each.write("conf/profile/ci.yaml", "project: {cache: {max_size: 1GB}}")
    shutil.copy(project / "last.ckpt", other / "last.ckpt")
    built(other, "net.artifacts.half.dtype=bf16", f"project.artifacts_dir={tmp_path}/out", tasks=["net"])
    places = [f"project.artifacts_dir={tmp_path}/out", f"release.dir={tmp_path}/shelf", "release.archive=zip"]
    places += [f"project={{cache: {{dir: {tmp_path}/cache}}}}", "profile=ci", "unreleased.seed=1"]
    first = release(project, f"net.source.path={project.root}/last.ckpt")
    assert contents(first) == contents(release(other, f"net.source.path={other.root}/last.ckpt", *places))
    assert manifest_of(first)["overrides"] == ["release.version=1.0", "net.source.path=last.ckpt"]


def test_overrides_that_decide_are_recorded_without_paths_or_credentials(project, tmp_path):
    add_net(project)
    outside = save_checkpoint(tmp_path / "private/run.ckpt")
    project.write("conf/profile/small.yaml", "project: {vars: {width: 3}}")
    overrides = [
        f"net.source.path={outside}",
        "profile=small",
        f"project.vars.more=[{outside},'{tmp_path}/a b']",
    ]
    overrides += ["project.vars.url=https://me:hunter2@example.org/a?token=hunter2", "project={vars: {n: 1}}"]
    folder = release(project, *overrides)
    assert manifest_of(folder)["overrides"][1:] == [
        "net.source.path=.../run.ckpt",
        "profile=small",
        "project.vars.more=[.../run.ckpt,'.../a b']",
        "project.vars.url=https://example.org/a",
        'project.vars={"n": 1}',
    ]
    assert not any(word in data for data in contents(folder).values() for word in (b"hunter2", b"private"))


@pytest.mark.parametrize("kind", ["tar.gz", "zip"])
def test_an_archive_holds_the_release_and_nothing_of_the_machine(project, kind):
    add_net(project)
    folder = release(project, f"release.archive={kind}")
    archive = folder.with_name(f"1.0.{kind}")
    if kind == "zip":
        with zipfile.ZipFile(archive) as packed:
            traits = {(each.date_time, each.external_attr >> 16) for each in packed.infolist()}
            assert traits == {((1980, 1, 1, 0, 0, 0), 0o100644)}
            files = {name: packed.read(name) for name in packed.namelist()}
    else:
        assert archive.read_bytes()[3:8] == bytes(5)
        with tarfile.open(archive) as packed:
            assert {(m.mtime, m.mode, m.uid, m.uname) for m in packed} == {(315_532_800, 0o644, 0, "")}
            files = {member.name: packed.extractfile(member).read() for member in packed}
    assert files == {f"1.0/{name}": data for name, data in contents(folder).items()}
    assert list(files) == sorted(files)


def test_an_existing_release_is_kept_or_completed_but_never_replaced(project):
    add_net(project)
    folder = release(project)
    before, inode = contents(folder), (folder / "SHA256SUMS").stat().st_ino
    assert "already there" in assemble_release(*built(project, "release.version=1.0", "release.archive=zip"))
    assert (project / "releases/1.0.zip").is_file()

    project.write("releases/1.0.tar.gz", "somebody's")
    with pytest.raises(WeightsmithError, match=r"releases/1\.0\.tar\.gz exists with other content"):
        release(project, "release.archive=tar.gz")
    with pytest.raises(WeightsmithError, match=r"other content: net/half\.manifest\.json differs"):
        release(project, "net.artifacts.half.dtype=bf16")
    assert contents(folder) == before and (folder / "SHA256SUMS").stat().st_ino == inode
    project.write("releases/1.0/notes.txt", "mine")
    with pytest.raises(WeightsmithError, match=r"it also has notes\.txt"):
        release(project)
    assert sorted(os.listdir(folder.parent)) == ["1.0", "1.0.tar.gz", "1.0.zip"]


@pytest.mark.parametrize("kind", ["tar.gz", "zip"])
def test_an_archive_alone_holds_its_version_and_no_release_goes_into_another(project, kind):
    add_net(project)
    shutil.rmtree(release(project, f"release.archive={kind}"))
    with pytest.raises(WeightsmithError, match=f"releases/1.0.{kind} exists with other content"):
        release(project, "net.artifacts.half.dtype=bf16")
    folder = release(project)
    for inside in ("releases/1.0", "releases/1.0/net/new"):
        with pytest.raises(WeightsmithError, match="is a release, or is in one"):
            release(project, f"release.dir={inside}")
    assert verify_release(folder).problems == []


@pytest.mark.parametrize("place", ["project", "home", "escaped", "exact"])
def test_a_path_of_this_machine_is_refused(tmp_path, monkeypatch, place):
    project = UserProject(tmp_path / "größe")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    # Small blocks, so that the path lies across two.
    monkeypatch.setattr(assemble, "_BLOCK", 16)
    path = str(
        tmp_path / "home/data" if place == "home" else project / ("" if place == "exact" else "runs/3")
    )
    hparams = {"dir": json.dumps(path) if place == "escaped" else path, "theirs": f"{tmp_path}/homer"}
    torch.save({"state_dict": state_dict(), "hparams": hparams}, project / "last.ckpt")
    envelope = {"weights": "model", "copy": ["hparams"]}
    add_net(project, artifacts={"full": {"format": "torch", "envelope": envelope}})
    with pytest.raises(WeightsmithError, match=f"net/full.pt holds a path of this machine, {tmp_path}"):
        release(project)
    assert not (project / "releases").exists()
    torch.save({"state_dict": state_dict(), "hparams": {"dir": hparams["theirs"]}}, project / "last.ckpt")
    assert release(project).is_dir()


@pytest.mark.skipif(os.name == "nt", reason="has no such names")
def test_a_name_that_verify_would_not_take_is_not_released(project):
    run = ["sh", "-c", r'mkdir "$0"; echo 1 > "$0/a\b"', "{output}"]
    add_net(project, artifacts={"d": {"format": "command", "file": "d", "run": run}})
    with pytest.raises(WeightsmithError, match=r"net/d/a\\b can't be released"):
        release(project)


def test_a_path_in_a_manifest_is_refused(project, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    add_net(
        project, artifacts={"a": {"format": "safetensors", "metadata": {"note": f"see {tmp_path}/home/x"}}}
    )
    with pytest.raises(WeightsmithError, match=r"net/a\.manifest\.json holds a path of this machine"):
        release(project)


@pytest.mark.parametrize("what", ["artifacts/net/stripped.pt", "last.ckpt"])
def test_what_changes_after_the_build_is_not_released(project, what):
    add_net(project)
    opened, plans = built(project, "release.version=1")
    path = project / what
    if what == "last.ckpt":
        save_checkpoint(path, head=1)
    else:
        path.write_bytes(path.read_bytes().replace(b"body", b"bodz"))
    with pytest.raises(WeightsmithError, match="changed while the release was being assembled"):
        assemble_release(opened, plans)
    assert not (project / "releases").exists()


def test_a_recipe_that_resolves_differently_each_time_is_not_released(project):
    counter = itertools.count()
    OmegaConf.register_new_resolver("next_seed", lambda: next(counter))
    add_net(project, seed="${next_seed:}")
    try:
        with pytest.raises(WeightsmithError, match="net resolves differently each time"):
            release(project)
    finally:
        OmegaConf.clear_resolver("next_seed")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("release.version=null", "needs a version"),
        *(
            (f"release.version={text}", "can't name")
            for text in ("../up", "a/b", ".", "1 2", "1.zip", "x" * 101)
        ),
        ("release.dir=artifacts/net", "has another use"),
        ("release.dir=last.ckpt", "not a folder"),
        ("release.dir=s3://bucket/x", "not a URL"),
        ("release.include=[net:hlaf]", "Did you mean 'half'"),
        ("release.sign.key=nokey.pem", "nokey.pem does not exist"),
        ("release.sign.key=last.ckpt", "not a private key"),
        ("net.default=false", "nothing to release"),
    ],
)
def test_mistakes_are_refused_before_any_build(project, override, message):
    add_net(project)
    with pytest.raises(WeightsmithError, match=message):
        included(Project(project.root, ["release.version=1", override]), "release")
