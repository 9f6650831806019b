"""Facts: all that decides a result, as text. `KINDS` lists their kinds, and how each is observed."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Literal, NamedTuple

from weightsmith.engine.places import anchor_path, locate, shown
from weightsmith.engine.project.state import STAGING
from weightsmith.storage.digests import digest_bytes, digest_file, digest_json, digest_variable
from weightsmith.storage.libraries import library_version
from weightsmith.storage.ownership import STATE_FOLDER
from weightsmith.storage.paths import portable_path
from weightsmith.storage.stamps import Stamp, settled_stamp
from weightsmith.tracking.modules import module_location, version_in_folder

# What decides a result, as text under keys like `KIND:NAME`. None means that the thing doesn't exist.
Facts = dict[str, str | None]
# These facts take a read of every tensor, so the cache is first searched by the others.
CONTENT_FACTS = ("tensors:used", "tensors:source")
# In a folder's key, this comes before the names in it that the code writes itself.
WITHOUT = "//"
# The values of something that changed while the job ran. They equal no digest, so the job runs again.
CHANGED, CHANGED_PERHAPS_BY_JOB = "changed while in use", "changed while in use, perhaps by the job"
# Up to this many names, a folder's fact holds them, so that a reason can name the one that came or went.
_MOST_NAMES = 200


class Observer:
    """Tells the present state of the things that a job was seen to use."""

    def __init__(self, root: Path, outputs: Sequence[str], environment: Mapping[str, str] = os.environ):
        self.root, self.environment = root, environment
        self.outputs = {os.path.abspath(root / folder) for folder in (*outputs, STATE_FOLDER)}
        self.outputs |= {os.path.abspath(root / folder / STAGING) for folder in outputs[:1]}

    def observe(self, key: str) -> str | None:
        look = kind_of(key).observe
        return look(self, name_of(key)) if look else "of a kind that only another Weightsmith knows"

    def path(self, name: str) -> Path:
        return locate(name.partition(WITHOUT)[0], self.root, self.environment)

    def content(self, name: str) -> str | None:
        path = self.path(name)
        try:
            return digest_at(path, settled_stamp(path)) if path.is_file() else None
        except OSError:
            return "unreadable"

    def log(self, name: str) -> str | None:
        """A database's reader makes an empty log, and removes it again."""
        return None if (content := self.content(name)) == digest_bytes(b"") else content

    def presence(self, name: str) -> str | None:
        path = self.path(name)
        return "folder" if os.path.isdir(path) else "file" if os.path.exists(path) else None

    def link(self, name: str) -> str | None:
        return ascii(os.readlink(path)) if os.path.islink(path := self.path(name)) else None

    def listing(self, name: str, names: Sequence[str] | None = None) -> str | None:
        """Of `names`, or else of what the folder holds now. Our output and the code's own don't count."""
        folder, own = self.path(name), {"__pycache__", *name.partition(WITHOUT)[2].split("/")}
        try:
            names = os.listdir(folder) if names is None else names
        except OSError:
            return None
        kept = sorted(
            each for each in names if each not in own and os.path.join(folder, each) not in self.outputs
        )
        return json.dumps(kept) if len(kept) <= _MOST_NAMES else digest_json(kept)

    def variable(self, name: str) -> str | None:
        if not name.endswith("*"):
            return digest_variable(name, self.environment)
        names = sorted(each for each in self.environment if each.startswith(name[:-1]))
        return digest_json([digest_variable(each, self.environment) for each in names]) if names else None

    def module(self, name: str) -> str | None:
        location, is_installed = module_location(name)
        return "installed" if is_installed else location and portable_path(Path(location), self.root)


def _changed(name: str, before: str | None, after: str | None) -> str:
    return f"{name} changed"


def _file_change(name: str, before: str | None, after: str | None) -> str:
    return f"{shown(name)} {'appeared' if before is None else 'is gone' if after is None else 'changed'}"


