"""Making a checked result the artifact: it is cached, moved into place, recorded and reported."""

import os
from functools import partial
from operator import call
from pathlib import Path
from typing import Literal

from weightsmith.checks.warnings import refuse_warnings, warnings_in
from weightsmith.engine.activity import Activity
from weightsmith.engine.cache.cache import repeats_a_secret
from weightsmith.engine.entry import Entry
from weightsmith.engine.facts import kind_of, name_of
from weightsmith.engine.failures import InputChangedError
from weightsmith.engine.guard import Guard
from weightsmith.engine.records import Record, Snapshot, files_digest
from weightsmith.engine.results import Outcome, Result, ShownResult
from weightsmith.engine.staleness.assessment import Assessment, BuildContext
from weightsmith.engine.staleness.reasons import in_brief
from weightsmith.schema.source import parts_of
from weightsmith.storage.atomic import sync_contents
from weightsmith.storage.ownership import discard
from weightsmith.storage.paths import portable_path
from weightsmith.tensors.parallel import parallel_map, threads_for
from weightsmith.text import escape_controls

Work = Literal["built", "checked", "restored"]


class Publication:
    def __init__(
        self, context: BuildContext, assessment: Assessment, guard: Guard, activity: Activity
    ) -> None:
        self._context, self._assessment, self._guard, self._activity = context, assessment, guard, activity
        self._dependencies, self._plan = assessment.dependencies, assessment.dependencies.plan
        self._job = self._plan.job

    def publish(self, entry: Entry, staged: Path, work: Work) -> ShownResult:
        """`staged` holds the entry's files, or nothing if they are in place already."""
        context, assessment, job = self._context, self._assessment, self._job
        found = (entry.build_found, entry.check_found)
        was_remade = context.make_first(job.task, self._dependencies.paths_in(entry.found))
        changed = [name for facts in found for name in self._dependencies.adopt(facts)]
        if changed := list(dict.fromkeys([*self._dependencies.changed(), *changed])):
            raise InputChangedError(changed, was_remade=was_remade)
        self._activity.set("publishing")
        names = [file.path for file in entry.files]
        self._guard.protect_own_recipe(names)
        reason = "asked to build afresh" if context.afresh else in_brief(assessment.reasons())
        scripts = (kind_of(key).change(name_of(key), None, None) for key in self._dependencies.unseen)
        self._activity.warnings += [f"{job.task}: {text}" for text in scripts if text not in reason]
        manifest, needs_files = assessment.manifest(entry), bool(assessment.damage(entry))
        self._keep(entry, staged, needs_files)
        # The result is cached first, so that accepting the warning needs no new build.
        if context.project.settings.project.strict:
            refuse_warnings(entry.checks)
        is_current = not needs_files and context.folder.has_manifest(job, manifest)
        if not is_current:
            earlier = assessment.record.entry.files if assessment.record else []
            context.records.distrust(self._plan)
            context.folder.publish(job, staged, entry.files, manifest, earlier, self._guard.siblings)
        self._record(entry)

        outcome: Outcome
        if work == "built":
            outcome, reason = "built", reason if needs_files else f"{reason}; same bytes"
        elif needs_files or not (is_current or work == "checked"):
            outcome = "restored"
        else:
            outcome, reason = "fresh", reason if work == "checked" else ""
        files = tuple(assessment.folder / name for name in names)
        return ShownResult(
            Result(job.task, outcome, reason, files, assessment.folder / self._plan.manifest_file),
            rechecked=work == "checked" and not needs_files,
            size=sum(file.size for file in entry.files),
            source_size=self._source_size(),
            checks=entry.checks,
            summary=escape_controls(entry.summary),
        )

    def _keep(self, entry: Entry, staged: Path, needs_files: bool) -> None:
        """Copy the staged files to the cache, while those that will be published are flushed to disk."""
        keep = partial(self._context.cache.keep, entry, staged, self._activity.warnings.append)
        is_kept = os.listdir(staged) and not repeats_a_secret(self._job, entry, staged)
        steps = [
            *([keep] if is_kept else []),
            *([partial(sync_contents, staged)] if needs_files else []),
        ]
        parallel_map(call, steps, threads_for([sum(file.size for file in entry.files)], len(steps)))
        if not needs_files:
            # The right bytes are there already, so whatever watches those files sees no change.
            discard(staged)

    def _record(self, entry: Entry) -> None:
        context, dependencies, root = self._context, self._dependencies, self._context.project.root
        outputs = context.folder.stamps(self._job, entry.files)
        stamps = dependencies.all_stamps | {
            portable_path(path, root): stamp for path, stamp in outputs.items()
        }
        snapshot = Snapshot(
            key=context.records.key(self._plan)
            if dependencies.is_stamped and not dependencies.unseen
            else "",
            stamps=stamps,
            globs=dependencies.globs,
            ambient=dependencies.ambient,
            root=str(root) if any(map(os.path.isabs, stamps)) else None,
            digest=files_digest(entry),
            warnings=len(warnings_in(entry.checks)),
            found=dependencies.paths_in(entry.found),
            is_remote=dependencies.is_remote,
        )
        context.records.save(
            self._plan, Record(entry, self._assessment.tensors(entry), dependencies.tensor_digests), snapshot
        )

    def _source_size(self) -> int | None:
        if self._dependencies.opened:
            return self._dependencies.opened.size
        paths = [self._context.project.root / part.path for part in parts_of(self._job.spec.source)]
        return paths[0].stat().st_size if paths and paths[0].is_file() else None
