"""Which artifacts a release or the report covers."""

from weightsmith.engine.plan import Plan
from weightsmith.engine.project import Project
from weightsmith.errors import WeightsmithError


def included(project: Project, task: str) -> list[Plan]:
    """For the task `release` or `report`. What can be refused before anything is built is refused here."""
    settings = project.settings.release
    if task == "release" and not settings.version:
        raise WeightsmithError("a release needs a version: doit release release.version=1.0.0")
    if task == "report" or not settings.include:
        return project.default_plans()
    plans: dict[str, Plan] = {}
    for pattern in settings.include:
        if not (found := project.matching(pattern)):
            raise WeightsmithError(f"release.include: {project.unknown_task(pattern)}")
        plans |= {recipe.plans[name].task: recipe.plans[name] for recipe, name in found}
    return list(plans.values())
