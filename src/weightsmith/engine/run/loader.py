"""The source, the kind and the model of one recipe, each loaded once for the jobs that share them."""

import gc
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from weightsmith.engine.run.execute import KIND_FILE, JobRequest
from weightsmith.formats.base import Format
from weightsmith.formats.materials import Materials, Parent
from weightsmith.models.kinds import registry as kinds
from weightsmith.models.kinds.base import KindSource, ModelKind
from weightsmith.models.read_ahead import reading_ahead
from weightsmith.models.saved_arguments import spec_with_saved_arguments
from weightsmith.schema.source import Source
from weightsmith.transforms.source import LoadedSource, load_source

if TYPE_CHECKING:
    from weightsmith.models.session import ModelSession


class Loader:
    def __init__(self) -> None:
        self.session: ModelSession | None = None
        self._source: LoadedSource | None = None
        self._kind: ModelKind[Any] | None = None

    def materials(
        self, request: JobRequest, format_: Format[Any], progress: Callable[[str], None] = lambda stage: None
    ) -> Materials:
        return format_.make_materials(
            Path(request.root),
            open_source=lambda: self._open_source(request),
            open_session=lambda: self._open_session(request, progress),
            parent=Parent(Path(request.parent[0]), request.parent[1]) if request.parent else None,
            threads=request.threads,
            progress=progress,
            source_file=lambda: Path(next(iter(request.locations.values()))),
            kind=lambda: self._open_kind(request),
        )

    def _open_source(self, request: JobRequest) -> LoadedSource:
        if self._source is None:
            assert isinstance(request.plan.job.spec.source, Source)
            self._source = load_source(
                request.plan.job.spec.source, lambda path: Path(request.locations[path])
            )
        return self._source

    def _open_kind(self, request: JobRequest) -> ModelKind[Any]:
        if self._kind is None:
            places = request.locations.items()
            files = {key.removeprefix(KIND_FILE): Path(at) for key, at in places if key.startswith(KIND_FILE)}
            source = KindSource(Path(request.root), files, lambda: self._open_source(request))
            self._kind = kinds.kind_of(request.plan.job.spec, source)
        return self._kind

    def _open_session(self, request: JobRequest, progress: Callable[[str], None]) -> "ModelSession":
        if self.session is None:
            progress("loading the model")
            from weightsmith.models.session import ModelSession

            # Importing torch makes many permanent objects, which no collection needs to scan again.
            gc.freeze()
            spec = spec_with_saved_arguments(request.plan.job.spec, lambda: self._open_source(request))
            weights = None if spec.source == "model" else self._open_source(request).weights
            kind = self._open_kind(request)
            # A kind's library has its own ways to load, and to save memory while it does.
            reads_ahead = request.threads > 1 and not kind.makes_model
            with reading_ahead(weights) if weights and reads_ahead else nullcontext(weights) as source:
                self.session = ModelSession(spec, source, kind)
            progress("writing" if request.details is None else "checking")
        return self.session
