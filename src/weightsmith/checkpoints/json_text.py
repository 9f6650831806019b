"""JSON from a checkpoint, parsed within the limits."""

import json
from typing import Any

from weightsmith.checkpoints import limits
from weightsmith.checkpoints.limits import Malformed, PastLimit


def parse_json(text: bytes, what: str) -> dict[str, Any]:
    """A JSON object in which no key appears twice."""

    may_have_surrogates = b"\\" in text or not text.isascii()

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        made = dict(pairs)
        if len(made) < len(pairs):
            raise Malformed(f"{what} has a name twice")
        if may_have_surrogates:
            # Raises for half of a pair, which JSON can spell but no file or file name can hold.
            "".join([*made, *(value for value in made.values() if isinstance(value, str))]).encode()
        return made

    # Counted before parsing, which takes some 30 times the text's size in memory.
    if text.count(b'"data_offsets"') > limits.TENSORS:
        raise PastLimit(limits.TENSORS, "tensors")
    if text.count(b"[") + text.count(b"{") > limits.CONTAINERS:
        raise PastLimit(limits.CONTAINERS, "JSON objects and lists")
    if text.count(b",") > limits.VALUES:
        raise PastLimit(limits.VALUES, "JSON values")
    try:
        parsed = json.loads(text, object_pairs_hook=unique)
    except RecursionError:
        raise PastLimit(limits.NESTING, "levels of nesting") from None
    except ValueError:
        parsed = None
    if not isinstance(parsed, dict):
        raise Malformed(f"{what} is corrupt: it is not a JSON object")
    return parsed
