"""Compositions are kept, and are made again exactly when something that they read has changed."""

import pytest

from weightsmith.engine.project.project import Project
from weightsmith.errors import WeightsmithError


@pytest.fixture
def composed(project, monkeypatch):
    """Plans the given tasks, and says which recipes had to be composed for that."""
    project.write("conf/config.yaml", "project: {vars: {dtype: float16}}")
    project.recipe("plain", "source: {path: a}\nartifacts: {x: {format: torch}}")
    project.recipe("preset", "defaults: [{artifacts: [half]}, _self_]\nsource: {path: a}")
    project.recipe(
        "setting", "source: {path: a}\nartifacts: {x: {format: torch, dtype: '${project.vars.dtype}'}}"
    )
    project.recipe("variable", "source: {path: '${oc.env:CHECKPOINT,a}'}\nartifacts: {x: {format: torch}}")
    calls = []
    compose = Project.compose
    monkeypatch.setattr(
        Project, "compose", lambda self, stem, reads: calls.append(stem) or compose(self, stem, reads)
    )

    def plan(*overrides, tasks=("*",)):
        calls.clear()
        Project(project.root, overrides).select(tasks)
        return list(calls)

    return plan


def test_one_recipe_is_composed_alone_and_once(composed):
    assert composed(tasks=["preset:half"]) == ["preset"]
    assert composed() == ["plain", "setting", "variable"]
    assert composed() == []


def test_only_the_readers_of_a_change_are_composed_again(project, composed, monkeypatch):
    composed()
    assert composed("project.artifacts_dir=out", "project.vars.other=1") == []
    assert composed("plain.seed=1") == ["plain"]
    assert composed() == []
    project.write("conf/artifacts/half.yaml", "half: {format: safetensors}")
    assert composed() == ["preset"]
    monkeypatch.setenv("CHECKPOINT", "b")
    assert composed() == ["variable"]
    assert composed("project.vars.dtype=bfloat16") == ["setting"]


def test_recipes_with_the_same_defaults_each_follow_the_presets_but_not_each_other(project, composed):
    project.write("conf/artifacts/half.yaml", "defaults: [bf16]")
    project.recipe("twin", "defaults: [{artifacts: [half]}, _self_]\nsource: {path: b}")
    composed()
    project.recipe("preset", "defaults: [{artifacts: [half]}, _self_]\nsource: {path: c}")
    assert composed() == ["preset"]
    project.write("conf/artifacts/bf16.yaml", "bf16: {format: safetensors}")
    assert composed() == ["preset", "twin"]
    (twin,) = Project(project.root, []).recipes_named("twin")
    assert [(plan.job.format, plan.job.spec.source.path) for plan in twin.plans.values()] == [
        ("safetensors", "b")
    ]


def test_an_unknown_resolver_is_asked_every_time(project, composed):
    from omegaconf import OmegaConf

    OmegaConf.register_new_resolver("newest", lambda: "a", replace=True)
    project.recipe("plain", "source: {path: '${newest:}'}\nartifacts: {x: {format: torch}}")
    composed()
    assert composed() == ["plain"]


@pytest.mark.parametrize("folder", [".", "..", "recipes", ".weightsmith/out"])
def test_the_artifacts_folder_cannot_hold_the_project(project, folder):
    with pytest.raises(WeightsmithError, match="the project's own files"):
        _ = Project(project.root, [f"project.artifacts_dir={folder}"]).artifacts_dir
