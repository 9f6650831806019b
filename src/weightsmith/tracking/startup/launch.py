"""Starts the Python that its arguments name, so that it is tracked whatever its options and PYTHONPATH."""

import os
import re
import sys

HERE = os.path.dirname(os.path.abspath(__file__))
# One argument of Python's: flags, then perhaps an option that takes a value, then perhaps that value.
_OPTIONS = re.compile(r"-([^-cmWX]*)([cmWX]?)(.*)", re.DOTALL)
# These flags keep Python from running our sitecustomize.
_ISOLATING_FLAGS = set("IES")


def with_startup(python_path: str | None) -> str:
    """A PYTHONPATH with this folder first, so that Python runs the sitecustomize in it."""
    folders = [HERE]
    if python_path:
        folders += [folder for folder in python_path.split(os.pathsep) if folder != HERE]
    return os.pathsep.join(folders)


def tracked_arguments(arguments: list[str]) -> list[str]:
    """Python's arguments. If its options keep sitecustomize from running, they run that as the script."""
    options = []
    all_flags = ""
    # "-c" or "-m", or empty for a script.
    mode = ""
    rest = list(arguments)
    while rest and not mode:
        match = _OPTIONS.fullmatch(rest[0])
        if match is None:
            break
        flags, option, value = match.groups()
        if not (flags or option):
            # A long option, or `-` for the standard input.
            return arguments
        del rest[0]
        if value:
            rest.insert(0, value)
        if flags:
            all_flags += flags
            options.append(f"-{flags}")
        if option in ("c", "m"):
            mode = f"-{option}"
        elif option and rest:
            options += [f"-{option}", rest.pop(0)]
    if not rest or _ISOLATING_FLAGS.isdisjoint(all_flags):
        return arguments
    return [*options, os.path.join(HERE, "sitecustomize.py"), mode, *rest]


if __name__ == "__main__":
    os.environ["PYTHONPATH"] = with_startup(os.environ.get("PYTHONPATH"))
    os.execv(sys.argv[1], [sys.argv[1], *tracked_arguments(sys.argv[2:])])
