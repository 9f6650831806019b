"""The report's scatter charts: which figures are plotted against which, and the SVG for them.

Matplotlib lays a chart out, and the page's style sheet gives it its colours.
"""

import io
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any
from xml.etree import ElementTree

from markupsafe import Markup

from weightsmith.release.overview import ShownModel
from weightsmith.text import counted, figure, format_milliseconds, format_size

_WIDTH = 360
_HEIGHT = 250
_SVG = "{http://www.w3.org/2000/svg}"
_LONGEST_LABEL = 18
# Where a label may stand, as x and y offsets from its dot, in order of preference.
_LABEL_OFFSETS = [(8, 0), (-8, 0), (8, 12), (-8, 12), (8, -12), (-8, -12)]


@dataclass(frozen=True)
class Axis:
    """How a quantity is scaled, and how its values are written at ticks and in tooltips."""

    format_value: Callable[[float], str]
    is_logarithmic: bool = True


@dataclass(frozen=True)
class Point:
    """An artifact or the source. Its format decides its colour."""

    name: str
    format: str
    x: float
    y: float


@dataclass(frozen=True)
class Scatter:
    """What one chart shows."""

    title: str
    caption: str
    x: Axis
    y: Axis
    points: tuple[Point, ...]


def _format_error(error: float) -> str:
    if not error:
        return "exact"
    return figure(float(error), 3)


_SIZE = Axis(format_size)
_LATENCY = Axis(format_milliseconds)
_ERROR = Axis(_format_error)
_SCORE = Axis(lambda score: figure(float(score), 4), is_logarithmic=False)


def scatters(model: ShownModel) -> list[Scatter]:
    """The charts for which the model's artifacts have figures. A chart may still have no points."""
    sizes = {artifact.name: max(artifact.size, 1) for artifact in model.artifacts}
    errors = _numbers(model, "checks", "outputs", "error")
    return [
        *_error_charts(model, sizes, errors),
        *_metric_charts(model, sizes),
        *_latency_charts(model, sizes, errors),
    ]


def scatter_svg(chart: Scatter, colour: Callable[[str], str]) -> Markup:
    """The chart as an <svg> element. `colour` gives a format's CSS class.

    Of Matplotlib's own SVG, only the positions of the grid lines, texts and dots are kept.
    """
    drawing = ElementTree.fromstring(_matplotlib_svg(chart))
    svg = ElementTree.Element(
        "svg", {"viewBox": f"0 0 {_WIDTH} {_HEIGHT}", "role": "img", "aria-label": chart.title}
    )
    ticks = ElementTree.SubElement(svg, "g", {"class": "ticks"})
    dots: list[ElementTree.Element] = []
    for group in drawing.iter(f"{_SVG}g"):
        group_id = group.get("id", "")
        if group_id.startswith(("xtick", "ytick")):
            for line in group.iter(f"{_SVG}path"):
                ElementTree.SubElement(ticks, "path", {"class": "grid", "d": _rounded(line.get("d", ""))})
            _copy_texts(group, ticks)
        elif group_id == "label":
            _copy_texts(group, svg)
        elif group_id == "dots":
            dots = list(group.iter(f"{_SVG}use"))
    for point, dot in zip(chart.points, dots, strict=True):
        centre = {"cx": _rounded(dot.get("x", "")), "cy": _rounded(dot.get("y", ""))}
        circle = ElementTree.SubElement(svg, "circle", {"class": colour(point.format), **centre, "r": "5"})
        tooltip = f"{point.name}: {chart.x.format_value(point.x)}, {chart.y.format_value(point.y)}"
        ElementTree.SubElement(circle, "title").text = tooltip
    return Markup(ElementTree.tostring(svg, encoding="unicode"))


def _error_charts(
    model: ShownModel, sizes: Mapping[str, float], errors: Mapping[str, float]
) -> list[Scatter]:
    """Size against the outputs' error or, if no outputs were compared, against the error of the cast."""
    caption = "relative L2 of the outputs"
    if not errors:
        caption = "relative L2 of the weights' cast"
        # A cast's error is the whole distance from the source only where nothing else was done.
        only_cast = {
            artifact.name
            for artifact in model.artifacts
            if not artifact.parent and not artifact.options.get("prune")
        }
        cast_errors = _numbers(model, "details", "cast", "error")
        errors = {name: error for name, error in cast_errors.items() if name in only_cast}
    if not errors:
        return []
    return [Scatter("Size against error", caption, _SIZE, _ERROR, _points(model, sizes, errors))]


