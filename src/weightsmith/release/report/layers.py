"""Sparsity and cast error by layer: one column per tensor, and one SVG path for them all."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from weightsmith.release.overview import ShownArtifact, ShownModel, figure, finite, percent
from weightsmith.units import counted

# About one to a pixel. Past this, a column stands for several tensors, and shows the highest.
MOST_COLUMNS = 400


@dataclass(frozen=True)
class LayerChart:
    title: str
    # Artifacts with the very same figures share a chart.
    artifacts: list[str]
    format: str
    caption: str
    top: str
    highest: str
    # Ten units to a column, and a hundred high.
    path: str
    # For each column, an index into the model's `names`, and its figure.
    tensors: list[int]
    figures: list[str]


class LayerCharts:
    def __init__(self, model: ShownModel) -> None:
        # Once for all of a model's charts: the names would be most of the page.
        self._indexes: dict[str, int] = {}
        charts: dict[object, LayerChart] = {}
        for artifact in model.artifacts:
            for chart in self._charts(artifact):
                key = (chart.title, chart.caption, *chart.tensors, *chart.figures)
                charts.setdefault(key, chart).artifacts.append(artifact.name)
        self.charts = sorted(charts.values(), key=lambda chart: chart.title, reverse=True)
        self.names = list(self._indexes)

    def _charts(self, artifact: ShownArtifact) -> Iterator[LayerChart]:
        if any((shares := _values(artifact, "sparsity", "sparsity")).values()):
            total = percent(artifact.number("details", "sparsity", "sparsity") or 0)
            yield self._chart("Sparsity", artifact, shares, f"{total} zeros", 1, percent)
        if any((errors := _values(artifact, "cast", "error")).values()):
            notes = [f"{figure(artifact.at('details', 'cast', 'error'))} in all"]
            for key in ("overflow", "non_finite", "flushed_to_zero"):
                count = artifact.at("details", "cast", key)
                notes += [f"{figure(count)} {key.replace('_', ' ')}"] if count else []
            yield self._chart("Cast error", artifact, errors, ", ".join(notes), max(errors.values()), figure)

    def _chart(
        self,
        title: str,
        artifact: ShownArtifact,
        values: dict[str, float],
        caption: str,
        top: float,
        shown: Callable[[float], str],
    ) -> LayerChart:
        names, width = list(values), math.ceil(len(values) / MOST_COLUMNS)
        columns = [max(names[at : at + width], key=values.__getitem__) for at in range(0, len(names), width)]
        bar = 8 if len(columns) < 100 else 10
        heights = (math.ceil(100 * values[name] / top) for name in columns)
        highest = max(columns, key=values.__getitem__)
        caption += f", {counted(len(names), 'tensor')}" + (
            f", the highest of every {width}" if width > 1 else ""
        )
        return LayerChart(
            title,
            [],
            artifact.format,
            caption,
            shown(top),
            f"{shown(values[highest])} in {highest}",
            "".join(f"M{10 * at} 100h{bar}v-{high}h-{bar}z" for at, high in enumerate(heights) if high > 0),
            [self._indexes.setdefault(name, len(self._indexes)) for name in columns],
            [shown(values[name]) for name in columns],
        )


def _values(artifact: ShownArtifact, group: str, key: str) -> dict[str, float]:
    rows = artifact.at("details", group, "tensors")
    items = rows.items() if isinstance(rows, Mapping) else ()
    found = ((name, finite(row.get(key))) for name, row in items if isinstance(row, Mapping))
    return {name: value for name, value in found if value is not None}
