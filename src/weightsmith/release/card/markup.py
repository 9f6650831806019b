"""Putting any text into Markdown, so that it stays text."""

import re

from weightsmith.text import escape_controls


def code_span(text: str) -> str:
    """Markdown's inline code, fenced with more backticks than `text` has in a row."""
    fence = fence_for(text, 1)
    if "`" in text:
        text = f" {text} "
    return f"{fence}{escape_controls(text)}{fence}"


def code_block(language: str, code: str) -> list[str]:
    """The lines of a fenced block, which nothing in `code` can end."""
    fence = fence_for(code, 3)
    return [f"{fence}{language}", code.strip("\n"), fence]


def escape_markdown(text: str) -> str:
    """Text for one line of Markdown, in which no character is markup."""
    return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", escape_controls(text))


def fence_for(text: str, shortest: int) -> str:
    """More backticks than stand together anywhere in the text."""
    return "`" * max([shortest, *(len(run) + 1 for run in re.findall("`+", text))])
