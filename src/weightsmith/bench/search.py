"""The search of `weightsmith tune`: it builds a format's steps, and bisects its ladders.

Half of the check's samples steer it. The other half only confirm what has passed on the first.
"""

import json
import math
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from weightsmith.bench.calls import artifact_call, models_of, source_call
from weightsmith.bench.candidates import changes, standing, within_size
from weightsmith.bench.clock import in_turns, warm_up
from weightsmith.bench.messages import NO_SAMPLES, Candidate, Note, Reply, TuneRequest
from weightsmith.checks.verdicts import figure
from weightsmith.checks.warnings import refuse_warnings
from weightsmith.engine.publish.manifest import strict_json
from weightsmith.engine.run.loader import Loader
from weightsmith.engine.run.messages import Progress
from weightsmith.errors import CheckError, WeightsmithError
from weightsmith.formats.base import Details, Format
from weightsmith.formats.checks import check_artifact
from weightsmith.formats.graphs import parts
from weightsmith.formats.materials import Materials
from weightsmith.formats.registry import format_of
from weightsmith.formats.search_space import Ladder, Step, Trial
from weightsmith.formats.settling import settle
from weightsmith.formats.writing import write_artifact
from weightsmith.schema.artifact import SIGNATURE_KEYS
from weightsmith.storage.paths import files_under

_SEARCHED, _HELD_BACK = 0, 1
_TIMING_SECONDS = {"size": 0.1, "latency": 0.6}


class Searcher:
    def __init__(self, request: TuneRequest, tell: Callable[[Reply], None]) -> None:
        self._request, self._tell, self.goal = request, tell, request.goal
        self._deadline = time.monotonic() + request.seconds
        self._loader, self._for_timing = Loader(), Loader()
        self._own = format_of(request.job)
        space = self._own.search_space()
        assert space is not None
        self._space = space
        self._trials: dict[str, Trial | None] = {}
        self._source_ms: float | None = None
        self.best: Trial | None = None

        format_, details = format_of(request.plain.plan.job), request.plain.details or {}
        materials = self._loader.materials(request.plain, format_, self._progress)
        settle(format_, materials)
        materials.half = _SEARCHED
        self._path = Path(request.plain.staging, format_.job.file)
        self._has_samples = self._look_for_samples(materials)
        self.plain = [(part, part.details(details)) for part in parts(format_, materials, self._path)]
        plain = replace(request.candidate, median_ms=self._time(format_, materials, self._path, details))
        self._record({}, plain, 0, True)

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def trial(self, step: Step) -> Trial | None:
        return self._trials.get(_key(step))

    def run(self) -> None:
        for ladder in self._space.ladders(self):
            self._bisect(ladder)

    def _bisect(self, ladder: Ladder) -> None:
        low, high = 0, len(ladder)
        while low < high:
            middle = (low + high - 1) // 2
            trial = self._try(ladder[middle], with_margin=len(ladder) > 1)
            low, high = (low, middle) if trial and trial.fits else (middle + 1, high)
        # If the result fails on the held-back samples, try safer steps at growing distances.
        rest = ladder[high:]
        for step in [*(rest[2**n - 1] for n in range(len(rest).bit_length())), *rest[-1:]]:
            if (trial := self._try(step, with_margin=True)) and trial.passes:
                return

    def _try(self, step: Step, with_margin: bool) -> Trial | None:
        if _key(step) not in self._trials:
            with tempfile.TemporaryDirectory(dir=self._request.plain.staging) as folder:
                self._build(step, Path(folder), with_margin)
        return self.trial(step)

    def _build(self, step: Step, folder: Path, with_margin: bool) -> None:
        label, wanted = self._space.label(step), self._space.plain | step
        candidate = Candidate(changes(self._request.job.options, wanted), label, None, None, {}, False)
        try:
            format_, materials = self._prepare(wanted, label)
            path = folder / format_.job.file
            details = strict_json(write_artifact(format_, materials, path))
            candidate = replace(
                candidate, size=sum((folder / file).stat().st_size for file in files_under(folder))
            )
            checks, reason = self._check(format_, materials, folder, details, _SEARCHED)
            if with_margin and self._has_samples and not reason:
                reason = too_close(checks)
            candidate = replace(candidate, checks=checks, reason=reason, passes=not reason)
            fits, error = not reason, candidate.error
            if fits and self._has_samples:
                checks, reason = self._check(format_, materials, folder, details, _HELD_BACK)
                reason = reason and f"on the samples that were held back, {reason}"
                candidate = replace(
                    candidate, checks=checks, reason=reason, passes=not reason, confirmed=True
                )
            candidate = replace(candidate, median_ms=self._time(format_, materials, path, details))
        except WeightsmithError as failure:
            self._trials[_key(step)] = None
            self._tell(replace(candidate, passes=False, reason=str(failure)))
        else:
            self._record(step, candidate, math.inf if error is None else error, fits)

    def _record(self, step: Step, candidate: Candidate, error: float, fits: bool) -> None:
        trial = Trial(candidate.size or 0, candidate.median_ms or 0, error, fits, candidate.passes)
        self._trials[_key(step)] = trial
        candidate = within_size(candidate, self._own.options.check.max_size)
        if candidate.passes and (
            not self.best or standing(trial, self.goal) < standing(self.best, self.goal)
        ):
            self.best = trial
        self._tell(candidate)

    def _prepare(self, wanted: Step, label: str) -> tuple[Format[Any], Materials]:
        request, plain = self._request.plain, self._request.plain.plan.job
        job = replace(plain, options=plain.options | wanted)
        if variant := self._space.as_variant(job.options):
            variant = {key: value for key, value in variant.items() if key not in SIGNATURE_KEYS}
            job = replace(job, options=variant | {"from": plain.name}, parent=plain)
            request = replace(request, parent=(str(self._path), request.details or {}))
        job = replace(job, options=msgspec.to_builtins(msgspec.convert(job.options, self._own.options_type)))
        format_ = format_of(job)
        if format_.is_settled:
            format_.validate_artifact()
            format_.validate()
        return format_, self._loader.materials(
            request, format_, lambda stage: self._progress(f"{label}: {stage}")
        )

    def _check(
        self, format_: Format[Any], materials: Materials, folder: Path, details: Details, half: int
    ) -> tuple[Details, str]:
        """The figures, and why it fails if it does."""
        materials.half = half if self._has_samples else None
        materials.measured.clear()
        try:
            checks = check_artifact(format_, materials, folder, details)
            if self._request.strict:
                refuse_warnings(checks)
        except CheckError as error:
            return _figures(materials), str(error)
        return strict_json(checks), ""

    def _time(self, format_: Format[Any], materials: Materials, path: Path, details: Details) -> float | None:
        if format_.compares_by_itself:
            return None
        materials.progress("timing")
        with artifact_call(format_, materials, path, details) as call:
            calls = [call]
            if self.goal == "latency":
                # The source model runs in turns with each, and shows how the machine's speed has drifted.
                source = self._for_timing.materials(self._request.plain, format_)
                calls.append(source_call(source))
            for each in calls:
                warm_up(each)
            times = in_turns(calls, _TIMING_SECONDS[self.goal], materials.job.spec.threads)
        self._source_ms = self._source_ms or times[-1].median_ms
        return figure(times[0].median_ms * (self._source_ms / times[1].median_ms if times[1:] else 1))

    def _look_for_samples(self, materials: Materials) -> bool:
        counts = [each.shape[0] for model in models_of(materials)[:1] for each in model.data.values()]
        check = self._own.options.check
        has_samples = min(max(counts, default=0), check.samples or 2) >= 2
        if not (has_samples or check.metric):
            raise WeightsmithError(NO_SAMPLES)
        if check.metric:
            self._tell(Note("check.metric has its own data, which can't be split: the search sees all of it"))
        return has_samples

    def _progress(self, stage: str) -> None:
        self._tell(Progress(stage))


