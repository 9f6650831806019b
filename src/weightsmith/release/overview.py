"""Models and their artifacts as the report and the model card tell of them."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from weightsmith.bench.timings import Timing
from weightsmith.formats.registry import viewer_of
from weightsmith.units import counted, format_size

# Results that read better after their number.
_COUNTS = ("tensors", "files", "recomputed", "compared", "run")


@dataclass(frozen=True)
class ShownFile:
    path: str
    size: int
    digest: str | None


@dataclass(frozen=True)
class ShownArtifact:
    name: str
    options: Mapping[str, Any]
    # Its manifest; None for one that is shown only because others are made from it.
    manifest: Mapping[str, Any] | None
    files: list[ShownFile]

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def format(self) -> str:
        return str(self.options["format"])

    @property
    def parent(self) -> str | None:
        return self.options.get("from")

    @property
    def steps(self) -> list[str]:
        """What was done on the way to it, in a few words each."""
        options, steps = self.options, []
        if dropped := self.at("dropped", "tensors"):
            steps.append(f"{len(dropped):,} dropped")
        if prune := options.get("prune"):
            steps.append(f"pruned {prune['pattern'] or percent(prune['sparsity'])}")
        if options.get("dtype"):
            steps.append(options["dtype"])
        if len(graphs := self.graphs) > 1:
            steps.append(" + ".join(graphs))
        return steps + viewer_of(self.format).steps(options, self.at("details") or {})

    @property
    def graphs(self) -> Mapping[str, Any]:
        """For a folder of graphs, the details of each."""
        return graph_details(self.manifest or {})

    def at(self, *keys: str) -> Any:
        """A value of the manifest, or None. Other packages' formats put there what they like."""
        value: Any = self.manifest
        if keys[0] == "details" and self.graphs:
            # All the graphs are made with the same options, from the same weights.
            value = {"details": next(iter(self.graphs.values()))}
        for key in keys:
            value = value.get(key) if isinstance(value, Mapping) else None
        return value

    def number(self, *keys: str) -> float | None:
        return finite(self.at(*keys))

    def checks(self) -> Iterator[tuple[str, str]]:
        """Each check that it passed, with what was measured."""
        for name, result in (self.at("checks") or {}).items():
            if name != "graphs":
                yield name.replace("_", " "), _measured(name, result)

    @property
    def warnings(self) -> list[Mapping[str, str]]:
        return list(self.at("warnings") or ())


@dataclass(frozen=True)
class ShownModel:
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
        return [artifact for artifact in self.lineage if artifact.manifest is not None]


def graph_details(manifest: Mapping[str, Any]) -> Mapping[str, Any]:
    """Each graph's details by its name, or none for an artifact that is no folder of graphs."""
    details = manifest.get("details") or {}
    graphs = details.get("graphs") if details.keys() <= {"graphs", "side_files"} else None
    return graphs if isinstance(graphs, Mapping) else {}


def finite(value: Any) -> float | None:
    return value if type(value) in (int, float) and math.isfinite(value) else None


def figure(value: Any, digits: int = 2) -> str:
    """`0.0092`, `2.7e-4`, `1,024`."""
    if isinstance(value, float):
        if value and abs(value) < 1e-3:
            mantissa, _, exponent = f"{value:.{digits - 1}e}".partition("e")
            return f"{float(mantissa):g}e{int(exponent)}"
        return f"{value:,.0f}" if abs(value) >= 10**digits else f"{value:.{digits}g}"
    return f"{value:,}" if type(value) is int else str(value)


def percent(share: float) -> str:
    """Only nothing reads 0%, and only all 100%."""
    if 0 < share < 0.001:
        return "<0.1%"
    return f"{min(round(100 * share, 1), 99.9 if share < 1 else math.inf):,g}%"


def _measured(name: str, result: Any) -> str:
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
    parts = []
    for key, value in result.items():
        if key == "error" and result.get("tolerance") is not None:
            parts.append(f"error {figure(value)} ≤ {figure(result['tolerance'], 3)}")
        elif key == "samples" and "real" in result:
            parts.append(counted(value, "real sample" if result["real"] else "noise sample"))
        elif type(value) is int and key in _COUNTS:
            parts.append(f"{value:,} {key}")
        elif key not in ("tolerance", "real") and isinstance(value, str | int | float):
            parts.append(f"{key.replace('_', ' ')} {figure(value)}")
    return ", ".join(parts)
