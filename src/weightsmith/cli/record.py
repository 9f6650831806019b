"""`weightsmith record`: run a script of the user's, and write the recipe that replaces it."""

import argparse
from pathlib import Path


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--name", metavar="NAME", help="the recipe's name; default: the script's")
    parser.add_argument(
        "command",
        metavar="-- python SCRIPT ARGUMENT",
        nargs=argparse.REMAINDER,
        help="the script, as you run it",
    )


def run(arguments: argparse.Namespace) -> int:
    """Exits with 1 if the recipe is unfinished, doesn't build, or doesn't give what the script gave."""
    from weightsmith.record.session import record

    words = arguments.command
    if words[:1] == ["--"]:
        words = words[1:]
    return int(not record(words, arguments.name, Path.cwd()))
