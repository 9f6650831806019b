"""Reports the files that are opened, looked for and written, and the folders that are listed.

Events:

    read, either    with a stamp or a digest. `either` is for a file opened to read or to write, or both.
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
import os
import sys
import time
from collections.abc import Callable, Iterable
from types import CodeType
from typing import Any

from .callers import Caller, Report, find_caller
from .commands import InputFolder, is_interpreter, is_python, script_among, split_command_line
from .file_state import (
    STAMP_CTIME,
    STAMP_MTIME,
    STAMP_SIZE,
    as_path,
    digest_of,
    external_data_of,
    log_of,
    stamp_of,
    type_of,
)
from .origins import USER, busy, is_below, origin_of, upward

# Two writes within one tick of the file system's clock leave the same stamp.
_TICK_NANOSECONDS = 20_000_000 if os.name == "nt" else 10_000_000
# A larger folder among a program's arguments needs `deps`.
_MOST_FILES = 10_000
# Whoever calls these wants a file's size or time, which change with its content.
_MEASURING_FUNCTIONS = {"getsize", "getmtime"}
# These call lstat only to see whether a path is a link.
_RESOLVING_FUNCTIONS = {"realpath", "_joinrealpath", "islink", "ismount"}


class FileHooks:
    """Sees file accesses through Python's audit events, and by wrapping the functions that raise none."""

    def __init__(self, report: Report, inputs: InputFolder | None = None) -> None:
        self._report = report
        self._inputs = inputs
        self._project = os.curdir
        self._read: set[str] = set()
        self._written: set[str] = set()
        # A path through a link that the job has made stands for its target.
        self._created_links: set[str] = set()

    def install(self) -> None:
        """Report file accesses from now on. The current folder is taken for the project's."""
        self._project = os.getcwd()
        handlers: dict[str, Callable[..., object]] = {
            "open": self._on_open,
            "os.listdir": lambda path: self.note("list", path or os.curdir),
            "os.scandir": lambda path: self._on_scandir(path or os.curdir),
            "os.mkdir": lambda path, mode, dir_fd: self._note_creation(path, dir_fd),
            "os.remove": lambda path, dir_fd: self._note_entry_change("write", path, dir_fd),
            "os.rename": self._on_rename,
            "os.link": self._on_hard_link,
            "os.symlink": self._on_symlink,
            "sqlite3.connect": self.note_database,
            "ctypes.dlopen": lambda path: self.note_words([path]),
            "subprocess.Popen": lambda program, words, cwd, env: self._on_launch(words, cwd),
            "os.exec": lambda program, words, env: self._on_launch(words),
            "os.system": lambda line: self._on_launch(["sh"]),
        }

        def audit(event: str, arguments: tuple[Any, ...]) -> None:
            if event in handlers and not busy.depth:
                handlers[event](*arguments)

        sys.addaudithook(audit)
        # These raise no audit event.
        for name in ("stat", "lstat", "access"):
            self._wrap(os, name, "probe")
        self._wrap(os, "readlink", "link")
        if os.name == "nt":
            # From Python 3.12 on, these don't call os.stat there.
            for name in ("exists", "lexists", "isfile", "isdir"):
                self._wrap(os.path, name, "exists")

    def note(self, kind: str, argument: object, follows_links: bool = True) -> None:
        """Report an access to the path that `argument` names, if it counts.

        Besides the events' kinds, this takes `overwrite`, `exists` for a probe that tells no size or time,
        and `update` for a file whose stamp changes when it is opened, so that its content must be compared.
        """
        if busy.depth:
            return
        can_measure = kind != "exists"
        if kind == "exists":
            kind = "probe"
        with busy, contextlib.suppress(OSError, ValueError):
            path = as_path(argument)
            if path is None:
                return
            if kind != "link" and follows_links and not self._created_links.isdisjoint(upward(path)):
                path = os.path.realpath(path)
            if self._inputs and path not in self._written:
                for original in self._inputs.provide(path, kind):
                    self._report_state("read", original, None)
            if kind in ("write", "overwrite"):
                self._report_write(path, is_whole=kind == "overwrite")
            elif origin_of(path) == USER:
                caller = find_caller(in_project=kind in ("read", "probe") and is_below(path, self._project))
                if caller is None:
                    return
                if kind == "probe":
                    kind = _purpose_of_probe(path, caller, can_measure)
                self._report_state(kind, path, caller)

    def note_words(self, words: list[Any]) -> None:
        """Words given to code that can't be tracked: those that name a file are taken to be read."""
        with busy:
            files = [word for word in _as_texts(words) if os.path.isfile(word)]
        for path in files:
            self.note("either", path)

    def note_database(self, database: object) -> None:
        """Report a database that SQLite opens. It gives None if the name is a parameter or an expression."""
        if database is not None:
            self.note("either", _database_path(database))
        elif not busy.depth:
            with busy:
                if caller := find_caller():
                    self._report("script", "SQLite's ATTACH", None, caller)

    def note_launch(self, words: list[str], caller: Caller | None, folder: str = "") -> None:
        """Report what the command line of a program that starts in `folder` shows. Call it while `busy`."""
        program = words[0]
        # An argument may also be like `--config=a.json`.
        arguments = [*words[1:], *(word.partition("=")[2] for word in words[1:])]
        paths = _paths_among(arguments, folder)
        files = [path for path in paths if os.path.isfile(path) and not is_interpreter(path)]
        if not is_python(program):
            script = script_among([program, *files, *arguments])
            for path in paths:
                if not os.path.exists(path):
                    self._report("missing", path, None, caller)
            for path in filter(os.path.isdir, paths):
                tree = _tree(path)
                if tree is None:
                    script = script or os.path.basename(program)
                    continue
                for parent, names in tree:
                    self._report_state("list", parent, caller)
                    files += [os.path.join(parent, name) for name in names]
            if script and not (caller and caller.is_framework):
                self._report("script", script, None, caller)
        for path in files:
            if origin_of(path) == USER:
                self._report_state("either", path, caller)

    def stable_stamp(self, path: str) -> tuple[int, ...] | None:
        """A file's stamp. If the file has only just changed, wait until another write would change it.

        The hooks also run without Weightsmith, so they can't use the function in storage/stamps.py.
        """
        stamp = stamp_of(path)
        # On Windows, ctime is when the file was created.
        changed = STAMP_MTIME if os.name == "nt" else STAMP_CTIME
        if stamp and path not in self._written and 0 <= time.time_ns() - stamp[changed] < _TICK_NANOSECONDS:
            time.sleep(_TICK_NANOSECONDS / 1e9)
        return stamp

    def _report_state(self, kind: str, path: str, caller: Caller | None) -> None:
        """Report an event, with what is at the path now."""
        path_type = type_of(path)
        if kind == "link":
            self._report(kind, path, os.readlink(path), caller)
        elif kind == "list" and path_type == "folder":
            self._report(kind, path, tuple(sorted(os.listdir(path))), caller)
        elif kind in ("read", "either", "update") and (path_type is None or os.path.isfile(path)):
            self._read.add(path)
            if kind == "read":
                self._report_read(path, caller)
            else:
                # Opening for an update changes the stamp, so only the content tells whether it was written.
                self._report_either(path, caller, by_content=kind == "update" and path_type is not None)
        else:
            self._report("probe", path, path_type, caller)

    def _report_read(self, path: str, caller: Caller | None) -> None:
        self._report("read", path, self.stable_stamp(path), caller)
        for data_file in external_data_of(path):
            self._report("read", os.path.normpath(data_file), self.stable_stamp(data_file), caller)

    def _report_either(self, path: str, caller: Caller | None, by_content: bool) -> None:
        seen = digest_of(path) if by_content else self.stable_stamp(path)
        self._report("either", path, seen, caller)
        if log := log_of(path):
            self._report("log", log, _digest_unless_empty(log), caller)

    def _report_write(self, path: str, is_whole: bool) -> None:
        if is_whole and os.path.isdir(path):
            # tempfile opens the folder to make a file in it, which writes none of the other files there.
            return
        was_only_read = path in self._read and path not in self._written and os.path.isfile(path)
        self._written.add(path)
        before = digest_of(path) if was_only_read else stamp_of(path)
        self._report("write", path, (is_whole, before), None)

    def _on_open(self, file: object, mode: object, flags: int) -> None:
        creates = False
        if flags & os.O_CREAT:
            with busy:
                path = as_path(file)
                creates = not (path and os.path.lexists(path))
        if flags & os.O_EXCL and flags & os.O_CREAT and not creates:
            # The call is about to fail, and so learns that the file is there.
            self.note("probe", file)
        elif flags & os.O_TRUNC:
            self.note("overwrite", file)
        elif flags & os.O_WRONLY or creates:
            self.note("write", file)
        elif flags & os.O_RDWR:
            self.note("either", file)
        else:
            self.note("read", file)

    def _on_scandir(self, folder: object) -> None:
        self.note("list", folder)
        with busy:
            caller = find_caller()
            # An entry's stat() can't be hooked, so look for that call in the code that gets the entries.
            if not (caller and caller.frame and not caller.between and _mentions_stat(caller.frame.f_code)):
                return
            path = as_path(folder)
            if path is None or not os.path.isdir(path):
                return
            names = os.listdir(path)
        for name in names:
            self.note("read", os.path.join(path, name))

    def _on_symlink(self, target: object, link: object, dir_fd: int | None) -> None:
        with busy:
            path = as_path(link)
        if self._note_creation(link, dir_fd) and path:
            self._created_links.add(path)

    def _on_hard_link(self, original: object, link: object, _: object, dir_fd: int | None) -> None:
        # Linking changes the original's stamp, so that is known by its content.
        self.note("update", original)
        self._note_creation(link, dir_fd)

    def _on_rename(self, old: object, new: object, _: object, dir_fd: int | None) -> None:
        self._note_entry_change("write", old, dir_fd)
        self._note_entry_change("overwrite", new, dir_fd)

    def _on_launch(self, command: Any, cwd: object = None) -> None:
        import shutil

        if os.name == "nt" and isinstance(command, str):
            command = split_command_line(command)
        elif not isinstance(command, (list, tuple)):
            command = [command]
        with busy:
            words = _as_texts(command)
            caller = find_caller()
            if not words or caller is None:
                return
            folder = as_path(cwd) or ""
            program, *arguments = words
            is_given_by_path = bool(os.path.dirname(program))
            if is_given_by_path:
                program = os.path.join(folder, program)
            elif on_path := shutil.which(program):
                program = on_path
            self.note_launch([program, *arguments], caller, folder)
        if is_given_by_path and not is_interpreter(program):
            self.note("either", program)

    def _note_creation(self, path: Any, dir_fd: int | None) -> bool:
        """Report that a folder or link is about to be made. False if the path is taken, so that it won't."""
        with busy:
            is_new = not os.path.lexists(path)
        if is_new:
            self._note_entry_change("write", path, dir_fd)
        return is_new

    def _note_entry_change(self, kind: str, path: object, dir_fd: int | None) -> None:
        """Report a change to the name itself, and not to where it leads if it is a link."""
        # A path that is relative to an open folder can't be told from here.
        if dir_fd in (None, -1):
            self.note(kind, path, follows_links=False)

    def _wrap(self, module: Any, name: str, kind: str) -> None:
        """Replace a function of `os` that takes a path with one that reports it."""
        original = getattr(module, name)

        @functools.wraps(original)
        def tracked(path: Any, *arguments: Any, **options: Any) -> Any:
            is_resolving = name == "lstat" and sys._getframe(1).f_code.co_name in _RESOLVING_FUNCTIONS
            if options.get("dir_fd") is None and options.get("follow_symlinks", True) and not is_resolving:
                self.note(kind, path)
            return original(path, *arguments, **options)

        wrapper: Any = tracked
        if sys.version_info[:2] < (3, 11):  # noqa: UP036
            # There pathlib keeps it in a class, where a function would turn into a method.
            wrapper = functools.update_wrapper(functools.partial(tracked), original)
        setattr(module, name, wrapper)
        for supporting in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            if original in supporting:
                supporting.add(wrapper)


