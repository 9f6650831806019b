"""A line for each artifact, and a summary. The user's own tasks are reported as doit reports them."""

from __future__ import annotations

import time
from collections import Counter
from typing import IO, TYPE_CHECKING, Any

from doit.exceptions import UnmetDependency
from doit.reporter import ConsoleReporter

from weightsmith.checks.warnings import describe, warnings_in
from weightsmith.tasks.board import board
from weightsmith.tasks.terminal import Terminal
from weightsmith.text import escape_controls
from weightsmith.units import counted, format_size

if TYPE_CHECKING:
    from weightsmith.engine.results import ShownResult

_STYLES = {"built": "green", "restored": "cyan", "checked": "cyan", "failed": "red", "skipped": "yellow"}
_ORDER = ("built", "restored", "checked", "up to date", "failed", "skipped")


class Reporter(ConsoleReporter):  # type: ignore[misc]
    desc = "a line per artifact"

    def __init__(self, outstream: IO[str], options: dict[str, Any]) -> None:
        super().__init__(outstream, options)
        self._terminal = Terminal(outstream)
        self._started = time.monotonic()
        self._counts: Counter[str] = Counter()
        self._warned: set[str] = set()
        self._width = min(max(map(len, board.plans), default=0), 40)

    def write(self, text: str) -> None:
        self._terminal.write(text)

    def execute_task(self, task: Any) -> None:
        if _is_ours(task):
            self._terminal.watch()
        else:
            super().execute_task(task)

    def skip_uptodate(self, task: Any) -> None:
        if task.name in board.plans:
            self._up_to_date(task.name, None)
        else:
            super().skip_uptodate(task)

    def add_success(self, task: Any) -> None:
        report = report_of(task)
        self._show_warnings(report)
        if _is_ours(task) and "note" in task.meta:
            self.write(f"{self._terminal.styled(task.name.ljust(8), 'green')}  {task.meta['note']}\n")
        elif report and (report.rechecked or report.result.outcome != "fresh"):
            self._line(
                "checked" if report.rechecked else report.result.outcome, task.name, self._figures(report)
            )
            for warning in warnings_in(report.checks):
                self._counts["warning"] += 1
                self._warning(f"{task.name.ljust(self._width)}  {escape_controls(describe(warning))}")
        elif task.name in board.plans:
            self._up_to_date(task.name, report)

    def add_failure(self, task: Any, fail: Any) -> None:
        is_unmet = isinstance(fail, UnmetDependency)
        if _is_ours(task):
            self._show_warnings(report_of(task))
            message = f"needs {fail.message}" if is_unmet else fail.get_msg().strip()
            self._line("skipped" if is_unmet else "failed", task.name, message.replace("\n", "\n" + " " * 10))
        elif not (is_unmet and not task.actions):
            super().add_failure(task, fail)

    def complete_run(self) -> None:
        self._terminal.close()
        super().complete_run()
        counts = ", ".join(f"{self._counts[word]} {word}" for word in _ORDER if self._counts[word])
        if counts:
            total = self._counts["warning"] + self._counts["earlier warning"]
            warnings = f", {counted(total, 'warning')}" if total else ""
            hint = " (`weightsmith status` lists them)" if self._counts["earlier warning"] else ""
            self.write(f"{counts}{warnings} in {time.monotonic() - self._started:.1f} s{hint}\n")
        elif board.project and not board.project.files:
            self.write("recipes/ holds no recipe yet. Make one with: weightsmith init CHECKPOINT\n")

    def _line(self, word: str, task: str, rest: str) -> None:
        self._counts[word] += 1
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

    def _up_to_date(self, task: str, report: ShownResult | None) -> None:
        self._counts["up to date"] += 1
        self._counts["earlier warning"] += (
            len(warnings_in(report.checks)) if report else board.warnings.get(task, 0)
        )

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