def _folder_change(name: str, before: str | None, after: str | None) -> str:
    folder = name.partition(WITHOUT)[0]
    if not (before and after):
        return _file_change(folder, before, after)
    if not before.startswith("[") or not after.startswith("["):
        return f"the list of files in {shown(folder)} changed"
    old, new = set(json.loads(before)), set(json.loads(after))
    first, *others = sorted(old ^ new)
    file = f"{folder}/{first.encode(errors='backslashreplace').decode()}".removeprefix("./")
    more = f", and {len(others):,} more in that folder came or went" if others else ""
    return f"{shown(file)} {'appeared' if first in new else 'is gone'}{more}"


def _version_change(name: str, before: str | None, after: str | None) -> str:
    return f"{os.path.basename(name)} {before or 'absent'} → {after or 'absent'}"


def _module_change(name: str, before: str | None, after: str | None) -> str:
    now = "is gone" if after is None else "is now installed" if after == "installed" else f"is now at {after}"
    return f"the module {name} {now}"


def _script_change(name: str, before: str | None, after: str | None) -> str:
    return f"what {name} reads can't be seen, so it runs every time: list that in `deps`, or set `deps: []`"


class Kind(NamedTuple):
    # Says what has changed, given the name and the two values. reasons.py words the first three itself.
    change: Callable[[str, str | None, str | None], str] = _changed
    # For the kinds that watching finds. The others follow from the recipe, before the job runs.
    observe: Callable[[Observer, str], str | None] | None = None
    # Whether its name is one of places.py, so that a stamp can tell that it has not changed.
    is_path: bool = False
    # Where a release lists it.
    listed_as: Literal["code", "data", "libraries", "environment"] | None = None


KINDS = {
    # A key of the recipe, the tensors that are used, and the files of the artifact that it is made from.
    "option": Kind(),
    "tensors": Kind(),
    "parent": Kind(),
    # A file that the recipe names, a library that the format uses, our code, and a format's fingerprint.
    "file": Kind(_file_change, listed_as="data"),
    "library": Kind(_version_change, listed_as="libraries"),
    "weightsmith": Kind(lambda *_: "Weightsmith's code changed"),
    "other": Kind(),
    # A module's file, and any other file that was read. None if it was looked for in vain.
    "code": Kind(_file_change, Observer.content, is_path=True, listed_as="code"),
    "read": Kind(_file_change, Observer.content, is_path=True, listed_as="data"),
    # A database's write-ahead log.
    "log": Kind(lambda name, *_: f"{shown(name)} changed", Observer.log, is_path=True, listed_as="data"),
    # A path that was only tested, a folder that was listed, and a link that was resolved.
    "exists": Kind(_file_change, Observer.presence, is_path=True),
    "folder": Kind(_folder_change, Observer.listing, is_path=True),
    "link": Kind(_file_change, Observer.link, is_path=True),
    # Where the usual search path finds a module, and the version of a distribution that was imported.
    "module": Kind(_module_change, Observer.module),
    "imports": Kind(_version_change, lambda _, name: library_version(name), listed_as="libraries"),
    # The version of a package in another folder, such as the environment of a command's Python.
    "package": Kind(
        _version_change, lambda seen, name: version_in_folder(seen.path(name)), True, listed_as="libraries"
    ),
    "env": Kind(lambda name, *_: f"${name} changed", Observer.variable, listed_as="environment"),
    # The `folder` or `name` of a command's checkpoint, if the command has read what stands beside it.
    "checkpoint": Kind(lambda name, *_: f"the checkpoint's {name} changed"),
    # A script whose reads can't be seen. Without `deps` to name them, the job runs every time.
    "script": Kind(_script_change, lambda *_: "run"),
    # The name of a path that changes whenever the job runs, so that a change is no reason to run it again.
    "updates": Kind(observe=lambda *_: "each time"),
    # Only in snapshots: where an anchor of places.py led when the files below it were stamped.
    "anchor": Kind(observe=lambda seen, name: anchor_path(name, seen.environment)),
}


def kind_of(key: str) -> Kind:
    return KINDS.get(key.partition(":")[0], KINDS["other"])


def name_of(key: str) -> str:
    return key.partition(":")[2]


def path_name(key: str) -> str:
    """A fact's name as messages show it."""
    return shown(name_of(key).partition(WITHOUT)[0])


@lru_cache(maxsize=100_000)
def digest_at(path: Path, stamp: Stamp) -> str:
    """Artifacts share their data and code. The stamp is only part of the key."""
    return digest_file(path)
