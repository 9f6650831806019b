"""What `init` says about the model. The checkpoints are real pickles, whose classes it never imports."""

import argparse
import inspect
import re
import runpy
import sys
import types

import pytest
import torch
import yaml

from weightsmith.cli.main import main
from weightsmith.scaffold.constructor import LAYER_PARAMETERS

SOURCE = """
import torch
from torch import nn

class Block(nn.Module):
    def __init__(self, channels, slope=0.1):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(channels, channels * 2), nn.LeakyReLU(slope))

class Net(nn.Module):
    def __init__(self, width, classes=10, slope=0.1, depth=1):
        super().__init__()
        self.depth = depth
        self.classes = classes
        self.block = Block(width, slope=slope)
        self.more = nn.ModuleList(nn.Linear(2, 2) for _ in range(depth))
        self.head = nn.Linear(width * 2, classes)

class Configured(nn.Module):
    def __init__(self, args):
        super().__init__()
        self.args = args
        self.only = nn.Linear(args.width, 2)
"""


@pytest.fixture
def nets(tmp_path, monkeypatch):
    """The project's module zoo.nets, as training has imported it."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "zoo").mkdir()
    (tmp_path / "zoo/nets.py").write_text(SOURCE)
    module = types.ModuleType("zoo.nets")
    exec(SOURCE, vars(module))
    monkeypatch.setitem(sys.modules, "zoo", types.ModuleType("zoo"))
    monkeypatch.setitem(sys.modules, "zoo.nets", module)
    return module


def recipe_for(saved=None):
    if saved is not None:
        torch.save(saved, "net.pt")
    assert main(["init", "net.pt"]) == 0
    with open("recipes/net.yaml", encoding="utf-8") as file:
        return file.read()


def uncommented(text):
    """The recipe with its commented `model` made live."""
    block = re.search(r"^# model:.*\n(#   .*\n)*", text, re.MULTILINE)[0]
    return text + re.sub(r"^# ", "", block, flags=re.MULTILINE)


def test_a_pickled_model_gives_its_class_and_arguments(nets):
    text = recipe_for({"net": torch.nn.DataParallel(nets.Net(4, 3, 0.3, depth=2)), "epoch": 3})
    assert yaml.safe_load(text)["model"] == {
        "_target_": "zoo.nets.Net",
        "width": {"_checkpoint_": "net/module/block/body/0/in_features"},
        "classes": {"_checkpoint_": "net/module/classes"},
        "slope": {"_checkpoint_": "net/module/block/body/1/negative_slope"},
        "depth": {"_checkpoint_": "net/module/depth"},
    }


def replace_head(model):
    model.head = torch.nn.Linear(8, 5)


def add_layer(model):
    model.extra = torch.nn.Linear(1, 1)


def wrap_head(model):
    model.head = torch.nn.Sequential(model.head)


def prune(model):
    from torch.nn.utils import prune

    prune.identity(model.more[0], "weight")


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (replace_head, "would make head/out_features 10, and the checkpoint has 5"),
        (add_layer, "has 'extra'"),
        (wrap_head, "makes head a Linear"),
        (prune, "hooks"),
    ],
)
def test_a_model_that_was_changed_after_its_constructor_is_a_comment(nets, change, reason):
    model = nets.Net(4)
    change(model)
    text = recipe_for(model)
    assert "model" not in yaml.safe_load(text) and reason in text and "_target_: zoo.nets.Net" in text


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("depth=1)", "depth=1, gain=2)", "doesn't store gain"),
        ("depth=1)", "depth=1, **more)", "more than these"),
        ("self.depth = depth", "depth += 1; self.depth = depth", "doesn't store depth"),
        ("self.depth = depth", "self.depth = depth; self.norm = nn.LayerNorm(2)", "sets 'norm'"),
        ("self.depth = depth", "self.depth = depth; torch.load('start.pt')", "calls torch.load"),
        ("import torch\n", "import torch, not_installed\n", "imports not_installed"),
        ("import torch\n", "import torch\nopen('ran', 'w')\n", "would run its line 3"),
        ("Net(nn.Module)", "Net(Block)", "base class"),
        ("class Net", "class Other", "not under project.code"),
        ("class Net", "klass Net", "not under project.code"),
    ],
)
def test_source_that_leaves_a_doubt_gives_a_comment(nets, tmp_path, old, new, reason):
    (tmp_path / "zoo/nets.py").write_text(SOURCE.replace(old, new))
    text = recipe_for(nets.Net(4))
    assert "model" not in yaml.safe_load(text) and reason in text and "_target_: zoo.nets.Net" in text
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("is_guarded", [True, False])
def test_a_class_from_the_training_script_is_imported_only_if_that_trains_nothing(
    tmp_path, monkeypatch, is_guarded
):
    monkeypatch.chdir(tmp_path)
    guard = "if __name__ == '__main__': " if is_guarded else ""
    (tmp_path / "train.py").write_text(f"{SOURCE}\n{guard}torch.save(Net(4), 'net.pt')\n")
    runpy.run_path("train.py", run_name="__main__")
    text = recipe_for()
    assert "_target_: train.Net" in text and ("model" in yaml.safe_load(text)) == is_guarded


def test_stored_arguments_are_offered_in_a_comment(nets, tmp_path):
    weights = nets.Net(4).state_dict()
    saved = {"state_dict": weights, "hyper_parameters": {"width": 4, "lr": 0.1, "a\nseed: 1": 0}}
    text = recipe_for(saved)
    assert not {"model", "seed"} & set(yaml.safe_load(text))
    assert yaml.safe_load(uncommented(text))["model"] == {
        "_target_": "zoo.nets.Net",
        "width": {"_checkpoint_": "hyper_parameters/width"},
    }
    (tmp_path / "zoo/nets.py").unlink()
    (tmp_path / "recipes/net.yaml").unlink()
    assert "#   _kwargs_: {_checkpoint_: hyper_parameters}" in recipe_for()


def test_a_checkpoint_that_knows_nothing_points_to_record(nets, capsys):
    text = recipe_for(nets.Net(4).state_dict())
    assert "zoo.nets" not in text
    assert (
        "weightsmith record -- python" in text and "weightsmith record -- python" in capsys.readouterr().out
    )


@pytest.mark.slow
def test_the_live_lines_and_the_comments_build(nets, project):
    (project / "zoo").mkdir(exist_ok=True)
    project.write("zoo/nets.py", SOURCE)
    args = argparse.Namespace(width=3, lr=0.1)
    checkpoints = {
        "whole": nets.Net(4, 3, 0.3, depth=2),
        "wrapped": {"net": torch.nn.DataParallel(nets.Configured(args))},
        "states": {"model": nets.Configured(args).state_dict(), "args": args},
    }
    for name, saved in checkpoints.items():
        torch.save(saved, project / f"{name}.pt")
        project.weightsmith("init", f"{name}.pt")
    project.write("recipes/states.yaml", uncommented((project / "recipes/states.yaml").read_text()))
    for name in checkpoints:
        assert "model" in yaml.safe_load((project / f"recipes/{name}.yaml").read_text())
    assert len(project.doit(*(f"{name}:half" for name in checkpoints)).outcomes) == 3


@pytest.mark.parametrize("name", LAYER_PARAMETERS)
def test_the_table_of_layers_is_as_in_torch(name):
    layer_type, parameters = getattr(torch.nn, name), LAYER_PARAMETERS[name]
    is_recurrent = issubclass(layer_type, torch.nn.RNNBase)
    # A recurrent layer passes its arguments on, after its mode.
    declared = list(inspect.signature(torch.nn.RNNBase if is_recurrent else layer_type).parameters)
    assert tuple(declared[is_recurrent:][: len(parameters)]) == parameters
    layer = layer_type(*[1] * len(parameters))
    assert all(vars(layer)[each] in (1, (1,), (1, 1), (1, 1, 1)) for each in parameters)
