"""The two functions that Python programs call."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from weightsmith.engine.results import Result
from weightsmith.errors import WeightsmithError
from weightsmith.schema.source import Source, is_url
from weightsmith.storage.urls import public_url, redact


def load(path: str | os.PathLike[str], weights: str | None = None) -> dict[str, Any]:
    """The state dict in any checkpoint or weights artifact, read without running the file's code.

    `path` may be a URL, whose download is deleted afterwards. `weights` chooses among several state dicts in
    one file, as `source.weights` does. Wrappers' prefixes are removed.
    """
    from weightsmith.engine.sources.opening import local_checkpoint
    from weightsmith.models.torch_interop import to_state_dict
    from weightsmith.transforms.source import load_source

    given = os.fspath(path)
    with local_checkpoint(given) as local:
        try:
            return to_state_dict(load_source(Source(str(local), weights=weights), Path).weights)
        except WeightsmithError as error:
            if not is_url(given):
                raise
            raise WeightsmithError(str(error).replace(str(local), public_url(given))) from None


def build(
    project: str | os.PathLike[str], tasks: Sequence[str] = (), overrides: Sequence[str] = ()
) -> tuple[Result, ...]:
    """Do what `doit --continue TASKS OVERRIDES` does in `project`, and give each artifact's result.

    A mistake that stops the whole build, such as a misspelt key, raises WeightsmithError.
    """
    from weightsmith.recipes.overrides import parse_override

    tasks, overrides = ([given] if isinstance(given, str) else list(given) for given in (tasks, overrides))
    if not (Path(project) / "dodo.py").is_file():
        raise WeightsmithError(f"there is no dodo.py in {project}. Make a project with: weightsmith init")
    if options := [word for word in (*tasks, *overrides) if word.startswith("-") or not word]:
        raise WeightsmithError(f"'{redact(options[0])}' is neither a task nor an override")
    for override in overrides:
        try:
            parse_override(override)
        except WeightsmithError as error:
            raise WeightsmithError(redact(str(error))) from None
    # In a process of its own, because doit changes the working folder and imports dodo.py.
    with tempfile.TemporaryDirectory() as scratch:
        results = Path(scratch, "results.json")
        command = [
            sys.executable,
            "-P",
            "-m",
            "weightsmith.tasks.embedded",
            str(results),
            "run",
            "--continue",
        ]
        done = subprocess.run(
            [*command, *tasks, *overrides],
            cwd=project,
            env={**os.environ, "PYTHONIOENCODING": "utf-8"},
            capture_output=True,
            encoding="utf-8",
            errors="replace",
        )
        found: tuple[Result, ...] = ()
        if results.exists():
            found = msgspec.json.decode(
                results.read_bytes(), type=tuple[Result, ...], dec_hook=lambda _, text: Path(text)
            )
    if done.returncode and not any(result.outcome == "failed" for result in found):
        raise WeightsmithError(redact(done.stderr or done.stdout).strip().removeprefix("ERROR: "))
    return found
