"""Running a runtime's tools in a process of their own, in this Python or in another.

A new process gives the same bytes whatever was exported before, and a crash in it ends only one artifact.
"""

import contextlib
import io
import logging
import os
import pickle
import pkgutil
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import IO, Any

from weightsmith.errors import WeightsmithError
from weightsmith.processes import GuardedProcess, ProcessError, describe_exit
from weightsmith.storage.libraries import canonical
from weightsmith.telemetry import OPT_OUTS
from weightsmith.toolchains import server
from weightsmith.toolchains.installation import Installation
from weightsmith.toolchains.wording import as_sentence, gist

# A top-level function, or its name as `module:function`.
Function = Callable[..., Any] | str


# The signals with which a fault in a process's own code ends it. Windows has no SIGBUS.
CRASH_SIGNALS = {
    getattr(signal, name)
    for name in ("SIGSEGV", "SIGABRT", "SIGBUS", "SIGFPE", "SIGILL")
    if hasattr(signal, name)
}
# The place in its source with which a runtime starts a line of its log.
_LOG_PREFIX = re.compile(r"^\[\S+:\d+\] ")


class ToolError(Exception):
    """An exception in the other process. The message begins with the name of its type."""

    # What the library said, before it was shortened.
    full_message = ""
    # If the tool was working on a node of a torch.fx graph: its operator, and the path of its module there.
    node: tuple[str, str] | None = None


class ToolCrashError(ProcessError):
    """The other process has crashed on what it was given."""


class UnsupportedOperatorsError(ToolError):
    """The function raised `NotImplementedError(*operators)`."""

    def __str__(self) -> str:
        return f"it doesn't support {', '.join(self.args)}"


