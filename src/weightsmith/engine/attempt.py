"""Bringing one artifact up to date by the least work: none, a restore, the checks alone, or a build."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

import msgspec

from weightsmith.engine.activity import Activity
from weightsmith.engine.cache.early_copy import EarlyCopy
from weightsmith.engine.entry import Entry, OutputFile
from weightsmith.engine.failures import escape_controls, failure_message
from weightsmith.engine.project.plan import Plan
from weightsmith.engine.publish.manifest import describe_files
from weightsmith.engine.results import Report, Result
from weightsmith.engine.run.execute import JobOutput, JobRequest, execute
from weightsmith.engine.staleness.assessment import Assessment, BuildContext
from weightsmith.engine.staleness.records import Record, Snapshot
from weightsmith.errors import WeightsmithError, listing
from weightsmith.schema.job import Job
from weightsmith.storage.atomic import remove_path, sync_tree
from weightsmith.storage.digests import digest_file, digest_json
from weightsmith.storage.paths import expand, portable_path
from weightsmith.storage.store import copy_file, make_executable
from weightsmith.tensors.parallel import parallel_map


class Executor(Protocol):
    """Runs requests somewhere else, and leaves their files in the request's staging folder."""

    def run(self, request: JobRequest, progress: Callable[[str], None]) -> JobOutput: ...

    def notes(self) -> list[str]:
        """Warnings that have not been shown yet."""

    def retire(self) -> None:
        """Forget loaded code: it has changed."""

    def close(self) -> None: ...


class InputChangedError(WeightsmithError):
    def __init__(self, names: Sequence[str], more: str = "") -> None:
        super().__init__(
            f"{listing(names)} kept changing during the build. Run it again once nothing writes there.{more}"
        )


