"""`doit forget`: our records decide what is built, so they must forget what doit's database does."""

from collections.abc import Mapping, Sequence
from typing import Any

from doit import Globals

from weightsmith.engine.project.plan import Plan
from weightsmith.engine.records import Records


def forget_along(records: Records, plans: Mapping[str, Sequence[Plan]]) -> None:
    """`plans` has the artifacts that each of our tasks stands for. doit chooses among the tasks."""
    database = Globals.dep_manager
    remove, remove_all = database.remove, database.remove_all

    def forget(task: str) -> Any:
        for plan in plans.get(task, ()):
            records.mark_forgotten(plan)
        return remove(task)

    def forget_all() -> Any:
        for task in plans:
            forget(task)
        return remove_all()

    database.remove, database.remove_all = forget, forget_all


def forget_everything() -> None:
    Globals.dep_manager.remove_all()
    print("forgetting all tasks")
