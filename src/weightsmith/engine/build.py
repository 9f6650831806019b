"""Bringing one artifact up to date with the least work.

1. Look for an earlier result with the same facts, in the artifact's record and in the cache.
2. If there is one, restore its files, and run its checks again if they no longer hold. Otherwise run the job,
   in this process, in a worker or on a cluster.
3. Make sure that no input has changed meanwhile. If one has, builder.py starts again.
4. Cache the result, move its files into the artifacts folder, and record what it was made from.
"""

import dataclasses
import functools
import operator
import os
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import Any, Literal, Protocol

from msgspec.structs import replace

from weightsmith.engine.activity import Activity
from weightsmith.engine.cache import copy_and_verify, repeats_a_secret
from weightsmith.engine.disk_space import require_space
from weightsmith.engine.entry import Entry, OutputFile, for_each_file
from weightsmith.engine.inputs import InputStamps
from weightsmith.engine.project.plan import Plan
from weightsmith.engine.publish.guard import OverwriteGuard
from weightsmith.engine.publish.manifest import describe_files
from weightsmith.engine.records import Failure, Record, Snapshot, files_digest
from weightsmith.engine.results import (
    InputChangedError,
    Outcome,
    Result,
    ShownResult,
    failure_message,
    was_not_run,
)
from weightsmith.engine.run.execute import JobOutput, JobRequest, execute
from weightsmith.engine.run.messages import FailureCause, failure_cause
from weightsmith.engine.run.process import JobFailedError
from weightsmith.engine.staleness.assessment import Assessment
from weightsmith.engine.staleness.components import digests_of
from weightsmith.engine.staleness.context import BuildContext
from weightsmith.engine.staleness.failures import blames_the_machine, describe_failure
from weightsmith.engine.staleness.reasons import in_brief
from weightsmith.errors import CheckError, WeightsmithError
from weightsmith.findings import Finding, refuse_warnings, warnings_in
from weightsmith.formats.parts import Part, Parts
from weightsmith.progress import current_listener, listening
from weightsmith.schema.job import Job
from weightsmith.storage.atomic import sync_contents
from weightsmith.storage.ownership import discard
from weightsmith.storage.paths import portable_path
from weightsmith.storage.sharing import link_in_place_of, share_file
from weightsmith.storage.store import copy_file, make_executable
from weightsmith.text import escape_controls
from weightsmith.threads import parallel_map, threads_for
from weightsmith.tracking.facts import CHANGED, Facts, kind_of, name_of, path_name

# Given a task and paths that it reads, runs the tasks that make them. Returns whether one is new to it.
MakeFirst = Callable[[str, Iterable[str]], bool]

_MORE_SPACE = (
    "Free some with `weightsmith cache prune --max-size 0`, put project.artifacts_dir on another disk"
)

# How a result came about.
_Work = Literal["built", "checked", "restored"]


class Executor(Protocol):
    """Runs jobs in other processes: local workers, or a cluster."""

    def run(self, request: JobRequest, progress: Callable[[str], None]) -> JobOutput:
        """Run one job, and leave its files in the request's staging folder."""

    def take_findings(self) -> list[Finding]:
        """The warnings about the run that have come up since the last call."""

    def retire(self) -> None:
        """Forget loaded code and models, because their files have changed."""

    def close(self) -> None:
        """End the workers, and any job that is still running."""


