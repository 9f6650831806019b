"""A command's artifact, checked through `load`."""

import json

import pytest
import torch

from tests.staging import Staged
from weightsmith.errors import CheckError, WeightsmithError
from weightsmith.storage.atomic import remove_path
from weightsmith.storage.paths import files_under

COPY = ["cp", "-r", "{input}", "{output}"]


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(3, 3)

    def forward(self, x, shift):
        return self.layer(x) - shift, x.sum(1)

    def twice(self, x):
        return self.layer(self.layer(x))


def swapped(path):
    module = torch.jit.load(path)
    return lambda shift, x: dict(zip(("sums", "y"), (t.numpy() for t in module(x, shift)[::-1]), strict=True))


def scaled(path, factor):
    return lambda *tensors: [output * factor for output in torch.jit.load(path)(*tensors)]


def one_row(path):
    return lambda *tensors: torch.jit.load(path)(*(tensor[:1] for tensor in tensors))


def of_graph(path, graph, wrong=None):
    return torch.jit.load(path / f"{graph}.torchscript") if graph != wrong else lambda x: x


def recipe(parent=None, **keys):
    return {
        "source": "model",
        "model": {"_target_": f"{__name__}.Net"},
        "inputs": {"x": {"shape": ["batch", 3]}, "shift": {"shape": ["batch", 3]}},
        "outputs": ["y", "sums"],
        "artifacts": {
            "traced": {"format": "torchscript", **(parent or {})},
            "engine": {"format": "command", "from": "traced", "file": "engine", "run": COPY, **keys},
        },
    }


def stage(root, data):
    # A command asks its parent's manifest which files stand beside the main one.
    parent = Staged(root, data, "traced")
    files = [{"path": name} for name in files_under(parent.folder)]
    (parent.folder / "traced.manifest.json").write_text(json.dumps({"files": files}))
    remove_path(parent.path)
    return Staged(root, data, "engine")


def check(root, data):
    return stage(root, data).check()


@pytest.mark.parametrize("load", ["torch.jit.load", {"_target_": f"{__name__}.swapped"}])
def test_it_is_compared_at_several_sizes(tmp_path, load):
    outputs = check(tmp_path, recipe(load=load))["outputs"]
    assert outputs["error"] < 1e-6 and outputs["dims"] == [{"batch": 1}, {"batch": 2}]


def test_wrong_outputs_fail_unless_the_tolerance_allows_them(tmp_path):
    load = {"_target_": f"{__name__}.scaled", "factor": 1.002}
    with pytest.raises(CheckError, match="tolerance"):
        check(tmp_path / "a", recipe(load=load))
    assert check(tmp_path / "b", recipe(load=load, check={"tolerance": 0.01}))["outputs"]["error"] > 1e-3


def test_a_fixed_size_must_be_declared_here_or_in_the_parent(tmp_path):
    with pytest.raises(CheckError, match="batch"):
        check(tmp_path / "a", recipe(load=f"{__name__}.one_row"))
    assert check(tmp_path / "b", recipe(load=f"{__name__}.one_row", dynamic=False))
    assert check(tmp_path / "c", recipe({"format": "pt2", "dynamic": False}, load=f"{__name__}.load_pt2"))


def load_pt2(path):
    with open(path, "rb") as file:
        return torch.export.load(file).module()


def test_a_broken_file_fails(tmp_path):
    staged = stage(tmp_path, recipe(load="torch.jit.load"))
    staged.path.write_bytes(staged.path.read_bytes()[:500])
    with pytest.raises(WeightsmithError, match=r"load: calling torch\.jit\.load failed"):
        staged.check()


def test_each_graph_is_loaded_and_checked(tmp_path):
    def with_graphs(**arguments):
        data = recipe(load={"_target_": f"{__name__}.of_graph", **arguments})
        once = {"inputs": data.pop("inputs"), "outputs": data.pop("outputs")}
        return data | {
            "graphs": {"once": once, "twice": {"call": "twice", "inputs": {"x": {"shape": [2, 3]}}}}
        }

    assert list(check(tmp_path / "a", with_graphs())["graphs"]) == ["once", "twice"]
    with pytest.raises(CheckError, match="graph 'twice'"):
        check(tmp_path / "b", with_graphs(wrong="twice"))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"load": "os.path.getsize"}, "returned int. It must return a function"),
        ({"load": "torch.jit.lod"}, "Did you mean 'torch.jit.load'"),
        ({"load": "torch.jit.load", "dynamic": ["bach"]}, "Did you mean 'batch'"),
        ({"dynamic": False}, "without `load`"),
    ],
)
def test_mistakes(tmp_path, keys, message):
    with pytest.raises(WeightsmithError, match=message):
        check(tmp_path, recipe(**keys))


@pytest.mark.slow
def test_a_change_to_load_runs_only_the_checks(project):
    project.write("loading.py", "import torch\n\ndef load(path):\n    return torch.jit.load(path)\n")
    data = recipe() | {"inputs": {"x": {"shape": ["batch", 3]}}, "outputs": ["y"]}
    data["model"] = {"_target_": "torch.nn.Linear", "in_features": 3, "out_features": 2}
    project.recipe("net", data)
    assert "not run" in project.doit().output
    data["artifacts"]["engine"]["load"] = "loading.load"
    project.recipe("net", data)
    run = project.doit()
    assert run.outcomes == {"net:engine": "checked"} and "not run" not in run.output
    project.write("loading.py", "def load(path):\n    return lambda x: x[:, :2]\n")
    assert project.doit(ok=False).outcomes == {"net:engine": "failed"}
