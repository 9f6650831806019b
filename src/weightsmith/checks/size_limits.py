"""Finding the sizes at which a model's code goes another way, in a library's code as in the user's.

A trace shows each size that the code compares with a limit or divides, as in `length > 3000` or
`split(512)`. Two traces show how that size follows a dimension, and so where it reaches the limit. A size
that becomes a Python number is out of sight from there on, so larger ones are forced on the code.
"""

import math
import operator
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from weightsmith.checks.sites import describe_sites, matters
from weightsmith.checks.sizes import TooLargeError, free_dims, range_for, size_probe
from weightsmith.findings import Finding
from weightsmith.models.analysis.control_flow import Margin, Observation, Site, observe
from weightsmith.models.inputs import Case
from weightsmith.models.runner import ModelRunner

# The smallest sizes are tried anyway, and pass any limit up to this.
_SMALL_LIMIT = 2
# Just past a limit, a frozen branch may be off by too little to show.
_PAST_THE_LIMIT = (1.5, 1.05)
# A size past one limit can bring the next into sight, as in `length // 512 > 4`.
_ROUNDS = 3
# The most limits that are probed for one dimension in a round, besides those that a site depends on.
_MOST_OTHER_LIMITS = 4
# How many times larger a size that has become a Python number is made.
_FORCED_FACTORS = (4, 32, 256, 2048, 16384)


@dataclass
class SizeLimits:
    """What was found for the dimensions of one graph."""

    cases: list[Case] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    # The sites whose values follow a dimension.
    suspects: list[Site] = field(default_factory=list)


def probe_size_limits(model: ModelRunner, sites: list[Site], varied: Collection[str]) -> SizeLimits:
    """Probes past each limit that these sites depend on, or a finding where that is too large to try."""
    before = observe(model, model.example(), traced=True)
    has_limits = any(_is_large(margin) for margin in before.margins.values())
    numbers = [site for site in sites if not isinstance(before.outcomes[site][0], bool)]
    limits = SizeLimits()
    if not (has_limits or set(numbers) - before.counts_pieces):
        limits.suspects = sites
        return limits
    dimensions = [_Dimension(model, name, sites, limits) for name in free_dims(model, varied)]
    for dimension in dimensions:
        dimension.probe()
    _probe_corner(model, sites, dimensions, limits)
    return limits


def _probe_corner(
    model: ModelRunner, sites: list[Site], dimensions: list["_Dimension"], found: SizeLimits
) -> None:
    """A limit on an area may be out of range for each side alone, and not for all at their largest."""
    before = observe(model, model.example(), traced=True)
    for place, margin in before.margins.items():
        growing = [dimension for dimension in dimensions if place in dimension.growth_to_max]
        growth = math.prod(dimension.growth_to_max[place] for dimension in growing)
        if len(growing) < 2 or margin.size * growth <= margin.limit:
            continue
        dependent = [site for site in sites if place in before.computed_through[site]]
        found.suspects += dependent
        corner = {dimension.name: dimension.largest for dimension in growing}
        try:
            found.cases += filter(None, [size_probe(model, corner)])
        except TooLargeError:
            if lost := [site for site in dependent if matters(model, site, [partial(operator.mul, growth)])]:
                message = (
                    f"{describe_sites(lost)} goes another way{Case(corner, {}).label}, which is too large to "
                    "try. An export keeps the example's way. Lower the max of these dimensions."
                )
                found.findings.append(Finding("frozen-size", message))


