"""One digest stands for all of our own code."""

import shutil

import pytest

from weightsmith.engine.project import own_code
from weightsmith.engine.project.own_code import digest_own_code, stamp_own_files


@pytest.fixture
def copy(tmp_path, monkeypatch):
    """A copy of the package that is digested in its place, and the digest of the original."""
    original = digest_own_code()
    ignored = shutil.ignore_patterns("__pycache__")
    package = shutil.copytree(own_code._PACKAGE, tmp_path / "weightsmith", ignore=ignored)
    monkeypatch.setattr(own_code, "_PACKAGE", str(package))
    return package, original


def test_the_place_line_ends_and_bytecode_do_not_count(copy):
    package, original = copy
    module = package / "errors.py"
    module.write_bytes(module.read_bytes().replace(b"\r\n", b"\n").replace(b"\n", b"\r\n"))
    stamps = stamp_own_files()
    (package / "__pycache__").mkdir()
    (package / "__pycache__/errors.pyc").write_bytes(b"bytecode")
    assert digest_own_code() == original and stamp_own_files() == stamps


def test_an_edit_to_any_module_changes_the_digest_and_the_stamps(copy):
    package, original = copy
    stamps = stamp_own_files()
    with open(package / "storage/stamps.py", "a") as file:
        file.write("# An edit.\n")
    assert digest_own_code() != original and stamp_own_files() != stamps
