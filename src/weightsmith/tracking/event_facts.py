"""Turns the events of a tracked job into its facts.

What was seen counts, unless it is ours, an installed library's or temporary. Its value is what the job saw.
If that is no longer known, the value says so, and the job runs again.
"""

import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from weightsmith.storage.libraries import distributions_of
from weightsmith.storage.ownership import STAGING, STATE_FOLDER
from weightsmith.tracking.facts import CHANGED, CHANGED_PERHAPS_BY_JOB, WITHOUT, Facts, Observer
from weightsmith.tracking.hooks.file_state import is_unchanged
from weightsmith.tracking.hooks.origins import is_below, upward
from weightsmith.tracking.modules import module_location
from weightsmith.tracking.path_names import HUB, TORCH, PathNamer, escape
from weightsmith.tracking.tracker import Event

# The kinds of events that read a file's content, and all that name a path.
_READ_KINDS = ("code", "read", "either")
_PATH_KINDS = (*_READ_KINDS, "log", "list", "probe", "missing", "link", "package", "absent")
# These show that a path is in a download cache of Hugging Face or torch, wherever that is.
_DOWNLOAD_CACHE_MARKS = ("/models--", "/datasets--", "/hub/checkpoints/")


@dataclass(frozen=True)
class TrackedJob:
    """What must be known about a job to tell its inputs from the rest. Paths are absolute unless noted."""

    root: str
    # As the settings give them: the folders that we write to, the artifacts folder first, and `project.code`.
    outputs: Sequence[str]
    import_roots: Sequence[str]
    # The job as text, in which the recipe may spell out an absolute path.
    text: str
    # Where the recipe's artifacts are published, and where we keep our downloads.
    recipe_folder: str
    downloads_folder: str
    # The files that other facts cover, and the job's own output.
    ignored_files: Collection[str]
    # The folders whose files are all temporary.
    scratch_folders: Collection[str]
    # The variables that the worker started with, and the names of those that we have set ourselves.
    environment: Mapping[str, str]
    ignored_variables: Collection[str]


def facts_from_events(
    job: TrackedJob, events: Sequence[Event], written: Mapping[str, list[Any]], has_failed: bool = False
) -> Facts:
    """The facts that a job has used. `events` and `written` are the tracker's.

    After a failure, every path that was missed counts: a cluster's worker may have to be sent it.
    """
    observer = Observer(Path(job.root), job.outputs, job.environment)
    facts: Facts = {key: observer.observe(key) for event in events for key in _keys_without_path(job, event)}

    inputs = _InputFilter(job, observer, written, has_failed).inputs_among(events)
    runs_script = any(event.kind == "script" for event in events)
    path_facts = _PathFacts(job, observer, written, inputs, runs_script)
    namer = _namer_for(job, events, inputs)
    for event in inputs:
        for name in namer.names(event.name):
            key, value = path_facts.fact(event, name)
            facts[key] = _merged(facts.get(key, value), value)
    return dict(sorted(facts.items()))


def _keys_without_path(job: TrackedJob, event: Event) -> list[str]:
    """The keys of the facts for an event that names no path."""
    if event.kind in ("script", "untracked"):
        return [f"{event.kind}:{escape(event.name)}"]
    if event.kind == "env" and event.name not in job.ignored_variables:
        return [f"env:{escape(event.name)}"]
    if event.kind not in ("import", "loaded") or event.name == "weightsmith":
        return []
    keys = [f"imports:{distribution}" for distribution in distributions_of(event.name)]
    if event.kind == "import":
        keys.append(f"module:{event.name}")
    return keys


def _namer_for(job: TrackedJob, events: Sequence[Event], inputs: Sequence[Event]) -> PathNamer:
    """A path may be spelt out by the recipe, a variable, a module's location or a file that was read."""
    texts = [job.text]
    for event in events:
        if event.kind == "env":
            texts.append(job.environment.get(event.name, ""))
        elif event.kind == "import":
            location, _ = module_location(event.name)
            if location and not is_below(location, job.root):
                texts.append(location)
    files = {event.name for event in inputs if event.kind in _READ_KINDS}
    return PathNamer(job.root, job.import_roots, job.environment, texts, files)


def _merged(earlier: str | None, later: str | None) -> str | None:
    """The value of a fact that two events have given."""
    if earlier == later:
        return earlier
    if CHANGED_PERHAPS_BY_JOB in (earlier, later):
        return CHANGED_PERHAPS_BY_JOB
    return CHANGED


