"""The source, the kind and the model of one recipe, each loaded once for the jobs that share them."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from weightsmith.engine.run.execute import KIND_FILE, JobRequest
from weightsmith.engine.sources.source_model import RecipeModel
from weightsmith.errors import WeightsmithError
from weightsmith.formats.materials import JobContext, Parent
from weightsmith.formats.parts import Parts
from weightsmith.memory import is_streamed, job_memory, least_memory, release_memory
from weightsmith.models.kinds import registry as kinds
from weightsmith.models.kinds.base import KindSource, ModelKind
from weightsmith.models.read_ahead import reading_ahead
from weightsmith.models.saved_arguments import spec_with_saved_arguments
from weightsmith.schema.source import Source
from weightsmith.text import format_size
from weightsmith.transforms.source import LoadedSource, load_source

if TYPE_CHECKING:
    from weightsmith.models.placement import Placement
    from weightsmith.models.session import ModelSession


class Loader:
    """Opens a request's inputs in the process that runs it. All its requests must have one `worker_key`."""

    def __init__(self) -> None:
        self._session: ModelSession | None = None
        self._placement: Placement | None = None
        # What is free is measured only once, before a model takes some of it.
        self._budget: int | None = None
        self._source: LoadedSource | None = None
        self._kind: ModelKind[Any] | None = None

    def context(
        self, request: JobRequest, progress: Callable[[str], None] = lambda stage: None
    ) -> JobContext:
        """Where a job of this recipe finds its inputs."""
        parent = None
        if file := request.parent:
            parent = Parent(Path(file.path), file.details, file.warnings, file.accepted_failures)
        return JobContext(
            root=Path(request.root),
            open_source=lambda: self._open_source(request),
            locate_source=lambda: Path(next(iter(request.locations.values()))),
            open_kind=lambda: self._open_kind(request),
            open_session=lambda: self._open_session(request, progress),
            parent=parent,
            threads=request.threads,
            progress=progress,
            parts=Parts(request.parts, Path(request.published)),
        )

    def is_pristine(self) -> bool:
        """Whether no job has changed the loaded model, so that it is fit for another."""
        return self._session is None or self._session.is_pristine()

    def streaming_hint(self, request: JobRequest) -> str:
        """A sentence for an error in the model's code, if that was run with streamed weights."""
        if self._placement is None or not self._placement.is_streamed:
            return ""
        return (
            "\n  The model doesn't fit in memory, so its weights were streamed. If its code needs ordinary "
            f"tensors, set {_setting_for(job_memory(request.parameters or 0))} to hold it whole."
        )

    def _open_source(self, request: JobRequest) -> LoadedSource:
        if self._source is None:
            spec = request.plan.job.spec.source
            assert isinstance(spec, Source)
            model = RecipeModel(
                request.plan.job.spec,
                Path(request.root),
                request.locations,
                lambda: _kind_files(request),
                None,
            )
            self._source = load_source(spec, lambda path: Path(request.locations[path]), model)
        return self._source

    def _open_kind(self, request: JobRequest) -> ModelKind[Any]:
        if self._kind is None:
            source = KindSource(Path(request.root), _kind_files(request), lambda: self._open_source(request))
            self._kind = kinds.kind_of(request.plan.job.spec, source)
        return self._kind

    def _open_session(self, request: JobRequest, progress: Callable[[str], None]) -> "ModelSession":
        from weightsmith.models.placement import Placement

        if self._budget is None:
            self._budget = request.budget()
        is_traced = request.plan.traces_model and request.device != "cpu"
        must_stream = is_streamed(request.parameters or 0, request.plan.can_stream, self._budget)
        placement = Placement(request.device, must_stream, self._budget, request.threads, is_traced)
        if self._session is None or placement != self._placement:
            refuse_too_large(replace(request, max_memory=self._budget), is_set=request.max_memory is not None)
            progress("opening the model to stream it" if must_stream else "loading the model")
            if self._session is not None:
                self._session = None
                release_memory()
            self._placement = placement
            self._session = self._load_model(request, placement)
            stage = "writing" if request.details is None else "checking"
            progress(stage)
        return self._session

    def _load_model(self, request: JobRequest, placement: "Placement") -> "ModelSession":
        from weightsmith.models.session import ModelSession

        spec = spec_with_saved_arguments(request.plan.job.spec, lambda: self._open_source(request))
        weights = None if spec.source == "model" else self._open_source(request).weights
        parts = self._open_source(request).norm_parts if spec.norm_folds else None
        kind = self._open_kind(request)
        # A kind's library has its own ways to load, and to save memory while it does.
        if weights and request.threads > 1 and not (kind.makes_model or placement.is_streamed):
            with reading_ahead(weights) as read_ahead:
                return ModelSession(spec, read_ahead, kind, placement, parts)
        return ModelSession(spec, weights, kind, placement, parts)


def refuse_too_large(request: JobRequest, is_set: bool) -> None:
    """Raise if the job can't fit its budget. That `is_set` by project.max_memory, or is what is free."""
    parameters, can_stream, budget = request.parameters or 0, request.plan.can_stream, request.budget()
    least = least_memory(parameters, can_stream)
    if least <= budget:
        return
    enough = least if can_stream else job_memory(parameters)
    setting = _setting_for(enough)
    if is_set:
        limit, remedy = f"project.max_memory is {format_size(budget)}", f"Set {setting}"
    else:
        limit = f"{format_size(budget)} is free"
        remedy = f"Close other programs, use a larger machine, or try it anyway with {setting}"
    if can_stream:
        raise WeightsmithError(
            f"its check needs {format_size(least)} of memory at least, even with the model streamed, and "
            f"{limit}. {remedy}, or only read the file back with `check: {{run: false}}`."
        )
    fitting = ""
    if request.plan.loads_source and least_memory(parameters, can_stream=True) <= budget:
        fitting = " A file or folder of weights would fit, since its check streams the model."
    raise WeightsmithError(
        f"it needs the whole model in memory, which takes {format_size(least)} to {format_size(enough)}, and "
        f"{limit}. {remedy}.{fitting}"
    )


def _setting_for(memory: int) -> str:
    """The override that gives a job this many bytes, rounded up."""
    return f"project.max_memory={-(-memory // 10**8) / 10:g}GB"


def _kind_files(request: JobRequest) -> dict[str, Path]:
    return {
        name.removeprefix(KIND_FILE): Path(path)
        for name, path in request.locations.items()
        if name.startswith(KIND_FILE)
    }
