"""A job bound to its format and its materials, as a whole and graph by graph.

A format exports one call of a model. Where a recipe has several `graphs`, the artifact is a folder, and
the format is used once for each file in it.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from weightsmith.errors import WeightsmithError
from weightsmith.formats.base import Details, Format
from weightsmith.formats.registry import format_of
from weightsmith.models.kinds.components import ComponentKind
from weightsmith.models.kinds.registry import kind_class
from weightsmith.schema.job import Job

if TYPE_CHECKING:
    from weightsmith.formats.materials import JobContext, Materials, Parent


class Artifact:
    """What writes and checks one job's files. Making it reads nothing, and loads no model."""

    def __init__(self, job: Job, context: JobContext) -> None:
        # Planning imports this module, and doesn't need NumPy.
        from weightsmith.formats.materials import Materials

        self.format = format_of(job)
        self.job = self.format.job
        read_parent = self.format.parent.read if self.format.parent else None
        self.materials = Materials(
            self.job,
            self.format.options,
            context,
            read_parent,
            self._dynamic_dims,
            self.format.target_dtype(),
        )
        self.is_folder = is_folder(self.format)

    @cached_property
    def graphs(self) -> list[ArtifactGraph]:
        """One for each of the recipe's graphs, or a single one. The same ones write and check."""
        if not self.is_folder:
            return [
                ArtifactGraph(self.format, self.materials.for_graph(name), has_own_file=False)
                for name in self.job.spec.by_graph()
            ]
        return [
            ArtifactGraph(format_, self.materials.for_graph(name, self._parent_of(name)), has_own_file=True)
            for name, format_ in graph_formats(self.format).items()
        ]

    def _dynamic_dims(self, name: str) -> list[str] | None:
        (format_,) = (graph.format for graph in self.graphs if graph.name == name)
        return format_.dynamic_dims()

    def _parent_of(self, graph: str) -> Parent | None:
        """What a graph is made from: the same graph in the parent's folder, or else the whole parent."""
        parent, parent_format = self.materials.parent, self.format.parent
        if parent is None or parent_format is None or not is_folder(parent_format):
            return parent
        file = parent.path / graph_file(self.job.spec.kind_name, graph, parent_format.suffix)
        return dataclasses.replace(parent, path=file, details=parent.details["graphs"][graph])


@dataclasses.dataclass(frozen=True)
class ArtifactGraph:
    """An artifact as one of its graphs sees it."""

    format: Format[Any]
    materials: Materials
    # False where one file serves all the graphs, as a weights file does.
    has_own_file: bool

    @property
    def name(self) -> str:
        return self.materials.graph

    def path_in(self, artifact: Path) -> Path:
        """This graph's file, given the artifact's file or folder."""
        if self.has_own_file:
            return artifact / graph_file(self.format.job.spec.kind_name, self.name, self.format.suffix)
        return artifact

    def details_in(self, artifact: Details) -> Details:
        """This graph's details, given those of the whole artifact."""
        if self.has_own_file:
            details: Details = artifact["graphs"][self.name]
            return details
        return artifact

    def label(self, message: str) -> str:
        """An error's message, with the graph's name if the artifact has several."""
        if self.materials.is_one_of_several:
            return f"graph '{self.name}': {message}"
        return message

    @contextmanager
    def labelling_errors(self) -> Iterator[None]:
        """Apply `label` to an error that is raised in the block."""
        try:
            yield
        except WeightsmithError as error:
            if self.materials.is_one_of_several:
                error.args = (self.label(str(error)),)
            raise


def is_folder(format_: Format[Any]) -> bool:
    """Whether the artifact is a folder with a file for each graph."""
    if not format_.layout().is_graph or format_.runs_a_program:
        return False
    return bool(format_.job.spec.graphs) or has_side_files(format_.job)


def has_side_files(job: Job) -> bool:
    """Whether the recipe's kind puts files of its own, such as a tokenizer, beside exported graphs."""
    kind = job.spec.kind_name
    return bool(kind) and kind_class(kind).has_side_files


def has_components(job: Job) -> bool:
    """Whether the recipe's model has components, each of which is stale by itself."""
    return _has_components(job.spec.kind_name)


def graph_file(kind: str, graph: str, suffix: str) -> str:
    """A graph's file in the artifact's folder. A component's has a subfolder, for its configuration."""
    if _has_components(kind):
        return f"{graph}/model{suffix}"
    return f"{graph}{suffix}"


def _has_components(kind: str) -> bool:
    return bool(kind) and issubclass(kind_class(kind), ComponentKind)


def graph_formats(format_: Format[Any]) -> dict[str, Format[Any]]:
    """The format that writes each graph's file, by the graph's name. A single file's has an empty name."""
    job = format_.job
    if not (job.spec.graphs and is_folder(format_)):
        return {"": format_}
    parents = graph_formats(format_.parent) if format_.parent else {}
    formats = {}
    for name, spec in job.spec.by_graph().items():
        is_fed = any(link.to_graph == name for link in job.spec.links)
        file = graph_file(job.spec.kind_name, name, format_.suffix)
        graph_job = replace(job, spec=spec, file=f"{job.file}/{file}", is_fed=is_fed)
        formats[name] = type(format_)(graph_job, parents.get(name, format_.parent))
    return formats
