"""The last result, as a build would give it after a change of names alone."""

import json
from collections.abc import Collection
from pathlib import PurePosixPath

from msgspec.structs import replace

from weightsmith.engine.entry import Entry
from weightsmith.engine.facts import kind_of, name_of

CHECKPOINT_NAME = "other:the checkpoint's name"


def with_file_name(entry: Entry, name: str) -> Entry:
    """For a format whose bytes don't hold their own name."""
    before = json.loads(entry.build.get("option:file") or '""')
    # Files that stand side by side, such as shards and their index, name each other.
    if not all(f"{file.path}/".startswith(f"{before}/") for file in entry.files):
        return entry
    files = [replace(file, path=name + file.path.removeprefix(before)) for file in entry.files]
    return replace(entry, files=files, build=entry.build | {"option:file": json.dumps(name)})


def with_checkpoint_name(entry: Entry, checkpoint: str, last_inputs: Collection[str]) -> Entry:
    """A command doesn't see its checkpoint's name, but the name decides which files it finds beside it."""
    path, before = PurePosixPath(checkpoint), entry.build.get(CHECKPOINT_NAME)
    if not before:
        return entry
    kinds = {name_of(key): kind_of(key) for key in entry.build_found}
    read = [name for name, kind in kinds.items() if kind.is_path and kind.listed_as in (None, "data")]
    has_moved = str(path.with_name(before)) not in last_inputs
    stem = f"{before.partition('.')[0]}."
    if any(has_moved or any(part.startswith(stem) for part in file.split("/")) for file in read):
        return entry
    return replace(entry, build=entry.build | {CHECKPOINT_NAME: path.name})
