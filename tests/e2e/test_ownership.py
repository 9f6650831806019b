"""We delete or replace only what we wrote, in every folder that we write to."""

import itertools
import os
import shutil

import pytest

from tests.checkpoint_files import save_checkpoint
from tests.e2e.faults import KILL_SWITCH, assert_manifests_are_true, debris
from weightsmith.storage.ownership import discard

LONG_AGO = (0, 0)


def plant(project, *names):
    """Write old files of the user's. Gives a function that asserts that they are untouched."""
    for name in names:
        os.utime(project.write(name, name), LONG_AGO)
    before = [(project / name).stat().st_ino for name in names]

    def assert_untouched():
        assert [(project / name).read_text() for name in names] == list(names)
        assert [(project / name).stat().st_ino for name in names] == before

    return assert_untouched


def test_files_in_a_folder_artifact_survive_everything_and_are_not_shipped(weights_project):
    project = weights_project
    project.doit()
    assert_untouched = plant(project, "artifacts/net/bins/README.md", "artifacts/net/bins/.git/HEAD")
    (project / "artifacts/net/bins/.git/refs").mkdir()
    (project / "artifacts/net/bins/link").symlink_to("nowhere")
    assert project.doit().outcomes == {}
    save_checkpoint(project / "net.ckpt", body=1)
    assert project.doit("net.artifacts.bins.keep=[body.*]").outcomes["net:bins"] == "built"
    assert not (project / "artifacts/net/bins/head.bin").exists()
    project.doit()
    (project / "artifacts/net/bins/head.bin").unlink()
    assert project.doit("release", "release.version=1").outcomes == {"net:bins": "restored"}
    assert_manifests_are_true(project)
    assert "README" not in str(project.manifest("net:bins"))
    assert not {"README.md", ".git", "link"} & {*os.listdir(project / "releases/1/net/bins")}
    project.doit("-a")
    assert "removed artifacts/net/bins, but for the files there" in project.doit("clean").output
    assert_untouched()
    assert sorted(os.listdir(project / "artifacts/net/bins")) == [".git", "README.md", "link"]
    assert (project / "artifacts/net/bins/.git/refs").is_dir()


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "net/half.pt",
        "net/half.pt/notes",
        "net/half.manifest.json",
        "net/bins",
        "net/bins/body.bin",
        "report.html",
    ],
)
def test_a_file_in_the_way_is_named(weights_project, name):
    project, path = weights_project, f"artifacts/{name}"
    assert_untouched = plant(project, path)
    assert f"it would replace {path}, which no build wrote" in project.doit("report", ok=False).output
    project.doit("clean")
    assert_untouched()
    (project / path).unlink()
    shutil.rmtree(project / "artifacts/net/half.pt", ignore_errors=True)
    project.doit("report")


def test_a_file_that_a_new_version_of_a_folder_would_replace_keeps_the_last_good_artifact(weights_project):
    project = weights_project
    project.doit("net.artifacts.bins.keep=[body.*]")
    plant(project, "artifacts/net/bins/head.bin")
    before = project.artifacts()
    assert "would replace artifacts/net/bins/head.bin" in project.doit(ok=False).output
    assert project.artifacts() == before


def test_a_link_in_a_folders_place_is_not_replaced_or_written_through(weights_project, tmp_path):
    (tmp_path / "disk").mkdir()
    (weights_project / "artifacts/net").mkdir(parents=True)
    (weights_project / "artifacts/net/bins").symlink_to(tmp_path / "disk")
    assert "would replace artifacts/net/bins," in weights_project.doit(ok=False).output
    assert os.listdir(tmp_path / "disk") == []


def test_files_with_the_right_bytes_need_no_manifest(weights_project):
    project = weights_project
    project.doit()
    good = project.artifacts()
    shutil.rmtree(project / ".weightsmith")
    for name in ("half.manifest.json", "bins.manifest.json", "bins/head.bin"):
        (project / "artifacts/net" / name).unlink()
    project.doit()
    assert project.artifacts() == good


