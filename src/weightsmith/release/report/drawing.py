"""A scatter chart as SVG. Matplotlib draws it, and the page's style sheet gives it its colours."""

import io
import math
import warnings
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any
from xml.etree import ElementTree

from markupsafe import Markup

from weightsmith.release.report.scatter import Axis, Scatter

_WIDTH, _HEIGHT = 360, 250
_SVG = "{http://www.w3.org/2000/svg}"
_LONGEST_LABEL = 18
# Where a label may stand, from its dot, in order of preference.
_PLACES = [(side, rise) for rise in (0, 12, -12) for side in (8, -8)]


@lru_cache(maxsize=256)
def _drawn(chart: Scatter) -> bytes:
    import matplotlib.style
    from matplotlib.backends.backend_svg import FigureCanvasSVG
    from matplotlib.figure import Figure

    # Not the user's own settings: a release's page is the same for everyone.
    style = ["default", {"svg.fonttype": "none", "text.parse_math": False, "font.size": 11}]
    with matplotlib.style.context(style), warnings.catch_warnings():  # type: ignore[arg-type]
        # The browser has the letters that Matplotlib's font lacks.
        warnings.filterwarnings("ignore", "Glyph")
        figure = Figure((_WIDTH / 72, _HEIGHT / 72), dpi=72, frameon=False)
        canvas = FigureCanvasSVG(figure)
        axes = figure.add_axes((0.15, 0.1, 0.82, 0.86), frameon=False)
        axes.tick_params(bottom=False, left=False, labelsize=10, pad=2)
        axes.grid()
        _scale(axes, "x", chart.x, [point.x for point in chart.points])
        _scale(axes, "y", chart.y, [point.y for point in chart.points])
        xs, ys = zip(*((point.x, point.y) for point in chart.points), strict=True)
        axes.plot(xs, ys, "o", gid="dots", clip_on=False)
        _label(axes, chart)
        canvas.print_svg(file := io.BytesIO())  # type: ignore[no-untyped-call]
    return file.getvalue()


def _scale(axes: Any, name: str, axis: Axis, values: Sequence[float]) -> None:
    from matplotlib import ticker

    drawn, low, high = getattr(axes, f"{name}axis"), min(values), max(values)
    set_scale, set_limits = getattr(axes, f"set_{name}scale"), getattr(axes, f"set_{name}lim")
    if not axis.is_logarithmic:
        margin = max((high - low) / 6, abs(high) / 200) or 1
        set_limits(low - margin, high + margin)
        drawn.set_major_locator(ticker.MaxNLocator(5))
    elif low > 0:
        set_scale("log")
        margin = max((high / low) ** 0.1, 1.3)
        set_limits(low / margin, high * margin)
        steps = (1, 2, 5) if high / low < 20 else (1, 3) if high / low < 300 else (1,)
        drawn.set_major_locator(
            ticker.MaxNLocator(4) if high / low < 3 else ticker.LogLocator(subs=steps, numticks=7)
        )
    else:
        # A logarithmic axis has no place for an exact result, so this one is linear near zero.
        least = 10.0 ** math.floor(math.log10(min((each for each in values if each > 0), default=1e-4)))
        set_scale("symlog", linthresh=least)
        set_limits(-least / 2, max(3 * high, 10 * least))
        drawn.get_major_locator().set_params(numticks=8)
    drawn.set_minor_locator(ticker.NullLocator())
    drawn.set_major_formatter(lambda value, _: axis.words(float(f"{value:.6g}")))


def _label(axes: Any, chart: Scatter) -> None:
    """A label for which there is no room is left out. The dot still has its name as a tooltip."""
    from matplotlib.transforms import Bbox

    centres = axes.transData.transform([(point.x, point.y) for point in chart.points])
    taken = [Bbox.from_bounds(x - 5, y - 5, 10, 10) for x, y in centres]
    for point, (x, y) in zip(chart.points, centres, strict=True):
        label = point.name if len(point.name) <= _LONGEST_LABEL else f"{point.name[: _LONGEST_LABEL - 1]}…"
        # The browser chooses the font, so a width can only be estimated.
        width = 6.2 * len(label)
        for side, rise in _PLACES:
            box = Bbox.from_bounds(x + side - width * (side < 0), y + rise - 6, width, 12)
            if axes.bbox.x0 <= box.x0 and box.x1 <= _WIDTH and not box.count_overlaps(taken):
                taken.append(box)
                align = "left" if side > 0 else "right"
                axes.text(x + side, y + rise - 4, label, ha=align, transform=None, gid="label")
                break


def draw(chart: Scatter, colour: Callable[[str], str]) -> Markup:
    """`colour` gives a format's CSS class. Of Matplotlib's file, only shapes and places are kept."""
    drawing = ElementTree.fromstring(_drawn(chart))
    groups = [(group.get("id", ""), group) for group in drawing.iter(f"{_SVG}g")]
    svg = ElementTree.Element(
        "svg", {"viewBox": f"0 0 {_WIDTH} {_HEIGHT}", "role": "img", "aria-label": chart.title}
    )
    ticks = ElementTree.SubElement(svg, "g", {"class": "ticks"})
    for name, group in groups:
        if name.startswith(("xtick", "ytick")):
            for line in group.iter(f"{_SVG}path"):
                ElementTree.SubElement(ticks, "path", {"class": "grid", "d": _rounded(line.get("d", ""))})
        for text in group.iter(f"{_SVG}text") if name.startswith(("xtick", "ytick", "label")) else ():
            anchor = text.get("style", "").partition("text-anchor: ")[2].partition(";")[0]
            place = {key: _rounded(text.get(key, "")) for key in "xy"} | {"text-anchor": anchor}
            ElementTree.SubElement(svg if name == "label" else ticks, "text", place).text = text.text
    for point, dot in zip(chart.points, dict(groups)["dots"].iter(f"{_SVG}use"), strict=True):
        place = {f"c{key}": _rounded(dot.get(key, "")) for key in "xy"}
        circle = ElementTree.SubElement(svg, "circle", {"class": colour(point.format), **place, "r": "5"})
        tooltip = f"{point.name}: {chart.x.words(point.x)}, {chart.y.words(point.y)}"
        ElementTree.SubElement(circle, "title").text = tooltip
    return Markup(ElementTree.tostring(svg, encoding="unicode"))


def _rounded(numbers: str) -> str:
    """Whole units, so that the last bit of a logarithm can't change the page."""
    return " ".join(word if word.isalpha() else str(round(round(float(word), 3))) for word in numbers.split())
