"""What a summary says. These structs are its JSON, so a change of their meaning needs a new version."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import msgspec

from weightsmith.engine.project.plan import Plan
from weightsmith.engine.project.project import Project
from weightsmith.engine.records import Records
from weightsmith.engine.results import Result, ShownResult, was_not_run
from weightsmith.findings import accepted_failures_in, notes_in, warnings_in
from weightsmith.schema.job import EnvText
from weightsmith.storage.paths import portable_path
from weightsmith.storage.secrets import HIDDEN, Secrets, is_key
from weightsmith.tasks.journal import Entry
from weightsmith.tasks.reporter import verdict_phrases

# Shows that a file is our summary, and so may be replaced.
GENERATOR = "Weightsmith summary"
_FINDING_KEYS = ("warnings", "notes")
# A failed command or an exception may hold any password, and nothing tells which words those are.
_USERS_FAILURE = "doit's output has the reason"

# "error" is for a run that doit gave up, as when a recipe can't be read. "running" stays after a kill.
Status = Literal["passed", "failed", "error", "interrupted", "running"]


class ShownFinding(msgspec.Struct):
    """A finding. Its severity is `accepted failure`, `warning` or `note`."""

    severity: str
    code: str
    message: str


class TaskSummary(msgspec.Struct):
    """One task. For `outcome` and `reason`, see the journal's Entry."""

    task: str
    kind: Literal["artifact", "report", "release", "user"]
    outcome: str
    reason: str
    seconds: float | None
    # The failure is an earlier run's, which `doit report` has not tried again.
    remembered: bool = False
    # The artifact, the report or the release's folder, if it is there and up to date.
    path: str | None = None
    size: int | None = None
    # The checks in the words of the build's line, and as in the manifest.
    verdict: str | None = None
    checks: dict[str, Any] = {}
    findings: list[ShownFinding] = []


class Summary(msgspec.Struct, kw_only=True):
    """One run."""

    generator: str = GENERATOR
    schema_version: int = 1
    status: Status
    # In UTC, as ISO 8601.
    started: str
    seconds: float = 0.0
    # What went wrong outside any task.
    error: str | None = None
    # The number of tasks with each outcome.
    counts: dict[str, int] = {}
    tasks: list[TaskSummary] = []


class Redactor:
    """Takes secrets, and the project's place on this machine, out of messages."""

    def __init__(self, root: os.PathLike[str], assignments: Iterable[str], *data: Any) -> None:
        """`assignments` are the command line's, and `data` is as for Secrets."""
        self._prefix = os.path.join(root, "")
        self._secrets = Secrets(*data)
        # A program's output may repeat a credential that no recipe names.
        values = [*os.environ.items(), *(text.partition("=")[::2] for text in assignments)]
        self._keys = sorted((value for name, value in values if is_key(name, value)), key=len, reverse=True)

    def __call__(self, text: str) -> str:
        text = self._secrets.hide(text)
        for key in self._keys:
            text = text.replace(key, HIDDEN)
        # A file's name may hold bytes that are not UTF-8.
        return text.replace(self._prefix, "").encode(errors="backslashreplace").decode()


def redactor_of(project: Project, plans: Iterable[Plan]) -> Redactor:
    """The redactor that knows the secrets of the settings and of these artifacts."""
    env_texts: list[EnvText] = list(project.env_texts)
    assignments = [override.text for override in project.overrides]
    return Redactor(project.root, assignments, project.settings, env_texts, *(plan.job for plan in plans))


def count_outcomes(tasks: Sequence[TaskSummary]) -> dict[str, int]:
    """The number of tasks with each outcome."""
    return dict(Counter(task.outcome for task in tasks))


def summarize_tasks(
    project: Project, plans: Mapping[str, Plan], entries: Mapping[str, Entry], outputs: Mapping[str, str]
) -> list[TaskSummary]:
    """A summary of each entry. `outputs` has the paths that our `report` and `release` write."""
    records = Records(project)
    redact = redactor_of(project, plans.values())
    tasks = []
    for name, entry in entries.items():
        seconds = None if entry.seconds is None else round(entry.seconds, 3)
        task = TaskSummary(name, "user", entry.outcome, redact(entry.reason), seconds)
        if name in plans:
            task.kind = "artifact"
            _add_artifact(task, project, plans[name], entry, records, redact)
        elif name in outputs:
            task.kind = "report" if name == "report" else "release"
            if entry.outcome == "done":
                task.path = outputs[name]
        else:
            task.task = redact(name)
            if entry.outcome == "failed":
                task.reason = _USERS_FAILURE
        tasks.append(task)
    return tasks


def _add_artifact(
    task: TaskSummary,
    project: Project,
    plan: Plan,
    outcome: Entry,
    records: Records,
    redact: Redactor,
) -> None:
    report = outcome.report
    if report is not None:
        task.remembered = report.is_remembered
        task.findings = [ShownFinding("warning", each.code, redact(each.message)) for each in report.warnings]
    if not outcome.is_success:
        # The files that are on the disk, if any, are from an earlier build.
        return
    task.path = portable_path(project.artifacts_dir / plan.job.recipe / plan.job.file, project.root)
    record = records.load(plan.job.recipe, plan.job.name)
    if record is not None:
        entry = record.entry
        report = ShownResult(
            Result(plan.task, "fresh", ""),
            size=sum(file.size for file in entry.files),
            checks=entry.checks,
            is_not_run=was_not_run(plan, entry.checks),
            summary=entry.summary,
        )
    if report is None:
        return

    checks = Secrets(plan.job).hide_echoes(report.checks)
    task.size = report.size
    task.verdict = redact(", ".join(verdict_phrases(report)))
    task.checks = {name: result for name, result in checks.items() if name not in _FINDING_KEYS}
    by_severity = {
        "accepted failure": accepted_failures_in(checks),
        "warning": warnings_in(checks),
        "note": notes_in(checks),
    }
    for severity, findings in by_severity.items():
        task.findings += [ShownFinding(severity, each.code, redact(each.message)) for each in findings]
