"""Where our actions leave word for the reporter, which doit makes and tells nothing."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from weightsmith.engine.activity import Activity
    from weightsmith.engine.project.plan import Plan
    from weightsmith.engine.project.project import Project


class Board:
    def __init__(self) -> None:
        self.project: Project | None = None
        # The reporter that doit has made, if it is ours.
        self.reporter: Any = None
        # All by task name. A task that was run early is reported once.
        self.outcomes: dict[str, str] = {}
        self.new_warnings: dict[str, int] = {}
        self.plans: dict[str, Plan] = {}
        self.running: dict[str, Activity] = {}
        # How many warnings each artifact has that needed no work.
        self.warnings: dict[str, int] = {}

    @contextmanager
    def showing(self, activity: Activity) -> Iterator[Activity]:
        self.running[activity.task] = activity
        try:
            yield activity
        finally:
            del self.running[activity.task]


board = Board()
