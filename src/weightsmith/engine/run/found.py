"""From the events of watching a job to its facts.

What was seen counts, unless it is ours, an installed library's or temporary. Its value is what the job saw.
If that is no longer known, the value says so, and the job runs again.
"""

import contextlib
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from weightsmith.engine.facts import CHANGED, CHANGED_PERHAPS_BY_JOB, WITHOUT, Facts, Observer
from weightsmith.engine.places import HUB, TORCH, storable
from weightsmith.engine.project.state import STAGING
from weightsmith.engine.run.execute import JobRequest
from weightsmith.engine.run.naming import Naming
from weightsmith.engine.run.workers import OUR_VARIABLES
from weightsmith.engine.sources.downloads import DOWNLOADS
from weightsmith.formats.command_files import files_of
from weightsmith.formats.registry import format_class
from weightsmith.processes import THREAD_VARIABLES, with_users_threads
from weightsmith.storage.libraries import distributions_of
from weightsmith.storage.ownership import STATE_FOLDER
from weightsmith.tracking.hooks.files import is_unchanged
from weightsmith.tracking.hooks.origins import is_below, upward
from weightsmith.tracking.modules import module_location
from weightsmith.tracking.tracker import Event

_READS = ("code", "read", "either")
_ON_DISK = (*_READS, "log", "list", "probe", "missing", "link", "package", "absent")


