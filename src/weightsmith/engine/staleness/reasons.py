"""Saying why: the differences between two sets of facts, in the user's words."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from weightsmith.engine.facts import Facts, kind_of
from weightsmith.units import counted

_MOST_REASONS = 3
_LONGEST_VALUE = 40


def differences(old: Facts, new: Facts, parent: str, tensors: str) -> list[str]:
    """`parent` names the artifact that this one is made from, and `tensors` says how those changed."""
    if old.get("option:format", "") != new.get("option:format", ""):
        old, new = ({"option:format": facts.get("option:format")} for facts in (old, new))
    reasons: list[str] = []
    # If an option changed too, it explains why a fact was added or removed, so only the option is named.
    echoes: list[str] = []
    for key in dict.fromkeys([*new, *old]):
        before, after = old.get(key), new.get(key)
        if before != after:
            (reasons if key in old and key in new else echoes).extend(
                _reasons(key, before, after, parent, tensors)
            )
    if any(key.startswith("option:") and key in old and old[key] != new[key] for key in new):
        return reasons
    if ("option:model" in old) != ("option:model" in new):
        return [f"model {'added' if 'option:model' in new else 'removed'}", *reasons]
    return reasons + echoes


def tensor_changes(old: Mapping[str, str], new: Mapping[str, str]) -> str:
    changed = sum(1 for name in new if name in old and old[name] != new[name])
    parts = [f"{changed:,} of {counted(len(new), 'tensor')} changed"] if changed else []
    for names, verb in ((new.keys() - old.keys(), "added"), (old.keys() - new.keys(), "removed")):
        parts += [f"{counted(len(names), 'tensor')} {verb}"] if names else []
    return ", ".join(parts) or "the tensors' order, ties or metadata changed"


def in_brief(reasons: list[str]) -> str:
    rest = len(reasons) - _MOST_REASONS
    return "; ".join(reasons[:_MOST_REASONS]) + (f"; and {rest} more" if rest > 0 else "")


def _reasons(key: str, before: str | None, after: str | None, parent: str, tensors: str) -> Iterator[str]:
    kind, _, name = key.partition(":")
    match kind:
        case "option":
            yield from _option_changes(name, json.loads(before or "null"), json.loads(after or "null"))
        case "tensors":
            yield tensors
        case "parent":
            yield f"{parent} changed" if before and after else "from changed"
        case _:
            yield kind_of(key).change(name, before, after)


def _option_changes(key: str, before: Any, after: Any) -> Iterator[str]:
    if isinstance(before, dict) and isinstance(after, dict):
        changed = [
            name for name in before | after if json.dumps(before.get(name)) != json.dumps(after.get(name))
        ]
        for name in changed:
            yield from _option_changes(f"{key}.{name}", before.get(name), after.get(name))
        if not changed:
            yield f"{key}: {'order' if before.keys() == after.keys() else 'keys'} changed"
    elif max(len(_shown(before)), len(_shown(after))) > _LONGEST_VALUE:
        yield f"{key} changed"
    else:
        yield f"{key}: {_shown(before)} → {_shown(after)}"


def _shown(value: Any) -> str:
    if isinstance(value, dict):
        return (
            "{"
            + ", ".join(f"{key}: {_shown(item)}" for key, item in value.items() if item not in (None, []))
            + "}"
        )
    if isinstance(value, list):
        return f"[{', '.join(map(_shown, value))}]"
    return value if isinstance(value, str) else "none" if value is None else json.dumps(value)
