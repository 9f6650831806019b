"""The digest of our own code follows what is really imported."""

import shutil
import subprocess
import sys
from pathlib import Path

import grimp
import pytest

import weightsmith
from weightsmith.engine.project.own_code import code_digest, reachable
from weightsmith.formats.registry import BUILT_IN


@pytest.mark.parametrize("location", BUILT_IN.values())
def test_it_finds_the_modules_that_import_linter_does(location):
    module = location.partition(":")[0]
    graph = grimp.build_graph("weightsmith", cache_dir=None)
    expected = {module, *graph.find_upstream_modules(module)}
    # `from package import module` also runs the package's own file, which import-linter leaves out.
    found = {name for name in reachable((module,)) if name in expected or not graph.find_children(name)}
    assert found == expected


def test_a_missing_module_is_an_error():
    with pytest.raises(ModuleNotFoundError, match=r"weightsmith\.formats\.gone is missing"):
        code_digest(("weightsmith.formats.gone",))


def test_an_edit_changes_the_digest_of_those_that_import_it(tmp_path):
    package = shutil.copytree(Path(weightsmith.__file__).parent, tmp_path / "weightsmith")
    script = (
        f"from {code_digest.__module__} import code_digest\n"
        "print(*(code_digest((f'weightsmith.formats.{name}',)) for name in ('bins', 'sparse')))"
    )

    def digests():
        return subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path).split()

    bins, sparse = digests()
    with open(package / "formats/sparse.py", "a") as file:
        file.write("# An edit.\n")
    assert [now == was for now, was in zip(digests(), (bins, sparse), strict=True)] == [True, False]
    with open(package / "storage/flat_names.py", "a") as file:
        file.write("# An edit.\n")
    assert digests()[0] != bins
