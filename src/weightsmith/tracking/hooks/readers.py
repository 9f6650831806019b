"""Tracks the libraries that open files in C, C++ or Rust, where Python's audit events don't reach.

Their functions and classes that take a path are wrapped as soon as they are imported. If one of them is not
where `READERS` says, reads could be missed. That is reported as an `untracked` event, so that the artifact is
never taken for up to date.
"""

from __future__ import annotations

import functools
import os
import re
import sys
from typing import Any, NamedTuple

from .callers import Report
from .file_state import as_path
from .files import FileHooks
from .origins import USER, busy, origin_of


class NativeCalls(NamedTuple):
    """Functions, methods and classes of one module that open files in the same way."""

    module: str
    # `read`, `overwrite` or `either`, for what they do with the path that they are given. Or else:
    # `mode`      they also take a mode, like open()
    # `linked`    they return a part of an HDF5 file, which may be in another file than the one opened
    # `database`  they return a connection, whose SQL may attach further files
    kind: str
    # Dotted paths from the module, separated by spaces.
    names: str
    # For an inner module, the public one that imports it. If it is not imported by then, it has moved.
    imported_by: str | None = None
    # The library has them from the version `since` on, and no longer in the version `until`.
    since: tuple[int, ...] = ()
    until: tuple[int, ...] | None = None
    # Whether a build or a setting of the library may leave them out, in any version.
    is_optional: bool = False

    @property
    def public_module(self) -> str:
        """The module after whose import they must have been wrapped."""
        return self.imported_by or self.module

    def is_expected_in(self, version: str | None) -> bool:
        """Whether this version of the library must have them."""
        if self.is_optional:
            return False
        if version is None:
            return True
        numbers = tuple(int(number) for number in re.findall(r"\d+", version))
        return self.since <= numbers and (self.until is None or numbers < self.until)


READERS = (
    NativeCalls("safetensors", "read", "safe_open"),
    NativeCalls("safetensors", "overwrite", "serialize_file"),
    NativeCalls("torch", "read", "from_file _C.PyTorchFileReader"),
    NativeCalls("torch", "read", "UntypedStorage.from_file", since=(1, 13)),
    NativeCalls("torch", "overwrite", "_C.PyTorchFileWriter"),
    # PYTORCH_JIT=0 leaves these classes empty.
    NativeCalls(
        "torch", "overwrite", "jit.RecursiveScriptModule.save jit.ScriptModule.save", is_optional=True
    ),
    NativeCalls("torch.serialization", "overwrite", "_open_zipfile_writer_file", imported_by="torch"),
    NativeCalls("torch.jit._serialization", "read", "load", imported_by="torch"),
    NativeCalls("torch.jit._serialization", "overwrite", "save", imported_by="torch"),
    NativeCalls("torchvision.io.image", "read", "read_file", imported_by="torchvision"),
    NativeCalls("torchvision.io.image", "overwrite", "write_file", imported_by="torchvision"),
    NativeCalls("torchaudio", "read", "load"),
    NativeCalls("torchaudio", "read", "info", until=(2, 9)),
    NativeCalls("torchaudio", "overwrite", "save"),
    NativeCalls("PIL.ImageFont", "read", "FreeTypeFont"),
    NativeCalls("h5py", "mode", "File"),
    NativeCalls("h5py", "linked", "Group.__getitem__"),
    NativeCalls("cv2", "read", "imread imreadmulti"),
    NativeCalls("cv2", "overwrite", "imwrite"),
    NativeCalls("cv2", "overwrite", "imwritemulti", since=(4, 6)),
    NativeCalls("cv2", "either", "FileStorage"),
    # OpenCV can be built without video and dnn, and from 5 on only its contrib builds have cascades.
    NativeCalls(
        "cv2", "read", "VideoCapture CascadeClassifier dnn.readNet dnn.readNetFromONNX", is_optional=True
    ),
    NativeCalls("cv2", "overwrite", "VideoWriter", is_optional=True),
    NativeCalls("onnxruntime", "read", "InferenceSession"),
    NativeCalls("tokenizers", "read", "Tokenizer.from_file"),
    NativeCalls("tokenizers", "read", "models.BPE models.BPE.from_file models.BPE.read_file"),
    NativeCalls(
        "tokenizers", "read", "models.WordPiece models.WordPiece.from_file models.WordPiece.read_file"
    ),
    NativeCalls(
        "tokenizers", "read", "models.WordLevel models.WordLevel.from_file models.WordLevel.read_file"
    ),
    NativeCalls("sentencepiece", "read", "SentencePieceProcessor.LoadFromFile"),
    NativeCalls("soundfile", "mode", "SoundFile"),
    NativeCalls("pyarrow", "mode", "memory_map"),
    NativeCalls("pyarrow.parquet.core", "read", "read_table ParquetFile", imported_by="pyarrow.parquet"),
    NativeCalls("pyarrow.parquet.core", "overwrite", "ParquetWriter", imported_by="pyarrow.parquet"),
    NativeCalls("pyarrow.feather", "read", "read_table"),
    NativeCalls("pyarrow.feather", "overwrite", "write_feather"),
    NativeCalls("pyarrow.csv", "read", "read_csv"),
    NativeCalls("lxml.etree", "read", "parse"),
    NativeCalls("sqlite3", "database", "connect"),
    NativeCalls("sqlite3.dbapi2", "database", "connect", imported_by="sqlite3"),
)
_MODULES = {module for calls in READERS for module in (calls.module, calls.public_module)}
_PATH_KEYWORDS = ("f", "file", "filename", "name", "path", "source", "uri", "where")


