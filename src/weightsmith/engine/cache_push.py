"""Filling the shared cache with what is built already: a build with nothing to do never looks at it."""

from weightsmith.engine.cache import Cache, repeats_a_secret
from weightsmith.engine.project.project import Project
from weightsmith.engine.project.state import project_lock
from weightsmith.engine.records import Records
from weightsmith.engine.staleness.status import statuses
from weightsmith.errors import WeightsmithError
from weightsmith.text import counted


def push_artifacts(project: Project) -> str:
    """Send every artifact that is up to date, unless the cache holds it intact. Returns a line to print."""
    settings = project.settings.project.cache
    if settings.remote is None:
        raise WeightsmithError("there is no shared cache: set project.cache.remote to a folder or a URL")
    if not settings.push:
        raise WeightsmithError("the shared cache is read-only: set project.cache.push=true")
    cache = Cache(project)
    records = Records(project)
    plans = [plan for recipe in project.all_recipes() for plan in recipe.plans.values()]
    sent = present = secret = stale = 0
    with project_lock(project.root):
        for plan, status in zip(plans, statuses(project, plans), strict=True):
            record = records.load(plan.job.recipe, plan.job.name)
            if record is None or status.stale:
                stale += 1
                continue
            folder = project.artifacts_dir / plan.job.recipe
            if repeats_a_secret(plan.job, record.entry, folder):
                secret += 1
            elif cache.push(record.entry, folder, _fail):
                sent += 1
            else:
                present += 1
    line = f"pushed   {counted(sent, 'artifact')}; {present} there already, {stale} stale"
    if secret:
        line += f", {secret} kept back for holding a secret"
    return line


def _fail(code: str, message: str) -> None:
    """What is only a warning in a build is an error here, since pushing is all that this command does."""
    raise WeightsmithError(message)
