"""`unwrap`, `strip_prefix` and `rename`: from a checkpoint's names to the model's."""

import re
from collections.abc import Callable, Collection, Mapping
from typing import TypeVar

from msgspec.structs import replace

from weightsmith.errors import WeightsmithError, listing
from weightsmith.findings import Finding
from weightsmith.schema.source import Source
from weightsmith.tensors.weights import Weights

T = TypeVar("T")
# Gives a name's new form, or None to leave that entry out.
Renaming = Callable[[str], str | None]

# The segments that torch.compile, FSDP and activation checkpointing put into names.
_WRAPPERS = frozenset({"_orig_mod", "_fsdp_wrapped_module", "_fpw_module", "_checkpoint_wrapped_module"})


def renaming_for(names: Collection[str], source: Source) -> Renaming:
    """The source's renaming, fitted to these names. It also serves for the names of a mask."""
    unwrap = unwrapping_for(names) if source.unwrap else _unchanged
    prefix = ""
    if source.strip_prefix:
        prefix = _prefix_to_strip(source.strip_prefix, names, unwrap)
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


def unused_rename_findings(names: Collection[str], source: Source) -> list[Finding]:
    """A finding for each rule of `source.rename` that matches no name.

    That is no error: the rule may serve other checkpoints. But it may be a typo that leaves a prefix on.
    """
    findings = []
    for index, rule in enumerate(source.rename):
        earlier_rules = renaming_for(names, replace(source, rename=source.rename[:index]))
        pattern = re.compile(rule.pattern)
        if not any(name is not None and pattern.search(name) for name in map(earlier_rules, names)):
            message = f"source.rename: '{rule.pattern}' matches no name, and so changes nothing."
            findings.append(Finding("unused-rename", message))
    return findings


def unwrapping_for(names: Collection[str]) -> Callable[[str], str]:
    """A function that takes wrappers out of a name.

    It removes `_WRAPPERS` anywhere, and then DataParallel's `module.` as often as all `names` start with it.
    """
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
        result = {}
        for old, value in entries.items():
            new = renaming(old)
            if new is None:
                continue
            if old_by_new.setdefault(new, old) != old:
                raise WeightsmithError(f"source: both '{old_by_new[new]}' and '{old}' would be named '{new}'")
            result[new] = value
        return result

    tensors = renamed(weights)
    extras = renamed(weights.extras)
    metadata = {}
    # A wrapper and the module inside it get one name; the module comes later, and wins.
    for module, versions in weights.metadata.items():
        prefix = f"{module}." if module else ""
        new = renaming(prefix)
        if new is not None:
            metadata[new.removesuffix(".")] = versions
    return Weights(tensors, metadata, extras)


def _prefix_to_strip(prefix: str, names: Collection[str], unwrap: Callable[[str], str]) -> str:
    """`prefix`, with a dot added if it names a module. Refuses one that no name starts with."""
    unwrapped = [unwrap(name) for name in names]
    if any(name.startswith(f"{prefix}.") for name in unwrapped):
        return f"{prefix}."
    if any(name.startswith(prefix) for name in unwrapped):
        return prefix
    if any(name.startswith(prefix) for name in names):
        hint = "unwrap has removed it already"
    else:
        splits = (name.partition(".") for name in unwrapped)
        first_segments = dict.fromkeys(first + dot for first, dot, _ in splits)
        hint = f"they start with {listing(first_segments)}"
    raise WeightsmithError(f"source.strip_prefix: no tensor's name starts with '{prefix}': {hint}")


def _without_wrappers(name: str) -> str:
    # Every wrapper has this in its name, and most names have none.
    if "_mod" not in name:
        return name
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def _unchanged(name: str) -> str:
    return name
