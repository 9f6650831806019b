"""The card's text: each model's source, licence, files, checks, inputs, outputs and snippets."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import msgspec

from weightsmith.engine.phrases import failure_phrases
from weightsmith.findings import Finding
from weightsmith.formats.snippets import LANGUAGE_FORMATS, is_native
from weightsmith.models.kinds.snippets import ModelFolder, task_of
from weightsmith.models.kinds.transformers.tasks import ALIASES, TASKS
from weightsmith.release.card.artifacts import folder_of, snippets_of
from weightsmith.release.card.markup import code_block, code_span, escape_markdown
from weightsmith.release.card.metadata import kind_in, release_metadata
from weightsmith.release.card.own_card import joined_card
from weightsmith.release.manifest import (
    CHECKSUMS,
    MANIFEST,
    PROVENANCE,
    REPORT,
    Model,
    Origin,
    OwnCard,
    Release,
)
from weightsmith.release.overview import ShownArtifact, ShownModel, graph_details
from weightsmith.release.recorded import recipe_data
from weightsmith.schema.model import ModelSpec
from weightsmith.storage.model_cards import GATING_PREFIX, texts_in
from weightsmith.text import counted, format_size

_MAX_SOURCES_IN_CARD = 4
# From this many ports on that differ only in a number, as a cache's do, they are shown as one.
_FEWEST_FOLDED = 3
_ROLES = {"checkpoint": "", "adapter": " of the adapter", "files": " of the configuration and tokenizer"}


def model_card(release: Release, models: Sequence[ShownModel], folder: Path) -> str:
    """The release's README.md. The artifacts' configurations are read from `folder`."""
    own = release.card or OwnCard("", "", "")
    # The user's text has the title.
    heading = "##" if own.before else "#"
    lines = [f"{heading} Release {code_span(release.version)}", "", *_summary_lines(release, models)]
    for model in models:
        recorded = release.models[model.name]
        lines += ["", f"{heading}# {code_span(model.name)}", ""]
        lines += _source_lines(model)
        lines += _origin_lines(recorded.origins or [])
        lines += _table_lines(model)
        lines += _finding_lines(model)
        if signature := _signature_lines(model, recorded, folder) + _size_lines(model):
            lines += ["", f"{heading}## Inputs and outputs", *signature]
        if loading := _snippet_lines(model, recorded, folder):
            lines += ["", f"{heading}## Loading", *loading]
    lines += [
        "",
        f"{heading}# Checking this release",
        "",
        "```sh",
        f"sha256sum -c {CHECKSUMS}    # or: weightsmith verify .",
        "weightsmith reproduce . --project PROJECT    # with the sources and code: rebuild and compare",
        "```",
        "",
        f"[{REPORT}]({REPORT}) has charts, [{MANIFEST}]({MANIFEST}) the recipes, inputs and library "
        f"versions, and [{PROVENANCE}]({PROVENANCE}) the provenance in SLSA's format.",
    ]
    return joined_card(own, release_metadata(release, models, folder), "\n".join(lines))


def _summary_lines(release: Release, models: Sequence[ShownModel]) -> list[str]:
    artifacts = [artifact for model in models for artifact in model.artifacts]
    lines = [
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
    where = (
        "The code below runs in the release's folder. From the Hugging Face Hub, get that with "
        "`hf download ORG/REPO --local-dir FOLDER`."
    )
    if any(
        is_native(artifact.options) and artifact.at("details", "kind") == "transformers"
        for artifact in artifacts
    ):
        where += (
            ' transformers also loads straight from the Hub: `from_pretrained("ORG/REPO", subfolder=PATH)`.'
        )
    return [*lines, "", where]


def _origin_lines(origins: Sequence[Origin]) -> list[str]:
    """For each part of the source: its repository, its licence and its terms."""
    lines = []
    for origin in origins:
        of_part = _ROLES[origin.role]
        if origin.hub_id and origin.role != "files":
            link = f"[{escape_markdown(origin.hub_id)}](https://huggingface.co/{quote(origin.hub_id)})"
            lines.append(f"- {'Merged adapter' if origin.role == 'adapter' else 'Made from'}: {link}")
        if words := _license_words(origin):
            lines.append(f"- License{of_part}: {', '.join(words)}")
        elif origin.role == "checkpoint":
            lines.append("- License: none was found beside the source")
        if any(key.startswith(GATING_PREFIX) for key in origin.metadata):
            lines.append(f"- The source{of_part} asks its users to accept terms before they download it")
    return list(dict.fromkeys(lines))


def _license_words(origin: Origin) -> list[str]:
    metadata = origin.metadata
    words = [
        escape_markdown(name) for key in ("license", "license_name") for name in texts_in(metadata.get(key))
    ]
    for link in texts_in(metadata.get("license_link")):
        if re.match(r"https?://", link):
            words.append(f"<{quote(link, safe='%/:?#@!$&+,;=~')}>")
    return words + [f"[{escape_markdown(path)}]({quote(path, errors='replace')})" for path in origin.files]


def _signature_lines(model: ShownModel, recorded: Model, folder: Path) -> list[str]:
    """The inputs and outputs, once for all the artifacts that have the same."""
    names_by_ports: dict[tuple[str, ...], list[str]] = {}
    for artifact in model.artifacts:
        own_folder = folder_of(model, artifact, kind_in(recorded.recipe), folder)
        ports = _ports_in_file(artifact) or _ports_in_recipe(artifact) or _ports_of_kind(artifact, own_folder)
        if ports:
            names_by_ports.setdefault(tuple(ports), []).append(artifact.name)
    lines = []
    for shared, names in names_by_ports.items():
        lines += _section(f"{', '.join(map(code_span, names))}:", list(shared))
    return lines


def _ports_in_file(artifact: ShownArtifact) -> list[str]:
    """Those of an exported graph, as its format has recorded them."""
    graphs = graph_details(artifact.manifest or {}) or {"": artifact.at("details") or {}}
    lines = []
    for graph, details in graphs.items():
        for side in ("input", "output"):
            ports = details.get(f"{side}s")
            # A plugin's format may put anything there.
            if isinstance(ports, list) and all(isinstance(port, dict) and "name" in port for port in ports):
                lines += _port_lines(side, graph if len(graphs) > 1 else "", ports)
    return lines


def _ports_in_recipe(artifact: ShownArtifact) -> list[str]:
    """Those of the model that a weights file was checked in."""
    keys = {key: artifact.at("model", key) or {} for key in ("inputs", "outputs", "graphs")}
    spec = msgspec.convert(keys | {"source": "model"}, ModelSpec, strict=False)
    lines = []
    for name, graph in spec.by_graph().items():
        inputs = [
            {"name": key, "dtype": each.dtype, "shape": each.axes} for key, each in graph.tensors.items()
        ]
        outputs = [{"name": key, "shape": graph.output(key).shape} for key in graph.outputs]
        lines += _port_lines("input", name, inputs) + _port_lines("output", name, outputs)
    return lines


def _ports_of_kind(artifact: ShownArtifact, folder: ModelFolder) -> list[str]:
    """Those of a model that its library runs. No manifest has them, so they follow from its task."""
    if artifact.format in LANGUAGE_FORMATS:
        return ["- Input: token ids, from the tokenizer in the file", "- Output: `logits` of the next token"]
    if not is_native(artifact.options):
        return []
    name = folder.kind.get("name")
    if folder.sentence_class == "SentenceTransformer":
        return ["- Input: texts, to `encode`", "- Output: an embedding for each"]
    if name == "transformers":
        lines = ["- Inputs: what its tokenizer or processor gives"]
        task = folder.kind.get("task") or task_of(folder) or ""
        known = TASKS.get(ALIASES.get(task, task))
        # Where a task lists more, each of its models gives only some.
        if known and 1 <= len(known.outputs) <= 2:
            lines += [f"- Output {code_span(output)}" for output in known.outputs]
        return lines
    if name == "timm":
        return ["- Input: images, after `transform`", "- Output: a row of scores or features for each"]
    if name == "ultralytics":
        return ["- Input: images, as paths or arrays", "- Output: Ultralytics' `Results` for each"]
    if pipeline := folder.settings("model_index.json").get("_class_name"):
        return [f"- Inputs and outputs: those of {code_span(str(pipeline))}"]
    return []


def _port_lines(side: str, graph: str, ports: Sequence[Mapping[str, Any]]) -> list[str]:
    """A line for each port. Those that differ only in a layer's number share one."""
    groups: dict[tuple[str, str], list[str]] = {}
    for port in ports:
        words = [escape_markdown(str(port["dtype"]))] if port.get("dtype") else []
        if isinstance(port.get("shape"), list | tuple):
            words.append(
                code_span(f"[{', '.join('?' if axis is None else str(axis) for axis in port['shape'])}]")
            )
        name = str(port["name"])
        # The order matters to a runtime that takes them by position, so other ports stay apart.
        groups.setdefault((re.sub(r"(?<=\.)\d+(?=\.)", "N", name, count=1), " ".join(words)), []).append(name)
    of_graph = f" of {code_span(graph)}" if graph else ""
    lines = []
    for (pattern, description), names in groups.items():
        ending = f"{of_graph}: {description}" if description else of_graph
        if len(names) >= _FEWEST_FOLDED:
            lines.append(f"- {len(names)} {side}s {code_span(pattern)}{ending}")
        else:
            lines += [f"- {side.capitalize()} {code_span(name)}{ending}" for name in names]
    return lines


