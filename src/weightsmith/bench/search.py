"""The search of `weightsmith tune`: it builds a format's steps, and bisects its ladders.

A *step* is one set of options, and a *ladder* is a list of steps from the most lossy to the least. The
check's samples are split in two. One part steers the search. The other is held back, and only confirms what
has passed on the first.
"""

import json
import math
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import msgspec
from msgspec.structs import replace

from weightsmith.bench.candidates import changes, rank, within_size
from weightsmith.bench.clock import in_turns, warm_up
from weightsmith.bench.measure import artifact_call, source_call, source_request
from weightsmith.bench.messages import NO_SAMPLES, Candidate, Note, TuneRequest
from weightsmith.checks.graphs import main_graph
from weightsmith.checks.measures import Measurements
from weightsmith.checks.plan import Split
from weightsmith.checks.verdicts import figure
from weightsmith.engine.publish.manifest import strict_json
from weightsmith.engine.run.execute import ParentFile
from weightsmith.engine.run.loader import Loader
from weightsmith.engine.run.messages import Progress
from weightsmith.engine.run.process import SendReply
from weightsmith.errors import CheckError, WeightsmithError
from weightsmith.findings import accepted_failures_in, refuse_warnings
from weightsmith.formats.base import Details
from weightsmith.formats.materials import Materials
from weightsmith.formats.registry import format_of
from weightsmith.formats.search_space import Ladder, PlainGraph, Step, Trial
from weightsmith.pipeline.artifact import Artifact, ArtifactGraph
from weightsmith.pipeline.check import check_artifact
from weightsmith.pipeline.resolve import resolve, validate
from weightsmith.pipeline.write import Written, write_artifact
from weightsmith.schema.artifact import SIGNATURE_KEYS
from weightsmith.storage.paths import files_under

# How long each candidate is timed for, by goal.
_TIMING_SECONDS = {"size": 0.1, "latency": 0.6}
_TOO_CLOSE = "it is too close to the budget to hold on other samples"


