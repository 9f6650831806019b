"""Finding the sizes at which a model's code goes another way, in a library's code as in the user's.

A trace shows each size that the code compares with a limit or divides, as in `length > 3000` or
`split(512)`. Two traces show how that size follows a dimension, and so where it reaches the limit. A size
that becomes a Python number is out of sight from there on, so larger ones are forced on the code.
"""

import math
from collections.abc import Collection, Iterable
from contextlib import suppress

from weightsmith.checks.sites import Probes, describe_sites, matters, sites_of
from weightsmith.checks.sizes import TooLargeError, free_dims, is_batch, range_for, size_probe
from weightsmith.findings import Finding
from weightsmith.models.analysis.control_flow import Margin, Observation, Site, observe
from weightsmith.models.inputs import Case
from weightsmith.models.runner import ModelRunner

# The smallest sizes are tried anyway, and pass any limit up to this.
_SMALL_LIMIT = 2
# Just past a limit, a frozen branch may be off by too little to show.
_PAST_THE_LIMIT = (1.5, 1.05)
# A size past one limit can bring the next into sight, as in `length // 512 > 4` or `h > 300 and w > 300`.
_ROUNDS = 3
# The most limits that are probed along one line in a round, besides those that a site depends on.
_MOST_OTHER_LIMITS = 4
# How many times larger a size that has become a Python number is made.
_FORCED_FACTORS = (4, 32, 256, 2048, 16384)


def probe_size_limits(model: ModelRunner, varied: Collection[str]) -> Probes:
    """Probes past each limit that the code depends on, or a finding where that is too large to try."""
    example, found = model.example(), Probes()
    before = observe(model, example, traced=True)
    sites = sites_of(before, "size")
    numbers = {
        site for site in sites if not isinstance(before.outcomes[site][0], bool)
    } - before.counts_pieces
    if not sites or not (numbers or any(map(_is_large, before.margins.values()))):
        found.suspects = sites
        return found

    names = free_dims(model, varied)
    sides = [name for name in names if not is_batch(model, name)]
    lines = [[name] for name in names]
    if len(sides) > 1:
        # An area, or the shorter side, grows only if all sides do.
        lines.append(sides)
    known: set[Site] = set()
    starts = [example]
    for _ in range(_ROUNDS):
        probes = []
        for start in starts:
            places = observe(model, start, traced=True).margins.keys() - known
            if places or start is example:
                probes += [case for line in lines for case in _Line(model, start, line, found).probe(places)]
            known |= places
        starts = probes
    return found


