"""Facts: all that decides a result, as text. `KINDS` lists their kinds, and `Observer` looks them up."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

from weightsmith.storage.digests import digest_bytes, digest_file, digest_json, digest_variable
from weightsmith.storage.libraries import library_version
from weightsmith.storage.ownership import STAGING, STATE_FOLDER
from weightsmith.storage.paths import glob_matches, portable_path
from weightsmith.storage.stamps import Stamp, stable_stamp
from weightsmith.tracking.modules import module_location, version_in_folder
from weightsmith.tracking.path_names import anchor_path, display_name, escape, locate, unescape

# What decides a result, as text under keys like `KIND:NAME`. None means that the thing doesn't exist.
Facts = dict[str, str | None]

# These facts take a read of every tensor, so the cache is first searched by the others.
CONTENT_FACTS = ("tensors:used", "tensors:source")
# In a folder's key, this comes before the names in it that the code writes itself.
WITHOUT = "//"
# The values of something that changed while the job ran. They equal no digest, so the job runs again.
CHANGED = "changed while in use"
CHANGED_PERHAPS_BY_JOB = "changed while in use, perhaps by the job"
# The limits on a YAML file, and on a file that `${file:...}` reads.
MOST_CONFIG_BYTES = 1_000_000
MOST_DATA_BYTES = 50_000_000
# Up to this many names, a folder's fact holds them, so that a reason can name the one that came or went.
_MOST_NAMES = 200


class Observer:
    """Looks up the present value of a fact that a job, or the composition of a recipe, was seen to use.

    `KINDS` says which method serves which kind.
    """

    def __init__(self, root: Path, outputs: Sequence[str], environment: Mapping[str, str] = os.environ):
        self.root = root
        self.environment = environment
        # The project's settings, as recipes read them.
        self.settings: Mapping[str, Any] = {}
        self._kept_bytes: dict[tuple[str, int], bytes | None] = {}
        self.set_outputs(outputs)

    def set_outputs(self, folders: Sequence[str]) -> None:
        """Name the folders that we write to, the artifacts folder first. Listings and globs skip them."""
        self._output_folders = tuple(folders)
        # Their absolute paths, with our state folder and the staging area.
        self.outputs = {os.path.abspath(self.root / folder) for folder in (*folders, STATE_FOLDER)}
        if folders:
            self.outputs.add(os.path.abspath(self.root / folders[0] / STAGING))

    def observe(self, key: str) -> str | None:
        """The present value of the fact with this key."""
        look_up = kind_of(key).observe
        if look_up is None:
            return "of a kind that only another Weightsmith knows"
        return look_up(self, name_of(key))

    def all_hold(self, facts: Facts) -> bool:
        """Whether each of the facts still has its value."""
        return all(self.observe(key) == value for key, value in facts.items())

    def path(self, name: str) -> Path:
        """The path on this machine that a fact's name stands for."""
        return locate(name.partition(WITHOUT)[0], self.root, self.environment)

    def file_digest(self, name: str) -> str | None:
        """The digest of a file's content, or None if there is no such file."""
        path = self.path(name)
        try:
            if not path.is_file():
                return None
            return digest_at(path, stable_stamp(path))
        except OSError:
            return "unreadable"

    def log_digest(self, name: str) -> str | None:
        """The digest of a write-ahead log. An empty one counts as none, since any reader makes that."""
        digest = self.file_digest(name)
        return None if digest == digest_bytes(b"") else digest

    def presence(self, name: str) -> str | None:
        """What is at a path: "folder", "file" or None."""
        path = self.path(name)
        if os.path.isdir(path):
            return "folder"
        if os.path.exists(path):
            return "file"
        return None

    def link_target(self, name: str) -> str | None:
        """Where a link points, or None if the path is no link."""
        path = self.path(name)
        if not os.path.islink(path):
            return None
        return ascii(os.readlink(path))

    def listing(self, name: str, entries: Sequence[str] | None = None) -> str | None:
        """The names in a folder, without our outputs and the files that the code writes itself.

        `entries` are the names that it held earlier. By default, the folder is listed now.
        """
        folder = self.path(name)
        if entries is None:
            try:
                entries = os.listdir(folder)
            except OSError:
                return None
        ignored = {"__pycache__", *unescape(name.partition(WITHOUT)[2]).split("/")}
        kept = sorted(
            entry
            for entry in entries
            if entry not in ignored and os.path.join(folder, entry) not in self.outputs
        )
        if len(kept) > _MOST_NAMES:
            return digest_json(kept)
        return json.dumps(kept)

    def variable_digest(self, name: str) -> str | None:
        """The digest of an environment variable. `PREFIX*` stands for all that start so."""
        if not name.endswith("*"):
            return digest_variable(unescape(name), self.environment)
        variables = sorted(variable for variable in self.environment if variable.startswith(name[:-1]))
        if not variables:
            return None
        return digest_json([digest_variable(variable, self.environment) for variable in variables])

    def module_origin(self, name: str) -> str | None:
        """Where a top-level module is found: "installed", its path, or None."""
        location, is_installed = module_location(name)
        if is_installed:
            return "installed"
        if location is None:
            return None
        return portable_path(Path(location), self.root)

    def package_version(self, name: str) -> str | None:
        """The version of the installed package at a path."""
        return version_in_folder(self.path(name))

    def content(self, path: str, limit: int = MOST_CONFIG_BYTES) -> bytes | None:
        """The bytes of a config file. They are kept, so that what is parsed is what its fact describes."""
        if (path, limit) not in self._kept_bytes:
            try:
                with open(os.path.join(self.root, path), "rb") as file:
                    # One byte past the limit is enough to refuse a file.
                    self._kept_bytes[path, limit] = file.read(limit + 1)
            except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
                self._kept_bytes[path, limit] = None
            except PermissionError:
                # That is also what Windows says about a folder.
                if not os.path.isdir(os.path.join(self.root, path)):
                    raise
                self._kept_bytes[path, limit] = None
        return self._kept_bytes[path, limit]

    def data(self, path: str) -> bytes | None:
        """Like `content`, for a file that `${file:...}` names."""
        return self.content(os.path.expanduser(path), MOST_DATA_BYTES)

    def matches(self, pattern: str) -> str:
        """The paths that a glob matches, as JSON."""
        return json.dumps(glob_matches(pattern, self.root, self._output_folders))

    def setting(self, name: str) -> str:
        """The value of a setting with a dotted name, as JSON."""
        value: Any = self.settings
        for part in name.split("."):
            if isinstance(value, Mapping):
                value = value.get(part)
        return json.dumps(value)


