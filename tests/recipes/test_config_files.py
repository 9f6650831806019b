import codecs

import pytest

from weightsmith.errors import WeightsmithError
from weightsmith.recipes.config_files import read_yaml
from weightsmith.schema.scalars import infer_types
from weightsmith.tracking.facts import MOST_CONFIG_BYTES

CLEAN = "# @package _global_\nsource:\n  path: 模型 v2.ckpt\nartifacts:\n  half:\n    drop: [a, b]\n"
DATA = {"source": {"path": "模型 v2.ckpt"}, "artifacts": {"half": {"drop": ["a", "b"]}}}


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"),
        codecs.BOM_UTF8 + CLEAN.replace("\n", "\r\n").encode(),
        f"# a comment\n---\n{CLEAN}...\n".encode(),
        f"{CLEAN}---\n".encode(),
    ],
)
def test_files_as_people_save_them_read_the_same(content):
    file = read_yaml(content, "r.yaml")
    assert (file.data, file.package) == (DATA, "_global_")


def test_anchors_and_merges():
    file = read_yaml(b"a: &base {x: 1, y: 2}\nb: {<<: *base, y: 3}\n", "r.yaml")
    assert file.data["b"] == {"x": 1, "y": 3}


def test_untyped_values_read_as_yaml_but_keep_what_a_number_would_lose():
    text = (
        b"{a: 1e-3, b: no, c: 0123456, d: 2:4, e: '1', f: 0.10, g: 1_000, h: ~, 3: x, on: y, i: 2024-01-02}"
    )
    assert infer_types(read_yaml(text, "r.yaml").data) == {
        "a": 0.001, "b": False, "c": "0123456", "d": "2:4", "e": "1", "f": 0.1, "g": 1000, "h": None,
        3: "x", "on": "y", "i": "2024-01-02",
    }  # fmt: skip


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("path: café.ckpt".encode("cp1252"), "line 1: the file is not UTF-8"),
        ("a: 1\r\n# café\r\n".encode("cp1252"), "line 2: the file is not UTF-8. Save it as UTF-8"),
        (CLEAN.encode("utf-16-le"), r"line \d: .*Save it as UTF-8"),
        (CLEAN.encode("utf-32"), "line 1: not a text file in UTF-8.*Save it as UTF-8"),
        (CLEAN.encode() + b"\x1a", "line 7: .*U\\+001A"),
        (b"a:\n  b: 1\nc:\n\td: 2\n", "line 4: .*Replace the file's tabs with spaces"),
        (CLEAN.replace("  ", "\t").encode("utf-16"), "line 3: .*Replace the file's tabs with spaces"),
        (b"a: 1\nb:\t2\n", "line 2: .*Replace the file's tabs with spaces"),
        (b"a: [1,\r", "line 2: not valid YAML"),
        (b"a: 1\nb: 2\na: 3\n", "line 3: the key 'a' appears twice"),
        (b"a: 1\n---\nb: 2\n", "2 YAML documents"),
        (b"drop: [*.bias]\n", "Put a glob that starts with \\* in quotes"),
        (b"source: {path: ${a}}\n", "in quotes"),
        ("a:\n\u00a0\u00a0b: 1\n".encode(), "no-break space"),
        ("a: “x”\n".encode(), "typographic quotes"),
        (b"a: !!python/object/apply:os.getcwd []\n", "is not supported"),
        (b"- a\n", "must be a mapping"),
        (b"a: &a [*a]\n", "cycle"),
        (b"a: " + b"[" * 5000, "levels deep"),
        (b"#" * (MOST_CONFIG_BYTES + 1), "larger than"),
        (b"PK\x03\x04\x00\x01", "not a text file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_names_the_file_and_the_cause(content, cause):
    with pytest.raises(WeightsmithError, match=rf"^r\.yaml.*{cause}"):
        read_yaml(content, "r.yaml")
