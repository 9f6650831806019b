import tarfile

import pytest
import torch
import yaml

from tests.checkpoint_files import save_checkpoint, state_dict
from tests.project import DODO


@pytest.fixture
def folder(project):
    (project / "dodo.py").unlink()
    return project


def test_init_then_doit(folder):
    save_checkpoint(folder / "my runs/epoch=3 模型.ckpt")
    folder.weightsmith("init", "my runs/epoch=3 模型.ckpt")
    assert (folder / "dodo.py").read_text() == DODO
    assert "$schema=../conf/recipe.schema.json" in (folder / "recipes/epoch_3_模型.yaml").read_text()
    assert (folder / "conf/recipe.schema.json").is_file()
    assert set(folder.doit().outcomes) == {
        f"epoch_3_模型:{name}" for name in ("stripped", "half", "safetensors")
    }
    shown = yaml.safe_load(folder.weightsmith("config", "epoch_3_模型", "epoch_3_模型.seed=4").output)
    assert (shown["seed"], shown["artifacts"]["half"]["dtype"]) == (4, "float16")
    assert "wrote" not in folder.weightsmith("init", "my runs/epoch=3 模型.ckpt").output


def test_a_member_of_an_archive_can_be_chosen(folder):
    torch.save(state_dict(), folder / "first.pt")
    torch.save({"model": {"w": torch.ones(2), "_extra_state": {"gain": 7}}}, folder / "second.pt")
    with tarfile.open(folder / "run.tar", "w") as archive:
        for name in ("first.pt", "second.pt"):
            archive.add(folder / name, f"out dir/{name}")
    assert "--member" in folder.weightsmith("init", "run.tar", ok=False).output
    assert "no 'third.pt'" in folder.weightsmith("init", "run.tar", "--member", "third.pt", ok=False).output
    assert "needs its archive" in folder.weightsmith("init", "--member", "first.pt", ok=False).output
    folder.weightsmith("init", "run.tar", "--member", "out dir/second.pt")
    # safetensors could not hold the extra state.
    assert set(folder.doit().outcomes) == {"run_model:stripped", "run_model:half"}
    assert torch.load(folder / "artifacts/run_model/half.pt")["_extra_state"] == {"gain": 7}


def test_the_recipe_fits_two_sets_of_weights_and_large_values(folder):
    large = state_dict() | {"scale": torch.tensor([1e6])}
    torch.save({"params": state_dict(), "params_ema": large}, folder / "clean.pth")
    folder.weightsmith("init", "clean.pth")
    folder.doit()
    assert torch.load(folder / "artifacts/clean_model-params_ema/half.pt")["scale"] == 1e6
    assert "scale" not in torch.load(folder / "artifacts/clean_model-params/half.pt")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_an_infinite_mask_leaves_overflow_an_error(folder, dtype):
    torch.save(state_dict() | {"mask": torch.tensor([0, -torch.inf], dtype=dtype)}, folder / "net.pt")
    assert "Warning" not in folder.weightsmith("init", "net.pt").output
    assert "on_overflow" not in (folder / "recipes/net.yaml").read_text()


def test_a_bfloat16_checkpoint_gets_no_float16_copy(folder):
    weights = {name: tensor.bfloat16() for name, tensor in state_dict().items()}
    torch.save(weights | {"norm": torch.ones(2)}, folder / "net.pt")
    folder.weightsmith("init", "net.pt")
    assert set(folder.doit().outcomes) == {"net:stripped", "net:safetensors"}


def test_names_in_a_checkpoint_stay_text_in_its_recipe(folder):
    name = "x\u2028artifacts: {p: {format: command, file: y, run: [touch, '{output}']}} #"
    place = "a\\${oc:env}\x85seed: 3"
    torch.save({place: {f"{name}.a.weight": torch.ones(2)}}, folder / "odd.ckpt")
    folder.weightsmith("init", "odd.ckpt")
    assert set(folder.doit().outcomes) == {"odd:stripped", "odd:half", "odd:safetensors"}


def test_a_layer_named_like_an_optimizer_is_kept(folder):
    layers = {"body": {"weight": torch.ones(2)}, "optim_head": {"weight": torch.ones(3)}}
    torch.save({"model": layers}, folder / "net.ckpt")
    folder.weightsmith("convert", "net.ckpt", "out.pt", "source.weights=model")
    assert list(torch.load(folder / "out.pt")) == ["body.weight", "optim_head.weight"]


def test_init_loses_nothing(folder):
    folder.write("bad.ckpt", "<!DOCTYPE html><html></html>")
    assert "HTML" in folder.weightsmith("init", "bad.ckpt", ok=False).output
    assert [path.name for path in folder.root.iterdir()] == ["bad.ckpt"]
    folder.write("dodo.py", "mine = 1\n")
    assert "Add these lines" in folder.weightsmith("init", ok=False).output
    assert (folder / "dodo.py").read_text() == "mine = 1\n"


def test_an_empty_project_works(folder):
    folder.weightsmith("init")
    assert "no recipe yet" in folder.doit().output
