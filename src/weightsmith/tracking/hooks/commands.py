"""Other programs: what their command lines tell, and the folder in which a command gets its input."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

# Windows finds python.EXE on PATH, and macOS's framework build is called Python.
PYTHON_PROGRAM = re.compile(r"python[\d.]*(\.exe)?", re.IGNORECASE)
SCRIPT_SUFFIXES = (".sh", ".bat", ".cmd", ".ps1", ".js", ".pl", ".rb", ".lua", ".R")
# In an input folder, this replaces the checkpoint's name: in its own, and in those that start like it.
STEM = "input"
# These read files that their arguments don't name.
_INTERPRETER = re.compile(
    r"((ba|da|z|k|c|tc|fi)?sh|pwsh|powershell|cmd|node|deno|bun|perl|ruby|lua|php|Rscript|julia|tclsh|g?awk"
    r"|g?make|git)[\d.]*(\.exe)?",
    re.IGNORECASE,
)
# In a Windows command line: an argument, and a quote with the backslashes before it.
_WINDOWS_WORD = re.compile(r'(?:"(?:\\.|[^"\\])*"?|\\[\\"]|[^\s"])+')
_WINDOWS_QUOTE = re.compile(r'(\\*)"')


class InputFolder(NamedTuple):
    """The folder with copies of a command's checkpoint and of the files beside it.

    A large file is copied only when a Python program asks for it.
    """

    path: str
    # The checkpoint's folder, and its name without the suffixes.
    source: str
    stem: str

    def original(self, path: str) -> str | None:
        """What a path in this folder stands for. None for a path elsewhere."""
        if not f"{path}{os.sep}".startswith(self.path + os.sep):
            return None
        name = path[len(self.path) + 1 :]
        first = name.partition(os.sep)[0]
        if first.partition(".")[0] == STEM:
            named_like_checkpoint = os.path.join(self.source, self.stem + first[len(STEM) :])
            named_literally = os.path.join(self.source, first)
            if os.path.lexists(named_like_checkpoint) or not os.path.lexists(named_literally):
                return named_like_checkpoint + name[len(first) :]
        return os.path.normpath(os.path.join(self.source, name))

    def places_of(self, original: str) -> list[str]:
        """The paths in this folder that stand for a file or folder beside the checkpoint."""
        name = os.path.relpath(original, self.source)
        renamed = STEM + name[len(self.stem) :]
        paths = dict.fromkeys([os.path.join(self.path, name), os.path.join(self.path, renamed)])
        return [path for path in paths if self.original(path) == original]

    def provide(self, path: str, kind: str) -> Iterator[str]:
        """Make `path` like its original, before it is used. Yields a file just before it is copied."""
        original = self.original(path)
        if original is None or not os.path.isdir(os.path.dirname(original)):
            return
        if os.path.isdir(original):
            os.makedirs(path, exist_ok=True)
            if kind == "list":
                self._add_placeholders(original)
            return
        os.makedirs(os.path.dirname(path), exist_ok=True)
        if kind != "overwrite" and os.path.isfile(original) and _needs_copy(path):
            import shutil

            yield original
            shutil.copy(original, path)

    def _add_placeholders(self, original_folder: str) -> None:
        """Give a listing all the names of the original, as empty folders and files."""
        for entry in os.scandir(original_folder):
            for path in self.places_of(entry.path):
                if os.path.lexists(path):
                    continue
                if entry.is_dir():
                    os.mkdir(path)
                else:
                    open(path, "xb").close()
                    os.utime(path, (0, 0))


def split_command_line(line: str) -> list[str]:
    """Undo `subprocess.list2cmdline`. Windows starts a program with one string for all its arguments."""

    def unquote(match: re.Match[str]) -> str:
        pairs, is_escaped = divmod(len(match[1]), 2)
        return "\\" * pairs + '"' * is_escaped

    return [_WINDOWS_QUOTE.sub(unquote, word) for word in _WINDOWS_WORD.findall(line)]


def is_interpreter(word: str) -> bool:
    """Whether the word names Python, a shell or another program that runs scripts."""
    name = os.path.basename(word)
    return bool(PYTHON_PROGRAM.fullmatch(name) or _INTERPRETER.fullmatch(name))


def is_python(program: str) -> bool:
    """Whether the program is Python, or a script for it. Such a program is tracked from the inside."""
    return bool(PYTHON_PROGRAM.fullmatch(os.path.basename(program))) or "python" in shebang_of(program)


def script_among(words: list[str]) -> str | None:
    """The script that these words run, or else its interpreter, unless that is Python."""
    for word in filter(os.path.isfile, words):
        # Windows finds tool.BAT on PATH.
        is_script = word.endswith(SCRIPT_SUFFIXES) or word.lower().endswith(SCRIPT_SUFFIXES)
        if is_script or (shebang_of(word) and not is_python(word)):
            return os.path.basename(word)
    for name in map(os.path.basename, words):
        if _INTERPRETER.fullmatch(name):
            return name
    return None


def shebang_of(path: str) -> str:
    """What follows `#!` on a file's first line; empty if nothing does."""
    try:
        with open(path, "rb") as file:
            line = file.readline(512)
    except OSError:
        return ""
    if not line.startswith(b"#!"):
        return ""
    return os.fsdecode(line[2:]).strip()


def _needs_copy(path: str) -> bool:
    """Whether it is missing, or only a placeholder: an empty file with the date zero."""
    return not os.path.exists(path) or os.path.getmtime(path) == os.path.getsize(path) == 0
