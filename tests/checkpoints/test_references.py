"""References in a saved config, with OmegaConf as the oracle."""

import pickle
from dataclasses import dataclass, field

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from omegaconf import II, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from weightsmith.checkpoints.pickles.torch_objects import TorchUnpickler
from weightsmith.checkpoints.plain import to_plain
from weightsmith.checkpoints.references import Unresolved, is_dumped_config
from weightsmith.errors import WeightsmithError

VALUES = {
    "n": 4,
    "on": False,
    "none": None,
    "rate": 1e-05,
    "pick": "n",
    "sizes": [2, {"k": 3}],
    "todo": "???",
}
PIECES = [
    *("${values.n}", "${ values.on }", "${values.none}", "${values[rate]}", "${values.sizes}"),
    *("${values.sizes.1.k}", "${values.sizes[0]}", "${values.sizes.2}", "${values.sizes.-1}"),
    *("${values.${values.pick}}", "${values.${values.n}}", "${alias.sizes[1]}", "${nowhere}", "${part}"),
    *("${.a}", "${.b}", "${part.c}", "${..values.n}", "${...values.n}", "\\${values.n}", "\\\\${values.n}"),
    *("${values.todo}", "${values.n.x}", "-", "\\", "$", "}", "???"),
]
TEXTS = st.lists(st.sampled_from(PIECES), min_size=1, max_size=3).map("".join)


def read(node):
    return to_plain(TorchUnpickler(None).load(pickle.dumps(node))[0])


@settings(max_examples=200, derandomize=True, deadline=None)
@given(TEXTS, st.sampled_from(PIECES), st.sampled_from(PIECES))
def test_a_value_is_omegaconfs_or_an_error_where_that_has_one(a, b, c):
    part = {"a": a, "b": b, "c": c, "used": ["${..a}"]}
    config = OmegaConf.create({"values": VALUES, "alias": "${values}", "part": part})
    try:
        expected = OmegaConf.to_container(config.part.used, resolve=True)
    except (OmegaConfBaseException, RecursionError):
        with pytest.raises(Unresolved):
            read(config.part.used)
    else:
        assert repr(read(config.part.used)) == repr(expected)


@dataclass
class Head:
    scale: float = II("width")
    name: str = II("width")
    size: int | str = II("..width")


@dataclass
class Run:
    width: int = 4
    head: Head = field(default_factory=Head)


def test_a_structured_config_converts_to_its_declared_types():
    config = OmegaConf.structured(Run)
    assert repr(read(config.head)) == repr(OmegaConf.to_container(config.head, resolve=True))


def test_no_resolver_is_run_even_if_it_is_registered():
    calls = []
    OmegaConf.register_new_resolver("spy", lambda: calls.append(1))
    try:
        for text in ("${spy:}", "${${name}:}", "x${a.${spy:}}"):
            config = OmegaConf.create({"name": "spy", "first": text, "part": {"x": "${first}"}})
            with pytest.raises(
                Unresolved, match=r"'part\.x' is \$\{first\}, and 'first' is .* such as 'spy'"
            ):
                read(config.part)
    finally:
        OmegaConf.clear_resolver("spy")
    assert not calls


def test_a_missing_value_is_copied_as_it_is():
    assert read(OmegaConf.create({"a": "???"})) == {"a": "???"}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"a0": "x", **{f"a{n + 1}": f"${{a{n}}}" * 9 for n in range(12)}}, "expands to more than"),
        ({"a": {"x": "${b}"}, "b": {"y": "${a}"}}, "leads back to itself"),
        ({**{f"a{n}": f"${{a{n + 1}}}" for n in range(400)}, "a400": 1}, "too long a chain"),
    ],
)
def test_a_config_that_never_ends_is_refused(data, message):
    with pytest.raises(WeightsmithError, match=message):
        read(OmegaConf.create(data))


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        ({"center": "${data.center}"}, True),
        ({"n": 1, "model": {"n": "${n}"}}, True),
        ({"data": {"n": 1}, "name": "net-${data.n}"}, True),
        ({"out": "${hydra:runtime.cwd}/x"}, True),
        ({"model": {"_target_": "a.B", "n": "???"}}, True),
        ({"name": "x", "prompt": "Dear ${name},", "user": "Hi ${user_info.name}"}, False),
        ({"home": "${HOME}", "shell": "${A:-b}", "unknown": "???"}, False),
    ],
)
def test_a_dump_of_a_config_is_told_from_a_template(data, expected):
    assert is_dumped_config(data) == expected
