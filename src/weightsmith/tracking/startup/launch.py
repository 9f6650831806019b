"""Starts the Python that its arguments name, so that it is watched whatever its options and PYTHONPATH."""

import os
import re
import sys

HERE = os.path.dirname(os.path.abspath(__file__))


def with_startup(python_path: str | None) -> str:
    folders = python_path.split(os.pathsep) if python_path else []
    return os.pathsep.join([HERE, *(folder for folder in folders if folder != HERE)])


def watched_arguments(arguments: list[str]) -> list[str]:
    """Python's arguments. If its options keep sitecustomize from running, they run that as the script."""
    options, rest = [], list(arguments)
    way = flags = ""
    while rest and not way and (match := re.fullmatch(r"-([^-cmWX]*)([cmWX]?)(.*)", rest[0], re.DOTALL)):
        letters, last, value = match.groups()
        if not (letters or last):
            return arguments
        flags, rest = flags + letters, [value, *rest[1:]] if value else rest[1:]
        options += [f"-{letters}"] if letters else []
        if last in ("c", "m"):
            way = f"-{last}"
        elif last and rest:
            options += [f"-{last}", rest.pop(0)]
    if not rest or set(flags).isdisjoint("IES"):
        return arguments
    return [*options, os.path.join(HERE, "sitecustomize.py"), way, *rest]


if __name__ == "__main__":
    os.environ["PYTHONPATH"] = with_startup(os.environ.get("PYTHONPATH"))
    os.execv(sys.argv[1], [sys.argv[1], *watched_arguments(sys.argv[2:])])