def _digest_if_there(content: bytes | None) -> str | None:
    return None if content is None else digest_bytes(content)


def _plain_change(name: str, before: str | None, after: str | None) -> str:
    return f"{name} changed"


def _file_change(name: str, before: str | None, after: str | None) -> str:
    if before is None:
        return f"{display_name(name)} appeared"
    if after is None:
        return f"{display_name(name)} is gone"
    return f"{display_name(name)} changed"


def _folder_change(name: str, before: str | None, after: str | None) -> str:
    folder = name.partition(WITHOUT)[0]
    if not (before and after):
        return _file_change(folder, before, after)
    if not before.startswith("[") or not after.startswith("["):
        return f"the list of files in {display_name(folder)} changed"
    old_entries = set(json.loads(before))
    new_entries = set(json.loads(after))
    first, *others = sorted(old_entries ^ new_entries)
    file = display_name(f"{folder}/{escape(first)}".removeprefix("./"))
    reason = f"{file} appeared" if first in new_entries else f"{file} is gone"
    if others:
        reason += f", and {len(others):,} more in that folder came or went"
    return reason


def _version_change(name: str, before: str | None, after: str | None) -> str:
    return f"{os.path.basename(name)} {before or 'absent'} → {after or 'absent'}"


def _module_change(name: str, before: str | None, after: str | None) -> str:
    if after is None:
        return f"the module {name} is gone"
    if after == "installed":
        return f"the module {name} is now installed"
    return f"the module {name} is now at {after}"


