"""`weightsmith bench`: time the artifacts beside their source model."""

import argparse
import itertools
import json
import subprocess
import sys
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from weightsmith.bench.messages import BenchRequest, Note
from weightsmith.bench.process import built_request, locked_project, run_in_worker, timing_lock
from weightsmith.bench.timings import Timing, save_timing
from weightsmith.cli.arguments import split_tasks_and_overrides
from weightsmith.cli.progress import print_message, progress
from weightsmith.engine.project.plan import Plan
from weightsmith.engine.project.project import Project
from weightsmith.engine.records import Records
from weightsmith.engine.staleness.status import statuses
from weightsmith.errors import WeightsmithError, listing
from weightsmith.tasks.embedded import open_project
from weightsmith.text import counted, format_milliseconds, format_size, table

# The user is told of timings whose spread is more than this share of their median.
_MAX_QUIET_SPREAD = 0.1


class _Measured(NamedTuple):
    """What was measured for one row of the table: an artifact, or the source model."""

    median_ms: float
    p95_ms: float
    spread: float
    peak_mb: float


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "words", metavar="TASK|OVERRIDE", nargs="*", default=[], help="default: what doit builds"
    )
    parser.add_argument("--threads", metavar="N", type=int, help="for each runtime; default: the recipe's")
    parser.add_argument(
        "--json",
        action="store_true",
        help="print a list of task, median_ms, p95_ms, speedup, peak_mb and size",
    )


def run(arguments: argparse.Namespace) -> int:
    """Build what is stale, and time it. Returns 1 if building or timing fails, or nothing is timed."""
    if arguments.threads is not None and arguments.threads < 1:
        raise WeightsmithError("--threads must be 1 or more")
    tasks, overrides = split_tasks_and_overrides(arguments.words)
    project = open_project(overrides)
    plans = _runnable_plans(project, tasks)
    timings: list[Timing] = []
    with locked_project(project):
        built = _build_stale(project, plans, overrides)
        has_failed = len(built) < len(plans)
        with timing_lock():
            for recipe, recipe_plans in itertools.groupby(built, lambda plan: plan.job.recipe):
                try:
                    recipe_timings = _time_recipe(project, list(recipe_plans), arguments.threads)
                except WeightsmithError as error:
                    print_message(f"failed  {recipe}  {error}")
                    has_failed = True
                    continue
                timings += recipe_timings
                if recipe_timings and not arguments.json:
                    print(*_table_lines(recipe, recipe_timings), sep="\n", flush=True)
    if arguments.json:
        print(json.dumps([msgspec.structs.asdict(timing) for timing in timings], indent=1))
    _report_unsteady(timings)
    return int(has_failed or not timings)


def _runnable_plans(project: Project, tasks: Sequence[str]) -> list[Plan]:
    """The plans to time, sorted by recipe. A parent is timed only if it is named itself."""
    if tasks:
        with_parents = project.select(tasks)
        named = {recipe.plans[name].task for task in tasks for recipe, name in project.matching(task)}
        plans = [plan for plan in with_parents if plan.task in named]
    else:
        plans = project.default_plans()
    runnable = [plan for plan in plans if plan.compares and (plan.job.spec.runnable or plan.job.spec.kind)]
    if not runnable:
        raise WeightsmithError(
            "there is nothing to time. That takes a recipe with `model` and `inputs`, or with a `kind`, "
            "and an artifact that can be run."
        )
    if others := [plan.task for plan in plans if plan not in runnable]:
        print_message(f"note  not timed, since nothing here can run them: {listing(others)}")
    return sorted(runnable, key=lambda plan: plan.job.recipe)


def _build_stale(project: Project, plans: list[Plan], overrides: Sequence[str]) -> list[Plan]:
    """Build the stale plans, and return those that are then up to date.

    It runs doit itself, because one of the project's own tasks may make a source.
    """
    stale = _stale_tasks(project, plans, just_built=False)
    if stale:
        command = [sys.executable, "-m", "doit", "run", "--continue", *stale, *overrides]
        subprocess.run(command, cwd=project.root, stdout=sys.stderr, check=False)
        stale = _stale_tasks(project, plans, just_built=True)
    return [plan for plan in plans if plan.task not in stale]


def _stale_tasks(project: Project, plans: list[Plan], just_built: bool) -> list[str]:
    with_parents = project.select([plan.task for plan in plans])
    return [status.task for status in statuses(project, with_parents, just_built) if status.stale]


def _time_recipe(project: Project, plans: list[Plan], threads: int | None) -> list[Timing]:
    """Time one recipe's artifacts, and save the timings for the report."""
    with progress(plans[0].job.recipe) as activity:
        request = BenchRequest([built_request(project, plan, activity, "bench") for plan in plans], threads)
        received = list(run_in_worker(project, request, activity))
    by_task = {plan.task: plan for plan in plans}
    timings = []
    for reply in received:
        if isinstance(reply, Note):
            print_message(f"note  {reply.text}")
        elif isinstance(reply, Timing):
            plan = by_task[reply.task]
            timing = msgspec.structs.replace(reply, size=_artifact_size(project, plan))
            save_timing(project, plan, timing)
            timings.append(timing)
    return timings


def _artifact_size(project: Project, plan: Plan) -> int:
    record = Records(project).load(plan.job.recipe, plan.job.name)
    if record is None:
        return 0
    return sum(file.size for file in record.entry.files)


def _table_lines(recipe: str, timings: list[Timing]) -> list[str]:
    """One recipe's table. Each artifact stands below the source model's run that it was timed with."""
    by_source: dict[_Measured, list[Timing]] = {}
    for timing in timings:
        source = _Measured(timing.source_ms, timing.source_p95_ms, timing.source_noise, timing.source_peak_mb)
        by_source.setdefault(source, []).append(timing)

    title = f"{recipe}, {counted(timings[0].threads, 'thread')}"
    rows = [[title, "median", "p95", "noise", "speedup", "memory", "size"]]
    for source, compared in by_source.items():
        rows.append(_row(_source_name(compared[0]), source, speedup=1, size=""))
        for timing in compared:
            measured = _Measured(timing.median_ms, timing.p95_ms, timing.noise, timing.peak_mb)
            rows.append(_row(timing.task, measured, timing.speedup, format_size(timing.size)))
    return table(rows, right=range(1, 7), indent="")


def _source_name(timing: Timing) -> str:
    name = "source model in torch"
    if timing.device != "cpu":
        name += f", on {timing.device}"
    if timing.workload:
        name += f", {timing.workload}"
    return name


def _row(name: str, measured: _Measured, speedup: float, size: str) -> list[str]:
    return [
        f"  {name}",
        format_milliseconds(measured.median_ms),
        format_milliseconds(measured.p95_ms),
        f"±{measured.spread:.1%}",
        f"{speedup:.2f}×",
        format_size(measured.peak_mb * 1e6),
        size,
    ]


def _report_unsteady(timings: list[Timing]) -> None:
    tasks = [timing.task for timing in timings if max(timing.noise, timing.source_noise) > _MAX_QUIET_SPREAD]
    if tasks:
        print_message(
            f"note  the timings of {listing(tasks, 3)} are noisy. Run it again while nothing else is running."
        )
