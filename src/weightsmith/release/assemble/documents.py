"""The files at the top of a release. They follow from its artifacts and inputs, and from nothing else."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from weightsmith.release.assemble.card import model_card
from weightsmith.release.assemble.provenance import provenance
from weightsmith.release.manifest import (
    CARD,
    CHECKSUMS,
    MANIFEST,
    PROVENANCE,
    REPORT,
    Artifact,
    File,
    Model,
    Release,
    json_bytes,
)
from weightsmith.release.overview import ShownArtifact, ShownFile, ShownModel
from weightsmith.release.recorded import recipe_data
from weightsmith.release.report.page import render_page
from weightsmith.release.source_parts import recorded_parts
from weightsmith.release.verify.checksums import checksums_bytes
from weightsmith.schema.job import MANIFEST_SUFFIX


def listed_artifact(recipe: str, name: str, manifest: Mapping[str, Any]) -> Artifact:
    """An artifact's entry in the release's manifest, made from the artifact's own manifest."""
    files = [f"{recipe}/{file['path']}" for file in manifest["files"]]
    return Artifact(
        manifest["format"],
        f"{recipe}/{name}{MANIFEST_SUFFIX}",
        files,
        manifest["checks"],
        manifest.get("warnings", []),
    )


def documents(release: Release, folder: Path) -> dict[str, bytes]:
    """The content of each top-level file, by name. The artifacts' manifests are read from `folder`."""
    files = {file.path: file for file in release.files_of_artifacts()}
    models = [_shown(name, model, files, folder) for name, model in release.models.items()]
    contents = {
        CARD: model_card(release, models).encode(errors="backslashreplace"),
        PROVENANCE: json_bytes(provenance(release)),
        REPORT: render_page(models, release.version),
    }
    files |= {
        name: File(name, len(data), hashlib.sha256(data).hexdigest()) for name, data in contents.items()
    }
    contents[MANIFEST] = json_bytes(msgspec.structs.replace(release, files=sorted(files.values())))
    digests = {name: file.sha256 for name, file in files.items()}
    contents[CHECKSUMS] = checksums_bytes(
        digests | {MANIFEST: hashlib.sha256(contents[MANIFEST]).hexdigest()}
    )
    return contents


def _shown(name: str, model: Model, files: Mapping[str, File], folder: Path) -> ShownModel:
    lineage = []
    for each, options in model.recipe["artifacts"].items():
        artifact = model.artifacts.get(each)
        manifest = json.loads((folder / artifact.manifest).read_bytes()) if artifact else None
        own = (files[path] for path in (artifact.files if artifact else ()))
        shown = [ShownFile(file.path.removeprefix(f"{name}/"), file.size, file.sha256) for file in own]
        lineage.append(ShownArtifact(each, options, manifest, shown))
    source, target = model.recipe["source"], model.recipe.get("model")
    return ShownModel(
        name,
        target.get("_target_") if target else None,
        next((part["path"] for part in recorded_parts(recipe_data(source))), None),
        [ShownFile(file.path, file.size, file.sha256) for file in model.inputs.sources],
        lineage,
    )
