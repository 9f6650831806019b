"""What doit says in a project: its errors, with the line that was meant, its help and its exit status."""

import os
import re
import shlex
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from doit.cmd_base import DodoTaskLoader

from weightsmith.errors import WeightsmithError, nearest
from weightsmith.recipes.catalog import DOIT_COMMANDS, WEIGHTSMITH_COMMANDS, recipe_files
from weightsmith.signals import ignore_broken_pipes
from weightsmith.tasks import doit_internals

_HELP = """\
In this project, doit builds the artifacts that recipes/ declares.

  doit                                 build what is stale
  doit net                             only the recipe recipes/net.yaml
  doit net:half                        only its artifact half
  doit -n 4 --continue                 four at a time, going on after a failure
  doit list --all                      list the tasks
  doit report                          write artifacts/report.html
  doit release release.version=1.0.0   assemble releases/1.0.0/

An override, KEY=VALUE, changes a key for one command. The key starts with a
recipe's name, project or release: doit net.artifacts.half.dtype=bfloat16

For status, inspect, convert and the other commands: weightsmith --help
"""
# What make and other tools call doit's options.
_OPTION_SYNONYMS = {"-j": "-n", "--jobs": "-n", "-B": "-a", "--force": "-a", "--keep-going": "--continue"}
# The dodo.py's globals and our task creator, once it has been loaded.
_dodo: list[tuple[Mapping[str, Any], object]] = []
_listeners: list[Callable[[str], None]] = []


class Loader(DodoTaskLoader):  # type: ignore[misc]
    """doit's own loader, which doit.cfg names so that our messages apply before dodo.py is loaded.

    doit reads its options and prints its help without loading dodo.py.
    """

    def __init__(self) -> None:
        super().__init__()
        ignore_broken_pipes()
        install()


@cache
def install() -> None:
    """Have doit word its errors as we do, and begin its help with ours."""
    doit_internals.on_error(_print_error)
    doit_internals.extend_help(_HELP, _task_help)
    doit_internals.count_skipped_tasks_as_failures()
    doit_internals.end_only_the_action_on_exit()


def remember_dodo(namespace: Mapping[str, Any], our_creator: object) -> None:
    """Keep what tells the user's own tasks and variables from mistakes."""
    _dodo[:] = [(namespace, our_creator)]


def copy_mistakes_to(listener: Callable[[str], None]) -> None:
    """Also give `listener` the message of a mistake that ends the command."""
    _listeners.append(listener)


def corrected_line(root: Path, words: Sequence[str]) -> list[str]:
    """The doit command that was meant by these arguments, for which no dodo.py has been loaded."""
    if _asks_for_help(words):
        return _help_line(words)
    return _correct(root, words, lambda word: False)[1]


def _print_error(error: BaseException) -> None:
    from weightsmith.engine.results import failure_log, failure_message

    if isinstance(error, doit_internals.MISTAKES):
        error = WeightsmithError(_explained(str(error)).strip())
        for listener in _listeners:
            listener(failure_message(error))
    print(f"{failure_log(error)}error: {failure_message(error)}", file=sys.stderr)


def _explained(message: str) -> str:
    """The line that was meant, if there is a mistake in the arguments. Otherwise the message stands."""
    try:
        advice = _advice_on(sys.argv[1:])
    except WeightsmithError as error:
        return str(error)
    except doit_internals.MISTAKES:
        # The user's task creators were called again, and theirs is the error in hand.
        advice = None
    return advice or _without_parser_dump(message)


def _without_parser_dump(message: str) -> str:
    """doit follows a wrong option with the repr of all that it has."""
    if match := re.match(r"Error parsing \w+: (.*?) \(parsing options", message):
        return f"{match[1]}. For doit's options, run: doit help run"
    return message


