"""The entry point of `weightsmith`: it runs the subcommand, and turns a mistake into one message."""

import argparse
import atexit
import gc
import importlib
import io
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

import weightsmith
from weightsmith.errors import WeightsmithError
from weightsmith.memory import collect_seldom
from weightsmith.signals import Terminated, discard_output, raise_on_signals

COMMANDS = {
    "init": "make a project here, with a recipe fitted to a checkpoint",
    "record": "run a script of yours once, and write the recipe that replaces it",
    "inspect": "show what a checkpoint or artifact holds",
    "diff": "compare two files tensor by tensor",
    "convert": "make one artifact, without a project",
    "formats": "list the formats and kinds, and how to install those that are missing",
    "status": "show what is stale, and why",
    "config": "show a composed recipe",
    "bench": "time the artifacts beside the source model",
    "tune": "find an artifact's smallest or fastest options that pass its check",
    "verify": "check a release against its manifest",
    "reproduce": "build a release afresh, and compare the bytes",
    "cache": "show, prune or push the cache of earlier results",
}
# The exit status for a user's mistake. Status 1 means "no": files differ, or a release is wrong.
MISTAKE = 2
# What a shell reports for a process that SIGINT or SIGPIPE has ended.
_INTERRUPTED = 130
_BROKEN_PIPE = 141


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command with these arguments, or with those of the process, and return its exit status."""
    if argv is None:
        argv = sys.argv[1:]
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        with raise_on_signals():
            try:
                return _run(list(argv))
            finally:
                sys.stdout.flush()
    except BrokenPipeError:
        # The reader has gone, as with `| head`, and Python would flush the output again at exit.
        discard_output(sys.stdout)
        discard_output(sys.stderr)
        return _BROKEN_PIPE
    except (WeightsmithError, OSError, MemoryError) as error:
        from weightsmith.engine.results import failure_message

        print(f"error: {failure_message(error)}", file=sys.stderr)
        return MISTAKE
    except Terminated as signal:
        return signal.status
    except KeyboardInterrupt:
        return _INTERRUPTED
    except Exception as error:
        from weightsmith.engine.results import failure_log

        # Print the traceback as Python would, but hide the secrets of any URL in it.
        print(failure_log(error), end="", file=sys.stderr)
        return 1


def _run(words: list[str]) -> int:
    if not words or words[0] not in COMMANDS:
        # This prints the help, the version or an error, and exits.
        _overview_parser().parse_args(words or ["--help"])
    # We never call BLAS, and starting its threads is a good part of a short command's time.
    if words[0] != "record":
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    collect_seldom()
    # The system frees a checkpoint's objects faster than Python's last collection would.
    atexit.register(gc.freeze)
    command = importlib.import_module(f"weightsmith.cli.{words[0]}")
    parser = _Parser(f"weightsmith {words[0]}", description=COMMANDS[words[0]])
    command.configure(parser)
    # What follows the options of `record` is another program's.
    parse = parser.parse_args if words[0] == "record" else parser.parse_intermixed_args
    status: int = command.run(parse(words[1:]))
    return status


class _Parser(argparse.ArgumentParser):
    """Hides the secrets of any URL that an error message quotes."""

    def error(self, message: str) -> NoReturn:
        from weightsmith.storage.urls import redact

        super().error(redact(message))


def _overview_parser() -> argparse.ArgumentParser:
    parser = _Parser("weightsmith", description="Make for model weights. To build, run doit.")
    parser.add_argument("--version", action="version", version=f"weightsmith {weightsmith.__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, description in COMMANDS.items():
        commands.add_parser(name, help=description)
    return parser