def _script_change(name: str, before: str | None, after: str | None) -> str:
    return f"what {name} reads can't be seen, so it runs every time: list that in `deps`, or set `deps: []`"


def _untracked_change(name: str, before: str | None, after: str | None) -> str:
    return (
        f"Weightsmith can't watch {name}, so it runs every time: "
        "install another version of that, or upgrade Weightsmith"
    )


class Kind(NamedTuple):
    """How the facts of one kind are looked up, described and listed."""

    # Says what has changed, given the name and the two values. reasons.py words the first three kinds itself.
    change: Callable[[str, str | None, str | None], str] = _plain_change
    # For the kinds that tracking finds. The others follow from the recipe, before the job runs.
    observe: Callable[[Observer, str], str | None] | None = None
    # Whether its name is one of path_names.py, so that a stamp can tell that it has not changed.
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
    "code": Kind(_file_change, Observer.file_digest, is_path=True, listed_as="code"),
    "read": Kind(_file_change, Observer.file_digest, is_path=True, listed_as="data"),
    # A database's write-ahead log.
    "log": Kind(
        lambda name, *_: f"{display_name(name)} changed", Observer.log_digest, is_path=True, listed_as="data"
    ),
    # A path that was only tested, a folder that was listed, and a link that was resolved.
    "exists": Kind(_file_change, Observer.presence, is_path=True),
    "folder": Kind(_folder_change, Observer.listing, is_path=True),
    "link": Kind(_file_change, Observer.link_target, is_path=True),
    # Where the usual search path finds a module, and the version of a distribution that was imported.
    "module": Kind(_module_change, Observer.module_origin),
    "imports": Kind(_version_change, lambda _, name: library_version(name), listed_as="libraries"),
    # The version of a package in another folder, such as the environment of a command's Python.
    "package": Kind(_version_change, Observer.package_version, is_path=True, listed_as="libraries"),
    "env": Kind(lambda name, *_: f"${name} changed", Observer.variable_digest, listed_as="environment"),
    # The `folder` or `name` of a command's checkpoint, if the command has read what stands beside it.
    "checkpoint": Kind(lambda name, *_: f"the checkpoint's {name} changed"),
    # A script whose reads can't be seen. Without `deps` to name them, the job runs every time.
    "script": Kind(_script_change, lambda *_: "run"),
    # Functions of a library, or of Python, that the hooks could not wrap. The job runs every time.
    "untracked": Kind(_untracked_change, lambda *_: "run"),
    # The name of a path that changes whenever the job runs, so that a change is no reason to run it again.
    "updates": Kind(observe=lambda *_: "each time"),
    # Only in snapshots: where an anchor of path_names.py led when the files below it were stamped.
    "anchor": Kind(observe=lambda observer, name: anchor_path(name, observer.environment)),
    # Only in compositions: a YAML file or a plugin's module, and a file that `${file:...}` reads.
    "config": Kind(observe=lambda observer, name: _digest_if_there(observer.content(name))),
    "data": Kind(observe=lambda observer, name: _digest_if_there(observer.data(name))),
    # Only in compositions: a glob of `foreach`, a setting, and where the project and the home folder are.
    "glob": Kind(observe=Observer.matches),
    "setting": Kind(observe=Observer.setting),
    "root": Kind(observe=lambda observer, _: f"{observer.root} {os.path.expanduser('~')}"),
}


def kind_of(key: str) -> Kind:
    """The kind of a `KIND:NAME` key. One that this version doesn't know counts as `other`."""
    return KINDS.get(key.partition(":")[0], KINDS["other"])


def name_of(key: str) -> str:
    """The name in a `KIND:NAME` key."""
    return key.partition(":")[2]


def path_name(key: str) -> str:
    """A fact's name as messages show it."""
    return display_name(name_of(key).partition(WITHOUT)[0])


@lru_cache(maxsize=100_000)
def digest_at(path: Path, stamp: Stamp) -> str:
    """A file's digest, cached for as long as it has this stamp, since artifacts share their data and code."""
    return digest_file(path)
