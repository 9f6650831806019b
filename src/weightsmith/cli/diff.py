"""`weightsmith diff`: compare two checkpoints or artifacts tensor by tensor."""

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
    parser.add_argument("--member", metavar="NAME", help="the checkpoint inside each tar or zip archive")
    parser.add_argument("--member-a", metavar="NAME", help="the checkpoint inside A")
    parser.add_argument("--member-b", metavar="NAME", help="the checkpoint inside B")
    parser.add_argument("--no-unwrap", action="store_true", help="keep prefixes such as module. on the names")
    parser.add_argument("--all", action="store_true", help="list every difference")
    parser.add_argument("--json", action="store_true", help="print the whole report as JSON")


def run(arguments: argparse.Namespace) -> int:
    """Print the differences. Returns 0 if the two are equal, and 1 if not."""
    from weightsmith.cli.arguments import located
    from weightsmith.cli.progress import progress
    from weightsmith.inspection.diff import diff, render_diff

    place_a = arguments.weights if arguments.weights_a is None else arguments.weights_a
    place_b = arguments.weights if arguments.weights_b is None else arguments.weights_b
    with (
        progress("diff") as activity,
        located(arguments.a, activity) as (path_a, name_a),
        located(arguments.b, activity) as (path_b, name_b),
    ):
        activity.set("comparing")
        report = diff(
            path_a,
            path_b,
            arguments.tolerance,
            (place_a, place_b),
            not arguments.no_unwrap,
            (arguments.member_a, arguments.member_b),
            arguments.member,
        )
    # A download is reported by its URL, and not by its temporary path.
    if name_a != str(path_a):
        report["a"] = name_a
    if name_b != str(path_b):
        report["b"] = name_b
    if arguments.json:
        print(json.dumps(report, indent=2))
    else:
        print(render_diff(report, arguments.all))
    return int(not report["equal"])
