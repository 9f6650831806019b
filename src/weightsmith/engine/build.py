"""Bringing one artifact up to date by the least work: none, a restore, the checks alone, or a build."""

from collections.abc import Collection, Sequence
from pathlib import Path

from weightsmith.engine.activity import Activity
from weightsmith.engine.dispatch import Dispatch, Executor
from weightsmith.engine.entry import Entry
from weightsmith.engine.facts import CHANGED, name_of, path_name
from weightsmith.engine.failures import InputChangedError, failure_message
from weightsmith.engine.guard import Guard
from weightsmith.engine.project.plan import Plan
from weightsmith.engine.publication import Publication
from weightsmith.engine.results import ShownResult
from weightsmith.engine.run.workers import JobFailedError
from weightsmith.engine.staleness.assessment import Assessment, BuildContext
from weightsmith.schema.job import Job
from weightsmith.storage.digests import digest_file
from weightsmith.storage.store import copy_file, make_executable


class Attempt:
    def __init__(
        self,
        context: BuildContext,
        executor: Executor,
        plan: Plan,
        activity: Activity,
        siblings: Sequence[Job],
        log: Path,
        self_updating: Collection[str],
    ) -> None:
        """`self_updating` names the inputs that changed during each earlier attempt, if this is the last."""
        self._context, self._activity = context, activity
        self._assessment = assessment = Assessment(context, plan, activity)
        known = (name_of(key) for key in assessment.dependencies.expected if key.startswith("updates:"))
        assessment.dependencies.self_updating = {*self_updating, *known}
        guard = Guard(context, assessment.dependencies, siblings)
        self._dispatch = Dispatch(context, assessment.dependencies, guard, executor, activity, log)
        self._publish = Publication(context, assessment, guard, activity).publish

    def run(self) -> ShownResult:
        try:
            return self._reuse_or_build()
        except InputChangedError:
            raise
        except Exception as error:
            # An input that is missing, or that someone is still writing, may be why it failed.
            dependencies = self._assessment.dependencies
            found = error.found if isinstance(error, JobFailedError) else {}
            was_remade = self._context.make_first(dependencies.plan.task, dependencies.paths_in(found))
            changed = dependencies.changed() + [path_name(key) for key in found if found[key] == CHANGED]
            if changed or was_remade:
                last = f"\nThe last attempt said: {failure_message(error)}"
                raise InputChangedError(changed, last, was_remade) from None
            raise

    def _reuse_or_build(self) -> ShownResult:
        for entry, is_checked in () if self._context.afresh else self._assessment.reusable():
            with self._context.folder.staging() as staged:
                if is_checked and not self._assessment.damage(entry):
                    return self._publish(entry, staged, "restored")
                if self._restore(entry, staged):
                    if is_checked:
                        return self._publish(entry, staged, "restored")
                    return self._publish(self._dispatch.run(staged, entry), staged, "checked")
        with self._context.folder.staging() as staged:
            return self._publish(self._dispatch.run(staged, None), staged, "built")

    def _restore(self, entry: Entry, staged: Path) -> bool:
        """Stage the entry's files, from the artifacts folder or the cache. Says whether all were found."""
        self._activity.set("restoring")
        for file in entry.files:
            target = staged / file.path
            if copy := self._assessment.published_copy(entry, file):
                copy_file(copy, target)
            is_intact = copy is not None and digest_file(target) == file.blake3
            if not is_intact and not self._context.cache.fetch(file, target, self._activity.warnings.append):
                return False
            if file.executable:
                make_executable(target)
        return True
