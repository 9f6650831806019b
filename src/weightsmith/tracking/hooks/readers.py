"""Libraries that open files in C, C++ or Rust, where Python's audit events don't reach."""

from __future__ import annotations

import contextlib
import functools
import os
from typing import Any

from .files import FileHooks, as_path
from .origins import busy

# By module, the functions and classes that take a path. `mode` stands for those that also take open()'s mode,
# and `linked` for those that return a part of an HDF5 file, which may be another file than the one opened.
# `database` is for those that return a connection, whose SQL may attach further files.
NATIVE = {
    "safetensors._safetensors_rust": {"read": "safe_open", "overwrite": "serialize_file"},
    "torch.serialization": {"overwrite": "_open_zipfile_writer_file"},
    "torch.jit._serialization": {"read": "load", "overwrite": "save"},
    "torch": {
        "read": "from_file UntypedStorage.from_file _C.PyTorchFileReader",
        "overwrite": "_C.PyTorchFileWriter jit.RecursiveScriptModule.save jit.ScriptModule.save",
    },
    "torchvision.io.image": {"read": "read_file", "overwrite": "write_file"},
    "torchaudio": {"read": "load info", "overwrite": "save"},
    "PIL.ImageFont": {"read": "FreeTypeFont"},
    "h5py._hl.files": {"mode": "File"},
    "h5py._hl.group": {"linked": "Group.__getitem__"},
    "cv2": {
        "read": "imread imreadmulti VideoCapture CascadeClassifier dnn.readNet dnn.readNetFromONNX",
        "overwrite": "imwrite imwritemulti VideoWriter",
        "either": "FileStorage",
    },
    "onnxruntime.capi.onnxruntime_inference_collection": {"read": "InferenceSession"},
    "tokenizers": {
        "read": "Tokenizer.from_file "
        + " ".join(
            f"models.{model}{method}"
            for model in ("BPE", "WordPiece", "WordLevel")
            for method in ("", ".from_file", ".read_file")
        )
    },
    "sentencepiece": {"read": "SentencePieceProcessor.LoadFromFile"},
    "soundfile": {"mode": "SoundFile"},
    "pyarrow.parquet.core": {"read": "read_table ParquetFile", "overwrite": "ParquetWriter"},
    "pyarrow.feather": {"read": "read_table", "overwrite": "write_feather"},
    "pyarrow.csv": {"read": "read_csv"},
    "pyarrow": {"mode": "memory_map"},
    "lxml.etree": {"read": "parse"},
    "sqlite3": {"database": "connect"},
    "sqlite3.dbapi2": {"database": "connect"},
}
_PATH_KEYWORDS = ("f", "file", "filename", "name", "path", "source", "uri", "where")


def watch_readers(name: str, module: object, files: FileHooks) -> None:
    """Call it as soon as the module has been imported, before others take its functions."""
    for kind, paths in NATIVE.get(name, {}).items():
        for path in paths.split():
            # Another version of the library may lack it, or forbid the change.
            with contextlib.suppress(AttributeError, TypeError):
                *owners, leaf = path.split(".")
                _wrap(functools.reduce(getattr, owners, module), leaf, kind, files)


def _wrap(owner: Any, name: str, kind: str, files: FileHooks) -> None:
    stock = getattr(owner, name)
    if isinstance(stock, type):
        owner, name, stock = stock, "__init__", stock.__init__  # type: ignore[misc]

    @functools.wraps(stock)
    def watched(*arguments: Any, **options: Any) -> Any:
        if kind == "linked":
            return _with_its_files_noted(arguments[0], stock(*arguments, **options), files)
        if kind == "database":
            return _with_attachments_noted(stock(*arguments, **options), files)
        _note(kind, arguments, options, files)
        # A class that is made in __new__ has the __init__ of object, which takes no arguments.
        return None if stock is object.__init__ else stock(*arguments, **options)

    is_method = name == "__init__" or hasattr(vars(owner).get(name), "__code__")
    setattr(owner, name, watched if is_method or not isinstance(owner, type) else staticmethod(watched))


def _with_attachments_noted(connection: Any, files: FileHooks) -> Any:
    import sqlite3

    def authorize(action: int, name: str | None, *_: object) -> int:
        if action == sqlite3.SQLITE_ATTACH:
            files.note_database(name)
        return sqlite3.SQLITE_OK

    connection.set_authorizer(authorize)
    return connection


def _with_its_files_noted(group: Any, part: Any, files: FileHooks) -> Any:
    """External links and virtual datasets lead to files that only the HDF5 library opens."""
    paths = [part.file.filename] if part.id.fileno != group.id.fileno else []
    if getattr(part, "is_virtual", False):
        for name in {source.file_name for source in part.virtual_sources()} - {"."}:
            # The library looks beside the file first, and then in the working folder.
            paths += [os.path.join(os.path.dirname(part.file.filename), name), name]
    for path in paths:
        # They are opened in the same mode as the file that leads to them.
        if group.file.mode == "r" or not os.path.isfile(path):
            files.note("read", path)
        else:
            _note_update(group.id.fileno, path, files)
    return part


@functools.cache
def _note_update(opening: object, path: str, files: FileHooks) -> None:
    """It reads the whole file, so it is done once for each opening of the file that leads there."""
    files.note("update", path)


def _note(kind: str, arguments: tuple[Any, ...], options: dict[str, Any], files: FileHooks) -> None:
    given = [*arguments, *(options[key] for key in _PATH_KEYWORDS if key in options)]
    paths = [each for each in given if isinstance(each, (str, os.PathLike))]
    if kind == "mode":
        mode = str(options.get("mode") or (paths[1] if len(paths) > 1 else "r"))
        kind = "read" if mode in ("r", "rb") else "update" if mode in ("r+", "a") else "either"
    with busy:
        path = as_path(paths[0]) if paths else None
        # Some readers take a folder for the files in it.
        walk = os.walk(path) if path and kind != "overwrite" else ()
        inside = [(parent, names) for parent, _, names in walk]
    for folder, names in inside:
        files.note("list", folder)
        for name in names:
            files.note(kind, os.path.join(folder, name))
    files.note(kind, path)
    if kind == "read":
        files.note_words([*paths[1:], *options.values()])
