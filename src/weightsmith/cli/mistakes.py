"""The line that was meant, for a `weightsmith` command that has been refused."""

import contextlib
import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from weightsmith.checkpoints.folders import CHECKPOINT_SUFFIXES
from weightsmith.cli.help import COMMANDS
from weightsmith.cli.parser import Parser, UsageError, command_parser
from weightsmith.engine.convert_arguments import conversion_job, convert_keys
from weightsmith.engine.project.corrections import correct
from weightsmith.engine.project.project import Project, find_root
from weightsmith.errors import WeightsmithError, nearest
from weightsmith.recipes.catalog import BUILD_WORDS, DOIT_COMMANDS, recipe_files
from weightsmith.recipes.options_as_keys import Argument, all_paths, read_arguments
from weightsmith.schema.key_paths import completions, open_completions

_DOIT_WORDS = (*sorted(DOIT_COMMANDS), "report", "release")
# What other tools call our commands.
_SYNONYMS = {
    "new": "init",
    "show": "inspect",
    "compare": "diff",
    "benchmark": "bench",
    "check": "verify",
    "version": "--version",
}
# The commands whose plain words name tasks.
_TAKE_TASKS = ("status", "config", "bench", "tune")
_WRITE_A_RECIPE = ("init", "record")


def unknown_command(words: Sequence[str]) -> WeightsmithError:
    """The error for a first word that is no command."""
    word, rest = words[0], list(words[1:])
    root = _project_root()
    problem = f"weightsmith has no command '{word}'."
    if word.startswith("-"):
        key = (next(read_arguments(words, {})).assignment or word).partition("=")[0]
        if completions(key.split("."), all_paths()):
            return _use_doit(f"weightsmith has no option {word}, which sets a key.", root, words)
        return WeightsmithError(f"there is no option {word} before a command. Run: weightsmith --help")
    if "=" in word or (root and word.partition(":")[0] in recipe_files(root)):
        return _use_doit(problem, root, words)
    if os.path.isfile(word):
        return WeightsmithError(f"{problem} To see what it holds:\n{_run('inspect', word)}")
    places = completions([word], all_paths())
    if places and word not in (*_SYNONYMS, *_DOIT_WORDS):
        return WeightsmithError(
            f"{problem} It is a key, {'.'.join(places[0])}. Write it in the project, and run doit."
        )
    meant = nearest(word, [*COMMANDS, *_SYNONYMS, *BUILD_WORDS, *_DOIT_WORDS], cutoff=0.7)
    if meant is None:
        return WeightsmithError(f"{problem} Choose from: {', '.join(COMMANDS)}. To build, run doit.")
    if meant in BUILD_WORDS:
        return _use_doit(problem, root, rest)
    if meant in _DOIT_WORDS:
        return _use_doit(problem, root, [meant, *rest])
    command = _SYNONYMS.get(meant, meant)
    return WeightsmithError(f"{problem} Did you mean '{command}'?\n{_run(command, *rest)}")


def explained(error: WeightsmithError, command: str, words: Sequence[str]) -> WeightsmithError:
    """The error to show for a command's own: the line that was meant, if the mistake is in its arguments."""
    parser = command_parser(command)
    is_usage = isinstance(error, UsageError)
    try:
        advice = _path_advice(str(error), command, words) or _advice(parser, command, words, is_usage)
    except WeightsmithError as better:
        return better
    if advice:
        return WeightsmithError(advice)
    if is_usage:
        examples = "\n  ".join(["examples:", *COMMANDS[command].examples])
        return WeightsmithError(f"{error}\n{parser.format_usage()}{examples}")
    return error


def _advice(parser: Parser, command: str, words: Sequence[str], is_usage: bool) -> str | None:
    options = parser.options()
    if command == "record":
        words = words[: words.index("--")] if "--" in words else ()
    for word in words:
        if is_usage and (option := _option_meant(word, options)):
            return f"'{word}' is written {option}.\n{_run(command, *_replaced(words, word, option))}"
    arguments = list(read_arguments(words, options))
    root = _project_root()
    if command == "convert":
        if advice := _convert_advice(arguments):
            return advice
    elif COMMANDS[command].overrides and root:
        correction = correct(
            root, words, options, lambda word: "=" not in word and command not in _TAKE_TASKS
        )
        needs_task = command in _TAKE_TASKS and not correction.tasks
        if needs_task and correction.implied_task in recipe_files(root):
            correction.tasks.append(correction.implied_task)
        if correction.reasons:
            return f"{correction.reasons[0]}\n{_run(command, *correction.words)}"
    for argument in arguments:
        is_override = "=" in argument.words[0] and not argument.is_option
        if is_usage and (argument.assignment or (is_override and not COMMANDS[command].overrides)):
            return _advice_on_a_key(command, argument, root)
    return None