class _Dimension:
    """Probes one dimension, with the others at the example's size."""

    def __init__(self, model: ModelRunner, name: str, sites: list[Site], found: SizeLimits) -> None:
        self._model = model
        self.name = name
        self._sites = sites
        self._found = found
        self._allowed = range_for(model, name)
        self._size = model.example().dims[name]
        self._before = observe(model, model.example(), traced=True)
        self.largest = self._allowed.nearest(self._allowed.max or self._size)
        # For each limit that lies past the dimension's max: how many times larger its size is there.
        self.growth_to_max: dict[Site, float] = {}
        self._tried: dict[int, Case | None] = {self._size: model.example()}

    def probe(self) -> None:
        other = self._second_case()
        if other is None:
            return
        after = observe(self._model, other, traced=True)
        for site in self._sites:
            if after.outcomes.get(site) != self._before.outcomes[site]:
                self._found.suspects.append(site)
                self._probe_number(site)

        seen: set[Site] = set()
        for _ in range(_ROUNDS):
            crossings = self._crossings(after, other.dims[self.name], without=seen)
            seen |= crossings.keys()
            cases = self._probe_crossings(crossings)
            largest = max(cases, key=lambda case: case.dims[self.name], default=other)
            has_more = any(
                _is_ahead(each) for place, each in self._before.margins.items() if place not in seen
            )
            if not has_more or largest.dims[self.name] <= other.dims[self.name]:
                return
            other = largest
            after = observe(self._model, other, traced=True)

    def _second_case(self) -> Case | None:
        for size in (self._size * 2 or 2, self._size // 2, *self._allowed.sizes):
            with suppress(TooLargeError):
                if self._allowed.nearest(size) != self._size and (case := self._case(size)):
                    return case
        return None

    def _crossings(self, after: Observation, size: int, without: set[Site]) -> dict[Site, float]:
        """For each margin that follows the dimension: the size at which it is used up."""
        crossings = {}
        for place, margin in self._before.margins.items():
            if place in without or place not in after.margins or not _is_large(margin):
                continue
            crossing = _crossing(self._size, margin, size, after.margins[place])
            if crossing is None or crossing <= 0:
                continue
            if crossing < (self._allowed.max or math.inf):
                crossings[place] = crossing
            elif _is_ahead(margin) and margin.size:
                share = (self.largest - self._size) / (crossing - self._size or 1)
                self.growth_to_max[place] = 1 + share * (margin.limit / margin.size - 1)
        return crossings

    def _probe_crossings(self, crossings: dict[Site, float]) -> list[Case]:
        cases = []
        others: set[int] = set()
        for place, crossing in crossings.items():
            sites = [site for site in self._sites if place in self._before.computed_through[site]]
            if not sites:
                others.add(round(crossing))
                if len(others) > _MOST_OTHER_LIMITS:
                    continue
            self._found.suspects += sites
            try:
                cases += self._cases_around(crossing)
            except TooLargeError:
                self._report([site for site in sites if self._matters(site, crossing)], crossing)
        return cases

    def _cases_around(self, crossing: float) -> list[Case]:
        """A case on the other side of this size, and one on it, for a test of equality."""
        if crossing < self._size:
            return self._compared(
                [self._case(round(crossing)), self._case(int(crossing / _PAST_THE_LIMIT[0]))]
            )
        case = None
        for factor in _PAST_THE_LIMIT:
            try:
                case = case or self._case(int(crossing * factor) + 1, step=self._size)
                case = case or self._case(int(crossing * factor) + 1)
            except TooLargeError:
                if factor == _PAST_THE_LIMIT[-1]:
                    raise
        return self._compared([case, self._case(round(crossing))])

    def _probe_number(self, site: Site) -> None:
        """For a size that has become a Python number: probe where a larger one first changes something."""
        if isinstance(self._before.outcomes[site][0], bool) or site in self._before.counts_pieces:
            return
        size = max(self._size, 1)
        for factor in _FORCED_FACTORS:
            larger = self._allowed.nearest(size * factor)
            if self._matters(site, larger):
                try:
                    # The model may refuse this size, and go the other way at one that it takes.
                    self._compared([self._case(larger) or self._case(larger // 2) or self._case(larger // 4)])
                except TooLargeError:
                    self._report([site], None)
                return
            if larger < size * factor:
                return

    def _matters(self, site: Site, size: float) -> bool:
        """Whether the code goes another way if the site gets what it would at this size."""
        ratio = size / max(self._size, 1)
        return matters(self._model, site, [lambda number: number * ratio + (number == 0)])

    def _case(self, size: int, step: int = 1) -> Case | None:
        """A probe at this size, rounded up to a multiple of `step`. Raises TooLargeError."""
        step = max(step, self._allowed.multiple_of)
        size = self._allowed.nearest(-(-size // step) * step)
        if size not in self._tried:
            self._tried[size] = size_probe(self._model, {self.name: size})
        return self._tried[size]

    def _compared(self, cases: Iterable[Case | None]) -> list[Case]:
        """Have these cases compared, apart from those that the source model refuses."""
        probes = [case for case in cases if case and case.probe]
        known = [case.dims for case in self._found.cases]
        self._found.cases += [case for case in probes if case.dims not in known]
        return probes

    def _report(self, sites: list[Site], crossing: float | None) -> None:
        if not sites:
            return
        where, limit = f"for a larger '{self.name}'", "SIZE"
        if crossing is not None:
            limit = str(max(math.ceil(crossing) - 1, self._size))
            where = f"from about {self.name}={crossing:.0f} on"
        message = (
            f"{describe_sites(sites)} goes another way {where}, which is too large to try. An export keeps "
            f"the example's way. Say which sizes it is for: dims: {{{self.name}: {{size: {self._size}, "
            f"max: {limit}}}}}"
        )
        self._found.findings.append(Finding("frozen-size", message))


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
    """The dimension's size at which the margin is used up, if it shrinks in a straight line."""
    if margin.is_divisor:
        divisor = abs(margin.limit)
        next_multiple = (abs(margin.size) // divisor + 1) * divisor
        here, there = next_multiple - abs(margin.size), next_multiple - abs(other.size)
    else:
        here, there = margin.limit - margin.size, other.limit - other.size
    if here == there or not math.isfinite(here - there):
        return None
    return size + (other_size - size) * here / (here - there)
