"""What a build would do, without doing it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from weightsmith.checks.warnings import refuse_warnings, warnings_in
from weightsmith.engine.activity import Activity
from weightsmith.engine.failures import failure_message
from weightsmith.engine.project.plan import Plan
from weightsmith.engine.project.project import Project
from weightsmith.engine.sources.downloads import NotDownloadedError
from weightsmith.engine.staleness.assessment import Assessment, BuildContext
from weightsmith.engine.staleness.reasons import in_brief
from weightsmith.errors import WeightsmithError
from weightsmith.storage.secrets import Secrets
from weightsmith.tensors.parallel import usable_cores


@dataclass(frozen=True)
class Status:
    task: str
    stale: bool
    # "wait" is for an artifact whose parent is stale: only that one's new bytes can tell.
    action: Literal["none", "build", "restore", "check", "wait", "fail"]
    reasons: list[str]
    # Those of the artifact that is there, if it is up to date.
    warnings: list[dict[str, str]] = field(default_factory=list)

    @property
    def reason(self) -> str:
        return in_brief(self.reasons)


def statuses(project: Project, plans: Sequence[Plan], just_built: bool = False) -> Iterator[Status]:
    """`plans` has each parent before the artifacts that are made from it.

    With `just_built`, no server is asked again, and a script without `deps` is taken to have run.
    """
    context = BuildContext(project, usable_cores(), network="reuse" if just_built else "ask")
    known: dict[str, Status] = {}
    for plan in plans:
        activity = Activity(plan.task)
        needed = (known[job.task] for job in plan.job.needs if job.task in known)
        if parent := next((each for each in needed if each.action not in ("none", "check")), None):
            is_new = context.records.load(plan.job.recipe, plan.job.name) is None
            status = Status(plan.task, True, "wait", ["first build" if is_new else f"{parent.task} is stale"])
        elif (snapshot := context.records.fresh_snapshot(plan)) and not snapshot.is_remote:
            status = Status(plan.task, False, "none", [])
        else:
            try:
                status = _assess(context, plan, activity, just_built)
            except NotDownloadedError as error:
                status = Status(plan.task, True, "build", [str(error)])
            except (WeightsmithError, OSError) as error:
                status = Status(plan.task, True, "fail", [failure_message(error)])
            status = replace(status, reasons=list(map(Secrets(plan.job).hide, status.reasons)))
        if not status.stale and (record := context.records.load(plan.job.recipe, plan.job.name)):
            status = replace(status, warnings=warnings_in(record.entry.checks))
        remarks = [
            {"code": "not-checked", "message": Secrets(plan.job).hide(text)} for text in activity.warnings
        ]
        known[plan.task] = status = replace(status, warnings=[*status.warnings, *remarks])
        yield status


def _assess(context: BuildContext, plan: Plan, activity: Activity, just_built: bool) -> Status:
    seen = Assessment(context, plan, activity)
    seen.dependencies.trusts_scripts |= just_built
    if context.records.is_fresh(plan):
        seen.dependencies.ask_servers()
        return Status(plan.task, False, "none", [])
    for entry, is_checked in seen.reusable():
        if is_checked and context.project.settings.project.strict:
            refuse_warnings(entry.checks)
        if not seen.damage(entry):
            if not is_checked:
                return Status(plan.task, True, "check", seen.reasons())
            if context.folder.has_manifest(plan.job, seen.manifest(entry)):
                return Status(plan.task, False, "none", [])
            return Status(plan.task, True, "restore", seen.reasons())
        is_here = all(seen.published_copy(entry, file) for file in entry.files)
        if is_here or context.cache.has_files(entry, activity.warnings.append):
            return Status(plan.task, True, "restore", seen.reasons())
    return Status(plan.task, True, "build", seen.reasons())