class ReaderHooks:
    """Wraps the `READERS` of the libraries that are imported, and reports those that it can't."""

    def __init__(self, report: Report, files: FileHooks) -> None:
        self._report = report
        self._files = files
        # The full names of what has been wrapped, and of what is there but forbids it.
        self.wrapped: set[str] = set()
        self._immutable: set[str] = set()

    def wrap_loaded_modules(self) -> None:
        """For the libraries that were imported before the hooks were installed."""
        # An inner module comes before its package, as it does in an import.
        for name in sorted(_MODULES & sys.modules.keys(), reverse=True):
            self.wrap_module(name, sys.modules[name])

    def wrap_module(self, name: str, module: object) -> None:
        """Wrap a module's readers. Call it as soon as it has been imported, before others take them."""
        if name not in _MODULES:
            return
        for calls in READERS:
            if calls.module == name:
                for path in calls.names.split():
                    self._wrap(module, path, calls)
        self._report_unwrapped(name, module)

    def _wrap(self, module: object, path: str, calls: NativeCalls) -> None:
        *parents, attribute = path.split(".")
        try:
            owner = functools.reduce(getattr, parents, module)
            _replace(owner, attribute, calls.kind, self._files)
        except AttributeError:
            # `_report_unwrapped` knows whether this version should have it.
            pass
        except TypeError:
            self._immutable.add(f"{calls.module}.{path}")
        else:
            self.wrapped.add(f"{calls.module}.{path}")

    def _report_unwrapped(self, name: str, module: object) -> None:
        library = name.partition(".")[0]
        version = _version_of(library)
        file = getattr(module, "__file__", None)
        if version is None and (file is None or origin_of(file) == USER):
            # It is a module or a folder of the user's that only has a library's name.
            return
        unwrapped = []
        for calls in READERS:
            if calls.public_module != name:
                continue
            for path in calls.names.split():
                full_name = f"{calls.module}.{path}"
                is_needed = full_name in self._immutable or calls.is_expected_in(version)
                if is_needed and full_name not in self.wrapped:
                    unwrapped.append(full_name)
        if unwrapped:
            text = f"{', '.join(unwrapped)} in {library} {version or 'of no known version'}"
            self._report("untracked", text, None, None)


def _version_of(library: str) -> str | None:
    version = getattr(sys.modules.get(library), "__version__", None)
    return None if version is None else str(version)


def _replace(owner: Any, name: str, kind: str, files: FileHooks) -> None:
    """Replace a function, a method, or the constructor of a class with one that reports its files."""
    original = getattr(owner, name)
    if isinstance(original, type):
        owner = original
        name = "__init__"
        original = owner.__init__

    @functools.wraps(original)
    def tracked(*arguments: Any, **options: Any) -> Any:
        if kind == "linked":
            part = original(*arguments, **options)
            _note_linked_files(arguments[0], part, files)
            return part
        if kind == "database":
            connection = original(*arguments, **options)
            _note_attachments(connection, files)
            return connection
        _note_call(kind, arguments, options, files)
        if original is object.__init__:
            # A class that is made in __new__ has the __init__ of object, which takes no arguments.
            return None
        return original(*arguments, **options)

    takes_self = name == "__init__" or hasattr(vars(owner).get(name), "__code__")
    if isinstance(owner, type) and not takes_self:
        setattr(owner, name, staticmethod(tracked))
    else:
        setattr(owner, name, tracked)


def _note_call(kind: str, arguments: tuple[Any, ...], options: dict[str, Any], files: FileHooks) -> None:
    """The first text among the arguments is taken for the path."""
    candidates = [*arguments, *(options[key] for key in _PATH_KEYWORDS if key in options)]
    texts = [candidate for candidate in candidates if isinstance(candidate, (str, os.PathLike))]
    if kind == "mode":
        positional_mode = texts[1] if len(texts) > 1 else "r"
        kind = _kind_of_mode(str(options.get("mode") or positional_mode))
    if texts:
        _note_file_or_folder(kind, texts[0], files)
    if kind == "read":
        files.note_words([*texts[1:], *options.values()])


def _kind_of_mode(mode: str) -> str:
    if mode in ("r", "rb"):
        return "read"
    if mode in ("r+", "a"):
        return "update"
    return "either"


def _note_file_or_folder(kind: str, argument: object, files: FileHooks) -> None:
    """Some readers take a folder for the files in it."""
    tree = []
    with busy:
        path = as_path(argument)
        if path and kind != "overwrite":
            tree = list(os.walk(path))
    for folder, _, names in tree:
        files.note("list", folder)
        for name in names:
            files.note(kind, os.path.join(folder, name))
    files.note(kind, path)


def _note_attachments(connection: Any, files: FileHooks) -> None:
    """Have an SQLite connection report the databases that its SQL attaches."""
    import sqlite3

    def authorize(action: int, name: str | None, *_: object) -> int:
        if action == sqlite3.SQLITE_ATTACH:
            files.note_database(name)
        return sqlite3.SQLITE_OK

    connection.set_authorizer(authorize)


def _note_linked_files(group: Any, part: Any, files: FileHooks) -> None:
    """External links and virtual datasets lead to files that only the HDF5 library opens."""
    paths = []
    if part.id.fileno != group.id.fileno:
        paths.append(part.file.filename)
    if getattr(part, "is_virtual", False):
        for name in {source.file_name for source in part.virtual_sources()} - {"."}:
            # The library looks beside the file first, and then in the working folder.
            paths += [os.path.join(os.path.dirname(part.file.filename), name), name]
    for path in paths:
        # They are opened in the same mode as the file that leads to them.
        if group.file.mode == "r" or not os.path.isfile(path):
            files.note("read", path)
        else:
            _note_update_once(group.id.fileno, path, files)


@functools.cache
def _note_update_once(opening: object, path: str, files: FileHooks) -> None:
    """Noting an update reads the whole file, so it is done once for each opening of the file that links."""
    files.note("update", path)
