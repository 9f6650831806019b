"""The facts that only a run shows, such as the modules that the model imports, as this process sees them.

A worker finds them by tracking the user's code. They are stored with its result, as `Entry.found`.
"""

import os
from collections.abc import Collection, Iterable
from pathlib import Path

from weightsmith.engine.inputs import InputStamps, JobInputs
from weightsmith.storage.paths import portable_path
from weightsmith.storage.stamps import stable_stamp
from weightsmith.tracking.facts import CHANGED_PERHAPS_BY_JOB, Facts, Observer, kind_of, name_of, path_name
from weightsmith.tracking.path_names import anchor_of, is_utf8

# Facts of these kinds stand for reads that tracking can't see. They have no state to look at.
_BLIND_SPOTS = ("script:", "untracked:")


class TrackedFacts:
    """Looks up, stamps and completes one job's found facts. It keeps no state of its own."""

    def __init__(self, inputs: JobInputs, is_just_built: bool = False) -> None:
        """With `is_just_built`, this command has run the job, so untracked reads don't make it stale."""
        job = inputs.plan.job
        self._inputs = inputs
        self._root = inputs.folders.root
        self._observer = Observer(self._root, inputs.folders.outputs)
        self._is_just_built = is_just_built
        self._has_deps = job.spec.deps is not None or job.options.get("deps") is not None

    def observe(self, keys: Iterable[str]) -> Facts:
        """The present values of these facts."""
        return {key: self._observe(key) for key in keys}

    def still_hold(self, found: Facts) -> bool:
        """Whether all that an earlier run used is still as it was."""
        return self.observe(found) == found

    def changed(self, found: Facts) -> list[str]:
        """The names of the things that are no longer as the job saw them."""
        return [
            path_name(key)
            for key, value in found.items()
            if not key.startswith(_BLIND_SPOTS) and self._observe(key) != value
        ]

    def untracked(self, keys: Iterable[str]) -> list[str]:
        """The facts that stand for reads which nothing accounts for. With any, the job runs every time."""
        return [key for key in keys if self._is_untracked(key)]

    def paths(self, keys: Iterable[str]) -> list[str]:
        """The files and folders behind these facts, relative to the project if they are in it."""
        names = (name_of(key) for key in keys if kind_of(key).is_path)
        return [portable_path(self._observer.path(name), self._root) for name in names if is_utf8(name)]

    def stamp(self, found: Facts) -> InputStamps:
        """Stamps for these facts. They prove something only if `changed` finds no change afterwards."""
        stamps = InputStamps(is_complete=not self.untracked(found))
        for key, value in found.items():
            if key.startswith(_BLIND_SPOTS):
                continue
            kind = kind_of(key)
            if kind.is_path:
                self._stamp_path(key, stamps)
            elif kind.observe:
                # That leaves out `checkpoint:` facts. The plan's own digest covers the checkpoint's path.
                stamps.ambient[key] = value
        return stamps

    def from_worker(self, found: Facts, self_updating: Collection[str]) -> Facts:
        """A worker's facts, with those that only this process can tell.

        `self_updating` names the paths that have changed each time that the job has run.
        """
        # A worker has a search path of its own, but it is ours that later builds will ask about modules.
        keys = [key for key in found if key.startswith(("module:", "env:"))]
        for key, value in found.items():
            if value == CHANGED_PERHAPS_BY_JOB and path_name(key) in self_updating:
                keys += [key, f"updates:{path_name(key)}"]
        if self._inputs.plan.uses_source_file:
            keys += self._checkpoint_keys(found)
        return found | self.observe(keys)

    def _stamp_path(self, key: str, stamps: InputStamps) -> None:
        name = name_of(key)
        if not is_utf8(name):
            # No snapshot can hold this name, so the file's content is looked at every time.
            stamps.is_complete = False
            return
        path = self._observer.path(name)
        if key.startswith("package:"):
            # An installer changes the folder of packages, and perhaps not the package's own.
            path = path.parent
        stamped_as = path.as_posix() if os.path.isabs(name) else portable_path(path, self._root)
        stamps.other_paths.setdefault(stamped_as, stable_stamp(path))
        if anchor := anchor_of(name):
            stamps.ambient |= self.observe([f"anchor:{anchor}"])

    def _checkpoint_keys(self, found: Facts) -> list[str]:
        """If a command has read files beside its checkpoint, the checkpoint's folder and name count too."""
        checkpoint = Path(os.path.abspath(self._inputs.source().main))
        data_keys = (key for key in found if kind_of(key).is_path and kind_of(key).listed_as != "code")
        paths = (self._observer.path(name_of(key)) for key in data_keys)
        neighbours = [path.name for path in paths if path.is_relative_to(checkpoint.parent)]
        stem = checkpoint.name.partition(".")[0]
        keys = []
        if neighbours:
            keys.append("checkpoint:folder")
        if any(name.startswith(f"{stem}.") for name in neighbours):
            keys.append("checkpoint:name")
        return keys

    def _is_untracked(self, key: str) -> bool:
        if self._is_just_built:
            return False
        return key.startswith("untracked:") or (key.startswith("script:") and not self._has_deps)

    def _observe(self, key: str) -> str | None:
        if self._is_untracked(key):
            return "unseen"
        if not key.startswith("checkpoint:"):
            return self._observer.observe(key)
        if not self._inputs.plan.uses_source_file:
            return None
        checkpoint = self._inputs.source().main
        if name_of(key) == "name":
            return checkpoint.name
        return portable_path(checkpoint.parent, self._root)