def _path_advice(message: str, command: str, words: Sequence[str]) -> str | None:
    """For a path that doesn't exist, and is a task, a release's version, a typo or a model on the Hub."""
    for word in words:
        is_missing = message.removesuffix(".") in (f"{word} does not exist", f"there is no folder {word}")
        if is_missing and (meant := _path_meant(word)):
            line = _run(command, *_replaced(words, word, meant))
            return f"{message.removesuffix('.')}. Did you mean '{meant}'?\n{line}"
    return None


def _path_meant(word: str) -> str | None:
    path = Path(word)
    if root := _project_root():
        with contextlib.suppress(WeightsmithError):
            project = Project(root)
            found = [root / project.settings.release.dir / word]
            if ":" in word:
                jobs = [recipe.plans[name].job for recipe, name in project.matching(word)]
                found = [project.artifacts_dir / job.recipe / job.file for job in jobs]
            if found and found[0].exists():
                return os.path.relpath(found[0])
    if not os.path.isdir(path.parent):
        is_repository = re.fullmatch(r"\w[\w-]*/\w[\w.-]*", word) and not word.endswith(CHECKPOINT_SUFFIXES)
        return f"hf://{word}" if is_repository else None
    with contextlib.suppress(OSError):
        match = nearest(path.name, os.listdir(path.parent), cutoff=0.8)
        if match and match != path.name:
            return str(path.with_name(match))
    return None


def _replaced(words: Sequence[str], old: str, new: str) -> list[str]:
    return [new if word == old else word for word in words]


def _option_meant(word: str, options: dict[str, bool]) -> str | None:
    """The command's own option, for a misspelling of it or for `weights=ema` in place of `--weights=ema`."""
    name, equals, value = word.partition("=")
    if equals and options.get(f"--{name}"):
        return f"--{word}"
    if not name.startswith("--") or any(option.startswith(name) for option in options):
        return None
    if match := nearest(name, options, cutoff=0.85):
        return f"{match}{equals}{value}"
    return None


def _convert_advice(arguments: Sequence[Argument]) -> str | None:
    options: list[str] = []
    paths: list[str] = []
    settings: list[str] = []
    reasons = []
    for argument in arguments:
        word = argument.words[0]
        if argument.is_option:
            options += argument.words
        elif argument.name in ("-i", "-o", "--input", "--output", "--out"):
            reasons.append(f"there is no option {argument.name}: SRC and DST come first, in that order.")
            if argument.assignment:
                paths.append(argument.assignment.partition("=")[2])
        elif argument.assignment or (len(paths) >= 2 and not word.startswith("-")):
            text = argument.assignment or word
            meant = convert_keys(text)
            if meant is None and argument.assignment:
                return None
            settings.append(meant or text)
            if argument.assignment:
                reasons.append(f"there is no option {argument.name}. A key is set as KEY=VALUE.")
            elif meant not in (None, text):
                reasons.append(f"'{text}' is written {meant}.")
        else:
            paths.append(word)
    if not reasons or len(paths) != 2:
        return None
    # This raises if a value is wrong too.
    conversion_job(paths[0], Path(paths[1]), settings)
    return f"{reasons[0]}\n{_run('convert', *paths, *settings, *options)}"


def _advice_on_a_key(command: str, argument: Argument, root: Path | None) -> str | None:
    """For a recipe's key or a setting that is given to a command which doesn't take it."""
    text = argument.assignment or argument.words[0]
    key, _, value = text.partition("=")
    places = completions(key.split("."), all_paths()) or open_completions(key.split("."), all_paths())
    recipes = recipe_files(root) if root else {}
    if not places and key.partition(".")[0] not in recipes:
        return None
    problem = f"{command} takes no {argument.name}. That is a key of a project, which doit takes."
    if root and recipes and command not in _WRITE_A_RECIPE:
        return f"{problem}\nRun: {shlex.join(_doit_line(root, [text]))}"
    override = shlex.quote(f"{'.'.join(places[0])}={value}" if places else text)
    if command in _WRITE_A_RECIPE:
        return f"{problem} Run {command} without it, and then: doit {override}"
    return f"{problem} Run `weightsmith init CHECKPOINT`, and then: doit {override}"


def _use_doit(problem: str, root: Path | None, words: Sequence[str]) -> WeightsmithError:
    if root is None:
        return WeightsmithError(
            f"{problem} doit does that, in a project. There is none here, so first run: "
            f"weightsmith init CHECKPOINT\nThen run: {shlex.join(['doit', *words])}"
        )
    return WeightsmithError(f"{problem} doit does that.\nRun: {shlex.join(_doit_line(root, words))}")


def _doit_line(root: Path, words: Sequence[str]) -> list[str]:
    from weightsmith.tasks.messages import corrected_line

    line = corrected_line(root, words)
    if root != Path.cwd():
        # This makes doit look for dodo.py in the folders above.
        line.insert(1, "-k")
    return line


def _run(*words: str) -> str:
    return f"Run: {shlex.join(['weightsmith', *words])}"


def _project_root() -> Path | None:
    try:
        return find_root(Path.cwd())
    except WeightsmithError:
        return None
