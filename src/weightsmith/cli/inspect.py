"""`weightsmith inspect`: show what a checkpoint or an artifact holds, without running its code."""

import argparse
import json
import os


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", metavar="FILE", help="a checkpoint, a folder of shards or an artifact; a path or a URL"
    )
    parser.add_argument(
        "--stats", action="store_true", help="read the tensors: zeros, NaNs, infinities, CRCs"
    )
    parser.add_argument("--weights", metavar="PLACE", help="describe the weights there, not every candidate")
    parser.add_argument("--member", metavar="NAME", help="the checkpoint inside a tar or zip archive")
    parser.add_argument("--all", action="store_true", help="list every tensor")
    parser.add_argument("--json", action="store_true", help="print the whole report as JSON")


def run(arguments: argparse.Namespace) -> int:
    """Print the report on one file, as text or as JSON."""
    from weightsmith.cli.arguments import located
    from weightsmith.cli.progress import progress
    from weightsmith.inspection.inspect import inspect, render_inspection

    with progress("inspect") as activity, located(arguments.file, activity) as (path, name):
        activity.set("reading")
        report = inspect(path, arguments.stats, arguments.weights, arguments.member) | {"path": name}
    # The temporary folder of a download is left out.
    if name != str(path) and "files" in report:
        report["files"] = [os.path.basename(file) for file in report["files"]]
    if arguments.json:
        print(json.dumps(report, indent=2))
    else:
        print(render_inspection(report, arguments.all))
    return 0
