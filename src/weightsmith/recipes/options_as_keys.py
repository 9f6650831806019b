"""Reads `--key value` as the KEY=VALUE that was meant, where a command has no such option."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from weightsmith.formats.precision import is_precision
from weightsmith.formats.registry import BUILT_IN, format_class
from weightsmith.recipes.recipe import RecipeKeys
from weightsmith.schema.key_paths import KeyPath, completions, key_paths
from weightsmith.schema.settings import Settings

# `profile=ci` chooses a file, so it is in no struct.
PROFILE = KeyPath(("profile",))


class Argument(NamedTuple):
    """A word of a command line, or an option with its value."""

    words: tuple[str, ...]
    # Whether it is one of the command's own options.
    is_option: bool = False
    # For an option that the command doesn't have: the same as KEY=VALUE.
    assignment: str | None = None

    @property
    def name(self) -> str:
        """What stands before any equals sign."""
        return self.words[0].partition("=")[0]


def read_arguments(words: Sequence[str], options: Mapping[str, bool]) -> Iterator[Argument]:
    """Group the words. `options` has each of the command's options, and whether it takes a value."""
    waiting = list(words)
    while waiting:
        word = waiting.pop(0)
        name, equals, value = word.partition("=")
        has_next = bool(waiting) and not equals and not waiting[0].startswith("--")
        # Both argparse and doit take the start of a long option for the whole.
        if name not in options and re.match(r"--\w", name):
            name = next((option for option in options if option.startswith(name)), name)
        if not word.startswith("-"):
            yield Argument((word,))
        elif name in options and options[name] and has_next:
            yield Argument((word, waiting.pop(0)), is_option=True)
        elif name in options or word[:2] in options:
            yield Argument((word,), is_option=True)
        elif not word.startswith("--") or word == "--":
            yield Argument((word,))
        elif equals:
            yield Argument((word,), assignment=f"{_key_of(name)}={value}")
        elif flag := _flag_assignment(_key_of(name), waiting):
            yield Argument((word,), assignment=flag)
        elif has_next:
            value = waiting.pop(0)
            yield Argument((word, value), assignment=f"{_key_of(name)}={value}")
        else:
            yield Argument((word,), assignment=f"{_key_of(name)}=VALUE")


@cache
def artifact_paths() -> tuple[KeyPath, ...]:
    """The keys that an artifact of any built-in format has, the shortest first."""
    paths = dict.fromkeys(path for name in BUILT_IN for path in key_paths(format_class(name).options_type))
    return tuple(sorted(paths, key=lambda path: len(path.keys)))


@cache
def all_paths() -> tuple[KeyPath, ...]:
    """Every setting and key as an override spells it, with RECIPE and ARTIFACT for the user's names."""
    return (
        PROFILE,
        *key_paths(Settings),
        *(path.under("RECIPE") for path in key_paths(RecipeKeys)),
        *(path.under("RECIPE", "artifacts", "ARTIFACT") for path in artifact_paths()),
    )


def _key_of(option: str) -> str:
    """`--keep-dtype` means keep_dtype. A dotted key stays as it is, since a recipe's name may have a dash."""
    key = option.removeprefix("--")
    return key if "." in key else key.replace("-", "_")


def _flag_assignment(key: str, following: Sequence[str]) -> str | None:
    """What an option means that takes no value, such as `--strict`, `--no-unwrap` or `--fp16`."""
    if is_precision(key):
        return f"dtype={key}"
    if following[:1] in (["true"], ["false"]):
        return None
    flags = [path for path in all_paths() if path.is_flag]
    if completions(key.split("."), flags):
        return f"{key}=true"
    if key.startswith("no_") and completions([key.removeprefix("no_")], flags):
        return f"{key.removeprefix('no_')}=false"
    return None
