"""Starts a command so that every Python among its processes is tracked."""

import os
import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from weightsmith.tracking.hooks.commands import PYTHON_PROGRAM, InputFolder, shebang_of
from weightsmith.tracking.hooks.journal import COMMAND, INPUTS
from weightsmith.tracking.startup import launch

_PYTHON_NAMES = ("python", "python3", *(f"python3.{minor}" for minor in range(9, 16)))


def tracked_command(program: Path, arguments: Sequence[str]) -> list[str]:
    """The same command, in a form that installs the hooks even if it is Python with -I, -E or -S."""
    if PYTHON_PROGRAM.fullmatch(program.name):
        return [str(program), *launch.tracked_arguments(list(arguments))]
    # pipx, for one, writes `#!/path/to/python -E`.
    shebang = shebang_of(str(program)).split()
    if len(shebang) == 2 and PYTHON_PROGRAM.fullmatch(os.path.basename(shebang[0])):
        python, option = shebang
        return [python, *launch.tracked_arguments([option, str(program), *arguments])]
    return [str(program), *arguments]


def tracked_environment(shims: Path, inputs: InputFolder | None) -> dict[str, str]:
    """The environment for a command. It is the worker's, whose PYTHONPATH brings the hooks along.

    A shell script may set a PYTHONPATH of its own, so `python` on PATH becomes a script in the folder
    `shims` that puts the hooks back.
    """
    environment = {**os.environ, COMMAND: "1"}
    if inputs:
        environment[INPUTS] = "\n".join(inputs)
    if os.name != "nt":
        _write_shims(shims)
        environment["PATH"] = os.pathsep.join([str(shims), os.environ.get("PATH", os.defpath)])
    return environment


def _write_shims(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name in _PYTHON_NAMES:
        if python := shutil.which(name):
            command = shlex.join([sys.executable, "-I", "-S", launch.__file__, os.path.abspath(python)])
            shim = folder / name
            shim.write_bytes(os.fsencode(f'#!/bin/sh\nexec {command} "$@"\n'))
            shim.chmod(0o755)
