"""Prints a line for each artifact, and a summary. The user's own tasks are reported as doit reports them."""

from __future__ import annotations

import time
from collections import Counter
from typing import IO, TYPE_CHECKING, Any

from doit.exceptions import UnmetDependency
from doit.reporter import ConsoleReporter

from weightsmith.findings import Finding, accepted_failures_in, notes_in, warnings_in
from weightsmith.tasks.progress import Terminal, board
from weightsmith.text import counted, escape_controls, format_size

if TYPE_CHECKING:
    from weightsmith.engine.results import ShownResult

# The colour of each word that starts a line.
_STYLES = {
    "built": "green",
    "restored": "cyan",
    "checked": "cyan",
    "failed": "red",
    "accepted": "red",
    "skipped": "yellow",
    "note": "blue",
}
_SUMMARY_ORDER = ("built", "restored", "checked", "up to date", "failed", "skipped")
# The outcome of a task of the user's, which the summary leaves out.
_USER_TASK = "user task"


class Reporter(ConsoleReporter):  # type: ignore[misc]
    """A doit reporter. doit calls these methods as each task starts and ends."""

    desc = "a line per artifact"

    def __init__(self, outstream: IO[str], options: dict[str, Any]) -> None:
        super().__init__(outstream, options)
        self._terminal = Terminal(outstream)
        self._started = time.monotonic()
        self._shown_warnings: set[Finding] = set()
        self._name_width = min(max(map(len, board.plans), default=0), 40)

    def initialize(self, tasks: Any, selected_tasks: Any) -> None:
        """Let tasks that are run early use this reporter too."""
        board.reporter = self

    def close(self) -> None:
        """Stop showing progress."""
        self._terminal.close()

    def write(self, text: str) -> None:
        self._terminal.write(text)

    def execute_task(self, task: Any) -> None:
        if _is_ours(task):
            self._terminal.watch()
        elif _record_outcome(task, _USER_TASK):
            super().execute_task(task)

    def skip_uptodate(self, task: Any) -> None:
        if task.name in board.plans:
            _record_outcome(task, "up to date")
        elif _record_outcome(task, _USER_TASK):
            super().skip_uptodate(task)

    def add_success(self, task: Any) -> None:
        report = report_of(task)
        self._show_run_warnings(report)
        if _is_ours(task) and "note" in task.meta:
            # It is `report` or `release`.
            self.write(f"{self._terminal.styled(task.name.ljust(8), 'green')}  {task.meta['note']}\n")
        elif report and (report.rechecked or report.result.outcome != "fresh"):
            outcome = "checked" if report.rechecked else report.result.outcome
            if _record_outcome(task, outcome):
                self._show_result(outcome, task.name, report)
        elif task.name in board.plans:
            is_first_report = _record_outcome(task, "up to date")
            if is_first_report and report:
                board.warnings[task.name] = len(warnings_in(report.checks))

    def add_failure(self, task: Any, fail: Any) -> None:
        is_skipped = isinstance(fail, UnmetDependency)
        if not _is_ours(task):
            is_skipped_group = is_skipped and not task.actions
            if not is_skipped_group:
                super().add_failure(task, fail)
            return
        self._show_run_warnings(report_of(task))
        if is_skipped:
            outcome = "skipped"
            message = f"needs {fail.message}"
        else:
            outcome = "failed"
            message = fail.get_msg().strip()
        if _record_outcome(task, outcome):
            self._line(outcome, task.name, message.replace("\n", "\n" + " " * 10))

    def complete_run(self) -> None:
        """Print the summary."""
        self.close()
        super().complete_run()
        tally = Counter(board.outcomes.values())
        counts = [f"{tally[outcome]} {outcome}" for outcome in _SUMMARY_ORDER if tally[outcome]]
        if counts:
            self._show_summary(counts)
        elif board.project and not board.project.files:
            self.write("recipes/ holds no recipe yet. Make one with: weightsmith init CHECKPOINT\n")

    def _show_summary(self, counts: list[str]) -> None:
        up_to_date = [task for task, outcome in board.outcomes.items() if outcome == "up to date"]
        earlier_warnings = sum(board.warnings.get(task, 0) for task in up_to_date)
        warnings = earlier_warnings + sum(board.new_warnings.values())
        summary = ", ".join(counts)
        if warnings:
            summary += f", {counted(warnings, 'warning')}"
        summary += f" in {time.monotonic() - self._started:.1f} s"
        if earlier_warnings:
            summary += " (`weightsmith status` lists them)"
        self.write(f"{summary}\n")

    def _show_result(self, outcome: str, task: str, report: ShownResult) -> None:
        self._line(outcome, task, self._figures(report))
        for failure in accepted_failures_in(report.checks):
            self._line("accepted", task, escape_controls(str(failure)))
        warnings = warnings_in(report.checks)
        board.new_warnings[task] = len(warnings)
        for warning in warnings:
            self._warning(f"{task.ljust(self._name_width)}  {escape_controls(str(warning))}")
        for note in notes_in(report.checks):
            self._line("note", task, escape_controls(str(note)))

    def _show_run_warnings(self, report: ShownResult | None) -> None:
        """Show the warnings that are about this run and not about the artifact, each only once."""
        if report is None:
            return
        for warning in report.warnings:
            if warning not in self._shown_warnings:
                self._shown_warnings.add(warning)
                self._warning(str(warning))

    def _line(self, word: str, task: str, rest: str) -> None:
        styled_word = self._terminal.styled(word.ljust(8), _STYLES[word])
        self.write(f"{styled_word}  {task.ljust(self._name_width)}  {rest}\n")

    def _warning(self, text: str) -> None:
        self.write(f"{self._terminal.styled('warning ', 'yellow')}  {text}\n")

    def _figures(self, report: ShownResult) -> str:
        share = ""
        if report.source_size:
            share = f"{report.size / report.source_size:.0%} of source"
        parts = (
            f"{format_size(report.size):>7}  {share:>14}",
            f"{report.seconds:4.1f} s",
            escape_controls(", ".join(_verdict(report))),
            self._terminal.styled(f"({report.result.reason})", "dim"),
        )
        return "  ".join(parts)


def report_of(task: Any) -> ShownResult | None:
    """What the action of one of our tasks has left for the reporter, if it had work to do."""
    if not _is_ours(task):
        return None
    report: ShownResult | None = task.meta.get("report")
    return report


def _record_outcome(task: Any, outcome: str) -> bool:
    """Note a task's outcome. False if it has one already, from being run early."""
    if task.name in board.outcomes:
        return False
    board.outcomes[task.name] = outcome
    return True


def _is_ours(task: Any) -> bool:
    return "weightsmith" in (task.meta or {})


def _verdict(report: ShownResult) -> list[str]:
    """`ok` or the failures that were accepted, and then what was measured."""
    # A build with nothing to do imports this module, and doesn't need the engine.
    from weightsmith.engine import phrases

    checks = report.checks
    verdict = phrases.failure_phrases(checks) or ["ok"]
    if report.is_not_run:
        verdict.append("not run")
    if outputs := checks.get("outputs"):
        verdict += [f"error {outputs['error']:.2g}", *phrases.run_phrases(outputs)]
    if logits := checks.get("logits"):
        runtime = f" in {logits['runtime']}" if "runtime" in logits else ""
        verdict.append(f"KL {logits['kl_divergence']:.2g}{runtime}")
    verdict += phrases.gate_phrases(checks)
    verdict += phrases.range_phrases(checks)
    verdict += phrases.accepted_warning_phrases(checks)
    if report.summary:
        verdict.append(report.summary)
    return verdict