class FoundFacts:
    def __init__(
        self,
        request: JobRequest,
        environment: Mapping[str, str],
        written: Mapping[str, list[Any]],
        scratch: Iterable[str],
    ) -> None:
        """`environment` is the one that the worker started with, and `written` is the watch's."""
        self._request, self._root, self._written = request, request.root, written
        self._observer = Observer(Path(request.root), request.outputs, with_users_threads(environment))
        self._scratch = {form for folder in scratch for form in (folder, os.path.realpath(folder))}
        self._caches = [str(self._observer.path(name)) for name in (HUB, f"{TORCH}/hub")]
        self._caches = [folder for folder in self._caches if not is_below(self._root, folder)]
        self._made = {path for path, before in written.items() if before[0] is None}
        self._scratch |= {
            path for path in self._made if path.startswith("/dev/shm/") and not is_below(path, self._root)
        }
        job, output = request.plan.job, os.path.abspath(os.path.join(request.root, *request.outputs[:1]))
        self._scratch.add(os.path.join(output, STAGING))
        own_folder = os.path.join(output, job.recipe)
        # The names that the job, or publishing its result, puts into each folder.
        self._own_names = defaultdict[str, set[str]](set)
        for folder, name in map(os.path.split, (*written, own_folder)):
            self._own_names[folder].add(name)
        # Other facts cover the source and the parent, whatever their names. The job's own output is no input.
        self._covered = set(request.locations.values() if request.plan.uses_source_file else ())
        artifacts = [(job, os.path.join(own_folder, os.path.normpath(job.file)))]
        if job.parent and request.parent:
            artifacts.append((job.parent, request.parent[0]))
        for artifact, path in artifacts:
            self._covered.add(path)
            with contextlib.suppress(OSError, ValueError, LookupError):
                self._covered.update(map(str, files_of(artifact, Path(path), with_manifest=True)))

    def of(self, events: Sequence[Event], has_failed: bool = False) -> Facts:
        """After a failure, every path that was missed counts: a cluster's worker may have to be sent it."""
        on_disk = [event for event in events if event.kind in _ON_DISK and self._counts(event, has_failed)]
        on_disk = on_disk if has_failed else list(self._without_echoes(on_disk))
        # The folders whose files were given to code that may write there unseen.
        self._handed_over = {os.path.dirname(event.name) for event in on_disk if event.kind == "either"}
        # A script may write anywhere.
        self._runs_script = any(event.kind == "script" for event in events)
        modules = [module_location(event.name) for event in events if event.kind == "import"]
        naming = Naming(
            self._request,
            self._observer.environment,
            {event.name for event in on_disk if event.kind in _READS},
            [self._observer.environment.get(event.name, "") for event in events if event.kind == "env"]
            + [place for place, _ in modules if place and not is_below(place, self._root)],
        )
        facts: Facts = {key: self._observer.observe(key) for event in events for key in self._keys_of(event)}
        for event in on_disk:
            for name in naming.names(event.name):
                key, value = self._fact(event, name)
                if facts.setdefault(key, value) != value and facts[key] != CHANGED_PERHAPS_BY_JOB:
                    facts[key] = value if value == CHANGED_PERHAPS_BY_JOB else CHANGED
        return dict(sorted(facts.items()))

    def _fact(self, event: Event, name: str) -> tuple[str, str | None]:
        match event.kind:
            case "list":
                own = sorted(self._own_names[event.name])
                name += f"{WITHOUT}{storable('/'.join(own))}" if own else ""
                seen = self._observer.listing(name, event.seen)
                may_write = self._runs_script or event.name in self._handed_over
                is_in_doubt = may_write and seen != self._observer.listing(name)
                return f"folder:{name}", CHANGED_PERHAPS_BY_JOB if is_in_doubt else seen
            case "probe" | "missing":
                is_in_doubt = self._runs_script and event.seen != self._observer.presence(name)
                return f"exists:{name}", CHANGED_PERHAPS_BY_JOB if is_in_doubt else event.seen
            case "link":
                return f"link:{name}", ascii(event.seen)
            case "package":
                return f"package:{name}", self._observer.observe(f"package:{name}")
            case "absent":
                return f"code:{name}", None
            case "log":
                now = self._observer.log(name)
                is_same = is_unchanged(event.name, event.seen) if now else event.seen is None
                return f"log:{name}", now if is_same else CHANGED_PERHAPS_BY_JOB
        key = f"{'code' if event.kind == 'code' else 'read'}:{name}"
        if self._is_as_read(event):
            return key, self._observer.content(name)
        may_write = event.kind == "either" or (
            event.kind == "read" and (self._runs_script or event.name in self._written)
        )
        return key, CHANGED_PERHAPS_BY_JOB if may_write else CHANGED

    def _is_as_read(self, event: Event) -> bool:
        """Whether the file holds what the job read, or what the job itself made of it."""
        later = self._written.get(event.name, [])[event.writes :]
        if not later:
            return is_unchanged(event.name, event.seen)
        if event.writes or event.seen is None:
            return True
        return is_unchanged(event.name, event.seen) or is_unchanged(event.name, later[0])

    def _counts(self, event: Event, has_failed: bool) -> bool:
        path = event.name
        if path in self._covered or not self._scratch.isdisjoint(upward(path)):
            return False
        if event.kind == "missing" and not has_failed:
            return False
        if is_below(path, os.path.join(self._root, STATE_FOLDER)):
            return is_below(path, os.path.abspath(os.path.join(self._root, DOWNLOADS)))
        if self._is_download(path):
            # The files in a library's download cache count. Its locks and bookkeeping don't.
            return has_failed or (event.kind in ("code", "read") and os.path.isfile(path))
        if not os.path.lexists(path) and not self._made.isdisjoint(upward(path)) and event.seen is not None:
            # The job has made it and removed it again.
            return False
        if path in self._written and (event.kind == "probe" or (event.kind == "either" and not event.writes)):
            # The job's own write shows what the path is for, and no read was seen before it.
            return False
        return not (event.kind in ("probe", "link") and is_below(self._root, path))

    def _without_echoes(self, events: list[Event]) -> Iterator[Event]:
        """Drop what other events imply, and the look of a walk through the project at our own folders."""
        code = {event.name for event in events if event.kind == "code"}
        read = {event.name for event in events if event.kind in (*_READS, "list")}
        there = {event.name for event in events if event.kind in (*_READS, "list") and event.seen}
        above = {up for folder in {*map(os.path.dirname, (*there, *self._written))} for up in upward(folder)}
        walks_project = any(event.kind == "list" and event.name == self._root for event in events)
        for event in events:
            path = event.name
            if event.kind in ("read", "either") and path in code:
                continue
            if event.kind == "probe" and (path in read or (event.seen and path in above)):
                continue
            is_output = walks_project and not self._observer.outputs.isdisjoint(upward(path))
            if not (is_output and event.kind in ("list", "probe")):
                yield event

    def _is_download(self, path: str) -> bool:
        marks = ("/models--", "/datasets--", "/hub/checkpoints/")
        posix = Path(path).as_posix().removeprefix(Path(self._root).as_posix())
        return any(mark in posix for mark in marks) or any(is_below(path, each) for each in self._caches)

    def _keys_of(self, event: Event) -> list[str]:
        """For the events that name no path."""
        if event.kind == "script":
            return [f"script:{storable(event.name)}"]
        if event.kind == "env":
            # A command gets the user's own numbers of threads.
            is_users = (
                event.name in THREAD_VARIABLES and format_class(self._request.plan.job.format).runs_a_program
            )
            return [f"env:{storable(event.name)}"] if is_users or event.name not in OUR_VARIABLES else []
        if event.kind not in ("import", "loaded") or event.name == "weightsmith":
            return []
        versions = [f"imports:{distribution}" for distribution in distributions_of(event.name)]
        return versions if event.kind == "loaded" else [*versions, f"module:{event.name}"]
