"""A new name for the same content is no reason to build."""

import sys

import pytest

from tests.checkpoint_files import MODEL_KEYS, save_checkpoint

FORMATS = ("torch", "safetensors", "sparse", "bins", "onnx", "tkdnn")


@pytest.mark.slow
def test_a_renamed_file_is_restored_with_the_bytes_of_a_build(model_project):
    project = model_project
    artifacts = {name: {"format": name} for name in FORMATS} | {
        "child": {"format": "safetensors", "from": "torch", "dtype": "float16"},
        "shards": {"format": "safetensors", "shard_size": 100},
    }
    project.recipe("net", {"source": {"path": "net.ckpt"}, **MODEL_KEYS, "artifacts": artifacts})
    no_cache = "project.cache.max_size=0"
    project.doit(no_cache)
    names = [f"net.artifacts.{name}.file=new/my_{name}.x" for name in (*FORMATS, "shards")]
    assert project.weightsmith("status", "net:bins", no_cache, *names, ok=None).output.count("restore") == 1
    restored = {f"net:{name}": "restored" for name in FORMATS}
    assert project.doit(no_cache, *names).outcomes == restored | {"net:shards": "built"}
    files = project.artifacts()
    assert {name.split("/")[1] for name in files if "manifest" not in name} == {"new", "child.safetensors"}
    project.doit("-a", no_cache, *names)
    assert project.artifacts() == files


COPY = """
import pathlib, sys
source, output, *suffixes = map(pathlib.Path, sys.argv[1:])
output.write_bytes(b"".join(source.with_suffix(str(each)).read_bytes() for each in suffixes))
"""


def test_a_command_runs_again_only_if_a_new_name_leads_to_other_files(project):
    def command(suffix, **keys):
        run = [sys.executable, "copy_file.py", "{input}", "{output}", suffix]
        return {"format": "command", "file": f"out{suffix}", "run": run, **keys}

    project.write("copy_file.py", COPY)
    for stem in ("loss=0.25", "best"):
        project.write(f"{stem}.json", stem)
    artifacts = {"plain": command(".ckpt"), "beside": command(".json"), "full": {"format": "torch"}}
    artifacts["child"] = command(".pt", **{"from": "full"})
    project.recipe("net", {"source": {"path": "loss=0.25.ckpt"}, "artifacts": artifacts})
    checkpoint = save_checkpoint(project / "loss=0.25.ckpt")
    project.doit()
    checkpoint.rename(project / "best.ckpt")
    run = project.doit("net.source.path=best.ckpt", "net.artifacts.full.file=whole.pt")
    assert run.outcomes == {"net:beside": "built", "net:full": "restored"}
    assert project.artifacts()["net/out.json"] == b"best"
