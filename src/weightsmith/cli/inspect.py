"""Show what a checkpoint or an artifact holds, without running its code."""

import argparse
import json
from pathlib import Path


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", type=Path, metavar="FILE", help="a checkpoint, a folder of shards or an ONNX file"
    )
    parser.add_argument(
        "--stats", action="store_true", help="read the tensors: zeros, NaNs, infinities, CRCs"
    )
    parser.add_argument("--weights", metavar="PLACE", help="describe the weights there, not every candidate")
    parser.add_argument("--all", action="store_true", help="list every tensor")
    parser.add_argument("--json", action="store_true", help="print the whole report as JSON")


def run(arguments: argparse.Namespace) -> int:
    from weightsmith.inspection.inspect import inspect
    from weightsmith.inspection.inspect_text import render_inspection

    report = inspect(arguments.file, arguments.stats, arguments.weights)
    print(json.dumps(report, indent=2) if arguments.json else render_inspection(report, arguments.all))
    return 0
