"""The model's code, as one file for the cluster. Only a run shows what is imported, so all of it goes."""

import importlib.machinery
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from weightsmith.engine.cluster.messages import site_path_of
from weightsmith.errors import WeightsmithError
from weightsmith.storage.paths import is_loop
from weightsmith.units import format_size

MOST_FILES = 20_000
MOST_BYTES = 200_000_000
MOST_FOLDERS = 50_000

_SUFFIXES = (".py", *importlib.machinery.EXTENSION_SUFFIXES)
_NOT_CODE = ("__pycache__", "node_modules", "site-packages")
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")


def code_files(roots: Sequence[Path], outputs: Sequence[Path]) -> list[Path]:
    """The modules below `roots`, except in hidden folders, virtual environments and `outputs`."""
    files: dict[Path, None] = {}
    size = 0
    for file in (file for root in roots for file in _modules(root, outputs)):
        size += 0 if file in files else file.stat().st_size
        files[file] = None
        if len(files) > MOST_FILES or size > MOST_BYTES:
            raise _too_much(f"{MOST_FILES:,} modules or {format_size(MOST_BYTES)} of code")
    return list(files)


def bundle(files: Sequence[Path]) -> bytes:
    return msgspec.msgpack.encode([(site_path_of(file), file.read_bytes()) for file in files])


def unbundle(content: bytes) -> list[tuple[str, bytes]]:
    return msgspec.msgpack.decode(content, type=list[tuple[str, bytes]])


def _modules(root: Path, outputs: Sequence[Path]) -> Iterator[Path]:
    for count, (parent, folders, names) in enumerate(os.walk(root, followlinks=True)):
        if count > MOST_FOLDERS:
            raise _too_much(f"{MOST_FOLDERS:,} folders")
        here = Path(parent)
        if here != root and (
            here in outputs or any(mark in (*names, *folders) for mark in _ENVIRONMENT_MARKS)
        ):
            folders.clear()
            continue
        folders[:] = sorted(
            name for name in folders if name[0] != "." and name not in _NOT_CODE and not is_loop(here / name)
        )
        modules = (here / name for name in sorted(names) if name.endswith(_SUFFIXES) and name[0] != ".")
        yield from filter(Path.is_file, modules)


def _too_much(limit: str) -> WeightsmithError:
    return WeightsmithError(
        f"project.code holds more than {limit}, which is too much to send to the cluster. "
        "Set it to the folders that hold the model's code."
    )
