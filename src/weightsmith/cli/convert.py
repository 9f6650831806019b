"""`weightsmith convert`: write one artifact from one checkpoint, without a project."""

import argparse
import time
from pathlib import Path

from weightsmith.findings import Severity
from weightsmith.text import escape_controls, format_size


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SRC", help="a checkpoint: a file, a folder of shards or a URL")
    parser.add_argument(
        "destination",
        metavar="DST",
        type=Path,
        help="the file to write: .pt, .pth, .safetensors or .sparse.safetensors, or any name with format=",
    )
    parser.add_argument(
        "settings",
        metavar="KEY=VALUE",
        nargs="*",
        default=[],
        help="an artifact's keys (dtype=float16, 'drop=[aux.*]') or the source's (source.weights=ema)",
    )
    parser.add_argument("--manifest", action="store_true", help="also write DST.manifest.json")
    parser.add_argument(
        "--force", action="store_true", help="replace a protected file, such as one with training state"
    )


def run(arguments: argparse.Namespace) -> int:
    """Convert the checkpoint, and print a line of figures and then any findings."""
    start = time.perf_counter()
    from weightsmith.cli.progress import progress
    from weightsmith.engine.convert import convert
    from weightsmith.engine.phrases import accepted_warning_phrases, failure_phrases

    with progress("convert") as activity:
        conversion = convert(
            arguments.source,
            arguments.destination,
            arguments.settings,
            arguments.manifest,
            activity,
            arguments.force,
        )
    size = conversion.size
    source_size = conversion.source_size
    figures = [f"{format_size(size)} ({size / source_size:.0%} of {format_size(source_size)})"]
    if cast_error := conversion.details.get("cast", {}).get("error"):
        figures.append(f"cast error {cast_error:.2g}")
    if conversion.summary:
        figures.append(conversion.summary)
    checks = conversion.checks
    figures += failure_phrases(checks) or ["checked"]
    figures += [*accepted_warning_phrases(checks), f"{time.perf_counter() - start:.1f} s"]
    print(escape_controls(f"wrote {conversion.path}: {', '.join(figures)}"))
    for finding in conversion.findings:
        label = "accepted failure" if finding.severity is Severity.FAILURE else finding.severity
        print(escape_controls(f"{label}: {finding}"))
    return 0
