"""A release's artifacts as the formats and the kinds are asked about them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from weightsmith.formats.snippets import Released, Snippet, snippets
from weightsmith.models.kinds.snippets import ModelFolder
from weightsmith.release.overview import ShownArtifact, ShownModel, graph_details


def folder_of(
    model: ShownModel, artifact: ShownArtifact, kind: Mapping[str, Any], release: Path
) -> ModelFolder:
    """An artifact's main file or folder, with the names of the files in it."""
    file = artifact.at("options", "file")
    names = [
        each.path.removeprefix(f"{file}/") for each in artifact.files if each.path.startswith(f"{file}/")
    ]
    return ModelFolder(release, f"{model.name}/{file}", tuple(names), kind)


def snippets_of(artifact: ShownArtifact, folder: ModelFolder, recipe: Mapping[str, Any]) -> list[Snippet]:
    """The blocks of code that load an artifact of this recipe."""
    manifest = artifact.manifest or {}
    details = manifest.get("details") or {}
    return snippets(Released(artifact.options, details, graph_details(manifest), folder, recipe))
