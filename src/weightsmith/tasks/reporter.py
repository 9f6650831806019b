"""A line for each artifact, and a summary. The user's own tasks are reported as doit reports them."""

from __future__ import annotations

import time
from collections import Counter
from typing import IO, TYPE_CHECKING, Any

from doit.exceptions import UnmetDependency
from doit.reporter import ConsoleReporter

from weightsmith.checks.warnings import describe, warnings_in
from weightsmith.tasks.board import board
from weightsmith.tasks.progress import Terminal
from weightsmith.text import escape_controls
from weightsmith.units import counted, format_size

if TYPE_CHECKING:
    from weightsmith.engine.results import ShownResult

_STYLES = {"built": "green", "restored": "cyan", "checked": "cyan", "failed": "red", "skipped": "yellow"}
_ORDER = ("built", "restored", "checked", "up to date", "failed", "skipped")
# The outcome of a task of the user's, which the summary leaves out.
_THEIRS = "theirs"


class Reporter(ConsoleReporter):  # type: ignore[misc]
    desc = "a line per artifact"

    def __init__(self, outstream: IO[str], options: dict[str, Any]) -> None:
        super().__init__(outstream, options)
        self._terminal = Terminal(outstream)
        self._started = time.monotonic()
        self._warned: set[str] = set()
        self._width = min(max(map(len, board.plans), default=0), 40)

    def initialize(self, tasks: Any, selected_tasks: Any) -> None:
        board.reporter = self

    def close(self) -> None:
        self._terminal.close()

    def write(self, text: str) -> None:
        self._terminal.write(text)

    def execute_task(self, task: Any) -> None:
        if _is_ours(task):
            self._terminal.watch()
        elif _is_news(task, _THEIRS):
            super().execute_task(task)

    def skip_uptodate(self, task: Any) -> None:
        if task.name in board.plans:
            _is_news(task, "up to date")
        elif _is_news(task, _THEIRS):
            super().skip_uptodate(task)

    def add_success(self, task: Any) -> None:
        report = report_of(task)
        self._show_warnings(report)
        if _is_ours(task) and "note" in task.meta:
            self.write(f"{self._terminal.styled(task.name.ljust(8), 'green')}  {task.meta['note']}\n")
        elif report and (report.rechecked or report.result.outcome != "fresh"):
            word = "checked" if report.rechecked else report.result.outcome
            if _is_news(task, word):
                self._line(word, task.name, self._figures(report))
                board.new_warnings[task.name] = len(warnings_in(report.checks))
                for warning in warnings_in(report.checks):
                    self._warning(f"{task.name.ljust(self._width)}  {escape_controls(describe(warning))}")
        elif task.name in board.plans and _is_news(task, "up to date") and report:
            board.warnings[task.name] = len(warnings_in(report.checks))

    def add_failure(self, task: Any, fail: Any) -> None:
        is_unmet = isinstance(fail, UnmetDependency)
        if _is_ours(task):
            self._show_warnings(report_of(task))
            message = f"needs {fail.message}" if is_unmet else fail.get_msg().strip()
            if _is_news(task, word := "skipped" if is_unmet else "failed"):
                self._line(word, task.name, message.replace("\n", "\n" + " " * 10))
        elif not (is_unmet and not task.actions):
            super().add_failure(task, fail)

    def complete_run(self) -> None:
        self.close()
        super().complete_run()
        tally = Counter(board.outcomes.values())
        counts = ", ".join(f"{tally[word]} {word}" for word in _ORDER if tally[word])
        if counts:
            fresh = (task for task, word in board.outcomes.items() if word == "up to date")
            earlier = sum(board.warnings.get(task, 0) for task in fresh)
            total = earlier + sum(board.new_warnings.values())
            warnings = f", {counted(total, 'warning')}" if total else ""
            hint = " (`weightsmith status` lists them)" if earlier else ""
            self.write(f"{counts}{warnings} in {time.monotonic() - self._started:.1f} s{hint}\n")
        elif board.project and not board.project.files:
            self.write("recipes/ holds no recipe yet. Make one with: weightsmith init CHECKPOINT\n")

    def _line(self, word: str, task: str, rest: str) -> None:
        self.write(
            f"{self._terminal.styled(word.ljust(8), _STYLES[word])}  {task.ljust(self._width)}  {rest}\n"
        )

    def _show_warnings(self, report: ShownResult | None) -> None:
        for warning in report.warnings if report else ():
            if warning not in self._warned:
                self._warned.add(warning)
                self._warning(warning)

    def _warning(self, text: str) -> None:
        self.write(f"{self._terminal.styled('warning ', 'yellow')}  {text}\n")

    def _figures(self, report: ShownResult) -> str:
        share = f"{report.size / report.source_size:.0%} of source" if report.source_size else ""
        parts = (
            f"{format_size(report.size):>7}  {share:>14}",
            f"{report.seconds:4.1f} s",
            ", ".join(filter(None, ["ok", *_check_figures(report.checks), report.summary])),
            self._terminal.styled(f"({report.result.reason})", "dim"),
        )
        return "  ".join(parts)


def report_of(task: Any) -> ShownResult | None:
    report: ShownResult | None = task.meta.get("report") if _is_ours(task) else None
    return report


def _is_news(task: Any, outcome: str) -> bool:
    """Note a task's outcome. False if it has one already, from being run early."""
    is_news = task.name not in board.outcomes
    board.outcomes.setdefault(task.name, outcome)
    return is_news


def _is_ours(task: Any) -> bool:
    return "weightsmith" in (task.meta or {})


def _check_figures(checks: dict[str, Any]) -> list[str]:
    figures = []
    if outputs := checks.get("outputs"):
        figures.append(f"error {outputs['error']:.2g}")
        if "samples" in outputs:
            figures.append(counted(outputs["samples"], "real sample" if outputs["real"] else "noise sample"))
    if logits := checks.get("logits"):
        figures.append(f"KL {logits['kl_divergence']:.2g} in {logits['runtime']}")
    if top1 := checks.get("top1"):
        figures.append(f"top-1 {top1['agreement']:.1%}")
    if accuracy := checks.get("accuracy"):
        figures.append(f"accuracy {accuracy['source']:.1%} → {accuracy['artifact']:.1%}")
    if metric := checks.get("metric"):
        figures.append(f"metric {metric['source']:.4g} → {metric['artifact']:.4g}")
    return figures
