import importlib.metadata
from collections import Counter, OrderedDict

import pytest

from weightsmith.errors import WeightsmithError
from weightsmith.registry import Registry

ENTRY_POINTS = """
[test.dicts]
counter = collections:Counter
ordered = collections:defaultdict
broken = no_such_module:Dict
queue = collections:deque
"""


@pytest.fixture
def registry(tmp_path, monkeypatch):
    package = tmp_path / "more_dicts-1.0.dist-info"
    package.mkdir()
    (package / "METADATA").write_text("Name: more-dicts\nVersion: 1.0\n")
    (package / "entry_points.txt").write_text(ENTRY_POINTS)
    monkeypatch.syspath_prepend(tmp_path)
    return Registry("table", dict, "dict", "test.dicts", {"ordered": "collections:OrderedDict"})


def test_a_built_in_name_wins_without_a_scan_of_entry_points(registry, monkeypatch):
    monkeypatch.delattr(importlib.metadata, "entry_points")
    assert registry.load("ordered") is OrderedDict


def test_another_packages_class_is_found(registry):
    assert registry.names() == ["ordered", "counter", "broken", "queue"]
    assert registry.installed()["counter"] == ("collections:Counter", "more-dicts")
    assert registry.load("counter") is Counter


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("countre", r"unknown table 'countre'\. Did you mean 'counter'\?"),
        ("broken", r"the table 'broken' \(no_such_module:Dict\) fails to import: ModuleNotFoundError"),
        ("queue", r"the table 'queue' \(collections:deque\) is not a dict"),
    ],
)
def test_a_name_that_gives_no_subclass_is_refused(registry, name, message):
    with pytest.raises(WeightsmithError, match=message):
        registry.load(name)
