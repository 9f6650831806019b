"""Rewrites what follows from the code: the editors' schemas, and the tables of docs/reference/keys.md.

Run `python -m scripts.refresh_generated` after changing a key or a command. A test fails until you do.
"""

import argparse
import importlib
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from msgspec import inspect as types

from weightsmith.cli.main import COMMANDS
from weightsmith.formats.registry import BUILT_IN, format_class
from weightsmith.models.kinds import registry as kinds
from weightsmith.recipes.recipe import RecipeKeys
from weightsmith.scaffold.project_files import schema_files
from weightsmith.schema.artifact import ArtifactOptions
from weightsmith.schema.conform import describe
from weightsmith.schema.kind import KindOptions
from weightsmith.schema.model import Audio, Images
from weightsmith.schema.settings import Settings

REPOSITORY = Path(__file__).parents[1]
SIMPLE_TYPES = {
    types.StrType: "text",
    types.IntType: "integer",
    types.FloatType: "number",
    types.BoolType: "true or false",
    types.StructType: "mapping",
    types.DictType: "mapping",
}


def type_name(node: types.Type) -> str:
    match node:
        case types.Metadata():
            kind = (node.extra or {}).get("kind")
            return kind if kind in ("path", "size", "target", "data") else type_name(node.type)
        case types.UnionType():
            members = (type_name(member) for member in node.types if not isinstance(member, types.NoneType))
            return " or ".join(dict.fromkeys(members))
        case types.VarTupleType() | types.ListType():
            return "list"
        case types.LiteralType():
            return ", ".join(f"`{value}`" for value in node.values)
    return SIMPLE_TYPES.get(type(node), "any")


def rows(node: types.Type, key: str, skipped: Collection[str] = ()) -> Iterator[str]:
    match node:
        case types.Metadata():
            yield from rows(node.type, key)
        case types.UnionType():
            for member in node.types:
                yield from rows(member, key)
        case types.DictType():
            yield from rows(node.value_type, f"{key}NAME.")
        case types.VarTupleType():
            yield from rows(node.item_type, f"{key}N.")
        case types.StructType():
            for field in (field for field in node.fields if field.encode_name not in skipped):
                name, meaning = key + field.encode_name, field.type.extra_json_schema["description"]
                yield f"| `{name}` | {type_name(field.type)} | {default_of(field)} | {meaning} |"
                # Inputs and outputs have the same keys wherever they stand.
                if (
                    field.encode_name not in ("inputs", "outputs", "tuple", "list", "dict")
                    or node.cls is RecipeKeys
                ):
                    yield from rows(field.type, f"{name}.")


def default_of(field: types.Field) -> str:
    value = field.default
    if isinstance(value, tuple) and value:
        return f"`[{', '.join(map(str, value))}]`"
    if isinstance(value, bool | int | float | str):
        return f"`{str(value).lower() if isinstance(value, bool) else value}`"
    return "required" if field.required else ""


def table(kind: type, skipped: Collection[str] = ()) -> str:
    lines = list(rows(describe(kind), "", skipped))
    return "\n".join(["| Key | Type | Default | Meaning |", "|---|---|---|---|", *lines]) if lines else ""


def format_tables() -> str:
    common = ArtifactOptions.__struct_encode_fields__
    tables = {name: table(format_class(name).options_type, common) for name in BUILT_IN}
    return "\n\n".join(f"### {name}\n\n{text or 'No keys of its own.'}" for name, text in tables.items())


def kind_tables() -> str:
    common = KindOptions.__struct_encode_fields__
    tables = {name: table(kinds.kind_class(name).options_type, common) for name in kinds.BUILT_IN}
    own = (f"### kind: {name}\n\n{text or 'No keys of its own.'}" for name, text in tables.items())
    return "\n\n".join([table(KindOptions), *own])


def command_table() -> str:
    lines = ["| Command | What it does | Options |", "|---|---|---|"]
    for name, purpose in COMMANDS.items():
        parser = argparse.ArgumentParser(add_help=False)
        importlib.import_module(f"weightsmith.cli.{name}").configure(parser)
        words, options = [f"weightsmith {name}"], []
        for action in parser._actions:
            shown = action.metavar or "|".join(action.choices or [action.dest.upper()])
            if action.option_strings:
                flag = action.option_strings[-1] + ("" if action.nargs == 0 else f" {shown}")
                options.append(f"`{flag}`: {action.help}" if action.help else f"`{flag}`")
            else:
                words.append({"?": f"[{shown}]", "*": f"[{shown}…]"}.get(action.nargs, shown))
        cells = (f"`{' '.join(words)}`", purpose, "<br>".join(options))
        lines.append("| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |")
    return "\n".join(lines)


def generated_files() -> dict[str, str]:
    blocks = {
        "commands": command_table(),
        "recipe": table(RecipeKeys),
        "images": table(Images),
        "audio": table(Audio),
        "artifact": table(ArtifactOptions),
        "formats": format_tables(),
        "kinds": kind_tables(),
        "settings": table(Settings),
    }
    reference = (REPOSITORY / "docs/reference/keys.md").read_text(encoding="utf-8")
    for name, text in blocks.items():
        start = f"<!-- generated: {name} -->\n"
        before, after = reference.split(start)
        reference = f"{before}{start}{text}\n{after[re.search('<!-- end -->', after).start() :]}"
    return schema_files() | {"docs/reference/keys.md": reference}


if __name__ == "__main__":
    for file, content in generated_files().items():
        (REPOSITORY / file).write_bytes(content.encode())
