"""What a build would do, without doing it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from weightsmith.engine.activity import Activity
from weightsmith.engine.project.plan import Plan
from weightsmith.engine.project.project import Project
from weightsmith.engine.results import failure_message
from weightsmith.engine.sources.downloads import NotDownloadedError
from weightsmith.engine.staleness.assessment import Assessment
from weightsmith.engine.staleness.context import BuildContext
from weightsmith.engine.staleness.reasons import in_brief
from weightsmith.errors import WeightsmithError
from weightsmith.findings import Finding, accepted_failures_in, refuse_warnings, warnings_in
from weightsmith.storage.secrets import Secrets
from weightsmith.threads import usable_cores

# "wait" is for an artifact whose parent is stale: only that one's new bytes can tell.
Action = Literal["none", "build", "restore", "check", "wait", "fail"]


@dataclass(frozen=True)
class Status:
    """What the next build would do for one artifact, and why."""

    task: str
    stale: bool
    action: Action
    reasons: list[str]
    # Those of the published artifact if it is up to date, and those that came up while looking at it.
    warnings: list[Finding] = field(default_factory=list)
    # Those of the published artifact, if it is up to date.
    accepted_failures: list[Finding] = field(default_factory=list)

    @property
    def reason(self) -> str:
        """The first few reasons on one line."""
        return in_brief(self.reasons)


def statuses(project: Project, plans: Sequence[Plan], just_built: bool = False) -> Iterator[Status]:
    """Each plan's status. `plans` must have each parent before the artifacts that are made from it.

    With `just_built`, no server is asked again, and a job that runs every time is taken to have run.
    """
    context = BuildContext(project, usable_cores(), network="reuse" if just_built else "ask")
    earlier: dict[str, Status] = {}
    for plan in plans:
        activity = Activity(plan.task)
        action, reasons = _next_action(context, plan, earlier, activity, just_built)
        is_stale = action != "none"

        warnings = []
        failures = []
        if not is_stale and (record := context.records.load(plan.job.recipe, plan.job.name)):
            warnings += warnings_in(record.entry.checks)
            failures += accepted_failures_in(record.entry.checks)
        for warning in activity.warnings:
            warnings.append(Finding(warning.code, Secrets(plan.job).hide(warning.message)))
        earlier[plan.task] = Status(plan.task, is_stale, action, reasons, warnings, failures)
        yield earlier[plan.task]


def _next_action(
    context: BuildContext, plan: Plan, earlier: Mapping[str, Status], activity: Activity, just_built: bool
) -> tuple[Action, list[str]]:
    """The action for one artifact, and its reasons, given the statuses of those that it is made from."""
    job = plan.job
    for needed in job.needs:
        if needed.task in earlier and earlier[needed.task].action not in ("none", "check"):
            if context.records.load(job.recipe, job.name) is None:
                return "wait", ["first build"]
            return "wait", [f"{needed.task} is stale"]

    snapshot = context.records.fresh_snapshot(plan)
    if snapshot and not snapshot.is_remote:
        return "none", []

    try:
        action, reasons = _action_by_content(context, plan, activity, just_built)
    except NotDownloadedError as error:
        action, reasons = "build", [str(error)]
    except (WeightsmithError, OSError) as error:
        action, reasons = "fail", [failure_message(error)]
    return action, list(map(Secrets(job).hide, reasons))


def _action_by_content(
    context: BuildContext, plan: Plan, activity: Activity, just_built: bool
) -> tuple[Action, list[str]]:
    inputs = context.inputs_of(plan, activity)
    if context.records.is_fresh(plan):
        # Nothing has changed on this machine. This raises NotDownloadedError if something has on a server.
        inputs.ask_servers()
        return "none", []

    assessment = Assessment(context, inputs, activity, just_built)
    for entry, is_checked in assessment.reusable():
        if is_checked and context.project.settings.project.strict:
            refuse_warnings(entry.checks)
        if not assessment.damage(entry):
            if not is_checked:
                return "check", assessment.reasons()
            if context.folder.has_manifest(plan.job, assessment.manifest(entry)):
                return "none", []
            return "restore", assessment.reasons()
        is_published = all(assessment.published_copy(entry, file) for file in entry.files)
        if is_published or context.cache.has_files(entry, assessment.edited(entry), activity.warn):
            return "restore", assessment.reasons()
    return "build", assessment.reasons()
