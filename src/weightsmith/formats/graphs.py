"""Several graphs in one artifact. A format that exports one call is simply used once for each."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from weightsmith.formats.base import Details, Format
from weightsmith.models.kinds.registry import kind_class

if TYPE_CHECKING:
    from weightsmith.formats.materials import Materials


@dataclasses.dataclass(frozen=True)
class Part:
    """An artifact as one of its graphs sees it."""

    format: Format[Any]
    materials: Materials
    path: Path

    def details(self, whole: Details) -> Details:
        own: Details = whole["graphs"][self.materials.graph] if self.format.graph else whole
        return own


def is_folder(format_: Format[Any]) -> bool:
    """Whether the artifact is a folder with a file for each graph."""
    is_exported = format_.is_graph() and not format_.runs_a_program
    return is_exported and (bool(format_.job.spec.graphs) or has_side_files(format_))


def has_side_files(format_: Format[Any]) -> bool:
    """Whether the folder also holds what the recipe's kind puts beside the graphs."""
    name = format_.job.spec.kind_name
    return bool(name) and not format_.graph and format_.is_graph() and kind_class(name).has_side_files


def graph_formats(format_: Format[Any]) -> dict[str, Format[Any]]:
    """The format for each graph's file. The same ones write and check."""
    if not (is_folder(format_) and format_.job.spec.graphs):
        return {"": format_}
    if not format_.by_graph:
        parents = graph_formats(format_.parent) if format_.parent else {}
        for name in format_.job.spec.graphs:
            job = msgspec.structs.replace(
                format_.job,
                spec=format_.job.spec.by_graph()[name],
                file=f"{format_.job.file}/{name}{format_.suffix}",
            )
            format_.by_graph[name] = type(format_)(job, parents.get(name, format_.parent))
            format_.by_graph[name].graph = name
            format_.by_graph[name].is_settled = format_.is_settled
    return format_.by_graph


def parts(format_: Format[Any], materials: Materials, path: Path) -> list[Part]:
    """One for each graph. A weights file is the same file for all of them."""
    if not is_folder(format_):
        return [Part(format_, materials.of_graph(name), path) for name in format_.job.spec.by_graph()]
    found = []
    for name, own in graph_formats(format_).items():
        parent = materials.parent
        if parent and own.parent and own.parent.graph:
            file = parent.path / f"{name}{own.parent.suffix}"
            parent = dataclasses.replace(parent, path=file, details=parent.details["graphs"][name])
        found.append(Part(own, materials.of_graph(name, parent), path / f"{name}{own.suffix}"))
    return found
