"""`weightsmith config`: show a composed recipe or the settings as YAML, with secrets hidden."""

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
    parser.add_argument("overrides", metavar="OVERRIDE", nargs="*", default=[], help="see below")
    parser.add_argument("--all", action="store_true", help="also show the keys that are unset")


def run(arguments: argparse.Namespace) -> int:
    """Print one YAML document for the settings, for the recipe, or for each member of the family."""
    project = open_project(arguments.overrides)
    if arguments.recipe in ("project", "release"):
        documents = {"settings": _settings_data(project)}
    else:
        documents = _recipe_data(project, arguments.recipe)
    recipe, colon, _ = arguments.recipe.partition(":")
    if not documents and colon and project.matching(arguments.recipe):
        raise WeightsmithError(f"config shows a whole recipe.\nRun: weightsmith config {recipe}")
    if not documents:
        raise project.unknown_task(arguments.recipe)
    texts = []
    for title, data in documents.items():
        shown = data if arguments.all else _without_unset(data)
        texts.append(f"# {title}\n{_as_yaml(Secrets(data).hide_in(shown))}")
    print("---\n".join(texts), end="")
    return 0


def _settings_data(project: Project) -> Any:
    settings = as_lists(msgspec.to_builtins(project.settings))
    if variables := settings["project"]["vars"]:
        settings["project"]["vars"] = _secrets_of_recipes(project).hide_in(variables, is_variable=True)
    return settings


def _recipe_data(project: Project, name: str) -> dict[str, Any]:
    """The resolved recipe of that name, or each member of that family, by name."""
    resolved = {}
    for stem in possible_owners(name, project.files):
        for recipe in project.compose(stem):
            if name in (stem, recipe.name):
                resolved[recipe.name] = Secrets(recipe.env_texts).with_placeholders(recipe.resolved)
    return resolved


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
    kept = {}
    for key, value in data.items():
        shown = value if key in ("set", "value") else _without_unset(value)
        if shown not in (None, [], {}) or _is_meaningful_when_empty(key, value):
            kept[key] = shown
    return kept


def _is_meaningful_when_empty(key: str, value: Any) -> bool:
    """True for a null constant, for an output, and for a list that says there are no graphs, axes or deps."""
    is_output = isinstance(value, dict) and "feeds" in value
    return key == "value" or is_output or (key in ("graphs", "shape", "deps") and value == [])
