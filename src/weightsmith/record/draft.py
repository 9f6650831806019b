"""A recipe before it is written, and its text."""

import itertools
import math
import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from weightsmith.errors import WeightsmithError
from weightsmith.recipes.catalog import plain_name
from weightsmith.scaffold.project_files import RECIPE_MODELINE
from weightsmith.scaffold.yaml_text import quoted
from weightsmith.text import escape_controls

# What the script's process leaves in the scratch folder: a pickle of `Recorded`, or of an error's message.
RESULT_FILE = "recorded.pickle"

_WIDTH = 100
# The order of a recipe's keys. An empty line stands before each group.
_GROUPS = (("source", "load", "model", "prepare"), ("call", "inputs", "dims", "outputs"), ("artifacts",))


class InexpressibleError(WeightsmithError):
    """The script does something that a recipe has no words for."""


@dataclass(frozen=True)
class Interpolation:
    """Text for OmegaConf to resolve, such as `${file:config.json,width}`. Any other text is escaped."""

    text: str


# The value of a key that the user has to fill in. The recipe doesn't build until then.
MISSING = Interpolation("???")


@dataclass(frozen=True)
class Either:
    """The way a person would write a value, and a more literal one for when that doesn't build."""

    plain: Any
    literal: Any


@dataclass(frozen=True)
class Frozen:
    """A value that the script computes from a file, in a way that a recipe can't repeat."""

    value: Any
    file: str
    is_checkpoint: bool


@dataclass(frozen=True)
class Mark:
    """A comment above one of the recipe's keys, which is also shown in the terminal."""

    kind: Literal["TODO", "MISTAKE", "NOTE"]
    key: str
    text: str


@dataclass
class Example:
    """One call, for comparing an artifact with the script's file or with what the script's model gave."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    # The same inputs as the artifact takes them: flat, and by their names in the file.
    tensors: dict[str, Any]
    outputs: list[Any] | None = None


@dataclass
class Artifact:
    name: str
    keys: dict[str, Any]
    # Its `call`, `inputs`, `dims` and `outputs`, or Either of two such mappings.
    signature: Any = None
    # What the script wrote in its place.
    script_file: Path | None = None
    # For a TorchScript file: the method that the script traced.
    script_method: str = "forward"
    examples: list[Example] = field(default_factory=list)
    # Whether the script wrote to its file again after the export.
    is_edited: bool = False


@dataclass
class Draft:
    # `source`, `load`, `model` and `prepare`.
    keys: dict[str, Any]
    # Tells it from the script's other recipes.
    label: str
    artifacts: list[Artifact] = field(default_factory=list)
    marks: list[Mark] = field(default_factory=list)
    # The call that checks weights files if no artifact has a signature.
    signature: Any = None

    def add_artifact(self, name: str, keys: dict[str, Any], file: Path | None = None) -> Artifact:
        """Add one that has the name of the script's `file`. If `name` is taken, it gets another."""
        taken = {each.name for each in self.artifacts}
        numbered = (f"{name}_{number}" for number in itertools.count(2))
        choices = itertools.chain([name, plain_name(file.stem) if file else ""], numbered)
        free_name = next(each for each in choices if each and each not in taken)
        files = {each.keys.get("file") for each in self.artifacts}
        if file and file.name not in files and not file.name.startswith("."):
            keys = {"format": keys["format"], "file": file.name} | keys
        self.artifacts.append(Artifact(free_name, keys, script_file=file))
        return self.artifacts[-1]

    def texts(self, is_literal: bool) -> set[str]:
        """Every text among the recipe's values."""
        return {leaf for leaf in _leaves(recipe_keys(self, is_literal)) if isinstance(leaf, str)}

    @property
    def has_gaps(self) -> bool:
        """Whether it can't be built before the user has filled something in."""
        return not self.artifacts or MISSING in _leaves(recipe_keys(self, is_literal=False))


class Drafts:
    """A script's recipes. Artifacts of the same weights and model share one."""

    def __init__(self, default_source: Any) -> None:
        self._default_source = default_source
        self._drafts: list[Draft] = []

    def with_keys(self, keys: dict[str, Any], label: str, marks: Iterable[Mark]) -> Draft:
        draft = next((each for each in self._drafts if each.keys == keys), None)
        if draft is None:
            draft = Draft(keys, label)
            self._drafts.append(draft)
        draft.marks += marks
        return draft

    def with_source(self, source: Any) -> Draft | None:
        return next((each for each in self._drafts if each.keys["source"] == source), None)

    def first(self) -> Draft:
        """The one that takes the marks about what belongs to none."""
        if self._drafts:
            return self._drafts[0]
        return self.with_keys({"source": self._default_source}, "weights", ())

    def with_content(self) -> list[Draft]:
        """Those that have an artifact, or a mark in the place of one."""
        return [
            each
            for each in self._drafts
            if each.artifacts or any(mark.key == "artifacts" for mark in each.marks)
        ]


