import functools
import hashlib
import http.server
import json
import shutil
import threading

import pytest
import torch

from tests.checkpoint_files import save_checkpoint
from tests.engine.downloads.helpers import sharded
from tests.release.releasing import add_net, built, contents, manifest_of, release, reseal
from weightsmith.engine.project.project import Project
from weightsmith.errors import WeightsmithError
from weightsmith.release.manifest import File, RecipeInputs, read_release
from weightsmith.release.reproduce.comparison import changed_inputs, compare_artifact
from weightsmith.release.reproduce.rebuild import Reproduction

HALF = {"half": {"format": "torch", "dtype": "float16"}}


def reproduction(project, folder, *overrides):
    scratch = project.root.parent / "scratch"
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir()
    return Reproduction(read_release(folder), folder, Project(project.root), scratch, overrides)


def rebuilt(project, folder, *overrides):
    """The verdicts by artifact, and all that is said."""
    (result,) = reproduction(project, folder, *overrides).rebuild(hash_seed=7)
    lines = [line for artifact in result.artifacts for line in artifact.lines] + result.changes
    return {each.task.partition(":")[2]: each.verdict for each in result.artifacts}, "\n".join(lines)


def test_it_builds_from_the_record_alone_and_leaves_the_project_alone(project):
    add_net(project)
    folder = release(project, "net.artifacts.half.dtype=bf16", "release.include=[net:half,net:bins]")
    shutil.rmtree(project / "recipes")
    (project / "artifacts/net/stripped.pt").write_bytes(b"spoiled")
    Project(project.root)
    before = contents(project.root)
    assert rebuilt(project, folder) == ({"half": "identical", "bins": "identical"}, "")
    assert contents(project.root) == before
    assert reproduction(project, folder).changed_documents() == []
    page = folder / "report.html"
    page.write_bytes(page.read_bytes().replace(b'"Matplotlib ', b'"Matplotlib 0.'))
    assert reproduction(project, folder).changed_documents() is None


def test_it_names_the_input_the_library_and_the_tensor(project):
    add_net(project)
    folder = release(project)
    reseal(folder, lambda data: data["models"]["net"]["inputs"]["libraries"].update(numpy="1.0"))
    save_checkpoint(project / "last.ckpt", head=1)
    verdicts, text = rebuilt(project, folder)
    assert set(verdicts.values()) == {"differs"}
    assert text.count("head.weight") == 3 and "body.weight" not in text
    assert "source last.ckpt changed" in text and "library numpy 1.0 → " in text


def test_other_optimizer_state_is_noted_and_a_missing_source_fails(project):
    add_net(project, artifacts=HALF)
    folder = release(project)
    save_checkpoint(project / "last.ckpt", optimizer=1)
    assert rebuilt(project, folder) == ({"half": "identical"}, "source last.ckpt changed")
    (project / "last.ckpt").unlink()
    verdicts, text = rebuilt(project, folder)
    assert verdicts == {"half": "failed"} and "source last.ckpt is missing" in text


def test_a_source_outside_is_found_through_the_project_or_an_override(project, tmp_path):
    outside = save_checkpoint(tmp_path / "runs/best.ckpt")
    add_net(project, artifacts=HALF, source={"path": str(outside)})
    folder = release(project)
    assert rebuilt(project, folder) == ({"half": "identical"}, "")
    shutil.rmtree(project / "recipes")
    with pytest.raises(WeightsmithError, match=r"by adding: net\.source\.path=PATH"):
        reproduction(project, folder)
    moved = outside.rename(tmp_path / "moved.pt")
    assert rebuilt(project, folder, f"net.source.path={moved}") == ({"half": "identical"}, "")
    with pytest.raises(WeightsmithError, match="Did you mean 'net'"):
        reproduction(project, folder, "nett.seed=1")
    with pytest.raises(WeightsmithError, match=r"^net, as overridden: sed"):
        reproduction(project, folder, f"net.source.path={moved}", "net.sed=1")
    (result,) = reproduction(
        project, folder, f"net.source.path={moved}", "net.artifacts.half.dtype=bf16"
    ).rebuild(7)
    assert "net.artifacts.half.dtype=bf16 is not what was recorded" in result.hints


def test_an_unpinned_download_is_held_to_the_recorded_digest(project, tmp_path):
    served = save_checkpoint(tmp_path / "served/last.ckpt")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=served.parent)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/last.ckpt"
        try:
            add_net(project, artifacts=HALF, source={"path": f"{url}?token=hunter2"})
            folder = release(project)
            (source,) = manifest_of(folder)["models"]["net"]["inputs"]["sources"]
            assert source["path"] == url and not any(b"hunter2" in data for data in contents(folder).values())
            assert rebuilt(project, folder) == ({"half": "identical"}, "")
            save_checkpoint(served, head=1)
            shutil.rmtree(project / ".weightsmith")
            verdicts, text = rebuilt(project, folder)
        finally:
            server.shutdown()
    assert verdicts == {"half": "failed"} and source["sha256"] in text and "hunter2" not in text


