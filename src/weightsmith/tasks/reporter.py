"""Prints a line for each artifact, and a summary. The user's own tasks are reported as doit reports them."""

from __future__ import annotations

import re
import time
from collections import Counter
from typing import IO, TYPE_CHECKING, Any

from doit.exceptions import UnmetDependency
from doit.reporter import ConsoleReporter

from weightsmith.findings import Finding, accepted_failures_in, notes_in, warnings_in
from weightsmith.storage.urls import redact
from weightsmith.tasks.progress import WIDE, Terminal, board, wrapped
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
    "warning": "yellow",
    "note": "blue",
    "report": "green",
    "release": "green",
}
# What follows the word that starts a line is indented by this.
_INDENT = " " * 10
_NARROWEST_TEXT = 30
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
            self._line(task.name, None, task.meta["note"])
        elif report and report.word != "up to date":
            if _record_outcome(task, report.word):
                self._show_result(task.name, report)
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
        if is_skipped and task.name == "report":
            # It is written all the same, after the last task.
            return
        if is_skipped:
            outcome = "skipped"
            message = f"needs {fail.message}"
        else:
            outcome = "failed"
            message = fail.get_msg().strip()
        if _record_outcome(task, outcome):
            self._line(outcome, task.name, message)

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

    def _show_result(self, task: str, report: ShownResult) -> None:
        self._show_figures(task, report)
        for failure in accepted_failures_in(report.checks):
            self._line("accepted", task, escape_controls(str(failure)))
        warnings = warnings_in(report.checks)
        board.new_warnings[task] = len(warnings)
        for warning in warnings:
            self._line("warning", task, escape_controls(str(warning)))
        for note in notes_in(report.checks):
            self._line("note", task, escape_controls(str(note)))

    def _show_run_warnings(self, report: ShownResult | None) -> None:
        """Show the warnings that are about this run and not about the artifact, each only once."""
        if report is None:
            return
        for warning in report.warnings:
            if warning not in self._shown_warnings:
                self._shown_warnings.add(warning)
                self._line("warning", None, str(warning))

    def _line(self, word: str, task: str | None, text: str) -> None:
        """Write one line. If a terminal is too narrow for it, the text goes below the task's name."""
        name = "" if task is None else f"{task.ljust(self._name_width)}  "
        text = redact(text)
        lines = f"{name}{text}".split("\n")
        room = self._room()
        if room is not None and max(map(len, lines)) > room:
            lines = wrapped(text, room)
            if task is not None:
                lines.insert(0, task)
        self._write_lines(word, lines)

    def _show_figures(self, task: str, report: ShownResult) -> None:
        """One line for a pipe or a wide terminal. Otherwise the figures go below the name and reason."""
        size = format_size(report.size)
        share = ""
        if report.source_size:
            share = f"{report.size / report.source_size:.0%} of source"
        verdict = escape_controls(", ".join(verdict_phrases(report)))
        reason = redact(f"({report.result.reason})")

        line = f"{task.ljust(self._name_width)}  {size:>7}  {share:>14}  {report.seconds:4.1f} s  {verdict}"
        room = self._room()
        if room is None or (room + len(_INDENT) >= WIDE and len(f"{line}  {reason}") <= room):
            self._write_lines(report.word, [f"{line}  {self._terminal.styled(reason, 'dim')}"])
            return

        figures = "  ".join(filter(None, [size, share, f"{report.seconds:.1f} s", verdict]))
        lines = [task, *_broken_at_commas(figures, room)]
        if len(f"{task}  {reason}") <= room:
            lines[0] += f"  {self._terminal.styled(reason, 'dim')}"
        else:
            lines += [self._terminal.styled(piece, "dim") for piece in wrapped(reason, room)]
        self._write_lines(report.word, lines)

    def _room(self) -> int | None:
        """The terminal's columns after a line's first word. None for a pipe."""
        columns = self._terminal.columns
        if columns is None:
            return None
        return max(columns - len(_INDENT), _NARROWEST_TEXT)

    def _write_lines(self, word: str, lines: list[str]) -> None:
        styled_word = self._terminal.styled(word.ljust(8), _STYLES[word])
        text = f"\n{_INDENT}".join(lines)
        self.write(f"{styled_word}  {text}\n")


def _broken_at_commas(text: str, columns: int) -> list[str]:
    lines: list[str] = []
    for phrase in re.split("(?<=,) ", text):
        if lines and len(f"{lines[-1]} {phrase}") <= columns:
            lines[-1] += f" {phrase}"
        else:
            lines += wrapped(phrase, columns)
    return lines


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


def verdict_phrases(report: ShownResult) -> list[str]:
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
