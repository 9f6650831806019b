"""What a model, its data and its metrics read is followed with no `deps`."""

import json
import re
import shutil
import sqlite3
from pathlib import Path

import cv2
import h5py
import numpy as np
import onnx
import pytest
import safetensors.torch
import tokenizers
import torch
from PIL import Image

from tests.checkpoint_files import LAYERS_CODE, MODEL_KEYS

HALF = {"half": {"format": "torch", "dtype": "float16"}}
READING_MODEL = """
import concurrent.futures, ctypes, glob, json, logging, os, pathlib, sqlite3, subprocess, sys, tempfile
import cv2, h5py, numpy, onnxruntime, safetensors.torch, tokenizers, torch, weightsmith
from PIL import Image

logging.basicConfig(filename="model.log")
TABLE = json.loads((pathlib.Path(__file__).parent / "in/at_import.json").read_text())

class Files(torch.utils.data.Dataset):
    def __len__(self): return 1
    def __getitem__(self, index): return numpy.load("in/forked.npy")

class Net(torch.nn.Linear):
    def __init__(self, unknown):
        super().__init__(4, 4)
        ctypes.CDLL(None).fopen(unknown.encode(), b"r")
        safetensors.torch.load_file("in/a.safetensors")
        with safetensors.safe_open(framework="pt", filename="in/b.safetensors"): pass
        torch.load("in/c.pt", mmap=True), torch.jit.load("in/d.jit"), torch.from_file("in/e.raw", size=1)
        Image.open("in/f.png").load(), cv2.imread("in/g.png"), h5py.File("in/h.h5").close()
        numpy.load("in/i.npy", mmap_mode="r"), numpy.memmap("in/j.raw"), numpy.fromfile("in/k.raw")
        tokenizers.Tokenizer.from_file("in/l.json"), onnxruntime.InferenceSession("in/m.onnx")
        sqlite3.connect("in/n.db").execute("select * from t"), weightsmith.load("in/o.pt")
        with concurrent.futures.ThreadPoolExecutor(2) as pool:
            list(pool.map(numpy.load, glob.glob("in/many/*.npy")))
        list(torch.utils.data.DataLoader(Files(), num_workers=1))
        subprocess.run([sys.executable, "-c", "open('in/' + 'child.txt')"], check=True)
        subprocess.run(["cat", "in/shell.txt"], check=True)

        os.makedirs("out", exist_ok=True)
        torch.save(torch.rand(2), "own.pt"), torch.load("own.pt")
        safetensors.torch.save_file({"a": torch.rand(2)}, "own.st"), safetensors.torch.load_file("own.st")
        cv2.imwrite("own.png", numpy.zeros((2, 2), "uint8")), cv2.imread("own.png")
        pathlib.Path("out/note").write_text(os.urandom(4).hex()), open("out/note").read()
        with tempfile.NamedTemporaryFile() as file:
            open(file.name).read()

    def forward(self, x):
        return super().forward(x) * float(open("in/forward.txt").read())

def samples():
    return numpy.loadtxt("in/samples.txt", "float32")

def score(predict):
    predict(torch.ones(1, 4))
    return float(open("in/score.txt").read())
"""
# The model makes these, and a build can't tell whether it would make them again.
OWN = {"own.pt", "own.st", "own.png", "out/note"}


def write_inputs(folder):
    (folder / "many").mkdir(parents=True)
    weights, pixels = {"w": torch.ones(2)}, np.zeros((2, 2), np.uint8)
    for name in ("at_import.json", "child.txt", "shell.txt", "forward.txt", "score.txt", "unknown.bin"):
        (folder / name).write_text("1")
    for name in ("e.raw", "j.raw", "k.raw", "unread.raw"):
        (folder / name).write_bytes(bytes(8))
    for name in ("forked", "i", "many/0", "many/1"):
        np.save(folder / name, pixels)
    for one, other in (("a", "c"), ("b", "o")):
        safetensors.torch.save_file(weights, folder / f"{one}.safetensors")
        torch.save(weights, folder / f"{other}.pt")
    torch.jit.trace(torch.nn.ReLU(), weights["w"]).save(folder / "d.jit")
    Image.fromarray(pixels).save(folder / "f.png")
    cv2.imwrite(str(folder / "g.png"), pixels)
    h5py.File(folder / "h.h5", "w").close()
    tokenizers.Tokenizer(tokenizers.models.BPE()).save(str(folder / "l.json"))
    graph = '<ir_version: 9, opset_import: ["" : 18]> g (float[1] x) => (float[1] y) { y = Relu(x) }'
    onnx.save(onnx.parser.parse_model(graph), folder / "m.onnx")
    sqlite3.connect(folder / "n.db").execute("create table t (a)").connection.close()
    np.savetxt(folder / "samples.txt", np.arange(32).reshape(8, 4))


def found(project):
    """The keys of all that the cached results were seen to use."""
    files = (project / ".weightsmith/cache/v1/entries").rglob("*.json")
    entries = [json.loads(file.read_text())["entry"] for file in files]
    return {key for entry in entries for key in (*entry["build_found"], *entry["check_found"])}


