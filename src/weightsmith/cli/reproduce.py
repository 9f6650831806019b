"""`weightsmith reproduce`: build a release afresh, and compare the bytes."""

import argparse
import contextlib
import os
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from weightsmith.engine.project.project import Project, find_root
from weightsmith.errors import WeightsmithError
from weightsmith.release.manifest import Release, json_bytes, release_around
from weightsmith.release.reproduce.plans import is_about_the_machine
from weightsmith.release.reproduce.rebuild import RebuiltRecipe, Reproduction, another_hash_seed
from weightsmith.release.verify.folder import verify_files
from weightsmith.storage.ownership import STATE_FOLDER
from weightsmith.tasks.embedded import open_project
from weightsmith.text import escape_controls

_GOOD_VERDICTS = ("identical", "equivalent")
# How a verdict is written after a count, where that is another word.
_COUNTED_AS = {"differs": "different"}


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
    """Rebuild the release and print the verdicts. Returns 1 unless all of it was reproduced."""
    seed = arguments.hash_seed
    if seed is None:
        seed = another_hash_seed()
    if not 0 <= seed < 2**32:
        raise WeightsmithError(f"--hash-seed must be from 0 to {2**32 - 1}")
    release = _verified_release(arguments.folder)
    # Resolved first, because opening the project changes the working directory.
    folder = arguments.folder.resolve()
    keep = arguments.keep.resolve() if arguments.keep else None
    os.chdir(_project_root(arguments.project, folder))
    project = open_project([text for text in arguments.overrides if is_about_the_machine(text)])

    results = []
    with _scratch_folder(keep, project) as scratch:
        reproduction = Reproduction(release, folder, project, scratch, arguments.overrides)
        if not arguments.json:
            print(f"rebuilding {arguments.folder} without a cache, with hash seed {seed}", flush=True)
        for result in reproduction.rebuild(seed):
            results.append(result)
            if not arguments.json:
                lines = _recipe_lines(result, has_logs=keep is not None)
                print(*map(escape_controls, lines), sep="\n", flush=True)
        changed_documents = reproduction.changed_documents()

    is_reproduced = not changed_documents and all(_is_reproduced(result) for result in results)
    if arguments.json:
        data = {
            "reproduced": is_reproduced,
            "hash_seed": seed,
            "documents": changed_documents,
            "models": results,
        }
        print(json_bytes(data).decode(), end="")
    else:
        _print_summary(results, changed_documents, is_reproduced)
    return int(not is_reproduced)


def _verified_release(folder: Path) -> Release:
    verified = verify_files(folder)
    if verified.problems or verified.release is None:
        problems = "".join(f"\n  {problem}" for problem in verified.problems)
        raise WeightsmithError(f"{folder} is damaged, so there is nothing to compare with:{problems}")
    return verified.release


def _project_root(given: Path | None, release: Path) -> Path:
    """The project around --project, or else around the working directory or the release."""
    starts = [given] if given else [Path.cwd(), release]
    for start in starts:
        if start.is_dir():
            with contextlib.suppress(WeightsmithError):
                return find_root(start)
    raise WeightsmithError(
        f"reproducing needs the sources and the model's code, and there is no dodo.py in or above "
        f"{given or 'this folder or the release'}. Name the project with --project."
    )


@contextlib.contextmanager
def _scratch_folder(keep: Path | None, project: Project) -> Iterator[Path]:
    """The empty folder to build in: that of --keep, or else a temporary one."""
    if keep is None:
        with tempfile.TemporaryDirectory(prefix="weightsmith-") as folder:
            yield Path(folder)
        return
    if keep.exists() and (not keep.is_dir() or any(keep.iterdir())):
        raise WeightsmithError(f"--keep: {keep} is not empty. Name a new folder.")
    if release_around(keep) or keep.is_relative_to(project.artifacts_dir.resolve()):
        raise WeightsmithError(f"--keep: {keep} is inside a release or the project's artifacts")
    for name in ("recipes", "conf", STATE_FOLDER):
        if keep.is_relative_to((project.root / name).resolve()):
            raise WeightsmithError(f"--keep: {keep} is inside {name}, which Weightsmith uses itself")
    keep.mkdir(parents=True, exist_ok=True)
    yield keep


def _is_reproduced(result: RebuiltRecipe) -> bool:
    return all(artifact.verdict in _GOOD_VERDICTS for artifact in result.artifacts)


def _recipe_lines(result: RebuiltRecipe, has_logs: bool) -> list[str]:
    """Each artifact's verdict, and then what has changed and what else could explain a difference."""
    lines = []
    for artifact in result.artifacts:
        lines.append(f"{artifact.verdict:10}  {artifact.task}")
        lines += [f"{'':14}{line}" for line in artifact.lines if has_logs or not line.startswith("log: ")]

    def labelled(label: str, texts: list[str]) -> list[str]:
        return [f"{label:10}  {result.name}: {text}" for text in texts]

    if _is_reproduced(result):
        return lines + labelled("note", result.changes)
    hints = result.hints
    has_difference = any(artifact.verdict == "differs" for artifact in result.artifacts)
    if has_difference and not result.changes and not hints:
        hints = [
            "the recorded inputs and libraries are the same, so look for code that loops over a set, or "
            "reads the clock or a file that can't be seen"
        ]
    return lines + labelled("because", result.changes) + labelled("perhaps", hints)


def _print_summary(
    results: list[RebuiltRecipe], changed_documents: list[str] | None, is_reproduced: bool
) -> None:
    if changed_documents is None:
        print("the report, card and provenance were not compared: Weightsmith or Matplotlib has changed")
    else:
        for name in changed_documents:
            print(f"{'differs':10}  {name}  it is not what the artifacts and their inputs give")
    counts = Counter(artifact.verdict for result in results for artifact in result.artifacts)
    tally = ", ".join(f"{count} {_COUNTED_AS.get(verdict, verdict)}" for verdict, count in counts.items())
    if is_reproduced:
        print(f"reproduced: {tally}")
    else:
        print(f"NOT reproduced: {tally}")
