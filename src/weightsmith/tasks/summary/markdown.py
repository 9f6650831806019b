"""A summary as GitHub's Markdown.

Every name and message stands in a code span or a fenced block. Escaping would not do, since GitHub finds
@mentions, issue numbers and emoji in the rendered text.
"""

from weightsmith.release.card.markup import code_span, fence_for
from weightsmith.tasks.progress import wrapped
from weightsmith.tasks.summary.content import Summary, TaskSummary
from weightsmith.text import counted, escape_controls, format_size

# Starts each run's section.
HEADING = "## Weightsmith: "
_TITLES = {
    "passed": "passed",
    "failed": "failed",
    "error": "stopped by an error",
    "interrupted": "interrupted",
    "running": "started",
}
# From what most needs the reader's attention to what least does.
_ORDER = (
    *("failed", "interrupted", "skipped", "not run", "built"),
    *("restored", "checked", "done", "ignored", "up to date"),
)
_TABLE_HEAD = "| Task | Outcome | Size | Time | Checks | Details |\n|---|---|--:|--:|---|---|\n"
# In characters.
_LONGEST_CELL = 300
_LONGEST_MESSAGE = 4000
_COLUMNS = 110
# The bytes that are kept for the table's head and the lines about what is left out.
_RESERVE = 400


def render(summary: Summary, most_bytes: int) -> str:
    """One run's section. If it would be too long, it leaves out what least needs attention, and says so."""
    head = f"\n{HEADING}{_TITLES[summary.status]}\n\n{_totals(summary)}\n\n"
    room = most_bytes - _size(head) - _RESERVE
    if summary.error:
        head += "".join(_that_fit([_block(summary.error)], room))
        room = most_bytes - _size(head) - _RESERVE

    tasks = sorted(summary.tasks, key=_urgency)
    all_messages = [message for task in tasks if (message := _message(task))]
    messages = _that_fit(all_messages, room // 2)
    rows = _that_fit([_row(task) for task in tasks], room - sum(map(_size, messages)))

    text = head
    if rows:
        text += _TABLE_HEAD + "".join(rows) + "\n"
    if len(rows) < len(tasks):
        text += f"Left out for length: {counted(len(tasks) - len(rows), 'task')}.\n\n"
    text += "".join(messages)
    if len(messages) < len(all_messages):
        text += (
            f"Left out for length: the messages of {counted(len(all_messages) - len(messages), 'task')}.\n\n"
        )
    return text


def _totals(summary: Summary) -> str:
    if summary.status == "running":
        return f"At {summary.started}. If no results follow, it is still running, or it was killed."
    counts = [f"{summary.counts[outcome]:,} {outcome}" for outcome in _ORDER if outcome in summary.counts]
    severities = [finding.severity for task in summary.tasks for finding in task.findings]
    for severity in ("accepted failure", "warning"):
        if severity in severities:
            counts.append(counted(severities.count(severity), severity))
    tally = ", ".join(counts) or "No task ran"
    return f"{tally}. The run started at {summary.started} and took {summary.seconds:.1f} s."


def _urgency(task: TaskSummary) -> tuple[bool, bool, bool, int]:
    has_warning = any(finding.severity != "note" for finding in task.findings)
    is_ours_for_all = task.kind in ("report", "release")
    return task.outcome != "failed", not is_ours_for_all, not has_warning, _ORDER.index(task.outcome)


def _row(task: TaskSummary) -> str:
    outcome = "**failed**" if task.outcome == "failed" else task.outcome
    if task.remembered:
        outcome += " earlier"
    size = "" if task.size is None else format_size(task.size)
    time = "" if task.seconds is None else f"{task.seconds:.1f} s"
    cells = [_cell(task.task), outcome, size, time, _cell(task.verdict or ""), _cell(task.reason)]
    return f"| {' | '.join(cells)} |\n"


def _message(task: TaskSummary) -> str:
    """The whole reason for a failure, and the findings. Empty if there are none."""
    lines = [f"{finding.severity} {finding.code}: {finding.message}" for finding in task.findings]
    if task.outcome == "failed":
        lines.insert(0, task.reason)
    if not lines:
        return ""
    return f"### {_code(task.task)}\n\n" + _block("\n".join(lines))


def _cell(text: str) -> str:
    """The first line of the text, for a table. There, a bar must be escaped even in a code span."""
    return _code(text.partition("\n")[0]).replace("|", "\\|")


def _code(text: str) -> str:
    text = _shortened(text.strip(), _LONGEST_CELL)
    if not text:
        return ""
    return code_span(text)


def _block(text: str) -> str:
    text = escape_controls(_shortened(text.replace("\r\n", "\n"), _LONGEST_MESSAGE), keep="\n\t")
    fence = fence_for(text, 3)
    return "\n".join([f"{fence}text", *wrapped(text, _COLUMNS), fence, "\n"])


def _shortened(text: str, longest: int) -> str:
    """Keeps both ends, since a message ends with its remedy and its log."""
    if len(text) <= longest:
        return text
    return f"{text[: longest // 2]} … {text[-longest // 2 :]}"


def _that_fit(pieces: list[str], room: int) -> list[str]:
    for count, piece in enumerate(pieces):
        room -= _size(piece)
        if room < 0:
            return pieces[:count]
    return pieces


def _size(text: str) -> int:
    return len(text.encode())