def reasons(project, **options):
    statuses = json.loads(project.weightsmith("status", "--json", **options).output)
    return {each["task"]: each["reason"] for each in statuses if each["stale"]}


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
@pytest.mark.slow
def test_the_files_followed_are_those_that_strace_saw_opened(project, tmp_path):
    write_inputs(project / "in")
    project.write("net.py", READING_MODEL)
    check = {"metric": {"_target_": "net.score", "max_drop": 0.1}}
    recipe = {
        "source": "model",
        "model": {"_target_": "net.Net", "unknown": "in/unknown.bin"},
        "inputs": {"x": {"shape": ["batch", 4], "data": {"_target_": "net.samples"}}},
        "artifacts": {"half": HALF["half"] | {"check": check}},
    }
    project.recipe("net", recipe)
    # Only the worker is traced: doit's own process opens whatever it follows, to hash it.
    tracing = f"""
    from weightsmith import processes

    start = processes.GuardedProcess.__init__
    strace = ["strace", "-ff", "--seccomp-bpf", "-e", "trace=open,openat", "-z", "-o", "{tmp_path}/trace"]
    processes.GuardedProcess.__init__ = lambda self, command, **more: start(self, strace + command, **more)
    """
    project.append("dodo.py", tracing)
    project.doit("release", "release.version=1")
    traces = "".join(file.read_text() for file in tmp_path.glob("trace.*"))
    # Once the job is done, the worker hashes each file that it follows. That one opening proves nothing.
    names = re.findall(r'"(?:[^"]*/project/)?(in/[^"]+\.\w+)"', traces)
    opened = {name for name in names if names.count(name) > 1}
    everything = {path.relative_to(project.root).as_posix() for path in (project / "in").rglob("*.*")}
    assert opened == everything - {"in/unread.raw"}
    assert {key[5:] for key in found(project) if key.startswith("read:")} == opened | OWN
    inputs = json.loads((project / "releases/1/manifest.json").read_text())["models"]["net"]["inputs"]
    assert {file["path"] for file in inputs["data"]} == opened | OWN
    assert inputs["environment"] == []

    project.write("in/unread.raw", "other")
    assert project.doit().outcomes == {}
    project.write("in/h.h5", "other")
    (project / "in/many/1.npy").rename(project / "in/many/2.npy")
    reason = reasons(project)["net:half"]
    assert "in/h.h5 changed" in reason and "in/many/1.npy is gone" in reason


@pytest.mark.slow
def test_a_librarys_loader_is_followed_in_the_download_cache_and_no_further(project, tmp_path):
    config = {"model_type": "bert", "vocab_size": 8, "hidden_size": 4, "intermediate_size": 4}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 1}
    snapshot = f"hub/models--us--bert/snapshots/{'0' * 40}"
    project.write("../one/hub/models--us--bert/refs/main", "0" * 40)
    project.write(f"../one/{snapshot}/config.json", json.dumps(config))
    project.write("../one/token", "secret")
    loader = {"_target_": "transformers.AutoConfig.from_pretrained", "_args_": ["us/bert"]}
    model = {"_target_": "transformers.AutoModel.from_config", "config": loader}
    project.recipe("net", {"source": "model", "model": model, "artifacts": {"a": {"format": "torch"}}})
    one, two = ({"env": {"HF_HOME": str(tmp_path / name), "HF_HUB_OFFLINE": "1"}} for name in ("one", "two"))
    project.doit(**one)
    keys = found(project)
    assert f"read:$HF_HUB_CACHE{snapshot[3:]}/config.json" in keys
    assert len(keys) < 15 and not any("token" in key or key.startswith("env:") for key in keys), keys

    shutil.copytree(tmp_path / "one", tmp_path / "two")
    assert reasons(project, **two) == {}
    project.write(f"../two/{snapshot}/config.json", json.dumps(config | {"hidden_act": "relu"}))
    assert reasons(project, **two)["net:a"].endswith("/config.json changed")
    assert reasons(project, **one) == {}


METRICS = """
open("imports.log", "a").write("metrics\\n")
open("at_import.txt").read()

def plain(predict, file):
    import helper
    predict([[1.0] * 4])
    return float(open(file).read())
"""
CACHING = """
import functools

@functools.cache
def table():
    return float(open("cached.txt").read())

def score(predict, file):
    predict([[1.0] * 4])
    return table() + float(open(file).read())
"""


