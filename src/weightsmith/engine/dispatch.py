"""Having one job written and checked: in this process, by a worker or on a cluster."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import msgspec

from weightsmith.engine.activity import Activity
from weightsmith.engine.entry import Entry
from weightsmith.engine.guard import Guard
from weightsmith.engine.publish.manifest import describe_files
from weightsmith.engine.run.execute import KIND_FILE, JobOutput, JobRequest, execute
from weightsmith.engine.staleness.assessment import BuildContext
from weightsmith.engine.staleness.dependencies import Dependencies
from weightsmith.memory import job_memory
from weightsmith.schema.model import MODEL_KEYS
from weightsmith.storage.digests import digest_json
from weightsmith.storage.stamps import stamp


class Executor(Protocol):
    """Runs requests somewhere else, and leaves their files in the request's staging folder."""

    def run(self, request: JobRequest, progress: Callable[[str], None]) -> JobOutput: ...

    def notes(self) -> list[str]:
        """Warnings that have not been shown yet."""

    def retire(self) -> None:
        """Forget loaded code: it has changed."""

    def close(self) -> None: ...


class Dispatch:
    def __init__(
        self,
        context: BuildContext,
        dependencies: Dependencies,
        guard: Guard,
        executor: Executor,
        activity: Activity,
        log: Path,
    ) -> None:
        self._context, self._dependencies, self._guard = context, dependencies, guard
        self._executor, self._activity, self._log = executor, activity, log
        self._plan, self._job = dependencies.plan, dependencies.plan.job

    def run(self, staged: Path, written: Entry | None) -> Entry:
        """Write and check; or with `written`, whose files are staged, only check."""
        dependencies = self._dependencies
        # Every declared file is stamped before the job reads it.
        _ = dependencies.declared, dependencies.declared_check
        self._guard.protect_own_recipe([self._job.file])
        request = job_request(
            self._context, dependencies, staged, self._log, written.details if written else None
        )
        is_remote = self._plan.needs_worker or self._context.project.settings.project.cluster.address
        # Other artifacts' files are copied where they lie.
        if is_remote and not self._job.members:
            self._activity.set("starting a worker")
            output = self._executor.run(request, self._activity.set)
            self._activity.warnings += self._executor.notes()
        else:
            dependencies.materials.progress, dependencies.materials.log = self._activity.set, self._log
            dependencies.follow_reading("checking" if written else "writing")
            output = execute(dependencies.format, dependencies.materials, staged, request.details)
        self._activity.warnings += dependencies.notes()
        build_found, check_found = map(dependencies.as_seen_here, (output.build_found, output.check_found))
        self._activity.set("hashing")
        return Entry(
            build=dependencies.build,
            build_found=written.build_found if written else build_found,
            check=dependencies.check,
            check_found=check_found,
            files=written.files if written else describe_files(staged),
            details=output.details,
            checks=output.checks,
            dropped=output.dropped,
            tensors=dependencies.build.get("tensors:used") or output.tensors,
            summary=output.summary,
        )


def job_request(
    context: BuildContext, dependencies: Dependencies, staged: Path, log: Path, details: dict[str, Any] | None
) -> JobRequest:
    project, plan, spec = context.project, dependencies.plan, dependencies.plan.job.spec
    parent, source = dependencies.materials.parent, dependencies.opened
    shared = msgspec.to_builtins([getattr(spec, key) for key in ("source", *MODEL_KEYS)])
    locations = dict(source.locations) if source else {}
    locations |= {KIND_FILE + name: file for name, file in dependencies.kind_files.items()}
    # A worker's kind remembers one recipe and its files, so a change to either needs a new worker.
    kind = [msgspec.to_builtins(spec), [(n, stamp(file)) for n, file in dependencies.kind_files.items()]]
    deps = [
        dependencies.stamps.get(file)
        for pattern in spec.deps or ()
        for file in dependencies.globs.get(pattern, [pattern])
    ]
    has_model = plan.uses_model or plan.compares
    tensors = source.loaded.weights.names_by_tensor() if source and has_model else ()
    return JobRequest(
        plan=plan.with_source(source.spec) if source else plan,
        root=str(project.root),
        import_roots=project.settings.project.code,
        staging=str(staged),
        log=str(log),
        threads=context.threads,
        locations={path: str(local) for path, local in locations.items()},
        reads=[
            path
            for path, found in dependencies.all_stamps.items()
            if found and not (project.root / path).is_dir()
        ],
        parent=(str(parent.path), parent.details) if parent else None,
        details=details,
        outputs=project.outputs,
        expected=dependencies.expected,
        # Fixed unless it is given, so that model code that loops over a set gives the same bytes.
        hash_seed=os.environ.get("PYTHONHASHSEED") or "0",
        worker_key=digest_json([shared, source.stamps if source else None, deps, spec.kind and kind]),
        memory=job_memory(sum(tensor.size for tensor in tensors)) if has_model else 0,
    )
