import argparse
import collections
import dataclasses
import datetime
import enum
import io
import pickle
from pathlib import PurePosixPath, PureWindowsPath

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf

from weightsmith.checkpoints.pickles.torch_objects import TorchUnpickler
from weightsmith.checkpoints.plain import to_plain
from weightsmith.errors import WeightsmithError


class Mode(enum.Enum):
    FAST = "fast"


@dataclasses.dataclass(slots=True)
class Slotted:
    depth: int


class EasyDict(dict):
    pass


Point = collections.namedtuple("Point", "x y")


def plain(value, protocol=2):
    return to_plain(TorchUnpickler(None).load(pickle.dumps(value, protocol))[0])


@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (argparse.Namespace(lr=0.1, sizes=(1, 2)), {"lr": 0.1, "sizes": (1, 2)}),
        (OmegaConf.create({"a": [1, {"b": None}], "c": "${a.0}"}), {"a": [1, {"b": None}], "c": 1}),
        (
            [np.float64(0.5), np.float16(2), np.int32(3), np.bool_(True), np.str_("é")],
            [0.5, 2.0, 3, True, "é"],
        ),
        (np.array([["a", "bc"]]), [["a", "bc"]]),
        (np.array([{"a": 1}, None]), [{"a": 1}, None]),
        ([PurePosixPath("/data/a"), PureWindowsPath("C:/data")], ["/data/a", "C:\\data"]),
        ([{"b", "a", "c"}, frozenset({10, 9})], [["a", "b", "c"], [9, 10]]),
        ({Mode.FAST: Point(1, 2)}, {"fast": (1, 2)}),
        (Slotted(3), {"depth": 3}),
        ([EasyDict(a=1), collections.OrderedDict(a=1), collections.Counter("a")], [{"a": 1}] * 3),
        ([collections.defaultdict(list, a=[1]), collections.deque([1])], [{"a": [1]}, [1]]),
        ([torch.device("cuda", 1), torch.float16, torch.Size([2])], ["cuda:1", "torch.float16", (2,)]),
        (torch.nn.ReLU, "torch.nn.modules.activation.ReLU"),
        (
            [datetime.datetime(2024, 3, 1, 12, 5), datetime.date(2024, 3, 1)],
            ["2024-03-01T12:05:00", "2024-03-01"],
        ),
        ([b"\xff", bytearray(b"a"), b"", {2**80: 1}], [b"\xff", b"a", b"", {2**80: 1}]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_objects_become_data(value, expected, protocol):
    assert repr(plain(value, protocol)) == repr(expected)


SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()
DATA = st.recursive(
    SCALARS,
    lambda inner: (
        st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(st.text() | st.integers(), inner)
    ),
    max_leaves=15,
)


@settings(derandomize=True, deadline=None, max_examples=80, database=None)
@given(value=DATA, protocol=st.integers(0, 5))
def test_plain_data_is_what_pickle_would_load(value, protocol):
    assert repr(plain(value, protocol)) == repr(value)


def test_numeric_arrays_become_tensors():
    assert plain(np.arange(3)).array().tolist() == [0, 1, 2]


def test_a_cycle_is_cut_and_sharing_is_not():
    shared = [1]
    node = argparse.Namespace(a=shared, b=shared)
    node.parent = node
    assert plain(node) == {"a": [1], "b": [1], "parent": None}


@pytest.mark.parametrize(
    ("leaf", "limit"), [(1, "values"), ("x" * 10**6, "bytes of text")], ids=["values", "text"]
)
def test_a_bomb_is_refused(monkeypatch, leaf, limit):
    monkeypatch.setattr("weightsmith.checkpoints.limits.PLAIN_VALUES", 10_000)
    bomb = [leaf]
    for _ in range(60):
        bomb = [bomb, bomb]
    with pytest.raises(WeightsmithError, match=limit):
        plain(bomb)


def test_a_buffer_becomes_its_bytes():
    assert to_plain(TorchUnpickler(None).load(pickle.dumps(io.BytesIO(b"\x80ab"), 2))[0]) == b"\x80ab"


def test_a_class_name_is_one_printable_line():
    name = b"Net\nartifacts: {}\xc2\x85\x1b"
    made = TorchUnpickler(None).load(b"\x80\x04\x8c\x01m\x8c%c%b\x93)\x81." % (len(name), name))[0]
    assert made.kind == r"m.Net\nartifacts: {}\x85\x1b"


def test_long_broken_text_does_not_grow():
    text = TorchUnpickler(None).load(b"\x80\x02X" + (5000).to_bytes(4, "little") + b"\xff" * 5000 + b".")[0]
    assert len(text) == 5000
