"""weightsmith tune RECIPE:ARTIFACT [OVERRIDE...] --for size|latency [--minutes N] [--json]"""

import argparse
import contextlib
import json
import math
import shlex
import sys
import time
from collections.abc import Iterator
from typing import Any

from weightsmith.bench.candidates import best_of, overrides, recipe_lines, unbeaten
from weightsmith.bench.messages import Candidate, Note
from weightsmith.bench.process import holding
from weightsmith.bench.tune import tune
from weightsmith.cli.progress import progress
from weightsmith.engine.project.plan import Plan
from weightsmith.engine.project.project import Project
from weightsmith.errors import WeightsmithError, listing
from weightsmith.formats.search_space import Goal
from weightsmith.release.overview import figure, percent
from weightsmith.storage.urls import redact
from weightsmith.tasks.embedded import open_project
from weightsmith.text import escape_controls, table
from weightsmith.units import counted, format_milliseconds, format_size


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("task", metavar="RECIPE:ARTIFACT", help="its `check` is the budget")
    parser.add_argument("overrides", metavar="OVERRIDE", nargs="*", default=[], help="as for doit")
    parser.add_argument(
        "--for", dest="goal", choices=("size", "latency"), required=True, help="what to minimize"
    )
    parser.add_argument("--minutes", metavar="N", type=float, default=10, help="when to stop; default: 10")
    parser.add_argument("--json", action="store_true", help="print candidates and best")


def run(arguments: argparse.Namespace) -> int:
    if not 0 < arguments.minutes < 1e6:
        raise WeightsmithError("--minutes must be a number above 0")
    deadline = time.monotonic() + 60 * arguments.minutes
    project = open_project(arguments.overrides)
    plan = _plan(project, arguments.task)
    candidates, stopped = _search(project, plan, arguments.goal, deadline)
    best = best_of(candidates, arguments.goal)
    if arguments.json:
        data: dict[str, Any] = {"candidates": [_as_data(plan, each) for each in candidates]}
        print(json.dumps(data | {"best": best and _as_data(plan, best), "stopped": stopped}, indent=1))
    else:
        lines = _result(project, plan, candidates, best, arguments.goal)
        print(*(escape_controls(line) for line in lines), sep="\n")
    if best is None:
        _say(f"nothing passes the check of {plan.task}, of {counted(len(candidates), 'candidate')} tried")
    return 130 if stopped == "interrupted" else int(best is None or stopped == "failed")


def _plan(project: Project, task: str) -> Plan:
    found = [recipe.plans[name] for recipe, name in project.matching(task)]
    if not found:
        raise project.unknown_task(task)
    if len(found) > 1:
        raise WeightsmithError(
            f"tune takes one artifact. Name one of {listing([each.task for each in found])}."
        )
    return found[0]


def _search(project: Project, plan: Plan, goal: Goal, deadline: float) -> tuple[list[Candidate], str | None]:
    """The candidates, and why the search was cut short if it was."""
    found: dict[str, Candidate] = {}
    try:
        with (
            holding(project),
            progress(plan.task) as activity,
            contextlib.closing(tune(project, plan, goal, deadline, activity)) as replies,
        ):
            for reply in replies:
                if isinstance(reply, Note):
                    _say(f"note    {reply.text}")
                    continue
                if (key := json.dumps([reply.label, reply.changes])) not in found:
                    _say(_progress_line(reply))
                found[key] = reply
        return list(found.values()), None
    except TimeoutError:
        _say("the time is up (see --minutes), so this is the best so far")
        return list(found.values()), "minutes"
    except KeyboardInterrupt:
        _say("interrupted, so this is the best so far")
        return list(found.values()), "interrupted"
    except WeightsmithError as error:
        if len(found) < 2:
            raise
        _say(f"error: {error}\nthis is the best so far")
        return list(found.values()), "failed"


def _progress_line(candidate: Candidate) -> str:
    size = format_size(candidate.size) if candidate.size else ""
    figures = ", ".join(filter(None, [size, _figures(candidate)]))
    reason = candidate.reason.partition("\n")[0]
    return f"{'passes' if candidate.passes else 'fails ':6}  {candidate.label}  {figures}" + (
        reason and f": {reason}"
    )


def _result(
    project: Project, plan: Plan, candidates: list[Candidate], best: Candidate | None, goal: Goal
) -> Iterator[str]:
    rows = [
        [
            "best" if each is best else "passes" if each.passes else "fails",
            format_size(each.size or 0),
            format_milliseconds(each.median_ms) if each.median_ms else "",
            _figures(each),
            each.label,
        ]
        for each in unbeaten(candidates, goal)
    ]
    if rows:
        yield from ["", *table([["", "size", "median", "measured", "candidate"], *rows], (1, 2), ""), ""]
    if best is None:
        return
    if best.confirmed:
        samples = counted(best.checks["outputs"]["samples"], "sample")
        yield f"The best also passes on {samples} that the search never saw."
    if not best.changes:
        yield f"{plan.task} has these options already."
        return
    stem = project.recipes_named(plan.job.recipe)[0].stem
    yield f"In {project.files[stem]}, set these keys of artifacts.{plan.job.name}:"
    yield from ["", *(f"    {line}" for line in recipe_lines(best)), ""]
    words = [plan.task, *(each.text for each in project.overrides), *overrides(plan.job, best)]
    yield f"Or try it with: doit {redact(shlex.join(words))}"


def _figures(candidate: Candidate) -> str:
    checks, words = candidate.checks, []
    if candidate.error is not None and math.isfinite(candidate.error):
        words.append(f"error {figure(float(candidate.error))}")
    if "top1" in checks:
        words.append(f"top-1 {percent(checks['top1']['agreement'])}")
    if "accuracy" in checks:
        words.append(
            f"accuracy {percent(checks['accuracy']['source'])} → {percent(checks['accuracy']['artifact'])}"
        )
    if "metric" in checks:
        words.append(
            f"metric {figure(checks['metric']['source'], 4)} → {figure(checks['metric']['artifact'], 4)}"
        )
    return ", ".join([*words, *(f"warning {each['code']}" for each in checks.get("warnings", ()))])


def _as_data(plan: Plan, candidate: Candidate) -> dict[str, Any]:
    return {
        "overrides": overrides(plan.job, candidate),
        **{
            key: getattr(candidate, key)
            for key in ("size", "median_ms", "checks", "passes", "confirmed", "reason")
        },
    }


def _say(text: str) -> None:
    print(escape_controls(text, keep="\n"), file=sys.stderr, flush=True)
