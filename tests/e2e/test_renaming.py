"""A new name for the same content is no reason to build."""

from tests.checkpoint_files import MODEL_KEYS

FORMATS = ("torch", "safetensors", "sparse", "bins", "onnx", "tkdnn")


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
