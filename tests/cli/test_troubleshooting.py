"""Each message that docs/troubleshooting.md quotes is one that a user can get."""

import ast
import re
from functools import cache
from pathlib import Path

import doit
import pytest

import weightsmith
from tests.project import REPOSITORY

PAGE = (REPOSITORY / "docs/troubleshooting.md").read_text(encoding="utf-8")
FIRST_CELLS = re.findall(r"^\| (`.*?`) \|", PAGE, re.MULTILINE)
MESSAGES = [message for cell in FIRST_CELLS for message in re.findall(r"`([^`]+)`", cell)]


def text_of(node):
    """A string's text, with … for each value that is formatted into it."""
    if isinstance(node, ast.JoinedStr):
        return "".join(part.value if isinstance(part, ast.Constant) else "…" for part in node.values)
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""


@pytest.fixture(scope="module")
def sources():
    folders = (Path(package.__file__).parent for package in (weightsmith, doit))
    return [file.read_text(encoding="utf-8") for folder in folders for file in folder.rglob("*.py")]


@cache
def strings_in(source):
    """All but the docstrings."""
    nodes = list(ast.walk(ast.parse(source)))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    return "\n".join(text_of(node) for node in nodes if node not in docstrings)


def is_said(message, sources):
    pattern = ".+".join(map(re.escape, message.split("…")))
    words = re.findall(r"\w+", message)
    likely = (source for source in sources if all(word in source for word in words))
    return any(re.search(pattern, strings_in(source)) for source in likely)


def test_each_quoted_message_is_in_the_source(sources):
    assert len(MESSAGES) > 20
    # The first is Python's own.
    missing = [message for message in MESSAGES if not is_said(message, sources)]
    assert missing == ["No module named 'weightsmith'"]
