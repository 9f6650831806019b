"""Reusing the last result when only a name has changed: the artifact's `file`, or its checkpoint's."""

import json
from collections.abc import Collection
from pathlib import PurePosixPath

from msgspec.structs import replace

from weightsmith.engine.entry import Entry
from weightsmith.tracking.facts import kind_of, name_of

CHECKPOINT_NAME = "other:the checkpoint's name"


def with_file_name(entry: Entry, name: str) -> Entry:
    """The entry with its main file or folder renamed, for a format whose bytes don't hold their own name.

    An entry that has files side by side, such as shards and their index, is returned as it is, since those
    name each other.
    """
    old_name = json.loads(entry.build.get("option:file") or '""')
    if not all(f"{file.path}/".startswith(f"{old_name}/") for file in entry.files):
        return entry
    files = [replace(file, path=name + file.path.removeprefix(old_name)) for file in entry.files]
    return replace(entry, files=files, build=entry.build | {"option:file": json.dumps(name)})


def with_checkpoint_name(entry: Entry, checkpoint: str, last_inputs: Collection[str]) -> Entry:
    """The entry with its checkpoint's present name, unless the name may have mattered.

    A command doesn't see its checkpoint's name, but the name decides which files it finds beside it.
    `last_inputs` are the paths that the last build stamped.
    """
    old_name = entry.build.get(CHECKPOINT_NAME)
    if not old_name:
        return entry
    path = PurePosixPath(checkpoint)
    has_moved = str(path.with_name(old_name)) not in last_inputs
    old_stem = old_name.partition(".")[0]
    kinds = {name_of(key): kind_of(key) for key in entry.build_found}
    data_files = [name for name, kind in kinds.items() if kind.is_path and kind.listed_as in (None, "data")]
    for file in data_files:
        if has_moved or any(part.startswith(f"{old_stem}.") for part in file.split("/")):
            return entry
    return replace(entry, build=entry.build | {CHECKPOINT_NAME: path.name})
