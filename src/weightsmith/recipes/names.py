"""The names of recipes and artifacts, which are also names of tasks, folders and overrides."""

import re
from collections.abc import Collection

from weightsmith.errors import WeightsmithError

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
RESERVED = DOIT_COMMANDS | {"project", "release", "report", "profile"}


def plain_name(text: str) -> str:
    """`text` with each run of other characters as one underscore."""
    return re.sub(r"[^\w-]+", "_", text).strip("_-")


def check_name(name: str, what: str, reserved: Collection[str] = ()) -> None:
    if not re.fullmatch(r"\w[\w-]*", name):
        raise WeightsmithError(
            f"'{name}' can't name {what}: names are letters, digits, _ and -, and don't start with -. "
            f"Use '{plain_name(name) or 'model'}'."
        )
    if name in reserved:
        raise WeightsmithError(f"'{name}' can't name {what}: the name is taken. Use '{name}_model'.")
