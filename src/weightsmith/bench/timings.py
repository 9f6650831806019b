"""Timings, kept under .weightsmith/ for the machine and the files that they were measured with."""

import platform
from collections.abc import Mapping

import msgspec

from weightsmith.engine.project.plan import Plan
from weightsmith.engine.project.project import Project
from weightsmith.engine.records import Records, files_digest
from weightsmith.storage.digests import digest_json


class Timing(msgspec.Struct, frozen=True, tag=True):
    task: str
    median_ms: float
    p95_ms: float
    # Over the source model in torch, which was timed in turns with it.
    speedup: float
    peak_mb: float
    size: int
    # The spread of the turns' medians, as a share of the overall median.
    noise: float
    threads: int
    source_ms: float
    source_p95_ms: float
    source_peak_mb: float
    source_noise: float


class _Kept(msgspec.Struct):
    key: str
    timing: Timing


def save_timing(project: Project, plan: Plan, timing: Timing) -> None:
    project.state.save(_name(plan), _Kept(_key(project, plan), timing))


def load_timings(project: Project, plans: Mapping[str, Plan]) -> dict[str, Timing]:
    """By the same names, for those that were timed here as they are now."""
    kept = {name: project.state.load(_name(plan), _Kept) for name, plan in plans.items()}
    return {
        name: each.timing for name, each in kept.items() if each and each.key == _key(project, plans[name])
    }


def _name(plan: Plan) -> str:
    # A project on a shared disk is used from several machines.
    machine = digest_json([platform.node(), platform.machine()])[:12]
    return f"timings/{machine}/{plan.job.recipe}/{plan.job.name}"


def _key(project: Project, plan: Plan) -> str:
    record = Records(project).load(plan.job.recipe, plan.job.name)
    return digest_json([record and files_digest(record.entry), msgspec.to_builtins(plan.job.spec)])
