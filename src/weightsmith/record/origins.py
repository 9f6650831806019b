"""Where an argument came from: a config file, the checkpoint, or arithmetic on a config's values.

Each variable in the call's source is followed to its assignment. What that leads to counts only if it has
the very value that the call got. Where the trail ends at a mapping, as at what a helper function returned,
that is known by its content.
"""

import ast
import contextlib
import dataclasses
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from weightsmith.checkpoints.checkpoint import Checkpoint
from weightsmith.checkpoints.entries import inside, plain_entry, top_entries, with_references
from weightsmith.checkpoints.tree import holds_tensors, is_module
from weightsmith.errors import WeightsmithError
from weightsmith.recipes.config_files import ConfigFiles
from weightsmith.recipes.data_files import file_value
from weightsmith.recipes.reads import ConfigEnvironment, Reads
from weightsmith.record.draft import Frozen, Interpolation
from weightsmith.record.expressions import MOST_STEPS, UNKNOWN, Assignment, Expression, fields_of, is_lookup
from weightsmith.schema.arithmetic import calculate
from weightsmith.schema.base import RESERVED_ARGUMENTS
from weightsmith.schema.scalars import infer_types
from weightsmith.storage.paths import portable_path
from weightsmith.tracking.hooks.origins import is_user_code

_CONFIG_SUFFIXES = (".json", ".yaml", ".yml", ".toml")
_MOST_CONFIGS = 50
_CONVERSIONS = {"int", "float", "str", "bool", "tuple", "list", "dict", "vars"}
_OPERATORS = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.FloorDiv: "//",
    ast.Div: "/",
    ast.Mod: "%",
    ast.Pow: "**",
}
_PLAIN_KEY = re.compile(r"[\w-]+")
_PLAIN_PATH = re.compile(r"[\w./@+-]+")


@dataclass(frozen=True)
class Place:
    """A value in a config file or in a checkpoint."""

    file: str
    is_checkpoint: bool
    keys: tuple[str, ...]
    value: Any = dataclasses.field(compare=False)

    def child(self, key: Any) -> "Place | None":
        if (
            isinstance(self.value, list | tuple)
            and type(key) is int
            and -len(self.value) <= key < len(self.value)
        ):
            return dataclasses.replace(
                self, keys=(*self.keys, str(key % len(self.value))), value=self.value[key]
            )
        is_key = isinstance(self.value, dict) and isinstance(key, str) and key in self.value
        if is_key and _PLAIN_KEY.fullmatch(key):
            return dataclasses.replace(self, keys=(*self.keys, key), value=self.value[key])
        return None

    def mappings(self) -> Iterator["Place"]:
        """This place and all below it that hold named values."""
        if isinstance(self.value, dict) and self.value:
            yield self
            for child in filter(None, map(self.child, self.value)):
                yield from child.mappings()

    @property
    def settings(self) -> dict[Any, Any]:
        """A mapping's values, without the keys that tell Hydra what to call."""
        return {key: value for key, value in self.value.items() if key not in RESERVED_ARGUMENTS}

    @property
    def written(self) -> Any:
        """How a recipe names it."""
        if self.is_checkpoint:
            return {"_checkpoint_": "/".join(self.keys)}
        if not self.keys:
            return Interpolation(f"${{file:{self.file}}}")
        return Interpolation(f"${{file:{self.file},{'.'.join(self.keys)}}}")


