import json
from argparse import Namespace
from pathlib import PurePosixPath

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from safetensors.torch import save_file

from weightsmith.checkpoints.open import open_checkpoint
from weightsmith.errors import WeightsmithError
from weightsmith.models.hyperparameters import contradictions
from weightsmith.models.saved_arguments import as_json, with_saved_arguments
from weightsmith.models.targets import instantiate

ARGUMENTS = {"width": 8, "encoder": {"sizes": [2, 3]}, "version": "1.10"}


class AttributeDict(dict):
    """As Lightning's."""


@pytest.fixture
def saved(tmp_path):
    def save(**entries):
        torch.save({"state_dict": {"w": torch.ones(1)}, **entries}, tmp_path / "c.pt")
        return open_checkpoint(tmp_path / "c.pt")

    return save


def at(place):
    return {"_checkpoint_": place}


def passed(checkpoint, **model):
    return instantiate(
        with_saved_arguments({"_target_": "builtins.dict", **model}, lambda: checkpoint), "model"
    )


@pytest.mark.parametrize("holder", [dict, AttributeDict, OmegaConf.create, lambda data: Namespace(**data)])
def test_arguments_are_read_from_whatever_holds_them(saved, holder):
    checkpoint = saved(args=holder(ARGUMENTS))
    assert passed(checkpoint, _kwargs_=at("args"), width=3) == ARGUMENTS | {"width": 3}
    found = passed(checkpoint, a=[at("args/encoder/sizes/1")], b={"c": at("args")})
    assert found == {"a": [3], "b": {"c": ARGUMENTS}}


def test_safetensors_metadata_is_read_as_what_its_text_stands_for(tmp_path):
    metadata = {"config": json.dumps(ARGUMENTS), "n": "4", "version": "1.10", "bias": "False"}
    save_file({"w": torch.ones(1)}, tmp_path / "c.safetensors", metadata)
    checkpoint = open_checkpoint(tmp_path / "c.safetensors")
    assert passed(checkpoint, _kwargs_=at("config")) == ARGUMENTS
    assert passed(checkpoint, _kwargs_=at("metadata"), config=at("metadata/config/width")) == {
        "config": 8,
        "n": 4,
        "version": "1.10",
        "bias": False,
    }


def test_tuples_numbers_paths_and_tensors_keep_their_meaning(saved):
    def checkpoint(mean):
        return saved(
            args={"k": (3, 3), "n": np.int64(4), "p": PurePosixPath("a/b"), "mean": torch.tensor(mean)}
        )

    def fact(mean):
        return json.dumps(as_json(with_saved_arguments({"_kwargs_": at("args")}, lambda: checkpoint(mean))))

    found = passed(checkpoint([0.5]), _kwargs_=at("args"))
    assert found.pop("mean").tolist() == [0.5]
    assert found == {"k": (3, 3), "n": 4, "p": "a/b"}
    assert fact([0.5]) == fact([0.5]) != fact([0.25])


def test_a_target_in_the_checkpoint_is_never_called(saved):
    part = {"_target_": "builtins.list"}
    checkpoint = saved(
        args={"_target_": "builtins.set", "_partial_": True, "_instantiator": "x", "part": part}
    )
    assert passed(checkpoint, _kwargs_=at("args"), same=at("args/part")) == {"part": part, "same": part}


def test_omegaconfs_references_are_followed_but_no_resolver_is_run(saved):
    model = {"n": "${data.n}", "name": "net-${.n}", "data": "${data}"}
    config = OmegaConf.create({"data": {"n": 4}, "model": model, "home": "${oc.env:HOME}"})
    checkpoint = saved(cfg=config, hyper_parameters={"model": config.model})
    expected = OmegaConf.to_container(config.model, resolve=True)
    assert passed(checkpoint, _kwargs_=at("cfg/model")) == expected
    assert passed(checkpoint, x=at("hyper_parameters"), n=at("cfg/model/data/n")) == {
        "x": {"model": expected},
        "n": 4,
    }
    with pytest.raises(
        WeightsmithError, match=r"model\.home: .*'home' is \$\{oc\.env:HOME\}.* beside `_kwargs_"
    ):
        passed(checkpoint, _kwargs_=at("cfg"))
    assert passed(checkpoint, _kwargs_=at("cfg"), home="h")["home"] == "h"


