"""Checking a written artifact: its format's own check, its size, and its outputs against the model's."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from weightsmith.checks.plan import Comparison, Split
from weightsmith.errors import CheckError
from weightsmith.findings import Finding, as_check_results, first_of_each_code, refusal
from weightsmith.formats.base import Details
from weightsmith.models.kinds.base import NoSignatureError
from weightsmith.pipeline.artifact import Artifact, ArtifactGraph
from weightsmith.pipeline.components import TOGETHER, compare_together, graphs_to_run_together
from weightsmith.pipeline.source_findings import inherited_failures, source_findings
from weightsmith.pipeline.write import Written
from weightsmith.schema.signature import in_running_order
from weightsmith.text import format_size

if TYPE_CHECKING:
    from weightsmith.checks.measures import Measurements
    from weightsmith.models.tensor_store import TensorStore


@dataclass(frozen=True)
class CheckResult:
    """What the checks of one artifact found."""

    # Why the artifact fails. None if it passes.
    failure: str | None
    # The figures of each check, by the check's name. Empty if it fails.
    figures: Details
    # One for each graph that was run, also if the artifact fails.
    measurements: tuple[Measurements, ...]
    findings: tuple[Finding, ...]
    # The codes of the findings that the recipe accepts.
    accept: tuple[str, ...]

    def results(self) -> Details:
        """The figures and the findings, as manifests and the cache keep them.

        Raises CheckError if the artifact fails.
        """
        if self.failure is not None:
            raise CheckError(self.failure)
        return self.figures | as_check_results(self.findings, self.accept)


def check_artifact(artifact: Artifact, written: Written, split: Split | None = None) -> CheckResult:
    """Run every check on the files of a resolved job. With `split`, only those samples are used."""
    artifact.materials.progress("checking")
    comparisons: dict[str, Comparison] = {}
    try:
        figures = _check_files(artifact, written)
        if not artifact.format.options.check.run:
            figures |= _read_back_only(artifact, written)
        elif _is_compared(artifact):
            with artifact.materials.session().checking():
                _check_source(artifact)
                comparisons = _compare_graphs(artifact, written, split)
        elif artifact.job.spec.has_model and artifact.format.can_run():
            with artifact.materials.session().checking():
                _check_source(artifact)
                figures |= _check_fit(artifact)
        failures = [each.failure for each in comparisons.values() if each.failure is not None]
    except CheckError as error:
        failures = [str(error)]

    reported = first_of_each_code([*written.findings, *artifact.materials.take_findings()])
    findings = (*source_findings(artifact), *reported)
    measurements = tuple(each.measurements for each in comparisons.values() if each.measurements)
    accept = tuple(artifact.format.options.check.accept)
    failure = failures[0] if failures else refusal(findings, accept)
    if failure is not None:
        return CheckResult(failure, {}, measurements, findings, accept)
    # These were accepted where they were found.
    findings += tuple(inherited_failures(artifact, findings))
    return CheckResult(None, figures | _merged_figures(artifact, comparisons), measurements, findings, accept)


def _check_files(artifact: Artifact, written: Written) -> Details:
    """The checks that need no model. The files of a folder of graphs are checked with their outputs."""
    figures: Details = {}
    if not artifact.is_folder:
        path = written.folder / artifact.job.file
        figures |= artifact.format.check(artifact.materials, path, written.details) or {}
    limit = artifact.format.options.check.max_size
    if limit is not None:
        figures["max_size"] = _check_size(written.folder, limit)
    return figures


def _check_size(folder: Path, limit: int) -> Details:
    size = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
    if size > limit:
        raise CheckError(f"it takes {format_size(size)} ({size} bytes), over check.max_size ({limit} bytes)")
    return {"size": size, "limit": limit}


def _read_back_only(artifact: Artifact, written: Written) -> Details:
    """For `check.run: false`. A folder's graphs are otherwise read back along with their outputs."""
    if artifact.is_folder:
        for graph in artifact.graphs:
            with graph.labelling_errors():
                path = graph.path_in(written.folder / artifact.job.file)
                graph.format.check(graph.materials, path, graph.details_in(written.details))
    return {"not_run": {"key": "check.run"}}


def _is_compared(artifact: Artifact) -> bool:
    """Whether the artifact and the source model can both be run."""
    spec, format_ = artifact.job.spec, artifact.format
    return spec.has_model and format_.can_run() and (spec.runnable or format_.compares_by_itself)


def _check_source(artifact: Artifact) -> None:
    """The model that artifacts are compared with must be the one that its own libraries make."""
    from weightsmith.checks.source import library_findings

    materials, spec = artifact.materials, artifact.job.spec
    if spec.source != "model":
        for finding in library_findings(materials.session(), materials.source(), spec, materials.root):
            materials.report(finding)


def _check_fit(artifact: Artifact) -> Details:
    """Without inputs nothing can be run, but the source must still load into the model."""
    session = artifact.materials.session()
    if artifact.job.spec.kind:
        try:
            session.signature()
        except NoSignatureError as error:
            artifact.materials.warn("not-run", f"its outputs were not compared: {error}")
    _report_doubts(artifact)
    return {"fits_model": {"tensors": len(session.as_loaded().state_dict())}}


