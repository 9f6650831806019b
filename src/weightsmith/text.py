"""Text for the terminal, escaped so that names read from a file can't act as control codes."""

from collections.abc import Collection, Sequence


def escape_controls(text: str, keep: str = "") -> str:
    """Spells out control characters, line breaks and changes of direction, apart from those in `keep`."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() or each in keep else ascii(each)[1:-1] for each in text)


def table(rows: Sequence[Sequence[str]], right: Collection[int] = (), indent: str = "  ") -> list[str]:
    """Lines with aligned columns. `right` holds the indexes of the columns that align to the right."""
    cells = [[escape_controls(cell) for cell in row] for row in rows]
    # One very long name should not widen every line.
    widths = [min(max(map(len, column)), 80) for column in zip(*cells, strict=True)]
    return [
        indent
        + "  ".join(
            cell.rjust(widths[index]) if index in right else cell.ljust(widths[index])
            for index, cell in enumerate(row)
        ).rstrip()
        for row in cells
    ]


def left_out(count: int, shown: int | None, what: str = "more") -> list[str]:
    """The "and N more" line for a list that was cut short. `shown` is None if all items are shown."""
    if shown is None or count <= shown:
        return []
    return [f"  and {count - shown:,} {what} (--all lists them)"]
