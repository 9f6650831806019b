"""weightsmith status [TASK...] [OVERRIDE...] [--json]"""

import argparse
import dataclasses
import json

from weightsmith.checks.warnings import describe
from weightsmith.engine.staleness.status import statuses
from weightsmith.tasks.embedded import open_project
from weightsmith.text import escape_controls

_OUTLOOK = {"restore": " (can be restored)", "check": " (only its checks will run)", "fail": " (will fail)"}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "words", metavar="TASK|OVERRIDE", nargs="*", default=[], help="default: what doit builds"
    )
    parser.add_argument(
        "--json",
        action="store_true",
        help="print a list of task, stale, action, reason, all reasons, and warnings",
    )
    parser.add_argument("--exit-code", action="store_true", help="exit with 1 if anything is stale")


def run(arguments: argparse.Namespace) -> int:
    project = open_project([word for word in arguments.words if "=" in word])
    tasks = [word for word in arguments.words if "=" not in word]
    found = list(statuses(project, project.select(tasks) if tasks else project.default_plans()))
    stale = sum(status.stale for status in found)
    if arguments.json:
        print(json.dumps([dataclasses.asdict(each) | {"reason": each.reason} for each in found], indent=1))
    else:
        width = max((len(status.task) for status in found), default=0)
        for status in found:
            word = "stale" if status.stale else "fresh"
            print(f"{word}  {status.task:{width}}  {status.reason}{_OUTLOOK.get(status.action, '')}".rstrip())
            for warning in status.warnings:
                print(f"warning  {status.task}  {escape_controls(describe(warning))}")
        print(f"{stale} of {len(found)} stale")
    return int(bool(stale) and arguments.exit_code)
