"""One search, from the command's side: it builds the plain artifact, and collects the candidates."""

import contextlib
import time
from collections.abc import Generator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from weightsmith.bench.candidates import changes, overrides, within_size
from weightsmith.bench.messages import NO_SAMPLES, Candidate, Note, TuneRequest
from weightsmith.bench.process import alone, built_request, replies
from weightsmith.engine.activity import Activity
from weightsmith.engine.builder import Builder
from weightsmith.engine.cleanup import TUNE_FOLDER
from weightsmith.engine.project.plan import Plan
from weightsmith.engine.project.project import Project
from weightsmith.engine.results import ShownResult
from weightsmith.errors import WeightsmithError
from weightsmith.formats.base import Format
from weightsmith.formats.registry import format_of
from weightsmith.formats.search_space import Goal, SearchSpace
from weightsmith.schema.job import Job
from weightsmith.storage.ownership import discard


class _ScratchProject(Project):
    """The project with its cache, and with a folder for artifacts that is not the user's."""

    def __init__(self, root: Path, overrides: Sequence[str]) -> None:
        super().__init__(root, overrides)
        elsewhere = replace(self.settings.project, artifacts_dir=TUNE_FOLDER, strict=False)
        self.settings = replace(self.settings, project=elsewhere)

    @cached_property
    def artifacts_dir(self) -> Path:
        return self.root / self.settings.project.artifacts_dir


def tune(
    project: Project, plan: Plan, goal: Goal, deadline: float, activity: Activity
) -> Generator[Candidate | Note]:
    """Call it with the project's lock held. A candidate may come again, with more figures."""
    job, format_ = plan.job, format_of(plan.job)
    space = _space_of(format_, plan, goal)
    _refuse_a_base(project, job, space)
    plain = Candidate(changes(job.options, space.plain), space.label({}), None, None, {}, False)
    unlimited = replace(plain, changes=plain.changes | {"check.max_size": None})
    scratch = _ScratchProject(
        project.root, [*(each.text for each in project.overrides), *overrides(job, unlimited)]
    )
    discard(scratch.artifacts_dir)
    try:
        plans = scratch.select([plan.task])
        built = _build(scratch, plans, activity)
        if built.result.outcome == "failed":
            yield replace(plain, reason=built.result.reason.removeprefix("check failed: "))
            return
        plain = replace(plain, size=built.size, checks=built.checks, passes=True)
        strict = project.settings.project.strict
        if strict and built.checks.get("warnings"):
            plain = replace(plain, passes=False, reason="under project.strict, its warnings fail the build")
        if not (built.checks.get("outputs", {}).get("real") or format_.options.check.metric):
            raise WeightsmithError(NO_SAMPLES)
        yield within_size(plain, format_.options.check.max_size)
        files = built_request(scratch, plans[-1], activity, "tune")
        with alone() if goal == "latency" else contextlib.nullcontext():
            request = TuneRequest(job, files, plain, goal, deadline - time.monotonic(), strict)
            with contextlib.closing(replies(scratch, request, activity, deadline)) as received:
                yield from (reply for reply in received if isinstance(reply, Candidate | Note))
    finally:
        discard(scratch.artifacts_dir)


def _space_of(format_: Format[Any], plan: Plan, goal: Goal) -> SearchSpace:
    space, check, spec = format_.search_space(), format_.options.check, plan.job.spec
    if space is None:
        raise WeightsmithError(f"{plan.task} is of format {plan.job.format}, which has no options to search")
    if goal not in space.goals:
        raise WeightsmithError(f"the options of format {plan.job.format} don't change its {goal}")
    if not (plan.compares and (spec.runnable or spec.kind)):
        raise WeightsmithError(
            "tune compares outputs on real samples, so the recipe needs `model` and `inputs`, or a `kind`"
        )
    has_data = any(each.data for graph in spec.by_graph().values() for each in graph.tensors.values())
    if not (has_data or spec.kind or check.metric):
        raise WeightsmithError(NO_SAMPLES)
    if not check.bounds_outputs:
        raise WeightsmithError(
            f"{plan.task} has no budget to search within. Give it a `check` with top1, tolerance, "
            "accuracy_drop or a metric, such as `check: {top1: 0.99}`."
        )
    return space


def _refuse_a_base(project: Project, job: Job, space: SearchSpace) -> None:
    """A variant that sets the searched keys itself needs its parent to stay as it is."""
    for other in (plan.job for recipe in project.recipes_named(job.recipe) for plan in recipe.plans.values()):
        is_variant = other.parent and other.parent.task == job.task and other.format == job.format
        if is_variant and changes(other.options, space.plain):
            raise WeightsmithError(
                f"{other.task} is made from {job.task}, and needs it at full precision. Add an artifact "
                f"with `from: {job.name}` and the same check, and tune that."
            )


def _build(project: Project, plans: Sequence[Plan], activity: Activity) -> ShownResult:
    """The last plan's result. Only its own check may fail."""
    with contextlib.closing(Builder(project)) as builder:
        for plan in plans:
            built = builder.build(plan, activity, [each.job for each in plans])
            is_verdict = plan is plans[-1] and built.result.reason.startswith("check failed")
            if built.result.outcome == "failed" and not is_verdict:
                raise WeightsmithError(f"{plan.task} can't be built: {built.result.reason}")
    return built