class BuildAttempt:
    """One attempt to bring one artifact up to date. Its inputs are opened and stamped once."""

    def __init__(
        self,
        context: BuildContext,
        executor: Executor,
        make_first: MakeFirst,
        plan: Plan,
        activity: Activity,
        siblings: Sequence[Job],
        self_updating: Collection[str],
    ) -> None:
        """`siblings` are the recipe's artifacts. `self_updating` names inputs that the job itself changes."""
        self._context = context
        self._executor = executor
        self._make_first = make_first
        self._plan = plan
        self._job = plan.job
        self._activity = activity
        self._siblings = siblings

        self._inputs = context.inputs_of(plan, activity)
        self._assessment = Assessment(context, self._inputs, activity)
        self._dependencies = self._assessment.dependencies
        self._tracked = self._assessment.tracked
        self._guard = OverwriteGuard(context.project.root, context.project.artifacts_dir, plan.job, siblings)

        # The staged files that are the published ones under a second name.
        self._borrowed: list[str] = []
        # The parts of components that the build has taken from the published artifact.
        self._kept: dict[str, Part] = {}
        # If it is the job itself that has failed, what it was seen to use.
        self._found_by_failed_job: Facts | None = None

        record = self._assessment.record
        self._last_found: Facts = record.entry.found if record else {}
        known_to_update = [name_of(key) for key in self._last_found if key.startswith("updates:")]
        self._self_updating = {*self_updating, *known_to_update}

    def run(self) -> ShownResult:
        """Restore, check or build the artifact. Raises InputChangedError if it is worth trying again."""
        try:
            return self._reuse() or self._build()
        except InputChangedError:
            raise
        except Exception as error:
            self._raise_if_inputs_explain(error)
            raise

    def lasting_failure(self, reason: str) -> Failure | None:
        """Once `run` has failed for this reason, the failure, if the same inputs would give it again."""
        if self._found_by_failed_job is None:
            return None
        return describe_failure(
            self._context, self._inputs, self._dependencies, self._found_by_failed_job, reason
        )

    def _reuse(self) -> ShownResult | None:
        """Publish the first earlier result whose files can be found. None if there is none."""
        if self._context.afresh:
            return None
        for entry, is_checked in self._assessment.reusable():
            with self._context.folder.staging() as staged:
                is_in_place = is_checked and not self._assessment.damage(entry)
                if not is_in_place and not self._restore(entry, staged):
                    self._borrowed.clear()
                    continue
                if is_checked:
                    return self._publish(entry, staged, "restored")
                return self._publish(self._check_again(entry, staged), staged, "checked")
        return None

    def _build(self) -> ShownResult:
        with self._context.folder.staging() as staged:
            output = self._run_job(staged, details=None)
            entry = self._entry_of(output, staged)
            self._kept = {name: output.parts[name] for name in output.kept}
            self._confirm_kept(entry)
            return self._publish(entry, staged, "built")

    def _confirm_kept(self, entry: Entry) -> None:
        """Raise InputChangedError if a part's published file was edited while the build took it."""
        record = self._assessment.record
        if record is None:
            return
        before, after = (digests_of(each, self._job.file, self._kept) for each in (record.entry, entry))
        if changed := [path for path in after if before[path] != after[path]]:
            raise InputChangedError(changed)

    # Getting a checked result into the staging folder.

    def _restore(self, entry: Entry, staged: Path) -> bool:
        """Stage the entry's files, from the artifacts folder or the cache. Returns whether all were found."""
        self._activity.set("restoring")
        shareable = self._shareable(entry)
        # Ask first: once a published file has been linked, its stamp no longer vouches for it.
        published = {file: self._assessment.published_copy(entry, file) for file in entry.files}
        is_complete = True

        def restore(file: OutputFile) -> None:
            nonlocal is_complete
            is_complete = is_complete and self._restore_file(file, published[file], staged, file in shareable)

        for_each_file(restore, entry.files)
        return is_complete

    def _restore_file(self, file: OutputFile, published: Path | None, staged: Path, may_share: bool) -> bool:
        target = staged / file.path
        in_place = self._context.recipe_folder(self._job) / file.path
        if may_share and published == in_place and share_file(in_place, target, even_if_linked=True):
            # It is verified when the result is published, since until then an edit would reach it.
            self._borrowed.append(file.path)
            return True
        is_intact = published and copy_and_verify(
            functools.partial(copy_file, published, target), file, target
        )
        if not is_intact and not self._context.cache.fetch(file, target, may_share, self._activity.warn):
            return False
        if file.executable:
            make_executable(target)
        return True

    def _shareable(self, entry: Entry) -> list[OutputFile]:
        """The entry's files that may be hard links.

        Not so the weights beside a graph, since a loader may refuse a data file that has a second name. A
        bundle, a command or a plugin may write such files too.
        """
        format_ = self._inputs.artifact.format
        if len(entry.files) == 1 or format_.holds_weights:
            return list(entry.files)
        return [file for file in entry.files if format_.suffix and file.path.endswith(format_.suffix)]

    def _check_again(self, restored: Entry, staged: Path) -> Entry:
        """Run only the checks on a restored result, and return it with their new outcome."""
        try:
            output = self._run_job(staged, restored.details)
        except Exception:
            self._confirm_borrowed(restored)
            raise
        return self._entry_of(output, staged, restored)

    def _confirm_borrowed(self, entry: Entry) -> None:
        """Raise InputChangedError if an edit of a published file has reached its link among the staged."""
        if changed := [name for name in self._borrowed if name in self._assessment.damage(entry)]:
            raise InputChangedError(changed)

    def _run_job(self, staged: Path, details: dict[str, Any] | None) -> JobOutput:
        """Write and check the artifact. With `details`, its files are staged, and only the checks run."""
        project = self._context.project
        stamps = self._dependencies.stamp_inputs()
        self._guard.refuse_overwrites([self._job.file], stamps.files)
        if details is None:
            require_space(self._inputs.artifact, self._inputs.source_size(), staged, _MORE_SPACE)

        needs_executor = self._plan.needs_worker or project.settings.project.cluster.address
        # A job with members only copies other artifacts' files, which is done where they lie.
        parts = {}
        # A cluster's worker doesn't have the published files.
        if details is None and not (self._context.afresh or project.settings.project.cluster.address):
            parts = self._assessment.keepable_parts()
        published = self._context.recipe_folder(self._job) / self._job.file
        if needs_executor and not self._job.members:
            request = self._inputs.request(
                stamps, staged, project.log_file(self._job), details, expected=self._last_found
            )
            if parts:
                request = replace(request, parts=parts, published=str(published))
            self._activity.set("starting a worker")
            try:
                output = self._executor.run(request, self._activity.set)
            except JobFailedError as error:
                self._note_failed_job(error, error.cause, error.found)
                raise
            self._activity.warnings += self._executor.take_findings()
            return output

        self._activity.set("writing" if details is None else "checking")
        context = dataclasses.replace(self._inputs.context(self._activity.set), parts=Parts(parts, published))
        try:
            return execute(self._job, context, staged, details)
        except WeightsmithError as error:
            self._note_failed_job(error, failure_cause(error), {})
            raise

    def _entry_of(self, output: JobOutput, staged: Path, restored: Entry | None = None) -> Entry:
        """A job's output with its facts. If it only checked `restored`, that one's files are kept."""
        self._activity.set("hashing")
        if restored:
            build_found = restored.build_found
        else:
            build_found = self._tracked.from_worker(output.build_found, self._self_updating)
            if output.kept and self._assessment.record:
                build_found = self._assessment.record.entry.build_found | build_found
        check_found = self._tracked.from_worker(output.check_found, self._self_updating)
        build = self._dependencies.build_facts()
        check = self._dependencies.check_facts()
        files = restored.files if restored else describe_files(staged)
        return Entry(
            build=build,
            build_found=build_found,
            check=check,
            check_found=check_found,
            files=files,
            details=output.details,
            checks=output.checks,
            dropped=output.dropped,
            tensors=build.get("tensors:used") or output.tensors,
            summary=output.summary,
            parts=restored.parts if restored else self._with_keys(output.parts),
        )

    def _with_keys(self, parts: dict[str, Part]) -> dict[str, Part]:
        if not parts:
            return {}
        keys = self._assessment.component_keys()
        return {name: replace(part, key=keys.get(part.component, "")) for name, part in parts.items()}

    # Making that result the artifact.

    def _publish(self, entry: Entry, staged: Path, work: _Work) -> ShownResult:
        """Cache, move in and record a result. `staged` holds its files, unless they are in place."""
        context = self._context
        stamps = self._confirm_inputs(entry)
        self._activity.set("publishing")
        self._guard.refuse_overwrites([file.path for file in entry.files], stamps.files)

        reason = "asked to build afresh" if context.afresh else in_brief(self._assessment.reasons())
        if self._kept:
            reason += f"; kept {', '.join(self._kept)}"
        self._warn_of_untracked_reads(entry, reason)
        manifest = self._assessment.manifest(entry)
        needs_files = bool(self._assessment.damage(entry))
        self._confirm_borrowed(entry)
        self._cache_and_sync(entry, staged, needs_files)
        # The result is cached first, so that accepting the warning needs no new build.
        if context.project.settings.project.strict:
            try:
                refuse_warnings(entry.checks)
            except CheckError as error:
                self._note_failed_job(error, "check", entry.found)
                raise

        # Where the right bytes are there already, whatever watches those files should see no change.
        if not needs_files:
            discard(staged)
        elif entry.parts:
            self._borrow_unchanged(entry, staged)
        needs_manifest = needs_files or not context.folder.has_manifest(self._job, manifest)
        if needs_manifest:
            record = self._assessment.record
            old_files = record.entry.files if record else []
            context.records.drop_snapshot(self._plan)
            context.folder.publish(self._job, staged, entry.files, manifest, old_files, self._siblings)
        # Links are made and removed before the files are stamped.
        if self._borrowed or self._kept:
            discard(staged)
        context.cache.share_with(self._shareable(entry), context.recipe_folder(self._job))
        self._save_record(entry, stamps)

        outcome, reason = _outcome(work, reason, needs_files, needs_manifest)
        return self._shown_result(entry, outcome, reason, rechecked=work == "checked" and not needs_files)

    def _borrow_unchanged(self, entry: Entry, staged: Path) -> None:
        """Stage the published files themselves in place of their copies, so that they stay as they are."""
        folder = self._context.recipe_folder(self._job)
        damage = self._assessment.damage(entry)
        for file in entry.files:
            if file.path not in damage and link_in_place_of(folder / file.path, staged / file.path):
                self._borrowed.append(file.path)

    def _confirm_inputs(self, entry: Entry) -> InputStamps:
        """The stamps of all that the result was made from. Raises if any of it has changed since."""
        was_remade = self._make_first(self._job.task, self._tracked.paths(entry.found))
        stamps = self._dependencies.stamp_inputs().merged(self._tracked.stamp(entry.found))
        changed = [
            *stamps.changed(self._inputs.folders),
            *self._tracked.changed(entry.build_found),
            *self._tracked.changed(entry.check_found),
        ]
        if changed:
            raise InputChangedError(list(dict.fromkeys(changed)), was_remade=was_remade)
        return stamps

    def _warn_of_untracked_reads(self, entry: Entry, reason: str) -> None:
        """Say why the job will run every time, unless the reason for this build says so already."""
        for key in self._tracked.untracked(entry.found):
            text = kind_of(key).change(name_of(key), None, None)
            if text not in reason:
                self._activity.warn("untracked-reads", f"{self._job.task}: {text}")

    def _cache_and_sync(self, entry: Entry, staged: Path, needs_files: bool) -> None:
        """Put the staged files in the cache, and meanwhile flush them to disk if they will be published."""
        listener = current_listener()

        def keep() -> None:
            with listening(listener):
                self._context.cache.keep(entry, staged, self._shareable(entry), self._activity.warn)

        steps: list[Callable[[], None]] = []
        if os.listdir(staged) and not repeats_a_secret(self._job, entry, staged):
            steps.append(keep)
        if needs_files:
            steps.append(functools.partial(sync_contents, staged))
        size = sum(file.size for file in entry.files)
        parallel_map(operator.call, steps, threads_for([size], len(steps)))

    def _save_record(self, entry: Entry, inputs: InputStamps) -> None:
        """Record the published result, with the stamps that let the next build skip it."""
        records = self._context.records
        root = self._context.project.root
        outputs = self._context.folder.stamps(self._job, entry.files)
        stamps = inputs.all_paths | {portable_path(path, root): stamp for path, stamp in outputs.items()}
        # No plan has an empty key, so such a snapshot is never taken for proof.
        key = records.key(self._plan) if inputs.is_complete else ""
        outside_root = str(root) if any(map(os.path.isabs, stamps)) else None
        snapshot = Snapshot(
            key=key,
            stamps=stamps,
            globs=inputs.globs,
            ambient=inputs.ambient,
            root=outside_root,
            digest=files_digest(entry),
            warnings=len(warnings_in(entry.checks)),
            found=self._tracked.paths(entry.found),
            is_remote=self._inputs.is_remote(),
        )
        record = Record(entry, self._assessment.tensors_digest(entry), self._dependencies.tensor_digests())
        records.save(self._plan, record, snapshot)

    def _shown_result(self, entry: Entry, outcome: Outcome, reason: str, rechecked: bool) -> ShownResult:
        folder = self._context.recipe_folder(self._job)
        files = tuple(folder / file.path for file in entry.files)
        return ShownResult(
            Result(self._job.task, outcome, reason, files, folder / self._plan.manifest_file),
            rechecked=rechecked,
            size=sum(file.size for file in entry.files),
            source_size=self._inputs.source_size(),
            checks=entry.checks,
            is_not_run=was_not_run(self._plan, entry.checks),
            summary=escape_controls(entry.summary),
        )

    # After a failure.

    def _note_failed_job(self, error: Exception, cause: FailureCause, found: Facts) -> None:
        if cause != "terminated" and not blames_the_machine(failure_message(error)):
            self._found_by_failed_job = found

    def _raise_if_inputs_explain(self, error: Exception) -> None:
        """Raise InputChangedError if an input was still being written, or has only now been made."""
        found = error.found if isinstance(error, JobFailedError) else {}
        was_remade = self._make_first(self._job.task, self._tracked.paths(found))
        changed = self._dependencies.stamps_so_far().changed(self._inputs.folders)
        changed += [path_name(key) for key, value in found.items() if value == CHANGED]
        if changed or was_remade:
            raise InputChangedError(changed, failure_message(error), was_remade) from None


def _outcome(work: _Work, reason: str, wrote_files: bool, wrote_manifest: bool) -> tuple[Outcome, str]:
    """The outcome and the reason to report, from what was done and what that changed on disk."""
    if work == "built":
        if wrote_files:
            return "built", reason
        return "built", f"{reason}; same bytes"
    if work == "checked" and not wrote_files:
        return "fresh", reason
    if wrote_manifest:
        return "restored", reason
    return "fresh", ""