@dataclass(frozen=True)
class Origins:
    """The config files and the checkpoints that a script read."""

    roots: Sequence[Place]
    assignments: Sequence[Assignment]
    # The checkpoint that a recipe can name values in, if it can here.
    source: str = ""

    def with_source(self, checkpoint: Checkpoint | None) -> "Origins":
        return dataclasses.replace(self, source=str(checkpoint.path) if checkpoint else "")

    def written(self, value: Any, expression: Expression | None) -> Any:
        """How a recipe takes this plain value from its origin, or None if it can't."""
        places = [place for place in self._places(expression, value) if agrees(place.value, value)]
        if len(places) == 1 and self._can_name(places[0]):
            is_whole = not isinstance(value, dict) or all(
                self.supplies(places[0], *item, expression) for item in value.items()
            )
            return places[0].written if is_whole else None
        if expression and type(value) in (int, float):
            for text, result in self._arithmetic(expression, MOST_STEPS):
                if agrees(result, value) and "${" in text:
                    return Interpolation(f"${{calc:'{text}'}}")
        return None

    def literal(self, value: Any, expression: Expression | None) -> Any:
        """A value that has no `written` form. If it is computed from a file, it says so."""
        if expression and (place := next(self._places_used(expression, MOST_STEPS), None)):
            return Frozen(value, Path(place.file).name, place.is_checkpoint)
        return value

    def mapping_behind(self, value: Any, expression: Expression | None) -> Place | None:
        """The place that an object's settings were read from. It may have changed some, and added others."""
        fields = fields_of(value) or {}
        mappings = [place for place in self._places(expression, value) if isinstance(place.value, dict)]
        places = [place for place in mappings if place.settings.keys() <= fields.keys()]
        if len(places) == 1 and self._can_name(places[0]) and _likeness(places[0], fields):
            return places[0]
        return None

    def supplies(self, place: Place, key: Any, value: Any, mapping: Expression | None) -> bool:
        """Whether a mapping that was read from `place` still has this value from there."""
        if key not in place.value or not agrees(place.value[key], value):
            return False
        replacement = mapping and self._replacement(mapping, key, value)
        return replacement is None or place.child(key) in self._places(replacement, value)

    def assigned(self, owner: Any, key: Any, value: Any) -> Expression | None:
        """The source that the script's own lines gave to an attribute or item, if that is this value."""
        for each in self.assignments:
            if each.owner is not owner or each.key not in (None, key):
                continue
            expression = each.expression.written_item(key) if each.key is None else each.expression
            if expression is None:
                continue
            if agrees(value, expression.value) or (expression.value is UNKNOWN and each.is_certain):
                return expression
        return None

    def _replacement(self, mapping: Expression, key: Any, value: Any) -> Expression | None:
        return self.assigned(mapping.value, key, value) or mapping.written_item(key)

    def _can_name(self, place: Place) -> bool:
        if place.is_checkpoint:
            return bool(place.keys) and place.file == self.source
        return bool(_PLAIN_PATH.fullmatch(place.file))

    def _places(
        self, expression: Expression | None, value: Any = UNKNOWN, steps: int = MOST_STEPS
    ) -> list[Place]:
        """The places that the expression may stand for."""
        followed: list[Place] = []
        if expression and steps:
            if value is UNKNOWN:
                value = expression.value
            followed = self._follow(expression, value, steps - 1)
        fields = fields_of(value)
        if not fields or (expression and _is_put_together(expression)):
            return followed
        choices = followed or [place for root in self.roots for place in root.mappings()]
        scores = {place: _likeness(place, fields) for place in choices if isinstance(place.value, dict)}
        best = max(scores.values(), default=0)
        return [place for place, score in scores.items() if score == best > 0] or followed

    def _follow(self, expression: Expression, value: Any, steps: int) -> list[Place]:
        def below(owner: ast.expr, key: Any) -> list[Place]:
            if replacement := self._replacement(expression.at(owner), key, value):
                return self._places(replacement, steps=steps)
            children = (place.child(key) for place in self._places(expression.at(owner), steps=steps))
            return [child for child in children if child]

        match expression.node:
            case ast.Attribute(owner, name):
                return below(owner, name)
            case ast.Subscript(owner, index):
                return below(owner, expression.at(index).value)
            case ast.Call(ast.Attribute(owner), [index, *_]) if is_lookup(expression.node):
                return below(owner, expression.at(index).value)
            case ast.Call(ast.Name(name), [argument]) if name in _CONVERSIONS:
                return self._places(expression.at(argument), steps=steps)
            case ast.Call(ast.Attribute(library, "load" | "loads" | "safe_load" | "full_load")):
                is_torch = getattr(expression.at(library).value, "__name__", "") == "torch"
                return [root for root in self.roots if root.is_checkpoint == is_torch]
        if definition := _definition_of(expression):
            return self._places(definition, steps=steps)
        return []

    def _places_used(self, expression: Expression, steps: int) -> Iterator[Place]:
        yield from self._places(expression)
        if steps:
            for each in filter(None, [*expression.operands(), _definition_of(expression)]):
                yield from self._places_used(each, steps - 1)

    def _arithmetic(self, expression: Expression, steps: int) -> Iterator[tuple[str, Any]]:
        """The expression as `calc` takes it, with its value."""
        node, value = expression.node, expression.value
        places = [
            place for place in self._places(expression) if value is UNKNOWN or agrees(place.value, value)
        ]
        if len(places) == 1 and type(places[0].value) in (int, float):
            if not places[0].is_checkpoint and self._can_name(places[0]):
                yield places[0].written.text, places[0].value
        elif isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS and steps:
            left, right = (
                next(self._arithmetic(expression.at(each), steps - 1), None)
                for each in (node.left, node.right)
            )
            if left and right:
                sign = _OPERATORS[type(node.op)]
                texts = [f"({text})" if " " in text else text for text in (left[0], right[0])]
                if sign in ("+", "-"):
                    texts[0] = left[0]
                with contextlib.suppress(ValueError):
                    yield f"{texts[0]} {sign} {texts[1]}", calculate(f"({left[1]}) {sign} ({right[1]})")
        elif type(value) in (int, float) and steps:
            if definition := _definition_of(expression):
                yield from (
                    each for each in self._arithmetic(definition, steps - 1) if agrees(each[1], value)
                )
            if not any(self._places_used(expression, steps)):
                yield str(value), value


