"""The parsers of the `weightsmith` command. A mistake raises an error, and is printed like any other."""

import argparse
import importlib
from functools import partial
from typing import NoReturn

import weightsmith
from weightsmith.cli.help import COMMANDS, OVERVIEW, epilog
from weightsmith.errors import WeightsmithError


class UsageError(WeightsmithError):
    """The arguments don't fit the command's usage."""


class Parser(argparse.ArgumentParser):
    """A parser whose help fits 80 columns, and shows its examples as they are written."""

    def __init__(self, prog: str, description: str, epilog: str) -> None:
        formatter = partial(argparse.RawDescriptionHelpFormatter, width=79)
        super().__init__(prog, description=description, epilog=epilog, formatter_class=formatter)

    def error(self, message: str) -> NoReturn:
        raise UsageError(message)

    def options(self) -> dict[str, bool]:
        """Each option, and whether it takes a value."""
        return {name: action.nargs != 0 for action in self._actions for name in action.option_strings}

    def read(self, words: list[str]) -> argparse.Namespace:
        """Parse the words. Options may stand anywhere, unless the last words are another program's."""
        if any(action.nargs == argparse.REMAINDER for action in self._actions):
            return self.parse_args(words)
        return self.parse_intermixed_args(words)


def command_parser(name: str) -> Parser:
    """The parser of one command. It imports that command's module."""
    parser = Parser(f"weightsmith {name}", COMMANDS[name].purpose, epilog(name))
    importlib.import_module(f"weightsmith.cli.{name}").configure(parser)
    return parser


def overview_parser() -> Parser:
    """The parser for `--help` and `--version` without a command."""
    commands = "".join(f"\n  {name:11}{texts.purpose}" for name, texts in COMMANDS.items())
    description = f"Make for model weights. To build, run doit.\n\ncommands:{commands}"
    parser = Parser("weightsmith", description, OVERVIEW)
    parser.usage = "%(prog)s [-h] [--version] COMMAND ..."
    parser.add_argument("--version", action="version", version=f"weightsmith {weightsmith.__version__}")
    return parser