@pytest.mark.slow
@pytest.mark.parametrize("when", ["before the build", "after the kill"])
def test_a_kill_at_any_step_of_publishing_loses_no_file(weights_project, when):
    project, command = weights_project, ("net:bins", "net.artifacts.bins.from=null")
    project.append("dodo.py", KILL_SWITCH)
    project.doit(*command)
    for step in itertools.count(1):
        save_checkpoint(project / "net.ckpt", body=step)
        if when == "before the build":
            assert_untouched = plant(project, "artifacts/net/bins/mine/notes")
        if not project.doit(*command, env={"KILL_AT": str(step), "KILL_UNDER": "artifacts/"}, ok=None).code:
            break
        if when == "after the kill":
            assert_untouched = plant(project, "artifacts/net/bins/mine/notes")
        assert_untouched()
        project.doit(*command)
        assert_untouched()
        assert_manifests_are_true(project)
        assert project.manifest("net:bins") and not debris(project)
        shutil.rmtree(project / "artifacts/net/bins/mine")
    assert step > 3


@pytest.mark.slow
@pytest.mark.parametrize("key", ["dir", "remote"])
def test_a_cache_in_a_folder_with_other_uses(weights_project, key):
    project, setting = weights_project, f"project.cache.{key}=team"
    project.doit(setting)
    folders = {path.parent for path in (project / "team").rglob("*") if path.is_file()}
    names = [f"{folder.relative_to(project.root)}/notes.json" for folder in folders]
    assert_untouched = plant(project, "team/tmp/run1/results.csv", "team/tmp/.tmp-mine", *names)
    project.doit("clean")
    assert set(project.doit(setting).outcomes.values()) == {"restored"}
    save_checkpoint(project / "net.ckpt", body=1)
    assert "warning" not in project.doit(setting, "project.cache.max_size=1kB").output
    assert "0 results in 0 files" in project.weightsmith("cache", "prune", "--max-size", "0", setting).output
    assert_untouched()


def test_staging_folders_lose_only_our_scratch(weights_project):
    project = weights_project
    project.append("dodo.py", KILL_SWITCH)
    assert_untouched = plant(
        project, "artifacts/.staging/upload/a", "releases/.staging/a", ".weightsmith/tmp/a"
    )
    project.doit(env={"KILL_AT": "1", "KILL_UNDER": "half.pt"}, ok=False)
    assert list(project.root.rglob(".tmp-*"))
    project.doit("release", "release.version=1")
    assert_untouched()
    assert not list(project.root.rglob(".tmp-*"))


def test_init_updates_only_its_own_schemas(project):
    assert_untouched = plant(project, "conf/config.schema.json")
    project.write("conf/recipe.schema.json", '{"title": "Weightsmith recipe"}')
    project.weightsmith("init")
    assert_untouched()
    assert "properties" in (project / "conf/recipe.schema.json").read_text()


def test_nothing_without_a_marker_can_be_discarded(tmp_path):
    (tmp_path / "notes").touch()
    with pytest.raises(ValueError, match="may not be discarded"):
        discard(tmp_path / ".weightsmith/../notes")
    assert (tmp_path / "notes").exists()


def test_a_copy_of_an_artifact_with_its_manifest_is_the_users(weights_project):
    project = weights_project
    project.doit()
    shutil.copytree(project / "artifacts/net", project / "artifacts/net-v1")
    shutil.copy(project / "artifacts/net/half.manifest.json", project / "artifacts/net/old.manifest.json")
    copies = {name: data for name, data in project.artifacts().items() if "v1" in name or "old" in name}
    save_checkpoint(project / "net.ckpt", body=1)
    project.doit()
    project.doit("clean")
    assert project.artifacts() == copies


def test_a_recipe_can_be_renamed_together_with_its_folder(weights_project):
    project = weights_project
    project.doit()
    (project / "recipes/net.yaml").rename(project / "recipes/new.yaml")
    (project / "artifacts/net").rename(project / "artifacts/new")
    save_checkpoint(project / "net.ckpt", body=1)
    project.doit()
    assert project.manifest("new:half")["recipe"] == "new"
    assert_manifests_are_true(project)


@pytest.mark.parametrize("words", [[], ["clean"], ["net.artifacts.half.file=other.pt"]], ids=str)
def test_a_record_alone_does_not_claim_a_new_file_of_the_old_name(weights_project, words):
    project = weights_project
    project.doit()
    shutil.rmtree(project / "artifacts")
    assert_untouched = plant(project, "artifacts/net/half.pt")
    output = project.doit(*words, ok=bool(words)).output
    assert words or "it would replace artifacts/net/half.pt" in output
    assert_untouched()