class _InputFilter:
    """Picks the events on paths that are the job's inputs."""

    def __init__(
        self, job: TrackedJob, observer: Observer, written: Mapping[str, list[Any]], has_failed: bool
    ) -> None:
        self._job = job
        self._outputs = observer.outputs
        self._written = written
        self._has_failed = has_failed
        self._created = {path for path, before in written.items() if before[0] is None}

        caches = [str(observer.path(name)) for name in (HUB, f"{TORCH}/hub")]
        self._download_caches = [folder for folder in caches if not is_below(job.root, folder)]

        self._scratch = {*job.scratch_folders, *map(os.path.realpath, job.scratch_folders)}
        self._scratch.add(os.path.abspath(os.path.join(job.root, *job.outputs[:1], STAGING)))
        for path in self._created:
            if path.startswith("/dev/shm/") and not is_below(path, job.root):
                self._scratch.add(path)

    def inputs_among(self, events: Sequence[Event]) -> list[Event]:
        inputs = [event for event in events if event.kind in _PATH_KINDS and self._is_input(event)]
        if self._has_failed:
            return inputs
        return list(self._without_redundant(inputs))

    def _is_input(self, event: Event) -> bool:
        path = event.name
        root = self._job.root
        if path in self._job.ignored_files or not self._scratch.isdisjoint(upward(path)):
            return False
        if event.kind == "missing" and not self._has_failed:
            return False
        if is_below(path, os.path.join(root, STATE_FOLDER)):
            return is_below(path, self._job.downloads_folder)
        if self._is_in_download_cache(path):
            # The files in a library's download cache count. Its locks and bookkeeping don't.
            return self._has_failed or (event.kind in ("code", "read") and os.path.isfile(path))
        if (
            not os.path.lexists(path)
            and not self._created.isdisjoint(upward(path))
            and event.seen is not None
        ):
            # The job has made it and removed it again.
            return False
        may_be_for_writing = event.kind == "probe" or (event.kind == "either" and not event.writes)
        if may_be_for_writing and path in self._written:
            # The job's own write shows what the path is for, and no read was seen before it.
            return False
        is_look_at_project_path = event.kind in ("probe", "link") and is_below(root, path)
        return not is_look_at_project_path

    def _is_in_download_cache(self, path: str) -> bool:
        from_project = Path(path).as_posix().removeprefix(Path(self._job.root).as_posix())
        if any(mark in from_project for mark in _DOWNLOAD_CACHE_MARKS):
            return True
        return any(is_below(path, cache) for cache in self._download_caches)

    def _without_redundant(self, events: list[Event]) -> Iterator[Event]:
        """Drop the events that others imply, and what a walk through the project sees in our own folders."""
        code_files = {event.name for event in events if event.kind == "code"}
        reads = [event for event in events if event.kind in (*_READ_KINDS, "list")]
        read_paths = {event.name for event in reads}
        existing = {event.name for event in reads if event.seen} | self._written.keys()
        parents = {os.path.dirname(path) for path in existing}
        implied_folders = {folder for parent in parents for folder in upward(parent)}
        walks_project = any(event.kind == "list" and event.name == self._job.root for event in events)
        for event in events:
            path = event.name
            if event.kind in ("read", "either") and path in code_files:
                continue
            if event.kind == "probe" and (path in read_paths or (event.seen and path in implied_folders)):
                continue
            if (
                walks_project
                and event.kind in ("list", "probe")
                and not self._outputs.isdisjoint(upward(path))
            ):
                continue
            yield event


class _PathFacts:
    """Gives the fact for an event on a path: what the job saw there, or that it has changed since."""

    def __init__(
        self,
        job: TrackedJob,
        observer: Observer,
        written: Mapping[str, list[Any]],
        inputs: Sequence[Event],
        runs_script: bool,
    ) -> None:
        self._observer = observer
        self._written = written
        # A script may write anywhere.
        self._runs_script = runs_script
        # The folders whose files were given to code that may write there without an event.
        self._exposed_folders = {os.path.dirname(event.name) for event in inputs if event.kind == "either"}
        # The names that the job, or publishing its result, puts into each folder.
        self._written_entries = defaultdict[str, set[str]](set)
        for folder, entry in map(os.path.split, (*written, job.recipe_folder)):
            self._written_entries[folder].add(entry)

    def fact(self, event: Event, name: str) -> tuple[str, str | None]:
        """The key and the value. `name` is one of the names of the event's path."""
        match event.kind:
            case "list":
                if entries := self._written_entries[event.name]:
                    name += WITHOUT + escape("/".join(sorted(entries)))
                return f"folder:{name}", self._listing(event, name)
            case "probe" | "missing":
                return f"exists:{name}", self._presence(event, name)
            case "link":
                return f"link:{name}", ascii(event.seen)
            case "package":
                return f"package:{name}", self._observer.package_version(name)
            case "absent":
                return f"code:{name}", None
            case "log":
                return f"log:{name}", self._log_digest(event, name)
            case "code":
                return f"code:{name}", self._file_digest(event, name)
            case _:
                return f"read:{name}", self._file_digest(event, name)

    def _listing(self, event: Event, name: str) -> str | None:
        seen = self._observer.listing(name, event.seen)
        job_may_write = self._runs_script or event.name in self._exposed_folders
        if job_may_write and seen != self._observer.listing(name):
            return CHANGED_PERHAPS_BY_JOB
        return seen

    def _presence(self, event: Event, name: str) -> str | None:
        seen: str | None = event.seen
        if self._runs_script and seen != self._observer.presence(name):
            return CHANGED_PERHAPS_BY_JOB
        return seen

    def _log_digest(self, event: Event, name: str) -> str | None:
        digest = self._observer.log_digest(name)
        if digest is None and event.seen is None:
            return None
        if digest is not None and is_unchanged(event.name, event.seen):
            return digest
        return CHANGED_PERHAPS_BY_JOB

    def _file_digest(self, event: Event, name: str) -> str | None:
        if self._is_as_read(event):
            return self._observer.file_digest(name)
        if event.kind == "either":
            return CHANGED_PERHAPS_BY_JOB
        if event.kind == "read" and (self._runs_script or event.name in self._written):
            return CHANGED_PERHAPS_BY_JOB
        return CHANGED

    def _is_as_read(self, event: Event) -> bool:
        """Whether the file holds what the job read, or what the job itself made of it."""
        before_later_writes = self._written.get(event.name, [])[event.writes :]
        if not before_later_writes:
            return is_unchanged(event.name, event.seen)
        if event.writes or event.seen is None:
            return True
        return is_unchanged(event.name, event.seen) or is_unchanged(event.name, before_later_writes[0])
