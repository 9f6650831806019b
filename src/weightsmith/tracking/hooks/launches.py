"""What can be told about another program from its command line."""

from __future__ import annotations

import os
import re

PYTHON_PROGRAM = re.compile(r"python[\d.]*(\.exe)?")
# These read files that their arguments don't name.
_INTERPRETER = re.compile(
    r"((ba|da|z|k|c|tc|fi)?sh|pwsh|powershell|cmd|node|deno|bun|perl|ruby|lua|php|Rscript|julia|tclsh|g?awk"
    r"|g?make|git)[\d.]*(\.exe)?"
)
SCRIPT_SUFFIXES = (".sh", ".bat", ".cmd", ".ps1", ".js", ".pl", ".rb", ".lua", ".R")


def is_interpreter(word: str) -> bool:
    return any(pattern.fullmatch(os.path.basename(word)) for pattern in (PYTHON_PROGRAM, _INTERPRETER))


def is_python(program: str) -> bool:
    """Whether the program is Python, or a script for it. Such a program is watched from the inside."""
    return bool(PYTHON_PROGRAM.fullmatch(os.path.basename(program))) or "python" in shebang_of(program)


def script_among(words: list[str]) -> str | None:
    """The script that these words run, or else its interpreter, unless that is Python."""
    for word in filter(os.path.isfile, words):
        if word.endswith(SCRIPT_SUFFIXES) or (shebang_of(word) and not is_python(word)):
            return os.path.basename(word)
    return next(filter(_INTERPRETER.fullmatch, map(os.path.basename, words)), None)


def shebang_of(path: str) -> str:
    """What follows `#!` on a file's first line; empty if nothing does."""
    try:
        with open(path, "rb") as file:
            line = file.readline(512)
    except OSError:
        return ""
    return os.fsdecode(line[2:]).strip() if line.startswith(b"#!") else ""
