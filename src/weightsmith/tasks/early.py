"""Runs a task ahead of doit's order, because a recipe or a job turns out to read what it makes.

doit orders its tasks before any has run, but only composing a recipe or running a job shows what that reads.
A task that is run here is not run again when doit gets to it.
"""

import contextlib
import os
import sys
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from doit.task import Task

from weightsmith.errors import WeightsmithError
from weightsmith.storage.digests import digest_json
from weightsmith.storage.locks import locked
from weightsmith.tasks import doit_internals
from weightsmith.tasks.progress import board
from weightsmith.tasks.reporter import Reporter
from weightsmith.tasks.user_tasks import AllTasks


class EarlyRunner:
    """Runs the tasks that make a path, and all that they depend on, whether they were selected or not."""

    def __init__(
        self, tasks: AllTasks, options: Mapping[str, Any], resources: contextlib.ExitStack, state_folder: Path
    ) -> None:
        """`options` are doit's. `resources` is closed when the command ends."""
        self._tasks = tasks
        self._options = options
        self._resources = resources
        # Each task that was loaded, with those that it needs: as declared, and as discovered since.
        self._loaded: dict[str, Task] = {}
        self._declared_needs: dict[str, list[str]] = {}
        self._discovered_needs = defaultdict[str, set[str]](set)
        self._needs_lock = threading.Lock()
        self._succeeded: dict[str, bool] = {}
        # Each thread and path for which `before_composing` is under way.
        self._composing: set[tuple[int, str]] = set()
        self._task_locks: dict[str, threading.Lock] = {}
        # doit's processes share no memory, so they also lock a file for each task.
        self._lock_folder = state_folder / "locks" if doit_internals.uses_processes(options) else None
        doit_internals.execute_each_task_once(self._task_lock)

    def before_composing(self, path: str) -> None:
        """Bring a file up to date that a recipe is about to read."""
        makers = self._tasks.makers_of(path)
        if not makers:
            return
        key = (threading.get_ident(), path)
        if key in self._composing:
            raise WeightsmithError(
                f"a recipe reads {os.path.relpath(path)}, and {makers[0]} makes that from the "
                "recipe's own artifacts. Split the recipe in two."
            )
        self._composing.add(key)
        try:
            for name in makers:
                self._require(name)
        finally:
            self._composing.discard(key)

    def has_makers(self, paths: Iterable[str]) -> bool:
        """Whether any task makes one of the paths."""
        return any(map(self._tasks.makers_of, paths))

    def before_using(self, reader: str, paths: Iterable[str]) -> bool:
        """Bring up to date what the task `reader` reads. True if it had not waited for all of that."""
        has_new_need = False
        makers = dict.fromkeys(name for path in paths for name in self._tasks.makers_of(path))
        for maker in makers:
            self.load(maker)
            with self._needs_lock:
                if self._depends_on(maker, reader, visited=set()):
                    # That one is made from the reader, so it can only come after it.
                    continue
                has_new_need |= maker not in self._discovered_needs[reader]
                self._discovered_needs[reader].add(maker)
            self._require(maker)
        return has_new_need

    def load(self, name: str) -> set[str]:
        """Load a task and all that it needs, which composes their recipes. Returns their names."""
        visited = set()
        waiting = [name]
        while waiting:
            name = waiting.pop()
            if name in visited:
                continue
            visited.add(name)
            if name not in self._declared_needs:
                task = self._loaded.setdefault(name, self._tasks.named(name))
                self._declared_needs[name] = self._tasks.needed_by(task)
            waiting += self._declared_needs[name]
        return visited

    def _depends_on(self, name: str, other: str, visited: set[str]) -> bool:
        if name == other:
            return True
        visited.add(name)
        needs = {*self._declared_needs.get(name, ()), *self._discovered_needs[name]} - visited
        return any(self._depends_on(need, other, visited) for need in needs)

    def _require(self, name: str) -> None:
        self.load(name)
        if not self._run_with_needs(name, dependents=()):
            raise WeightsmithError(f"it reads what {name} makes, and that has failed")

    def _run_with_needs(self, name: str, dependents: tuple[str, ...]) -> bool:
        """Returns whether it has succeeded. `dependents` are the tasks that are waiting for this one."""
        if name in dependents:
            raise WeightsmithError(f"these tasks need each other: {', '.join(dependents)}")
        if name not in self._succeeded:
            task = self._loaded[name]
            is_ready = self._run_needs(name, dependents)
            if is_ready and task.calc_dep:
                doit_internals.add_calculated_dependencies(task, self._loaded)
                del self._declared_needs[name]
                self.load(name)
                is_ready = self._run_needs(name, dependents)
            self._succeeded[name] = is_ready and self._run_alone(task)
        return self._succeeded[name]

    def _run_needs(self, name: str, dependents: tuple[str, ...]) -> bool:
        return all(self._run_with_needs(need, (*dependents, name)) for need in self._declared_needs[name])

    def _run_alone(self, task: Task) -> bool:
        reporter = board.reporter or self._temporary_reporter()
        runner = doit_internals.SingleTaskRunner(reporter, self._options)
        self._resources.callback(runner.teardown)
        has_succeeded = runner.run(task, self._loaded, self._task_lock)
        if reporter is not board.reporter:
            reporter.close()
        return has_succeeded

    def _temporary_reporter(self) -> Reporter:
        """For a task that runs before doit has made its reporter, or when that is not ours."""
        # Another reporter's output may be meant for a program to parse.
        stream = sys.stdout if self._options.get("reporter") is Reporter else sys.stderr
        return Reporter(stream, {})

    @contextlib.contextmanager
    def _task_lock(self, name: str) -> Iterator[None]:
        with self._task_locks.setdefault(name, threading.Lock()):
            if self._lock_folder is None:
                yield
            else:
                with locked(self._lock_folder / digest_json(name)[:32]):
                    yield
