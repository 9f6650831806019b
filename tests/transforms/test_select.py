import numpy as np
import pytest

from weightsmith.errors import WeightsmithError
from weightsmith.tensors.tensor import ArrayTensor
from weightsmith.tensors.weights import Weights
from weightsmith.transforms.select import select

NAMES = ["enc.0.weight", "enc.0.bias", "enc_q.weight", "head[0].weight"]
WEIGHTS = Weights(
    {name: ArrayTensor(np.zeros(1)) for name in NAMES}, {"": {"version": 1}}, {"enc._extra_state": 1}
)


@pytest.mark.parametrize(
    ("keep", "drop", "expected"),
    [
        ([], [], NAMES),
        ([], ["enc_q.*"], ["enc.0.weight", "enc.0.bias", "head[0].weight"]),
        (["enc_q.*", "enc.*"], ["*.bias"], ["enc.0.weight", "enc_q.weight"]),
        (["head[0].weight"], [], ["head[0].weight"]),
        (["enc.[0-9].b???"], [], ["enc.0.bias"]),
    ],
)
def test_keeps_then_drops_in_the_sources_order(keep, drop, expected):
    assert list(select(WEIGHTS, keep, drop)) == expected


def test_extras_are_selected_like_tensors_and_metadata_stays():
    assert select(WEIGHTS, ["enc.*"], []).extras == {"enc._extra_state": 1}
    dropped = select(WEIGHTS, [], ["*._extra_state"])
    assert (dropped.extras, dropped.metadata) == ({}, WEIGHTS.metadata)


@pytest.mark.parametrize(
    ("keep", "drop", "message"),
    [
        ([], ["enc_q"], r"drop: 'enc_q' matches no tensor. Did you mean 'enc_q\.\*'"),
        (["enc.*", "ENC_Q.*"], [], r"keep: 'ENC_Q\.\*' matches no tensor. Did you mean 'enc_q\.\*'"),
        (["zzz"], [], r"The tensors are enc\.0\.weight"),
        (["enc_q.*"], ["*.weight"], "leave no tensor"),
    ],
)
def test_a_selection_that_cannot_be_meant_is_refused(keep, drop, message):
    with pytest.raises(WeightsmithError, match=message):
        select(WEIGHTS, keep, drop)
