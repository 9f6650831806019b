"""Text for people to read: tables, sizes, times and counts.

Names are escaped, so that those read from a file can't act as the terminal's control codes.
"""

import re
from collections.abc import Collection, Sequence
from typing import Any

_SIZE = re.compile(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i)?)?b?\s*", re.IGNORECASE)
# One very long name should not widen every line of a table.
_MAX_COLUMN_WIDTH = 80


def escape_controls(text: str, keep: str = "") -> str:
    """Spell out control characters, line breaks and changes of direction, apart from those in `keep`."""
    if text.isprintable():
        return text
    pieces = []
    for character in text:
        if character.isprintable() or character in keep:
            pieces.append(character)
        else:
            pieces.append(ascii(character)[1:-1])
    return "".join(pieces)


def table(rows: Sequence[Sequence[str]], right: Collection[int] = (), indent: str = "  ") -> list[str]:
    """Lines with aligned columns. `right` holds the indexes of the columns that align to the right."""
    escaped = [[escape_controls(cell) for cell in row] for row in rows]
    widths = [min(max(map(len, column)), _MAX_COLUMN_WIDTH) for column in zip(*escaped, strict=True)]
    lines = []
    for row in escaped:
        cells = []
        for index, cell in enumerate(row):
            if index in right:
                cells.append(cell.rjust(widths[index]))
            else:
                cells.append(cell.ljust(widths[index]))
        lines.append(indent + "  ".join(cells).rstrip())
    return lines


def left_out(count: int, shown: int | None, what: str = "more") -> list[str]:
    """The "and N more" line for a list that was cut short. `shown` is None if all items are shown."""
    if shown is None or count <= shown:
        return []
    return [f"  and {count - shown:,} {what} (--all lists them)"]


def parse_size(text: str) -> int:
    """Bytes in `50MB` (powers of 1000), `2GiB` (powers of 1024) or `1234`."""
    match = _SIZE.fullmatch(text)
    if not match:
        raise ValueError(f"'{text}' is not a size; write one like 50MB or 2GiB")
    number, prefix, binary = match.groups()
    if not prefix:
        return round(float(number))
    base = 1024.0 if binary else 1000.0
    power = "kmgt".index(prefix.lower()) + 1
    return round(float(number) * base**power)


def format_size(size: float) -> str:
    """A byte count in three figures: `41.2 kB`."""
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"


def format_milliseconds(time: float) -> str:
    """A time in three figures: `12.3 µs`, `31.2 ms`, `1.5 s`."""
    if time < 0.9995:
        return f"{time * 1000:.3g} µs"
    if time < 999.5:
        return f"{time:.3g} ms"
    return f"{time / 1000:.3g} s"


def figure(value: Any, digits: int = 2) -> str:
    """A number to `digits` significant figures: `0.0092`, `2.7e-4`, `1,024`. Text stays as it is."""
    if type(value) is int:
        return f"{value:,}"
    if not isinstance(value, float):
        return str(value)
    if 0 < abs(value) < 1e-3:
        mantissa, _, exponent = f"{value:.{digits - 1}e}".partition("e")
        return f"{float(mantissa):g}e{int(exponent)}"
    if abs(value) >= 10**digits:
        return f"{value:,.0f}"
    return f"{value:.{digits}g}"


def percent(share: float) -> str:
    """A share as a percentage. Nothing is rounded to 0% or 100%."""
    if 0 < share < 0.001:
        return "<0.1%"
    rounded = round(100 * share, 1)
    if share < 1:
        rounded = min(rounded, 99.9)
    return f"{rounded:,g}%"


def counted(number: int, noun: str) -> str:
    """A number with its noun: `1 tensor`, `3 tensors`."""
    if number == 1:
        return f"1 {noun}"
    return f"{number:,} {noun}s"
