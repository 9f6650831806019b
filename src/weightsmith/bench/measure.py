"""Timing one recipe's artifacts in turns with its source model.

What is timed is one call of each of the recipe's graphs, at its example size. A file that can't take
those inputs is timed by its runtime's own program, and the source model is given that program's work.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import torch
from msgspec.structs import replace

from weightsmith.bench.clock import Call, SelfTimed, Times, in_turns, warm_up, watching_memory
from weightsmith.bench.messages import BenchRequest, Note
from weightsmith.bench.timings import Timing
from weightsmith.checks.verdicts import figure
from weightsmith.engine.run.execute import JobRequest
from weightsmith.engine.run.loader import Loader
from weightsmith.engine.run.messages import Progress
from weightsmith.engine.run.process import SendReply
from weightsmith.formats.base import TimingProgram
from weightsmith.formats.materials import JobContext, Materials
from weightsmith.formats.registry import format_of
from weightsmith.models.cpu_only import needs_rewriting, on_device
from weightsmith.models.inputs import Tensors
from weightsmith.models.runner import ModelRunner
from weightsmith.models.targets import user_code
from weightsmith.pipeline.artifact import Artifact
from weightsmith.pipeline.resolve import resolve
from weightsmith.pipeline.write import Written
from weightsmith.schema.job import Job

_SECONDS_EACH = 1.0
# A program has to run this long for its memory to be seen.
_WATCHED_SECONDS = 0.2


@dataclass
class _Subject:
    """A loaded artifact or source model, and what is measured of it."""

    call: Call | SelfTimed
    peak_mb: float
    times: Times = field(default_factory=Times)


@dataclass(frozen=True)
class _Pair:
    """An artifact, and the source model's run that it is compared with."""

    artifact: _Subject
    source: _Subject
    device: str
    workload: str


def bench(request: BenchRequest, send_reply: SendReply) -> None:
    """Load all the artifacts and their source model, time them, and send a `Timing` for each artifact."""
    threads = request.model_threads
    artifact_loader = Loader()
    source_loader = Loader()
    # An artifact may have its own call, inputs or sizes, so the source model is timed once for each of those.
    sources: dict[bytes, _Subject] = {}
    pairs: dict[str, _Pair] = {}
    with ExitStack() as stack:
        for built in request.artifacts:
            job = _with_threads(built.plan.job, threads)
            built = replace(built, plan=replace(built.plan, job=job))
            send_reply(Progress(f"loading {job.task}"))
            program = format_of(job).timing_program(Path(built.staging, job.file))
            artifact = _timeable(job, program, artifact_loader.context(built), send_reply)
            if artifact is None:
                continue
            job = artifact.job
            device = artifact.format.timed_on(built.device)
            written = Written(Path(built.staging), built.details or {})
            workload = ""
            if program:
                workload = program.workload
                artifact.materials.session().reference().unload()
                subject = _load_program(program)
            else:
                subject = _load(partial(artifact_call, artifact, written), artifact.materials, stack)
            signature = msgspec.json.encode([workload or job.spec.by_graph(), device], order="sorted")
            if signature not in sources:
                materials = Artifact(job, source_loader.context(source_request(built, device))).materials
                sources[signature] = _load(partial(_open_source_call, materials, program), materials, stack)
            pairs[job.task] = _Pair(subject, sources[signature], device, workload)

        if pairs:
            send_reply(Progress("timing"))
            _time_all([*sources.values(), *(pair.artifact for pair in pairs.values())], threads)
    for task, pair in pairs.items():
        send_reply(_timing(task, pair, threads))


def _timeable(
    job: Job, program: TimingProgram | None, context: JobContext, send_reply: SendReply
) -> Artifact | None:
    """The resolved artifact. If it can't be timed, a note says why."""
    reason = None
    if program:
        reason = program.missing()
    elif format_of(job).compares_by_itself:
        reason = "its runtime doesn't take the model's inputs"
    else:
        job = resolve(job, context)
        if not job.spec.runnable:
            reason = "its recipe has no inputs"
    if reason is None and context.open_session().machine.is_streamed:
        reason = "its model doesn't fit in memory"
    if reason:
        send_reply(Note(f"{job.task} is not timed: {reason}"))
        return None
    return Artifact(job, context)


def source_request(built: JobRequest, device: str) -> JobRequest:
    """For a source model that is only timed, beside an artifact on this device."""
    return replace(built, device=device, plan=replace(built.plan, traces_model=device == "cpu"))


def models_of(materials: Materials) -> list[ModelRunner]:
    """The source model, once for each of the recipe's graphs."""
    return [materials.for_graph(name).model() for name in materials.job.spec.by_graph()]


