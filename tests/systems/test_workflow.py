"""A project's whole life on each other system, which must leave the bytes that it leaves on Linux."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.release.releasing import contents
from tests.systems.systems import SystemProject

RECIPE = """
    source: {path: net.npz}
    artifacts:
      half: {format: safetensors, dtype: float16, metadata: {author: Zoë}}
      stripped: {format: torch}
      bins: {format: bins}
      packed:
        format: command
        from: half
        file: packed.bin
        run: [python, pack.py, "{input}", "{output}"]
      kit: {format: bundle, files: {notes: ./notes}}
"""
PACK = """
    import os, subprocess, sys
    if os.path.exists("broken"):
        sys.exit("it is broken")
    ending = subprocess.check_output([sys.executable, "-c", "print(open('ending.txt').read(), end='')"])
    with open(sys.argv[1], "rb") as old, open(sys.argv[2], "wb") as new:
        new.write(old.read() + ending)
"""
NAMES = {f"net:{name}" for name in ("half", "stripped", "bins", "packed", "kit")}
CALLS = {"macos": {"renamex_np", "F_FULLFSYNC"}, "windows": {"job closed", "locking"}, "wine": set()}


def save_weights(project, seed, count=4):
    random = np.random.default_rng(seed)
    arrays = {f"layer{index}.weight": random.normal(size=(4, 3)).astype("f4") for index in range(count)}
    np.savez(project / "net.npz", **arrays)


def fill(project, seed, ending):
    save_weights(project, seed)
    project.recipe("net", RECIPE)
    project.write("pack.py", PACK)
    project.write("ending.txt", ending)
    project.write("notes/deep/usage.txt", "Load it.\n")


def browse(folder):
    """Leave what Finder and Explorer do."""
    for inner in (folder, *(path for path in folder.rglob("*") if path.is_dir())):
        for name in (".DS_Store", "._half.safetensors", "Thumbs.db"):
            (inner / name).write_bytes(b"\0\5\26\7")


def without_manifests(files):
    """Those name the libraries' builds."""
    return {name: data for name, data in files.items() if not name.endswith(".manifest.json")}


@pytest.fixture(scope="module")
def on_linux(tmp_path_factory):
    project = SystemProject(tmp_path_factory.mktemp("linux"), "linux")
    fill(project, 1, "two")
    project.doit()
    return project.artifacts()


@pytest.mark.slow
def test_a_project_is_built_rebuilt_and_released_as_on_linux(system, on_linux):
    fill(system, 0, "one")
    assert system.doit("-n", "2").outcomes == dict.fromkeys(NAMES, "built")
    assert system.doit().outcomes == {}

    save_weights(system, 1)
    browse(system / "notes")
    run = system.doit("-n", "2", "-P", "process")
    assert "running on threads" in run.output
    assert run.outcomes == dict.fromkeys(NAMES - {"net:kit"}, "built")

    before = system.artifacts()
    system.write("broken", "")
    run = system.doit(ok=False)
    assert run.outcomes == {"net:packed": "failed"} and "it is broken" in run.output
    assert system.artifacts() == before
    (system / "broken").unlink()

    # Only the command's own child reads this file.
    system.write("ending.txt", "two")
    assert "ending.txt changed" in system.weightsmith("status", ok=None).output
    assert system.doit("release", "release.version=1", "release.archive=zip").outcomes == {
        "net:packed": "built"
    }
    assert without_manifests(system.artifacts()) == without_manifests(on_linux)
    if system.system != "wine":
        assert system.artifacts() == on_linux
    released = contents(system / "releases/1")
    documents = [data for name, data in released.items() if name.endswith((".json", ".md", "SUMS"))]
    assert documents and not any(b"\r" in data or b"deep\\" in data for data in documents)

    for folder in ("artifacts", "recipes", "releases"):
        browse(system / folder)
    assert system.doit("release", "release.version=1", "release.archive=zip").outcomes == {}
    system.weightsmith("verify", "releases/1")
    system.weightsmith("reproduce", "releases/1")
    system.write("releases/1/extra.py", "")
    assert "extra.py" in system.weightsmith("verify", "releases/1", ok=False).output
    assert system.calls() == CALLS[system.system]


def test_more_shards_than_macos_lets_a_process_open(tmp_path):
    project = SystemProject(tmp_path, "macos")
    save_weights(project, 0, count=300)
    project.weightsmith("convert", "net.npz", "shards/model.safetensors", "shard_size=48")
    assert len(list((project / "shards").glob("*.safetensors"))) == 300
    project.weightsmith("convert", "shards", "joined.safetensors")
    assert len(load_file(project / "joined.safetensors")) == 300


def test_a_file_whose_name_changes_only_in_case_is_not_lost(system):
    np.savez(system / "net.npz", weight=np.ones(3, "f4"))
    system.recipe(
        "net", "{source: {path: net.npz}, artifacts: {a: {format: safetensors, file: a.safetensors}}}"
    )
    system.doit()
    for file, dtype, size in (("A.safetensors", "float32", 12), ("a.safetensors", "float16", 6)):
        system.doit(f"net.artifacts.a.file={file}", f"net.artifacts.a.dtype={dtype}")
        [data] = without_manifests(system.artifacts()).values()
        assert len(data) - 8 - int.from_bytes(data[:8], "little") == size
