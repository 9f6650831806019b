"""Never stale, never wasteful, and says why: for artifacts that need no model."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import weightsmith
from tests.checkpoint_files import save_checkpoint, state_dict
from tests.project import Project

ALL = ("net:half", "net:body", "net:bins")


@pytest.fixture
def built(weights_project):
    assert weights_project.doit().outcomes == dict.fromkeys(ALL, "built")
    return weights_project


def stale(project, *words, **options):
    statuses = json.loads(project.weightsmith("status", "--json", *words, **options).output)
    return {status["task"]: status["reason"] for status in statuses if status["stale"]}


def test_changed_tensors_show_under_the_same_size_and_mtime(built):
    before = (built / "net.ckpt").stat()
    save_checkpoint(built / "net.ckpt", head=1)
    os.utime(built / "net.ckpt", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (built / "net.ckpt").stat().st_size == before.st_size
    assert stale(built) == {"net:half": "2 of 4 tensors changed", "net:bins": "net:half is stale"}
    run = built.doit()
    assert run.outcomes == {"net:half": "built", "net:bins": "built"}
    assert "(2 of 4 tensors changed)" in run.output and "(net:half changed)" in run.output
    assert torch.equal(
        torch.load(built / "artifacts/net/half.pt")["head.bias"], state_dict(head=1)["head.bias"].half()
    )


def test_nothing_is_rewritten_for_changes_that_cannot_matter(built):
    before = built.written()
    save_checkpoint(built / "net.ckpt", optimizer=1)
    built.append("recipes/net.yaml", "# a comment\n")
    moved = Project(built.root.rename(built.root.with_name("moved")))
    assert stale(moved) == {}
    assert moved.doit().outcomes == {}
    shutil.copy(moved / "net.ckpt", moved / "other.ckpt")
    assert moved.doit("net.source.path=other.ckpt").outcomes == {}
    shutil.rmtree(moved / ".weightsmith")
    assert moved.doit().output.count("same bytes") == 3
    assert moved.written() == before


def test_going_to_and_from_an_override_builds_nothing_twice(built):
    plain, override = built.artifacts(), "net.artifacts.half.dtype=bfloat16"
    assert stale(built, "net:half", override) == {"net:half": "dtype: float16 → bfloat16"}
    run = built.doit(override)
    assert (
        run.outcomes == {"net:half": "built", "net:bins": "built"}
        and "dtype: float16 → bfloat16" in run.output
    )
    assert built.doit().outcomes == {"net:half": "restored", "net:bins": "restored"}
    assert built.artifacts() == plain
    assert built.doit(override).outcomes == {"net:half": "restored", "net:bins": "restored"}
    assert built.doit("-a", "net:half").outcomes == {"net:half": "built"}


def test_a_changed_check_runs_again_and_leaves_the_file_alone(built):
    before = built.written()["net/half.pt"]
    assert built.doit("net.artifacts.half.check.max_size=1MB").outcomes == {"net:half": "checked"}
    assert built.manifest("net:half")["checks"]["max_size"]["limit"] == 1_000_000
    assert "over check.max_size" in built.doit("net.artifacts.half.check.max_size=10", ok=False).output
    assert built.written()["net/half.pt"] == before


def edit_in_place(path):
    before = path.stat()
    with open(path, "r+b") as file:
        file.seek(before.st_size // 2)
        file.write(b"\xff\xfe")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_damaged_outputs_are_repaired_from_a_cache_that_they_cannot_poison(built):
    good, folder = built.artifacts(), built / "artifacts/net"
    edit_in_place(folder / "half.pt")
    (folder / "body.manifest.json").unlink()
    (folder / "bins/head.bin").unlink()
    run = built.doit()
    assert run.outcomes == dict.fromkeys(ALL, "restored") and built.artifacts() == good
    for reason in ("half.pt was changed", "body.manifest.json is missing", "head.bin is missing"):
        assert reason in run.output

    for blob in (built / ".weightsmith/cache/v1/blobs").glob("*/*"):
        edit_in_place(blob)
    os.truncate(folder / "bins/body.bin", 4)
    (folder / "body.safetensors").unlink()
    assert built.doit().outcomes == {"net:body": "built", "net:bins": "built"}
    assert built.artifacts() == good


def test_an_environment_variable_a_shard_and_a_mask_each_count(project):
    def save_shards(**versions):
        state = state_dict(**versions)
        for layer in ("body", "head"):
            save_file(
                {name: state[name] for name in state if layer in name}, project / f"m/{layer}.safetensors"
            )

    weight_map = {name: f"{name[:4]}.safetensors" for name in state_dict()}
    project.write("m/model.safetensors.index.json", json.dumps({"weight_map": weight_map}))
    save_shards()
    torch.save({"body.weight": torch.ones(6, 4)}, project / "mask.pt")
    artifacts = {"a": {"format": "torch", "dtype": "${oc.env:KIND,float32}"}}
    project.recipe("net", {"source": {"path": "m", "mask": {"path": "mask.pt"}}, "artifacts": artifacts})
    project.doit()
    save_shards(head=1)
    assert "2 of 4 tensors changed" in project.doit().output
    torch.save({"body.weight": torch.ones(6, 4).tril()}, project / "mask.pt")
    assert "1 of 4 tensors changed" in project.doit().output
    assert "dtype: float32 → float16" in project.doit(env={"KIND": "half"}).output


def test_libraries_count_where_a_format_uses_them_and_our_own_code_everywhere(built, tmp_path):
    site = tmp_path / "site"
    shutil.copytree(Path(weightsmith.__file__).parent, site / "weightsmith")
    env = {"PYTHONPATH": str(site)}
    (site / "onnx-99.0.dist-info").mkdir()
    assert stale(built, env=env) == {}
    with open(site / "weightsmith/formats/safetensors.py", "a") as file:
        file.write("# changed\n")
    assert stale(built, env=env) == {
        "net:half": "Weightsmith's code changed",
        "net:body": "Weightsmith's code changed",
        "net:bins": "net:half is stale",
    }
    (site / "numpy-99.0.dist-info").mkdir()
    assert " → 99.0" in stale(built, env=env)["net:half"]


def test_files_that_an_artifact_no_longer_has_are_removed(built):
    plain = built.artifacts()
    built.doit("net.artifacts.body.shard_size=50", "net.artifacts.half.file=sub/h.pth")
    assert {"net/half.pt", "net/body.safetensors"}.isdisjoint(built.artifacts())
    built.doit()
    assert built.artifacts() == plain and not (built / "artifacts/net/sub").exists()


def test_the_cache_keeps_to_its_limit_and_can_be_emptied(built):
    assert "3 results" in built.weightsmith("cache", "info").output
    built.doit("net:half", "net.artifacts.half.dtype=bfloat16", "project.cache.max_size=6kB")
    files = [path for path in (built / ".weightsmith/cache").rglob("*") if path.is_file()]
    assert 0 < sum(path.stat().st_size for path in files) <= 6000
    assert "0 results in 0 files" in built.weightsmith("cache", "prune", "--max-size", "0").output
    assert built.doit("net:half").outcomes == {"net:half": "built"}


@pytest.mark.parametrize(("limit", "outcome"), [("1GB", "restored"), ("1MB", "built")])
def test_a_large_file_is_cached_once_and_only_within_the_limit(project, limit, outcome):
    save_file({"weight": torch.arange(2e6)}, project / "net.safetensors")
    project.recipe("net", "source: {path: net.safetensors}\nartifacts: {full: {format: torch}}")
    project.doit(f"project.cache.max_size={limit}")
    first = project.artifacts()
    large = [path for path in (project / ".weightsmith").rglob("*") if path.stat().st_size > 1e6]
    assert len(large) == (outcome == "restored")
    (project / "artifacts/net/full.pt").write_bytes(b"edited")
    assert project.doit(f"project.cache.max_size={limit}").outcomes == {"net:full": outcome}
    assert project.artifacts() == first


def test_the_python_interface_gives_frozen_results(weights_project):
    root = weights_project.root
    (result,) = weightsmith.build(root, ["net:half"])
    assert (result.task, result.outcome, result.reason) == ("net:half", "built", "first build")
    assert result.files == (root / "artifacts/net/half.pt",) and result.manifest.is_file()
    with pytest.raises(AttributeError):
        result.outcome = "fresh"
    results = weightsmith.build(root, overrides=["net.artifacts.body.keep=[none]"])
    assert [each.outcome for each in results] == ["fresh", "failed", "built"]
    assert results[0].files == result.files and "'none' matches no tensor" in results[1].reason
    with pytest.raises(weightsmith.errors.WeightsmithError, match="Did you mean 'seed'"):
        weightsmith.build(root, overrides=["net.sed=1"])
