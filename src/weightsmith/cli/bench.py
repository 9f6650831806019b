"""weightsmith bench [TASK...] [OVERRIDE...] [--threads N] [--json]"""

import argparse
import itertools
import json
import subprocess
import sys
from collections.abc import Iterator, Sequence

import msgspec

from weightsmith.bench.messages import BenchRequest, Note
from weightsmith.bench.process import alone, built_request, holding, replies
from weightsmith.bench.timings import Timing, save_timing
from weightsmith.cli.progress import progress
from weightsmith.engine.project.plan import Plan
from weightsmith.engine.project.project import Project
from weightsmith.engine.records import Records
from weightsmith.engine.staleness.status import statuses
from weightsmith.errors import WeightsmithError, listing
from weightsmith.tasks.embedded import open_project
from weightsmith.text import escape_controls, table
from weightsmith.units import counted, format_milliseconds, format_size

_NOISY = 0.1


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
    if arguments.threads is not None and arguments.threads < 1:
        raise WeightsmithError("--threads must be 1 or more")
    overrides = [word for word in arguments.words if "=" in word]
    project = open_project(overrides)
    plans = _runnable(project, [word for word in arguments.words if "=" not in word])
    timings: list[Timing] = []
    with holding(project):
        built = _built(project, plans, overrides)
        has_failed = len(built) < len(plans)
        with alone():
            for recipe, own in itertools.groupby(built, lambda plan: plan.job.recipe):
                try:
                    found = list(_time(project, list(own), arguments.threads))
                except WeightsmithError as error:
                    _say(f"failed  {recipe}  {error}")
                    has_failed, found = True, []
                timings += found
                if found and not arguments.json:
                    print(*_lines(recipe, found), sep="\n", flush=True)
    if arguments.json:
        print(json.dumps([msgspec.structs.asdict(each) for each in timings], indent=1))
    if noisy := [each.task for each in timings if max(each.noise, each.source_noise) > _NOISY]:
        _say(
            f"note  the timings of {listing(noisy, 3)} are noisy. Run it again while nothing else is running."
        )
    return int(has_failed)


def _runnable(project: Project, tasks: Sequence[str]) -> list[Plan]:
    plans = project.select(tasks) if tasks else project.default_plans()
    named = {recipe.plans[name].task for task in tasks for recipe, name in project.matching(task)}
    plans = [plan for plan in plans if not tasks or plan.task in named]
    runnable = [plan for plan in plans if plan.compares and (plan.job.spec.runnable or plan.job.spec.kind)]
    if not runnable:
        raise WeightsmithError(
            "there is nothing to time. That takes a recipe with `model` and `inputs`, or with a `kind`, "
            "and an artifact that can be run."
        )
    if others := [plan.task for plan in plans if plan not in runnable]:
        _say(f"note  not timed, since nothing here can run them: {listing(others)}")
    return sorted(runnable, key=lambda plan: plan.job.recipe)


def _built(project: Project, plans: list[Plan], overrides: Sequence[str]) -> list[Plan]:
    """Build the stale plans, and return those that are then up to date.

    It runs doit itself, because one of the project's own tasks may make a source.
    """

    def stale(just_built: bool = False) -> list[str]:
        tasks = [plan.task for plan in plans]
        return [each.task for each in statuses(project, project.select(tasks), just_built) if each.stale]

    if tasks := stale():
        command = [sys.executable, "-m", "doit", "run", "--continue", *tasks, *overrides]
        subprocess.run(command, cwd=project.root, stdout=sys.stderr, check=False)
        tasks = stale(just_built=True)
    return [plan for plan in plans if plan.task not in tasks]


def _time(project: Project, plans: list[Plan], threads: int | None) -> Iterator[Timing]:
    by_task = {plan.task: plan for plan in plans}
    with progress(plans[0].job.recipe) as activity:
        request = BenchRequest([built_request(project, plan, activity, "bench") for plan in plans], threads)
        received = list(replies(project, request, activity))
    for reply in received:
        if isinstance(reply, Note):
            _say(f"note  {reply.text}")
        elif isinstance(reply, Timing):
            plan = by_task[reply.task]
            record = Records(project).load(plan.job.recipe, plan.job.name)
            size = sum(file.size for file in record.entry.files) if record else 0
            save_timing(project, plan, timing := msgspec.structs.replace(reply, size=size))
            yield timing


def _lines(recipe: str, timings: list[Timing]) -> list[str]:
    rows = [
        [
            f"{recipe}, {counted(timings[0].threads, 'thread')}",
            "median",
            "p95",
            "noise",
            "speedup",
            "memory",
            "size",
        ]
    ]

    def add(
        name: str, median: float, p95: float, noise: float, speedup: float, peak: float, size: str
    ) -> None:
        times = map(format_milliseconds, (median, p95))
        rows.append([f"  {name}", *times, f"±{noise:.1%}", f"{speedup:.2f}×", format_size(peak * 1e6), size])

    for source in dict.fromkeys(_source_of(each) for each in timings):
        add("source model in torch", *source[:3], 1, source[3], "")
        for each in (each for each in timings if _source_of(each) == source):
            figures = each.median_ms, each.p95_ms, each.noise, each.speedup, each.peak_mb
            add(each.task, *figures, format_size(each.size))
    return table(rows, right=range(1, 7), indent="")


def _source_of(timing: Timing) -> tuple[float, float, float, float]:
    return timing.source_ms, timing.source_p95_ms, timing.source_noise, timing.source_peak_mb


def _say(text: str) -> None:
    print(escape_controls(text, keep="\n"), file=sys.stderr, flush=True)
