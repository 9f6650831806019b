"""Exports of a model with components: keeping a graph that hasn't changed, and running all together."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec.structs import replace

from weightsmith.checks.plan import CheckPlan, Comparison, Split
from weightsmith.formats.base import Details
from weightsmith.models.kinds.base import NoSignatureError, Opened
from weightsmith.models.kinds.components import WHOLE, ComponentKind
from weightsmith.pipeline.artifact import Artifact, ArtifactGraph, has_components
from weightsmith.schema.model import RUN_KEYS
from weightsmith.storage.digests import digest_json

if TYPE_CHECKING:
    from weightsmith.models.inputs import Tensors
    from weightsmith.models.runner import Runner

# The name of the whole run among the graphs of an artifact's checks.
TOGETHER = "all components"


class _WrongSizeError(BaseException):
    """The whole model calls a graph at a size that its file is not for. No model's code must catch this."""


def write_graph(artifact: Artifact, graph: ArtifactGraph, folder: Path) -> Details:
    """Write one graph's file into the artifact's folder, or keep the published one."""

    def write() -> Details:
        path = graph.path_in(folder)
        path.parent.mkdir(exist_ok=True)
        return graph.format.write(graph.materials, path) or {}

    component = None
    if has_components(artifact.job):
        component = _kind(artifact).component_of(graph.format.job.spec.call)
    if component is None:
        return write()
    return artifact.materials.write_part(graph.name, component, _condition(graph), write, folder)


def graphs_to_run_together(artifact: Artifact) -> list[ArtifactGraph]:
    """The artifact's graphs, if they are the kind's own, and so can take their components' places."""
    if not (artifact.is_folder and has_components(artifact.job)):
        return []
    try:
        signature = artifact.materials.session().signature()
    except NoSignatureError:
        return []
    assert isinstance(signature, dict)
    for graph in artifact.graphs:
        spec, own = graph.format.job.spec, signature.get(graph.name)
        if own is None or (spec.call, list(spec.inputs)) != (own.call, list(own.inputs)):
            return []
        if list(spec.outputs) != list(own.outputs):
            return []
    return artifact.graphs


def compare_together(
    artifact: Artifact, folder: Path, details: Details, split: Split | None
) -> Comparison | str:
    """Run the whole model with the graphs in place of its components. Returns text if it can't be run so."""
    from weightsmith.checks.graphs import role_of
    from weightsmith.checks.inputs import TestInputs
    from weightsmith.checks.outputs import compare_outputs
    from weightsmith.models.runner import ModelRunner
    from weightsmith.models.tensor_store import TensorStore

    materials, session = artifact.materials, artifact.materials.session()
    signature = session.signature()
    assert isinstance(signature, dict)
    spec = replace(artifact.job.spec, graphs={}, **msgspec.structs.asdict(signature[WHOLE]))
    model = ModelRunner(session, spec, materials.root)
    graphs = artifact.graphs
    plans = [
        each.format.check_plan(each.materials, each.path_in(folder), each.details_in(details))
        for each in graphs
    ]
    precisions = frozenset().union(*(plan.precisions for plan in plans))
    plan = CheckPlan(
        artifact.format.options.check, is_lossy=artifact.format.is_lossy(), precisions=precisions
    )

    @contextmanager
    def open_artifact() -> Iterator[Runner]:
        with ExitStack() as stack:
            runners = {}
            for graph in graphs:
                opening = graph.format.runner(
                    graph.materials, graph.path_in(folder), graph.details_in(details)
                )
                runners[graph.name] = _at_its_sizes(graph, stack.enter_context(opening))
            load = partial(_kind(artifact).with_graphs, runners)
            instance = stack.enter_context(session.with_loader(lambda: Opened(load()), prepared=False))
            yield model.with_instance(instance).run

    materials.progress("running the components together")
    role = role_of(WHOLE, spec, plan, split, TensorStore())
    advice = ""
    if split is None and artifact.format.search_space():
        advice = f"`weightsmith tune {artifact.job.task} --for size` looks for options that pass."
    try:
        comparison = compare_outputs(TestInputs(model, None, {}), open_artifact, plan, role, advice)
    except _WrongSizeError as error:
        return str(error)
    if comparison.failure is not None:
        return dataclasses.replace(comparison, failure=f"with its components together, {comparison.failure}")
    return comparison


def _at_its_sizes(graph: ArtifactGraph, run: Runner) -> Runner:
    from weightsmith.checks.steps import dims_of, takes
    from weightsmith.models.inputs import Case

    model = graph.materials.model()
    example = model.example().dims

    def run_if_it_fits(inputs: Tensors) -> Tensors:
        dims = dims_of(model, example, inputs)
        if not takes(model, graph.format.dynamic_dims(), dims):
            raise _WrongSizeError(
                f"it calls '{graph.name}'{Case(dims, {}).label}, which the file doesn't take"
            )
        return run({name: inputs[name] for name in model.tensors})

    return run_if_it_fits


def _condition(graph: ArtifactGraph) -> str:
    """A digest of the graph's signature, and of its samples where their values calibrate the file.

    Both may come from other components.
    """
    job = graph.format.job
    facts: list[Any] = [msgspec.to_builtins(getattr(job.spec, key)) for key in RUN_KEYS]
    is_calibrated = job.options.get("dtype") or job.options.get("quantize")
    if is_calibrated and graph.format.uses().inputs:
        model = graph.materials.model()
        count = model.inputs.batches.count if model.inputs.batches else 0
        facts += [model.key(model.inputs.case(model.example().dims, rows=[row])) for row in range(count)]
    return digest_json(facts)


def _kind(artifact: Artifact) -> ComponentKind[Any]:
    kind = artifact.materials.kind()
    assert isinstance(kind, ComponentKind)
    return kind
