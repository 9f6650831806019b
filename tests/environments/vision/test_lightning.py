"""`kind: lightning`, with `load_from_checkpoint` as the oracle."""

from argparse import Namespace

import lightning
import pytest
import torch
from omegaconf import OmegaConf

from tests.environments.vision import lit
from tests.project import REPOSITORY, Project
from tests.release.cards import run_staged
from tests.staging import Staged
from weightsmith.errors import CheckError, WeightsmithError

X = torch.linspace(-3, 3, 12).reshape(3, 4)


def save(root, module, **more_hyperparameters):
    trainer = lightning.Trainer(logger=False, accelerator="cpu", default_root_dir=root)
    trainer.strategy.connect(module)
    trainer.save_checkpoint(root / "last.ckpt")
    if more_hyperparameters:
        edit(root / "last.ckpt", lambda saved: saved["hyper_parameters"].update(more_hyperparameters))
    return module


def edit(path, change):
    saved = torch.load(path, weights_only=False)
    change(saved)
    torch.save(saved, path)


def staged(root, name, artifact=None, **arguments):
    recipe = {
        "source": {"path": "last.ckpt", "weights": "state_dict"},
        "kind": "lightning",
        "model": {"_target_": f"{lit.__name__}.{name}", **arguments},
        "inputs": {"x": {"shape": [3, 4]}},
        "artifacts": {"slim": artifact or {"format": "native"}},
    }
    return Staged(root, recipe)


def test_a_slim_checkpoint_has_the_saved_arguments_and_no_training_state(tmp_path):
    module = save(tmp_path, lit.Plain(5, 0.5), not_an_argument=1)
    built = staged(tmp_path, "Plain")
    assert not built.warnings()
    assert not {"optimizer_states", "loops", "callbacks"} & torch.load(built.path).keys()
    assert torch.equal(run_staged(built)["model"](X), module(X))


def test_written_arguments_win_and_are_saved(tmp_path):
    save(tmp_path, lit.Plain(5, 0.5))
    built = staged(tmp_path, "Plain", slope=0.25)
    assert list(built.failures()) == ["hyperparameters"]
    assert lit.Plain.load_from_checkpoint(built.path).net[1].negative_slope == 0.25


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("Configured", Namespace(width=5)),
        ("Configured", OmegaConf.create({"base": 5, "width": "${base}"})),
        ("Configured", OmegaConf.create({"n": 5, "out": "${hydra:x}", "m": {"width": "${n}"}}).m),
        ("Whole", OmegaConf.create({"base": 5, "width": "${base}", "paths": ["${hydra:x}", "???"]})),
        ("Whole", {"width": 5}),
        ("Whole", OmegaConf.create({"width": 5})),
    ],
)
def test_a_config_keeps_its_type(tmp_path, name, config):
    module = save(tmp_path, getattr(lit, name)(config))
    built = staged(tmp_path, name)
    assert not built.warnings()
    assert torch.equal(run_staged(built)["model"](X), module(X))
    first = built.path.read_bytes()
    assert staged(tmp_path, name).path.read_bytes() == first


def test_a_resolver_that_the_model_reads_is_not_run_and_can_be_replaced(tmp_path, monkeypatch):
    monkeypatch.setenv("WIDTH", "5")
    module = save(tmp_path, lit.Configured(OmegaConf.create({"width": "${oc.decode:${oc.env:WIDTH}}"})))
    with pytest.raises(WeightsmithError, match=r"(?s)write_its_value_in_the_recipe.*width"):
        staged(tmp_path, "Configured").check()
    config = {"_kwargs_": {"_checkpoint_": "hyper_parameters/cfg"}, "width": 5}
    built = staged(tmp_path, "Configured", cfg=config, _convert_="none")
    assert not built.warnings()
    assert torch.equal(lit.Configured.load_from_checkpoint(built.path, weights_only=False)(X), module(X))


def test_objects_are_written_in_the_recipe_and_hooks_run(tmp_path):
    module = lit.Hooked(torch.nn.Tanh())
    module.configure_model()
    module.scale = 3.0
    save(tmp_path, module)
    with pytest.raises(WeightsmithError, match=r"activation \(torch.*Tanh\). Write each"):
        staged(tmp_path, "Hooked").check()
    built = staged(tmp_path, "Hooked", activation={"_target_": "torch.nn.Tanh"})
    assert not built.warnings()
    assert torch.equal(run_staged(built)["model"](X), module(X))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda saved: saved["hyper_parameters"].update(slope=0.0), "output"),
        (lambda saved: saved.pop("hyper_parameters"), "lightning can't open it"),
        (lambda saved: saved["state_dict"]["net.0.bias"].add_(1), "net.0.bias"),
    ],
)
def test_a_wrong_file_fails(tmp_path, change, message):
    save(tmp_path, lit.Plain(5, 0.5))
    built = staged(tmp_path, "Plain")
    edit(built.path, change)
    with pytest.raises(CheckError, match=message):
        built.check()


def test_loading_is_strict(tmp_path):
    save(tmp_path, lit.Plain())
    edit(tmp_path / "last.ckpt", lambda saved: saved["state_dict"].pop("net.2.bias"))
    with pytest.raises(WeightsmithError, match=r"net\.2\.bias"):
        staged(tmp_path, "Plain").check()


@pytest.mark.parametrize("name", ["first.weight", "second.weight"])
def test_a_tie_that_is_stored_under_one_name_gets_all_its_names(tmp_path, name):
    module = save(tmp_path, lit.Tied())
    edit(tmp_path / "last.ckpt", lambda saved: saved["state_dict"].pop(name))
    built = staged(tmp_path, "Tied")
    assert built.check() == built.check(alone=True)
    assert torch.equal(lit.Tied.load_from_checkpoint(built.path)(X), module(X))


def test_a_changed_hyperparameter_changes_the_facts(tmp_path):
    facts = []
    for slope in (0.5, 0.5, 0.25):
        save(tmp_path, lit.Plain(5, slope))
        facts.append(staged(tmp_path, "Plain").materials.kind().facts())
    assert facts[0] == facts[1] != facts[2]


def test_init_and_doit(tmp_path):
    project = Project(tmp_path)
    project.write("lit.py", (REPOSITORY / "tests/environments/vision/lit.py").read_text())
    save(tmp_path, lit.Plain(5, 0.5))
    project.weightsmith("init", "last.ckpt")
    (recipe,) = (tmp_path / "recipes").glob("*.yaml")
    added = "model: {_target_: lit.Plain}\ninputs: {x: {shape: [batch, 4]}}\ndims: {batch: 2}\n"
    recipe.write_text(recipe.read_text() + added)
    assert list(project.doit().outcomes.values()) == ["built", "built"]
    (slim,) = tmp_path.glob("artifacts/**/half.ckpt")
    assert lit.Plain.load_from_checkpoint(slim).hparams.slope == 0.5
