"""llama.cpp's programs, as PATH has them."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from weightsmith.errors import WeightsmithError
from weightsmith.processes import GuardedProcess, describe_exit, last_lines

QUANTIZE, TOKENIZE, RESULTS = "llama-quantize", "llama-tokenize", "llama-results"
INSTALL = "Install llama.cpp so that it is on PATH, for example with: conda install -c conda-forge llama.cpp"
# The programs are thin, and these hold the code that decides their results.
_LIBRARIES = ("libllama", "libggml-base")


def can_check() -> bool:
    return all(shutil.which(name) for name in (TOKENIZE, RESULTS))


def program_files(*names: str) -> dict[str, Path]:
    """The programs that are installed, and llama.cpp's libraries beside them."""
    found = {name: Path(path).resolve() for name in names if (path := shutil.which(name))}
    for folder in [each for path in found.values() for each in (path.parent, path.parent.parent / "lib")]:
        for name in _LIBRARIES:
            for file in (f"{name}.so", f"{name}.dylib", f"{name.removeprefix('lib')}.dll"):
                if (folder / file).is_file():
                    found.setdefault(name, (folder / file).resolve())
    return found


def run(name: str, arguments: Sequence[object], failure: type[WeightsmithError] = WeightsmithError) -> bytes:
    """What the program prints."""
    if (program := shutil.which(name)) is None:
        raise WeightsmithError(f"this needs {name}. {INSTALL}")
    # These stand for options, and could override what the file says.
    environment = {key: value for key, value in os.environ.items() if not key.startswith("LLAMA_")}
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as log:
        command = [program, *map(str, arguments)]
        process = GuardedProcess(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=log, env=environment
        )
        if code := process.wait():
            raise failure("\n  ".join([f"{name} {describe_exit(code)}:", *last_lines(log)]))
        output.seek(0)
        return output.read()