class _Line:
    """The sizes that some dimensions take together, while the others stay as they are in one case."""

    def __init__(self, model: ModelRunner, start: Case, names: list[str], found: Probes) -> None:
        self._model = model
        self._start = start
        self._names = names
        self._found = found
        self._ranges = {name: range_for(model, name) for name in names}
        self._size = max(start.dims[name] for name in names)
        self._most = max(allowed.max or math.inf for allowed in self._ranges.values())
        self._tried: dict[tuple[int, ...], Case | None] = {tuple(start.dims[name] for name in names): start}
        # The probes past a limit that a site depends on.
        self._turned: list[Case] = []

    def probe(self, places: Collection[Site]) -> list[Case]:
        """Probe the margins at these places. Returns the cases at which the code has gone another way."""
        first = self._first_case([self._size])
        sizes = (self._size * 2 or 2, self._size // 2, *self._ranges[self._names[0]].sizes)
        second = self._first_case(sizes, unlike=first)
        if first is None or second is None:
            return []
        self._start = first
        before, after = (observe(self._model, case, traced=True) for case in (first, second))
        for site in sites_of(before, "size"):
            if after.outcomes.get(site) != before.outcomes[site]:
                self._found.suspects.append(site)
                self._probe_number(site, before)

        pending = [place for place, margin in before.margins.items() if place in places and _is_large(margin)]
        for _ in range(_ROUNDS):
            crossings = self._crossings(pending, before, second)
            pending = [
                place for place in pending if place not in crossings and _is_ahead(before.margins[place])
            ]
            largest = max(self._probe_crossings(crossings, before), key=self._size_of, default=second)
            if not pending or self._size_of(largest) <= self._size_of(second):
                break
            second = largest
        return self._turned

    def _first_case(self, sizes: Iterable[int], unlike: Case | None = None) -> Case | None:
        for size in sizes:
            with suppress(TooLargeError):
                if (case := self._case(size)) and case is not unlike:
                    return case
        return None

    def _crossings(self, places: list[Site], before: Observation, other: Case) -> dict[Site, float]:
        """For each margin that follows these dimensions: the size in their range at which it is used up."""
        after = observe(self._model, other, traced=True)
        crossings = {}
        for place in places:
            if place in after.margins:
                crossing = _crossing(
                    self._size, before.margins[place], self._size_of(other), after.margins[place]
                )
                if crossing is not None and 0 < crossing < self._most:
                    crossings[place] = crossing
        return crossings

    def _probe_crossings(self, crossings: dict[Site, float], before: Observation) -> list[Case]:
        cases = []
        others: set[int] = set()
        for place, crossing in crossings.items():
            sites = [site for site in sites_of(before, "size") if place in before.computed_through[site]]
            if not sites:
                others.add(round(crossing))
                if len(others) > _MOST_OTHER_LIMITS:
                    continue
            self._found.suspects += sites
            try:
                around = self._cases_around(crossing)
            except TooLargeError:
                self._report([site for site in sites if self._matters(site, crossing)], crossing)
                continue
            cases += around
            if sites and not before.margins[place].is_divisor:
                self._turned += around
                for name in self._names:
                    self._found.turning_points.setdefault(name, []).append(crossing)
        return cases

    def _cases_around(self, crossing: float) -> list[Case]:
        """A case on the other side of this size, and one on it, for a test of equality."""
        case = None
        if crossing < self._size:
            case = self._case(int(crossing / _PAST_THE_LIMIT[0]))
        else:
            for factor in _PAST_THE_LIMIT:
                size = int(crossing * factor) + 1
                try:
                    # A multiple of the first size keeps strides dividing it.
                    case = case or self._case(size + -size % max(self._size, 1)) or self._case(size)
                except TooLargeError:
                    if factor == _PAST_THE_LIMIT[-1]:
                        raise
        return self._compared([case, self._case(round(crossing))])

    def _probe_number(self, site: Site, before: Observation) -> None:
        """For a size that has become a Python number: probe where a larger one first changes something."""
        if isinstance(before.outcomes[site][0], bool) or site in before.counts_pieces:
            return
        for factor in _FORCED_FACTORS:
            larger = int(min(max(self._size, 1) * factor, self._most))
            if self._matters(site, larger):
                try:
                    # The model may refuse this size, and go the other way at one that it takes.
                    self._compared([self._case(larger) or self._case(larger // 2) or self._case(larger // 4)])
                except TooLargeError:
                    self._report([site], None)
                return
            if larger == self._most:
                return

    def _matters(self, site: Site, size: float) -> bool:
        """Whether the code goes another way if the site gets what it would at this size."""
        ratio = (size / max(self._size, 1)) ** len(self._names)
        return matters(self._model, self._start, site, [lambda number: number * ratio + (number == 0)])

    def _case(self, size: int) -> Case | None:
        """A probe with each dimension as near this size as its range allows. Raises TooLargeError."""
        sizes = {name: each.nearest(size + each.multiple_of - 1) for name, each in self._ranges.items()}
        key = tuple(sizes.values())
        if key not in self._tried:
            self._tried[key] = size_probe(self._model, self._start.dims | sizes)
        return self._tried[key]

    def _size_of(self, case: Case) -> int:
        return max(case.dims[name] for name in self._names)

    def _compared(self, cases: Iterable[Case | None]) -> list[Case]:
        """Have these cases compared, apart from those that the source model refuses."""
        probes = [case for case in cases if case and case.probe]
        for case in probes:
            if all(case.dims != known.dims for known in self._found.cases):
                self._found.cases.append(case)
        return probes

    def _report(self, sites: list[Site], crossing: float | None) -> None:
        if not sites:
            return
        example, names = self._model.example().dims, " and ".join(self._names)
        where, limit = f"for a larger {names}", "SIZE"
        if crossing is not None:
            where, limit = f"from a {names} of about {crossing:.0f} on", str(last_size_before(crossing))
        dims = ", ".join(f"{name}: {{size: {example[name]}, max: {limit}}}" for name in self._names)
        message = (
            f"{describe_sites(sites)} goes another way {where}, which is too large to try. An export keeps "
            f"the example's way. Say which sizes it is for: dims: {{{dims}}}"
        )
        self._found.findings.append(Finding("frozen-size", message))


def last_size_before(crossing: float) -> int:
    """The largest size that is sure to be short of a limit, whether the code tests it with `>` or `>=`."""
    return math.ceil(round(crossing, 3)) - 1


def _is_large(margin: Margin) -> bool:
    """Whether the odd and the smallest sizes may not be enough to use the margin up."""
    if margin.is_divisor:
        return abs(margin.limit) > _SMALL_LIMIT
    smaller, larger = sorted((abs(margin.size), abs(margin.limit)))
    return smaller != larger and (smaller > _SMALL_LIMIT or _is_ahead(margin))


def _is_ahead(margin: Margin) -> bool:
    """Whether a size is compared with a limit that it has not reached yet."""
    return not margin.is_divisor and 0 <= margin.size < margin.limit and margin.limit > 1


def _crossing(size: int, margin: Margin, other_size: int, other: Margin) -> float | None:
    """The size at which the margin is used up. It is taken to shrink in a straight line, or with a power."""
    limit, other_limit = margin.limit, other.limit
    here, there = margin.size, other.size
    if margin.is_divisor:
        here, there = abs(here), abs(there)
        limit = other_limit = (here // abs(margin.limit) + 1) * abs(margin.limit)
    if limit == other_limit and min(size, other_size, here, there, limit) > 0:
        power = round(math.log(there / here) / math.log(other_size / size))
        if power > 1:
            return float(size * (limit / here) ** (1 / power))
    gap, other_gap = limit - here, other_limit - there
    if gap == other_gap or not math.isfinite(gap - other_gap):
        return None
    return size + (other_size - size) * gap / (gap - other_gap)
