"""Rewrites what follows from the code: the editors' schemas, and the tables of keys and commands.

Run `python -m scripts.refresh_generated` after changing a key or a command. A test fails until you do.
"""

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from msgspec import inspect as types

from weightsmith.cli.help import COMMANDS
from weightsmith.cli.parser import command_parser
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
# What is below these keys is the same wherever they stand, so only the recipe's own are described.
REPEATED = ("inputs", "outputs", "dims", "tuple", "list", "dict")
SIMPLE_TYPES = {
    types.StrType: "text",
    types.IntType: "integer",
    types.FloatType: "number",
    types.BoolType: "boolean",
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
                if field.encode_name not in REPEATED or node.cls is RecipeKeys:
                    yield from rows(field.type, f"{name}.")


def default_of(field: types.Field) -> str:
    value = field.default
    if isinstance(value, tuple) and value:
        return f"`[{', '.join(map(str, value))}]`"
    if isinstance(value, bool | int | float | str):
        return f"`{str(value).lower() if isinstance(value, bool) else value}`"
    return "required" if field.required else ""


def table(lines: Collection[str]) -> str:
    return "\n".join(["| Key | Type | Default | Meaning |", "|---|---|---|---|", *lines])


def key_table(kind: type) -> str:
    return table(list(rows(describe(kind), "")))


def own_tables(options: Mapping[str, type], base: type, title: str) -> str:
    """A section for the keys that several formats or kinds share, and one for each with keys of its own."""
    owners: dict[str, list[str]] = {}
    for name, kind in options.items():
        for row in rows(describe(kind), "", base.__struct_encode_fields__):
            owners.setdefault(row, []).append(name)
    sections: dict[str, list[str]] = {}
    for row, names in sorted(owners.items(), key=lambda item: len(item[1]) == 1):
        sections.setdefault(", ".join(names), []).append(row)
    return "\n\n".join(f"### {title}{names}\n\n{table(lines)}" for names, lines in sections.items())


def command_table() -> str:
    lines = ["| `weightsmith …` | Purpose | Options |", "|---|---|---|"]
    for name, texts in COMMANDS.items():
        words, options = [name], []
        for action in command_parser(name)._actions:
            shown = action.metavar or "|".join(action.choices or [action.dest.upper()])
            if action.required and action.option_strings:
                words.append(f"{action.option_strings[-1]} {shown}")
            elif not action.option_strings:
                words.append({"?": f"[{shown}]", "*": f"[{shown}…]"}.get(action.nargs, shown))
            elif action.dest != "help":
                options.append(f"`{action.option_strings[-1]}`")
        cells = (f"`{' '.join(words)}`", texts.purpose, ", ".join(options))
        lines.append("| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |")
    return "\n".join(lines)


def with_blocks(page: str, blocks: Mapping[str, str]) -> str:
    """The page's text, with each block between its `generated` and `end` comments."""
    text = (REPOSITORY / page).read_text(encoding="utf-8")
    for name, block in blocks.items():
        start = f"<!-- generated: {name} -->\n"
        before, after = text.split(start)
        text = f"{before}{start}\n{block}\n\n{after[after.index('<!-- end -->') :]}"
    return text


def generated_files() -> dict[str, str]:
    formats = {name: format_class(name).options_type for name in BUILT_IN}
    kind_options = {name: kinds.kind_class(name).options_type for name in kinds.BUILT_IN}
    pages = {
        "docs/reference/commands.md": {"commands": command_table()},
        "docs/reference/keys.md": {
            "recipe": key_table(RecipeKeys),
            "images": key_table(Images),
            "audio": key_table(Audio),
            "artifact": key_table(ArtifactOptions),
            "formats": own_tables(formats, ArtifactOptions, ""),
            "kinds": f"{key_table(KindOptions)}\n\n{own_tables(kind_options, KindOptions, 'kind: ')}",
            "settings": key_table(Settings),
        },
    }
    return schema_files() | {page: with_blocks(page, blocks) for page, blocks in pages.items()}


if __name__ == "__main__":
    for file, content in generated_files().items():
        (REPOSITORY / file).write_bytes(content.encode())
