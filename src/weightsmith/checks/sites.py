"""Sites, where a model's code turns a tensor or a size into a Python value: which matter, and their names."""

import linecache
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from weightsmith.checks.compare import outputs_differ
from weightsmith.errors import listing
from weightsmith.findings import Finding
from weightsmith.models.analysis.control_flow import Force, Observation, Site, observe, observe_forced
from weightsmith.models.inputs import Case
from weightsmith.models.runner import ModelRunner
from weightsmith.models.source_code import only_guards
from weightsmith.tracking.hooks.origins import is_user_code

# A forced branch may lead to further conditions, as in `if a and b`. This many are forced in a row.
_MOST_FORCED = 3
# A copy in another layout may change the order of a sum.
_ROUNDING = 1e-4


@dataclass
class Probes:
    """The probes of one graph, and what is known about the sites where its code may be frozen."""

    # The cases to compare besides the usual ones.
    cases: list[Case] = field(default_factory=list)
    # What an export loses without any probe showing it.
    findings: list[Finding] = field(default_factory=list)
    # The sites to name if an export answers wrongly.
    suspects: list[Site] = field(default_factory=list)
    # For each dimension, the sizes at which the code goes another way.
    turning_points: dict[str, list[float]] = field(default_factory=dict)

    def blame(self, kind: str | None = None) -> str:
        """A sentence for an export that answers wrongly, or nothing if no site of this kind is suspect."""
        sites = [site for site in self.suspects if kind in (None, site.kind)]
        if not sites:
            return ""
        return f"Tracing freezes what {describe_sites(sites)} turns into a Python value."


def sites_of(observation: Observation, kind: str) -> list[Site]:
    """The sites of values or of sizes, without those whose code shows that they only guard."""
    return [
        site for site in observation.outcomes if site.kind == kind and not only_guards(site.file, site.line)
    ]


def matters(model: ModelRunner, case: Case, site: Site, forces: Iterable[Force]) -> bool:
    """Whether the case's outputs are computed in another way if the site gets another value.

    They are not where the other way only raises, prints or makes a copy.
    """
    traced = observe(model, case, traced=True)
    if site in traced.counts_pieces:
        return True
    if isinstance(traced.outcomes[site][0], bool):
        forces = [bool]
    else:
        forces = [*forces, *map(_always, traced.special_numbers.get(site, ()))]
    return any(_changes_outputs(model, case, {site: force}) for force in forces)


def describe_sites(sites: Iterable[Site]) -> str:
    """The first few lines, those of the user's own code first."""
    ordered = sorted(sites, key=lambda site: not is_user_code(site.file))
    return listing(dict.fromkeys(map(_describe_site, ordered)), 3)


def _changes_outputs(model: ModelRunner, case: Case, forced: Mapping[Site, Force]) -> bool:
    before = observe(model, case, traced=True)
    after = observe_forced(model, case, before.is_traced, forced)
    # The steps don't tell two layers of the same shape apart.
    is_same = after.steps == before.steps and not outputs_differ(after.outputs, before.outputs, _ROUNDING)
    if not (is_same or after.is_refused):
        return True
    if len(forced) == _MOST_FORCED:
        return False
    new_conditions = [
        site
        for site, outcomes in after.outcomes.items()
        if site not in before.outcomes and site not in forced and isinstance(outcomes[0], bool)
    ]
    return any(_changes_outputs(model, case, {**forced, site: bool}) for site in new_conditions)


def _always(number: float) -> Force:
    # It may also get a tensor.
    return lambda value: value * 0 + number


def _describe_site(site: Site) -> str:
    """The line, by its module's path and not its file's: a manifest holds no path of this machine."""
    depth = site.module.count(".") + 1
    if site.file.endswith("__init__.py"):
        depth += 1
    place = f"{'/'.join(site.file.split(os.sep)[-depth:])}:{site.line}"
    code = linecache.getline(site.file, site.line).strip()[:80]
    if code and is_user_code(site.file):
        return f"{place} (`{code}`)"
    return place
