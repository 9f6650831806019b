"""A checkpoint's own masks fail the build just if they would change what is shipped."""

import re
import shlex

import pytest
import torch

import weightsmith
from tests.checkpoint_files import state_dict
from tests.staging import Staged
from weightsmith.engine.convert import convert
from weightsmith.errors import CheckError

STATE = state_dict()
MASK = torch.eye(6, 4)
MASKED = STATE | {"body.weight": STATE["body.weight"] * MASK}
LAYOUTS = [
    {"mask": {"body.weight": MASK}},
    {"sparse_masks": {"module.body.weight": MASK.bool()}},
    {"pruner": {"masks": {"body": {"weight": MASK}}}},
    {"buffers": {"body.weight_mask": MASK}},
    {"masks": [MASK]},
    {"masks": {"layer0": MASK}},
    {"sparsifier": {"state": {"body.weight": {"mask": MASK}}}},
]


def stage(root, tree, source=None, recipe=None, **keys):
    torch.save(tree, root / "in.pt")
    source = {"path": "in.pt"} | ({"weights": "model"} if source is None else source)
    return Staged(root, {"source": source, "artifacts": {"it": {"format": "torch"} | keys}} | (recipe or {}))


@pytest.mark.parametrize("masks", LAYOUTS)
def test_masks_count_only_where_they_change_a_shipped_weight(tmp_path, masks):
    assert "body.weight" in stage(tmp_path, {"model": STATE} | masks).failures()["masks-not-applied"]
    assert stage(tmp_path, {"model": MASKED} | masks).warnings() == {}
    assert stage(tmp_path, {"model": STATE} | masks, keep=["head.*"]).warnings() == {}


@pytest.mark.parametrize(
    ("tree", "settings"),
    [
        *(({"model": STATE} | masks, ["source.weights=model"]) for masks in LAYOUTS[:4]),
        ({"model": STATE | LAYOUTS[0]}, []),
    ],
)
def test_both_arguments_in_the_message_work(tmp_path, tree, settings):
    source, output = str(tmp_path / "in.pt"), tmp_path / "out.pt"
    torch.save(tree, source)
    with pytest.raises(CheckError) as failure:
        convert(source, output, settings)
    mending = re.search(r"To apply them, set (\S+)\.\n", str(failure.value))[1]
    accepting = str(failure.value).rpartition(" ")[2]
    for argument, wanted in ((mending, MASKED), (accepting, STATE)):
        convert(source, output, [*settings, *shlex.split(argument)])
        torch.testing.assert_close(dict(torch.load(output)), wanted, rtol=0, atol=0)


def test_load_warns_of_them(tmp_path):
    torch.save({"model": STATE} | LAYOUTS[0], tmp_path / "in.pt")
    with pytest.warns(UserWarning, match="masks-not-applied"):
        weightsmith.load(tmp_path / "in.pt")


def test_scores_are_a_doubt_and_a_second_model_is_none(tmp_path):
    assert list(stage(tmp_path, {"model": STATE, "masks": state_dict(1)}).warnings()) == ["masks-not-applied"]
    assert stage(tmp_path, {"model": STATE, "mask_net": state_dict(1)}).warnings() == {}
    assert stage(tmp_path, {"model": STATE, "masks": {"body.weight": MASK / 2}}).failures()


class SoftLinear(torch.nn.Module):
    def __init__(self):
        super().__init__()
        for name in ("weight", "mask_weight", "init_weight"):
            self.register_buffer(name, torch.randn(3, 3))


def test_soft_masks_are_for_the_model_that_loads_them(tmp_path):
    tree, model = {"model": SoftLinear().state_dict()}, {"model": {"_target_": f"{__name__}.SoftLinear"}}
    assert stage(tmp_path, tree, recipe=model).warnings() == {}
    assert list(stage(tmp_path, tree).failures()) == ["masks-not-applied"]
    assert list(stage(tmp_path, tree, recipe=model, keep=["weight"]).failures()) == ["masks-not-applied"]
