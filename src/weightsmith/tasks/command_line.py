"""doit's command line, read again: doit keeps overrides to itself, and creators learn nothing of it."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from doit import get_initial_workdir
from doit.cmd_base import DodoTaskLoader, DoitCmdBase
from doit.cmd_run import Run
from doit.cmdparse import CmdOption, CmdParse, CmdParseError
from doit.doit_cmd import DoitConfig, DoitMain


@dataclass(frozen=True)
class CommandLine:
    command: str = "help"
    # Tasks and targets, and any options of the user's own tasks.
    arguments: list[str] = field(default_factory=list)
    # Every KEY=VALUE, in order.
    assignments: list[str] = field(default_factory=list)
    # The options that were given, under doit's names for them.
    options: dict[str, Any] = field(default_factory=dict)


def read_command_line(argv: Sequence[str]) -> CommandLine:
    """With doit's own parsers and in its order, so that both agree on what is a task."""
    words = list(argv)
    try:
        words = CmdParse([CmdOption(option) for option in DodoTaskLoader.cmd_options]).parse_only(words)[1]
    except CmdParseError:
        words = list(argv)
    assignments = [word for word in words if "=" in word and not word.startswith("-")]
    words = [word for word in words if word not in assignments]
    commands = {command.get_name(): command for command in DoitMain.DOIT_CMDS}
    name = words.pop(0) if words and words[0] in commands else "run"
    known = (*DoitCmdBase.base_options, *DodoTaskLoader.cmd_options, *commands[name].cmd_options)
    parser = CmdParse([CmdOption(option) for option in known])
    try:
        given, arguments = parser.parse_only(
            words, {option.name: [] for option in parser.options if option.type is list}
        )
    except CmdParseError:
        # An option of some plugin. Without knowing the selection, all tasks are made.
        return CommandLine("unknown", [], assignments)
    return CommandLine(name, list(arguments), assignments, dict(given))


def config_files() -> dict[str, Any]:
    """The sections of doit.cfg and pyproject.toml, in the folder where doit was started."""
    config = DoitConfig()
    with contextlib.chdir(get_initial_workdir() or "."):
        config.loads(filter(os.path.exists, ("pyproject.toml", "doit.cfg")))
    return dict(config.as_dict())


def configured(sections: Mapping[str, Any]) -> dict[str, Any]:
    """The options of `run` that these sections set."""
    values = sections.get("GLOBAL", {}) | sections.get("run", {})
    options = (CmdOption(option) for option in Run.cmd_options if option["name"] in values)
    return {option.name: option.str2type(values[option.name]) for option in options}
