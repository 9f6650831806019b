"""Unquoted values whose type depends on the key: `1.10` is a version here and a number there.

YAML and the override grammar would decide too early. So such a value travels through composition and
interpolation as text between two private-use marks, until the schema says what it is.
"""

import re
from typing import Any

_OPEN, _CLOSE = "\ue000", "\ue001"
_WHOLE = re.compile(f"{_OPEN}([^{_OPEN}{_CLOSE}]*){_CLOSE}")
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_INTEGER = re.compile(r"[-+]?\d[\d_]*|[-+]?0x[0-9a-f_]+", re.IGNORECASE | re.ASCII)
_FLOAT = re.compile(
    r"[-+]?((\d[\d_]*\.?[\d_]*|\.\d[\d_]*)(e[-+]?\d+)?|\.?inf|\.?nan)", re.IGNORECASE | re.ASCII
)


def undecided(text: str) -> str:
    return f"{_OPEN}{text}{_CLOSE}"


def as_text(value: str) -> str:
    """The value as it was typed."""
    return value.replace(_OPEN, "").replace(_CLOSE, "")


def as_boolean(text: str) -> bool | None:
    return _BOOLEANS.get(text.lower())


def as_number(text: str) -> int | float | None:
    digits = text.replace("_", "").lower()
    try:
        if _INTEGER.fullmatch(text):
            return int(digits, 16 if "x" in digits else 10)
        if _FLOAT.fullmatch(text):
            return float(digits.replace(".inf", "inf").replace(".nan", "nan"))
    except ValueError:
        pass
    return None


def settle(value: Any) -> Any:
    """Give a type to each undecided value as YAML would, except that `0123456` and `2:4` stay text."""
    if isinstance(value, dict):
        return {as_text(key) if isinstance(key, str) else key: settle(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [settle(item) for item in value]
    if not isinstance(value, str):
        return value
    text = as_text(value)
    if not _WHOLE.fullmatch(value) or re.fullmatch(r"0[\d_]+(e\d+)?", text):
        return text
    if isinstance(number := as_number(text), int) and not -(2**63) <= number < 2**64:
        return text
    return next((found for found in (as_boolean(text), number) if found is not None), text)


def plain_scalar(text: str) -> Any:
    """Read an unquoted value. It stays undecided unless converting it keeps the way it was typed."""
    if text.lower() in ("", "~", "null"):
        return None
    if text in ("true", "false"):
        return text == "true"
    number = as_number(text)
    if number is not None and repr(number) == text and text[-1].isdigit() and abs(number) < 2**63:
        return number
    return undecided(text) if number is not None or as_boolean(text) is not None else text
