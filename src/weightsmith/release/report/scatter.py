"""Which figures of a model's artifacts are plotted against which."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from weightsmith.release.overview import ShownModel, figure
from weightsmith.units import counted, format_milliseconds, format_size


@dataclass(frozen=True)
class Axis:
    words: Callable[[float], str]
    is_logarithmic: bool = True


@dataclass(frozen=True)
class Point:
    name: str
    format: str
    x: float
    y: float


@dataclass(frozen=True)
class Scatter:
    title: str
    caption: str
    x: Axis
    y: Axis
    points: tuple[Point, ...]


_SIZE = Axis(format_size)
_LATENCY = Axis(format_milliseconds)
_ERROR = Axis(lambda error: figure(float(error), 3) if error else "exact")
_SCORE = Axis(lambda score: figure(float(score), 4), is_logarithmic=False)


def scatters(model: ShownModel) -> Iterator[Scatter]:
    def numbers(*keys: str) -> dict[str, float]:
        return {each.name: value for each in model.artifacts if (value := each.number(*keys)) is not None}

    def points(
        xs: Mapping[str, float], ys: Mapping[str, float], source: tuple[float, float] | None = None
    ) -> tuple[Point, ...]:
        shown = (each for each in model.artifacts if each.name in xs and each.name in ys)
        found = tuple(Point(each.name, each.format, xs[each.name], ys[each.name]) for each in shown)
        return (*found, Point("source", "source", *source)) if source and source[0] else found

    sizes = {each.name: max(each.size, 1) for each in model.artifacts}
    only_cast = {each.name for each in model.artifacts if not (each.parent or each.options.get("prune"))}
    if errors := numbers("checks", "outputs", "error"):
        yield Scatter(
            "Size against error", "relative L2 of the outputs", _SIZE, _ERROR, points(sizes, errors)
        )
    # A cast's error is the whole distance from the source only where nothing else was done.
    elif casts := {
        name: each for name, each in numbers("details", "cast", "error").items() if name in only_cast
    }:
        yield Scatter(
            "Size against error", "relative L2 of the weights' cast", _SIZE, _ERROR, points(sizes, casts)
        )
    if scores := numbers("checks", "metric", "artifact"):
        # Artifacts with different metrics have no one source score.
        baselines = set(numbers("checks", "metric", "source").values())
        source = (model.source_size, baselines.pop()) if len(baselines) == 1 else None
        yield Scatter("Size against metric", "higher is better", _SIZE, _SCORE, points(sizes, scores, source))
    # Timings with different numbers of threads don't belong on one axis.
    for threads in sorted({each.threads for each in model.timings.values()}):
        timings = {name: each for name, each in model.timings.items() if each.threads == threads}
        medians = {name: each.median_ms for name, each in timings.items()}
        caption = f"median, {counted(threads, 'thread')}"
        baselines = {each.source_ms for each in timings.values()}
        time = baselines.pop() if len(baselines) == 1 else 0
        source = (model.source_size, time) if time else None
        yield Scatter("Size against latency", caption, _SIZE, _LATENCY, points(sizes, medians, source))
        yield Scatter("Latency against error", caption, _LATENCY, _ERROR, points(medians, errors, (time, 0)))
