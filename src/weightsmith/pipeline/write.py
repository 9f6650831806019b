"""Having a format write an artifact's files into a staging folder."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from weightsmith.errors import WeightsmithError
from weightsmith.findings import Finding
from weightsmith.formats.base import Details
from weightsmith.pipeline.artifact import Artifact, has_side_files, is_folder
from weightsmith.pipeline.components import write_graph
from weightsmith.schema.artifact import SELECTION_KEYS
from weightsmith.storage.paths import files_under
from weightsmith.storage.store import copy_file


@dataclass(frozen=True)
class Written:
    """An artifact's files, as writing has left them."""

    # The folder that holds them. The main file or folder is `job.file` in it.
    folder: Path
    # JSON data for the manifest. It has the findings too, since a later build may run only the checks.
    details: Details

    @property
    def findings(self) -> list[Finding]:
        return [Finding(code, message) for code, message in self.details.get("warnings", {}).items()]


def write_artifact(artifact: Artifact, folder: Path) -> Written:
    """Write the artifact of a resolved job into `folder`."""
    path = folder / artifact.job.file
    path.parent.mkdir(parents=True, exist_ok=True)
    if artifact.is_folder:
        details = _write_folder(artifact, path)
    else:
        details = artifact.format.write(artifact.materials, path) or {}
    _refuse_ignored_selection(artifact)
    if findings := artifact.materials.take_findings():
        details = details | {"warnings": {finding.code: finding.message for finding in findings}}
    return Written(folder, details)


def summary_of(artifact: Artifact, details: Details) -> str:
    """A few words on the artifact for the build's line."""
    if not artifact.is_folder:
        return artifact.format.summary(details)
    graphs_by_phrase: dict[str, list[str]] = {}
    for graph in artifact.graphs:
        phrases = graph.format.summary(graph.details_in(details)).split(", ")
        for phrase in dict.fromkeys(filter(None, phrases)):
            graphs_by_phrase.setdefault(phrase, []).append(graph.name)

    names = list(details["graphs"])
    parts = []
    # The one graph beside a kind's files always has the same name, which says nothing.
    if len(names) > 1 or "side_files" not in details:
        parts.append(" + ".join(names))
    for phrase, graphs in graphs_by_phrase.items():
        if len(graphs) == len(names):
            parts.append(phrase)
        else:
            parts.append(f"{phrase} in {' + '.join(graphs)}")
    return ", ".join(parts)


def _write_folder(artifact: Artifact, folder: Path) -> Details:
    folder.mkdir()
    side_files: Details = {}
    if has_side_files(artifact.job):
        _write_side_files(artifact, folder)
        side_files["side_files"] = files_under(folder)
    graphs = {}
    for graph in artifact.graphs:
        with graph.labelling_errors():
            graphs[graph.name] = write_graph(artifact, graph, folder)
    return {"graphs": graphs} | side_files


def _write_side_files(artifact: Artifact, folder: Path) -> None:
    parent, parent_format = artifact.materials.parent, artifact.format.parent
    if parent and parent_format and is_folder(parent_format):
        # Copied, since whatever the kind read to write them would count for every artifact of the model.
        for name in parent.details["side_files"]:
            copy_file(parent.path / name, folder / name)
    else:
        kind = artifact.materials.kind()
        kind.write_side_files(folder)
        if sentences := kind.left_out_of_exports():
            artifact.materials.warn("left-out-component", " ".join(sentences))


def _refuse_ignored_selection(artifact: Artifact) -> None:
    """`keep`, `drop` and `prune` reach a format only through the weights that it asks its materials for."""
    if artifact.materials.has_selected:
        return
    try:
        reason = f"format {artifact.job.format} wrote its file without looking at it"
        artifact.format.refuse_keys(SELECTION_KEYS, reason)
    except WeightsmithError as error:
        raise WeightsmithError(f"{error}. Set it on another artifact, and name that in `from`.") from None
