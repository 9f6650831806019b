"""The most that a checkpoint may ask for, the errors for files that are refused, and JSON parsing.

The limits are far above real use. See docs/reference/checkpoints.md.
"""

import json
from pathlib import Path
from typing import Any

from weightsmith.errors import DamagedError, WeightsmithError

# Of a pickle, a safetensors header, a zip directory or an index of shards.
DESCRIPTION_BYTES = 128_000_000
PICKLE_STEPS = 20_000_000
# A pickled tensor takes six objects: four tuples, a dict and the tensor itself.
CONTAINERS = 4_000_000
# Applies separately to a pickle's memo, to its strings and numbers, and to the values in a JSON text.
VALUES = 5_000_000
PICKLE_STACK = 1_000_000
NESTING = 100
TENSORS = 500_000
DIMENSIONS = 32
NAME_LENGTH = 4_000
# Of a tensor with more elements than the file stores for it: an expanded view, or a sparse tensor.
UNSTORED_ELEMENTS = 2**34
# Of one entry as plain data, where what is shared counts each time that it appears.
PLAIN_VALUES = 1_000_000
# Of an archive: the files in it, and how many of them are opened to find the one with weights.
MEMBERS = 100_000
SEARCHED_MEMBERS = 100
# Unpacked bytes for each packed one. Deflate can't exceed this, and other methods do only for long runs.
INFLATION = 1032


class Malformed(Exception):
    """A flaw in a file, raised by code that doesn't know which file. Its text is a clause for `refusal`."""


class PastLimit(Malformed):
    """A file asks for more than one of the limits allows."""

    def __init__(self, limit: int, what: str) -> None:
        super().__init__(f"it is past the limit of {limit:,} {what}")


def refusal(path: object, flaw: Malformed | str) -> WeightsmithError:
    """The error to show the user for a flaw in the file at `path`."""
    if isinstance(flaw, PastLimit):
        return WeightsmithError(
            f"{path} is refused: {flaw}. If it is genuine, save the weights on their own."
        )
    return DamagedError(f"{path} is damaged: {flaw}. Download, copy or save it again.")


def read_json(file: Path, counted: str) -> dict[str, Any]:
    """Parse a file's JSON object within the limits. `counted` names its bytes, should it have too many."""
    try:
        if file.stat().st_size > DESCRIPTION_BYTES:
            raise PastLimit(DESCRIPTION_BYTES, counted)
        return parse_json(file.read_bytes(), "its text")
    except Malformed as flaw:
        raise refusal(file, flaw) from None
    except OSError as error:
        raise WeightsmithError(f"{file} can't be read: {error.strerror}") from None


def parse_json(text: bytes, what: str) -> dict[str, Any]:
    """Parse a JSON object within the limits, and refuse repeated keys. `what` names the text in messages."""
    # These are counted before parsing, which takes some 30 times the text's size in memory.
    if text.count(b'"data_offsets"') > TENSORS:
        raise PastLimit(TENSORS, "tensors")
    if text.count(b"[") + text.count(b"{") > CONTAINERS:
        raise PastLimit(CONTAINERS, "JSON objects and lists")
    if text.count(b",") > VALUES:
        raise PastLimit(VALUES, "JSON values")
    may_have_surrogates = b"\\" in text or not text.isascii()

    def checked_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        entries = dict(pairs)
        if len(entries) < len(pairs):
            raise Malformed(f"{what} has a name twice")
        if may_have_surrogates:
            # Encoding raises for a lone surrogate, which JSON can spell but no file or file name can hold.
            texts = [value for value in entries.values() if isinstance(value, str)]
            "".join([*entries, *texts]).encode()
        return entries

    try:
        parsed = json.loads(text, object_pairs_hook=checked_object)
    except RecursionError:
        raise PastLimit(NESTING, "levels of nesting") from None
    except ValueError:
        parsed = None
    if not isinstance(parsed, dict):
        raise Malformed(f"{what} is corrupt: it is not a JSON object")
    return parsed
