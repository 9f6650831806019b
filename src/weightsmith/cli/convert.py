"""Write one artifact from one checkpoint, without a project."""

import argparse
import time
from pathlib import Path

from weightsmith.units import format_size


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
    start = time.perf_counter()
    from weightsmith.cli.progress import progress
    from weightsmith.engine.convert import convert
    from weightsmith.text import escape_controls

    with progress("convert") as activity:
        done = convert(
            arguments.source,
            arguments.destination,
            arguments.settings,
            arguments.manifest,
            activity,
            arguments.force,
        )
    error = done.details.get("cast", {}).get("error")
    figures = [
        f"{format_size(done.size)} ({done.size / done.source_size:.0%} of {format_size(done.source_size)})",
        f"cast error {error:.2g}" if error else "",
        done.summary,
        "checked",
        f"{time.perf_counter() - start:.1f} s",
    ]
    print(escape_controls(f"wrote {done.path}: {', '.join(filter(None, figures))}"))
    for warning in done.warnings:
        print(escape_controls(f"warning: {warning}"))
    for note in done.notes:
        print(escape_controls(f"note: {note}"))
    return 0
