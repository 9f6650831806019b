"""How two JSON values or two texts differ, and short lines that say so."""

import difflib
import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any

from weightsmith.text import left_out

# A change has the `key` as a list of steps, the value in `a` and the value in `b`. A side without the key
# has no value.
Change = dict[str, Any]

FIRST_CHANGES = 6
# The width of a value in `key: old -> new`, and of a line of text.
_VALUE_WIDTH = 36
_LINE_WIDTH = 76
# How much of what two long texts have in common is shown before their first difference.
_CONTEXT = 12
# difflib takes quadratic time, so longer runs of changed lines are compared by position.
_MOST_ALIGNED_LINES = 2000
_ABSENT: Any = object()


def value_changes(a: Any, b: Any) -> list[Change]:
    """The innermost keys whose values differ. The order of keys doesn't count, and a value's type does."""
    return list(_changes(a, b, ()))


def line_changes(a: Sequence[str], b: Sequence[str]) -> list[dict[str, Any]]:
    """The lines that differ. Each has its `line` number, and its text in `a`, in `b`, or in both."""
    start = _common_length(a, b)
    end = _common_length(a[start:][::-1], b[start:][::-1])
    a, b = a[start : len(a) - end], b[start : len(b) - end]
    blocks = [(0, len(a), 0, len(b))]
    if max(len(a), len(b)) <= _MOST_ALIGNED_LINES:
        opcodes = difflib.SequenceMatcher(None, a, b).get_opcodes()
        blocks = [opcode[1:] for opcode in opcodes if opcode[0] != "equal"]
    changes = []
    for first_a, last_a, first_b, last_b in blocks:
        pairs = itertools.zip_longest(a[first_a:last_a], b[first_b:last_b], fillvalue=_ABSENT)
        for offset, (old, new) in enumerate(pairs):
            if old != new:
                first = first_a if new is _ABSENT else first_b
                changes.append({"line": start + first + offset + 1, **_sides(old, new)})
    return changes


def change_text(change: Change) -> str:
    """Such as `check.tolerance: 0.01 -> 0.1`."""
    key = ".".join(map(str, change["key"])) or "the whole value"
    texts = [_as_text(change[side]) for side in "ab" if side in change]
    if len(texts) == 2:
        text = f"{key}: {' -> '.join(_excerpts(texts, _VALUE_WIDTH))}"
    else:
        verb = "removed" if "a" in change else "added"
        text = f"{key}: {verb} {_excerpts(texts, _VALUE_WIDTH)[0]}"
    if change.get("ignored"):
        text += " (doesn't count)"
    return text


def change_lines(changes: Sequence[Change], everything: bool) -> list[str]:
    """A line for each of the first changes. Those that count come first."""
    most = None if everything else FIRST_CHANGES
    shown = sorted(changes, key=lambda change: "ignored" in change)[:most]
    return [*map(change_text, shown), *more_lines(len(changes), most)]


def text_lines(changes: Sequence[dict[str, Any]], everything: bool) -> list[str]:
    """The first of `line_changes`, marked with - for A and + for B."""
    most = None if everything else FIRST_CHANGES // 2
    lines = []
    for change in changes[:most]:
        marks = [mark for side, mark in zip("ab", "-+", strict=True) if side in change]
        texts = _excerpts([change[side] for side in "ab" if side in change], _LINE_WIDTH)
        lines += [f"line {change['line']} {mark} {text}" for mark, text in zip(marks, texts, strict=True)]
    return lines + more_lines(len(changes), most)


def more_lines(count: int, shown: int | None) -> list[str]:
    """The "and N more" line, without an indent."""
    return [line.lstrip() for line in left_out(count, shown)]


def indented(lines: Sequence[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def _changes(a: Any, b: Any, key: tuple[str | int, ...]) -> Iterator[Change]:
    if isinstance(a, dict) and isinstance(b, dict):
        for name in a | b:
            yield from _changes(a.get(name, _ABSENT), b.get(name, _ABSENT), (*key, name))
    elif isinstance(a, list) and isinstance(b, list):
        items = itertools.zip_longest(a, b, fillvalue=_ABSENT)
        changes = [each for index, pair in enumerate(items) for each in _changes(*pair, (*key, index))]
        if changes and _is_short(a) and _is_short(b):
            changes = [{"key": list(key), **_sides(a, b)}]
        yield from changes
    # A NaN is not equal to itself.
    elif type(a) is not type(b) or (a != b and repr(a) != repr(b)):
        yield {"key": list(key), **_sides(a, b)}


def _is_short(items: list[Any]) -> bool:
    return len(items) <= _VALUE_WIDTH and len(_as_text(items)) <= _VALUE_WIDTH


def _sides(a: Any, b: Any) -> dict[str, Any]:
    sides = {side: value for side, value in (("a", a), ("b", b)) if value is not _ABSENT}
    # Strict JSON has no NaN or infinity, so those become text.
    strict: dict[str, Any] = json.loads(json.dumps(sides), parse_constant=str)
    return strict


def _common_length(a: Sequence[str], b: Sequence[str]) -> int:
    for index, (first, second) in enumerate(zip(a, b, strict=False)):
        if first != second:
            return index
    return min(len(a), len(b))


def _as_text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _excerpts(texts: list[str], width: int) -> list[str]:
    """One or two texts cut to this width, so that the first difference between two still shows."""
    start = 0
    if len(texts) == 2 and max(map(len, texts)) > width:
        start = max(_common_length(*texts) - _CONTEXT, 0)
    excerpts = []
    for text in texts:
        if start:
            text = f"…{text[start:]}"
        if len(text) > width:
            text = f"{text[: width - 1]}…"
        excerpts.append(text)
    return excerpts
