"""Sparsity and cast error by layer: one column per tensor, and one SVG path for them all."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from weightsmith.release.overview import ShownArtifact, ShownModel, finite
from weightsmith.text import counted, figure, percent

# About one to a pixel. Past this, a column stands for several tensors, and shows the highest.
MAX_COLUMNS = 400
# The path's units. page.html and page.js assume them too.
_COLUMN_WIDTH = 10
_CHART_HEIGHT = 100


@dataclass(frozen=True)
class LayerChart:
    """A bar chart of one figure, such as sparsity, over a model's tensors."""

    title: str
    # Artifacts with the very same figures share a chart.
    artifacts: list[str]
    format: str
    caption: str
    # The label at the top of the axis.
    top: str
    # The highest figure, with its tensor's name.
    highest: str
    # SVG path data for all the bars.
    path: str
    # For each column, an index into `LayerCharts.names`, and its figure.
    tensors: list[int]
    figures: list[str]


class LayerCharts:
    """A model's `charts`, and the tensor `names` that they share to keep the page small."""

    def __init__(self, model: ShownModel) -> None:
        self._indexes: dict[str, int] = {}
        charts: dict[object, LayerChart] = {}
        for artifact in model.artifacts:
            for chart in self._charts_of(artifact):
                key = (chart.title, chart.caption, *chart.tensors, *chart.figures)
                charts.setdefault(key, chart).artifacts.append(artifact.name)
        self.charts = sorted(charts.values(), key=lambda chart: chart.title, reverse=True)
        self.names = list(self._indexes)

    def _charts_of(self, artifact: ShownArtifact) -> Iterator[LayerChart]:
        sparsities = _values_by_tensor(artifact, "sparsity", "sparsity")
        if any(sparsities.values()):
            total = percent(artifact.number("details", "sparsity", "sparsity") or 0)
            yield self._chart("Sparsity", artifact, sparsities, f"{total} zeros", 1, percent)
        errors = _values_by_tensor(artifact, "cast", "error")
        if any(errors.values()):
            caption = _cast_caption(artifact)
            yield self._chart("Cast error", artifact, errors, caption, max(errors.values()), figure)

    def _chart(
        self,
        title: str,
        artifact: ShownArtifact,
        values: dict[str, float],
        caption: str,
        top: float,
        format_value: Callable[[float], str],
    ) -> LayerChart:
        names = list(values)
        per_column = math.ceil(len(names) / MAX_COLUMNS)
        groups = [names[start : start + per_column] for start in range(0, len(names), per_column)]
        columns = [max(group, key=values.__getitem__) for group in groups]
        highest = max(columns, key=values.__getitem__)
        caption += f", {counted(len(names), 'tensor')}"
        if per_column > 1:
            caption += f", the highest of every {per_column}"
        return LayerChart(
            title=title,
            artifacts=[],
            format=artifact.format,
            caption=caption,
            top=format_value(top),
            highest=f"{format_value(values[highest])} in {highest}",
            path=_bars_path([math.ceil(_CHART_HEIGHT * values[name] / top) for name in columns]),
            tensors=[self._indexes.setdefault(name, len(self._indexes)) for name in columns],
            figures=[format_value(values[name]) for name in columns],
        )


def _bars_path(heights: list[int]) -> str:
    # Gaps between the bars help only while there are few of them.
    width = _COLUMN_WIDTH - 2 if len(heights) < 100 else _COLUMN_WIDTH
    return "".join(
        f"M{_COLUMN_WIDTH * column} {_CHART_HEIGHT}h{width}v-{height}h-{width}z"
        for column, height in enumerate(heights)
        if height > 0
    )


def _cast_caption(artifact: ShownArtifact) -> str:
    parts = [f"{figure(artifact.at('details', 'cast', 'error'))} in all"]
    for key in ("overflow", "non_finite", "flushed_to_zero"):
        if count := artifact.at("details", "cast", key):
            parts.append(f"{figure(count)} {key.replace('_', ' ')}")
    return ", ".join(parts)


def _values_by_tensor(artifact: ShownArtifact, group: str, key: str) -> dict[str, float]:
    """The finite values of `details.GROUP.tensors.NAME.KEY` in the artifact's manifest."""
    rows = artifact.at("details", group, "tensors")
    if not isinstance(rows, Mapping):
        return {}
    values = {}
    for name, row in rows.items():
        if not isinstance(row, Mapping):
            continue
        value = finite(row.get(key))
        if value is not None:
            values[name] = value
    return values
