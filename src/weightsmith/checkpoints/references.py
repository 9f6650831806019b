"""Follows the references in a config that a training run saved, as OmegaConf would, but runs no resolver.

OmegaConf's parser and visitor read each `${...}`. The keys are looked up here, since a `DictConfig` would run
any resolver that is registered, and has no limit on what a few lines expand to.

OmegaConf doesn't document its parser and visitor. They are used only here, and
tests/checkpoints/test_references.py holds the results to OmegaConf's own.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NoReturn

from weightsmith.errors import WeightsmithError

# OmegaConf's value for a key that was given none.
MISSING = "???"
MOST_REFERENCES = 10_000
# Of the texts that hold references, and of what the references add to them.
MOST_CHARACTERS = 1_000_000

_HYDRAS_RESOLVER = re.compile(r"\$\{\s*(oc\.[\w.]+|hydra|now)\s*:")
# Captures the first key of a reference, and the dot or bracket after it.
_REFERENCE = re.compile(r"\$\{\s*([\w-]*)([.\[][^\s{}:]+)?\s*\}")


class Unresolved(WeightsmithError):
    """A value of a saved config that only the training run could work out. Its message has no remedy."""

    def __init__(self, node: "ConfigNode", cause: str, is_missing: bool = False) -> None:
        super().__init__(f"'{node.key}' is {node.value!s:.200}, {cause}")
        self.node = node
        self.cause = cause
        # Whether it is `???`, or leads to that.
        self.is_missing = is_missing


@dataclass
class _Spent:
    """What following one config's references has cost so far."""

    references: int = 0
    characters: int = 0


class ConfigNode:
    """A value at its place in a saved config. Nothing is resolved until `target` asks for it."""

    def __init__(self, value: Any, parent: "ConfigNode | None" = None, name: Any = "") -> None:
        # A dict or a list of what `make_child` takes, or anything else for a leaf.
        self.value = value
        self.parent = parent
        self.name = name
        self._spent: _Spent = parent._spent if parent else _Spent()
        self._target: ConfigNode | None = None
        self._is_resolving = False

    @property
    def key(self) -> str:
        """Its dotted key from the config's root."""
        return ".".join(str(node.name) for node in self.lineage()[-2::-1])

    @cached_property
    def children(self) -> "dict[Any, ConfigNode]":
        """The entries of a dict or a list, by key or index. A leaf has none."""
        if isinstance(self.value, dict):
            return {name: self.make_child(item, name) for name, item in self.value.items()}
        if isinstance(self.value, list | tuple):
            return {index: self.make_child(item, index) for index, item in enumerate(self.value)}
        return {}

    def lineage(self) -> "list[ConfigNode]":
        """This node, its parent and so on, up to the root."""
        nodes = [self]
        while parent := nodes[-1].parent:
            nodes.append(parent)
        return nodes

    def target(self) -> "ConfigNode":
        """The node that has this one's value: itself, unless it holds a reference. Raises Unresolved."""
        if self._target is None:
            if not (is_special(self.value) and self.has_references()):
                return self
            if self.value == MISSING:
                raise Unresolved(self, "which marks a value that was never given", is_missing=True)
            if self._is_resolving:
                raise Unresolved(self, "which leads back to itself")
            self._is_resolving = True
            try:
                self._target = self.converted(self._resolve())
            finally:
                self._is_resolving = False
        return self._target

    def result(self, value: Any) -> "ConfigNode":
        """A node in this one's place, for a value that is final even if it looks like a reference."""
        node = ConfigNode(value, self.parent, self.name)
        node._target = node
        return node

    # What differs between the places that a config is saved in.

    def make_child(self, item: Any, name: Any) -> "ConfigNode":
        """The node for one of its entries."""
        return type(self)(item, self, name)

    def has_references(self) -> bool:
        """Whether `${...}` and `???` have OmegaConf's meaning here, and are not just text."""
        return True

    def root_for(self, name: str) -> "ConfigNode":
        """Where an absolute reference that starts with the key `name` is looked up."""
        return self.lineage()[-1]

    def scalar(self) -> Any:
        """A leaf's value as the training code had it."""
        return self.value

    def converted(self, target: "ConfigNode") -> "ConfigNode":
        """What its reference has led to, in the type that this node declares."""
        return target

    def _resolve(self) -> "ConfigNode":
        from omegaconf.errors import GrammarParseError, InterpolationResolutionError
        from omegaconf.grammar_parser import parse
        from omegaconf.grammar_visitor import GrammarVisitor

        found: list[ConfigNode] = []

        def follow(path: str, memo: Any) -> Any:
            found.append(self._look_up(path))
            if is_whole and found[-1].children:
                # Its entries are resolved only if they are used.
                return None
            return self._inside_text(found[-1])

        def refuse(name: str, **_: Any) -> NoReturn:
            raise Unresolved(self, f"and a saved config's resolvers, such as '{name}', are never run")

        self._spend(references=1, characters=len(self.value))
        try:
            tree = parse(self.value)
            is_whole = tree.text().getChildCount() == 1 and bool(tree.text().interpolation())
            text = GrammarVisitor(follow, refuse, None).visit(tree)
        except (GrammarParseError, InterpolationResolutionError):
            raise Unresolved(self, "which OmegaConf doesn't accept as a reference") from None
        except RecursionError:
            raise Unresolved(self, "which starts too long a chain of references") from None
        except Unresolved as error:
            if error.node is self:
                raise
            # Name the first and the last link of a chain.
            cause = error.cause if error.cause.startswith("and '") else f"and {error}"
            raise Unresolved(self, cause, error.is_missing) from None
        # A reference that is the whole text keeps its type. Those that are nested in it come before it.
        if is_whole:
            return found[-1]
        return self.result(text)

    def _look_up(self, path: str) -> "ConfigNode":
        """What `a.b[0]` names from the root, or `..a` from a level above."""
        names = re.findall(r"[^.\[\]]+", path)
        lineage = self.lineage()
        dots = len(path) - len(path.lstrip("."))
        absent = f"and the config has no '{path}'"
        if dots >= len(lineage) or not names:
            raise Unresolved(self, absent)
        node = lineage[dots] if dots else self.root_for(names[0])
        for name in names:
            is_index = isinstance(node.value, list | tuple) and re.fullmatch(r"[0-9]{1,9}", name)
            child = node.children.get(int(name) if is_index else name)
            if child is None:
                raise Unresolved(self, absent)
            node = child.target()
        if node in lineage:
            raise Unresolved(self, "which leads back to itself")
        return node

    def _inside_text(self, node: "ConfigNode") -> Any:
        """The value of a node that is to become part of this one's text."""
        self._spend(characters=1)
        if isinstance(node.value, dict):
            return {name: self._inside_text(child.target()) for name, child in node.children.items()}
        if isinstance(node.value, list | tuple):
            return [self._inside_text(child.target()) for child in node.children.values()]
        value = node.scalar()
        self._spend(characters=len(str(value)))
        return value

    def _spend(self, references: int = 0, characters: int = 0) -> None:
        self._spent.references += references
        self._spent.characters += characters
        if self._spent.references > MOST_REFERENCES or self._spent.characters > MOST_CHARACTERS:
            limits = f"{MOST_REFERENCES:,} references or {MOST_CHARACTERS:,} characters"
            raise Unresolved(self, f"and the config expands to more than {limits}")


