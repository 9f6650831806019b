"""From the events of watching a job to its facts: what counts, and what was there when it was read."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from weightsmith.engine.facts import WITHOUT, Facts, Observer, without_numbers
from weightsmith.engine.places import storable
from weightsmith.engine.run.execute import JobRequest
from weightsmith.engine.run.naming import Naming
from weightsmith.engine.run.workers import OUR_VARIABLES
from weightsmith.engine.sources.downloads import DOWNLOADS
from weightsmith.formats.command_files import files_of
from weightsmith.storage.libraries import distributions_of
from weightsmith.storage.ownership import STATE_FOLDER
from weightsmith.watching.hooks.files import is_unchanged
from weightsmith.watching.hooks.origins import is_below, upward
from weightsmith.watching.modules import module_location
from weightsmith.watching.watch import Event

# The value of a file that has changed since it was read. It equals no digest, so the job runs again.
_CHANGED = "changed while in use"
_SYSTEM_FOLDERS = (
    *("/etc", "/private/etc", "/run", "/var/run", "/var/cache", "/System", "/Library", "C:\\Windows"),
    *(
        f"{top}/{name}"
        for top in ("", "/usr", "/usr/local")
        for name in ("bin", "sbin", "lib", "lib64", "share")
    ),
)
_WEIGHTS_SUFFIXES = (
    *(".pt", ".pth", ".th", ".bin", ".ckpt", ".safetensors", ".onnx", ".h5", ".npy", ".npz", ".pkl"),
    *(".tar", ".gguf", ".weights", ".model"),
)
_READS = ("code", "read", "either")


class FoundFacts:
    def __init__(
        self, request: JobRequest, environment: Mapping[str, str], written: set[str], scratch: Iterable[str]
    ) -> None:
        """`environment` is the one that the worker started with, and `written` all that it has written.

        Nothing counts that lies in the folders in `scratch`.
        """
        self._request, self._root, self._written = request, request.root, written
        self._observer = Observer(Path(request.root), request.outputs, environment)
        self._scratch = {form for folder in scratch for form in (folder, os.path.realpath(folder))}
        self._own_names = defaultdict[str, set[str]](set)
        for path in written:
            self._own_names[os.path.dirname(path)].add(without_numbers(os.path.basename(path)))
        job = request.plan.job
        folder = os.path.abspath(os.path.join(request.root, *request.outputs[:1], job.recipe))
        # The job's own output is no input. Its parent is covered by facts that don't depend on the recipe's
        # name.
        self._elsewhere = [os.path.join(folder, name) for name in (job.file, request.plan.manifest_file)]
        if job.parent and request.parent:
            self._elsewhere += [request.parent[0], *map(str, files_of(job.parent, Path(request.parent[0])))]
        self._elsewhere += request.locations.values() if request.plan.uses_source_file else []

    def of(self, events: Sequence[Event], has_failed: bool = False) -> Facts:
        """After a failure, every path that was missed counts: a cluster's worker may have to be sent it."""
        names = {event for event in events if event.kind in ("env", "import", "loaded")}
        on_disk = [event for event in events if event.kind != "uses" and event not in names]
        on_disk = [event for event in on_disk if self._counts(event, has_failed)]
        on_disk = on_disk if has_failed else list(self._without_echoes(on_disk))
        variables = [event.name for event in names if event.kind == "env"]
        modules = [module_location(event.name) for event in names if event.kind == "import"]
        naming = Naming(
            self._request,
            self._observer.environment,
            {event.name for event in on_disk if event.kind in _READS},
            [self._observer.environment.get(name, "") for name in variables]
            + [place for place, _ in modules if place and not is_below(place, self._root)],
        )
        facts: Facts = {key: self._observer.observe(key) for event in names for key in _keys_by_name(event)}
        for event in on_disk:
            for name in naming.names(event.name):
                key, value = self._fact(event, name)
                facts[key] = value if facts.get(key, value) == value else _CHANGED
        return dict(sorted(facts.items()))

    def _fact(self, event: Event, name: str) -> tuple[str, str | None]:
        match event.kind:
            case "list":
                own = "/".join(sorted(self._own_names[event.name]))
                name += f"{WITHOUT}{storable(own)}" if own else ""
                return f"folder:{name}", self._observer.listing(name, event.seen)
            case "probe":
                return f"exists:{name}", event.seen
            case "link":
                return f"link:{name}", ascii(event.seen)
            case "package":
                return f"package:{name}", self._observer.observe(f"package:{name}")
            case "absent":
                return f"code:{name}", None
        is_same = is_unchanged(event.name, event.seen) or self._is_download(event.name)
        value = self._observer.content(name) if is_same else _CHANGED
        return f"{'code' if event.kind == 'code' else 'read'}:{name}", value

    def _counts(self, event: Event, has_failed: bool) -> bool:
        path = event.name
        if not self._scratch.isdisjoint(upward(path)):
            return False
        if self._is_download(path):
            # A downloaded file counts even if this run fetched it. The download cache's locks and listings
            # don't.
            is_file = event.kind in ("code", "read") and event.seen is not None and os.path.isfile(path)
            return is_file or has_failed
        if is_below(path, os.path.join(self._root, STATE_FOLDER)):
            if not is_below(path, os.path.abspath(os.path.join(self._root, DOWNLOADS))):
                return False
        elif any(is_below(path, other) for other in self._elsewhere):
            return False
        if self._is_written(path):
            # A module that is written over after its import is no longer the code that ran.
            return event.kind == "code" and not is_unchanged(event.name, event.seen)
        if event.kind == "either":
            # The shell and Python belong to the machine, so they don't count. The checkpoint counts by its
            # tensors.
            is_machines = path.startswith(self._system_folders()) or Path(path).name.startswith("python")
            is_source = path in self._request.locations.values()
            return (
                is_unchanged(event.name, event.seen)
                and not is_source
                and not (is_machines and os.access(path, os.X_OK))
            )
        if event.kind in ("probe", "link") and is_below(self._root, path):
            return False
        return event.is_direct or not (path.startswith(self._system_folders()) or self._is_hidden(path))

    def _without_echoes(self, events: list[Event]) -> Iterator[Event]:
        """Leave out what other events imply, and a library's look at places that are not the user's."""
        code = {event.name for event in events if event.kind == "code"}
        read = {event.name for event in events if event.kind in (*_READS, "list")}
        there = {event.name for event in events if event.kind in (*_READS, "list") and event.seen}
        above = {
            str(up) for folder in {*map(os.path.dirname, there)} for up in (folder, *Path(folder).parents)
        }
        above |= {
            str(up) for folder in list(self._own_names) if self._own_names[folder] for up in upward(folder)
        }
        near = read | {os.path.dirname(path) for path in there}
        walks_project = any(event.kind == "list" and event.name == self._root for event in events)
        for event in events:
            path = event.name
            if walks_project and event.kind in ("list", "probe") and self._is_output(path):
                continue
            if event.kind in ("read", "either") and path in code:
                continue
            if event.kind == "probe" and (path in read or (event.seen and path in above)):
                continue
            is_near = is_below(path, self._root) or os.path.dirname(path) in near
            if event.is_direct or is_near or event.kind not in ("probe", "link"):
                yield event

    def _is_written(self, path: str) -> bool:
        return not self._written.isdisjoint(upward(path))

    def _is_output(self, path: str) -> bool:
        return not self._observer.outputs.isdisjoint(upward(path))

    def _is_hidden(self, path: str) -> bool:
        """Whether it is in a hidden folder outside the project, where libraries keep settings and keys."""
        return not is_below(path, self._root) and any(
            os.path.basename(up).startswith((".", "AppData")) and not is_below(self._root, up)
            for up in upward(path)
        )

    def _is_download(self, path: str) -> bool:
        posix = Path(path).as_posix().removeprefix(Path(self._root).as_posix())
        torch_hub = os.path.join(self._observer.path("$TORCH_HOME"), "hub")
        if "/models--" in posix or "/datasets--" in posix or "/hub/checkpoints/" in posix:
            return not posix.startswith(f"/{STATE_FOLDER}/")
        return is_below(path, torch_hub) or (path.endswith(_WEIGHTS_SUFFIXES) and self._is_hidden(path))

    def _system_folders(self) -> tuple[str, ...]:
        return tuple(os.path.join(each, "") for each in _SYSTEM_FOLDERS if not is_below(self._root, each))


def _keys_by_name(event: Event) -> list[str]:
    if event.kind == "env":
        return [] if event.name in OUR_VARIABLES else [f"env:{storable(event.name)}"]
    if event.name == "weightsmith":
        return []
    versions = [f"imports:{distribution}" for distribution in distributions_of(event.name)]
    return versions if event.kind == "loaded" else [*versions, f"module:{event.name}"]
