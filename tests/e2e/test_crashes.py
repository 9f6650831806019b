"""Never corrupt: kills, a full disk, two builds at once, damaged state, and dangerous paths."""

import itertools
import os
import random
import re
import shutil

import pytest

from tests.checkpoint_files import save_checkpoint
from tests.e2e.faults import KILL_SWITCH, assert_manifests_are_true, debris, part

SHARDED = "net.artifacts.body.shard_size=50"


@pytest.mark.parametrize(("task", "override"), [("bins", "net.artifacts.bins.from=null"), ("body", SHARDED)])
@pytest.mark.slow
def test_a_kill_at_every_step_of_publishing(weights_project, task, override):
    project, command = weights_project, (f"net:{task}", override)
    project.append("dodo.py", KILL_SWITCH)
    versions = []
    for body in (0, 1):
        save_checkpoint(project / "net.ckpt", body=body)
        project.doit(*command)
        versions.append(project.artifacts())
    for step in itertools.count(1):
        save_checkpoint(project / "net.ckpt", body=(step + 1) % 2)
        old, new = versions[step % 2], versions[(step + 1) % 2]
        if not project.doit(
            *command, env={"KILL_AT": str(step), "KILL_UNDER": "artifacts/net"}, ok=None
        ).code:
            break
        assert_manifests_are_true(project)
        now = part(project.artifacts(), f"net/{task}")
        # Shards can't be swapped at once; without their index, a mixture can't be loaded.
        if task == "bins" or "net/body.safetensors.index.json" in now:
            assert now in (part(old, f"net/{task}"), part(new, f"net/{task}"))
        assert "built" not in project.doit(*command).outcomes.values()
        assert project.artifacts() == new and not debris(project)
    assert step > 3


def test_finished_work_survives_a_kill(weights_project):
    weights_project.append("dodo.py", KILL_SWITCH)
    weights_project.doit(env={"KILL_AT": "1", "KILL_UNDER": "body.safetensors"}, ok=False)
    assert "net:half" not in weights_project.doit().outcomes


def test_a_kill_while_composing_leaves_no_debris(weights_project):
    weights_project.append("dodo.py", KILL_SWITCH)
    weights_project.doit(env={"KILL_AT": "1", "KILL_UNDER": "net.plain"}, ok=False)
    assert debris(weights_project)
    weights_project.doit()
    assert not debris(weights_project)


def test_a_full_disk_keeps_the_last_good_artifact(weights_project):
    project = weights_project
    project.doit()
    good = project.artifacts()
    save_checkpoint(project / "net.ckpt", body=1)
    dodo = (project / "dodo.py").read_text()
    project.append("dodo.py", "import resource\nresource.setrlimit(resource.RLIMIT_FSIZE, (700, 700))\n")
    assert "the disk can't take the file" in project.doit(ok=False).output
    assert project.artifacts() == good
    project.write("dodo.py", dodo)
    assert set(project.doit().outcomes.values()) == {"built"} and not debris(project)


def test_two_builds_at_once_build_each_artifact_once(weights_project):
    processes = [weights_project.start("doit") for _ in range(3)]
    output = "".join(process.communicate(timeout=300)[0] for process in processes)
    assert [process.returncode for process in processes] == [0, 0, 0]
    assert output.count("(first build)") == 3
    assert_manifests_are_true(weights_project)


@pytest.mark.parametrize("damage", ["empty", "flip", "folder"])
def test_damaged_state_is_rebuilt_without_help(weights_project, damage):
    project = weights_project
    project.doit()
    good, draw = project.artifacts(), random.Random(0)
    for path in [path for path in (project / ".weightsmith").rglob("*") if path.is_file()]:
        content = bytearray(path.read_bytes())
        if damage == "folder":
            path.unlink()
            path.mkdir()
        elif damage == "flip" and content:
            content[draw.randrange(len(content))] ^= 1
            path.write_bytes(content)
        else:
            path.write_bytes(b"")
    (project / "artifacts/net/half.pt").unlink()
    project.doit()
    assert project.artifacts() == good and project.doit().outcomes == {}