class Searcher:
    """Runs one search in the worker, and sends each candidate to the command as it is measured.

    The format's search space is given this object, and chooses its ladders from the public members.
    """

    def __init__(self, request: TuneRequest, send_reply: SendReply) -> None:
        self._request = request
        self._send_reply = send_reply
        self._deadline = time.monotonic() + request.seconds
        self._loader = Loader()
        # The source model that is timed is a second one, which no check has used.
        self._timing_loader = Loader()
        self._format = format_of(request.job)
        space = self._format.search_space()
        assert space is not None
        self._space = space
        # By step. None stands for a step that could not be built.
        self._trials: dict[str, Trial | None] = {}
        self._first_source_ms: float | None = None
        self.goal = request.goal
        self.best: Trial | None = None

        context = self._loader.context(request.plain, self._progress)
        artifact = Artifact(resolve(request.plain.plan.job, context, needs_inputs=True), context)
        written = Written(Path(request.plain.staging), request.plain.details or {})
        self._plain_path = written.folder / artifact.job.file
        self._has_samples = self._has_samples_to_split(artifact.materials)
        self.plain = [_plain_graph(graph, self._plain_path, written.details) for graph in artifact.graphs]
        plain = replace(request.candidate, median_ms=self._time(artifact, written))
        self._record({}, plain, error=0, fits=True)

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def trial(self, step: Step) -> Trial | None:
        """How a step did, or None if it has not been tried or could not be built."""
        return self._trials.get(_key(step))

    def run(self) -> None:
        """Search each of the format's ladders."""
        for ladder in self._space.ladders(self):
            self._bisect(ladder)

    def _bisect(self, ladder: Ladder) -> None:
        """Find the most lossy step that fits the budget, and go on from there until one is confirmed."""
        low = 0
        high = len(ladder)
        while low < high:
            middle = (low + high - 1) // 2
            trial = self._try(ladder[middle], with_margin=len(ladder) > 1)
            if trial and trial.fits:
                high = middle
            else:
                low = middle + 1

        # If that step fails on the held-back samples, try less lossy ones at growing distances.
        rest = ladder[high:]
        steps = [rest[2**power - 1] for power in range(len(rest).bit_length())]
        for step in (*steps, *rest[-1:]):
            trial = self._try(step, with_margin=True)
            if trial and trial.passes:
                return

    def _try(self, step: Step, with_margin: bool) -> Trial | None:
        """How a step does. It is built only the first time that it is asked for."""
        if _key(step) not in self._trials:
            with tempfile.TemporaryDirectory(dir=self._request.plain.staging) as folder:
                self._build(step, Path(folder), with_margin)
        return self.trial(step)

    def _build(self, step: Step, folder: Path, with_margin: bool) -> None:
        """Write, check and time one step. With `with_margin`, it must not be `too_close` to the budget."""
        label = self._space.label(step)
        options = self._space.plain | step
        candidate = Candidate(changes(self._request.job.options, options), label, None, None, {}, False)
        try:
            artifact = self._artifact_with(options, label)
            written = Written(folder, strict_json(write_artifact(artifact, folder).details))
            size = sum((folder / file).stat().st_size for file in files_under(folder))
            candidate = replace(candidate, size=size)

            checks, reason = self._check(artifact, written, Split.SEARCH)
            if with_margin and self._has_samples and not reason and too_close(checks):
                reason = _TOO_CLOSE
            candidate = replace(candidate, checks=checks, reason=reason, passes=not reason)
            # Only these two steer the search, so they are taken before the held-back samples are seen.
            fits = candidate.passes
            error = math.inf if candidate.error is None else candidate.error

            if fits and self._has_samples:
                candidate = self._confirm(candidate, artifact, written)
            candidate = replace(candidate, median_ms=self._time(artifact, written))
        except WeightsmithError as failure:
            self._trials[_key(step)] = None
            self._send_reply(replace(candidate, passes=False, reason=str(failure)))
        else:
            self._record(step, candidate, error, fits)

    def _confirm(self, candidate: Candidate, artifact: Artifact, written: Written) -> Candidate:
        """The candidate with its results on the held-back samples."""
        checks, reason = self._check(artifact, written, Split.HELD_BACK)
        if reason:
            reason = f"on the samples that were held back, {reason}"
        return replace(candidate, checks=checks, reason=reason, passes=not reason, confirmed=True)

    def _record(self, step: Step, candidate: Candidate, error: float, fits: bool) -> None:
        trial = Trial(candidate.size or 0, candidate.median_ms or 0, error, fits, candidate.passes)
        self._trials[_key(step)] = trial
        candidate = within_size(candidate, self._format.options.check.max_size)
        is_best = self.best is None or rank(trial, self.goal) < rank(self.best, self.goal)
        if candidate.passes and is_best:
            self.best = trial
        self._send_reply(candidate)

    def _artifact_with(self, options: Step, label: str) -> Artifact:
        """The artifact with these options. If the format can, it starts from the plain artifact's file."""
        request = self._request.plain
        plain = request.plan.job
        job = replace(plain, options=plain.options | options)
        if variant := self._space.as_variant(job.options):
            variant = {key: value for key, value in variant.items() if key not in SIGNATURE_KEYS}
            job = replace(job, options=variant | {"from": plain.name}, parent=plain)
            failures = tuple(accepted_failures_in(self._request.candidate.checks))
            parent = ParentFile(str(self._plain_path), request.details or {}, accepted_failures=failures)
            request = replace(request, parent=parent)
        # Converting to the format's type and back fills in the defaults.
        typed_options = msgspec.convert(job.options, self._format.options_type)
        job = replace(job, options=msgspec.to_builtins(typed_options))
        validate(format_of(job))
        context = self._loader.context(request, lambda stage: self._progress(f"{label}: {stage}"))
        return Artifact(resolve(job, context), context)

    def _check(self, artifact: Artifact, written: Written, split: Split) -> tuple[Details, str]:
        """The check's figures on one part of the samples, and why it fails if it does."""
        result = check_artifact(artifact, written, split if self._has_samples else None)
        try:
            checks = result.results()
            if self._request.strict:
                refuse_warnings(checks)
        except CheckError as error:
            return _figures_of_failure(result.measurements), str(error)
        return strict_json(checks), ""

    def _time(self, artifact: Artifact, written: Written) -> float | None:
        """The artifact's median latency in milliseconds, or None if it can't be timed."""
        if artifact.format.compares_by_itself or artifact.materials.session().machine.is_streamed:
            return None
        artifact.materials.progress("timing")
        with artifact_call(artifact, written) as timed_artifact:
            calls = [timed_artifact]
            if self.goal == "latency":
                plain = self._request.plain
                request = source_request(plain, artifact.format.timed_on(plain.device))
                source = Artifact(artifact.job, self._timing_loader.context(request))
                calls.append(source_call(source.materials))
            for call in calls:
                warm_up(call)
            times = in_turns(calls, _TIMING_SECONDS[self.goal], artifact.job.spec.threads)
        if self.goal != "latency":
            return figure(times[0].median_ms)

        # The source model runs in turns with each candidate, and shows how the machine's speed has drifted.
        source_ms = times[1].median_ms
        if self._first_source_ms is None:
            self._first_source_ms = source_ms
        return figure(times[0].median_ms * (self._first_source_ms / source_ms))

    def _has_samples_to_split(self, materials: Materials) -> bool:
        """Whether the check has two real samples or more. Raises if it has neither those nor a metric."""
        check = self._format.options.check
        main = materials.for_graph(main_graph(materials.job.spec))
        data = main.test_inputs(None).origin.model.inputs.data
        available = max((values.shape[0] for values in data.values()), default=0)
        has_samples = min(available, check.samples or 2) >= 2
        if not (has_samples or check.metric):
            raise WeightsmithError(NO_SAMPLES)
        if check.metric:
            note = "check.metric has its own data, which can't be split: the search sees all of it"
            self._send_reply(Note(note))
        return has_samples

    def _progress(self, stage: str) -> None:
        self._send_reply(Progress(stage))