@pytest.mark.slow
def test_a_metrics_module_is_imported_once_and_counts_for_the_jobs_that_use_it(model_project):
    project = model_project
    project.write("scores/__init__.py", "")
    project.write("scores/metrics.py", METRICS)
    project.write("caching.py", CACHING)
    project.write("layers.py", LAYERS_CODE + "\nopen('imports.log', 'a').write('layers\\n')\n")
    for name in ("at_import.txt", "helper.py", "cached.txt", "a.txt", "b.txt", "c.txt", "d.txt"):
        project.write(name, "1")
    targets = {
        "a": "scores.metrics.plain",
        "b": "scores.metrics.plain",
        "c": "caching.score",
        "d": "caching.score",
    }
    artifacts = {
        name: HALF["half"] | {"check": {"metric": {"_target_": target, "file": f"{name}.txt", "max_drop": 1}}}
        for name, target in targets.items()
    }
    project.recipe("net", {"source": {"path": "net.ckpt"}, **MODEL_KEYS, "artifacts": artifacts | HALF})
    project.doit()
    assert (project / "imports.log").read_text() == "layers\nmetrics\n"
    for file, tasks in {
        "scores/metrics.py": "ab",
        "at_import.txt": "ab",
        "helper.py": "ab",
        # The module could have kept what it read for the first artifact.
        "a.txt": "ab",
        "b.txt": "b",
        "cached.txt": "cd",
    }.items():
        before = (project / file).read_text()
        project.append(file, "\n")
        assert reasons(project) == {f"net:{name}": f"{file} changed" for name in tasks}
        project.write(file, before)


PLUGIN = """
from weightsmith.formats.base import Format
from . import eager

class Text(Format):
    suffix = ".txt"

    def write(self, materials, path):
        import text_helper
        from .lazy import WORD
        materials.weights()
        path.write_text(eager.WORD + WORD + text_helper.WORD + open("table.txt").read())
        return {}

    def check(self, materials, path, details):
        return {}
"""


@pytest.mark.parametrize("code", ["site-packages", "editable"])
def test_a_plugins_helpers_and_files_are_followed(weights_project, tmp_path, code):
    project, record = weights_project, "../site-packages/text_format-1.0.dist-info"
    project.write(f"{record}/METADATA", "Name: text-format\nVersion: 1.0\n")
    project.write(f"{record}/entry_points.txt", "[weightsmith.formats]\ntext = text_format.format:Text\n")
    project.write(f"{record}/RECORD", "text_format/format.py,,\ntext_helper.py,,\n")
    project.write(f"../{code}/text_format/__init__.py", "")
    project.write(f"../{code}/text_format/format.py", PLUGIN)
    helpers = [f"../{code}/{name}.py" for name in ("text_format/eager", "text_format/lazy", "text_helper")]
    for name in (*helpers, "table.txt"):
        project.write(name, "WORD = 'a'")
    artifacts = {"one": {"format": "text"}, "two": {"format": "text", "keep": ["body.*"]}}
    project.recipe("net", {"source": {"path": "net.ckpt"}, "artifacts": artifacts})
    env = {"PYTHONPATH": f"{tmp_path / 'site-packages'}:{tmp_path / 'editable'}"}
    project.doit(env=env)
    for names in (helpers, ["table.txt"]):
        for name in names:
            project.write(name, "WORD = 'b'")
        stale = reasons(project, env=env)
        assert all(Path(name).name in stale[f"net:{task}"] for name in names for task in artifacts)
        for name in names:
            project.write(name, "WORD = 'a'")
    project.write(helpers[1], "WORD = 'b'")
    project.doit("net:two", env=env)
    assert project.artifacts()["net/two.txt"].startswith(b"aba")


HDF5_METRIC = """
import h5py

def score(predict):
    with h5py.File("scores.h5", "a") as scores:
        scores.create_group(str(len(scores)))
    with h5py.File("data/main.h5", "r+") as file:
        return float(file["own"][0] + file["linked"][0] + file["virtual"][0])
"""


@pytest.mark.parametrize("version", ["earliest", "latest"])
@pytest.mark.slow
def test_hdf5_files_that_are_opened_for_updating_or_reached_from_another(model_project, version):
    project = model_project
    project.write("scoring.py", HDF5_METRIC)
    (project / "data").mkdir()
    for name in ("linked", "virtual"):
        with h5py.File(project / f"data/{name}.h5", "w", libver=version) as file:
            file["x"] = [1.0]
    with h5py.File(project / "data/main.h5", "w", libver=version) as file:
        file["own"], file["linked"] = [1.0], h5py.ExternalLink("linked.h5", "x")
        layout = h5py.VirtualLayout((1,), float)
        layout[:] = h5py.VirtualSource("virtual.h5", "x", (1,))
        file.create_virtual_dataset("virtual", layout)
    half = HALF["half"] | {"check": {"metric": {"_target_": "scoring.score", "max_drop": 0.1}}}
    project.recipe("model", {"source": {"path": "net.ckpt"}, **MODEL_KEYS, "artifacts": {"half": half}})
    assert project.doit("model").outcomes == {"model:half": "built"}
    assert project.doit("model").outcomes == {}

    for name, key in (("main", "own"), ("linked", "x"), ("virtual", "x")):
        with h5py.File(project / f"data/{name}.h5", "r+") as file:
            file[key][0] = 2.0
    project.append("scoring.py", "# A fourth reason.\n")
    (status,) = json.loads(project.weightsmith("status", "model", "--json").output)
    names = ["data/linked.h5", "data/main.h5", "data/virtual.h5", "scoring.py"]
    assert sorted(status["reasons"]) == [f"{name} changed" for name in names]
    assert status["reason"].endswith("; and 1 more")
