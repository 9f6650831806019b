"""One artifact written and checked in this process, so that a test can spoil it between the two."""

from functools import cache
from pathlib import Path

from msgspec.structs import replace

from weightsmith.engine.activity import Activity
from weightsmith.engine.sources.downloads import Downloads
from weightsmith.engine.sources.kind_files import find_kind_files
from weightsmith.engine.sources.opening import OpenSource
from weightsmith.formats.checks import check_artifact
from weightsmith.formats.materials import Parent
from weightsmith.formats.registry import format_of
from weightsmith.formats.writing import write_artifact
from weightsmith.models.kinds.base import KindSource
from weightsmith.models.kinds.registry import kind_of
from weightsmith.models.saved_arguments import spec_with_saved_arguments
from weightsmith.recipes.recipe import read_recipe
from weightsmith.transforms.source import load_source


class Staged:
    """`recipe` is a dict shaped like a recipe file; a `_target_` may name anything importable."""

    def __init__(self, root, recipe, name=None, toolchain=None):
        self.root = Path(root)
        jobs = read_recipe("test", recipe, "recipes/test.yaml", self.root).jobs
        self.job = jobs[name or next(iter(jobs))]
        self.job = replace(self.job, toolchain=toolchain)
        self.folder = self.root / "staged" / self.job.name
        self.path = self.folder / self.job.file
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._source = cache(lambda: load_source(self.job.spec.source, self.root.joinpath))
        self._session = cache(self._open_session)
        self._kind = cache(self._open_kind)
        self._parent = None
        if self.job.parent:
            parent = Staged(root, recipe, self.job.parent.name)
            self._parent = Parent(parent.path, parent.details)
        self.format, self.materials = self._prepare()
        self.details = write_artifact(self.format, self.materials, self.path)

    def check(self, alone=False):
        """All checks, as right after writing; with `alone`, as in a later run that only checks."""
        return check_artifact(
            *(self._prepare() if alone else (self.format, self.materials)), self.folder, self.details
        )

    def warnings(self):
        """The checks' warnings: each message by its code."""
        return {warning["code"]: warning["message"] for warning in self.check().get("warnings", ())}

    def _prepare(self):
        format_ = format_of(self.job)
        return format_, format_.make_materials(
            self.root,
            open_source=self._source,
            open_session=self._session,
            parent=self._parent,
            kind=self._kind,
        )

    def _open_kind(self):
        spec, downloads, files = self.job.spec, Downloads(self.root), {}
        if spec.kind:
            source = OpenSource(spec.source, self.root, downloads, Activity())
            files = find_kind_files(spec, source, self.root, downloads, Activity()).files
        return kind_of(spec, KindSource(self.root, files, self._source))

    def _open_session(self):
        from weightsmith.models.session import ModelSession

        spec = spec_with_saved_arguments(self.job.spec, self._source)
        return ModelSession(spec, None if spec.source == "model" else self._source().weights, self._kind())