def too_close(checks: Details) -> str:
    """Bisecting ends at the very edge of the budget, where the next samples would fail half the time.

    So a share must clear it by one standard error, or by half the budget if that is less.
    """
    samples = max(checks["outputs"]["samples"], 1)
    used = []
    if top1 := checks.get("top1"):
        used.append((1 - top1["agreement"], 1 - top1["least"]))
    if accuracy := checks.get("accuracy"):
        used.append((accuracy["source"] - accuracy["artifact"], accuracy["max_drop"]))
    is_close = any(
        lost > most - min(math.sqrt(most * (1 - most) / samples), most / 2) + 1e-9 for lost, most in used
    )
    return "it is too close to the budget to hold on other samples" if is_close else ""


def _figures(materials: Materials) -> Details:
    """What was measured before a check failed, under the names of a passed one."""
    if not materials.measured or any(each.problem for each in materials.measured):
        return {}
    first, outputs = materials.measured[0], (o for each in materials.measured for o in each.outputs.values())
    error = max((each.pooled().error for each in outputs), default=0.0)
    figures: Details = {"outputs": {"error": figure(error), "samples": first.samples, "real": first.real}}
    if first.predictions and (agreement := first.predictions.agreement()) is not None:
        figures["top1"] = {"agreement": figure(agreement)}
    if first.predictions and (accuracies := first.predictions.accuracies()):
        figures["accuracy"] = dict(zip(("source", "artifact"), map(figure, accuracies), strict=True))
    return figures if math.isfinite(error) else {}


def _key(step: Step) -> str:
    return json.dumps(step, sort_keys=True)
