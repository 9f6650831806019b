"""The hooks rely on names in Python, in libraries and in Weightsmith. These tests fail if one has moved."""

import ast
import importlib.util
import os
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path
from types import ModuleType

import pytest

from weightsmith.tracking.hooks import callers
from weightsmith.tracking.hooks.imports import BOOTSTRAP_FUNCTIONS
from weightsmith.tracking.hooks.journal import JOURNAL
from weightsmith.tracking.hooks.readers import READERS, ReaderHooks
from weightsmith.tracking.startup import launch

NAMES = [(calls, f"{calls.module}.{path}") for calls in READERS for path in calls.names.split()]
# Only OpenCV's contrib builds have it from version 5 on.
MAY_BE_MISSING = {"cv2.CascadeClassifier"}


def run_tracked(code, folder, python_path=None):
    """Run code in a tracked child Python. Returns what it printed, and its events."""
    journal = folder / "journal"
    journal.touch()
    python_path = launch.with_startup(python_path or os.environ.get("PYTHONPATH"))
    environment = os.environ | {JOURNAL: str(journal), "PYTHONPATH": python_path}
    run = subprocess.run(
        [sys.executable, "-c", code], env=environment, cwd=folder, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    return run.stdout, [ast.literal_eval(line) for line in journal.read_text().splitlines()]


def untracked(events):
    return [name for kind, name, _ in events if kind == "untracked"]


@cache
def is_installed(module):
    return importlib.util.find_spec(module.partition(".")[0]) is not None


@pytest.fixture(scope="module")
def installed_readers(tmp_path_factory):
    """After importing every installed library: what is wrapped, the libraries' versions, and the events."""
    modules = sorted({calls.public_module for calls in READERS if is_installed(calls.module)})
    code = f"""
import sys, {", ".join(modules)}
[hooks] = [finder for finder in sys.meta_path if type(finder).__name__ == "ImportHooks"]
libraries = [name.partition(".")[0] for name in {modules}]
versions = {{name: str(getattr(sys.modules[name], "__version__", "")) for name in libraries}}
print((hooks._readers.wrapped, versions))
"""
    printed, events = run_tracked(code, tmp_path_factory.mktemp("readers"))
    return *ast.literal_eval(printed), events


@pytest.mark.parametrize(("calls", "name"), NAMES, ids=[name for _, name in NAMES])
def test_each_native_reader_is_wrapped(installed_readers, calls, name):
    if not is_installed(calls.module):
        pytest.skip("the library is not installed")
    wrapped, versions, _ = installed_readers
    version = versions[name.partition(".")[0]] or None
    is_expected = calls._replace(is_optional=name in MAY_BE_MISSING).is_expected_in(version)
    assert name in wrapped or not is_expected


def test_no_installed_library_is_reported_as_untracked(installed_readers):
    assert untracked(installed_readers[2]) == []


def complaints_about(monkeypatch, name, **members):
    """What the hooks report when a stand-in for a library is imported."""
    module = ModuleType(name)
    vars(module).update(members)
    monkeypatch.setitem(sys.modules, name, module)
    events = []
    ReaderHooks(lambda *event: events.append(event[:3]), files=None).wrap_module(name, module)
    return untracked(events)


@pytest.mark.parametrize(
    ("version", "expected"), [("2.8.0", ["torchaudio.info in torchaudio 2.8.0"]), ("2.9.0+cpu", [])]
)
def test_a_reader_may_be_missing_only_in_the_versions_that_lack_it(monkeypatch, version, expected):
    assert (
        complaints_about(monkeypatch, "torchaudio", __version__=version, load=print, save=print) == expected
    )


def test_an_inner_module_that_has_moved_is_reported(monkeypatch):
    [complaint] = complaints_about(monkeypatch, "torchvision", __version__="9.0")
    assert "torchvision.io.image.read_file" in complaint and complaint.endswith("in torchvision 9.0")


def test_an_optional_reader_that_cannot_be_wrapped_is_reported(monkeypatch):
    required = dict.fromkeys(["imread", "imreadmulti", "imwrite", "imwritemulti", "FileStorage"], print)
    assert complaints_about(monkeypatch, "cv2", __version__="9.0", **required) == []
    complaints = complaints_about(monkeypatch, "cv2", __version__="9.0", VideoCapture=int, **required)
    assert complaints == ["cv2.VideoCapture in cv2 9.0"]


def test_a_module_of_the_users_may_have_a_librarys_name(monkeypatch, tmp_path):
    assert complaints_about(monkeypatch, "tokenizers", __file__=str(tmp_path / "tokenizers.py")) == []


@pytest.mark.parametrize("name", BOOTSTRAP_FUNCTIONS)
def test_python_still_imports_through_the_private_function(monkeypatch, name):
    bootstrap = sys.modules["importlib._bootstrap"]
    original = getattr(bootstrap, name)
    calls = []

    def counted(*arguments):
        calls.append(arguments)
        return original(*arguments)

    monkeypatch.delitem(sys.modules, "colorsys", raising=False)
    monkeypatch.setattr(bootstrap, name, counted)
    importlib.import_module("colorsys")
    assert calls


def test_a_python_without_such_a_function_is_reported(tmp_path):
    # The hooks are installed after the installation's own sitecustomize has run.
    (tmp_path / "sitecustomize.py").write_text(
        "import importlib.machinery, importlib.util, sys, types\n"
        "sys.modules['importlib._bootstrap'] = types.ModuleType('moved')"
    )
    _, events = run_tracked("pass", tmp_path, python_path=str(tmp_path))
    [complaint] = untracked(events)
    assert complaint.startswith("importlib._bootstrap._load_unlocked in Python 3.")


def test_a_python_in_which_the_hooks_cannot_be_installed_is_reported(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys\ndel sys.addaudithook")
    _, events = run_tracked("pass", tmp_path, python_path=str(tmp_path))
    [complaint] = untracked(events)
    assert complaint.startswith("Python 3.")


# Only some installations have the two that are left out.
MODULE_NAMES = {
    *callers.ACTING_FOR_USER,
    *callers.PUBLIC_API,
    *callers.HANDING_ON,
    *callers.IMPORT_SYSTEM,
    *callers.HOUSEKEEPING,
} - {"importlib_metadata", "pkg_resources"}


@pytest.mark.parametrize("name", sorted(MODULE_NAMES))
def test_each_module_that_is_named_as_text_exists(name):
    assert name in sys.modules or importlib.util.find_spec(name)


def test_rmtree_still_works_in_the_helpers_that_are_named():
    assert any(name.startswith(callers.RMTREE_HELPERS) for name in vars(shutil))


def test_resolving_a_path_is_not_taken_for_reading_it(tmp_path):
    (tmp_path / "a.txt").touch()
    _, events = run_tracked("import os; os.path.realpath('a.txt')", tmp_path)
    assert str(tmp_path / "a.txt") not in [name for _, name, _ in events]


def test_the_hooks_need_only_the_standard_library_and_python_3_9():
    for file in Path(callers.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(file.read_text(), feature_version=(3, 9))):
            if isinstance(node, ast.Import):
                assert {alias.name.partition(".")[0] for alias in node.names} <= sys.stdlib_module_names
            elif isinstance(node, ast.ImportFrom) and not node.level:
                assert node.module.partition(".")[0] in sys.stdlib_module_names
