"""Finding llama.cpp's programs on PATH, and running them."""

import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from weightsmith.errors import WeightsmithError
from weightsmith.processes import GuardedProcess, ProcessError, describe_exit, last_lines

QUANTIZE = "llama-quantize"
TOKENIZE = "llama-tokenize"
RESULTS = "llama-results"
INSTALL = "Install llama.cpp so that it is on PATH, for example with: conda install -c conda-forge llama.cpp"
# The programs are thin, and these hold the code that decides their results.
_LIBRARIES = ("libllama", "libggml-base")


def can_check() -> bool:
    """Whether both programs that the check runs are installed."""
    return all(shutil.which(name) for name in (TOKENIZE, RESULTS))


def program_files(*names: str) -> dict[str, Path]:
    """The programs that are installed, and llama.cpp's libraries beside them."""
    programs = {}
    for name in names:
        path = shutil.which(name)
        if path:
            programs[name] = Path(path).resolve()
    libraries: dict[str, Path] = {}
    for program in programs.values():
        for folder in (program.parent, program.parent.parent / "lib"):
            for name, file in _libraries_in(folder):
                libraries.setdefault(name, file)
    return programs | libraries


def run(name: str, arguments: Sequence[object], failure: type[WeightsmithError] = WeightsmithError) -> bytes:
    """Run a program, and return what it prints. If it fails, the error has the type `failure`."""
    program = shutil.which(name)
    if program is None:
        raise WeightsmithError(f"this needs {name}. {INSTALL}")
    # LLAMA_* variables stand for options, and could override what the file says.
    environment = {key: value for key, value in os.environ.items() if not key.startswith("LLAMA_")}
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as log:
        command = [program, *map(str, arguments)]
        process = GuardedProcess(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=log, env=environment
        )
        code = process.wait()
        if code:
            message = "\n  ".join([f"{name} {describe_exit(code)}:", *last_lines(log)])
            if code == -signal.SIGTERM:
                # It was stopped from outside, which says nothing about the file.
                raise ProcessError(message, code)
            raise failure(message)
        output.seek(0)
        return output.read()


def _libraries_in(folder: Path) -> Iterator[tuple[str, Path]]:
    for name in _LIBRARIES:
        for file in (f"{name}.so", f"{name}.dylib", f"{name.removeprefix('lib')}.dll"):
            if (folder / file).is_file():
                yield name, (folder / file).resolve()
