"""One artifact written and checked in this process, so that a test can spoil it between the two.

The engine makes the request and a worker's loader opens it. The steps are those of engine/run/execute.py.
"""

import os
from pathlib import Path

from msgspec.structs import replace

from weightsmith.engine.activity import Activity
from weightsmith.engine.inputs import JobInputs, NeededArtifacts, ProjectFolders
from weightsmith.engine.project.planning import plan_job
from weightsmith.engine.run.loader import Loader
from weightsmith.engine.sources.downloads import Downloads
from weightsmith.engine.sources.opening import Sources
from weightsmith.formats.materials import Parent
from weightsmith.pipeline.artifact import Artifact
from weightsmith.pipeline.check import check_artifact
from weightsmith.pipeline.resolve import resolve
from weightsmith.pipeline.write import Written, write_artifact
from weightsmith.recipes.recipe import read_recipe


class Staged:
    """`recipe` is a dict shaped like a recipe file; a `_target_` may name anything importable."""

    def __init__(self, root, recipe, name=None, toolchain=None):
        self.root = Path(root)
        jobs = read_recipe("test", recipe, "recipes/test.yaml", self.root).jobs
        self.job = replace(jobs[name or next(iter(jobs))], toolchain=toolchain)
        self.folder = self.root / "staged" / self.job.name
        self.path = self.folder / self.job.file
        parent = self.job.parent and Staged(root, recipe, self.job.parent.name)
        self.context = Loader().context(self._request(parent))
        self.start_again()
        self.details = write_artifact(self.artifact, self.folder).details

    @property
    def format(self):
        return self.artifact.format

    @property
    def materials(self):
        return self.artifact.materials

    def start_again(self):
        """A new format and new materials, as the worker's next job would have."""
        self.artifact = self._new_artifact()

    def check(self, alone=False):
        """All checks, as right after writing; with `alone`, as in a later run that only checks."""
        artifact = self._new_artifact() if alone else self.artifact
        return check_artifact(artifact, Written(self.folder, self.details)).results()

    def warnings(self):
        """The checks' warnings: each message by its code."""
        return {warning["code"]: warning["message"] for warning in self.check().get("warnings", ())}

    def notes(self):
        return {note["code"]: note["message"] for note in self.check().get("notes", ())}

    def failures(self):
        """The findings that keep it from being published: each message by its code."""
        result = check_artifact(self.artifact, Written(self.folder, self.details))
        failures = {each.code: each.message for each in result.findings if each.severity == "failure"}
        assert all(f"{code}: " in result.failure for code in failures) and bool(failures) == bool(
            result.failure
        )
        return failures

    def _new_artifact(self):
        return Artifact(resolve(self.job, self.context), self.context)

    def _request(self, parent):
        needed = NeededArtifacts(parent=parent and Parent(parent.path, parent.details))
        sources = Sources(self.root, Downloads(self.root))
        inputs = JobInputs(plan_job(self.job), ProjectFolders(self.root), sources, needed, 2, Activity())
        return inputs.request(inputs.open_all(), self.folder, log=Path(os.devnull))