def test_an_output_never_replaces_a_source_or_leaves_the_folder(weights_project, tmp_path):
    project = weights_project
    source = save_checkpoint(project / "artifacts/net/half.pt").read_bytes()
    assert (
        "would overwrite its input" in project.doit("net.source.path=artifacts/net/half.pt", ok=False).output
    )
    (project / "link.ckpt").symlink_to("artifacts/net/half.pt")
    assert "would overwrite its input" in project.doit("net.source.path=link.ckpt", ok=False).output
    assert (project / "artifacts/net/half.pt").read_bytes() == source

    shutil.rmtree(project / "artifacts/net")
    (tmp_path / "outside").mkdir()
    (project / "artifacts/net").symlink_to(tmp_path / "outside")
    assert "through a link" in project.doit(ok=False).output
    assert list((tmp_path / "outside").iterdir()) == []


@pytest.mark.slow
def test_clean_removes_only_what_we_built(weights_project):
    project = weights_project
    project.recipe("gone", "source: {path: net.ckpt}\nartifacts: {a: {format: torch}}\ndefault: false")
    project.recipe("extra", "source: {path: net.ckpt}\nartifacts: {a: {format: torch}}\ndefault: false")
    project.doit("net", "gone", "extra", "+net.artifacts=[bf16]")
    (project / "recipes/gone.yaml").unlink()
    project.doit()
    theirs = {"net/notes.txt": b"{}", "net/bins/notes.txt": b"{}", "net/mine.manifest.json": b"{}"}
    for name in theirs:
        project.write(f"artifacts/{name}", "{}")
    shutil.rmtree(project / ".weightsmith")
    everything = project.artifacts()
    assert {"net/bf16.pt", "gone/a.pt"} <= everything.keys()
    assert "would remove artifacts/gone/a.pt" in project.doit("clean", "--dry-run").output
    project.doit("clean", "net:body")
    assert everything.keys() - project.artifacts().keys() == {
        "net/body.safetensors",
        "net/body.manifest.json",
    }
    project.doit("clean")
    assert project.artifacts() == theirs


def test_a_parents_damaged_record_is_written_again_for_what_is_made_from_it(weights_project):
    project = weights_project
    project.doit()
    before = project.artifacts()
    (record,) = (project / ".weightsmith/records").rglob("half.record")
    record.write_bytes(record.read_bytes()[:9])
    shutil.rmtree(project / "artifacts/net/bins")
    assert project.doit().outcomes == {"net:bins": "restored"}
    assert project.artifacts() == before


SYNC_LOG = """
import os

def _logged(descriptor, fsync=os.fsync):
    print("synced", os.path.basename(os.readlink(f"/proc/self/fd/{descriptor}")))
    fsync(descriptor)

os.fsync = _logged
"""
names_descriptors = pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="it needs /proc")


@names_descriptors
def test_the_journal_is_synced_when_a_power_cut_could_lose_an_artifact(weights_project):
    def synced():
        return re.findall(r"synced (\S+)", weights_project.doit("net:half").output)

    weights_project.append("dodo.py", SYNC_LOG)
    assert synced() == ["half.pt", "manifest.json", "net"]
    save_checkpoint(weights_project / "net.ckpt", body=1)
    assert synced() == ["half.pt", "files", "manifest.json", "journal.json", "net"]


@names_descriptors
def test_a_folder_that_only_gains_files_is_synced_once_and_its_manifests_are_not_read_again(project):
    save_checkpoint(project / "net.ckpt")
    artifacts = {f"a{n}": {"format": "safetensors", "metadata": {"n": f"v{n}"}} for n in range(20)}
    project.recipe("net", {"source": {"path": "net.ckpt"}, "artifacts": artifacts})
    project.append("dodo.py", SYNC_LOG)
    project.append(
        "dodo.py", "import sys\nsys.addaudithook(lambda event, a: event == 'open' and print('open', a[0]))"
    )
    output = project.doit().output
    assert output.count("synced net") == 1
    assert len(re.findall(r"open \S+\.manifest\.json", output)) < len(artifacts)
    assert_manifests_are_true(project)
