"""One use of `record`: run the script, write its recipes, build them, and compare."""

import os
import pickle
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

from weightsmith.api import run_doit
from weightsmith.engine.project.project import Project
from weightsmith.engine.results import Result
from weightsmith.engine.run.temporary import make_temporary, remove_temporary
from weightsmith.errors import WeightsmithError, listing
from weightsmith.recipes.catalog import RESERVED, check_name, plain_name, recipe_files
from weightsmith.record.draft import MISSING, RESULT_FILE, Draft, Mark, Recorded, recipe_keys, recipe_text
from weightsmith.record.review import review
from weightsmith.scaffold.project_files import add_import_roots, make_project, refuse_other_dodo
from weightsmith.scaffold.recipe import recipe_name
from weightsmith.storage.ownership import Owned
from weightsmith.storage.paths import portable_path
from weightsmith.text import escape_controls, table

USAGE = "weightsmith record -- python SCRIPT ARGUMENT..."
_PYTHON = re.compile(r"(python|pypy)[\d.]*w?(\.exe)?", re.IGNORECASE)
# Python's own options that take a value.
_WITH_VALUE = ("-W", "-X", "--check-hash-based-pycs")


class Command(NamedTuple):
    # The interpreter and its options.
    python: list[str]
    # A file, or `-m` and a module, and then the arguments.
    script: list[str]

    @property
    def target(self) -> str:
        return self.script[self.script[0] == "-m"]

    @property
    def stem(self) -> str:
        if self.script[0] == "-m":
            return self.target.removesuffix(".__main__").rpartition(".")[2]
        return Path(self.target).stem


def record(words: Sequence[str], name: str | None, root: Path) -> bool:
    """Returns whether every recipe is complete, builds, and gives what the script gave."""
    command = _parse(words)
    name = _free_name(name, command, root)
    refuse_other_dodo(root)
    _refuse_other_settings(root)
    with ExitStack() as stack:
        scratch = make_temporary(None)
        stack.callback(remove_temporary, scratch, None)
        recorded = _run_script(command, name, scratch)
        # These take seconds to import, which a script that fails shouldn't cost.
        from weightsmith.record.onnx_files import read_onnx_files

        read_onnx_files(recorded, root)
        for draft in recorded.drafts:
            review(draft, root)
        files = _Files(recorded.files, root)
        for file in make_project(root):
            print(f"wrote {file}")
        _add_project_marks(recorded, root)
        verdicts = []
        for draft in recorded.drafts:
            own_name = name
            if draft is not recorded.drafts[0]:
                own_name = recipe_name(f"{name}_{draft.label.lower()}", recipe_files(root))
            verdicts.append(
                _try_draft(draft, own_name, _RecipeFile(draft, own_name, command.target, files, root), root)
            )
    return all(verdicts)


def _parse(words: Sequence[str]) -> Command:
    if not words or not _PYTHON.fullmatch(os.path.basename(words[0])):
        raise WeightsmithError(f"record watches a Python script in its own process. Write: {USAGE}")
    python, rest = [words[0]], list(words[1:])
    while rest and rest[0].startswith("-") and rest[0][:2] not in ("-m", "-c", "-"):
        count = 2 if rest[0] in _WITH_VALUE else 1
        python, rest = [*python, *rest[:count]], rest[count:]
    if rest and rest[0].startswith("-m") and rest[0] != "-m":
        rest[:1] = ["-m", rest[0][2:]]
    if not rest or rest == ["-m"] or rest[0].startswith("-c") or rest[0] == "-":
        raise WeightsmithError(f"record needs the script's file, or -m and its module. Write: {USAGE}")
    if rest[0] != "-m" and not os.path.isfile(rest[0]):
        raise WeightsmithError(f"there is no file {rest[0]}")
    if shutil.which(python[0]) is None:
        raise WeightsmithError(f"there is no program {python[0]}")
    return Command(python, rest)


def _free_name(name: str | None, command: Command, root: Path) -> str:
    if name is None:
        name = plain_name(command.stem) or "model"
        if name in RESERVED:
            name += "_model"
    check_name(name, "a recipe", RESERVED)
    for other, file in recipe_files(root).items():
        if other.casefold() == name.casefold():
            raise WeightsmithError(
                f"{file} exists, and is not replaced. Remove it, or choose another name with --name."
            )
    return name


def _refuse_other_settings(root: Path) -> None:
    """Many repositories have a conf/config.yaml for training. That must show before the script is run."""
    if (root / "dodo.py").exists() or not (root / "conf").is_dir():
        return
    try:
        Project(root)
    except WeightsmithError as error:
        raise WeightsmithError(
            f"{error}\nconf/config.yaml here is not Weightsmith's. Run record from another folder, such as "
            "the one above, and give the script's path from there."
        ) from None


