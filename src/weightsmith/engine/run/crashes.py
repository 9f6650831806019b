"""Saying where a worker has crashed, from the stack that Python's faulthandler has left in its log."""

import ast
import contextlib
import linecache
import os
import re
from pathlib import Path
from typing import NamedTuple

from weightsmith.storage.libraries import library_version
from weightsmith.toolchains.wording import as_sentence, gist
from weightsmith.tracking.hooks.origins import OURS, USER, is_user_code, origin_of

_REPORT = re.compile("Fatal Python error: |Windows fatal exception: ")
_FRAME = re.compile(r'  File "(.+)", line (\d+) in (.+)')
_INSTALLED_PACKAGE = re.compile(r"[/\\](?:site|dist)-packages[/\\](\w+)")
# What C++, C and glibc print before they abort.
_LAST_WORDS = re.compile(
    r"^(?:\s+what\(\):\s*(.+)|(.*Assertion .* failed.*|\w+\(\): .*|double free .*))", re.M
)
_TAIL_BYTES = 1 << 18


class _Frame(NamedTuple):
    file: str
    line: int
    function: str


def describe_crash(log: Path, advice: str) -> str:
    """What follows the way that the worker ended: the place, the cause and a remedy.

    `advice` is the format's, and applies unless it is the model's own code that was running.
    """
    before, frames = _read_report(log)
    users = [frame for frame in frames if is_user_code(frame.file)]
    library = _library_of(frames)

    message = ""
    if library:
        message += f", in {library}"
    if users:
        message += f", under {_qualified_name(users[0])}"
    if said := _LAST_WORDS.findall(before):
        message += f": {gist(''.join(said[-1]))}"
    remedies = []
    if users:
        remedies.append("Run the code below on the recipe's inputs in plain Python: it may crash there too.")
    elif advice:
        remedies.append(advice)
    if library:
        remedies.append("A crash is a bug in that library, so another version of it may not have it.")
    return " ".join([as_sentence(message) or ".", *remedies]) + "".join(map(_show, reversed(users[:4])))


def _read_report(log: Path) -> tuple[str, list[_Frame]]:
    """The last lines before the report, and the stack of the thread at work, from the innermost frame."""
    try:
        with log.open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
            *earlier, report = _REPORT.split(file.read().decode(errors="replace").replace("\r\n", "\n"))
    except OSError:
        return "", []
    if not earlier:
        return "", []
    stacks = [stack for stack in report.split("\n\n") if _FRAME.search(stack)]
    # If one of a library's own threads has crashed, the main thread has called it. That is listed last.
    stack = next((stack for stack in stacks if stack.startswith("Current thread")), "".join(stacks[-1:]))
    frames = [_Frame(_unescaped(file), int(line), name) for file, line, name in _FRAME.findall(stack)]
    return "\n".join(earlier[-1].splitlines()[-12:]), frames


def _unescaped(file: str) -> str:
    """faulthandler writes only ASCII."""
    escape = r"\\(?:x([0-9a-f]{2})|u([0-9a-f]{4})|U([0-9a-f]{8}))"
    if os.path.exists(file):
        return file
    return re.sub(escape, lambda match: chr(int(match[0][2:], 16)), file)


def _library_of(frames: list[_Frame]) -> str:
    """The installed package that was running, with its version and the function."""
    for frame in frames:
        if origin_of(frame.file) in (USER, OURS):
            break
        if package := _INSTALLED_PACKAGE.search(frame.file):
            words = [package[1], library_version(package[1]), f"({_qualified_name(frame)})"]
            return " ".join(filter(None, words))
    return ""


def _qualified_name(frame: _Frame) -> str:
    """The function's name with its class, which for a model's `forward` is the module's."""
    with contextlib.suppress(SyntaxError, ValueError):
        tree = ast.parse("".join(linecache.getlines(frame.file)))
        classes = [node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]
        for node in reversed(classes):
            if node.lineno <= frame.line <= (node.end_lineno or 0):
                return f"{node.name}.{frame.function}"
    if frame.function == "<module>":
        return f"the import of {os.path.basename(frame.file)}"
    return frame.function


def _show(frame: _Frame) -> str:
    source = linecache.getline(frame.file, frame.line).strip()
    file = frame.file.removeprefix(os.getcwd() + os.sep)
    return f'\n  File "{file}", line {frame.line}, in {frame.function}\n    {source}'
