"""Sizes and counts as people write them."""

import re

_SIZE = re.compile(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i)?)?b?\s*", re.IGNORECASE)


def parse_size(text: str) -> int:
    """Bytes in `50MB` (powers of 1000), `2GiB` (powers of 1024) or `1234`."""
    match = _SIZE.fullmatch(text)
    if not match:
        raise ValueError(f"'{text}' is not a size; write one like 50MB or 2GiB")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return round(float(number) * (1024.0 if binary else 1000.0) ** power)


def format_size(size: float) -> str:
    """A byte count in three figures: `41.2 kB`."""
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"


def format_milliseconds(time: float) -> str:
    """In three figures: `12.3 µs`, `31.2 ms`, `1.5 s`."""
    return (
        f"{time * 1000:.3g} µs"
        if time < 0.9995
        else f"{time:.3g} ms"
        if time < 999.5
        else f"{time / 1000:.3g} s"
    )


def counted(number: int, noun: str) -> str:
    """`1 tensor`, `3 tensors`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
