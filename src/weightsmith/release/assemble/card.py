"""The release's README.md: a short model card, from facts alone."""

import re
from collections.abc import Iterator, Sequence

import msgspec

from weightsmith.release.manifest import CHECKSUMS, MANIFEST, PROVENANCE, REPORT, Release
from weightsmith.release.overview import ShownArtifact, ShownModel
from weightsmith.schema.model import ModelSpec
from weightsmith.text import escape_controls
from weightsmith.units import counted, format_size

_MOST_SOURCES = 4


def model_card(release: Release, models: Sequence[ShownModel]) -> str:
    artifacts = [artifact for model in models for artifact in model.artifacts]
    lines = [
        f"# Release {_code(release.version)}",
        "",
        f"{counted(len(artifacts), 'artifact')} of {counted(len(models), 'model')}, "
        f"{format_size(sum(artifact.size for artifact in artifacts))} in all. "
        f"Each was built by Weightsmith {release.weightsmith} and passed the checks listed beside it. "
        "An error is the relative L2 distance from the source model's results.",
    ]
    for model in models:
        lines += _section(model)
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


def _section(model: ShownModel) -> Iterator[str]:
    yield from ("", f"## {_code(model.name)}", "")
    if model.target:
        yield f"- Model: {_code(model.target)}"
    if model.source is None:
        yield "- Source: the weights that the model's constructor gives"
    for file in model.source_files[:_MOST_SOURCES]:
        yield f"- Source: {_code(file.path)}, {format_size(file.size)}, SHA-256 `{file.digest}`"
    if len(model.source_files) > _MOST_SOURCES:
        yield f"- And {counted(len(model.source_files) - _MOST_SOURCES, 'more source file')}"
    shared = {key: model.artifacts[0].at("model", key) or {} for key in ("inputs", "graphs")}
    for graph, spec in (
        msgspec.convert(shared | {"source": "model"}, ModelSpec, strict=False).by_graph().items()
    ):
        for name, tensor in spec.tensors.items():
            shape, of = ", ".join(map(str, tensor.axes)), f" of {_code(graph)}" if graph else ""
            yield f"- Input {_code(name)}{of}: {tensor.dtype} {_code(f'[{shape}]')}"
    yield from ("", "| File | Format | Size | Checks passed |", "|---|---|--:|---|")
    for artifact in model.artifacts:
        yield _row(model, artifact)
    warnings = [(artifact.name, warning) for artifact in model.artifacts for warning in artifact.warnings]
    yield from ("", "What the checks could not vouch for:", "") if warnings else ()
    for name, warning in warnings:
        yield f"- {_code(name)}, warning {_code(warning['code'])}: {_text(warning['message'])}"


def _row(model: ShownModel, artifact: ShownArtifact) -> str:
    cells = (
        _code(f"{model.name}/{artifact.at('options', 'file')}").replace("|", "\\|"),
        _text(", ".join([artifact.format, *artifact.steps])),
        format_size(artifact.size),
        _text("; ".join(f"{name}: {result}" if result else name for name, result in artifact.checks())),
    )
    return f"| {' | '.join(cells)} |"


def _code(text: str) -> str:
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    space = " " if "`" in text else ""
    return f"{fence}{space}{escape_controls(text)}{space}{fence}"


def _text(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", escape_controls(text))
