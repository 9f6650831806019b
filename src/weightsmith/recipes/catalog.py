"""Which recipes a project has, known from the names of its files alone."""

import os
from collections.abc import Collection
from pathlib import Path

from weightsmith.errors import WeightsmithError
from weightsmith.recipes.names import RESERVED, check_name

YAML_SUFFIXES = (".yaml", ".yml")


def recipe_files(root: Path) -> dict[str, str]:
    """Each recipe's file, by its name."""
    try:
        names = sorted(os.listdir(root / "recipes"))
    except FileNotFoundError:
        return {}
    files: dict[str, str] = {}
    by_folded: dict[str, str] = {}
    # Editors and archivers leave hidden files beside the real ones.
    for name in (name for name in names if not name.startswith((".", "~$", "#"))):
        stem, suffix = os.path.splitext(name)
        file = f"recipes/{name}"
        if suffix not in YAML_SUFFIXES:
            if suffix.lower() in YAML_SUFFIXES or (suffix == ".txt" and stem.endswith(YAML_SUFFIXES)):
                raise WeightsmithError(f"{file}: rename it to {stem.partition('.')[0]}.yaml")
            continue
        try:
            check_name(stem, "a recipe", RESERVED)
        except WeightsmithError as error:
            raise WeightsmithError(f"{file}: {error}") from None
        if by_folded.setdefault(stem.casefold(), file) != file:
            raise WeightsmithError(f"{by_folded[stem.casefold()]} and {file} have the same name. Remove one.")
        files[stem] = file
    return files


def possible_owners(name: str, stems: Collection[str]) -> list[str]:
    """The files that could declare the recipe `name`: its own, or else families that it may belong to."""
    if name in stems:
        return [name]
    return [
        name[:index] for index, character in enumerate(name) if character == "-" and name[:index] in stems
    ]
