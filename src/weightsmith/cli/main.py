"""The entry point of `weightsmith`: it runs the subcommand, and turns a mistake into one message."""

import atexit
import gc
import importlib
import io
import os
import sys
from collections.abc import Sequence

from weightsmith.cli.help import COMMANDS
from weightsmith.cli.parser import command_parser, overview_parser
from weightsmith.errors import WeightsmithError
from weightsmith.memory import collect_seldom
from weightsmith.signals import Terminated, discard_output, raise_on_signals

# The exit status for a mistake or a crash. Status 1 means "no": files differ, or a release is wrong.
_ERROR = 2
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
        return _ERROR
    except Terminated as signal:
        return signal.status
    except KeyboardInterrupt:
        return _INTERRUPTED
    except Exception as error:
        from weightsmith.engine.results import failure_log, failure_message

        # Print the traceback as Python would, but hide the secrets of any URL in it.
        print(failure_log(error), end="", file=sys.stderr)
        print(f"error: {failure_message(error)}", file=sys.stderr)
        return _ERROR


def _run(words: list[str]) -> int:
    if words[:1] == ["help"]:
        words = [*words[1:2], "--help"]
    if not words or words[0] in ("-h", "--help", "--version"):
        # This prints the help or the version, and exits.
        overview_parser().parse_args(words[:1] or ["--help"])
    name, *arguments = words
    if name not in COMMANDS:
        from weightsmith.cli.mistakes import unknown_command

        raise unknown_command(words)
    # We never call BLAS, and starting its threads is a good part of a short command's time.
    if name != "record":
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    collect_seldom()
    # The system frees a checkpoint's objects faster than Python's last collection would.
    atexit.register(gc.freeze)
    command = importlib.import_module(f"weightsmith.cli.{name}")
    try:
        status: int = command.run(command_parser(name).read(arguments))
    except WeightsmithError as error:
        from weightsmith.cli.mistakes import explained

        raise explained(error, name, arguments) from None
    return status