def read_origins(files: Iterable[Path], checkpoints: Iterable[Checkpoint], root: Path) -> list[Place]:
    """The checkpoints' data, and that of the files which `${file:…}` can read."""
    configs = [file for file in files if file.suffix.lower() in _CONFIG_SUFFIXES and is_user_code(str(file))]
    reader = ConfigFiles(ConfigEnvironment(root), Reads(), ())
    places = []
    for file in configs[:_MOST_CONFIGS]:
        path = portable_path(file, root)
        with contextlib.suppress(WeightsmithError):
            places.append(Place(path, False, (), infer_types(file_value(reader, path))))
    for checkpoint in checkpoints:
        data = _plain_part({key: with_references(value) for key, value in top_entries(checkpoint).items()})
        places.append(Place(str(checkpoint.path), True, (), data))
    return places


def agrees(stored: Any, value: Any) -> bool:
    """Whether plain data is what `value` holds, in whatever containers."""
    if isinstance(stored, dict):
        fields = fields_of(value)
        return (
            fields is not None
            and fields.keys() == stored.keys()
            and all(agrees(stored[key], fields[key]) for key in stored)
        )
    if isinstance(stored, list | tuple):
        is_sequence = isinstance(value, Sequence) and not isinstance(value, str)
        return is_sequence and len(stored) == len(value) and all(map(agrees, stored, value))
    return isinstance(stored, int | float | str | None) and type(stored) is type(value) and stored == value


def _likeness(place: Place, fields: Mapping[Any, Any]) -> int:
    """How many of the place's values are among the fields, or 0 unless most of them are."""
    count = sum(key in fields and agrees(stored, fields[key]) for key, stored in place.settings.items())
    if count * 2 <= len(place.settings):
        return 0
    return count


def _definition_of(expression: Expression) -> Expression | None:
    """A variable's latest assignment, other than those in branches that gave it another value or none."""
    value = expression.value
    for each in expression.definitions():
        if value is UNKNOWN or each.value is UNKNOWN or each.value is value or agrees(each.value, value):
            return each
    return None


def _is_put_together(expression: Expression) -> bool:
    """Whether the source has this mapping as a literal, so that a config with the same values is chance."""
    return isinstance((_definition_of(expression) or expression).node, ast.Dict | ast.BinOp)


def _plain_part(entries: Mapping[str, Any], depth: int = 3) -> dict[str, Any]:
    """A checkpoint's entries without its tensors."""
    data = {}
    for key, node in entries.items():
        if not holds_tensors(node):
            with contextlib.suppress(WeightsmithError):
                data[key] = plain_entry(node)
        elif depth and not is_module(node) and (inner := _plain_part(inside(node), depth - 1)):
            data[key] = inner
    return data