@dataclass
class Recorded:
    """All that the script's process hands back."""

    drafts: list[Draft]
    # The samples and the code that the recipes need, by their paths in the project.
    files: dict[str, bytes]
    import_roots: list[str]
    # The .npy files that the script read, and the files that it wrote in ways that aren't watched.
    arrays: list[Path]
    other_files: list[Path]
    # Whether the script ran a simplifier of ONNX graphs.
    has_simplified: bool


def recipe_keys(draft: Draft, is_literal: bool) -> dict[str, Any]:
    """The recipe's data. The first signature is the recipe's, and other artifacts say how theirs differs."""
    signatures = [_chosen(artifact.signature, is_literal) for artifact in draft.artifacts]
    main = next(filter(None, signatures), None) or _chosen(draft.signature, is_literal) or {}
    if "model" not in draft.keys:
        main = {}
    artifacts = {}
    for artifact, signature in zip(draft.artifacts, signatures, strict=True):
        artifacts[artifact.name] = artifact.keys | _differences(signature or main, main)
    keys: dict[str, Any] = _chosen(draft.keys | main | {"artifacts": artifacts or MISSING}, is_literal)
    return keys


def recipe_text(name: str, script: str, keys: dict[str, Any], marks: list[Mark]) -> str:
    lines = [f"# doit {name}", escape_controls(f"# Recorded from {script}.")]
    for group in _GROUPS:
        block = []
        for key in group:
            block += [line for mark in marks if mark.key == key for line in _comment(mark)]
            if key in keys:
                block += _entry_lines(key, keys[key], "", is_open=key in ("inputs", "artifacts"))
        if block:
            lines += ["", *block]
    return RECIPE_MODELINE + "\n".join(lines) + "\n"


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _leaves(item)
    else:
        yield value


def _chosen(value: Any, is_literal: bool) -> Any:
    if isinstance(value, Frozen):
        return _chosen(value.value, is_literal)
    if isinstance(value, Either):
        return _chosen(value.literal if is_literal else value.plain, is_literal)
    if isinstance(value, dict):
        return {key: _chosen(item, is_literal) for key, item in value.items()}
    if isinstance(value, list):
        return [_chosen(item, is_literal) for item in value]
    return value


def _differences(own: dict[str, Any], main: dict[str, Any]) -> dict[str, Any]:
    """The keys that give an artifact its `own` signature, in a recipe that has `main`."""
    keys: dict[str, Any] = {}
    if own.get("call") != main.get("call"):
        keys["call"] = own.get("call", "forward")
    for key in ("inputs", "dims"):
        mine, theirs = own.get(key, {}), main.get(key, {})
        if MISSING in (mine, theirs):
            if mine != theirs:
                keys[key] = mine
            continue
        changed = {name: value for name, value in mine.items() if theirs.get(name) != value}
        if key == "inputs":
            changed = {name: None for name in theirs if name not in mine} | changed
        if changed:
            keys[key] = changed
    if own.get("outputs") != main.get("outputs"):
        keys["outputs"] = own.get("outputs", [])
    return keys


def _comment(mark: Mark) -> list[str]:
    text = escape_controls(f"{mark.kind}: {mark.text}")
    return textwrap.wrap(
        text,
        _WIDTH,
        initial_indent="# ",
        subsequent_indent="#   ",
        break_long_words=False,
        break_on_hyphens=False,
    )


def _entry_lines(key: Any, value: Any, indent: str, is_open: bool = False) -> list[str]:
    """`key: value` on one line if it fits, and otherwise as a block. `is_open` asks for a block."""
    start = f"{indent}{_inline(key)}:"
    if isinstance(value, Interpolation) and ": " not in value.text and " #" not in value.text:
        return [f"{start} {value.text}"]
    line = f"{start} {_inline(value)}"
    if not (value and isinstance(value, dict | list)) or (len(line) <= _WIDTH and not is_open):
        return [line]
    return [start, *_block_lines(value, indent + "  ")]


def _block_lines(value: dict[Any, Any] | list[Any], indent: str) -> list[str]:
    if isinstance(value, dict):
        return [line for key, item in value.items() for line in _entry_lines(key, item, indent)]
    if not any(isinstance(item, dict | list) for item in value) and not any(
        isinstance(item, str) for item in value
    ):
        return textwrap.wrap(_inline(value), _WIDTH, initial_indent=indent, subsequent_indent=indent + " ")
    lines = []
    for item in value:
        line = f"{indent}- {_inline(item)}"
        if len(line) <= _WIDTH or not (item and isinstance(item, dict)):
            lines.append(line)
        else:
            first, *rest = _block_lines(item, indent + "  ")
            lines += [f"{indent}- {first.lstrip()}", *rest]
    return lines


def _inline(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_inline(key)}: {_inline(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_inline, value)) + "]"
    if isinstance(value, Interpolation):
        if "'" in value.text:
            return f'"{value.text}"'
        return f"'{value.text}'"
    if isinstance(value, str):
        return quoted(value)
    if value is None:
        return "null"
    if isinstance(value, float) and not math.isfinite(value):
        return repr(value).replace("inf", ".inf").replace("nan", ".nan")
    return repr(value).lower()
