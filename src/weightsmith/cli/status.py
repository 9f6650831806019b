"""`weightsmith status`: show which artifacts are stale, and why."""

import argparse
import json

import msgspec

from weightsmith.cli.arguments import split_tasks_and_overrides
from weightsmith.engine.staleness.status import Status, statuses
from weightsmith.tasks.embedded import open_project
from weightsmith.text import escape_controls

# What follows the reason, by what the next build would do.
_OUTLOOK = {"restore": " (can be restored)", "check": " (only its checks will run)", "fail": " (will fail)"}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "words", metavar="TASK|OVERRIDE", nargs="*", default=[], help="default: what doit builds"
    )
    parser.add_argument(
        "--json",
        action="store_true",
        help="print a list of task, stale, action, reason, all reasons, warnings and accepted_failures",
    )
    parser.add_argument("--exit-code", action="store_true", help="exit with 1 if anything is stale")


def run(arguments: argparse.Namespace) -> int:
    """Print each artifact's status. Returns 1 if one is stale and --exit-code is given."""
    tasks, overrides = split_tasks_and_overrides(arguments.words)
    project = open_project(overrides)
    plans = project.select(tasks) if tasks else project.default_plans()
    results = list(statuses(project, plans))
    if arguments.json:
        data = [msgspec.to_builtins(status) | {"reason": status.reason} for status in results]
        print(json.dumps(data, indent=1))
    else:
        _print_table(results)
    return int(arguments.exit_code and any(status.stale for status in results))


def _print_table(results: list[Status]) -> None:
    width = max((len(status.task) for status in results), default=0)
    for status in results:
        word = "stale" if status.stale else "fresh"
        print(f"{word}  {status.task:{width}}  {status.reason}{_OUTLOOK.get(status.action, '')}".rstrip())
        for failure in status.accepted_failures:
            print(f"accepted failure  {status.task}  {escape_controls(str(failure))}")
        for warning in status.warnings:
            print(f"warning  {status.task}  {escape_controls(str(warning))}")
    print(f"{sum(status.stale for status in results)} of {len(results)} stale")
