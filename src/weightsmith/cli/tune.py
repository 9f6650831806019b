"""`weightsmith tune`: find an artifact's smallest or fastest options that pass its check."""

import argparse
import contextlib
import json
import math
import shlex
import time
from typing import Any, Literal

from weightsmith.bench.candidates import best_of, overrides, recipe_lines, unbeaten
from weightsmith.bench.messages import Candidate, Note
from weightsmith.bench.process import locked_project
from weightsmith.bench.tune import tune
from weightsmith.cli.progress import print_message, progress
from weightsmith.engine.phrases import accepted_warning_phrases, failure_phrases, gate_phrases
from weightsmith.engine.project.plan import Plan
from weightsmith.engine.project.project import Project
from weightsmith.errors import WeightsmithError, listing
from weightsmith.findings import warnings_in
from weightsmith.formats.search_space import Goal
from weightsmith.storage.urls import redact
from weightsmith.tasks.embedded import open_project
from weightsmith.text import counted, escape_controls, figure, format_milliseconds, format_size, table

# Why a search was cut short.
StopReason = Literal["minutes", "interrupted", "failed"]


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("task", metavar="RECIPE:ARTIFACT", help="its `check` is the budget")
    parser.add_argument("overrides", metavar="OVERRIDE", nargs="*", default=[], help="as for doit")
    parser.add_argument(
        "--for", dest="goal", choices=("size", "latency"), required=True, help="what to minimize"
    )
    parser.add_argument("--minutes", metavar="N", type=float, default=10, help="when to stop; default: 10")
    parser.add_argument("--json", action="store_true", help="print candidates and best")


def run(arguments: argparse.Namespace) -> int:
    """Search and print the result. Returns 1 if nothing passes or the search fails, and 130 on Ctrl-C."""
    if not 0 < arguments.minutes < 1e6:
        raise WeightsmithError("--minutes must be a number above 0")
    deadline = time.monotonic() + 60 * arguments.minutes
    project = open_project(arguments.overrides)
    plan = _only_plan(project, arguments.task)
    candidates, stopped = _search(project, plan, arguments.goal, deadline)
    best = best_of(candidates, arguments.goal)
    if arguments.json:
        _print_json(plan, candidates, best, stopped)
    else:
        lines = _table_lines(candidates, best, arguments.goal)
        if best is not None:
            lines += _advice_lines(project, plan, best)
        print(*(escape_controls(line) for line in lines), sep="\n")
    if best is None:
        tried = counted(len(candidates), "candidate")
        print_message(f"nothing passes the check of {plan.task}, of {tried} tried")
    if stopped == "interrupted":
        return 130
    return int(best is None or stopped == "failed")


def _only_plan(project: Project, task: str) -> Plan:
    plans = [recipe.plans[name] for recipe, name in project.matching(task)]
    if not plans:
        raise project.unknown_task(task)
    if len(plans) > 1:
        tasks = [plan.task for plan in plans]
        raise WeightsmithError(f"tune takes one artifact. Name one of {listing(tasks)}.")
    return plans[0]


def _search(
    project: Project, plan: Plan, goal: Goal, deadline: float
) -> tuple[list[Candidate], StopReason | None]:
    """Run the search and print its progress. Returns the candidates, and why it was cut short if it was."""
    candidates: dict[str, Candidate] = {}
    stopped: StopReason | None = None
    try:
        with (
            locked_project(project),
            progress(plan.task) as activity,
            contextlib.closing(tune(project, plan, goal, deadline, activity)) as replies,
        ):
            for reply in replies:
                if isinstance(reply, Note):
                    print_message(f"note    {reply.text}")
                    continue
                # A candidate that comes again, with more figures, replaces the earlier one.
                key = json.dumps([reply.label, reply.changes])
                if key not in candidates:
                    print_message(_progress_line(reply))
                candidates[key] = reply
    except TimeoutError:
        print_message("the time is up (see --minutes), so this is the best so far")
        stopped = "minutes"
    except KeyboardInterrupt:
        print_message("interrupted, so this is the best so far")
        stopped = "interrupted"
    except WeightsmithError as error:
        if len(candidates) < 2:
            raise
        print_message(f"error: {error}\nthis is the best so far")
        stopped = "failed"
    return list(candidates.values()), stopped


def _progress_line(candidate: Candidate) -> str:
    figures = _figures(candidate)
    if candidate.size:
        figures.insert(0, format_size(candidate.size))
    line = f"{_verdict(candidate):6}  {candidate.label}  {', '.join(figures)}"
    if reason := candidate.reason.partition("\n")[0]:
        line += f": {reason}"
    return line


def _table_lines(candidates: list[Candidate], best: Candidate | None, goal: Goal) -> list[str]:
    """A table of the candidates that no other one beats, between blank lines."""
    rows = []
    for candidate in unbeaten(candidates, goal):
        verdict = "best" if candidate is best else _verdict(candidate)
        median = format_milliseconds(candidate.median_ms) if candidate.median_ms else ""
        size = format_size(candidate.size or 0)
        rows.append([verdict, size, median, ", ".join(_figures(candidate)), candidate.label])
    if not rows:
        return []
    header = ["", "size", "median", "measured", "candidate"]
    return ["", *table([header, *rows], right=(1, 2), indent=""), ""]


def _advice_lines(project: Project, plan: Plan, best: Candidate) -> list[str]:
    """How to give the artifact the best candidate's options."""
    lines = []
    if best.confirmed:
        samples = counted(best.checks["outputs"]["samples"], "sample")
        lines.append(f"The best also passes on {samples} that the search never saw.")
    if not best.changes:
        return [*lines, f"{plan.task} has these options already."]
    stem = project.recipes_named(plan.job.recipe)[0].stem
    words = [plan.task, *(override.text for override in project.overrides), *overrides(plan.job, best)]
    return [
        *lines,
        f"In {project.files[stem]}, set these keys of artifacts.{plan.job.name}:",
        "",
        *(f"    {line}" for line in recipe_lines(best)),
        "",
        f"Or try it with: doit {redact(shlex.join(words))}",
    ]


def _verdict(candidate: Candidate) -> str:
    if candidate.passes:
        return "passes"
    return "fails"


def _figures(candidate: Candidate) -> list[str]:
    """What its checks measured and found, in a few words each."""
    checks = candidate.checks
    figures = failure_phrases(checks)
    if candidate.error is not None and math.isfinite(candidate.error):
        figures.append(f"error {figure(float(candidate.error))}")
    figures += gate_phrases(checks)
    if dtype := checks.get("outputs", {}).get("computed_in"):
        figures.append(f"computed in {dtype}")
    figures += accepted_warning_phrases(checks)
    figures += [f"warning {warning.code}" for warning in warnings_in(checks)]
    return figures


def _print_json(
    plan: Plan, candidates: list[Candidate], best: Candidate | None, stopped: StopReason | None
) -> None:
    best_data = None if best is None else _as_data(plan, best)
    data = {
        "candidates": [_as_data(plan, candidate) for candidate in candidates],
        "best": best_data,
        "stopped": stopped,
    }
    print(json.dumps(data, indent=1))


def _as_data(plan: Plan, candidate: Candidate) -> dict[str, Any]:
    return {
        "overrides": overrides(plan.job, candidate),
        "size": candidate.size,
        "median_ms": candidate.median_ms,
        "checks": candidate.checks,
        "passes": candidate.passes,
        "confirmed": candidate.confirmed,
        "reason": candidate.reason,
    }
