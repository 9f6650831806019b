"""Finding one size, branch, output, channel or sample that is far worse than the whole."""

from collections.abc import Collection, Iterable, Iterator
from itertools import product

from weightsmith.checks.compare import Difference
from weightsmith.checks.measures import Measurements, OutputMeasure
from weightsmith.checks.verdicts import DEFAULT_TOLERANCES, OutputsDifferError, Thresholds
from weightsmith.findings import Finding

# A part is an outlier at this multiple of the tolerance.
FACTOR = 10
# A part with an error this large is useless, whatever the tolerance.
_MEANINGLESS = 0.5
# Where only a gate judges a lossy artifact, its parts are held as if it had at least this tolerance.
_USUAL_LOSS = 0.03
# An output that no gate or tolerance looks at may have this error, or twice that of the gate's output.
_UNBOUNDED = 0.1
# How many times the worst sample's error an output with this many values may have at an odd size.
_WORSE_WHEN_ODD = 3
_MANY_VALUES = 256
# How many times its tolerance an output may be off, over several samples at a size that the recipe lists.
_OVER_WHEN_LISTED = 2
# How many times the final outputs' error an intermediate one may have.
_WORSE_BEFORE_POOLING = 3
_REMEDY = "Spare the layers behind it (keep_dtype, prune.except), or let check.metric decide."


def wrong_probes(measured: Measurements, thresholds: Thresholds) -> Iterator[tuple[str, Difference]]:
    """For each finding's code among the probes, the worst difference if that is too large.

    Raises OutputsDifferError if that is in a case that the recipe itself asks for.
    """
    for code in sorted(set(measured.unpooled.values())):
        places = {index for index, each in measured.unpooled.items() if each == code}
        found = [problem for problem in measured.probe_problems if problem.index in places]
        # A lossy file's error on made-up inputs says nothing, and a score takes the tolerance's place.
        if not thresholds.is_lossy:
            for output in measured.judged:
                usual, worst = _usual_error(output, thresholds), output.worst_piece(places)
                if usual is not None and worst and worst.error > min(FACTOR * usual, _MEANINGLESS + usual):
                    found.append(worst)
        if not found:
            continue
        difference = max(found, key=lambda each: each.error)
        if not code:
            raise OutputsDifferError(
                difference, difference.describe(thresholds.tolerance_of(difference.output))
            )
        yield code, difference


def find_outlier(
    measured: Measurements, thresholds: Thresholds, odd: Collection[int] | None
) -> Finding | None:
    """The worst outlier. Raises OutputsDifferError for one in an artifact that should be exact.

    `odd` has the places of the cases at odd sizes. It is None unless other sizes have real samples too.
    """
    if thresholds.is_exact and measured.other_shape and measured.other_shape.index:
        message = f"{measured.other_shape.describe(None)} Check that the export holds for every size."
        return Finding("outlier", message)
    if unbounded := _ruined_output(measured, thresholds) or _ruined_intermediate(measured, thresholds):
        return unbounded
    held = thresholds.held(measured)
    found = (next(_outliers(output, measured, thresholds, odd), None) for output in held)
    outlier = max(filter(None, found), key=lambda each: each.error, default=None)
    if outlier is None:
        return None
    whole = measured.outputs[outlier.output].pooled().error
    message = f"{outlier.describe(None).rstrip('.')}, where the whole has {whole:.2g}."
    tolerance = thresholds.tolerance_of(outlier.output)
    if thresholds.is_exact and tolerance is not None:
        raise OutputsDifferError(outlier, f"{message} That is far over the tolerance {tolerance:g}.")
    return Finding("outlier", f"{message} {_REMEDY}")


def find_wrong_listed_size(
    measured: Measurements, thresholds: Thresholds, listed: Iterable[Collection[int]]
) -> Finding | None:
    """A size in `dims` at which a lossy artifact is far over its tolerance, and worse than on any sample.

    Samples keep their own length, so the tolerance itself never sees that size. `listed` has the places of
    each size's cases.
    """
    for places, output in product(listed, thresholds.held(measured)):
        tolerance = thresholds.tolerance_of(output.name)
        worst, worst_sample = output.worst_piece(places), output.worst_piece()
        if tolerance is None or worst is None or worst_sample is None:
            continue
        error = output.error_over(places)
        if error > max(_OVER_WHEN_LISTED * tolerance, worst_sample.error):
            message = (
                f"{Difference(output.name, error, worst.index, worst.where).describe(tolerance)} The recipe "
                f"lists that size, and at the samples' own the error is {output.pooled().error:.2g}. Give "
                "it data of that size, also to calibrate on, or list only sizes that the file is for."
            )
            return Finding("outlier", message)
    return None


