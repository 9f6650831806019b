"""weightsmith reproduce DIR [OVERRIDE...] [--project DIR] [--keep DIR] [--hash-seed N] [--json]"""

import argparse
import contextlib
import os
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import msgspec

from weightsmith.engine.project.project import Project, find_root
from weightsmith.errors import WeightsmithError
from weightsmith.release.manifest import json_bytes, release_around
from weightsmith.release.reproduce.rebuild import (
    Rebuilt,
    Reproduction,
    another_hash_seed,
    is_about_toolchains,
)
from weightsmith.release.verify.folder import verify_files
from weightsmith.tasks.embedded import open_project
from weightsmith.text import escape_controls

_GOOD = ("identical", "equivalent")
_TALLIED = {"differs": "different"}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", type=Path, help="a release, such as releases/1.2.0")
    parser.add_argument(
        "overrides", metavar="OVERRIDE", nargs="*", default=[], help="where an input is: net.source.path=FILE"
    )
    parser.add_argument(
        "--project",
        metavar="DIR",
        type=Path,
        help="the sources and code; default: around here, or around DIR",
    )
    parser.add_argument("--keep", metavar="DIR", type=Path, help="build in this new folder, and leave it")
    parser.add_argument("--hash-seed", metavar="N", type=int, help="PYTHONHASHSEED; default: a random one")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def run(arguments: argparse.Namespace) -> int:
    seed = another_hash_seed() if arguments.hash_seed is None else arguments.hash_seed
    if not 0 <= seed < 2**32:
        raise WeightsmithError(f"--hash-seed must be from 0 to {2**32 - 1}")
    verified = verify_files(arguments.folder)
    if verified.problems or verified.release is None:
        problems = "".join(f"\n  {problem}" for problem in verified.problems)
        raise WeightsmithError(
            f"{arguments.folder} is damaged, so there is nothing to compare with:{problems}"
        )
    folder, keep = arguments.folder.resolve(), arguments.keep and arguments.keep.resolve()
    project = _project(arguments.project, folder, list(filter(is_about_toolchains, arguments.overrides)))
    results = []
    with _scratch(keep, project) as scratch:
        reproduction = Reproduction(verified.release, folder, project, scratch, arguments.overrides)
        if not arguments.json:
            print(f"rebuilding {arguments.folder} without a cache, with hash seed {seed}", flush=True)
        for result in reproduction.rebuild(seed):
            results.append(result)
            if not arguments.json:
                print(*map(escape_controls, _lines(result, has_logs=bool(keep))), sep="\n", flush=True)
        documents = reproduction.changed_documents()
    counts = Counter(artifact.verdict for result in results for artifact in result.artifacts)
    is_good = not documents and all(verdict in _GOOD for verdict in counts)
    if arguments.json:
        data = {"reproduced": is_good, "hash_seed": seed, "documents": documents, "models": results}
        print(json_bytes(msgspec.to_builtins(data)).decode(), end="")
    else:
        for name in documents or ():
            print(f"{'differs':10}  {name}  it is not what the artifacts and their inputs give")
        if documents is None:
            print("the report, card and provenance were not compared: Weightsmith or Matplotlib has changed")
        tally = ", ".join(f"{count} {_TALLIED.get(verdict, verdict)}" for verdict, count in counts.items())
        print(f"{'reproduced' if is_good else 'NOT reproduced'}: {tally}")
    return int(not is_good)


def _project(given: Path | None, release: Path, overrides: list[str]) -> Project:
    for start in [given] if given else [Path.cwd(), release]:
        with contextlib.suppress(WeightsmithError):
            if start.is_dir():
                os.chdir(find_root(start))
                break
    else:
        raise WeightsmithError(
            f"reproducing needs the sources and the model's code, and there is no dodo.py in or above "
            f"{given or 'this folder or the release'}. Name the project with --project."
        )
    return open_project(overrides)


@contextlib.contextmanager
def _scratch(keep: Path | None, project: Project) -> Iterator[Path]:
    if keep is None:
        with tempfile.TemporaryDirectory(prefix="weightsmith-") as folder:
            yield Path(folder)
        return
    if keep.exists() and (not keep.is_dir() or any(keep.iterdir())):
        raise WeightsmithError(f"--keep: {keep} is not empty. Name a new folder.")
    if release_around(keep) or keep.is_relative_to(project.artifacts_dir.resolve()):
        raise WeightsmithError(f"--keep: {keep} is inside a release or the project's artifacts")
    keep.mkdir(parents=True, exist_ok=True)
    yield keep


def _lines(result: Rebuilt, has_logs: bool) -> Iterator[str]:
    for artifact in result.artifacts:
        yield f"{artifact.verdict:10}  {artifact.task}"
        yield from (f"{'':14}{line}" for line in artifact.lines if has_logs or not line.startswith("log: "))
    is_good = all(artifact.verdict in _GOOD for artifact in result.artifacts)
    yield from (f"{'note' if is_good else 'because':10}  {result.name}: {each}" for each in result.changes)
    if not is_good:
        yield from (f"{'perhaps':10}  {result.name}: {hint}" for hint in result.hints)
        if not (result.changes or result.hints) and any(
            artifact.verdict == "differs" for artifact in result.artifacts
        ):
            yield (
                f"{'perhaps':10}  {result.name}: the recorded inputs and libraries are the same, so look for "
                "code that loops over a set, or reads the clock or a file that can't be seen"
            )