def _report_doubts(artifact: Artifact) -> None:
    """The reference is the model that the recipe makes, which may not be the one that was trained."""
    from weightsmith.checks.reference import doubts_about_reference

    materials, spec = artifact.materials, artifact.job.spec
    source = None if spec.source == "model" else materials.source()
    graphs = [graph.materials.test_inputs(None) for graph in artifact.graphs] if spec.runnable else []
    is_graph = artifact.format.layout().is_graph
    for finding in doubts_about_reference(materials.session(), graphs, source, is_graph):
        materials.report(finding)


def _compare_graphs(artifact: Artifact, written: Written, split: Split | None) -> dict[str, Comparison]:
    """Compare each graph with the source model, until one fails."""
    if artifact.format.compares_by_itself:
        path = written.folder / artifact.job.file
        plan = artifact.format.check_plan(artifact.materials, path, written.details)
        if plan.compare is None:
            # The format's `check` has done the comparing.
            return {}
        return {"": plan.compare(split)}

    from weightsmith.checks.graphs import main_graph
    from weightsmith.models.tensor_store import TensorStore

    _report_doubts(artifact)
    graphs = {graph.name: graph for graph in artifact.graphs}
    handed_on = TensorStore()
    comparisons: dict[str, Comparison] = {}
    together = _compare_together(artifact, written, split)
    for name in in_running_order(artifact.job.spec):
        graph = graphs[name]
        with graph.labelling_errors():
            comparison = _compare_graph(artifact, graph, written, split, handed_on, together is not None)
        for finding in comparison.findings:
            graph.materials.report(finding)
        if comparison.failure is not None:
            comparisons[name] = Comparison({}, comparison.measurements, graph.label(comparison.failure))
            break
        comparisons[name] = comparison
    # A wrong graph says more than the wrong whole that follows from it.
    if together and not any(each.failure for each in comparisons.values()):
        comparisons[TOGETHER] = together
        for finding in together.findings:
            artifact.materials.report(finding)
    # The main graph comes first, since its figures stand for the artifact.
    order = dict.fromkeys([TOGETHER, main_graph(artifact.job.spec), *graphs])
    return {name: comparisons[name] for name in order if name in comparisons}


def _compare_together(artifact: Artifact, written: Written, split: Split | None) -> Comparison | None:
    """For the graphs of a model's components: the comparison of the whole model. None if there is none."""
    if not graphs_to_run_together(artifact):
        return None
    comparison = compare_together(artifact, written.folder / artifact.job.file, written.details, split)
    if isinstance(comparison, Comparison):
        return comparison
    artifact.materials.warn(
        "not-run",
        f"its graphs were compared one by one, but the whole model can't be run with them: {comparison}. "
        "Leave the sizes dynamic, or have the kind's options ask for the file's.",
    )
    return None


def _compare_graph(
    artifact: Artifact,
    graph: ArtifactGraph,
    written: Written,
    split: Split | None,
    handed_on: TensorStore,
    is_component: bool,
) -> Comparison:
    from weightsmith.checks.graphs import as_component, role_of
    from weightsmith.checks.outputs import compare_outputs

    format_, materials = graph.format, graph.materials
    path = graph.path_in(written.folder / artifact.job.file)
    details = graph.details_in(written.details)
    figures: Details = {}
    if graph.has_own_file:
        figures |= format_.check(materials, path, details) or {}

    plan = format_.check_plan(materials, path, details)
    advice = ""
    if split is None and format_.search_space():
        advice = f"`weightsmith tune {artifact.job.task} --for size` looks for options that pass."
    materials.progress("running the source model")
    role = role_of(graph.name, artifact.job.spec, plan, split, handed_on)
    if is_component:
        role = as_component(role, format_.job.spec, plan)
    comparison = compare_outputs(
        materials.test_inputs(plan.dynamic_dims),
        lambda: format_.runner(materials, path, details),
        plan,
        role,
        advice,
        materials.progress,
    )
    findings = comparison.findings
    if is_component:
        # The whole run has the samples that count.
        findings = tuple(each for each in findings if each.code != "noise-samples")
    return dataclasses.replace(comparison, figures=figures | comparison.figures, findings=findings)


def _merged_figures(artifact: Artifact, comparisons: dict[str, Comparison]) -> Details:
    """The main graph's figures. With named graphs, `outputs` is the worst one's, and `graphs` has all."""
    if not comparisons:
        return {}
    by_graph = {name: comparison.figures for name, comparison in comparisons.items()}
    first = next(iter(by_graph.values()))
    if list(by_graph) == [""] or (len(by_graph) == 1 and artifact.job.spec.kind):
        return first
    # The error of a graph that only feeds others shows in theirs.
    judged = [each.figures for each in comparisons.values() if each.measurements and each.measurements.judged]
    worst = max((figures["outputs"] for figures in judged or [first]), key=lambda outputs: outputs["error"])
    return first | {"outputs": worst, "graphs": by_graph}