def _usual_error(output: OutputMeasure, thresholds: Thresholds) -> float | None:
    """The error that the output's parts are held against. None if a score decides instead."""
    tolerance = thresholds.tolerance_of(output.name)
    if tolerance is not None:
        return max(tolerance, DEFAULT_TOLERANCES["float32"])
    if thresholds.is_exact:
        return thresholds.rounding
    if thresholds.check.has_score:
        return None
    return max(output.pooled().error, _USUAL_LOSS)


def _ruined_output(measured: Measurements, thresholds: Thresholds) -> Finding | None:
    """A gate looks at one output. The others must not be far worse than that, unless a metric decides."""
    gated = {gate.output for gate in (measured.predictions, measured.cosines) if gate}
    if thresholds.check.metric is not None:
        return None
    usual = max(
        (output.pooled().error for name, output in measured.outputs.items() if name in gated), default=0
    )
    others = [
        output.pooled()
        for output in thresholds.held(measured)
        if output.name not in gated and thresholds.tolerance_of(output.name) is None
    ]
    worst = max(others, key=lambda each: each.error, default=None)
    if worst is None or worst.error <= max(_UNBOUNDED, 2 * usual):
        return None
    message = (
        f"{worst.describe(None).rstrip('.')}, and no gate looks at it. Spare the layers behind it "
        "(keep_dtype, prune.except), or say what is enough: "
        f"outputs: {{{worst.output}: {{tolerance: LIMIT}}}}"
    )
    return Finding("outlier", message)


def _ruined_intermediate(measured: Measurements, thresholds: Thresholds) -> Finding | None:
    """An intermediate output may be worse than the final ones, since pooling averages errors. Not useless."""
    held = {output.name for output in thresholds.held(measured)}
    spared = [output.pooled() for output in measured.judged if output.name not in held]
    worst = max(spared, key=lambda each: each.error, default=None)
    if worst is None or thresholds.check.metric is not None:
        return None
    if worst.error <= max(_MEANINGLESS, _WORSE_BEFORE_POOLING * measured.error()):
        return None
    message = (
        f"{worst.describe(None).rstrip('.')}, where the final outputs have {measured.error():.2g}. Spare the "
        "layers behind it (keep_dtype, prune.except), or say what is enough: "
        f"outputs: {{{worst.output}: {{tolerance: LIMIT}}}}"
    )
    return Finding("outlier", message)


def _outliers(
    output: OutputMeasure, measured: Measurements, thresholds: Thresholds, odd: Collection[int] | None
) -> Iterator[Difference]:
    """A group of small channels, a channel, a sample and a size that are over their limits."""
    usual = _usual_error(output, thresholds)
    if usual is None:
        return
    limit = FACTOR * usual
    group_limit = min(limit, max(_MEANINGLESS, 2 * usual))
    worst = output.worst_piece()
    index = worst.index if worst else 0
    negligible = max(min(limit, 0.1) * min(output.peak, 1), 1e-5 * output.peak)
    for (axis, _), channels in output.channels.items():
        if len(output.axis_sizes[axis]) > 1:
            continue
        channel, group = channels.worst(negligible)
        if group and group.error > group_limit:
            yield Difference(output.name, group.error, index, group.where)
        if channel and channel.error > limit:
            yield Difference(output.name, channel.error, index, channel.where)
    # A gate says how many samples of a lossy artifact may go wrong.
    if worst and worst.error > limit and not (thresholds.is_lossy and thresholds.check.has_gate):
        yield worst
    if thresholds.is_lossy and odd is not None:
        yield from _at_other_sizes(output, measured, usual, odd)


def _at_other_sizes(
    output: OutputMeasure, measured: Measurements, usual: float, odd: Collection[int]
) -> Iterator[Difference]:
    """The sizes at which a lossy output is far worse than on any sample, or at any listed size."""
    listed = [index for index, code in measured.unpooled.items() if not code]
    known = (output.worst_piece(), output.worst_piece(listed))
    worst_known = max((each.error for each in known if each), default=0.0)
    anywhere = output.worst_piece(measured.unpooled)
    if anywhere and anywhere.error > max(FACTOR * usual, worst_known, _MEANINGLESS):
        yield anywhere
    # A sample that is cut to an odd size is still like the others, and an error over many values is steady.
    dense = {piece.index for piece in output.pieces if piece.index in odd and piece.count >= _MANY_VALUES}
    at_odd_size = output.worst_piece(dense)
    if at_odd_size and at_odd_size.error > max(usual, _WORSE_WHEN_ODD * worst_known):
        yield at_odd_size