def _run_script(command: Command, name: str, scratch: Path) -> Recorded:
    probe = "import sys, weightsmith; sys.exit(sys.version_info < (3, 11))"
    if subprocess.run([*command.python, "-P", "-c", probe], capture_output=True).returncode:
        raise WeightsmithError(
            f"{command.python[0]} can't import weightsmith. The script and its recipe need one environment, "
            "so install Weightsmith in the script's, and run it from there."
        )
    program = [*command.python, "-P", "-m", "weightsmith.record.script", str(scratch), name]
    status = subprocess.run([*program, *command.script]).returncode
    if status:
        raise WeightsmithError(
            f"{command.target} failed with exit status {status}, so no recipe was written."
        )
    if not (scratch / RESULT_FILE).exists():
        raise WeightsmithError(
            f"{command.target} ended its process by force, as os._exit does, so nothing was recorded."
        )
    result: Recorded | str = pickle.loads((scratch / RESULT_FILE).read_bytes())
    if isinstance(result, str):
        raise WeightsmithError(result)
    return result


class _Files:
    """The samples and the copied code. Each is written once a recipe names it."""

    def __init__(self, contents: dict[str, bytes], root: Path) -> None:
        self._contents = {
            file: content for file, content in contents.items() if not _holds(root / file, content)
        }
        self._written: set[str] = set()
        self._project = Owned(root, lambda file: _holds(root / file, self._contents[file]))
        # The texts in each recipe, as it was last written.
        self._texts: dict[str, set[str]] = {}
        if taken := [file for file in self._contents if os.path.lexists(root / file)]:
            raise WeightsmithError(
                f"the recipe needs {listing(taken, 3)}, and what is there is not replaced. Remove that, or "
                "choose another name with --name."
            )

    def provide(self, recipe: str, texts: set[str]) -> None:
        """Write what the recipes name now, and remove what only an earlier attempt named."""
        self._texts[recipe] = texts
        named = set().union(*self._texts.values())
        wanted = {file for file in self._contents if file in named or file.endswith(".py")}
        self._project.remove(self._written - wanted)
        for file in sorted(wanted - self._written):
            self._project.write(file, self._contents[file])
            print(f"wrote {file}")
        self._written = wanted


def _holds(path: Path, content: bytes) -> bool:
    return path.is_file() and path.read_bytes() == content


def _add_project_marks(recorded: Recorded, root: Path) -> None:
    with_code = [draft for draft in recorded.drafts if "model" in draft.keys]
    known = {os.path.normpath(each) for each in Project(root).settings.project.code}
    lacking = [each for each in recorded.import_roots if os.path.normpath(each) not in known]
    if with_code and lacking and add_import_roots(root, recorded.import_roots):
        print(f"added {listing(lacking)} to project.code in conf/config.yaml")
    elif lacking:
        text = f"the script imports from {listing(lacking)}. Add that to project.code in conf/config.yaml."
        for draft in with_code:
            draft.marks.append(Mark("NOTE", "model", text))
    if recorded.other_files:
        files = listing([portable_path(file, root) for file in recorded.other_files], 3)
        text = f"the script also wrote {files}, in a way that is not recorded."
        recorded.drafts[0].marks.append(Mark("NOTE", "artifacts", text))


class _RecipeFile:
    """A recipe that this command has written, and so may write again for as long as nobody else has."""

    def __init__(self, draft: Draft, name: str, script: str, files: _Files, root: Path) -> None:
        self.path = f"recipes/{name}.yaml"
        self._text = partial(recipe_text, name, script)
        self._draft = draft
        self._files = files
        self._written = b""
        self.is_literal = False
        self._project = Owned(root, lambda file: _holds(root / file, self._written))

    def write(self, is_literal: bool, marks: Sequence[Mark] = ()) -> None:
        text = self._text(recipe_keys(self._draft, is_literal), [*self._draft.marks, *marks]).encode()
        self._files.provide(self.path, self._draft.texts(is_literal))
        self._project.write(self.path, text)
        self._written = text
        self.is_literal = is_literal


def _try_draft(draft: Draft, name: str, recipe: _RecipeFile, root: Path) -> bool:
    """Write the recipe, build it and compare. Returns whether all is well."""
    recipe.write(is_literal=False)
    print(f"wrote {recipe.path}")
    outcome = _Outcome([], [], 0)
    if not draft.has_gaps:
        outcome = _build_best(draft, name, recipe, root)
    if outcome.is_another_model and not _has_mistake(draft):
        _withdraw(draft, name, recipe, outcome, root)
    for line in table(outcome.rows, indent=""):
        print(escape_controls(line))
    for mark in draft.marks:
        print(escape_controls(f"{mark.kind.lower():<9} {name}  {mark.text}"))
    is_finished = not draft.has_gaps and all(mark.kind != "TODO" for mark in draft.marks)
    if not is_finished:
        print(f"Next: finish the marked lines in {recipe.path}, and run: doit {name}")
    return is_finished and not outcome.faults