def too_close(checks: Details) -> bool:
    """Whether a passed check has used nearly all of its budget for top-1, accuracy or cosine similarity.

    Bisecting ends at the very edge of the budget, where other samples would fail as often as not. So a mean
    must clear the budget by one standard error, or by 50% of the budget if that is less.
    """
    samples = max(checks["outputs"]["samples"], 1)

    def is_close(loss: float, budget: float, is_share: bool = True) -> bool:
        # A loss of similarity has no known spread. It is taken to vary between samples by its own size.
        variance = budget * (1 - budget) if is_share else budget**2
        return loss > budget - min(math.sqrt(variance / samples), budget / 2) + 1e-9

    top1, accuracy, cosine = checks.get("top1"), checks.get("accuracy"), checks.get("cosine")
    if top1 and is_close(1 - top1["agreement"], 1 - top1["least"]):
        return True
    if accuracy and is_close(accuracy["source"] - accuracy["artifact"], accuracy["max_drop"]):
        return True
    return cosine is not None and is_close(1 - cosine["similarity"], 1 - cosine["least"], is_share=False)


def _plain_graph(graph: ArtifactGraph, artifact: Path, artifact_details: Details) -> PlainGraph:
    path = graph.path_in(artifact)
    details = graph.details_in(artifact_details)
    plan = graph.format.check_plan(graph.materials, path, details)
    return PlainGraph(graph.materials, path, details, plan.dynamic_dims)


def _figures_of_failure(measurements: Sequence[Measurements]) -> Details:
    """What was measured before a check failed, under the names that a passed check has for it."""
    if not measurements or any(graph.problem for graph in measurements):
        return {}
    error = max(graph.error() for graph in measurements)
    if not math.isfinite(error):
        return {}
    first = measurements[0]
    figures: Details = {"outputs": {"error": figure(error), "samples": first.samples, "real": first.real}}
    if (agreement := first.agreement()) is not None:
        figures["top1"] = {"agreement": figure(agreement)}
    if (similarity := first.similarity()) is not None:
        figures["cosine"] = {"similarity": figure(similarity)}
    if accuracies := first.accuracies():
        source, artifact = accuracies
        figures["accuracy"] = {"source": figure(source), "artifact": figure(artifact)}
    return figures


def _key(step: Step) -> str:
    return json.dumps(step, sort_keys=True)
