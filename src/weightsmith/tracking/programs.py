"""Starting another program so that every Python among its processes is watched."""

import os
import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from weightsmith.tracking.hooks.commands import InputFolder
from weightsmith.tracking.hooks.journal import COMMAND, INPUTS
from weightsmith.tracking.hooks.launches import PYTHON_PROGRAM, shebang_of
from weightsmith.tracking.startup import launch

_SHIMMED = ("python", "python3", *(f"python3.{minor}" for minor in range(9, 16)))


def watched_command(program: Path, arguments: Sequence[str]) -> list[str]:
    """The same command, in a form that lets the hooks in if it is Python with -I, -E or -S."""
    if PYTHON_PROGRAM.fullmatch(program.name):
        return [str(program), *launch.watched_arguments(list(arguments))]
    # pipx, for one, writes `#!/path/to/python -E`.
    words = shebang_of(str(program)).split()
    if len(words) == 2 and PYTHON_PROGRAM.fullmatch(os.path.basename(words[0])):
        return [words[0], *launch.watched_arguments([words[1], str(program), *arguments])]
    return [str(program), *arguments]


def watched_environment(shims: Path, inputs: InputFolder | None) -> dict[str, str]:
    """The worker's environment, which brings the hooks along by PYTHONPATH.

    A shell script may set a PYTHONPATH of its own, so `python` on PATH becomes a script in `shims` that
    mends it.
    """
    environment = {**os.environ, COMMAND: "1"} | ({INPUTS: "\n".join(inputs)} if inputs else {})
    if os.name != "nt":
        shims.mkdir(parents=True, exist_ok=True)
        for name in _SHIMMED:
            if python := shutil.which(name):
                line = shlex.join([sys.executable, "-I", "-S", launch.__file__, os.path.abspath(python)])
                (shims / name).write_text(f'#!/bin/sh\nexec {line} "$@"\n')
                (shims / name).chmod(0o755)
        environment["PATH"] = os.pathsep.join([str(shims), os.environ.get("PATH", os.defpath)])
    return environment
