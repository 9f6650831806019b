"""`${file:...}` on a training run's config, with OmegaConf and Hydra as the oracles."""

import json
from pathlib import PosixPath

import hydra.utils
import pytest
from omegaconf import OmegaConf

from weightsmith.engine.project.project import Project
from weightsmith.errors import WeightsmithError
from weightsmith.models.targets import instantiate

RUN = "run/.hydra/config.yaml"
CONFIG = {
    "out": "${hydra:runtime.output_dir}",
    "data": {"center": False, "sizes": [2, 3], "eps": 1e-05, "version": "1.10", "root": "${oc.env:HOME}"},
    "split": "sizes",
    "alias": "${data}",
    "model": {
        "center": "${data.center}",
        "sizes": "${data.${split}}",
        "name": "net-${.sizes[0]}-${alias.eps}-${.center}-${data.version}",
        "version": "${data.version}",
        "head": {"eps": "${...data.eps}", "prompt": "\\${name}"},
    },
}


@pytest.fixture
def model(project):
    """The composed `model` of a recipe, for a config that OmegaConf has saved."""

    def compose(text, *overrides, config=CONFIG, file=RUN, more=""):
        dump = json.dumps if file.endswith(".json") else OmegaConf.to_yaml
        project.write(file, dump(config))
        recipe = f"source: {{path: a.pt}}\nmodel: {text}\nartifacts: {{a: {{format: torch}}}}\n{more}"
        project.recipe("r", recipe.replace("FILE", file))
        return Project(project.root, overrides).compose("r")[0].resolved["model"]

    return compose


def record(*arguments, **keywords):
    return [*arguments, keywords]


def described(value):
    """The value with the type of each container in it."""
    if hasattr(value, "items"):
        return type(value).__name__, {name: described(item) for name, item in value.items()}
    if isinstance(value, list) or OmegaConf.is_list(value):
        return type(value).__name__, [described(item) for item in value]
    if callable(value):
        return "partial", described(value())
    return value


@pytest.mark.parametrize("file", [RUN, "hparams.yaml", "dump.json"])
def test_references_are_resolved_and_unused_parts_need_not_be(model, file):
    found = model("{_target_: m.Net, x: '${file:FILE,model}', n: '${file:FILE,alias.sizes.1}'}", file=file)
    assert repr(found["x"]) == repr(OmegaConf.to_container(OmegaConf.create(CONFIG).model, resolve=True))
    assert found["n"] == 3


def test_a_saved_path_is_text(model):
    config = {"root": PosixPath("/data/1"), "x": "${root}/a"}
    assert model("{_target_: m.Net, x: '${file:FILE,x}'}", config=config)["x"] == "/data/1/a"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("${oc.env:HOME}", "resolvers, such as 'oc.env', are never run"),
        ("${file:secret.json}", "resolvers, such as 'file', are never run"),
        ("a/${out}", "'out' is ${hydra:runtime.output_dir}"),
        ("${seed}", "the config has no 'seed'"),
        ("???", "a value that was never given"),
        ("${model}", "leads back to itself"),
    ],
)
def test_what_cannot_be_resolved_is_an_error_until_that_key_is_replaced(model, text, cause):
    config = CONFIG | {"model": {"_target_": "m.Net", "head": {"root": text, "n": "${data.sizes.0}"}}}
    with pytest.raises(WeightsmithError) as caught:
        model("${file:FILE,model}", config=config, more="seed: 1")
    message = str(caught.value)
    assert message.startswith(f"recipes/r.yaml: model.head.root: in {RUN}, 'model.head.root' is {text}, ")
    assert cause in message
    assert "override" in message

    written = "{_kwargs_: '${file:FILE,model}', head: {_kwargs_: '${file:FILE,model.head}', root: x}}"
    overridden = model("${file:FILE,model}", "r.model.head.root=x", config=config)
    assert model(written, config=config) == overridden
    assert overridden["head"] == {"root": "x", "n": 2}
    assert model("${file:FILE,model}", "~r.model.head.root=null", config=config)["head"] == {"n": 2}


@pytest.mark.parametrize(
    ("text", "more"),
    [
        ("'${file:FILE,out}'", ""),
        ("'a-${project.vars.run.out}'", ""),
        ("'${file:${project.vars.run.out}}'", ""),
        ("1", "foreach: {run: ['${project.vars.run.out}']}"),
        ("1", "seed: ${project.vars.run.out}"),
    ],
)
def test_it_never_arrives_as_text_by_another_way(project, model, text, more):
    project.write("conf/config.yaml", f"project:\n  vars:\n    run: ${{file:{RUN}}}\n")
    assert model("{_target_: m.Net, x: '${project.vars.run.model.center}'}")["x"] is False
    with pytest.raises(WeightsmithError, match=r"'out' is \$\{hydra:runtime.output_dir\}"):
        model(f"{{_target_: m.Net, x: {text}}}", more=more)


def test_a_referenced_value_decides_the_plan_and_no_other_does(project, model):
    def digest(**data):
        model(
            "{_target_: m.Net, _kwargs_: '${file:FILE,model}'}",
            config=CONFIG | {"data": CONFIG["data"] | data},
        )
        return Project(project.root).recipes("r")[0].plans["a"].digest

    assert digest() == digest(root="elsewhere") != digest(center=True)


@pytest.mark.parametrize("convert", [{}, {"_convert_": "all"}, {"_convert_": "partial"}])
@pytest.mark.parametrize("recursive", [{}, {"_recursive_": False}])
def test_a_target_gets_what_hydra_gives_it(model, convert, recursive):
    target = {"_target_": f"{__name__}.record"}
    inner = target | {"sizes": "${data.sizes}", "_args_": [[1]]}
    arguments = {
        "net": inner,
        "blocks": [inner | {"_convert_": "all"}, {"a": inner | {"_convert_": "none"}}],
        "lazy": {"_recursive_": False, "part": target | {"inner": inner}},
    }
    if not recursive:
        arguments["optimizer"] = target | {"_partial_": True, "params": "???", "lr": "${data.eps}"}
    config = CONFIG | {"model": target | arguments | convert | recursive}
    expected = hydra.utils.instantiate(OmegaConf.create(config).model)
    for written in ("${file:FILE,model}", "{_kwargs_: '${file:FILE,model}'}"):
        assert described(instantiate(model(written, config=config), "model")) == described(expected)
    if not recursive:
        net = instantiate(model("${file:FILE,model.net}", config=config), "model")
        assert type(net[1]["sizes"]) is type(expected[0]["net"][1]["sizes"])


@pytest.mark.parametrize("overrides", [[], ["r.model.config.head.eps=1"]])
def test_a_mapping_from_a_runs_folder_is_omegaconfs_and_any_other_is_a_dict(model, overrides):
    text = "{_target_: builtins.dict, config: '${file:FILE,model}'}"
    assert instantiate(model(text, *overrides), "model")["config"].head.prompt == "${name}"
    assert type(instantiate(model(text, *overrides, file="own.yaml"), "model")["config"]) is dict
    scalar = "{_target_: builtins.dict, n: '${file:FILE,model.center}', sizes: [1]}"
    assert type(instantiate(model(scalar), "model")["sizes"]) is list
