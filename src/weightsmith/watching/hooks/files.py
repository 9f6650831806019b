"""Reports the files that are opened, looked for and written, and the folders that are listed.

Events: `read` and `either` (opened for reading or writing) with a stamp or a digest, `write`, `list` with the
names, `probe` with what was there, and `link` with its target.
"""

from __future__ import annotations

import contextlib
import functools
import os
import stat
import sys
import time
from collections.abc import Callable
from types import CodeType
from typing import Any

from .callers import Caller, Report, find_caller
from .companions import companions_of
from .origins import USER, busy, origin_of, upward

_WRITING = os.O_WRONLY | os.O_TRUNC | os.O_EXCL
_DEVICES = ("/dev/", "/proc/", "/sys/")
# Two writes within one tick of the file system's clock leave the same stamp.
_TICK_NANOSECONDS = 10_000_000
_LONGEST_SCRIPT = 100_000
# Whoever calls these wants a file's size or time, which change with its content.
_MEASURING = {"getsize", "getmtime"}
# These call lstat only to see whether a path is a link.
_RESOLVING = {"realpath", "_joinrealpath", "islink", "ismount"}
# HDF5 marks a file as open in these first bytes.
_HDF5_SUPERBLOCK = 48


def stamp_of(path: str) -> tuple[int, ...] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def digest_of(path: str) -> str:
    import hashlib

    digest = hashlib.sha256()
    with open(path, "rb") as file:
        file.seek(_HDF5_SUPERBLOCK)
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def is_unchanged(path: str, seen: object) -> bool:
    """Whether a file still has the stamp or the digest of an event."""
    if isinstance(seen, str):
        return os.path.isfile(path) and digest_of(path) == seen
    return stamp_of(path) == seen


def type_of(path: str) -> str | None:
    try:
        return "folder" if stat.S_ISDIR(os.stat(path).st_mode) else "file"
    except OSError:
        return None


def as_path(given: object) -> str | None:
    """The absolute path that an argument stands for, if it is a path."""
    if not isinstance(given, (str, bytes, os.PathLike)):
        return None
    try:
        text = os.fsdecode(given)
        if not text or len(text) > 4096 or "\0" in text or "\n" in text:
            return None
        path = os.path.abspath(text)
        # After a link, `..` leads to the target's parent.
        if os.pardir in text and os.path.realpath(text) != os.path.realpath(path):
            path = os.path.realpath(text)
    except (OSError, TypeError, ValueError):
        return None
    return None if path.startswith(_DEVICES) and not path.startswith("/dev/shm/") else path


