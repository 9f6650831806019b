"""Refusing to write over an input, or over another artifact."""

from collections.abc import Sequence

from weightsmith.engine.publish.folder import guard_siblings
from weightsmith.engine.staleness.assessment import BuildContext
from weightsmith.engine.staleness.dependencies import Dependencies
from weightsmith.errors import WeightsmithError
from weightsmith.schema.job import Job
from weightsmith.schema.source import parts_of
from weightsmith.storage.paths import expand


class Guard:
    """Names are of one artifact's files, relative to its recipe's folder."""

    def __init__(self, context: BuildContext, dependencies: Dependencies, siblings: Sequence[Job]) -> None:
        self._context, self._dependencies, self._job = context, dependencies, dependencies.plan.job
        self.siblings = siblings
        self._free: list[str] = []

    def protect_own_recipe(self, names: list[str]) -> None:
        """This job's inputs, as far as they have been stamped, and the recipe's other artifacts."""
        root = self._context.project.root
        inputs = [root / path for path, found in self._dependencies.stamps.items() if found]
        inputs += [root / part.path for part in parts_of(self._job.spec.source)]
        self._context.folder.guard(self._job, names, inputs)
        if names != self._free:
            guard_siblings(self._job, names, self.siblings)
            self._free = names

    def protect_other_recipes(self, names: list[str], earlier: list[str]) -> None:
        """Their inputs. They are composed only if a file that we didn't write is about to be replaced."""
        project = self._context.project
        replaced = {path.resolve() for path in self._context.folder.strangers(self._job, names, earlier)}
        if not replaced:
            return
        for plan in (plan for recipe in project.all_recipes() for plan in recipe.plans.values()):
            for file in (file for pattern in plan.local_inputs for file in expand(pattern, project.root)):
                if (project.root / file).resolve() in replaced:
                    raise WeightsmithError(
                        f"it would overwrite {file}, which {plan.task} reads and no build of ours wrote. "
                        "Move that file out of the artifacts folder, or delete it."
                    )
