"""`--help`, and what `doit help` gives a newcomer."""

import re
import shlex

import pytest

from weightsmith.cli.help import COMMANDS, OVERVIEW
from weightsmith.cli.main import main
from weightsmith.cli.parser import command_parser
from weightsmith.recipes.catalog import WEIGHTSMITH_COMMANDS


def shown(capsys, *words):
    with pytest.raises(SystemExit) as stopped:
        main(words)
    assert stopped.value.code == 0
    return capsys.readouterr().out


@pytest.mark.parametrize("name", COMMANDS)
def test_a_commands_help_fits_and_has_examples_that_parse(name, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    text = shown(capsys, name, "--help")
    assert text == shown(capsys, "help", name)
    assert max(map(len, text.splitlines())) <= 80
    examples = re.findall(rf"^  weightsmith {name}\b(.*)", text, re.MULTILINE)
    assert len(examples) >= 2
    for example in examples:
        command_parser(name).read(shlex.split(example))
    takes_overrides = bool(re.search("OVERRIDE|KEY=VALUE", command_parser(name).format_usage()))
    assert ("An override, KEY=VALUE" in text) == takes_overrides


def test_the_overview_lists_every_command(capsys):
    text = shown(capsys)
    assert text == shown(capsys, "--help") == shown(capsys, "help")
    assert max(map(len, text.splitlines())) <= 80
    assert all(f"\n  {name} " in text for name in COMMANDS)
    for name, words in re.findall(r"^  weightsmith (\w+)((?: \S+)*)", OVERVIEW, re.MULTILINE):
        command_parser(name).read(words.split())


def test_doit_knows_the_same_commands():
    assert tuple(COMMANDS) == WEIGHTSMITH_COMMANDS


def test_doits_help_begins_with_the_project(small):
    for words in (["help"], ["--help"]):
        ours, _, doits = small.doit(*words).output.partition("doit -- automation tool")
        assert "KEY=VALUE" in ours and "doit clean" in doits
        assert max(map(len, ours.splitlines())) <= 80
    assert "doit net:half net.artifacts.half.KEY=VALUE" in small.doit("help", "net:half").output
