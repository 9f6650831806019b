"""The files at the top of a release: its manifest, checksums, model card, provenance and report.

They follow from its artifacts and inputs, and from nothing else, so `reproduce` can generate them again.
"""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import msgspec

from weightsmith.engine.phrases import failure_phrases
from weightsmith.findings import Finding, warnings_in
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
from weightsmith.schema.model import ModelSpec
from weightsmith.schema.source import is_url
from weightsmith.text import counted, escape_controls, format_size

BUILD_TYPE = "urn:weightsmith:release:v1"
BUILDER = "urn:weightsmith:doit"
_MAX_SOURCES_IN_CARD = 4


def documents(release: Release, folder: Path) -> dict[str, bytes]:
    """The content of each top-level file, by name. The artifacts' manifests are read from `folder`."""
    files = {file.path: file for file in release.files_of_artifacts()}
    models = [_shown_model(name, model, files, folder) for name, model in release.models.items()]
    contents = {
        CARD: model_card(release, models).encode(errors="backslashreplace"),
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


def model_card(release: Release, models: Sequence[ShownModel]) -> str:
    """The release's README.md: each model's source and inputs, and each artifact's size and checks."""
    artifacts = [artifact for model in models for artifact in model.artifacts]
    lines = [
        f"# Release {_code_span(release.version)}",
        "",
        f"{counted(len(artifacts), 'artifact')} of {counted(len(models), 'model')}, "
        f"{format_size(sum(artifact.size for artifact in artifacts))} in all. "
        f"Each was built by Weightsmith {release.weightsmith} and passed the checks listed beside it. "
        "An error is the relative L2 distance from the source model's results.",
    ]
    if failed := [artifact for artifact in artifacts if artifact.accepted_failures]:
        lines += [
            "",
            f"**Released with an accepted failure: {counted(len(failed), 'artifact')}.** See below.",
        ]
    for model in models:
        lines += ["", f"## {_code_span(model.name)}", ""]
        lines += _source_lines(model)
        lines += _input_lines(model)
        lines += _table_lines(model)
        lines += _size_lines(model)
        lines += _finding_lines(model)
    lines += [
        "",
        "## Checking this release",
        "",
        "```sh",
        f"sha256sum -c {CHECKSUMS}    # or: weightsmith verify .",
        "weightsmith reproduce . --project PROJECT    # with the sources and code: rebuild and compare",
        "```",
        "",
        f"[{REPORT}]({REPORT}) has charts, [{MANIFEST}]({MANIFEST}) the recipes, inputs and library "
        f"versions, and [{PROVENANCE}]({PROVENANCE}) the provenance in SLSA's format.",
    ]
    return "\n".join(lines) + "\n"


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


def _source_lines(model: ShownModel) -> list[str]:
    lines = []
    if model.target:
        lines.append(f"- Model: {_code_span(model.target)}")
    if model.source is None:
        lines.append("- Source: the weights that the model's constructor gives")
    for file in model.source_files[:_MAX_SOURCES_IN_CARD]:
        lines.append(f"- Source: {_code_span(file.path)}, {format_size(file.size)}, SHA-256 `{file.digest}`")
    if others := model.source_files[_MAX_SOURCES_IN_CARD:]:
        lines.append(f"- And {counted(len(others), 'more source file')}")
    return lines


def _input_lines(model: ShownModel) -> list[str]:
    """The model's inputs, as its first artifact's manifest has them."""
    signature = {key: model.artifacts[0].at("model", key) or {} for key in ("inputs", "graphs")}
    spec = msgspec.convert(signature | {"source": "model"}, ModelSpec, strict=False)
    lines = []
    for graph_name, graph in spec.by_graph().items():
        of_graph = f" of {_code_span(graph_name)}" if graph_name else ""
        for name, tensor in graph.tensors.items():
            shape = f"[{', '.join(map(str, tensor.axes))}]"
            lines.append(f"- Input {_code_span(name)}{of_graph}: {tensor.dtype} {_code_span(shape)}")
    return lines


def _table_lines(model: ShownModel) -> list[str]:
    lines = ["", "| File | Format | Size | Checks passed |", "|---|---|--:|---|"]
    for artifact in model.artifacts:
        checks = [_check_text(name, result) for name, result in artifact.checks()]
        if artifact.is_not_run:
            checks.append("not run")
        checks = [*failure_phrases(artifact.at("checks") or {}), *checks]
        cells = (
            _code_span(f"{model.name}/{artifact.at('options', 'file')}").replace("|", "\\|"),
            _escape_markdown(", ".join([artifact.format, *artifact.steps])),
            format_size(artifact.size),
            _escape_markdown("; ".join(checks)),
        )
        lines.append(f"| {' | '.join(cells)} |")
    return lines


def _check_text(name: str, result: str) -> str:
    if not result:
        return name
    return f"{name}: {result}"


def _size_lines(model: ShownModel) -> list[str]:
    lines = []
    for (dim, sizes), names in model.sizes.items():
        lines.append(f"- {', '.join(map(_code_span, names))}, axis {_code_span(dim)}: {sizes}")
    return _section("The sizes of dynamic axes:", lines)


def _finding_lines(model: ShownModel) -> list[str]:
    """The accepted failures, the warnings and the notes."""
    failures = []
    warnings = []
    for artifact in model.artifacts:
        names = [artifact.name]
        failures += [_finding_line(names, "accepted failure", each) for each in artifact.accepted_failures]
        warnings += [_finding_line(names, "warning", each) for each in artifact.warnings]
    notes = [_finding_line(names, "note", note) for note, names in model.notes.items()]
    return [
        *_section("What the checks found to be wrong, and the recipe accepts:", failures),
        *_section("What the checks could not vouch for:", warnings),
        *_section("For information:", notes),
    ]


def _finding_line(artifact_names: Sequence[str], label: str, finding: Finding) -> str:
    names = ", ".join(map(_code_span, artifact_names))
    return f"- {names}, {label} {_code_span(finding.code)}: {_escape_markdown(finding.message)}"


def _section(heading: str, lines: list[str]) -> list[str]:
    """The lines under their heading, or nothing if there are none."""
    if not lines:
        return []
    return ["", heading, "", *lines]


def _code_span(text: str) -> str:
    """Markdown's inline code, fenced with more backticks than `text` has in a row."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    if "`" in text:
        text = f" {text} "
    return f"{fence}{escape_controls(text)}{fence}"


def _escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", escape_controls(text))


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
