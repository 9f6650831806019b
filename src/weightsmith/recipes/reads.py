"""Records the facts that composing a recipe used, so that its result can be kept until one changes."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec

from weightsmith.schema.job import EnvText
from weightsmith.tracking.facts import Facts, Observer

# The kinds of facts that a composition uses. A task may make the files behind the first group.
_FILE_KINDS = ("config", "data", "glob")
_KINDS = (*_FILE_KINDS, "exists", "env", "setting", "root")


class Reads(msgspec.Struct):
    """What one composition looked at."""

    # Files that were not there count too.
    seen: Facts = {}
    # Set by a resolver whose inputs we can't know.
    volatile: bool = False


class ConfigEnvironment(Observer):
    """The observer for recipes. It looks up each fact once per command, so all recipes see the same state."""

    def __init__(self, root: Path, before_reading: Callable[[str], None] = lambda path: None) -> None:
        """`before_reading` is given each path or glob first, and may bring its files up to date."""
        super().__init__(root, outputs=())
        # The texts in the settings that come from environment variables.
        self.env_texts: Sequence[EnvText] = ()
        # The order of configs that Hydra gave for each defaults list, and what it looked at to find it.
        self.orders: dict[str, tuple[list[tuple[str | None, str]], Facts]] = {}
        self._before_reading = before_reading
        self._values: Facts = {}

    def observe(self, key: str, reads: Reads | None = None) -> str | None:
        """The value of a fact, which is also recorded in `reads`."""
        if key not in self._values:
            kind, _, name = key.partition(":")
            assert kind in _KINDS, key
            if kind in _FILE_KINDS:
                self._before_reading(os.path.join(self.root, os.path.expanduser(name)))
            self._values[key] = super().observe(key)
        if reads is not None:
            reads.seen[key] = self._values[key]
        return self._values[key]

    def still_hold(self, reads: Reads) -> bool:
        """Whether composing again would give the same result."""
        return not reads.volatile and self.all_hold(reads.seen)

    def path(self, name: str) -> Path:
        """A recipe's paths are plain ones, without the anchors and escapes of a job's."""
        return self.root / name