@pytest.mark.parametrize("index", ["model.safetensors.index.json", "model.safetensors.index.fp16.json"])
def test_a_downloaded_index_is_reproduced_with_its_shards(project, tmp_path, index):
    served = tmp_path / "served"
    served.mkdir()
    for name, data in sharded().items():
        (served / (index if name.endswith(".json") else name)).write_bytes(data)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=served)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            project.write(
                "recipes/net.yaml",
                json.dumps(
                    {"source": {"path": f"http://127.0.0.1:{server.server_port}/{index}"}, "artifacts": HALF}
                ),
            )
            assert rebuilt(project, release(project)) == ({"half": "identical"}, "")
        finally:
            server.shutdown()


def test_a_command_released_alone_sees_neither_the_mask_nor_what_was_built(project):
    project.write("notes.json", "{}")
    project.write("copy.sh", 'cp "$1" "$2"')
    torch.save({"body.weight": torch.ones(6, 4)}, project / "mask.pt")
    copy = {
        "format": "command",
        "file": "a",
        "run": ["sh", "copy.sh", "{input}", "{output}"],
        "deps": ["**/*.json"],
    }
    add_net(
        project, artifacts=HALF | {"copy": copy}, source={"path": "last.ckpt", "mask": {"path": "mask.pt"}}
    )
    folder = release(project, "release.include=net:copy")
    inputs = manifest_of(folder)["models"]["net"]["inputs"]
    paths = [file["path"] for kind in ("sources", "code", "data") for file in inputs[kind]]
    assert paths == ["last.ckpt", "copy.sh", "notes.json"]
    assert rebuilt(project, folder) == ({"copy": "identical"}, "")


@pytest.mark.parametrize("path", ["artifacts/net/stripped.pt", "./artifacts/net/"])
def test_a_source_that_is_a_released_artifact_is_rebuilt_first(project, path):
    shards = {"format": "safetensors", "shard_size": 100}
    add_net(project, artifacts={"stripped": shards if path.endswith("/") else {"format": "torch"}})
    built(project, tasks=["net"])
    add_net(project, "after", artifacts=HALF, source={"path": path})
    folder = release(project)
    shutil.rmtree(project / "artifacts")
    results = list(reproduction(project, folder).rebuild(hash_seed=7))
    assert [(each.name, each.changes) for each in results] == [("net", []), ("after", [])]
    assert {artifact.verdict for each in results for artifact in each.artifacts} == {"identical"}
    if path.endswith(".pt"):
        save_checkpoint(project / "last.ckpt", head=1)
        _, after = reproduction(project, folder).rebuild(hash_seed=7)
        assert (after.artifacts[0].verdict, after.changes) == ("differs", [f"source {path} changed"])
        assert after.hints == ["it starts from net, which was rebuilt too"]


@pytest.mark.parametrize("name", ["net/more.pt", "setup.py"])
def test_a_listed_file_that_no_recipe_makes_is_refused(project, name):
    add_net(project, artifacts=HALF)
    folder = release(project)
    (folder / name).write_bytes(b"")
    stray = {"path": name, "size": 0, "sha256": hashlib.sha256().hexdigest()}
    reseal(folder, lambda data: data.update(weightsmith="0.0", files=[*data["files"], stray]))
    with pytest.raises(WeightsmithError, match=f"no recipe makes '{name}'"):
        reproduction(project, folder)


def test_a_card_that_does_not_follow_from_the_artifacts_is_named(project):
    add_net(project, artifacts=HALF)
    folder = release(project)
    (folder / "README.md").write_text("The best model there is.")
    reseal(folder)
    assert "README.md" in reproduction(project, folder).changed_documents()
    reseal(folder, lambda data: data["models"]["net"]["artifacts"]["half"]["checks"].update(metric=1.0))
    with pytest.raises(WeightsmithError, match="doesn't fit the artifacts' manifests"):
        reproduction(project, folder)


def test_measured_figures_may_move_only_while_the_inputs_are_the_same(project, tmp_path):
    add_net(project, artifacts=HALF)
    old = release(project) / "net"
    new = shutil.copytree(old, tmp_path / "new")
    (plan,) = Project(project.root).default_plans()
    manifest = project.manifest("net:half")

    def verdict(same_inputs=True, error=1e-7, tolerance=0.01, **other):
        for folder, outputs, keys in ((old, (1e-7, 0.01), {}), (new, (error, tolerance), other)):
            checks = {"outputs": dict(zip(("error", "tolerance"), outputs, strict=True))}
            (folder / "half.manifest.json").write_text(json.dumps(manifest | {"checks": checks} | keys))
        return compare_artifact(plan, old, new, same_inputs).verdict

    assert verdict() == "identical"
    assert verdict(error=2e-7) == verdict(libraries={"numpy": "9"}) == "equivalent"
    assert verdict(False, error=2e-7) == verdict(tolerance=0.5) == verdict(tensors_digest="0") == "differs"
    assert verdict(error=0.009) == verdict(error="0") == "differs"
    forged = [file | {"blake3": "0"} for file in manifest["files"]]
    assert verdict(libraries={"numpy": "9"}, files=forged) == "differs"


def test_inputs_are_told_apart_from_moved_ones():
    def code(**digests):
        return RecipeInputs([], [File(name, 1, digest) for name, digest in digests.items()], [], {}, [])

    changes = changed_inputs(code(a="1", b="2", gone="3", moved="4"), code(a="2", b="1", new="5", here="4"))
    assert changes == [
        "code a changed",
        "code b changed",
        "code gone is missing or unused",
        "code new is new",
    ]
