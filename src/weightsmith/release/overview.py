"""Models and their artifacts as the report and the model card show them."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from weightsmith.bench.timings import Timing
from weightsmith.engine.phrases import GATES, run_phrases, sizes_by_graph
from weightsmith.findings import Finding, accepted_failures_in, accepted_warnings_in, notes_in, warnings_in
from weightsmith.formats.registry import viewer_of
from weightsmith.schema.dims import describe_limits
from weightsmith.text import figure, format_size, percent

# Keys of a check's result that are shown after their number, as in "3 tensors".
_COUNTS = ("tensors", "files", "recomputed", "compared", "run")
# Keys that are shown along with the number of samples.
_RUN_KEYS = ("synthetic", "steps", "computed_in")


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
        """Each check that it passed, with what was measured, and the codes of accepted warnings."""
        for name, result in self._checks.items():
            if name == "accepted":
                if codes := accepted_warnings_in(self._checks):
                    yield name, ", ".join(codes)
            elif name not in ("graphs", "not_run"):
                yield name.replace("_", " "), _describe_check(name, result)

    def sizes(self) -> Iterator[tuple[str, str]]:
        """Each dynamic axis, with the range that the recipe declares and the sizes that were tried."""
        # A file that was not run has its ranges only among its details.
        details = self.graphs or {"": self.at("details") or {}}
        tried = sizes_by_graph(self._checks)
        if not any(tried.values()):
            tried = {graph: each.get("size_ranges", {}) for graph, each in details.items()}
        for graph, axes in tried.items():
            for dim, sizes in axes.items():
                name = f"{graph}.{dim}" if len(tried) > 1 else dim
                yield name, _describe_sizes(sizes)

    @property
    def is_not_run(self) -> bool:
        """Whether the recipe has `check.run: false` for it."""
        return "not_run" in self._checks

    @property
    def accepted_failures(self) -> list[Finding]:
        return accepted_failures_in(self._checks)

    @property
    def _checks(self) -> Mapping[str, Any]:
        return self.at("checks") or {}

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

    @property
    def sizes(self) -> dict[tuple[str, str], list[str]]:
        """Each of the artifacts' `sizes` once, with the names of those that have it."""
        names: dict[tuple[str, str], list[str]] = {}
        for artifact in self.artifacts:
            for axis in artifact.sizes():
                names.setdefault(axis, []).append(artifact.name)
        return names


@dataclass(frozen=True)
class NotBuilt:
    """An artifact that has failed, or that was not built because of another task's failure."""

    task: str
    has_failed: bool
    reason: str
    # Whether the files of an earlier build are still in the artifacts folder.
    has_old_files: bool = False

    @property
    def recipe(self) -> str:
        return self.task.partition(":")[0]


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


def _describe_check(name: str, result: Any) -> str:
    """What one check measured, in a few words."""
    if not isinstance(result, Mapping):
        return figure(result)
    gate = GATES.get(name)
    if gate and set(gate.keys) <= result.keys():
        if "least" in result:
            return f"{gate.measured(result)} ≥ {gate.as_text(result['least'])}"
        return gate.measured(result)
    if name == "max_size" and {"size", "limit"} <= result.keys():
        return f"{format_size(result['size'])} ≤ {format_size(result['limit'])}"
    return _describe_keys(result)


def _describe_sizes(sizes: Mapping[str, Any]) -> str:
    """Such as `declared up to 3000, tried from 1 to 3000`."""
    limits = describe_limits(sizes)
    declared = f"declared {limits}" if limits else "no range declared"
    if "tried" not in sizes:
        return f"{declared}, not tried"
    lowest, highest = sizes["tried"]
    if lowest == highest:
        return f"{declared}, tried only at {lowest}"
    return f"{declared}, tried from {lowest} to {highest}"


def _describe_keys(result: Mapping[str, Any]) -> str:
    """The result of any other check, key by key."""
    parts = []
    for key, value in result.items():
        if key == "error" and result.get("tolerance") is not None:
            parts.append(f"error {figure(value)} ≤ {figure(result['tolerance'], 3)}")
        elif key == "samples" and "real" in result:
            parts += run_phrases(result)
        elif key in _RUN_KEYS and "real" in result:
            continue
        elif type(value) is int and key in _COUNTS:
            parts.append(f"{value:,} {key}")
        elif key not in ("tolerance", "real") and isinstance(value, str | int | float):
            parts.append(f"{key.replace('_', ' ')} {figure(value)}")
    return ", ".join(parts)
