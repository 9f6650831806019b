"""Errors that the user can act on, and the phrases that they share."""

from collections.abc import Iterable


class WeightsmithError(Exception):
    """A mistake in the user's input. Its message is shown as it is, without a traceback."""


class NeedsModelError(WeightsmithError):
    """An artifact needs one of the model's keys, such as `model`, `kind` or `inputs`, which is missing."""


class CheckError(WeightsmithError):
    """A staged artifact is not what it should be, so it is not published."""


class DamagedError(WeightsmithError):
    """A file is truncated or corrupt. Another copy of it may still be good."""


class RunError(CheckError):
    """An artifact can't be run on some inputs."""


def nearest(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str | None:
    """The choice that `word` is most likely a misspelling of."""
    import difflib

    by_folded = {choice.casefold(): choice for choice in choices}
    matches = difflib.get_close_matches(word.casefold(), by_folded, n=1, cutoff=cutoff)
    if not matches:
        return None
    return by_folded[matches[0]]


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence to append to a message: the nearest choice, or else the choices."""
    known = list(choices)
    if match := nearest(word, known):
        return f" Did you mean '{match}'?"
    if not known:
        return ""
    return f" Choose from: {listing(known, 24)}."


def listing(names: Iterable[str], most: int = 5) -> str:
    """The first few names, and a count of the rest."""
    items = list(names)
    text = ", ".join(items[:most])
    if len(items) > most:
        text += f" and {len(items) - most} more"
    return text


def missing_extra(feature: str, package: str, extra: str) -> WeightsmithError:
    """The error for a feature whose optional dependency is not installed."""
    return WeightsmithError(
        f"{feature} needs {package}, which is not installed. "
        f"Install Weightsmith with its '{extra}' extra, or run: pip install '{package}'"
    )
