"""The licences and the cards of a recipe's source, as a release records them."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from weightsmith.engine.project.plan import Plan
from weightsmith.engine.project.project import Project
from weightsmith.engine.sources.origins import FoundOrigin, OriginFinder
from weightsmith.release.inputs import open_source
from weightsmith.schema.source import is_url
from weightsmith.storage.model_cards import lasting_metadata, texts_in

_HUB_ID = re.compile(r"[A-Za-z0-9][\w.-]*/\w[\w.-]*", re.ASCII)
# An `adapter` is not among them: a checkpoint that has all its weights is none.
_RELATIONS = ("finetune", "merge", "quantized")


def find_origins(project: Project, plans: Sequence[Plan], seen: tuple[str, ...] = ()) -> list[FoundOrigin]:
    """The origins of one recipe's plans. Those of another recipe's artifact are that recipe's own."""
    source = open_source(project, plans)
    if source is None:
        return []
    seen = (*seen, plans[0].job.recipe)
    finder = OriginFinder(plans[0].job.spec, source, project.root)
    origins = []
    for role, path in finder.parts():
        upstream = _plans_that_make(project, path) if role == "checkpoint" else []
        if not upstream:
            origins.append(finder.find(role, path))
        elif upstream[0].job.recipe not in seen:
            origins += find_origins(project, upstream, seen)
    return origins


def recorded_metadata(origin: FoundOrigin, root: Path) -> dict[str, Any]:
    """The part of an origin's front matter that may go into the card."""
    metadata = lasting_metadata(origin.metadata)
    if origin.role == "files":
        return {key: value for key, value in metadata.items() if key.startswith("license")}
    bases = texts_in(origin.metadata.get("base_model"))
    if not bases or not all(_is_hub_id(name, origin, root) for name in bases):
        return metadata
    metadata["base_model"] = bases[0] if len(bases) == 1 else bases
    relation = origin.metadata.get("base_model_relation")
    if relation in _RELATIONS:
        metadata["base_model_relation"] = relation
    elif "generated_from_trainer" in metadata.get("tags", ()) and len(bases) == 1:
        metadata["base_model_relation"] = "finetune"
    return metadata


def _is_hub_id(name: str, origin: FoundOrigin, root: Path) -> bool:
    """peft writes the path that it loaded the base from, and a relative one looks like an id."""
    if not _HUB_ID.fullmatch(name):
        return False
    folders = [root]
    if not is_url(origin.path):
        folders += Path(os.path.abspath(root / origin.path)).parents
    return not any((folder / name).exists() for folder in folders)


def _plans_that_make(project: Project, path: str) -> list[Plan]:
    """The plans of the recipe whose folder of artifacts holds this path."""
    if is_url(path):
        return []
    local = (project.root / path).resolve()
    artifacts = project.artifacts_dir.resolve()
    if artifacts not in local.parents:
        return []
    name = local.relative_to(artifacts).parts[0]
    recipes = [recipe for recipe in project.recipes_named(name) if recipe.name == name]
    return list(recipes[0].plans.values()) if recipes else []