def _has_mistake(draft: Draft) -> bool:
    """Whether the script's model is known to be wrong, so that the artifacts should differ from its files."""
    return any(mark.kind == "MISTAKE" and mark.key != "artifacts" for mark in draft.marks)


def _withdraw(draft: Draft, name: str, recipe: _RecipeFile, outcome: "_Outcome", root: Path) -> None:
    """Remove what was built, and leave a gap, since a later build would call the wrong model ok."""
    subprocess.run(
        [sys.executable, "-P", "-m", "doit", "clean", name], cwd=root, capture_output=True, check=True
    )
    draft.keys["prepare"] = [*draft.keys.get("prepare", ()), MISSING]
    text = (
        "the script's outputs are not this model's, for a reason that was not seen, such as a patched class. "
        "Name the step that is missing here, or remove the gap if it is the script that is wrong."
    )
    draft.marks.append(Mark("TODO", "prepare", text))
    recipe.write(is_literal=recipe.is_literal, marks=outcome.marks)


def _build_best(draft: Draft, name: str, recipe: _RecipeFile, root: Path) -> "_Outcome":
    """Build the recipe. If that goes badly for no known reason, the more literal one gets its turn."""
    outcome = _build(draft, name, root)
    if not outcome.faults or _has_mistake(draft) or recipe_keys(draft, True) == recipe_keys(draft, False):
        recipe.write(is_literal=False, marks=outcome.marks)
        return outcome
    print(f"trying {recipe.path} again, with the sizes and the types just as the script has them")
    recipe.write(is_literal=True)
    literal = _build(draft, name, root)
    if literal.faults < outcome.faults:
        plain, exact = (recipe_keys(draft, is_literal).get("inputs") for is_literal in (False, True))
        if plain != exact:
            text = "the sizes are fixed, since the recipe was not right with dynamic ones."
            draft.marks.append(Mark("NOTE", "inputs", text))
        recipe.write(is_literal=True, marks=literal.marks)
        return literal
    recipe.write(is_literal=False, marks=outcome.marks)
    _build(draft, name, root, is_shown=False)
    return outcome


class _Outcome(NamedTuple):
    # For the terminal: each artifact's verdict, task and details.
    rows: list[tuple[str, ...]]
    marks: list[Mark]
    # How many artifacts failed or differ.
    faults: int
    is_another_model: bool = False


def _build(draft: Draft, name: str, root: Path, is_shown: bool = True) -> _Outcome:
    from weightsmith.record.compare import compare

    sys.stdout.flush()
    results: dict[str, Result] = {each.task: each for each in run_doit(root, [name], is_shown)}
    source = draft.keys["source"]
    is_folded = isinstance(source, dict) and "fold" in source
    rows: list[tuple[str, ...]] = []
    marks = []
    faults = 0
    is_another_model = False
    for artifact in draft.artifacts:
        task = f"{name}:{artifact.name}"
        result = results.get(task)
        if result is None or result.outcome == "failed":
            faults += 1
            marks.append(
                Mark("TODO", "artifacts", f"{artifact.name} failed to build. `doit {task}` says why.")
            )
            continue
        file = next(
            (each for each in result.files if each.name == artifact.keys.get("file")), result.files[0]
        )
        comparison = compare(artifact, file, is_folded)
        if comparison is None:
            continue
        counterpart = "the script's model"
        if artifact.script_file and ("file" in artifact.keys or artifact.script_file.is_relative_to(root)):
            counterpart = portable_path(artifact.script_file, root)
        text = "; ".join([comparison.text, *comparison.remarks])
        is_another_model |= comparison.is_another_model
        if comparison.verdict == "differs" and artifact.is_edited:
            text += "; the script edits the file after the export"
        rows.append((f"{comparison.verdict:<8}", task, f"{counterpart}: {text}"))
        if comparison.verdict == "differs":
            faults += 1
            marks.append(Mark("TODO", "artifacts", f"{artifact.name} differs from {counterpart}: {text}."))
        elif comparison.remarks:
            text = f"{artifact.name} is unlike {counterpart} in that {'; '.join(comparison.remarks)}."
            marks.append(Mark("NOTE", "artifacts", text))
    return _Outcome(rows, marks, faults, is_another_model)
