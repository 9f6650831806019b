"""`unwrap`, `strip_prefix` and `rename`: from a checkpoint's names to the model's."""

import re
from collections.abc import Callable, Collection, Mapping
from typing import TypeVar

from msgspec.structs import replace

from weightsmith.errors import WeightsmithError, listing
from weightsmith.schema.source import Source
from weightsmith.tensors.weights import Weights

T = TypeVar("T")
# Gives a name's new form, or None to leave that entry out.
Renaming = Callable[[str], str | None]

_WRAPPERS = frozenset(
    {"_orig_mod", "_fsdp_wrapped_module", "_fpw_module", "_checkpoint_wrapped_module"},
)


def renaming_for(names: Collection[str], source: Source) -> Renaming:
    """The source's renaming, fitted to these names. It also serves for the names of a mask."""
    unwrap = unwrapping_for(names) if source.unwrap else lambda name: name
    prefix = source.strip_prefix or ""
    if prefix:
        unwrapped = [unwrap(name) for name in names]
        if any(name.startswith(f"{prefix}.") for name in unwrapped):
            prefix += "."
        elif not any(name.startswith(prefix) for name in unwrapped):
            leading = dict.fromkeys(name.split(".")[0] + "." * ("." in name) for name in unwrapped)
            was_wrapper = any(name.startswith(prefix) for name in names)
            hint = "unwrap has removed it already" if was_wrapper else f"they start with {listing(leading)}"
            raise WeightsmithError(f"source.strip_prefix: no tensor's name starts with '{prefix}': {hint}")
    rules = [(re.compile(rule.pattern), rule.to) for rule in source.rename]

    def renamed(name: str) -> str | None:
        name = unwrap(name)
        if not name.startswith(prefix):
            return None
        name = name[len(prefix) :]
        for pattern, replacement in rules:
            name = pattern.sub(replacement, name)
        return name

    return renamed


def idle_rule_notes(names: Collection[str], source: Source) -> list[str]:
    """A rule that matches nothing may serve other checkpoints, or may be a typo that leaves a prefix on."""
    notes = []
    for index, rule in enumerate(source.rename):
        before = renaming_for(names, replace(source, rename=source.rename[:index]))
        pattern = re.compile(rule.pattern)
        if not any((name := before(old)) is not None and pattern.search(name) for old in names):
            notes.append(f"source.rename: '{rule.pattern}' matches no name, and so changes nothing.")
    return notes


def unwrapping_for(names: Collection[str]) -> Callable[[str], str]:
    """Removes wrappers' segments anywhere, and `module.` as often as it then leads all of `names`."""
    bare = [_without_wrappers(name) for name in names]
    depth = 0
    while bare and all(name.startswith("module." * (depth + 1)) for name in bare):
        depth += 1

    def unwrap(name: str) -> str:
        name = _without_wrappers(name)
        for _ in range(depth):
            name = name.removeprefix("module.")
        return name

    return unwrap


def rename(weights: Weights, renaming: Renaming) -> Weights:
    """Rename the tensors, the extras and the modules in the metadata alike."""
    old_by_new: dict[str, str] = {}

    def renamed(entries: Mapping[str, T]) -> dict[str, T]:
        found = {}
        for old, value in entries.items():
            if (new := renaming(old)) is not None:
                if old_by_new.setdefault(new, old) != old:
                    raise WeightsmithError(
                        f"source: both '{old_by_new[new]}' and '{old}' would be named '{new}'"
                    )
                found[new] = value
        return found

    tensors, extras = renamed(weights), renamed(weights.extras)
    metadata = {}
    # A wrapper and the module inside it get one name; the module comes later, and wins.
    for module, versions in weights.metadata.items():
        if (new := renaming(f"{module}." if module else "")) is not None:
            metadata[new.removesuffix(".")] = versions
    return Weights(tensors, metadata, extras)


def _without_wrappers(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS) if "_mod" in name else name
