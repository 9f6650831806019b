"""The functions that Python programs and recipes call."""

from __future__ import annotations

import operator
import os
import re
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from weightsmith.engine.results import Result
from weightsmith.errors import WeightsmithError, suggestion
from weightsmith.schema.source import Source, is_url
from weightsmith.storage.urls import public_url, redact

T = TypeVar("T")


def load(path: str | os.PathLike[str], weights: str | None = None) -> dict[str, Any]:
    """The state dict in any checkpoint or weights artifact, read without running the file's code.

    `path` may be a URL, whose download is deleted afterwards. `weights` chooses among several state dicts in
    one file, as `source.weights` does. Wrappers' prefixes are removed, and a tied name that only the header
    records is restored. What would fail a build, such as masks that are not applied, is a UserWarning.
    """
    from weightsmith.engine.sources.opening import local_checkpoint
    from weightsmith.findings import unaccepted_failures
    from weightsmith.models.torch_interop import to_state_dict
    from weightsmith.transforms.source import load_source
    from weightsmith.transforms.ties import with_names

    given = os.fspath(path)
    with local_checkpoint(given) as local:
        try:
            source = load_source(Source(str(local), weights=weights), Path)
            for failure in unaccepted_failures(source.findings(), accept=()):
                warnings.warn(f"{failure} That key is for a recipe, or `weightsmith convert`.", stacklevel=2)
            return to_state_dict(with_names(source.weights, source.stated_ties))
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
    tasks = _as_list(tasks)
    overrides = _as_list(overrides)
    if not (Path(project) / "dodo.py").is_file():
        raise WeightsmithError(f"there is no dodo.py in {project}. Make a project with: weightsmith init")
    _check_arguments(tasks, overrides)
    return run_doit(project, [*tasks, *overrides], is_shown=False)


def set_attributes(model: T, /, *, _new_: bool = False, **values: Any) -> T:
    """Assign to a model's attributes or submodules, by their dotted paths, and return it. For recipes.

    A name that the model doesn't have is taken for a typo, unless `_new_` allows it.
    """
    for path, value in values.items():
        parent, _, name = path.rpartition(".")
        owner = operator.attrgetter(parent)(model) if parent else model
        if not (_new_ or hasattr(owner, name)):
            hint = suggestion(name, [each for each in vars(owner) if not each.startswith("_")])
            raise WeightsmithError(
                f"the {type(owner).__name__} has no '{name}'.{hint} To add it, write `_new_: true`."
            )
        setattr(owner, name, value)
    return model


def run_doit(project: str | os.PathLike[str], arguments: list[str], is_shown: bool) -> tuple[Result, ...]:
    """Run doit in a process of its own, because it changes the working folder and imports dodo.py."""
    with tempfile.TemporaryDirectory() as scratch:
        results_file = Path(scratch, "results.json")
        program = [sys.executable, "-P", "-m", "weightsmith.tasks.embedded", str(results_file)]
        doit = subprocess.run(
            [*program, "run", "--continue", *arguments],
            cwd=project,
            env=None if is_shown else {**os.environ, "PYTHONIOENCODING": "utf-8"},
            capture_output=not is_shown,
            encoding="utf-8",
            errors="replace",
        )
        results = _read_results(results_file)
    if doit.returncode and not is_shown and not any(result.outcome == "failed" for result in results):
        message = doit.stderr or doit.stdout
        if "Traceback" not in message:
            # Warnings may come before the error.
            message = re.split(r"(?m)^error: ", message, maxsplit=1)[-1]
        raise WeightsmithError(redact(message).strip())
    return results


def _as_list(words: Sequence[str]) -> list[str]:
    """A single string counts as one word, not as a sequence of letters."""
    if isinstance(words, str):
        return [words]
    return list(words)


def _check_arguments(tasks: list[str], overrides: list[str]) -> None:
    from weightsmith.recipes.overrides import parse_override

    for word in (*tasks, *overrides):
        if not word or word.startswith("-"):
            raise WeightsmithError(f"'{redact(word)}' is neither a task nor an override")
    for override in overrides:
        try:
            parse_override(override)
        except WeightsmithError as error:
            raise WeightsmithError(redact(str(error))) from None


def _read_results(file: Path) -> tuple[Result, ...]:
    if not file.exists():
        return ()
    return msgspec.json.decode(
        file.read_bytes(), type=tuple[Result, ...], dec_hook=lambda _, text: Path(text)
    )
