"""`project.toolchains` and `weightsmith formats`, with a small runtime from another package."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.toolchains.pythons import bare_python, site_packages

FORMAT = """
    from weightsmith.plugin import RuntimeFormat

    class Affine(RuntimeFormat):
        suffix = ".affine"
        requires = ("tiny",)

        def export(self, graph, path, tools):
            weight, bias = (each.detach() for each in graph.module.parameters())
            tools.call("affine_tools:write", path=path, weight=weight, bias=bias)

        def load(self, path, tools):
            return tools.serve("affine_tools:load", path=path)
"""
TOOLS = """
    def write(path, weight, bias):
        import numpy, tiny
        with open(path, "wb") as file:
            numpy.save(file, numpy.c_[weight, bias])

    def load(path):
        import numpy
        matrix = numpy.load(path)
        return lambda inputs: inputs["x"] @ matrix[:, :-1].T + matrix[:, -1]
"""


@pytest.fixture
def project(project, monkeypatch):
    project.write("plugin/affine.py", FORMAT)
    project.write("plugin/affine_tools.py", TOOLS)
    project.write("plugin/affine-1.dist-info/METADATA", "Name: affine\nVersion: 1\n")
    project.write(
        "plugin/affine-1.dist-info/entry_points.txt", "[weightsmith.formats]\naffine = affine:Affine\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(project / "plugin"))
    project.recipe(
        "net",
        """
        source: model
        model: {_target_: torch.nn.Linear, in_features: 3, out_features: 2}
        inputs: {x: {shape: [1, 3]}}
        artifacts: {small: {format: affine}}
        """,
    )
    return project


def environment(folder, version="1.0", code=""):
    """Its `start` notes each start in `starts`."""
    python = bare_python(folder, Path(np.__file__).parents[1])
    (folder / "start").write_text(f'#!/bin/sh\necho >> "{folder}/starts"\nexec "{python}" "$@"\n')
    (folder / "start").chmod(0o755)
    install(folder, version, code)


def install(folder, version, code=""):
    for old in site_packages(folder).glob("tiny-*"):
        shutil.rmtree(old)
    if version:
        (site_packages(folder) / f"tiny-{version}.dist-info").mkdir()
        (site_packages(folder) / "tiny.py").write_text(code)


@pytest.mark.slow
def test_its_versions_count_and_its_path_does_not(project, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    environment(first), environment(second)
    project.write("conf/config.yaml", f"project: {{toolchains: {{affine: {first}/start}}}}")
    assert project.doit().outcomes == {"net:small": "built"}
    assert project.manifest("net:small")["libraries"]["tiny"] == "1.0"
    published, starts = project.artifacts(), (first / "starts").read_text()
    assert not any(str(first).encode() in content for content in published.values())

    assert project.doit().outcomes == {}
    project.append("recipes/net.yaml", "# A comment, so that it is planned again.\n")
    assert project.doit().outcomes == {}
    assert (first / "starts").read_text() == starts
    assert project.doit("project.toolchains.affine=../second").outcomes == {}

    install(first, "2.0", "import os; print('out of luck'); os.abort()")
    assert "tiny 1.0 → 2.0" in project.weightsmith("status").output
    output = project.doit(ok=False).output
    assert "project.toolchains.affine" in output and "SIGABRT" in output and "out of luck" in output
    install(first, None)
    assert f"lacks tiny. Run: {first}/start -m pip install tiny" in project.doit(ok=False).output
    assert "can't be started" in project.doit("project.toolchains.affine=nowhere/python", ok=False).output
    assert project.artifacts() == published

    project.doit("release", "release.version=1", f"project.toolchains.affine={second}")
    assert not any(str(second).encode() in f.read_bytes() for f in (project / "releases").rglob("*.*"))
    output = project.weightsmith("reproduce", "releases/1", f"project.toolchains.affine={second}").output
    assert "reproduced: 1 identical" in output and "note" not in output


def test_a_missing_toolchain_says_how_to_get_it(project):
    output = project.doit(ok=False).output
    assert "format affine needs tiny" in output and "pip install tiny" in output


@pytest.mark.parametrize(
    ("name", "hint"), [("litrt", "Did you mean 'litert'"), ("onnx", "runs in a toolchain")]
)
def test_only_a_format_with_tools_has_one(project, name, hint):
    assert hint in project.doit(f"+project.toolchains.{name}=python", ok=False).output


def test_formats_lists_what_is_usable_and_how_to_get_the_rest(project, tmp_path):
    def listed(*overrides, cwd=None):
        output = project.weightsmith("formats", "--json", *overrides, cwd=cwd).output
        return {each["name"]: each for each in json.loads(output)}

    outside = listed(cwd=tmp_path)
    assert outside["onnx"]["usable"] and outside["transformers"]["type"] == "kind"
    assert (outside["affine"]["usable"], outside["affine"]["remedy"]) == (False, "pip install tiny")
    environment(tmp_path / "env")
    project.write("conf/config.yaml", "project: {toolchains: {affine: ../env, ncnn: ../env, litert: gone}}")
    inside = listed()
    assert inside["affine"]["usable"] and inside["affine"]["versions"] == {"tiny": "1.0"}
    assert inside["ncnn"]["remedy"] == f"{tmp_path}/env/bin/python -m pip install ncnn pnnx"
    assert "is not a Python that starts" in inside["litert"]["remedy"]
    assert "affine usable tiny 1.0" in " ".join(project.weightsmith("formats").output.split())


def test_planning_imports_no_toolchain(project):
    project.append(
        "recipes/net.yaml", "defaults: [{artifacts: [openvino, executorch, ncnn, litert]}, _self_]"
    )
    code = """
import pathlib, sys
from weightsmith.engine.project.project import Project
assert len(Project(pathlib.Path.cwd()).default_plans()) == 5
print({"torch", "openvino", "executorch", "ncnn", "pnnx", "litert_torch", "flatbuffers"} & set(sys.modules))
"""
    assert project.run("python", "-c", code).output.strip() == "set()"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("{format: litert, dynamic: [batch]}", "every size is fixed"),
        ("{format: openvino, dtype: bfloat16}", "takes float32 or float16"),
        ("{format: ncnn, dtype: float16, keep_dtype: [bias]}", "keep_dtype can't be used here"),
        ("{format: openvino, from: onnx, dynamic: false}", "is an ONNX graph already"),
        ("{format: ncnn, from: onnx}", "can't give them back"),
    ],
)
def test_keys_that_a_runtime_would_ignore_are_refused(project, keys, message):
    arguments = ("+net.artifacts.onnx={format: onnx}", f"+net.artifacts.other={keys}")
    assert message in project.weightsmith("status", *arguments, ok=False).output
