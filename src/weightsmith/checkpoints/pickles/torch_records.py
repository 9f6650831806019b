"""The 30 instructions with which a pickle describes an ordinary tensor, matched in one step."""

import re
from functools import lru_cache
from typing import Any

from weightsmith.checkpoints.pickles.unpickle import Unpickler

_PUT = rb"(?:r....|q.)"
_GET = rb"(?:h.|j....)"
_INTEGER = rb"(?:K.|M..|J....)"
_TUPLE = rb"(?:%s{1,3}[\x85-\x87]|\)|\(%s{0,32}t)" % (_INTEGER, _INTEGER)

# After the function comes its storage (a tag, a class, a key, a device and a length), and then the offset,
# the shape, the strides, requires_grad and an empty OrderedDict of hooks.
RECORD = re.compile(
    rb"""
    (?P<function>%(get)s) \( \( (?:%(get)s | X\x07\0\0\0storage) (?P<kind>%(get)s)
    (?:X (?P<key_length>.) \0\0\0 (?P<key>\d+) (?P<key_put>%(put)s)? | (?P<key_get>%(get)s))
    (?:%(get)s | X\x03\0\0\0cpu | X\x06\0\0\0cuda:\d) %(put)s?
    (?P<count>%(integer)s) N? t %(put)s? Q
    (?P<offset>%(integer)s) (?P<shape>%(tuple)s) %(put)s? (?P<strides>%(tuple)s) %(put)s?
    [\x88\x89] %(get)s \) R %(put)s? t %(put)s? R
    """
    % {b"get": _GET, b"put": _PUT, b"integer": _INTEGER, b"tuple": _TUPLE},
    re.DOTALL | re.VERBOSE,
)


def memo_index(instruction: bytes) -> int:
    return instruction[1] if len(instruction) == 2 else int.from_bytes(instruction[1:], "little")


@lru_cache(1024)
def value_of(instructions: bytes) -> Any:
    """An integer, or a tuple of them."""
    return Unpickler().load(instructions + b".")[0]
