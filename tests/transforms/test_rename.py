import numpy as np
import pytest

from weightsmith.errors import WeightsmithError
from weightsmith.schema.source import Rename, Source
from weightsmith.tensors.tensor import ArrayTensor
from weightsmith.tensors.weights import Weights
from weightsmith.transforms.rename import rename, renaming_for


def renamed(names, metadata=None, extras=None, **source):
    weights = Weights({name: ArrayTensor(np.zeros(1)) for name in names}, metadata, extras)
    return rename(weights, renaming_for(weights, Source(path="x.pt", **source)))


@pytest.mark.parametrize(
    ("names", "source", "expected"),
    [
        (["module.a", "module.b"], {}, ["a", "b"]),
        (["module.a", "b"], {}, ["module.a", "b"]),
        (["module.a"], {"unwrap": False}, ["module.a"]),
        (["_orig_mod.module.module.a"], {}, ["a"]),
        (
            ["x._fsdp_wrapped_module._checkpoint_wrapped_module.w", "my_orig_mod.w"],
            {},
            ["x.w", "my_orig_mod.w"],
        ),
        (["model.a", "model_ema.a"], {"strip_prefix": "model"}, ["a"]),
        (["module.model.a", "module.loss.w"], {"strip_prefix": "model."}, ["a"]),
        (["net_a", "b"], {"strip_prefix": "net_"}, ["a"]),
        (
            ["l1.gamma"],
            {"rename": (Rename(r"^l(\d)", r"layers.\1"), Rename(r"s\.1\.gamma", ".w"))},
            ["layer.w"],
        ),
        (["a", "b"], {"rename": (Rename("b", "c"), Rename("a", "b"))}, ["b", "c"]),
    ],
)
def test_names(names, source, expected):
    assert list(renamed(names, **source)) == expected


def test_metadata_and_extras_follow_the_tensors():
    metadata = {"": {"version": 0}, "module": {"version": 1}, "module.bn": {"version": 2}}
    weights = renamed(
        ["module.bn.w"], metadata, {"module.bn._extra_state": 3}, rename=(Rename(r"bn\.", "norm."),)
    )
    assert weights.metadata == {"": {"version": 1}, "norm": {"version": 2}}
    assert weights.extras == {"norm._extra_state": 3}


def test_strip_prefix_takes_the_other_modules_out_of_the_metadata():
    metadata = {"": {"version": 0}, "model": {"version": 1}, "loss": {"version": 2}}
    assert renamed(["model.w", "loss.w"], metadata, strip_prefix="model").metadata == {"": {"version": 1}}


@pytest.mark.parametrize(
    ("names", "source", "message"),
    [
        (["a.w", "b.w"], {"rename": (Rename("^.", "c"),)}, "both 'a.w' and 'b.w' would be named 'c.w'"),
        (["net.w"], {"strip_prefix": "model."}, r"they start with net\."),
        (["module.w"], {"strip_prefix": "module."}, "unwrap has removed it already"),
    ],
)
def test_mistakes_are_named(names, source, message):
    with pytest.raises(WeightsmithError, match=message):
        renamed(names, **source)