def _metric_charts(model: ShownModel, sizes: Mapping[str, float]) -> list[Scatter]:
    scores = _numbers(model, "checks", "metric", "artifact")
    if not scores:
        return []
    points = _points(model, sizes, scores)
    # Artifacts with different metrics have no one source score.
    source_scores = set(_numbers(model, "checks", "metric", "source").values())
    if len(source_scores) == 1 and model.source_size:
        points += (_source_point(model.source_size, source_scores.pop()),)
    return [Scatter("Size against metric", "higher is better", _SIZE, _SCORE, points)]


def _latency_charts(
    model: ShownModel, sizes: Mapping[str, float], errors: Mapping[str, float]
) -> list[Scatter]:
    charts = []
    # Timings of different work, or with different numbers of threads, don't belong on one axis.
    settings = {name: (timing.threads, timing.workload) for name, timing in model.timings.items()}
    for threads, workload in sorted(set(settings.values())):
        timings = {name: model.timings[name] for name in settings if settings[name] == (threads, workload)}
        medians = {name: timing.median_ms for name, timing in timings.items()}
        size_points = _points(model, sizes, medians)
        error_points = _points(model, medians, errors)
        # The source is plotted only if all these artifacts were timed beside the same run of it.
        source_times = {timing.source_ms for timing in timings.values()}
        source_ms = source_times.pop()
        if source_ms and not source_times:
            error_points += (_source_point(source_ms, 0),)
            if model.source_size:
                size_points += (_source_point(model.source_size, source_ms),)
        caption = ", ".join(filter(None, ["median", counted(threads, "thread"), workload]))
        charts.append(Scatter("Size against latency", caption, _SIZE, _LATENCY, size_points))
        charts.append(Scatter("Latency against error", caption, _LATENCY, _ERROR, error_points))
    return charts


def _numbers(model: ShownModel, *keys: str) -> dict[str, float]:
    """The number under these keys of each artifact's manifest, for the artifacts that have one."""
    numbers = {artifact.name: artifact.number(*keys) for artifact in model.artifacts}
    return {name: number for name, number in numbers.items() if number is not None}


def _points(model: ShownModel, xs: Mapping[str, float], ys: Mapping[str, float]) -> tuple[Point, ...]:
    """A point for each artifact that has both an x and a y."""
    return tuple(
        Point(artifact.name, artifact.format, xs[artifact.name], ys[artifact.name])
        for artifact in model.artifacts
        if artifact.name in xs and artifact.name in ys
    )


def _source_point(x: float, y: float) -> Point:
    return Point("source", "source", x, y)


@lru_cache(maxsize=256)
def _matplotlib_svg(chart: Scatter) -> bytes:
    import matplotlib.style
    from matplotlib.backends.backend_svg import FigureCanvasSVG
    from matplotlib.figure import Figure

    xs = [point.x for point in chart.points]
    ys = [point.y for point in chart.points]
    file = io.BytesIO()
    # The user's own settings are not used, so that a release's page is the same for everyone.
    style = ["default", {"svg.fonttype": "none", "text.parse_math": False, "font.size": 11}]
    with matplotlib.style.context(style), warnings.catch_warnings():  # type: ignore[arg-type]
        # The browser has the letters that Matplotlib's font lacks.
        warnings.filterwarnings("ignore", "Glyph")
        drawing = Figure((_WIDTH / 72, _HEIGHT / 72), dpi=72, frameon=False)
        canvas = FigureCanvasSVG(drawing)
        axes = drawing.add_axes((0.15, 0.1, 0.82, 0.86), frameon=False)
        axes.tick_params(bottom=False, left=False, labelsize=10, pad=2)
        axes.grid()
        _set_up_axis(axes, "x", chart.x, xs)
        _set_up_axis(axes, "y", chart.y, ys)
        axes.plot(xs, ys, "o", gid="dots", clip_on=False)
        _add_labels(axes, chart)
        canvas.print_svg(file)  # type: ignore[no-untyped-call]
    return file.getvalue()


