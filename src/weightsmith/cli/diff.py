"""Compare two checkpoints or artifacts tensor by tensor. Exits with 0 if they are equal, and 1 if not."""

import argparse
import json


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", help="the reference: a path or a URL")
    parser.add_argument("b", metavar="B")
    parser.add_argument(
        "--tolerance",
        type=float,
        help="the relative L2 distance allowed for each tensor; for layer dumps, the absolute difference",
    )
    parser.add_argument("--weights", metavar="PLACE", help="where the weights are in both files")
    parser.add_argument("--weights-a", metavar="PLACE", help="where they are in A")
    parser.add_argument("--weights-b", metavar="PLACE", help="where they are in B")
    parser.add_argument("--no-unwrap", action="store_true", help="keep prefixes such as module. on the names")
    parser.add_argument("--all", action="store_true", help="list every difference")
    parser.add_argument("--json", action="store_true", help="print the whole report as JSON")


def run(arguments: argparse.Namespace) -> int:
    from weightsmith.cli.arguments import located
    from weightsmith.cli.progress import progress
    from weightsmith.inspection.diff import diff, render_diff

    places = (
        arguments.weights if arguments.weights_a is None else arguments.weights_a,
        arguments.weights if arguments.weights_b is None else arguments.weights_b,
    )
    with (
        progress("diff") as activity,
        located(arguments.a, activity) as (a, name_a),
        located(arguments.b, activity) as (b, name_b),
    ):
        activity.set("comparing")
        report = diff(a, b, arguments.tolerance, places, not arguments.no_unwrap)
    report |= {side: name for side, path, name in (("a", a, name_a), ("b", b, name_b)) if name != str(path)}
    print(json.dumps(report, indent=2) if arguments.json else render_diff(report, arguments.all))
    return 0 if report["equal"] else 1
