"""Running a task ahead of doit's order, because a recipe or a job turns out to read what it makes.

doit orders its tasks before any has run, but only composing a recipe or running a job shows what that reads.
A task that is run here is not run again when doit gets to it.
"""

import contextlib
import os
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

from doit import Globals
from doit.control import ExecNode
from doit.runner import Runner
from doit.task import Stream, Task

from weightsmith.errors import WeightsmithError
from weightsmith.storage.digests import digest_json
from weightsmith.storage.locks import locked
from weightsmith.tasks.board import board
from weightsmith.tasks.reporter import Reporter


class Tasks(Protocol):
    """Ours and the user's, whether this command has selected them or not."""

    def named(self, name: str) -> Task: ...

    def needed_by(self, task: Task) -> list[str]: ...

    def makers_of(self, path: str) -> list[str]: ...


class EarlyRunner:
    def __init__(
        self, tasks: Tasks, options: Mapping[str, Any], resources: contextlib.ExitStack, state: Path
    ) -> None:
        """`options` are doit's. `resources` is closed when the command ends."""
        self._tasks, self._options, self._resources = tasks, options, resources
        # Each task that was looked at, with those that it needs: as declared, and as found since.
        self._known: dict[str, Task] = {}
        self._declared: dict[str, list[str]] = {}
        self._found = defaultdict[str, set[str]](set)
        self._succeeded: dict[str, bool] = {}
        self._composing: set[tuple[int, str]] = set()
        self._lock = threading.Lock()
        self._locks: dict[str, threading.Lock] = {}
        # doit's processes share no memory, so they take turns by files.
        is_forking = options.get("num_process") and options.get("par_type") != "thread"
        self._lock_files = state / "locks" if is_forking else None
        Task.execute = self._once(Task.execute)

    def before_composing(self, path: str) -> None:
        """Bring a file up to date that a recipe is about to read."""
        if makers := self._tasks.makers_of(path):
            key = threading.get_ident(), path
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
        return any(map(self._tasks.makers_of, paths))

    def before_using(self, reader: str, paths: Iterable[str]) -> bool:
        """Bring up to date what the task `reader` reads. Says whether it had not waited for some of that."""
        is_new = False
        for name in dict.fromkeys(name for path in paths for name in self._tasks.makers_of(path)):
            self.look_at(name)
            with self._lock:
                # That one is made from the reader, so it can only come after it.
                if self._leads_to(name, reader, set()):
                    continue
                is_new |= name not in self._found[reader]
                self._found[reader].add(name)
            self._require(name)
        return is_new

    def look_at(self, name: str) -> set[str]:
        """The names of a task and of all that it needs. Finding them composes their recipes."""
        waiting, seen = [name], set()
        while waiting:
            if (name := waiting.pop()) not in seen:
                seen.add(name)
                if name not in self._declared:
                    task = self._known.setdefault(name, self._tasks.named(name))
                    self._declared[name] = self._tasks.needed_by(task)
                waiting += self._declared[name]
        return seen

    def _leads_to(self, name: str, goal: str, seen: set[str]) -> bool:
        seen.add(name)
        needed = {*self._declared.get(name, ()), *self._found[name]} - seen
        return name == goal or any(self._leads_to(each, goal, seen) for each in needed)

    def _require(self, name: str) -> None:
        self.look_at(name)
        if not self._run(name, ()):
            raise WeightsmithError(f"it reads what {name} makes, and that has failed")

    def _run(self, name: str, dependents: tuple[str, ...]) -> bool:
        if name in dependents:
            raise WeightsmithError(f"these tasks need each other: {', '.join(dependents)}")
        if name not in self._succeeded:
            task = self._known[name]
            is_ready = all(self._run(each, (*dependents, name)) for each in self._declared[name])
            if is_ready and task.calc_dep:
                for each in list(task.calc_dep):
                    task.update_deps(self._known[each].values)
                del self._declared[name]
                self.look_at(name)
                is_ready = all(self._run(each, (*dependents, name)) for each in self._declared[name])
            self._succeeded[name] = is_ready and self._run_alone(task)
        return self._succeeded[name]

    def _run_alone(self, task: Task) -> bool:
        options = self._options
        reporter = board.reporter or Reporter(
            sys.stdout if options.get("reporter") is Reporter else sys.stderr, {}
        )
        stream = Stream(options.get("verbosity"))
        runner = Runner(
            Globals.dep_manager, reporter, always_execute=bool(options.get("always")), stream=stream
        )
        self._resources.callback(runner.teardown)
        node = ExecNode(task, None)
        # A task that doit is running just now may look up to date, since its targets are there.
        with self._turn(task.name):
            must_run = runner.select_task(node, self._known)
        # A task with setup tasks is asked twice.
        if must_run or (node.run_status == "run" and runner.select_task(node, self._known)):
            runner.process_task_result(node, runner.execute_task(task))
        if reporter is not board.reporter:
            reporter.close()
        return bool(node.run_status != "failure")

    def _once(self, execute: Callable[[Task, Any], Any]) -> Callable[[Task, Any], Any]:
        """doit has its own copy of each task. Whichever is executed second takes the result of the first."""
        done: dict[str, tuple[Task, Any]] = {}

        def execute_once(task: Task, stream: Any) -> Any:
            with self._turn(task.name):
                if task.name not in done:
                    done[task.name] = task, execute(task, stream)
                first, failure = done[task.name]
            task.executed, task.result, task.values, task.meta = True, first.result, first.values, first.meta
            return failure

        return execute_once

    @contextlib.contextmanager
    def _turn(self, name: str) -> Iterator[None]:
        with self._locks.setdefault(name, threading.Lock()):
            if self._lock_files is None:
                yield
            else:
                with locked(self._lock_files / digest_json(name)[:32]):
                    yield