def _set_up_axis(axes: Any, name: str, axis: Axis, values: Sequence[float]) -> None:
    """Choose the scale, limits and ticks of Matplotlib's axis `name`, which is "x" or "y"."""
    from matplotlib import ticker

    drawn_axis = getattr(axes, f"{name}axis")
    set_scale = getattr(axes, f"set_{name}scale")
    set_limits = getattr(axes, f"set_{name}lim")
    low = min(values)
    high = max(values)
    if not axis.is_logarithmic:
        margin = max((high - low) / 6, abs(high) / 200) or 1
        set_limits(low - margin, high + margin)
        drawn_axis.set_major_locator(ticker.MaxNLocator(5))
    elif low > 0:
        set_scale("log")
        margin = max((high / low) ** 0.1, 1.3)
        set_limits(low / margin, high * margin)
        drawn_axis.set_major_locator(_log_locator(high / low))
    else:
        # A logarithmic axis has no place for an exact result, so this one is linear near zero.
        smallest = min((value for value in values if value > 0), default=1e-4)
        linear_below = 10.0 ** math.floor(math.log10(smallest))
        set_scale("symlog", linthresh=linear_below)
        set_limits(-linear_below / 2, max(3 * high, 10 * linear_below))
        drawn_axis.get_major_locator().set_params(numticks=8)
    drawn_axis.set_minor_locator(ticker.NullLocator())
    drawn_axis.set_major_formatter(lambda value, _: axis.format_value(float(f"{value:.6g}")))


def _log_locator(ratio: float) -> Any:
    """Ticks for a logarithmic axis whose highest value is `ratio` times its lowest."""
    from matplotlib import ticker

    if ratio < 3:
        return ticker.MaxNLocator(4)
    if ratio < 20:
        return ticker.LogLocator(subs=(1, 2, 5), numticks=7)
    if ratio < 300:
        return ticker.LogLocator(subs=(1, 3), numticks=7)
    return ticker.LogLocator(subs=(1,), numticks=7)


def _add_labels(axes: Any, chart: Scatter) -> None:
    """Write each point's name beside its dot. A label without room is left out; the tooltip still has it."""
    from matplotlib.transforms import Bbox

    centres = axes.transData.transform([(point.x, point.y) for point in chart.points])
    taken = [Bbox.from_bounds(x - 5, y - 5, 10, 10) for x, y in centres]
    for point, (x, y) in zip(chart.points, centres, strict=True):
        label = point.name
        if len(label) > _LONGEST_LABEL:
            label = f"{label[: _LONGEST_LABEL - 1]}…"
        # The browser chooses the font, so a width can only be estimated.
        width = 6.2 * len(label)
        for dx, dy in _LABEL_OFFSETS:
            if dx > 0:
                left, align = x + dx, "left"
            else:
                left, align = x + dx - width, "right"
            box = Bbox.from_bounds(left, y + dy - 6, width, 12)
            if axes.bbox.x0 <= box.x0 and box.x1 <= _WIDTH and not box.count_overlaps(taken):
                taken.append(box)
                axes.text(x + dx, y + dy - 4, label, ha=align, transform=None, gid="label")
                break


def _copy_texts(group: ElementTree.Element, parent: ElementTree.Element) -> None:
    """Add the texts in one of Matplotlib's groups to `parent`, with only their position and alignment."""
    for text in group.iter(f"{_SVG}text"):
        anchor = text.get("style", "").partition("text-anchor: ")[2].partition(";")[0]
        position = {"x": _rounded(text.get("x", "")), "y": _rounded(text.get("y", "")), "text-anchor": anchor}
        ElementTree.SubElement(parent, "text", position).text = text.text


def _rounded(attribute: str) -> str:
    """Round an SVG attribute's numbers to integers, so that a logarithm's last bit can't change the page."""
    words = []
    for word in attribute.split():
        if word.isalpha():
            words.append(word)
        else:
            words.append(str(round(round(float(word), 3))))
    return " ".join(words)
