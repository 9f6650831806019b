"""Which artifacts a path, a folder or a glob stands for, so that what reads them runs after them."""

import os
from fnmatch import fnmatchcase

from weightsmith.engine.project.plan import Plan, RecipePlan
from weightsmith.engine.project.project import Project


def artifacts_at(project: Project, pattern: str) -> list[tuple[RecipePlan, Plan]]:
    """`pattern` is relative to the current folder. Only recipes that it could name are composed."""
    inside = os.path.abspath(pattern).removeprefix(f"{project.artifacts_dir}{os.sep}")
    if os.path.isabs(inside):
        return []
    owner, *rest = inside.split(os.sep)
    is_glob = any(character in owner for character in "*?[")
    return [
        (recipe, plan)
        for recipe in (project.all_recipes() if is_glob else project.recipes_named(owner))
        for plan in recipe.plans.values()
        if any(
            _may_meet([owner, *rest], [recipe.name, *file.split("/")])
            for file in (plan.job.file, plan.manifest_file)
        )
    ]


def _may_meet(pattern: list[str], path: list[str]) -> bool:
    """Whether one is the other, or lies inside it."""
    if not pattern or not path:
        return True
    if pattern[0] == "**":
        is_folder = len(path) == 1 and "." not in path[0]
        return is_folder or _may_meet(pattern[1:], path) or (len(path) > 1 and _may_meet(pattern, path[1:]))
    return (pattern[0] == path[0] or fnmatchcase(path[0], pattern[0])) and _may_meet(pattern[1:], path[1:])
