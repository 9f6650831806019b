"""Times one recipe's artifacts in turns with its source model."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import msgspec
from msgspec.structs import replace

from weightsmith.bench.calls import artifact_call, source_call
from weightsmith.bench.clock import Call, Times, in_turns, warm_up, watching_memory
from weightsmith.bench.messages import BenchRequest, Note, Reply
from weightsmith.bench.timings import Timing
from weightsmith.checks.verdicts import figure
from weightsmith.engine.run.loader import Loader
from weightsmith.engine.run.messages import Progress
from weightsmith.formats.materials import Materials
from weightsmith.formats.registry import format_of
from weightsmith.formats.settling import settle
from weightsmith.schema.job import Job

_SECONDS_EACH = 1.0


@dataclass
class _Subject:
    call: Call
    peak_mb: float
    times: Times | None = None


def bench(request: BenchRequest, tell: Callable[[Reply], None]) -> None:
    threads = request.threads or request.artifacts[0].plan.job.spec.threads
    sources: dict[bytes, _Subject] = {}
    pairs: dict[str, tuple[_Subject, _Subject]] = {}
    for_graphs, for_sources = Loader(), Loader()
    with ExitStack() as stack:
        for given in request.artifacts:
            job = _with_threads(given.plan.job, threads)
            given = replace(given, plan=replace(given.plan, job=job))
            tell(Progress(f"loading {job.task}"))
            format_ = format_of(job)
            if format_.compares_by_itself:
                tell(Note(f"{job.task} is not timed: its runtime doesn't take the model's inputs"))
                continue
            # A weights file is loaded into a model, so it needs a session that holds no other.
            materials = (for_graphs if format_.is_graph() else Loader()).materials(given, format_)
            settle(format_, materials)
            if not format_.job.spec.runnable:
                tell(Note(f"{job.task} is not timed: its recipe has no inputs"))
                continue
            path = Path(given.staging, job.file)
            opened = partial(artifact_call, format_, materials, path, given.details or {})
            artifact = _loaded(opened, materials, stack)
            # An artifact may have its own call, inputs or sizes.
            signature = msgspec.json.encode(format_.job.spec.by_graph(), order="sorted")
            if signature not in sources:
                own = for_sources.materials(given, format_)
                sources[signature] = _loaded(partial(_source, own), own, stack)
            pairs[job.task] = artifact, sources[signature]
        subjects = [*sources.values(), *(artifact for artifact, _ in pairs.values())]
        if not subjects:
            return
        tell(Progress("timing"))
        found = in_turns([each.call for each in subjects], _SECONDS_EACH, threads)
        for subject, times in zip(subjects, found, strict=True):
            subject.times = times
    for task, (artifact, source) in pairs.items():
        tell(_timing(task, artifact, source, threads))


def _with_threads(job: Job, threads: int) -> Job:
    parent = job.parent and _with_threads(job.parent, threads)
    return replace(job, spec=replace(job.spec, threads=threads), parent=parent)


def _source(materials: Materials) -> AbstractContextManager[Call]:
    return nullcontext(source_call(materials))


def _loaded(
    open_: Callable[[], AbstractContextManager[Call]], materials: Materials, stack: ExitStack
) -> _Subject:
    # Once before, so that importing its runtime doesn't count as the first artifact's memory.
    with open_() as call:
        call()
    del call
    materials.open_session().unload()
    with watching_memory() as peak_mb:
        call = stack.enter_context(open_())
        warm_up(call)
        return _Subject(call, peak_mb())


def _timing(task: str, artifact: _Subject, source: _Subject, threads: int) -> Timing:
    assert artifact.times and source.times
    return Timing(
        task=task,
        median_ms=figure(artifact.times.median_ms),
        p95_ms=figure(artifact.times.percentile_ms(95)),
        speedup=figure(source.times.median_ms / artifact.times.median_ms),
        peak_mb=figure(artifact.peak_mb),
        size=0,
        noise=round(artifact.times.noise, 4),
        threads=threads,
        source_ms=figure(source.times.median_ms),
        source_p95_ms=figure(source.times.percentile_ms(95)),
        source_peak_mb=figure(source.peak_mb),
        source_noise=round(source.times.noise, 4),
    )