class FileHooks:
    def __init__(self, report: Report) -> None:
        self._report = report
        self._written: set[str] = set()
        # A path through a link that the job has made stands for its target.
        self._own_links: set[str] = set()

    def install(self) -> None:
        handlers: dict[str, Callable[..., object]] = {
            "open": self._opened,
            "os.listdir": lambda path: self.note("list", path or os.curdir),
            "os.scandir": lambda path: self._scanned(path or os.curdir),
            "os.mkdir": lambda path, _, folder: self._made(folder, path),
            "os.remove": lambda path, folder: self._changed(folder, path),
            "os.rename": lambda old, new, _, folder: self._changed(folder, old, new),
            "os.link": self._hard_linked,
            "os.symlink": self._linked,
            "sqlite3.connect": lambda path: self.note_words([_database_path(path)]),
            "ctypes.dlopen": lambda path: self.note_words([path]),
            "subprocess.Popen": self._launched,
            "os.system": lambda line: self._launched(None, line, None, None),
        }

        def audit(event: str, arguments: tuple[Any, ...]) -> None:
            if event in handlers and not busy.depth:
                handlers[event](*arguments)

        sys.addaudithook(audit)
        # These raise no audit event.
        for name, kind in (("stat", "probe"), ("lstat", "probe"), ("access", "probe"), ("readlink", "link")):
            self._wrap(os, name, kind)
        for name in ("exists", "isfile", "isdir") if os.name == "nt" else ():
            self._wrap(os.path, name, "probe")

    def note(self, kind: str, given: object, how: str = "in place") -> None:
        """`how` tells a write to a file's content from one that only makes, moves or removes its name."""
        if busy.depth:
            return
        with busy:
            caller = None if kind == "write" else find_caller()
            if (caller is None and kind != "write") or (path := as_path(given)) is None:
                return
            if kind != "link" and how == "in place" and self._is_through_own_link(path):
                path = os.path.realpath(path)
            if kind == "probe" and caller and _is_measured(caller):
                kind = "read"
            elif kind == "probe" and caller and caller.libraries and not caller.is_framework:
                # A library that finds a file may go on to open it in native code.
                kind = "either" if os.path.isfile(path) else kind
            if kind != "write":
                for each in (path, *(companions_of(path) if kind == "read" else ())):
                    with contextlib.suppress(OSError, ValueError):
                        if origin_of(each) == USER:
                            self._look(kind, os.path.normpath(each), caller)
            # tempfile opens the folder to make a file in it, which writes none of the other files there.
            elif how != "in place" or not os.path.isdir(path):
                self._written.add(path)
                self._report(kind, path, how, None)

    def note_words(self, words: list[Any]) -> None:
        """Words given to code that can't be watched: those that name a file are taken to be read."""
        with busy:
            files = files_named(words, None)
        for path in files:
            self.note("either", path)

    def settled_stamp(self, path: str) -> tuple[int, ...] | None:
        found = stamp_of(path)
        if found and path not in self._written and 0 <= time.time_ns() - found[2] < _TICK_NANOSECONDS:
            time.sleep(_TICK_NANOSECONDS / 1e9)
        return found

    def _look(self, kind: str, path: str, caller: Caller | None) -> None:
        there = type_of(path)
        if kind == "link":
            self._report(kind, path, os.readlink(path), caller)
        elif kind == "list" and there == "folder":
            self._report(kind, path, tuple(sorted(os.listdir(path))), caller)
        elif kind == "update" and os.path.isfile(path):
            # HDF5 touches a file that it may write to, so only the content tells whether it did.
            self._report("either", path, digest_of(path), caller)
        elif kind in ("read", "either", "update") and (there is None or os.path.isfile(path)):
            self._report("read" if kind == "read" else "either", path, self.settled_stamp(path), caller)
        else:
            self._report("probe", path, there, caller)

    def _opened(self, path: object, mode: object, flags: int) -> None:
        self.note("write" if flags & _WRITING else "either" if flags & os.O_RDWR else "read", path)

    def _scanned(self, folder: object) -> None:
        self.note("list", folder)
        with busy:
            caller, path = find_caller(), as_path(folder)
            # An entry's stat() can't be watched, so look for that call in the code that gets the entries.
            is_measured = caller and caller.frame and not caller.between and _names_stat(caller.frame.f_code)
            names = os.listdir(path) if is_measured and path and os.path.isdir(path) else []
        for name in names:
            self.note("read", os.path.join(path or "", name))

    def _made(self, folder: int | None, path: Any) -> bool:
        with busy:
            is_new = not os.path.lexists(path)
        if is_new:
            self._changed(folder, path)
        return is_new

    def _linked(self, old: object, new: object, folder: int | None) -> None:
        with busy:
            path = as_path(new)
        if self._made(folder, new) and path:
            self._own_links.add(path)

    def _hard_linked(self, old: object, new: object, _: object, folder: int | None) -> None:
        # Linking changes the original's stamp, so that is known by its content.
        self.note("update", old)
        self._made(folder, new)

    def _is_through_own_link(self, path: str) -> bool:
        return bool(self._own_links) and not self._own_links.isdisjoint(upward(path))

    def _changed(self, folder: int | None, *paths: object) -> None:
        # A path that is relative to an open folder can't be told from here.
        for path in paths if folder in (None, -1) else ():
            self.note("write", path, "by name")

    def _launched(self, program: object, arguments: Any, folder: object, environment: object) -> None:
        with busy:
            words = list(arguments) if isinstance(arguments, (list, tuple)) else [arguments]
            files = files_of_command(words, folder) if find_caller() else []
        for path in files:
            self.note("either", path)

    def _wrap(self, module: Any, name: str, kind: str) -> None:
        stock = getattr(module, name)

        @functools.wraps(stock)
        def watched(path: Any, *more: Any, **options: Any) -> Any:
            is_resolving = name == "lstat" and sys._getframe(1).f_code.co_name in _RESOLVING
            if options.get("dir_fd") is None and options.get("follow_symlinks", True) and not is_resolving:
                self.note(kind, path)
            return stock(path, *more, **options)

        # A function would turn into a method where a class holds it, as pathlib's did before Python 3.11.
        wrapper = functools.update_wrapper(functools.partial(watched), stock)
        setattr(module, name, wrapper if sys.version_info[:2] < (3, 11) else watched)
        for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            if stock in able:
                able.add(getattr(module, name))


def _command_words(arguments: list[Any]) -> list[str]:
    """All that may be a path in a command: also after `--option=`, and in a line for a shell."""
    import shlex

    words = _texts(arguments)
    for line in [word for word in words if " " in word]:
        lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        with contextlib.suppress(ValueError):
            words += lexer
    return [*words, *(word.partition("=")[2] for word in words)]


def files_named(words: list[Any], folder: object) -> list[str]:
    paths = [as_path(os.path.join(as_path(folder) or "", word)) for word in _texts(words)]
    return [path for path in paths if path and os.path.isfile(path)]


def files_of_command(arguments: list[Any], folder: object) -> list[str]:
    """The user's files that a command names, also in the shell scripts that it runs."""
    found: dict[str, None] = {}
    waiting = [arguments]
    while waiting:
        for path in files_named(_command_words(waiting.pop()), folder):
            if path not in found and origin_of(path) == USER:
                found[path] = None
                waiting.append(_script_lines(path))
    return list(found)


def _script_lines(path: str) -> list[str]:
    with contextlib.suppress(OSError), open(path, errors="replace") as file:
        first = file.readline(200)
        if path.endswith(".sh") or (first.startswith("#!") and "sh" in first.rpartition("/")[2]):
            return [f" {line}" for line in (first + file.read(_LONGEST_SCRIPT)).splitlines()]
    return []


def _texts(words: list[Any]) -> list[str]:
    return [os.fsdecode(word) for word in words if isinstance(word, (str, bytes, os.PathLike))]


def _is_measured(caller: Caller) -> bool:
    functions = {frame.f_code.co_name for frame in caller.between}
    return caller.is_direct and (functions <= {"stat"} or not functions.isdisjoint(_MEASURING))


def _names_stat(code: CodeType) -> bool:
    return "stat" in code.co_names or any(
        _names_stat(each) for each in code.co_consts if type(each) is CodeType
    )


def _database_path(given: object) -> object:
    """SQLite also takes a URI, as in `file:labels.db?mode=ro`."""
    if not (isinstance(given, str) and given.startswith("file:")):
        return given
    with busy:
        from urllib.parse import unquote, urlsplit

    return unquote(urlsplit(given).path)
