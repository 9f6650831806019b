"""Models and their artifacts as the report and the model card show them, and how figures are written."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from weightsmith.bench.timings import Timing
from weightsmith.findings import Finding, notes_in, warnings_in
from weightsmith.formats.registry import viewer_of
from weightsmith.text import counted, format_size

# Keys of a check's result that are shown after their number, as in "3 tensors".
_COUNTS = ("tensors", "files", "recomputed", "compared", "run")


@dataclass(frozen=True)
class ShownFile:
    """A file of an artifact or a source. A project's report has no digests for sources."""

    path: str
    size: int
    digest: str | None


@dataclass(frozen=True)
class ShownArtifact:
    """An artifact, with what its recipe and its manifest say about it."""

    name: str
    options: Mapping[str, Any]
    # Its manifest; None for one that is shown only because others are made from it.
    manifest: Mapping[str, Any] | None
    files: list[ShownFile]

    @property
    def size(self) -> int:
        """The bytes of all its files, without the manifest."""
        return sum(file.size for file in self.files)

    @property
    def format(self) -> str:
        return str(self.options["format"])

    @property
    def parent(self) -> str | None:
        """The name of the artifact that it is made from."""
        return self.options.get("from")

    @property
    def steps(self) -> list[str]:
        """What was done to make it, in a few words each."""
        options = self.options
        steps = []
        if dropped := self.at("dropped", "tensors"):
            steps.append(f"{len(dropped):,} dropped")
        if prune := options.get("prune"):
            steps.append(f"pruned {prune['pattern'] or percent(prune['sparsity'])}")
        if options.get("dtype"):
            steps.append(options["dtype"])
        if len(self.graphs) > 1:
            steps.append(" + ".join(self.graphs))
        return steps + viewer_of(self.format).steps(options, self.at("details") or {})

    @property
    def graphs(self) -> Mapping[str, Any]:
        """For a folder of graphs, the details of each."""
        return graph_details(self.manifest or {})

    def at(self, *keys: str) -> Any:
        """The manifest's value under these nested keys, or None. A plugin's format may put anything there."""
        value: Any = self.manifest
        if keys[0] == "details" and self.graphs:
            # All the graphs are made with the same options, from the same weights.
            value = {"details": next(iter(self.graphs.values()))}
        for key in keys:
            if not isinstance(value, Mapping):
                return None
            value = value.get(key)
        return value

    def number(self, *keys: str) -> float | None:
        """Like `at`, but None for anything that is not a finite number."""
        return finite(self.at(*keys))

    def checks(self) -> Iterator[tuple[str, str]]:
        """Each check that it passed, with what was measured."""
        for name, result in (self.at("checks") or {}).items():
            if name != "graphs":
                yield name.replace("_", " "), _describe_check(name, result)

    @property
    def warnings(self) -> list[Finding]:
        return warnings_in(self.manifest or {})

    @property
    def notes(self) -> list[Finding]:
        return notes_in(self.manifest or {})


@dataclass(frozen=True)
class ShownModel:
    """A recipe's source and artifacts."""

    name: str
    # The dotted name of the model's class or function.
    target: str | None
    # None where the constructor gives the weights.
    source: str | None
    source_files: list[ShownFile]
    # Parents come before the artifacts made from them.
    lineage: list[ShownArtifact]
    # By artifact. A release has none, since they hold for one machine.
    timings: Mapping[str, Timing] = field(default_factory=dict)

    @property
    def source_size(self) -> int:
        return sum(file.size for file in self.source_files)

    @property
    def artifacts(self) -> list[ShownArtifact]:
        """The lineage without the parents that were not released."""
        return [artifact for artifact in self.lineage if artifact.manifest is not None]

    @property
    def notes(self) -> dict[Finding, list[str]]:
        """Each note once, with the names of the artifacts that have it. Most are about the shared source."""
        names: dict[Finding, list[str]] = {}
        for artifact in self.artifacts:
            for note in artifact.notes:
                names.setdefault(note, []).append(artifact.name)
        return names


def graph_details(manifest: Mapping[str, Any]) -> Mapping[str, Any]:
    """Each graph's details by its name. It is empty unless the artifact is a folder of graphs."""
    details = manifest.get("details") or {}
    graphs = details.get("graphs")
    if isinstance(graphs, Mapping) and details.keys() <= {"graphs", "side_files"}:
        return graphs
    return {}


def finite(value: Any) -> float | None:
    """The value if it is a finite int or float, and otherwise None."""
    if type(value) not in (int, float) or not math.isfinite(value):
        return None
    number: float = value
    return number


def figure(value: Any, digits: int = 2) -> str:
    """A number to `digits` significant figures: `0.0092`, `2.7e-4`, `1,024`. Text stays as it is."""
    if type(value) is int:
        return f"{value:,}"
    if not isinstance(value, float):
        return str(value)
    if 0 < abs(value) < 1e-3:
        mantissa, _, exponent = f"{value:.{digits - 1}e}".partition("e")
        return f"{float(mantissa):g}e{int(exponent)}"
    if abs(value) >= 10**digits:
        return f"{value:,.0f}"
    return f"{value:.{digits}g}"


def percent(share: float) -> str:
    """A share as a percentage. Nothing is rounded to 0% or 100%."""
    if 0 < share < 0.001:
        return "<0.1%"
    rounded = round(100 * share, 1)
    if share < 1:
        rounded = min(rounded, 99.9)
    return f"{rounded:,g}%"


def _describe_check(name: str, result: Any) -> str:
    """What one check measured, in a few words."""
    if not isinstance(result, Mapping):
        return figure(result)
    if name == "metric" and {"source", "artifact"} <= result.keys():
        return f"{figure(result['source'], 4)} → {figure(result['artifact'], 4)}"
    if name == "accuracy" and {"source", "artifact"} <= result.keys():
        return f"{percent(result['source'])} → {percent(result['artifact'])}"
    if name == "accepted":
        return ", ".join(result.get("warnings", ()))
    if name == "top1" and {"agreement", "least"} <= result.keys():
        return f"{percent(result['agreement'])} ≥ {percent(result['least'])}"
    if name == "max_size" and {"size", "limit"} <= result.keys():
        return f"{format_size(result['size'])} ≤ {format_size(result['limit'])}"
    return _describe_keys(result)


def _describe_keys(result: Mapping[str, Any]) -> str:
    """The result of any other check, key by key."""
    parts = []
    for key, value in result.items():
        if key == "error" and result.get("tolerance") is not None:
            parts.append(f"error {figure(value)} ≤ {figure(result['tolerance'], 3)}")
        elif key == "samples" and "real" in result:
            noun = "real sample" if result["real"] else "noise sample"
            parts.append(counted(value, noun))
        elif type(value) is int and key in _COUNTS:
            parts.append(f"{value:,} {key}")
        elif key not in ("tolerance", "real") and isinstance(value, str | int | float):
            parts.append(f"{key.replace('_', ' ')} {figure(value)}")
    return ", ".join(parts)
