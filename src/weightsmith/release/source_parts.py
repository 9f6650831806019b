"""The parts of a source in a recorded recipe, which is plain data."""

from typing import Any


def recorded_parts(source: Any) -> list[dict[str, Any]]:
    """The mappings in `source` that have a `path`, to read or to change in place."""
    if not isinstance(source, dict):
        return []
    parts = [source]
    for key in ("average", "lora"):
        if isinstance(source.get(key), list):
            source[key] = [{"path": each} if isinstance(each, str) else each for each in source[key]]
            parts += source[key]
    return [part for part in (*parts, source.get("mask")) if isinstance(part, dict) and part.get("path")]
