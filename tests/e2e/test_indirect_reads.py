"""Roundabout ways to a file: each must name it when it changes, and leave a second doit nothing to do."""

import sqlite3

import numpy as np
import onnx
import pytest

from tests.e2e.test_command_reads import script
from tests.e2e.test_reads import reasons

IMPORTS = "import glob, linecache, os, pathlib, sqlite3, sys, tempfile\n"
READ = "open('raw/a.txt').read()"
WAYS = {
    "temporary files": f"tempfile.NamedTemporaryFile(dir='.'), tempfile.TemporaryFile(dir='raw'), {READ}",
    "linecache": "linecache.getline('raw/a.txt', 1)",
    "own link": "os.symlink(os.path.abspath('raw'), to := tempfile.mkdtemp() + '/l'), open(to + '/a.txt')",
    "own hard link": "os.link('raw/a.txt', 'b.txt'), open('b.txt'), os.remove('b.txt')",
    "the size of an entry": "max(os.scandir('raw'), key=lambda entry: entry.stat().st_size)",
    "lstat": "os.lstat('raw/a.txt').st_size",
    "a vocabulary": "__import__('tokenizers').models.WordPiece('raw/a.txt')",
}


def assert_followed(project, change, reason):
    project.doit()
    assert project.doit().outcomes == {}
    change()
    assert reasons(project) == {"net:out": reason}


@pytest.mark.parametrize("way", WAYS)
def test_a_file_is_followed(project, way):
    project.write("raw/a.txt", "one\n")
    script(project, IMPORTS + WAYS[way])
    assert_followed(project, lambda: project.write("raw/a.txt", "three\n"), "raw/a.txt changed")


def test_a_glob_that_ends_in_a_plain_name(project):
    project.write("runs/a/best.pt", "")
    project.write("runs/b/last.pt", "")
    script(project, IMPORTS + "glob.glob('runs/*/best.pt')")
    assert_followed(project, lambda: project.write("runs/b/best.pt", ""), "runs/b/best.pt appeared")


def test_a_listing_of_what_stands_beside_the_input(project):
    script(project, IMPORTS + "list(pathlib.Path(sys.argv[1]).parent.glob('*.json'))", "{input}")
    assert_followed(project, lambda: project.write("config.json", "{}"), "config.json appeared")


def test_a_database_that_is_opened_by_its_uri(project):
    def execute(statement):
        sqlite3.connect(project / "my labels.db").executescript(statement).connection.close()

    execute("create table t (a)")
    script(project, IMPORTS + "sqlite3.connect('file:my%20labels.db?mode=ro', uri=True)")
    assert_followed(project, lambda: execute("insert into t values (1)"), "my labels.db changed")


@pytest.mark.parametrize(
    ("reader", "data"), [("onnx.load", "a.data"), ("onnxruntime.InferenceSession", "long" * 40)]
)
def test_the_external_data_of_an_onnx_file(project, reader, data):
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["" : 18]> g () => (float[2] y) { y = Abs(w) }'
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(2, "f4"), "w"))
    onnx.save(model, project / "a.onnx", save_as_external_data=True, location=data, size_threshold=0)
    script(project, f"import {reader.partition('.')[0]}\n{reader}('a.onnx')")
    assert_followed(project, lambda: np.zeros(2, "f4").tofile(project / data), f"{data} changed")


def test_a_warning_does_not_make_its_source_file_count(project):
    project.write("other.py", "pass\n")
    script(project, "import warnings\nwarnings.warn_explicit('old', UserWarning, 'other.py', 1)")
    project.doit()
    project.write("other.py", "pass  # Changed.\n")
    assert reasons(project) == {}
