"""The files at the top of a release: its manifest, checksums, model card, provenance and report.

They follow from its artifacts and from what its manifest records, so `reproduce` can generate them again.
"""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

import msgspec

from weightsmith.findings import warnings_in
from weightsmith.release.card.sections import model_card
from weightsmith.release.manifest import (
    CARD,
    CHECKSUMS,
    MANIFEST,
    PROVENANCE,
    REPORT,
    File,
    Model,
    Release,
    ReleasedArtifact,
    json_bytes,
)
from weightsmith.release.overview import ShownArtifact, ShownFile, ShownModel
from weightsmith.release.recorded import recipe_data, recorded_parts
from weightsmith.release.report.page import render_page
from weightsmith.release.verify.folder import checksums_bytes
from weightsmith.schema.job import MANIFEST_SUFFIX
from weightsmith.schema.source import is_url

BUILD_TYPE = "urn:weightsmith:release:v1"
BUILDER = "urn:weightsmith:doit"


def documents(release: Release, folder: Path) -> dict[str, bytes]:
    """The content of each top-level file, by name. The artifacts' manifests are read from `folder`."""
    files = {file.path: file for file in release.files if file.path not in (CARD, PROVENANCE, REPORT)}
    models = [_shown_model(name, model, files, folder) for name, model in release.models.items()]
    contents = {
        CARD: model_card(release, models, folder).encode(errors="backslashreplace"),
        PROVENANCE: json_bytes(provenance(release)),
        REPORT: render_page(models, release.version),
    }
    for name, content in contents.items():
        files[name] = File(name, len(content), hashlib.sha256(content).hexdigest())
    # The manifest lists those three, and the checksums list the manifest too.
    contents[MANIFEST] = json_bytes(msgspec.structs.replace(release, files=sorted(files.values())))
    digests = {name: file.sha256 for name, file in files.items()}
    digests[MANIFEST] = hashlib.sha256(contents[MANIFEST]).hexdigest()
    contents[CHECKSUMS] = checksums_bytes(digests)
    return contents


def listed_artifact(recipe: str, name: str, manifest: Mapping[str, Any]) -> ReleasedArtifact:
    """An artifact's entry in the release's manifest, made from the artifact's own manifest."""
    return ReleasedArtifact(
        format=manifest["format"],
        manifest=f"{recipe}/{name}{MANIFEST_SUFFIX}",
        files=[f"{recipe}/{file['path']}" for file in manifest["files"]],
        checks=manifest["checks"],
        warnings=warnings_in(manifest),
    )


def provenance(release: Release) -> dict[str, Any]:
    """An in-toto statement with SLSA's provenance v1. Its optional times and ids are left out."""
    tasks = []
    files: set[File] = set()
    libraries: set[tuple[str, str]] = set()
    for name, model in release.models.items():
        tasks += [f"{name}:{artifact}" for artifact in model.artifacts]
        files.update(model.inputs.sources, model.inputs.code, model.inputs.data)
        libraries.update((library, str(version)) for library, version in model.inputs.libraries.items())
    dependencies = [_file_descriptor(file) for file in sorted(files)]
    dependencies += [_library_descriptor(library, version) for library, version in sorted(libraries)]
    return {
        "_type": "https://in-toto.io/Statement/v1",
        "subject": [_file_descriptor(file) for file in release.files_of_artifacts()],
        "predicateType": "https://slsa.dev/provenance/v1",
        "predicate": {
            "buildDefinition": {
                "buildType": BUILD_TYPE,
                "externalParameters": {
                    "version": release.version,
                    "tasks": tasks,
                    "overrides": release.overrides,
                    "importRoots": release.import_roots,
                    "recipes": {name: model.recipe for name, model in release.models.items()},
                },
                "resolvedDependencies": dependencies,
            },
            "runDetails": {"builder": {"id": BUILDER, "version": {"weightsmith": release.weightsmith}}},
        },
    }


def _shown_model(name: str, model: Model, files: Mapping[str, File], folder: Path) -> ShownModel:
    """One of the release's models, for the card and the report. `files` are the release's, by path."""
    lineage = []
    for artifact_name, options in model.recipe["artifacts"].items():
        manifest = None
        shown_files = []
        if artifact := model.artifacts.get(artifact_name):
            manifest = json.loads((folder / artifact.manifest).read_bytes())
            for path in artifact.files:
                file = files[path]
                shown_files.append(ShownFile(path.removeprefix(f"{name}/"), file.size, file.sha256))
        lineage.append(ShownArtifact(artifact_name, options, manifest, shown_files))
    constructor = model.recipe.get("model") or {}
    source_parts = recorded_parts(recipe_data(model.recipe["source"]))
    source = source_parts[0]["path"] if source_parts else None
    source_files = [ShownFile(file.path, file.size, file.sha256) for file in model.inputs.sources]
    return ShownModel(name, constructor.get("_target_"), source, source_files, lineage)


def _file_descriptor(file: File) -> dict[str, Any]:
    """in-toto's resource descriptor for a file or a download."""
    digest = {"sha256": file.sha256}
    if is_url(file.path):
        return {"uri": file.path, "digest": digest}
    return {"name": file.path, "digest": digest}


def _library_descriptor(name: str, version: str) -> dict[str, Any]:
    """in-toto's resource descriptor for a library, with its package URL."""
    # A library's name may be followed by a space and the place where it is installed.
    package = name.partition(" ")[0]
    package_type = "generic" if package == "python" else "pypi"
    return {"name": name, "uri": f"pkg:{package_type}/{package}@{quote(version)}"}