def source_call(materials: Materials) -> Call:
    """A timed call of the source model."""
    return _in_sequence([_module_call(model) for model in models_of(materials)])


@contextmanager
def artifact_call(artifact: Artifact, written: Written) -> Iterator[Call]:
    """A timed call of the artifact, which its runtime keeps loaded for the block."""
    with ExitStack() as stack:
        calls = []
        for graph in artifact.graphs:
            path = graph.path_in(written.folder / artifact.job.file)
            inputs = graph.materials.model().example().inputs
            run = stack.enter_context(
                graph.format.timed(graph.materials, path, graph.details_in(written.details))
            )
            if isinstance(run, ModelRunner):
                # One model with the file's weights serves every graph.
                models = [model.with_instance(run.instance) for model in models_of(artifact.materials)]
                calls = [_module_call(model) for model in models]
                break
            calls.append(_timed(run, inputs))
        yield _in_sequence(calls)


def _module_call(model: ModelRunner) -> Call:
    """A timed call of a torch module, without the seeding and copying that the checks put around one."""
    placement = model.instance.placement
    inputs = placement.to_device(model.example().inputs)
    call = _timed(lambda inputs: model.call(*inputs.values()), inputs, placement.wait)

    # Rewriting devices slows every operator, so only a model that needs it is timed with it.
    devices: Callable[[], AbstractContextManager[None]] = nullcontext
    if needs_rewriting(lambda: model.run(model.example().inputs)):
        devices = partial(on_device, placement.device)

    def call_and_restore() -> float:
        with model.instance.restoring(), devices(), user_code("running the model"):
            return call()

    return call_and_restore


def _timed(run: Callable[[Tensors], Any], inputs: Tensors, wait: Callable[[], None] = lambda: None) -> Call:
    """`wait` returns once the device has finished."""

    def call() -> float:
        # Some models and runtimes write to their inputs.
        copies = {name: value.clone(memory_format=torch.contiguous_format) for name, value in inputs.items()}
        with torch.no_grad():
            wait()
            start = time.perf_counter()
            run(copies)
            wait()
            return time.perf_counter() - start

    return call


def _in_sequence(calls: list[Call]) -> Call:
    return lambda: sum(call() for call in calls)


def _with_threads(job: Job, threads: int) -> Job:
    parent = _with_threads(job.parent, threads) if job.parent else None
    return replace(job, spec=replace(job.spec, threads=threads), parent=parent)


def _open_source_call(materials: Materials, program: TimingProgram | None) -> AbstractContextManager[Call]:
    if program is None:
        return nullcontext(source_call(materials))
    work = program.same_work(materials.session().reference().module)
    return nullcontext(_timed(lambda _: work(), {}))


def _load_program(program: TimingProgram) -> _Subject:
    """The first run tells how many calls fill a turn. The memory is that of the second's whole process."""
    program.run_for(0)
    with watching_memory(only_children=True) as peak_mb:
        program.run_for(_WATCHED_SECONDS)
        return _Subject(SelfTimed(program.run_for), peak_mb())


def _load(
    open_call: Callable[[], AbstractContextManager[Call]], materials: Materials, stack: ExitStack
) -> _Subject:
    """Load and warm up a subject, which stays loaded until `stack` closes, and measure its memory."""
    # It is loaded once beforehand, so that importing its runtime doesn't count as its memory.
    with open_call() as call:
        call()
    del call
    materials.session().reference().unload()
    with watching_memory() as peak_mb:
        call = stack.enter_context(open_call())
        warm_up(call)
        return _Subject(call, peak_mb())


def _time_all(subjects: list[_Subject], threads: int) -> None:
    all_times = in_turns([subject.call for subject in subjects], _SECONDS_EACH, threads)
    for subject, times in zip(subjects, all_times, strict=True):
        subject.times = times


def _timing(task: str, pair: _Pair, threads: int) -> Timing:
    artifact, source = pair.artifact, pair.source
    return Timing(
        task=task,
        median_ms=figure(artifact.times.median_ms),
        p95_ms=figure(artifact.times.percentile_ms(95)),
        speedup=figure(source.times.median_ms / artifact.times.median_ms),
        peak_mb=figure(artifact.peak_mb),
        # The command fills this in from the record.
        size=0,
        noise=round(artifact.times.spread, 4),
        threads=threads,
        source_ms=figure(source.times.median_ms),
        source_p95_ms=figure(source.times.percentile_ms(95)),
        source_peak_mb=figure(source.peak_mb),
        source_noise=round(source.times.spread, 4),
        device=pair.device,
        workload=pair.workload,
    )
