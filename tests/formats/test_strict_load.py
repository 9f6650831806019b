"""A weights file has what its loader needs, or the build says what it lacks."""

from argparse import Namespace

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import weightsmith
from tests.checks.test_source_findings import llama
from tests.staging import Staged
from weightsmith.engine.run.execute import dropped_by
from weightsmith.errors import WeightsmithError


class Plain(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)


class Stateful(Plain):
    def get_extra_state(self):
        return {"made by": ("me", 1)}

    def set_extra_state(self, state):
        pass


class Forgiving(Stateful):
    def _load_from_state_dict(self, state, prefix, *arguments):
        state.setdefault(f"{prefix}_extra_state", None)
        super()._load_from_state_dict(state, prefix, *arguments)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = Plain(), Plain()
        self.head.weight = self.embed.weight

    def forward(self, x):
        return self.head(self.embed(x))


def stage(root, state, format_, model=None, source=None, recipe=None, **keys):
    torch.save(state, root / "in.pt")
    recipe = {"source": {"path": "in.pt"} | (source or {})} | (recipe or {})
    if model:
        recipe |= {"model": {"_target_": f"{__name__}.{model.__name__}"}}
    return Staged(root, recipe | {"artifacts": {"it": {"format": format_} | keys}})


@pytest.mark.parametrize("model", [None, Plain])
@pytest.mark.parametrize("format_", ["torch", "sparse"])
def test_plain_entries_among_the_weights_are_kept(tmp_path, format_, model):
    state = Plain().state_dict() | {"mask_values": [0, 255], "optimizer": {"state": {}, "param_groups": []}}
    state["args"] = Namespace(data="/home/me")
    staged = stage(tmp_path, state, format_, model)
    assert (list(staged.notes()), staged.warnings()) == (["entries-kept"], {})
    assert dropped_by(staged.artifact)["entries"] == ["optimizer", "args"]
    for file in (staged.path, tmp_path / "in.pt"):
        loaded = weightsmith.load(file)
        assert loaded.pop("mask_values") == [0, 255]
        Plain().load_state_dict(loaded)
    Plain().load_state_dict(weightsmith.load(stage(tmp_path, state, format_, drop=["mask_values"]).path))


@pytest.mark.parametrize("format_", ["safetensors", "bins"])
def test_a_format_that_cannot_hold_them_warns_until_they_are_dropped(tmp_path, format_):
    state = Plain().state_dict() | {"mask_values": [0, 255]}
    assert '`drop: ["mask_values"]`' in stage(tmp_path, state, format_).warnings()["entries-left-out"]
    assert stage(tmp_path, state, format_, drop=["mask_values"]).warnings() == {}


def test_a_native_folder_says_so_too(tmp_path):
    model = llama(tmp_path / "base")
    kind = {"kind": {"name": "transformers", "files": "base"}, "load": {"allow_unexpected": ["epoch"]}}
    staged = stage(tmp_path, model.state_dict() | {"epoch": 3}, "native", recipe=kind)
    assert list(staged.warnings()) == ["entries-left-out"]


@pytest.mark.parametrize("format_", ["safetensors", "sparse", "bins"])
@pytest.mark.parametrize("recipe", [{}, {"inputs": {"x": {"shape": [2, 4]}}}])
def test_the_models_strict_load_judges_extra_state(tmp_path, format_, recipe):
    state = Stateful().state_dict()
    assert list(stage(tmp_path, state, format_, Stateful, recipe=recipe).failures()) == ["state-left-out"]
    forgiven = stage(tmp_path, state, format_, Forgiving, recipe=recipe)
    assert forgiven.warnings() == {}
    Forgiving().load_state_dict(weightsmith.load(forgiven.path))
    ignoring = recipe | {"load": {"allow_unexpected": ["_extra_state"]}}
    assert stage(tmp_path, state, format_, Plain, recipe=ignoring).warnings() == {}


def test_a_child_fails_for_what_its_own_format_loses(tmp_path):
    torch.save(Stateful().state_dict(), tmp_path / "in.pt")
    artifacts = {"first": {"format": "torch"}, "it": {"format": "safetensors", "from": "first"}}
    recipe = {"source": {"path": "in.pt"}, "artifacts": artifacts}
    assert list(Staged(tmp_path, recipe, "it").failures()) == ["state-left-out"]
    artifacts["it"]["check"] = {"accept": ["state-left-out"]}
    assert Staged(tmp_path, recipe, "it").check()["accepted"]["failures"][0]["code"] == "state-left-out"


@pytest.mark.parametrize(("format_", "load"), [("torch", torch.load), ("safetensors", load_file)])
def test_a_tie_that_the_source_stores_under_one_name(tmp_path, format_, load):
    whole = Tied().state_dict()
    state = {name: tensor for name, tensor in whole.items() if name != "embed.weight"}
    message = stage(tmp_path, state, format_, Tied).failures()["tied-name-missing"]
    assert "`source.ties: [[head.weight, embed.weight]]`" in message
    staged = stage(tmp_path, state, format_, Tied, {"ties": [["head.weight", "embed.weight"]]})
    assert staged.warnings() == {}
    Tied().load_state_dict(load(staged.path))
    assert stage(tmp_path, whole, format_, Tied, drop=["embed.weight"]).warnings() == {}


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["embed.wieght", "x"], "Did you mean 'embed.weight'"),
        (["embed.bias", "head.bias"], "as separate tensors"),
        (["embed.weight"], "two or more names"),
    ],
)
def test_a_wrong_tie_is_refused(tmp_path, names, message):
    with pytest.raises(WeightsmithError, match=message):
        stage(tmp_path, Tied().state_dict(), "torch", source={"ties": [names]})


@pytest.mark.parametrize("name", ["pos_embed", "cls_token", "rnn.weight_ih_l0", "experts.w1"])
def test_a_placeholder_need_not_be_called_weight(tmp_path, name):
    state = Tied().state_dict() | {name: torch.zeros(0)}
    assert f"`drop: [{name}]`" in stage(tmp_path, state, "torch").failures()["empty-tensors"]
