"""Timings, kept under .weightsmith/ for the machine and the files that they were measured with."""

import platform
from collections.abc import Mapping

import msgspec

from weightsmith.engine.project.plan import Plan
from weightsmith.engine.project.project import Project
from weightsmith.engine.records import Records, files_digest
from weightsmith.storage.digests import digest_json


class Timing(msgspec.Struct, frozen=True, tag=True):
    """One artifact's figures. `bench --json` prints them under these names."""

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
    # Where it and the source model ran.
    device: str = "cpu"
    # What both ran, if that is not one call on the recipe's example inputs.
    workload: str = ""


class _SavedTiming(msgspec.Struct):
    key: str
    timing: Timing


def save_timing(project: Project, plan: Plan, timing: Timing) -> None:
    """Keep a timing for the report, until the artifact's files or its recipe's model change."""
    project.state.save(_state_file(plan), _SavedTiming(_key(project, plan), timing))


def load_timings(project: Project, plans: Mapping[str, Plan]) -> dict[str, Timing]:
    """The timings of those plans that were timed on this machine as they are now, under the same names."""
    timings = {}
    for name, plan in plans.items():
        saved = project.state.load(_state_file(plan), _SavedTiming)
        if saved and saved.key == _key(project, plan):
            timings[name] = saved.timing
    return timings


def _state_file(plan: Plan) -> str:
    # A project on a shared disk is used from several machines.
    machine = digest_json([platform.node(), platform.machine()])[:12]
    return f"timings/{machine}/{plan.job.recipe}/{plan.job.name}"


def _key(project: Project, plan: Plan) -> str:
    record = Records(project).load(plan.job.recipe, plan.job.name)
    files = files_digest(record.entry) if record else None
    return digest_json([files, msgspec.to_builtins(plan.job.spec)])
