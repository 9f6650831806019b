"""Reports the files that are opened, looked for and written, and the folders that are listed.

Events:

    read, either    with a stamp or a digest. `either` is for a file that may also be written, unseen.
    write           with whether it replaces the whole file, and with the stamp or digest from before
    log             a database's write-ahead log, with its digest
    list, probe     with the names in the folder; with what was there
    link            with its target
    missing         for a program's argument that names nothing, but might have been meant to
    script          for something that is run, and whose reads can't be seen
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import stat
import sys
import time
from collections.abc import Callable
from types import CodeType
from typing import Any

from .callers import Caller, Report, find_caller
from .commands import InputFolder
from .companions import companions_of, log_of
from .launches import is_interpreter, is_python, script_among
from .origins import USER, busy, is_below, origin_of, upward

_DEVICES = ("/dev/", "/proc/", "/sys/")
# Two writes within one tick of the file system's clock leave the same stamp.
_TICK_NANOSECONDS = 10_000_000
# A larger folder among a program's arguments needs `deps`.
_MOST_FILES = 10_000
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
        file.seek(_HDF5_SUPERBLOCK if file.read(4) == b"\x89HDF" else 0)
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
    def __init__(self, report: Report, inputs: InputFolder | None = None) -> None:
        self._report, self._inputs, self._project = report, inputs, os.curdir
        self._read: set[str] = set()
        self._written: set[str] = set()
        # A path through a link that the job has made stands for its target.
        self._own_links: set[str] = set()

    def install(self) -> None:
        self._project = os.getcwd()
        handlers: dict[str, Callable[..., object]] = {
            "open": self._opened,
            "os.listdir": lambda path: self.note("list", path or os.curdir),
            "os.scandir": lambda path: self._scanned(path or os.curdir),
            "os.mkdir": lambda path, _, folder: self._made(folder, path),
            "os.remove": lambda path, folder: self._renamed(folder, "write", path),
            "os.rename": self._moved,
            "os.link": self._hard_linked,
            "os.symlink": self._linked,
            "sqlite3.connect": self.note_database,
            "ctypes.dlopen": lambda path: self.note_words([path]),
            "subprocess.Popen": lambda _, words, folder, __: self._launched(words, folder),
            "os.exec": lambda _, words, __: self._launched(words),
            "os.system": lambda line: self._launched(["sh"]),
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

    def note(self, kind: str, given: object, follows_links: bool = True) -> None:
        """Besides the events' kinds, this takes `overwrite`, and `update` for a file that opening touches."""
        if busy.depth:
            return
        with busy, contextlib.suppress(OSError, ValueError):
            if (path := as_path(given)) is None:
                return
            if kind != "link" and follows_links and not self._own_links.isdisjoint(upward(path)):
                path = os.path.realpath(path)
            if self._inputs and path not in self._written:
                for original in self._inputs.provide(path, kind):
                    self._look("read", original, None)
            if kind in ("write", "overwrite"):
                self._note_write(path, kind == "overwrite")
            elif origin_of(path) == USER:
                caller = find_caller(in_project=kind in ("read", "probe") and is_below(path, self._project))
                if caller:
                    self._look(_meaning(kind, path, caller), path, caller)

    def note_words(self, words: list[Any]) -> None:
        """Words given to code that can't be watched: those that name a file are taken to be read."""
        with busy:
            files = list(filter(os.path.isfile, _texts(words)))
        for path in files:
            self.note("either", path)

    def note_database(self, given: object) -> None:
        """SQLite gives None for an attached file whose name is a parameter or an expression."""
        if given is not None:
            self.note("either", _database_path(given))
        elif not busy.depth:
            with busy:
                if caller := find_caller():
                    self._report("script", "SQLite's ATTACH", None, caller)

    def note_launch(self, words: list[str], caller: Caller | None, folder: str = "") -> None:
        """Report what the command line of another program shows. Call it while `busy`."""
        arguments = [*words[1:], *(word.partition("=")[2] for word in words[1:])]
        paths = [path for word in arguments if word and (path := as_path(os.path.join(folder, word)))]
        files = [path for path in paths if os.path.isfile(path) and not is_interpreter(path)]
        if not is_python(words[0]):
            script = script_among([words[0], *files, *arguments])
            for path in itertools.filterfalse(os.path.exists, paths):
                self._report("missing", path, None, caller)
            for path in filter(os.path.isdir, paths):
                if (tree := _tree(path)) is None:
                    script = script or os.path.basename(words[0])
                for parent, names in tree or ():
                    self._look("list", parent, caller)
                    files += [os.path.join(parent, name) for name in names]
            if script and not (caller and caller.is_framework):
                self._report("script", script, None, caller)
        for path in files:
            if origin_of(path) == USER:
                self._look("either", path, caller)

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
        elif kind in ("read", "either", "update") and (there is None or os.path.isfile(path)):
            self._read.add(path)
            # Opening such a file changes its stamp, so only the content tells whether it was written to.
            seen = digest_of(path) if kind == "update" and there else self.settled_stamp(path)
            self._report("read" if kind == "read" else "either", path, seen, caller)
            for companion in companions_of(path) if kind == "read" else ():
                self._report("read", os.path.normpath(companion), self.settled_stamp(companion), caller)
            if kind != "read" and (log := log_of(path)):
                self._report("log", log, digest_of(log) if (stamp_of(log) or [0])[0] else None, caller)
        else:
            self._report("probe", path, there, caller)

    def _note_write(self, path: str, is_whole: bool) -> None:
        # tempfile opens the folder to make a file in it, which writes none of the other files there.
        if not (is_whole and os.path.isdir(path)):
            was_read = path in self._read and path not in self._written and os.path.isfile(path)
            self._written.add(path)
            self._report("write", path, (is_whole, digest_of(path) if was_read else stamp_of(path)), None)

    def _opened(self, path: object, mode: object, flags: int) -> None:
        with busy:
            is_there = flags & os.O_CREAT and (full := as_path(path)) and os.path.lexists(full)
        if flags & os.O_EXCL and is_there:
            self.note("probe", path)
        elif flags & os.O_TRUNC:
            self.note("overwrite", path)
        elif flags & os.O_WRONLY or (flags & os.O_CREAT and not is_there):
            self.note("write", path)
        else:
            self.note("either" if flags & os.O_RDWR else "read", path)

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
            self._renamed(folder, "write", path)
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

    def _moved(self, old: object, new: object, _: object, folder: int | None) -> None:
        self._renamed(folder, "write", old)
        self._renamed(folder, "overwrite", new)

    def _renamed(self, folder: int | None, kind: str, path: object) -> None:
        # A path that is relative to an open folder can't be told from here.
        if folder in (None, -1):
            self.note(kind, path, follows_links=False)

    def _launched(self, arguments: Any, folder: object = None) -> None:
        import shutil

        with busy:
            words = _texts(arguments if isinstance(arguments, (list, tuple)) else [arguments])
            if not words or (caller := find_caller()) is None:
                return
            start = as_path(folder) or ""
            given = os.path.join(start, words[0]) if os.path.dirname(words[0]) else None
            self.note_launch([given or shutil.which(words[0]) or words[0], *words[1:]], caller, start)
        if given and not is_interpreter(given):
            self.note("either", given)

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


def _tree(folder: str) -> list[tuple[str, list[str]]] | None:
    """Each folder in a tree, with its files. None if it is too large, or holds the build's own files."""
    if any(is_below(own, folder) for own in (os.getcwd(), os.environ.get("TMPDIR", ""))):
        return None
    tree, count = [], 0
    for parent, _, names in os.walk(folder, followlinks=True):
        tree.append((parent, names))
        if (count := count + 1 + len(names)) > _MOST_FILES:
            return None
    return tree


def _texts(words: Any) -> list[str]:
    return [os.fsdecode(word) for word in words if isinstance(word, (str, bytes, os.PathLike))]


def _meaning(kind: str, path: str, caller: Caller) -> str:
    """A probe may stand for a read."""
    if kind != "probe":
        return kind
    functions = {frame.f_code.co_name for frame in caller.between}
    if caller.is_direct and (functions <= {"stat"} or not functions.isdisjoint(_MEASURING)):
        return "read"
    # A library that finds a file may go on to open it in native code.
    return "either" if caller.libraries and not caller.is_framework and os.path.isfile(path) else kind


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