def is_special(value: Any) -> bool:
    """Whether OmegaConf would take this for something other than plain text."""
    return isinstance(value, str) and (value == MISSING or "${" in value)


def is_dumped_config(data: Any) -> bool:
    """Whether plain data, as from JSON, is a Hydra config that was dumped with its references unresolved.

    Other programs write `${name}` in templates, so that is not enough. There has to be a `_target_`, one of
    Hydra's resolvers, or a reference with two of these signs: it is a whole value, it has several levels, and
    it starts with one of the data's own keys.
    """
    entries = list(_entries_in(data))
    texts = [value for _, value in entries if is_special(value)]
    if texts and any(name == "_target_" for name, _ in entries):
        return True
    for text in texts:
        if _HYDRAS_RESOLVER.search(text):
            return True
        for match in _REFERENCE.finditer(text):
            is_own = isinstance(data, dict) and match[1] in data
            if sum([match[0] == text, bool(match[2]), is_own]) >= 2:
                return True
    return False


def literal(text: str) -> str:
    """Escape `text` so that OmegaConf leaves it as it is. Backslashes are special only before `${`."""
    return re.sub(r"(\\*)\$\{", lambda match: match[1] * 2 + "\\${", text)


def escaped(value: Any) -> Any:
    """A copy of resolved data with every string escaped, so that it is not resolved a second time."""
    if isinstance(value, dict):
        return {key: escaped(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [escaped(item) for item in value]
    if isinstance(value, str):
        return literal(value)
    return value


def _entries_in(data: Any) -> Iterator[tuple[Any, Any]]:
    """The key or index and the value of everything in nested dicts and lists, which may form cycles."""
    seen = set()
    todo = [data]
    while todo:
        node = todo.pop()
        if isinstance(node, dict | list | tuple) and id(node) not in seen:
            seen.add(id(node))
            for name, value in node.items() if isinstance(node, dict) else enumerate(node):
                todo.append(value)
                yield name, value