def _purpose_of_probe(path: str, caller: Caller, can_measure: bool) -> str:
    """The kind of event that a test for a path stands for: `read`, `either`, or only `probe`."""
    functions = {frame.f_code.co_name for frame in caller.between}
    measures = functions <= {"stat"} or not functions.isdisjoint(_MEASURING_FUNCTIONS)
    if caller.is_direct and can_measure and measures:
        return "read"
    if caller.libraries and not caller.is_framework and os.path.isfile(path):
        # A library that finds a file may go on to open it in native code.
        return "either"
    return "probe"


def _tree(folder: str) -> list[tuple[str, list[str]]] | None:
    """Each folder in a tree, with its files. None if it is too large, or holds the build's own files."""
    if is_below(os.getcwd(), folder) or is_below(os.environ.get("TMPDIR", ""), folder):
        return None
    tree = []
    count = 0
    for parent, _, names in os.walk(folder, followlinks=True):
        tree.append((parent, names))
        count += 1 + len(names)
        if count > _MOST_FILES:
            return None
    return tree


def _as_texts(words: Iterable[object]) -> list[str]:
    return [os.fsdecode(word) for word in words if isinstance(word, (str, bytes, os.PathLike))]


def _paths_among(arguments: list[str], folder: str) -> list[str]:
    paths = (as_path(os.path.join(folder, argument)) for argument in arguments if argument)
    return [path for path in paths if path]


def _digest_unless_empty(path: str) -> str | None:
    stamp = stamp_of(path)
    if stamp is None or stamp[STAMP_SIZE] == 0:
        return None
    return digest_of(path)


def _mentions_stat(code: CodeType) -> bool:
    """Whether the code, or a function inside it, uses the name `stat`."""
    if "stat" in code.co_names:
        return True
    return any(_mentions_stat(constant) for constant in code.co_consts if type(constant) is CodeType)


def _database_path(database: object) -> object:
    """SQLite also takes a URI, as in `file:labels.db?mode=ro`."""
    if not (isinstance(database, str) and database.startswith("file:")):
        return database
    with busy:
        from urllib.parse import unquote, urlsplit

    path = unquote(urlsplit(database).path)
    if os.name == "nt" and path[2:3] == ":":
        # As in file:///C:/data/labels.db.
        return path[1:]
    return path