class Toolchain:
    """Calls functions in another process.

    A function's module is loaded there by its path, so it can import only what that Python has.

    Arguments and results are plain data and arrays. Tensors arrive as arrays, and paths as text.
    """

    def __init__(self, python: str | None = None, title: str = "the toolchain") -> None:
        self._python = python
        self.title = title

    def versions(self, names: Sequence[str]) -> dict[str, str | None]:
        """Each distribution's version there, or None if it is not installed."""
        installed = self.installation().versions()
        return {name: installed.get(canonical(name)) for name in names}

    def installation(self) -> Installation:
        """Start the toolchain's Python, and ask it where it keeps its packages."""
        return Installation(*self.call(server.describe))

    def call(self, function: Function, /, **data: Any) -> Any:
        """Call a function with the keyword arguments `data` in a new process, and return its result."""
        with self._process() as ask:
            return ask(*_file_and_name(function), data)

    @contextlib.contextmanager
    def serve(self, function: Function, /, **data: Any) -> Iterator[Callable[..., Any]]:
        """Call a function that returns a callable, such as a loaded model, and yield a proxy for it."""
        with self._process() as ask:
            ask(*_file_and_name(function), data)
            yield partial(ask, is_loaded=True)

    @contextlib.contextmanager
    def _process(self) -> Iterator[Callable[..., Any]]:
        """Start the server, and yield a function that sends it arguments and returns its answer."""
        with tempfile.TemporaryFile(buffering=0) as output, tempfile.TemporaryDirectory() as scratch:
            try:
                child = GuardedProcess(
                    [self._python or sys.executable, "-u", server.__file__],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=output,
                    # Some tools leave files in the folder that they run in.
                    cwd=scratch,
                    env=self._environment(),
                )
            except OSError as error:
                raise WeightsmithError(f"{self.title} can't be started: {error.strerror}") from None
            try:
                yield partial(self._ask, child, output)
            finally:
                child.kill()
                for pipe in filter(None, (child.process.stdin, child.process.stdout)):
                    with contextlib.suppress(OSError):
                        pipe.close()
                output.seek(0)
                shutil.copyfileobj(output, sys.stderr.buffer)

    def _ask(self, child: GuardedProcess, output: IO[bytes], *arguments: Any, is_loaded: bool = False) -> Any:
        """With `is_loaded`, the library has said all that it says at its start, so its output is a cause."""
        assert child.process.stdin and child.process.stdout
        start = os.fstat(output.fileno()).st_size
        try:
            # If it has died already, the missing answer shows that.
            with contextlib.suppress(OSError):
                server.send(child.process.stdin, arguments)
            failure, result = pickle.load(child.process.stdout)
        except EOFError:
            status = child.wait()
            raise self._error_for_exit(status, _lines_between(output, start, None)) from None
        except (pickle.UnpicklingError, ValueError):
            raise WeightsmithError(f"{self.title} prints at its start, or is not a Python") from None
        if failure is None:
            return result
        end, *description = failure
        printed = _lines_between(output, start, end) if is_loaded else []
        raise self._error_for(printed, *description)

    def _error_for_exit(self, status: int, printed: list[str]) -> ProcessError:
        """Our error for the end of the other process."""
        ending = f"{self.title} {describe_exit(status)}"
        if -status not in CRASH_SIGNALS:
            return ProcessError("\n  ".join([ending, *printed[-8:]]), status)
        # A program says why it aborts. Any other crash comes without a word.
        if printed and -status == signal.SIGABRT:
            ending += f", after printing: {gist(' '.join(printed[-2:]))}"
        return ToolCrashError(ending, status)

    def _error_for(
        self, printed: list[str], type_name: str, arguments: list[str], node: tuple[str, str] | None
    ) -> Exception:
        """Our error for an exception in the other process."""
        # Operators' names have no spaces. A library's own NotImplementedError holds a sentence.
        are_operators = arguments and not any(" " in argument for argument in arguments)
        if type_name == "NotImplementedError" and are_operators:
            return UnsupportedOperatorsError(*arguments)
        if type_name in ("ModuleNotFoundError", "ImportError"):
            return WeightsmithError(f"{self.title} is incomplete: {arguments[0]}")
        if type_name in ("OSError", "PermissionError", "MemoryError"):
            # The machine has failed, and not the model, as when the disk is full.
            return WeightsmithError(f"{self.title} failed: {arguments[0] or type_name}")
        full_message = "\n".join(arguments)
        message = f"{type_name}: {gist(full_message)}".removesuffix(": ")
        if printed:
            # A runtime in C++ raises only a status, and has printed the cause.
            sentences = (as_sentence(_LOG_PREFIX.sub("", line)) for line in printed[:3])
            message = f"{as_sentence(message)} It printed: {gist(' '.join(sentences))}"
        error = ToolError(message)
        error.full_message = full_message
        error.node = node
        return error

    def _environment(self) -> dict[str, str]:
        # Our variables are left out so that the worker doesn't watch what the tools read: their versions
        # already cover that.
        left_out: tuple[str, ...] = ("WEIGHTSMITH_",)
        if self._python:
            # Another Python must not import this one's packages.
            left_out += ("PYTHONPATH", "PYTHONHOME")
        kept = {name: value for name, value in os.environ.items() if not name.startswith(left_out)}
        return OPT_OUTS | kept | {"PYTHONHASHSEED": "0"}


def ask_model_process(function: Function, /, **data: Any) -> Any:
    """Have a new process of this Python make a model. `function` returns what `quiet_answer` gives it."""
    answer = Toolchain(title="the process that makes the model").call(function, **data)
    if isinstance(answer, str):
        raise WeightsmithError(answer)
    return answer


def quiet_answer(work: Callable[[], Any]) -> Any:
    """In that process: the result of `work`, which is no text, or an error's message. Nothing is printed."""
    logging.disable()
    try:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            return work()
    except WeightsmithError as error:
        return str(error)


def _lines_between(output: IO[bytes], start: int, end: int | None) -> list[str]:
    """The lines that aren't empty in a part of the other process's output, which then goes on at its end."""
    output.seek(start)
    text = output.read()[: None if end is None else end - start].decode(errors="replace")
    return [line.strip() for line in text.splitlines() if line.strip()]


def _file_and_name(function: Function) -> tuple[str, str]:
    if isinstance(function, str):
        module, _, name = function.partition(":")
        return os.path.abspath(pkgutil.resolve_name(module).__file__), name
    return os.path.abspath(function.__code__.co_filename), function.__name__
