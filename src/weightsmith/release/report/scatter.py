"""Size against error or metric: where each artifact's dot and label go."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from weightsmith.release.overview import ShownModel, figure
from weightsmith.units import format_size

WIDTH, HEIGHT = 360, 250
LEFT, RIGHT, TOP, BOTTOM = 46, 352, 10, 226
_MARGIN = 16
# The room above an exact result, which a logarithmic axis has no place for.
_EXACT_BAND = 34
_LETTER, _LINE, _LONGEST_LABEL = 6.2, 12, 18

Box = tuple[float, float, float, float]
Ticks = list[tuple[int, str]]


@dataclass(frozen=True)
class Point:
    name: str
    format: str
    size: int
    value: float


@dataclass(frozen=True)
class Dot:
    x: int
    y: int
    format: str
    title: str
    # Empty where there is no room for it.
    label: str
    label_x: int
    label_y: int


@dataclass(frozen=True)
class Scatter:
    title: str
    caption: str
    dots: list[Dot]
    x_ticks: Ticks
    y_ticks: Ticks


def scatters(model: ShownModel) -> Iterator[Scatter]:
    def points(*keys: str) -> list[Point]:
        values = ((artifact, artifact.number(*keys)) for artifact in model.artifacts)
        return [
            Point(each.name, each.format, each.size, value) for each, value in values if value is not None
        ]

    only_cast = {each.name for each in model.artifacts if not (each.parent or each.options.get("prune"))}
    if errors := points("checks", "outputs", "error"):
        yield _scatter("Size against error", "relative L2 of the outputs", errors, _error_axis)
    # A cast's error is the whole distance from the source only where nothing else was done.
    elif errors := [point for point in points("details", "cast", "error") if point.name in only_cast]:
        yield _scatter("Size against error", "relative L2 of the weights' cast", errors, _error_axis)
    if scores := points("checks", "metric", "artifact"):
        baselines = {point.value for point in points("checks", "metric", "source")}
        # Artifacts with different metrics have no one source score.
        if len(baselines) == 1 and model.source_size:
            scores.append(Point("source", "source", model.source_size, baselines.pop()))
        yield _scatter("Size against metric", "higher is better", scores, _metric_axis)


def _scatter(
    title: str, caption: str, points: list[Point], axis: Callable[[list[float]], tuple[list[int], Ticks]]
) -> Scatter:
    xs, x_ticks = _size_axis([max(point.size, 1) for point in points])
    ys, y_ticks = axis([point.value for point in points])
    taken: list[Box] = [(x - 5, y - 5, x + 5, y + 5) for x, y in zip(xs, ys, strict=True)]
    dots = []
    for point, x, y in zip(points, xs, ys, strict=True):
        label = point.name if len(point.name) <= _LONGEST_LABEL else f"{point.name[: _LONGEST_LABEL - 1]}…"
        box = _free_box(x, y, len(label) * _LETTER, taken)
        taken += [box] if box else []
        text = f"{point.name}: {format_size(point.size)}, {figure(point.value, 4)}"
        label_at = (label, round(box[0]), round(box[3] - 2)) if box else ("", x, y)
        dots.append(Dot(x, y, point.format, text, *label_at))
    return Scatter(title, caption, dots, x_ticks, y_ticks)


def _free_box(x: int, y: int, width: float, taken: Sequence[Box]) -> Box | None:
    beside = [
        (left, y - _LINE / 2 + shift) for shift in (0, -_LINE, _LINE) for left in (x + 8, x - 8 - width)
    ]
    above_and_below = [(x - width / 2, top) for top in (y - 6 - _LINE, y + 6)]
    for left, top in (*beside[:2], *above_and_below, *beside[2:]):
        right, bottom = left + width, top + _LINE
        is_inside = left >= LEFT and right <= WIDTH and top >= 0 and bottom <= BOTTOM + 2
        if is_inside and not any(left < r and a < right and top < b and t < bottom for a, t, r, b in taken):
            return left, top, right, bottom
    return None


def _position(value: float, low: float, high: float, start: float, end: float) -> int:
    """Whole units, so that the last bit of a logarithm can't change the page."""
    return round(round(start + (value - low) / (high - low) * (end - start), 6))


def _size_axis(sizes: list[int]) -> tuple[list[int], Ticks]:
    low, high = math.log10(min(sizes) / 1.6), math.log10(max(sizes) * 1.6)
    powers = range(max(math.floor(low), 0), math.ceil(high) + 1)
    steps = (1, 2, 5) if high - low < 1.8 else (1, 3) if high - low < 2.8 else (1,)
    marks = [
        step * 10**power for power in powers for step in steps if low <= math.log10(step) + power <= high
    ]

    def x(size: int) -> int:
        return _position(math.log10(size), low, high, LEFT + _MARGIN, RIGHT - _MARGIN)

    return [x(size) for size in sizes], [
        (x(size), format_size(size)) for size in marks[:: len(marks) // 7 + 1]
    ]


def _error_axis(errors: list[float]) -> tuple[list[int], Ticks]:
    positive, exact = [error for error in errors if error > 0], BOTTOM - _MARGIN
    ticks = [(exact, "exact")] if len(positive) < len(errors) else []
    low = math.floor(math.log10(min(positive, default=1e-4)))
    high = max(math.ceil(math.log10(max(positive, default=1e-2))), low + 1)
    bottom = exact - (_EXACT_BAND if ticks else 0)

    def y(power: float) -> int:
        return _position(power, low, high, bottom, TOP + _MARGIN / 2)

    ticks += [
        (y(power), f"1e{power}" if power else "1") for power in range(high, low - 1, -((high - low) // 7 + 1))
    ]
    return [y(math.log10(error)) if error > 0 else exact for error in errors], ticks


def _metric_axis(scores: list[float]) -> tuple[list[int], Ticks]:
    least_span = max(abs(score) for score in scores) / 100 or 1.0
    span = max(max(scores) - min(scores), least_span)
    power = 10.0 ** math.floor(math.log10(span / 4))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= span / 4)
    first, last = math.floor(min(scores) / step - 0.5), math.ceil(max(scores) / step + 0.5)

    def y(score: float) -> int:
        return _position(score, first * step, last * step, BOTTOM - _MARGIN, TOP + _MARGIN / 2)

    marks = [index * step for index in range(first, last + 1)]
    return [y(score) for score in scores], [(y(mark), figure(mark, 4)) for mark in marks]
