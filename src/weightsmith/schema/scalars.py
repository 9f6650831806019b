"""Unquoted values whose type depends on the key: `1.10` is a version here and a number there.

YAML and the override grammar would decide too early. So such a value travels through composition and
interpolation as text between two private-use marks, until the schema says what it is.
"""

import re
from typing import Any

_OPEN, _CLOSE = "\ue000", "\ue001"
# A string that is one undecided value, and not text that one was interpolated into.
_UNDECIDED = re.compile(f"{_OPEN}([^{_OPEN}{_CLOSE}]*){_CLOSE}")
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_INTEGER = re.compile(r"[-+]?\d[\d_]*|[-+]?0x[0-9a-f_]+", re.IGNORECASE | re.ASCII)
_FLOAT = re.compile(
    r"[-+]?((\d[\d_]*\.?[\d_]*|\.\d[\d_]*)(e[-+]?\d+)?|\.?inf|\.?nan)", re.IGNORECASE | re.ASCII
)


def undecided(text: str) -> str:
    """Mark an unquoted value, whose type the schema will decide."""
    return f"{_OPEN}{text}{_CLOSE}"


def as_text(value: str) -> str:
    """The value as it was typed, without the marks of `undecided`."""
    return value.replace(_OPEN, "").replace(_CLOSE, "")


def as_boolean(text: str) -> bool | None:
    """The value of `true`, `yes`, `off` and the like, in any letter case. None for other text."""
    return _BOOLEANS.get(text.lower())


def as_number(text: str) -> int | float | None:
    """The number that `text` spells, as in `1_000`, `0x1f`, `1e-3` or `.inf`. None for other text."""
    digits = text.replace("_", "").lower()
    try:
        if _INTEGER.fullmatch(text):
            base = 16 if "x" in digits else 10
            return int(digits, base)
        if _FLOAT.fullmatch(text):
            return float(digits.replace(".inf", "inf").replace(".nan", "nan"))
    except ValueError:
        pass
    return None


def infer_types(value: Any) -> Any:
    """A copy of the data in which each undecided value has a type. For keys that declare none themselves.

    The types are YAML's, except that `0123456` and `2:4` stay text.
    """
    if isinstance(value, dict):
        return {_key_as_typed(key): infer_types(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [infer_types(item) for item in value]
    if not isinstance(value, str):
        return value
    if _UNDECIDED.fullmatch(value):
        return _infer_scalar(as_text(value))
    return as_text(value)


def plain_scalar(text: str) -> Any:
    """Read an unquoted value. It stays undecided unless converting it keeps the way it was typed."""
    if text.lower() in ("", "~", "null"):
        return None
    if text in ("true", "false"):
        return text == "true"
    number = as_number(text)
    if number is None and as_boolean(text) is None:
        return text
    if number is not None and repr(number) == text and text[-1].isdigit() and abs(number) < 2**63:
        return number
    return undecided(text)


def _key_as_typed(key: Any) -> Any:
    if isinstance(key, str):
        return as_text(key)
    return key


def _infer_scalar(text: str) -> bool | int | float | str:
    boolean = as_boolean(text)
    if boolean is not None:
        return boolean
    number = as_number(text)
    has_leading_zero = re.fullmatch(r"0[\d_]+(e\d+)?", text)
    exceeds_64_bits = isinstance(number, int) and not -(2**63) <= number < 2**64
    if number is None or has_leading_zero or exceeds_64_bits:
        return text
    return number