def _snippet_lines(model: ShownModel, recorded: Model, folder: Path) -> list[str]:
    recipe = recipe_data(recorded.recipe)
    lines = []
    for artifact in model.artifacts:
        own_folder = folder_of(model, artifact, kind_in(recorded.recipe), folder)
        if blocks := snippets_of(artifact, own_folder, recipe):
            lines += ["", f"{code_span(own_folder.path)}:"]
        for block in blocks:
            lines += ["", *code_block(block.language, block.code)]
    return lines


def _source_lines(model: ShownModel) -> list[str]:
    lines = []
    if model.target:
        lines.append(f"- Model: {code_span(model.target)}")
    if model.source is None:
        lines.append("- Source: the weights that the model's constructor gives")
    for file in model.source_files[:_MAX_SOURCES_IN_CARD]:
        lines.append(f"- Source: {code_span(file.path)}, {format_size(file.size)}, SHA-256 `{file.digest}`")
    if others := model.source_files[_MAX_SOURCES_IN_CARD:]:
        lines.append(f"- And {counted(len(others), 'more source file')}")
    return lines


def _table_lines(model: ShownModel) -> list[str]:
    lines = ["", "| File | Format | Size | Checks passed |", "|---|---|--:|---|"]
    for artifact in model.artifacts:
        checks = [_check_text(name, result) for name, result in artifact.checks()]
        if artifact.is_not_run:
            checks.append("not run")
        checks = [*failure_phrases(artifact.at("checks") or {}), *checks]
        cells = (
            code_span(f"{model.name}/{artifact.at('options', 'file')}").replace("|", "\\|"),
            escape_markdown(", ".join([artifact.format, *artifact.steps])),
            format_size(artifact.size),
            escape_markdown("; ".join(checks)),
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
        lines.append(f"- {', '.join(map(code_span, names))}, axis {code_span(dim)}: {sizes}")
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
    names = ", ".join(map(code_span, artifact_names))
    return f"- {names}, {label} {code_span(finding.code)}: {escape_markdown(finding.message)}"


def _section(heading: str, lines: list[str]) -> list[str]:
    """The lines under their heading, or nothing if there are none."""
    if not lines:
        return []
    return ["", heading, "", *lines]
