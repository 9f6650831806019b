"""Which recipes a project has, known from its file names alone, and the rules for names.

The name of a recipe or an artifact also names a task, a folder and a key in overrides.
"""

import os
import re
from collections.abc import Collection
from pathlib import Path

from weightsmith.errors import WeightsmithError

YAML_SUFFIXES = (".yaml", ".yml")
DOIT_COMMANDS = frozenset(
    {
        "clean",
        "dumpdb",
        "forget",
        "help",
        "ignore",
        "info",
        "list",
        "reset-dep",
        "run",
        "strace",
        "tabcompletion",
    }
)
WEIGHTSMITH_COMMANDS = (
    "init", "record", "inspect", "diff", "convert", "formats", "status", "config", "bench", "tune", "verify",
    "reproduce", "cache",
)  # fmt: skip
# What people type for a plain `doit`, from the habits of other tools.
BUILD_WORDS = ("build", "make", "all", "run", "export")
RESERVED = DOIT_COMMANDS | {"project", "release", "report", "profile"}


def plain_name(text: str) -> str:
    """`text` as a valid name: each run of characters that a name can't hold becomes one underscore."""
    return re.sub(r"[^\w-]+", "_", text).strip("_-")


def check_name(name: str, what: str, reserved: Collection[str] = ()) -> None:
    """Refuse an invalid or reserved name. `what` says what it names, such as "a recipe"."""
    if not re.fullmatch(r"\w[\w-]*", name):
        raise WeightsmithError(
            f"'{name}' can't name {what}: names are letters, digits, _ and -, and don't start with -. "
            f"Use '{plain_name(name) or 'model'}'."
        )
    if name in reserved:
        raise WeightsmithError(f"'{name}' can't name {what}: the name is taken. Use '{name}_model'.")


def recipe_files(root: Path) -> dict[str, str]:
    """The path of each file in recipes/, relative to `root`, by the name of its recipe."""
    try:
        names = sorted(os.listdir(root / "recipes"))
    except FileNotFoundError:
        return {}
    files: dict[str, str] = {}
    by_folded_name: dict[str, str] = {}
    for name in names:
        # Editors and archivers leave hidden files beside the real ones.
        if name.startswith((".", "~$", "#")):
            continue
        stem, suffix = os.path.splitext(name)
        file = f"recipes/{name}"
        if suffix not in YAML_SUFFIXES:
            if suffix.lower() in YAML_SUFFIXES or (suffix == ".txt" and stem.endswith(YAML_SUFFIXES)):
                raise WeightsmithError(f"{file}: rename it to {stem.partition('.')[0]}.yaml")
            continue
        try:
            check_name(stem, "a recipe", RESERVED)
        except WeightsmithError as error:
            raise WeightsmithError(f"{file}: {error}") from None
        first = by_folded_name.setdefault(stem.casefold(), file)
        if first != file:
            raise WeightsmithError(f"{first} and {file} have the same name. Remove one.")
        files[stem] = file
    return files


def possible_owners(name: str, stems: Collection[str]) -> list[str]:
    """The files that could declare the recipe `name`: its own, or else families that it may belong to."""
    if name in stems:
        return [name]
    prefixes = [name[:index] for index, character in enumerate(name) if character == "-"]
    return [prefix for prefix in prefixes if prefix in stems]
