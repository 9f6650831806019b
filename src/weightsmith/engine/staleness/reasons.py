"""Saying why an artifact is stale: the differences between two sets of facts, in the user's words."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from weightsmith.text import counted
from weightsmith.tracking.facts import Facts, kind_of

_MOST_REASONS = 3
_LONGEST_VALUE = 40


def differences(old: Facts, new: Facts, parent: str, tensors: str) -> list[str]:
    """A phrase for each fact that differs.

    `parent` names the artifact that this one is made from, and `tensors` says how its tensors changed.
    """
    if old.get("option:format", "") != new.get("option:format", ""):
        # Another format has other facts altogether, and listing them would tell nothing more.
        old = {"option:format": old.get("option:format")}
        new = {"option:format": new.get("option:format")}

    changed: list[str] = []
    added_or_removed: list[str] = []
    for key in dict.fromkeys([*new, *old]):
        if old.get(key) == new.get(key):
            continue
        phrases = _describe_change(key, old.get(key), new.get(key), parent, tensors)
        # Our own code is always a fact, though another version may have kept it under another key.
        if (key in old and key in new) or key.startswith("weightsmith:"):
            changed += phrases
        else:
            added_or_removed += phrases

    # A changed option, or a new model, explains why facts were added or removed, so those are not named.
    if any(key.startswith("option:") and key in old and old[key] != new[key] for key in new):
        return changed
    if "option:model" in new and "option:model" not in old:
        return ["model added", *changed]
    if "option:model" in old and "option:model" not in new:
        return ["model removed", *changed]
    return changed + added_or_removed


def tensor_changes(old: Mapping[str, str], new: Mapping[str, str]) -> str:
    """How many tensors were changed, added and removed, given each one's digest by name."""
    parts = []
    if changed := sum(1 for name in new if name in old and old[name] != new[name]):
        parts.append(f"{changed:,} of {counted(len(new), 'tensor')} changed")
    if added := new.keys() - old.keys():
        parts.append(f"{counted(len(added), 'tensor')} added")
    if removed := old.keys() - new.keys():
        parts.append(f"{counted(len(removed), 'tensor')} removed")
    return ", ".join(parts) or "the tensors' order, ties or metadata changed"


def changed_components(old: Mapping[str, str], new: Mapping[str, str]) -> str:
    """Words to follow `tensor_changes`, for a model whose tensors are named after its components."""
    names = sorted({name.partition(".")[0] for name in {*old, *new} if old.get(name) != new.get(name)})
    if not names:
        return ""
    return f" in {' and '.join(names)}"


def in_brief(reasons: list[str]) -> str:
    """The first few reasons on one line, and a count of the rest."""
    shown = reasons[:_MOST_REASONS]
    if len(reasons) > _MOST_REASONS:
        shown.append(f"and {len(reasons) - _MOST_REASONS} more")
    return "; ".join(shown)


def _describe_change(key: str, before: str | None, after: str | None, parent: str, tensors: str) -> list[str]:
    kind, _, name = key.partition(":")
    match kind:
        case "option":
            return list(_option_changes(name, json.loads(before or "null"), json.loads(after or "null")))
        case "tensors":
            return [tensors]
        case "parent" if before and after:
            return [f"{parent} changed"]
        case "parent":
            return ["from changed"]
        case _:
            return [kind_of(key).change(name, before, after)]


def _option_changes(key: str, before: Any, after: Any) -> Iterator[str]:
    if isinstance(before, dict) and isinstance(after, dict):
        yield from _mapping_changes(key, before, after)
    elif max(len(_shown(before)), len(_shown(after))) > _LONGEST_VALUE:
        yield f"{key} changed"
    else:
        yield f"{key}: {_shown(before)} → {_shown(after)}"


def _mapping_changes(key: str, before: dict[str, Any], after: dict[str, Any]) -> Iterator[str]:
    changed = [name for name in before | after if json.dumps(before.get(name)) != json.dumps(after.get(name))]
    if changed:
        for name in changed:
            yield from _option_changes(f"{key}.{name}", before.get(name), after.get(name))
    elif before.keys() == after.keys():
        yield f"{key}: order changed"
    else:
        yield f"{key}: keys changed"


def _shown(value: Any) -> str:
    """An option's value, much as a recipe would write it."""
    if isinstance(value, dict):
        items = [f"{key}: {_shown(item)}" for key, item in value.items() if item not in (None, [])]
        return "{" + ", ".join(items) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_shown, value)) + "]"
    if isinstance(value, str):
        return value
    if value is None:
        return "none"
    return json.dumps(value)
