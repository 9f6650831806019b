"""Everything that one composition looked at, so that its result can be kept until any of it changes."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from weightsmith.schema.job import EnvText
from weightsmith.storage.digests import digest_bytes, digest_variable
from weightsmith.storage.paths import glob_matches

# One byte past the limit on YAML files is enough to refuse one.
_MOST_READ = 1_000_001
# The limit on a file that `${file:...}` reads.
MOST_DATA_BYTES = 50_000_000


class Reads(msgspec.Struct):
    # By `KIND:NAME`: what `Surroundings.observe` answered. Files that were not there count too.
    seen: dict[str, str | None] = {}
    # Set by a resolver whose inputs we can't know.
    volatile: bool = False


class Surroundings:
    """The project's files, the environment and the settings, each looked at once per command."""

    def __init__(self, root: Path, before_reading: Callable[[str], None] = lambda path: None) -> None:
        """`before_reading` is given each path or glob first, and may bring its files up to date."""
        self.root, self._before_reading = root, before_reading
        # The settings as recipes read them.
        self.settings: Mapping[str, Any] = {}
        # The texts among them that come from environment variables.
        self.env_texts: Sequence[EnvText] = ()
        # The folders that we write to, which wildcards keep out of.
        self.outputs: tuple[str, ...] = ()
        # The order of configs that Hydra gave for each defaults list, and what it looked at to find it.
        self.orders: dict[str, tuple[list[tuple[str | None, str]], dict[str, str | None]]] = {}
        self._contents: dict[tuple[str, int], bytes | None] = {}
        self._answers: dict[str, str | None] = {}

    def content(self, path: str, most: int = _MOST_READ) -> bytes | None:
        if (path, most) not in self._contents:
            try:
                with open(os.path.join(self.root, path), "rb") as file:
                    self._contents[path, most] = file.read(most)
            except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
                self._contents[path, most] = None
        return self._contents[path, most]

    def data(self, path: str) -> bytes | None:
        """A file that `${file:...}` names, as `data:PATH` observes it."""
        return self.content(os.path.expanduser(path), MOST_DATA_BYTES + 1)

    def observe(self, key: str, reads: Reads | None = None) -> str | None:
        if key not in self._answers:
            self._answers[key] = self._answer(*key.split(":", 1))
        if reads is not None:
            reads.seen[key] = self._answers[key]
        return self._answers[key]

    def still_hold(self, reads: Reads) -> bool:
        return not reads.volatile and all(self.observe(key) == answer for key, answer in reads.seen.items())

    def _answer(self, kind: str, name: str) -> str | None:
        if kind in ("file", "data", "glob"):
            self._before_reading(os.path.join(self.root, os.path.expanduser(name)))
        if kind in ("file", "data"):
            content = self.content(name) if kind == "file" else self.data(name)
            return None if content is None else digest_bytes(content)
        if kind == "folder":
            return "folder" if (self.root / name).is_dir() else None
        if kind == "env":
            return digest_variable(name)
        if kind == "glob":
            return json.dumps(glob_matches(name, self.root, self.outputs))
        if kind == "root":
            return f"{self.root} {os.path.expanduser('~')}"
        value: Any = self.settings
        for part in name.split("."):
            if isinstance(value, Mapping):
                value = value.get(part)
        return json.dumps(value)
