"""Filling the shared cache with what is built already: a build with nothing to do never looks at it."""

from weightsmith.engine.cache.cache import Cache, repeats_a_secret
from weightsmith.engine.project.lock import exclusive
from weightsmith.engine.project.project import Project
from weightsmith.engine.records import Records
from weightsmith.engine.staleness.status import statuses
from weightsmith.errors import WeightsmithError
from weightsmith.units import counted


def push_artifacts(project: Project) -> str:
    """Send every artifact that is up to date, unless the cache holds it intact. Gives a line to print."""
    settings = project.settings.project.cache
    if settings.remote is None:
        raise WeightsmithError("there is no shared cache: set project.cache.remote to a folder or a URL")
    if not settings.push:
        raise WeightsmithError("the shared cache is read-only: set project.cache.push=true")
    cache, records = Cache(project), Records(project)
    plans = [plan for recipe in project.all_recipes() for plan in recipe.plans.values()]
    sent = there = secret = 0
    with exclusive(project.root):
        for plan, status in zip(plans, statuses(project, plans), strict=True):
            record = records.load(plan.job.recipe, plan.job.name)
            if record is None or status.stale:
                continue
            folder = project.artifacts_dir / plan.job.recipe
            if repeats_a_secret(plan.job, record.entry, folder):
                secret += 1
            elif cache.push(record.entry, folder, _fail):
                sent += 1
            else:
                there += 1
    stale = len(plans) - sent - there - secret
    line = f"pushed   {counted(sent, 'artifact')}; {there} there already, {stale} stale"
    return f"{line}, {secret} kept back for holding a secret" if secret else line


def _fail(message: str) -> None:
    raise WeightsmithError(message)
