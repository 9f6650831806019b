"""The user's own card, `release.card`, and how the generated parts are joined to it.

The generated parts are marked. So a release's README.md can be the next release's `release.card`: they are
replaced, and only what a person wrote or changed is kept.
"""

import hashlib
import json
import re
from pathlib import Path
from typing import Any
from urllib.parse import quote

import yaml

from weightsmith.errors import WeightsmithError
from weightsmith.release.manifest import OwnCard
from weightsmith.storage.model_cards import (
    LICENSE_KEYS,
    Card,
    dump_front_matter,
    join_card,
    parse_front_matter,
    split_card,
)

BEGIN = "<!-- weightsmith:begin. Up to weightsmith:end, this is generated for each release. -->"
END = "<!-- weightsmith:end -->"
_BEGIN_LINE = re.compile(r"^<!-- weightsmith:begin\b.*-->[ \t]*$", re.MULTILINE)
_END_LINE = re.compile(rf"^{END}[ \t]*$", re.MULTILINE)
# The whole of a card from before there were marks.
_UNMARKED = re.compile(r"^# Release `.*?the provenance in SLSA's format\.$", re.MULTILINE | re.DOTALL)
# This comment lists the generated keys, each with a digest of its value. It stands in the text, because
# huggingface_hub drops the front matter's comments when it saves a card.
_KEYS_NOTE = "<!-- weightsmith:keys {} -->"
_KEYS_LINE = re.compile(f"^{_KEYS_NOTE.format('(.*)')}", re.MULTILINE)
# A generated key of these says something about the first, so it goes if the user gives that another value.
_DEPENDENT_KEYS = (LICENSE_KEYS, ("base_model", "base_model_relation"))
_LARGEST = 16 * 2**20


def read_own_card(root: Path, name: str) -> OwnCard:
    """Read the file that `release.card` names, without what an earlier release generated in it."""
    path = root / name
    if path.is_dir():
        raise WeightsmithError(f"release.card: {name} is a folder. Name a Markdown file.")
    if not path.is_file():
        from weightsmith.engine.sources.opening import missing_file

        raise missing_file("release.card", name, root)
    try:
        if path.stat().st_size > _LARGEST:
            raise ValueError("it is too large for a card. Name a Markdown file")
        card = _decoded(path.read_bytes())
        before, after = _around_generated_text(card.body)
        return OwnCard(_own_front_matter(card), before.strip("\n"), after.strip("\n"))
    except ValueError as error:
        raise WeightsmithError(f"release.card: {name} can't be used: {error}.") from None


def joined_card(own: OwnCard, metadata: dict[str, Any], text: str) -> str:
    """The user's card with the generated keys that it lacks, and with the generated text."""
    theirs = parse_front_matter(own.front_matter)
    added = {key: value for key, value in metadata.items() if key not in theirs}
    for main_key, *others in _DEPENDENT_KEYS:
        if main_key in theirs and theirs[main_key] != metadata.get(main_key):
            added = {key: value for key, value in added.items() if key not in others}
    generated = dump_front_matter(added)
    marks = " ".join(_mark(key, value) for key, value in parse_front_matter(generated).items())
    parts = (own.before, f"{BEGIN}\n{_KEYS_NOTE.format(marks)}", text, END, own.after)
    body = "\n\n".join(filter(None, parts)) + "\n"
    front_matter = own.front_matter + generated
    return join_card(Card(front_matter, f"\n{body}" if front_matter else body))


def _decoded(content: bytes) -> Card:
    try:
        card = split_card(content, errors="strict")
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8. Save it with that encoding") from None
    if "\0" in card.body:
        raise ValueError("it is not UTF-8 text. Save it with that encoding")
    if not card.front_matter and re.match(r"\s*---[ \t]*\n[\w-]+:", card.body):
        raise ValueError("its front matter has no end. Add a line with --- after the last key")
    return card


def _around_generated_text(body: str) -> tuple[str, str]:
    """The text before the generated sections, and that after them."""
    begin = _BEGIN_LINE.search(body)
    ends = list(_END_LINE.finditer(body))
    if begin and ends and ends[-1].start() > begin.start():
        return body[: begin.start()], body[ends[-1].end() :]
    if begin or ends:
        raise ValueError("it needs both or neither of the lines weightsmith:begin and weightsmith:end")
    if unmarked := _UNMARKED.search(body):
        return body[: unmarked.start()], body[unmarked.end() :]
    return body, ""


def _own_front_matter(card: Card) -> str:
    """The front matter as it was written, less the generated keys that still have their values."""
    text = card.front_matter
    try:
        metadata = parse_front_matter(text)
    except ValueError as error:
        raise ValueError(f"its front matter is not valid YAML: {error}") from None
    marks = {mark for line in _KEYS_LINE.findall(card.body) for mark in line.split()}
    generated = {key for key, value in metadata.items() if _mark(key, value) in marks}
    _require_readable(text)
    if not metadata:
        return ""
    top = yaml.compose(text, yaml.BaseLoader)
    assert isinstance(top, yaml.MappingNode)
    if top.flow_style or top.start_mark.column or re.search(r"^\.\.\.", text, re.MULTILINE):
        # No further keys can follow a mapping that is written in this way.
        loaded = yaml.safe_load(text)
        return dump_front_matter({key: value for key, value in loaded.items() if key not in generated})

    names = [key.value for key, _ in top.value]
    if twice := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"its front matter has the key '{twice[0]}' twice")
    starts = [key.start_mark.index for key, _ in top.value]
    kept = [text[: starts[0]]]
    for name, start, end in zip(names, starts, [*starts[1:], len(text)], strict=True):
        if name not in generated:
            kept.append(text[start:end])
    return "".join(kept)


def _require_readable(front_matter: str) -> None:
    """Raise ValueError unless the Hub's own library reads this front matter."""
    from huggingface_hub import ModelCardData

    try:
        ModelCardData(**yaml.safe_load(front_matter) or {})
    except Exception as error:
        # It raises whatever its code meets in a value of the wrong type.
        problem = " ".join(str(error).partition(". Pass")[0].split())
        raise ValueError(f"huggingface_hub can't read its front matter: {problem}") from None


def _mark(key: str, value: Any) -> str:
    # huggingface_hub may save a list of one as its item.
    items = value if isinstance(value, list) else [value]
    digest = hashlib.sha256(json.dumps(items, sort_keys=True).encode()).hexdigest()
    return f"{quote(key)}={digest[:6]}"