def _advice_on(words: list[str]) -> str | None:
    """The mistakes in doit's arguments and the line to type, or None if none is found there."""
    from weightsmith.tasks.user_tasks import UserTasks

    root = Path(os.path.abspath(_dodo[0][0]["__file__"])).parent if _dodo else Path.cwd()
    if not (root / "recipes").is_dir():
        return None
    line = doit_internals.read_command_line(words)
    user = UserTasks(*_dodo[0], line.arguments, {}) if _dodo else None

    def is_foreign(word: str) -> bool:
        if user is None:
            # Before dodo.py is loaded, any plain word may name a task of the user's.
            return "=" not in word
        return word in user.names or bool(user.makers_of([word])) or user.reads_variable(word)

    if user and user.names.intersection(line.arguments[:-1]):
        # What follows a task of the user's may be its own arguments.
        return None
    first = line.arguments[0] if line.command == "run" and line.arguments else None
    if first and not is_foreign(first) and (advice := _advice_on_first_task(root, words, first)):
        return advice
    if _asks_for_help(words):
        return f"doit takes no such option here.\nRun: {shlex.join(_help_line(words))}"
    if "--dry-run" in words and DOIT_COMMANDS.isdisjoint({*words} - {"run"}):
        return "doit has no dry run. To see what it would build, and why:\nRun: weightsmith status"
    reasons, meant = _correct(root, words, is_foreign)
    if not reasons:
        return None
    return f"{reasons[0]}\nRun: {shlex.join(meant)}"


def _help_line(words: Sequence[str]) -> list[str]:
    """The command for help on the doit command or the task that these arguments start with."""
    if words[0].startswith("-") or "=" in words[0]:
        return ["doit", "help"]
    return ["doit", "help", words[0]]


def _asks_for_help(words: Sequence[str]) -> bool:
    return "-h" in words or "--help" in words


def _advice_on_first_task(root: Path, words: list[str], word: str) -> str | None:
    """For a command of weightsmith or a checkpoint that stands where a task should."""
    from weightsmith.checkpoints.folders import CHECKPOINT_SUFFIXES

    recipes = recipe_files(root)
    if word in recipes:
        return None
    command = word if word in WEIGHTSMITH_COMMANDS else None
    if command is None and not nearest(word, [*recipes, "report", "release"]):
        command = nearest(word, WEIGHTSMITH_COMMANDS, cutoff=0.8)
    if command:
        meant = shlex.join(["weightsmith", command, *words[words.index(word) + 1 :]])
        return f"'{command}' is a command of weightsmith, not of doit.\nRun: {meant}"
    is_artifact = os.path.isfile(f"{os.path.splitext(word)[0]}.manifest.json")
    if word.endswith(CHECKPOINT_SUFFIXES) and os.path.isfile(word) and not is_artifact:
        return (
            f"doit builds recipes, and {word} is a checkpoint. To write a recipe for it:\n"
            f"Run: {shlex.join(['weightsmith', 'init', word])}"
        )
    return None


def _correct(
    root: Path, words: Sequence[str], is_foreign: Callable[[str], bool]
) -> tuple[list[str], list[str]]:
    """A sentence for each mistake, and the whole command that was meant."""
    from weightsmith.engine.project.corrections import correct

    command = next((word for word in words if word in DOIT_COMMANDS), None)
    options = doit_internals.options_of(command or "run")
    reasons = []
    arguments: list[str] = []
    for word in words:
        synonym = re.fullmatch(r"(-[\w-]+?)=?(\d*)", word)
        if synonym and _OPTION_SYNONYMS.get(synonym[1]) in options:
            reasons.append(
                f"doit has no option {synonym[1]}. Its name there is {_OPTION_SYNONYMS[synonym[1]]}."
            )
            arguments += filter(None, [_OPTION_SYNONYMS[synonym[1]], synonym[2]])
        elif word != command:
            arguments.append(word)
    correction = correct(root, arguments, options, is_foreign)
    reasons += correction.reasons
    plain = [word for word in arguments if word.startswith("-") or "=" not in word]
    if plain[: len(correction.options)] != correction.options:
        reasons.append("doit reads no option after a task. Options go before the names of tasks.")
    if command not in (None, "run"):
        return reasons, ["doit", command, *correction.words]
    if correction.implied_task and not correction.tasks:
        correction.tasks.append(correction.implied_task)
    return reasons, ["doit", *correction.words]


def _task_help(task: str) -> str:
    """What `doit help TASK` adds for a recipe or an artifact."""
    recipe, _, artifact = task.partition(":")
    if recipe not in recipe_files(Path.cwd()):
        return ""
    key = f"{recipe}.artifacts.{artifact or 'ARTIFACT'}"
    return (
        f"\n  doit {task}\n      Build it, if it is stale.\n"
        f"  doit {task} {key}.KEY=VALUE\n      Build it with another value for a key.\n"
        f"  weightsmith status {task}\n      Show whether it is stale, and why.\n"
        f"  weightsmith config {recipe} --all\n      Show its keys.\n"
    )