class Attempt:
    def __init__(
        self,
        context: BuildContext,
        executor: Executor,
        plan: Plan,
        activity: Activity,
        siblings: Sequence[Job],
        log: Path,
    ) -> None:
        self._context, self._executor = context, executor
        self._plan, self._job, self._activity = plan, plan.job, activity
        self._siblings, self._log = siblings, log
        self._warn = activity.warnings.append
        self._seen = Assessment(context, plan, activity)
        self._dependencies = self._seen.dependencies

    def run(self) -> Report:
        try:
            return self._reuse_or_build()
        except Exception as error:
            # A file that is being written looks corrupt.
            if not isinstance(error, InputChangedError) and (changed := self._dependencies.changed()):
                raise InputChangedError(
                    changed, f"\nThe last attempt said: {failure_message(error)}"
                ) from None
            raise

    def _reuse_or_build(self) -> Report:
        for entry, is_checked in () if self._context.afresh else self._seen.reusable():
            with self._context.folder.staging() as staged:
                if is_checked and not self._seen.damage(entry):
                    return self._publish(entry, staged, "restored")
                if self._restore(entry, staged):
                    if is_checked:
                        return self._publish(entry, staged, "restored")
                    return self._publish(self._execute(staged, entry), staged, "checked")
        with self._context.folder.staging() as staged:
            return self._publish(self._execute(staged, None), staged, "built")

    def _restore(self, entry: Entry, staged: Path) -> bool:
        self._activity.set("restoring")
        damage = self._seen.damage(entry)
        for file in entry.files:
            target = staged / file.path
            if file.path not in damage:
                copy_file(self._seen.folder / file.path, target)
            is_intact = file.path not in damage and digest_file(target) == file.blake3
            if not is_intact and not self._context.cache.fetch(file, target, self._warn):
                return False
            if file.executable:
                make_executable(target)
        return True

    def _execute(self, staged: Path, written: Entry | None) -> Entry:
        """Write and check; or with `written`, whose files are staged, only check."""
        dependencies = self._dependencies
        # Every declared file is stamped before the job reads it.
        _ = dependencies.declared, dependencies.declared_check
        self._guard([self._job.file])
        request = self._request(staged, written.details if written else None)
        if self._plan.needs_worker or self._context.project.settings.project.cluster.address:
            self._activity.set("starting a worker")
            with dependencies.hashing_ahead():
                output = self._executor.run(request, self._activity.set)
            self._activity.warnings += self._executor.notes()
        else:
            dependencies.materials.progress, dependencies.materials.log = self._activity.set, self._log
            dependencies.follow_reading("checking" if written else "writing")
            output = execute(request, dependencies.materials)
        self._activity.warnings += dependencies.notes()
        found = output.build_found | output.check_found
        if changed := [key for key, now in dependencies.observe(found).items() if now != found[key]]:
            raise InputChangedError([key.partition(":")[2] for key in changed])
        return Entry(
            build=dependencies.build,
            build_found=written.build_found if written else output.build_found,
            check=dependencies.check,
            check_found=output.check_found,
            files=written.files if written else self._describe_and_sync(staged),
            details=output.details,
            checks=output.checks,
            dropped=output.dropped,
            tensors=dependencies.build.get("tensors:used") or output.tensors,
            summary=output.summary,
        )

    def _describe_and_sync(self, staged: Path) -> list[OutputFile]:
        self._activity.set("hashing")
        limit = self._context.project.settings.project.cache.max_size
        with EarlyCopy(self._context.cache.local, limit) as early:
            steps: list[Callable[[Path], Any]] = [describe_files, early.make, sync_tree]
            files: list[OutputFile] = parallel_map(lambda step: step(staged), steps, threads=3)[0]
            early.file_under(files)
        return files

    def _request(self, staged: Path, details: dict[str, Any] | None) -> JobRequest:
        project, dependencies, spec = self._context.project, self._dependencies, self._job.spec
        parent, source = dependencies.materials.parent, dependencies.opened
        shared = msgspec.to_builtins([spec.source, spec.model, spec.load, spec.seed, spec.threads])
        deps = [
            dependencies.stamps.get(file)
            for pattern in spec.deps
            for file in dependencies.globs.get(pattern, [pattern])
        ]
        return JobRequest(
            plan=self._plan,
            root=str(project.root),
            import_roots=project.settings.project.code,
            staging=str(staged),
            log=str(self._log),
            threads=self._context.threads,
            locations={path: str(local) for path, local in source.locations.items()} if source else {},
            reads=[
                path
                for path, found in dependencies.stamps.items()
                if found and not (project.root / path).is_dir()
            ],
            parent=(str(parent.path), parent.details) if parent else None,
            details=details,
            # Fixed unless it is given, so that model code that loops over a set gives the same bytes.
            hash_seed=os.environ.get("PYTHONHASHSEED") or "0",
            worker_key=digest_json([shared, source.stamps if source else None, deps]),
        )

    def _guard(self, names: list[str]) -> None:
        root = self._context.project.root
        sources = [root / path for path, found in self._dependencies.stamps.items() if found]
        if not isinstance(self._job.spec.source, str):
            sources += [root / path for path in self._job.spec.source.paths]
        self._context.folder.guard(self._job, names, sources, self._siblings)

    def _spare_sources(self, strangers: list[Path]) -> None:
        """Other recipes are composed only here, where a file that we didn't write is about to go."""
        project, doomed = self._context.project, {path.resolve() for path in strangers}
        for plan in (
            plan for recipe in (project.all_recipes() if doomed else ()) for plan in recipe.plans.values()
        ):
            for file in (file for pattern in plan.local_inputs for file in expand(pattern, project.root)):
                if (project.root / file).resolve() in doomed:
                    raise WeightsmithError(
                        f"it would overwrite {file}, which {plan.task} reads and no build of ours wrote. "
                        "Move that file out of the artifacts folder, or delete it."
                    )

    def _publish(self, entry: Entry, staged: Path, how: str) -> Report:
        context, seen, job = self._context, self._seen, self._job
        if changed := self._dependencies.changed():
            raise InputChangedError(changed)
        self._activity.set("publishing")
        self._guard([file.path for file in entry.files])
        reason = "asked to build afresh" if self._context.afresh else seen.reason()
        manifest, needs_files = seen.manifest(entry), bool(seen.damage(entry))
        if any(staged.iterdir()):
            context.cache.keep(entry, staged, self._warn)
        if not needs_files:
            # The right bytes are there already, so whatever watches those files sees no change.
            remove_path(staged)
        elif how != "built":
            sync_tree(staged)
        is_current = not needs_files and context.folder.has_manifest(job, manifest)
        if not is_current:
            earlier = [file.path for file in seen.record.entry.files] if seen.record else []
            if needs_files:
                self._spare_sources(
                    context.folder.strangers(job, [file.path for file in entry.files], earlier)
                )
            context.records.distrust(self._plan)
            context.folder.publish(job, staged, entry.files, manifest, earlier, self._siblings)
        self._record(entry)

        files = tuple(seen.folder / file.path for file in entry.files)
        result = Result(job.task, "built", reason, files, seen.folder / self._plan.manifest_file)
        if how == "built":
            result = dataclasses.replace(result, reason=reason if needs_files else f"{reason}; same bytes")
        elif needs_files or not (is_current or how == "checked"):
            result = dataclasses.replace(result, outcome="restored")
        else:
            result = dataclasses.replace(result, outcome="fresh", reason=reason if how == "checked" else "")
        return Report(
            result,
            rechecked=how == "checked" and not needs_files,
            size=sum(file.size for file in entry.files),
            source_size=self._source_size(),
            checks=entry.checks,
            summary=escape_controls(entry.summary),
        )

    def _record(self, entry: Entry) -> None:
        context, dependencies, root = self._context, self._dependencies, self._context.project.root
        outputs = context.folder.stamps(self._job, entry.files)
        found = entry.build_found | entry.check_found
        stamps = dependencies.stamps | {portable_path(path, root): stamp for path, stamp in outputs.items()}
        snapshot = Snapshot(
            key=context.records.key(self._plan),
            stamps=stamps,
            globs=dependencies.globs,
            ambient=dependencies.ambient
            | {key: value for key, value in found.items() if not key.startswith("code:")},
            root=str(root) if any(map(os.path.isabs, stamps)) else None,
            digest=digest_json([(file.path, file.blake3) for file in entry.files]),
        )
        context.records.save(
            self._plan, Record(entry, self._seen.tensors(entry), dependencies.tensor_digests), snapshot
        )

    def _source_size(self) -> int | None:
        if self._dependencies.opened:
            return self._dependencies.opened.size
        source = self._job.spec.source
        path = None if isinstance(source, str) else self._context.project.root / source.path
        return path.stat().st_size if path and path.is_file() else None
