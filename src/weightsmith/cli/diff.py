"""`weightsmith diff`: compare two checkpoints, artifacts, model folders or releases."""

import argparse
import json
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from weightsmith.errors import WeightsmithError

if TYPE_CHECKING:
    from weightsmith.engine.activity import Activity

# Any change in a release's files reaches its consumers, so no option may hide one.
_NOT_FOR_RELEASES = ("tolerance", "weights", "weights_a", "weights_b", "no_unwrap", "no_side_files")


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
    parser.add_argument(
        "--no-side-files", action="store_true", help="compare only the weights of two checkpoints' folders"
    )
    parser.add_argument("--all", action="store_true", help="list every difference")
    parser.add_argument("--json", action="store_true", help="print the whole report as JSON")


def run(arguments: argparse.Namespace) -> int:
    """Print the differences. Returns 0 if the two are equal, and 1 if not."""
    from weightsmith.cli.arguments import located
    from weightsmith.cli.progress import progress
    from weightsmith.inspection.diff import render_diff
    from weightsmith.release.diff.opening import is_release

    render = render_diff
    with (
        progress("diff") as activity,
        located(arguments.a, activity) as (path_a, name_a),
        located(arguments.b, activity) as (path_b, name_b),
    ):
        activity.set("comparing")
        # A member of a release's archive is a checkpoint like any other.
        has_member = arguments.member or arguments.member_a or arguments.member_b
        if not has_member and (is_release(path_a) or is_release(path_b)):
            from weightsmith.release.diff.compare import diff_releases
            from weightsmith.release.diff.text import render_releases

            _refuse_options(arguments)
            report = diff_releases(path_a, path_b, (name_a, name_b))
            render = render_releases
        else:
            report = _diff_models(arguments, path_a, path_b, activity)
    # A download is reported by its URL, and not by its temporary path.
    if name_a != str(path_a):
        report["a"] = name_a
    if name_b != str(path_b):
        report["b"] = name_b
    if arguments.json:
        print(json.dumps(report, indent=2))
    else:
        print(render(report, arguments.all))
    return int(not report["equal"])


def _refuse_options(arguments: argparse.Namespace) -> None:
    for name in _NOT_FOR_RELEASES:
        value = getattr(arguments, name)
        if value is not None and value is not False:
            raise WeightsmithError(
                f"--{name.replace('_', '-')} is not for releases, which are compared exactly. "
                "Use it on two of their artifacts: RELEASE/RECIPE/FILE."
            )


def _diff_models(arguments: argparse.Namespace, a: Path, b: Path, activity: "Activity") -> dict[str, Any]:
    from weightsmith.inspection.diff import diff

    place_a = arguments.weights if arguments.weights_a is None else arguments.weights_a
    place_b = arguments.weights if arguments.weights_b is None else arguments.weights_b
    with ExitStack() as stack:
        side_files: tuple[Path, Path] | bool = False
        if a.is_dir() and b.is_dir() and not arguments.no_side_files:
            from weightsmith.inspection.folders import side_files_at

            side_files = (
                stack.enter_context(side_files_at(arguments.a, activity)),
                stack.enter_context(side_files_at(arguments.b, activity)),
            )
        report = diff(
            a,
            b,
            arguments.tolerance,
            (place_a, place_b),
            not arguments.no_unwrap,
            (arguments.member_a, arguments.member_b),
            arguments.member,
            side_files,
        )
    if arguments.no_side_files and "side_files" in report:
        raise WeightsmithError(
            "--no-side-files is for checkpoints. To compare only two graphs, name their files."
        )
    return report