@pytest.mark.parametrize("holder", [OmegaConf.create, dict])
def test_a_runs_config_is_resolved_for_arguments_and_for_comparing_them(saved, holder):
    model = {"act": "${acts.${pick}}", "prompt": "\\${pick}", "head": "${heads[${pick}]}", "todo": "???"}
    run = {"pick": "b", "acts": {"b": "gelu"}, "heads": {"b": {"n": 2, "out": "${hydra:x}"}}, "model": model}
    checkpoint = saved(cfg=holder(run))
    head = {"_kwargs_": at("cfg/model/head"), "out": "o"}
    expected = {"act": "gelu", "prompt": "${pick}", "head": {"n": 2, "out": "o"}, "todo": 1}
    assert passed(checkpoint, _kwargs_=at("cfg/model"), head=head, todo=1) == expected
    with pytest.raises(WeightsmithError, match=r"model\.todo: .*\?\?\?"):
        passed(checkpoint, _kwargs_=at("cfg/model"), head=head)
    with pytest.raises(WeightsmithError, match=r"model\.head: .*'heads\.b\.out' is \$\{hydra:x\}"):
        passed(checkpoint, _kwargs_=at("cfg/model"), todo=1)
    assert contradictions(expected, checkpoint) == []
    assert [each.saved for each in contradictions({"act": "relu"}, checkpoint)] == ["gelu"]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"n": at("args/widht")}, "model.n: c.pt has no 'widht' under 'args'. Did you mean 'width'?"),
        ({"n": at("zzz/n")}, "model.n: c.pt has no 'zzz' at its top level. Choose from: state_dict, args."),
        ({"n": at("args/width/x")}, "model.n: c.pt has no 'x' under 'args/width'. That is 8."),
        (
            {"_kwargs_": at("args/width")},
            "model._kwargs_: expected a mapping of arguments, and 'args/width' is 8",
        ),
    ],
)
def test_a_wrong_path_names_the_key_and_what_is_there(saved, model, message):
    with pytest.raises(WeightsmithError) as caught:
        passed(saved(args=Namespace(**ARGUMENTS)), **model)
    assert str(caught.value) == message


@pytest.mark.parametrize(
    ("entries", "written", "defaults", "place"),
    [
        ({"hyper_parameters": {"slope": 0.3}}, {}, {"slope": 0.01}, "hyper_parameters/slope"),
        ({"hyper_parameters": {"window": 7}}, {}, {"window": None}, "hyper_parameters/window"),
        ({"args": Namespace(act="gelu")}, {"act": "relu"}, {}, "args/act"),
        ({"hparams": {"dilations": (1, 2)}}, {"dilations": [1, 3]}, {}, "hparams/dilations"),
        ({"cfg": OmegaConf.create({"model": {"causal": True}})}, {}, {"causal": False}, "cfg/model/causal"),
        ({"config": {"enc": {"heads": 4}}}, {"enc": {"_target_": "a.B", "heads": 2}}, {}, "config/enc/heads"),
        ({"hyper_parameters": {"eps": 1e-6}}, {"config": {"eps": 1e-5}}, {}, "hyper_parameters/eps"),
    ],
)
def test_a_contradiction_is_found_with_its_remedy(saved, entries, written, defaults, place):
    checkpoint = saved(**entries)
    (found,) = contradictions({"_target_": "m.Net", **written}, checkpoint, defaults)
    assert found.is_default == bool(defaults)
    assert f"{{_checkpoint_: {place}}}" in str(found)
    assert passed(checkpoint, x=at(place))["x"] == found.saved != found.value


def test_a_sound_model_raises_no_alarm(saved):
    pairs = {
        "lr": (1e-3, 0.1),
        "weight_decay": (0, 0.1),
        "pretrained": (False, True),
        "attn_dropout": (0.0, 0.1),
        "drop_path_rate": (0.0, 0.2),
        "data_dir": ("a", "b"),
        "vocab": ("data/v.txt", "/old/v.txt"),
        "device": ("cpu", "cuda"),
        "sizes": ([2, 3], (2, 3)),
        "kernel": (3, (3, 3)),
        "scale": (0.1, np.float32(0.1)),
        "eps": (1e-5, "1e-5"),
        "act": ("leaky_relu", torch.nn.LeakyReLU),
        "norm": (torch.nn.LayerNorm, torch.nn.LayerNorm),
        "bias": (True, 1),
        "classes": (10, None),
        "backbone": ("small", torch.nn.Linear(1, 1)),
    }
    ours, theirs = ({name: pair[side] for name, pair in pairs.items()} for side in (0, 1))
    checkpoint = saved(hyper_parameters=theirs | {"slope": 0.3}, args={"width": 224, "model": {"width": 8}})
    assert contradictions({"slope": 0.3, "width": 8, **ours}, checkpoint, {"slope": 0.01}) == []
    assert contradictions({"_args_": [0.3]}, checkpoint, {"slope": 0.01}) == []
    assert contradictions({}, checkpoint, ours) == []
