"""weightsmith config RECIPE [OVERRIDE...]"""

import argparse
import contextlib
import sys
from typing import Any

import msgspec
import yaml

from weightsmith.engine.project.project import Project
from weightsmith.errors import WeightsmithError
from weightsmith.recipes.catalog import possible_owners
from weightsmith.recipes.recipe import as_lists
from weightsmith.storage.secrets import Secrets
from weightsmith.tasks.embedded import open_project


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recipe", metavar="RECIPE", help="a recipe, a family, or `project` for the settings")
    parser.add_argument("overrides", metavar="OVERRIDE", nargs="*", default=[])
    parser.add_argument("--all", action="store_true", help="also show the keys that are unset")


def run(arguments: argparse.Namespace) -> int:
    project, name = open_project(arguments.overrides), arguments.recipe
    if name in ("project", "release"):
        documents = {"settings": as_lists(msgspec.to_builtins(project.settings))}
        if variables := documents["settings"]["project"]["vars"]:
            documents["settings"]["project"]["vars"] = _secrets_of_recipes(project).hide_in(
                variables, is_variable=True
            )
    else:
        recipes = [
            (stem, each) for stem in possible_owners(name, project.files) for each in project.compose(stem)
        ]
        documents = {
            recipe.name: Secrets(recipe.env_texts).with_placeholders(recipe.resolved)
            for stem, recipe in recipes
            if name in (stem, recipe.name)
        }
    if not documents:
        raise project.unknown_task(name)
    texts = (
        f"# {title}\n" + _as_yaml(Secrets(data).hide_in(data if arguments.all else _without_unset(data)))
        for title, data in documents.items()
    )
    print("---\n".join(texts), end="")
    return 0


def _secrets_of_recipes(project: Project) -> Secrets:
    """The secrets of the settings and of all recipes. A broken recipe is skipped, so that `config` works."""
    recipes = []
    for stem in project.files:
        with contextlib.suppress(WeightsmithError):
            recipes += project.recipes(stem)
    return Secrets(project.settings, recipes, project.env_texts)


def _as_yaml(data: Any) -> str:
    is_unicode = sys.stdout.encoding.lower().startswith("utf")
    return yaml.safe_dump(data, sort_keys=False, allow_unicode=is_unicode, default_flow_style=None, width=100)


def _without_unset(data: Any) -> Any:
    """Leave out null and empty keys, except in free-form data such as a target's arguments."""
    if not isinstance(data, dict) or "_target_" in data:
        return data
    kept = {key: value if key in ("set", "value") else _without_unset(value) for key, value in data.items()}
    return {key: value for key, value in kept.items() if value not in (None, [], {}) or _is_set(key, data)}


def _is_set(key: str, data: dict[str, Any]) -> bool:
    """Whether an empty value means something: a null constant, no graphs, axes or deps, or an output."""
    is_output = isinstance(data[key], dict) and "feeds" in data[key]
    return key == "value" or is_output or (key in ("graphs", "shape", "deps") and data[key] == [])
